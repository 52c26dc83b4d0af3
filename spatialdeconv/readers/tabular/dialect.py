"""Detection of the compression, delimiter and header line of delimited text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from spatialdeconv.datatypes.names import BARCODE_PATTERN, GENE_KEYS, SPOT_KEYS, TYPE_KEYS, normalize_header
from spatialdeconv.errors import CorruptFileError, DataError
from spatialdeconv.readers.tabular.workbook import is_workbook, read_workbook_text

# In order of priority: a comma can be a decimal mark, and a space can be part of a name.
DELIMITERS = "\t;,| "
ENCODING_ERROR_MESSAGE = 'is not UTF-8 text. If it is a table, save it as "CSV UTF-8" or as Parquet.'

_KEY_HEADERS = {"", "id", "name", "row", "index", "source", "from", *SPOT_KEYS, *GENE_KEYS, *TYPE_KEYS}
_MAX_SAMPLE_LINES = 60
_MAX_SAMPLE_CHARACTERS = 1 << 20
_MAX_LINE_CHARACTERS = 1 << 28
_MAX_RECORD_LINES = 20
_OPEN_QUOTE_PATTERN = re.compile(r'(^|[\t;,| ])"[^"]*$')
_NUMBER_PATTERN = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class TextDialect:
    """The syntax of a delimited text file, with its first rows."""

    delimiter: str
    escape_character: str | None  # R's write.table escapes quotes with a backslash
    header: list[str]  # one field per column; a data row if the file has no header
    header_lines: range  # zero-based; a quoted name can contain line breaks
    sample_rows: list[list[str]]  # the first rows after `header`

    def detect_header(self) -> bool:
        """Return whether `header` has no barcode, no number, and no value that recurs in its column."""
        if not self.header[0]:
            return True
        rows = [row for row in self.sample_rows if len(row) == len(self.header)]
        has_recurring_value = any(name == row[index] != "" for row in rows for index, name in enumerate(self.header))
        return not (BARCODE_PATTERN.search(self.header[0]) or any(map(is_number, self.header)) or has_recurring_value)


def is_number(field: str) -> bool:
    """Return whether `field` is a number, with points or commas as decimal or grouping marks."""
    return _NUMBER_PATTERN.fullmatch(field) is not None


@contextmanager
def open_binary(path: Path) -> Iterator[pa.NativeFile]:
    """Yield a decompressed stream. Gzip is detected by its magic number, because some `.gz` files are plain text."""
    if is_workbook(path):
        yield pa.BufferReader(read_workbook_text(path))
        return
    with path.open("rb") as file:
        compression = "gzip" if file.read(2) == b"\x1f\x8b" else None
    try:
        with pa.input_stream(str(path), compression=compression) as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: {ENCODING_ERROR_MESSAGE}") from error
    except OSError as error:
        if error.errno:
            raise
        raise CorruptFileError.from_cause(path, error) from error


def detect_dialect(path: Path, delimiters: str = DELIMITERS) -> TextDialect:
    """Infer the dialect from the first lines of `path`, skipping titles and comments before the header."""
    lines = _read_sample_lines(path)
    if not lines:
        raise DataError(f"{path}: is empty. Check the program that wrote it.")
    if any("\0" in line for line in lines.values()):
        raise DataError(f"{path}: {ENCODING_ERROR_MESSAGE}")
    escape_character = "\\" if any(re.search(r'\\"[^\t;, ]', line) for line in lines.values()) else None
    delimiter, n_columns, rows = _detect_delimiter(list(lines.values()), delimiters, escape_character)
    start = next((index for index, row in enumerate(rows) if _is_complete_row(row, n_columns)), 0)
    if not _is_key_header(rows[start][0]):
        candidates = range(start + 1, min(start + 8, len(rows)))
        start = next((index for index in candidates if _is_header_row(rows[index], n_columns)), start)
    header = rows[start]
    if start and _is_short_header(rows[start - 1], rows[start:], n_columns):
        start -= 1
        header = ["", *rows[start]] if any(row[-1] for row in rows[start + 1 :]) else [*rows[start], ""]
    return TextDialect(delimiter, escape_character, header, list(lines)[start], rows[start + 1 :])


def _read_sample_lines(path: Path) -> dict[range, str]:
    """Read the first nonblank records, keyed by their zero-based line indices. Quoted line breaks become spaces."""
    lines: list[str] = []
    n_nonblank = n_characters = 0
    with open_binary(path) as stream:
        text_stream = io.TextIOWrapper(stream, "utf-8-sig")
        for line in iter(lambda: text_stream.readline(_MAX_LINE_CHARACTERS), ""):
            lines.append(line.rstrip("\n"))
            n_nonblank += bool(line.strip(DELIMITERS + '"\n'))
            n_characters += len(line)
            max_characters = _MAX_SAMPLE_CHARACTERS if n_nonblank > 5 else _MAX_LINE_CHARACTERS - 1
            if n_nonblank >= _MAX_SAMPLE_LINES or n_characters > max_characters:
                break
    records, start = {}, 0
    while start < len(lines):
        stop = _find_record_end(lines, start)
        if (record := " ".join(lines[start:stop])).strip(DELIMITERS + '"'):
            records[range(start, stop)] = record
        start = stop
    return records


def _find_record_end(lines: list[str], start: int) -> int:
    """Return the index after the last line of the record at `start`. A quote that is never closed spans no lines."""
    has_odd_quotes = (lines[start].count('"') - lines[start].count('\\"')) % 2
    if has_odd_quotes and _OPEN_QUOTE_PATTERN.search(re.sub(r'\\"|(?<=[^\t;,| ])""', "", lines[start])):
        for index in range(start + 1, min(start + _MAX_RECORD_LINES, len(lines))):
            if lines[index].count('"') % 2:
                return index + 1
    return start + 1


def _detect_delimiter(lines: list[str], delimiters: str, escape: str | None) -> tuple[str, int, list[list[str]]]:
    """Return the first delimiter whose modal field count in the later lines exceeds 1, that count, and the rows."""
    unquoted_text = "\n".join(re.sub(r'"[^"]*"', "", line) for line in lines)
    for delimiter in filter(unquoted_text.__contains__, delimiters):
        rows = [_split_line(line, delimiter, escape) for line in lines]
        data_rows = [row for row in rows if not row[0].startswith("#")] or rows
        frequencies = Counter(len(row) for row in data_rows[len(data_rows) // 2 :])
        n_columns = max(frequencies, key=lambda n_fields: (frequencies[n_fields], n_fields))
        if n_columns > 1:
            return delimiter, n_columns, rows
    return "\t", 1, [_split_line(line, "\t", escape) for line in lines]


def _split_line(line: str, delimiter: str, escape: str | None) -> list[str]:
    try:
        return [field.strip() for field in next(csv.reader([line], delimiter=delimiter, escapechar=escape))]
    except csv.Error:  # A field exceeds csv.field_size_limit(), so `delimiter` is not the file's.
        return [line]


def _is_key_header(field: str) -> bool:
    return normalize_header(field) in _KEY_HEADERS


def _is_complete_row(row: list[str], n_columns: int) -> bool:
    """Return False for comments and titles, including titles that a spreadsheet padded with delimiters."""
    is_comment = row[0].startswith("#") and not _is_key_header(row[0])
    return not is_comment and len(row) == n_columns and (n_columns == 1 or any(row[1:]))


def _is_header_row(row: list[str], n_columns: int) -> bool:
    return len(row) == n_columns > 1 and _is_key_header(row[0]) and all(row[1:]) and not any(map(is_number, row))


def _is_short_header(candidate: list[str], rows: list[list[str]], n_columns: int) -> bool:
    """Return whether `candidate` is the header of `rows` without a field for the row names, as R writes it."""
    if len(candidate) != n_columns - 1 or not all(candidate[1:]) or candidate[0].startswith("#"):
        return False
    if any(map(is_number, rows[0][1:])):
        return not _is_key_header(rows[0][0]) or not rows[0][-1]
    return not _is_key_header(rows[0][0]) and not any(is_number(field) for row in rows[1:3] for field in row[1:])
