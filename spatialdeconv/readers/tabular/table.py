"""`InputTable`: typed column access to a user's table in delimited text, Parquet or a workbook."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spatialdeconv.datatypes.names import SPOT_KEYS, find_name, resolve_name, to_arrow_strings, to_string_index
from spatialdeconv.datatypes.tsv_escape import unescape_formula, unescape_formulas
from spatialdeconv.errors import CorruptFileError, DataError
from spatialdeconv.readers.tabular.dialect import DELIMITERS, detect_dialect, open_binary
from spatialdeconv.readers.tabular.parser import Cells, RowMajorCells, iter_cell_batches

_MISSING_VALUES = ("", "na", "nan", "n/a", "#n/a", "null", "none")
_FLOAT_PATTERN = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_NUMBER_FORMAT_HINT = "Save the table with comma delimiters, decimal points and no thousands separators"
_ROW_INDEX_HEADERS = ("", "Unnamed: 0", "X", "...1", "index", "level_0")
_MIN_ROW_INDEX_LENGTH = 5
_MAX_SAMPLE_ROWS = 200
_PARQUET_BATCH_CELLS = 4_000_000


@dataclass(frozen=True)
class InputTable:
    """A table, or a batch of its rows. Columns are addressed by index, and text is parsed only on request."""

    path: Path
    header: list[str]  # can contain duplicate and empty names
    cells: Cells
    delimiter: str | None = None  # None for Parquet
    has_header: bool = True  # if False, `header` contains placeholders for messages

    def __len__(self) -> int:
        return len(self.cells)

    def select_columns(self, indices: Sequence[int]) -> Self:
        """Return a table of the columns `indices`."""
        return replace(self, header=[self.header[index] for index in indices], cells=self.cells.select(indices))

    def find_column(self, *names: str) -> int | None:
        """Return the index of the column that matches the earliest of `names`, ignoring case and punctuation."""
        name = find_name(self.header, *names)
        return None if name is None else self.header.index(name)

    def require_column(self, name: str) -> int:
        """Return the index of the column `name`, or raise `DataError` with a suggestion."""
        return self.header.index(resolve_name(self.header, name, self.path))

    def get_text(self, index: int) -> pd.Index:
        """Return a column as strings, with "" for missing values. The formula escape of TSV output is removed."""
        values = self.cells.column(index)
        if pa.types.is_floating(values.type):
            values = pc.replace_substring_regex(values.cast(pa.string()), "^nan$", "")
        try:
            text = to_arrow_strings(values if self.delimiter is None else pc.utf8_trim_whitespace(values))
        except pa.ArrowException as error:
            raise DataError(f"{self.path}: column {self.header[index]!r} is {values.type}; expected text.") from error
        text = text.fill_null("") if text.null_count else text
        return to_string_index(unescape_formulas(text) if self.delimiter == "\t" else text)

    def is_blank_column(self, index: int) -> bool:
        """Return whether a column has no name and no values, as results from a trailing delimiter."""
        return not self.header[index] and not (self.get_text(index) != "").any()

    def is_text_column(self, index: int) -> bool:
        """Return whether the first rows of a column contain text and no numbers."""
        values = self.cells.column(index)
        if pa.types.is_integer(values.type) or pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
            return False
        sample = {str(cell).strip().lower() for cell in values[:_MAX_SAMPLE_ROWS].to_pylist()} - {*_MISSING_VALUES}
        return bool(sample) and not any(re.match(r"[-+]?[\d.,]+(e[-+]?\d+)?\s?%?$|-?inf$", cell) for cell in sample)

    def detect_key_column(self, names: Sequence[str]) -> int:
        """Return the index of the column of row names: one of `names`, or else the first after any row index."""
        if SPOT_KEYS[0] in names and (composite_key := self.find_composite_key()):
            return composite_key[0]
        if find_name(self.header[:1], *names) is not None:
            return 0
        index = self.find_column(*names)
        if index is not None and (self.is_text_column(index) or not self.is_text_column(0) or self._has_duplicates(0)):
            return index
        has_row_index = len(self.header) > 2 and self.header[0] in _ROW_INDEX_HEADERS and self._has_row_index()
        return 1 if has_row_index and self.is_text_column(1) and not self._has_duplicates(1) else 0

    def find_composite_key(self) -> tuple[int, int] | None:
        """Return the indices of `cell_ID` and `fov` if cells are numbered within each field of view, as by CosMx."""
        if (fov_column := self.find_column("fov")) is None or (cell_column := self.find_column("cell_ID")) is None:
            return None
        is_cosmx_layout = self.header[cell_column] == "cell_ID" or fov_column < cell_column
        is_numbered = self.get_text(cell_column)[:_MAX_SAMPLE_ROWS].str.isdigit().all()
        has_own_key = self.find_column("spot", "barcode") is not None
        return (cell_column, fov_column) if is_cosmx_layout and is_numbered and not has_own_key else None

    def get_keys(self, index: int) -> pd.Index:
        """Return a key column as strings. A composite key is `{cell_ID}_{fov}`, as in Seurat and Squidpy."""
        if (composite_key := self.find_composite_key()) and composite_key[0] == index:
            return self.get_text(index) + "_" + self.get_text(composite_key[1])
        return self.get_text(index)

    def get_other_columns(self, *excluded: int) -> list[int]:
        """Return the indices of all columns except `excluded` and a leading row index."""
        start = 1 if 0 in excluded or self._has_row_index() else 0
        return [index for index in range(start, len(self.header)) if index not in excluded]

    def parse_numbers(self, indices: Sequence[int]) -> np.ndarray:
        """Return the columns `indices` as float64 of shape (n_rows, len(indices)), with NaN for missing values."""
        if not indices or not len(self):
            return np.empty((len(self), len(indices)))
        cells = self._concatenate_columns(indices)
        if self.delimiter == ";":
            self._reject_ambiguous_mark(cells, ".", indices)
        try:
            values = cells.cast(pa.float64(), safe=False)
        except pa.ArrowException:
            values = self._parse_formatted_numbers(cells.cast(pa.string()), indices)
        return np.require(values.to_numpy(zero_copy_only=False), requirements="W").reshape(len(indices), len(self)).T

    def _has_duplicates(self, index: int) -> bool:
        return len(pc.unique(self.cells.column(index))) < len(self)

    def _has_row_index(self) -> bool:
        """Return whether column 0 is an index from R or pandas, or consecutive integers before a text column."""
        sample = [str(cell).strip() for cell in self.cells.column(0)[:_MAX_SAMPLE_ROWS].to_pylist()]
        if self.header[0] in _ROW_INDEX_HEADERS:
            return all(cell.isdigit() for cell in sample)
        is_range = any(sample == list(map(str, range(start, start + len(sample)))) for start in (0, 1))
        return is_range and len(sample) >= _MIN_ROW_INDEX_LENGTH and len(self.header) > 2 and self.is_text_column(1)

    def _concatenate_columns(self, indices: Sequence[int]) -> pa.Array:
        """Return the columns `indices` in one column-major array of a common type."""
        if isinstance(self.cells, RowMajorCells):
            return self.cells.concatenate_columns(indices)
        columns = self.cells.select(indices).columns
        dtypes = {column.type for column in columns}
        if invalid := [dtype for dtype in dtypes if pa.types.is_nested(dtype) or pa.types.is_temporal(dtype)]:
            raise DataError(f"{self.path}: a column has type {invalid[0]}; expected numbers. Convert or remove it.")
        if len(dtypes) > 1:
            common_dtype = pa.float64() if all(map(pa.types.is_primitive, dtypes)) else pa.string()
            columns = [column.cast(common_dtype, safe=False) for column in columns]
        return pa.concat_arrays([chunk for column in columns for chunk in column.chunks])

    def _parse_formatted_numbers(self, raw_text: pa.Array, indices: Sequence[int]) -> pa.Array:
        """Parse numbers with padding, Unicode minus signs, missing-value markers or decimal commas."""
        text = pc.replace_substring(pc.utf8_trim_whitespace(raw_text), "−", "-")
        text = pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(_MISSING_VALUES)), None, text)
        has_comma = pc.match_substring(text, ",")
        if pc.any(has_comma).as_py():
            if pc.any(pc.match_substring(text, ".")).as_py():
                raise self._build_error(text, has_comma, indices, f"but others have points. {_NUMBER_FORMAT_HINT}")
            if self.delimiter != ";":
                self._reject_ambiguous_mark(text, ",", indices)
            text = pc.replace_substring(text, ",", ".")
        try:
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            is_invalid = pc.invert(pc.match_substring_regex(text, _FLOAT_PATTERN))
            raise self._build_error(raw_text, is_invalid, indices, "not a number. Correct or remove it") from None

    def _reject_ambiguous_mark(self, text: pa.Array, mark: str, indices: Sequence[int]) -> None:
        """Raise `DataError` if every occurrence of `mark` could be a thousands separator, as in `1,234`."""
        has_mark = pc.match_substring(text, mark)
        grouped_pattern = rf"^\s*[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+\s*$"
        if pc.all(pc.match_substring_regex(text.filter(has_mark), grouped_pattern)).as_py():
            reason = f"where {mark!r} could mark decimals or thousands. {_NUMBER_FORMAT_HINT}"
            raise self._build_error(text, has_mark, indices, reason)

    def _build_error(self, text: pa.Array, is_invalid: pa.Array, indices: Sequence[int], reason: str) -> DataError:
        """Build the error for the first invalid cell of the column-major array `text`."""
        offset = max(pc.index(is_invalid, True).as_py(), 0)
        column, row = divmod(offset, len(self))
        location = f"row {self.cells.column(0)[row].as_py()!r:.60}, column {self.header[indices[column]]!r:.60}"
        return DataError(f"{self.path}: {location} is {text[offset].as_py()!r:.60}, {reason}.")


def read_header(path: Path) -> list[str]:
    """Return the column names of a table, without parsing the body of a text file."""
    return next(iter_table_batches(path)).header if _is_parquet(path) else detect_dialect(path).header


def read_table(path: Path, has_header: bool | None = True, delimiters: str = DELIMITERS) -> InputTable:
    """Read a whole table, without its blank rows and columns.

    Parameters
    ----------
    path
        Delimited text or Parquet, optionally gzipped, or an .xlsx workbook.
    has_header
        Whether the first row of a text file is a header; None to detect it.
    delimiters
        Candidate delimiters, in order of priority.
    """
    batches = list(iter_table_batches(path, has_header, delimiters, is_streaming=False))
    table = replace(batches[0], cells=pa.concat_tables([batch.cells for batch in batches]))
    return table.select_columns([index for index in range(len(table.header)) if not table.is_blank_column(index)])


def iter_table_batches(
    path: Path, has_header: bool | None = True, delimiters: str = DELIMITERS, is_streaming: bool = True
) -> Iterator[InputTable]:
    """Yield at least one nonempty batch of rows. Unless `is_streaming`, the cells are always a `pyarrow.Table`."""
    if _is_parquet(path):
        batches = filter(len, _iter_parquet_batches(path, is_streaming))
    else:
        batches = filter(len, _iter_text_batches(path, has_header, delimiters, is_streaming))
    if (batch := next(batches, None)) is None:
        raise DataError(f"{path}: has a header but no rows. Check the program that wrote it.")
    while batch is not None:
        yield batch
        batch = next(batches, None)


def _is_parquet(path: Path) -> bool:
    if path.suffix.lower() in (".xls", ".xlsb", ".ods"):
        raise DataError(f'{path}: is an unsupported kind of workbook. Save it as .xlsx or as "CSV UTF-8".')
    with open_binary(path) as stream:
        return stream.read(4) == b"PAR1"


def _iter_parquet_batches(path: Path, is_streaming: bool) -> Iterator[InputTable]:
    """Yield batches with the columns of a pandas index first."""
    try:
        with open_binary(path) as stream:
            file = pq.ParquetFile(stream if stream.seekable() else pa.py_buffer(stream.read()))
            names = file.schema_arrow.names
            index_columns = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
            order = sorted(range(len(names)), key=lambda index: names[index] not in index_columns)
            header = [re.sub(r"^__index_level_\d+__$", "", names[index]).strip() for index in order]
            batch_size = max(256, _PARQUET_BATCH_CELLS // max(len(names), 1))
            for batch in file.iter_batches(batch_size) if is_streaming else [file.read()]:
                yield InputTable(path, header, pa.table(batch).select(order))
    except (pa.ArrowException, OSError) as error:
        raise CorruptFileError.from_cause(path, error) from error


def _iter_text_batches(path: Path, has_header: bool | None, delimiters: str, streaming: bool) -> Iterator[InputTable]:
    dialect = detect_dialect(path, delimiters)
    has_header = dialect.detect_header() if has_header is None else has_header
    header = list(map(unescape_formula, dialect.header)) if dialect.delimiter == "\t" else dialect.header
    if not has_header:
        header = [f"column {index + 1}" for index in range(len(header))]
    if dialect.sample_rows or not has_header:
        n_skipped_lines = dialect.header_lines.stop if has_header else dialect.header_lines.start
        for cells in iter_cell_batches(path, dialect, n_skipped_lines, streaming):
            yield InputTable(path, header, cells, dialect.delimiter, has_header)
