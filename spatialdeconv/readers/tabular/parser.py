"""Batched parsing of delimited text into Arrow string arrays."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from spatialdeconv.errors import CorruptFileError, DataError
from spatialdeconv.readers.tabular.dialect import ENCODING_ERROR_MESSAGE, TextDialect, open_binary

_BATCH_BYTES = 1 << 23
_WIDE_TABLE_THRESHOLD = 1000
_BLANK_OR_COMMENT_PATTERN = re.compile(rb"(?m)^([\t;,| \x1a]+|#[^\r\n]*)(?=\r?$)")


@dataclass(frozen=True)
class RowMajorCells:
    """The cells of a wide table in one row-major array, which avoids Arrow's overhead per column.

    `column`, `select`, `filter` and `num_columns` are those of `pyarrow.Table`.
    """

    values: pa.Array
    num_columns: int

    def __len__(self) -> int:
        return len(self.values) // self.num_columns

    def concatenate_columns(self, indices: Sequence[int]) -> pa.Array:
        """Return the columns `indices` in one column-major array."""
        return self.values.take(np.add.outer(indices, np.arange(len(self)) * self.num_columns).ravel())

    def column(self, index: int) -> pa.Array:
        """Return one column."""
        return self.concatenate_columns([index])

    def select(self, indices: Sequence[int]) -> pa.Table:
        """Return the columns `indices` as a table."""
        return pa.table({str(index): self.column(index) for index in indices})

    def filter(self, row_mask: np.ndarray) -> RowMajorCells:
        """Return the rows for which `row_mask` is true."""
        return RowMajorCells(self.values.filter(np.repeat(row_mask, self.num_columns)), self.num_columns)


type Cells = pa.Table | RowMajorCells


def iter_cell_batches(path: Path, dialect: TextDialect, n_skipped_lines: int, allow_row_major: bool) -> Iterator[Cells]:
    """Yield batches of nonblank rows as strings. With `allow_row_major`, wide tables yield `RowMajorCells`."""
    batch_bytes = max(_BATCH_BYTES, 2 * sum(len(name) + 3 for name in dialect.header))
    use_row_major = allow_row_major and len(dialect.header) > _WIDE_TABLE_THRESHOLD
    with open_binary(path) as stream:
        file = io.BufferedReader(stream)
        while text := file.read(batch_bytes) + file.readline():
            if b'"' in text and text.count(b'"') % 2:  # The batch ends at a line break inside quotes.
                text += b"".join(_iter_lines_to_closing_quote(file))
            cells = _parse_row_major(path, text, dialect, n_skipped_lines) if use_row_major else None
            yield _drop_blank_rows(_parse_text(path, text, dialect, n_skipped_lines) if cells is None else cells)
            n_skipped_lines = 0


def _iter_lines_to_closing_quote(file: Iterator[bytes], max_lines: int = 100) -> Iterator[bytes]:
    for line in islice(file, max_lines):
        yield line
        if line.count(b'"') % 2:
            return


def _parse_row_major(path: Path, text: bytes, dialect: TextDialect, n_skipped_lines: int) -> RowMajorCells | None:
    """Parse each cell as a line of a one-column table. Return None for ragged lines or quoted delimiters."""
    delimiter, n_columns = dialect.delimiter.encode(), len(dialect.header)
    lines = [line for line in text.splitlines()[n_skipped_lines:] if line]
    if not lines or any(line.count(delimiter) != n_columns - 1 for line in lines):
        return None
    column_text = b"\n".join(lines).replace(delimiter, b"\n")
    values = _parse_text(path, column_text, replace(dialect, header=[""]), 0, keep_empty=True)[0].combine_chunks()
    return RowMajorCells(values, n_columns) if len(values) == len(lines) * n_columns else None


def _parse_text(path: Path, text: bytes, dialect: TextDialect, skip_rows: int, keep_empty: bool = False) -> pa.Table:
    """Parse `text` into string columns. If a line is ragged, retry without comments and blank lines."""
    names = [str(index) for index in range(len(dialect.header))]
    # Copy into Arrow's memory: its threads can outlive the call, and abort at exit if they reference Python objects.
    buffer = pa.BufferOutputStream()
    buffer.writelines([text, b"\n"])
    escape = dialect.escape_character or False
    try:
        return csv.read_csv(
            pa.BufferReader(buffer.getvalue()),
            csv.ReadOptions(use_threads=False, block_size=len(text) + 1, skip_rows=skip_rows, column_names=names),
            csv.ParseOptions(delimiter=dialect.delimiter, ignore_empty_lines=not keep_empty, escape_char=escape),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        ragged_line = re.search(r"Expected \d+ columns, got (\d+): (.{0,40})", str(error))
        if ragged_line is None and "UTF8" in str(error):
            raise DataError(f"{path}: {ENCODING_ERROR_MESSAGE}") from error
        if ragged_line is None:
            raise CorruptFileError.from_cause(path, error) from error
        if (stripped_text := _BLANK_OR_COMMENT_PATTERN.sub(b"", text)) != text:
            return _parse_text(path, stripped_text, dialect, skip_rows)
        raise DataError(
            f"{path}: the line starting {ragged_line[2]!r} has {ragged_line[1]} fields; expected {len(names)}. Remove "
            f"free text, quote names that contain {dialect.delimiter!r}, and check that the file is complete."
        ) from error


def _drop_blank_rows(cells: Cells) -> Cells:
    is_blank = np.ones(len(cells), bool)
    for index in range(cells.num_columns):
        is_blank &= np.asarray(pc.equal(pc.utf8_trim_whitespace(cells.column(index)), ""))
        if not is_blank.any():
            return cells
    return cells.filter(~is_blank)
