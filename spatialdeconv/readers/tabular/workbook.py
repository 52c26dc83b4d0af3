"""Conversion of an Excel workbook to delimited text, so that one parser reads every table."""

import re
import zipfile
from functools import lru_cache
from pathlib import Path

import pyarrow as pa

from spatialdeconv.errors import CorruptFileError, DataError, format_name_list

MAX_WORKBOOK_CELLS = 50_000_000
MAX_WORKBOOK_BYTES = 2 << 30  # uncompressed

_DIMENSION_PATTERN = re.compile(rb'dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')


def is_workbook(path: Path) -> bool:
    """Return whether `path` is named like an Excel workbook."""
    return path.suffix.lower() in (".xlsx", ".xlsm")


def read_workbook_text(path: Path) -> pa.Buffer:
    """Return the only visible, nonempty sheet as tab-delimited UTF-8, with the stored results of formulas."""
    status = path.stat()
    return _convert_workbook(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=1)  # A table is opened several times, to detect its format and dialect and to parse it.
def _convert_workbook(path: Path, file_version: tuple[int, ...]) -> pa.Buffer:
    import python_calamine as calamine

    try:
        _validate_declared_size(path)
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            names = [
                sheet.name
                for sheet in workbook.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible and sheet.typ == calamine.SheetTypeEnum.WorkSheet
            ]
            sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
            sheets = [sheet for sheet in sheets if sheet.height]
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise CorruptFileError.from_cause(path, f"{error}; a workbook must not have a password") from error
    if len(sheets) > 1:
        raise DataError(
            f"{path}: has data in the sheets {format_name_list((sheet.name for sheet in sheets), 8)}; expected one. "
            "Hide the other sheets, or copy the table to its own workbook."
        )
    text = pa.BufferOutputStream()
    for row in sheets[0].iter_rows() if sheets else ():
        text.write(("\t".join(map(_format_cell, row)) + "\n").encode())
    return text.getvalue()


def _format_cell(value: object) -> str:
    """Format a cell. Whole numbers have no decimal point, because they can be names."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return '"' + str(value).replace('"', '""') + '"' if value != "" else ""


def _validate_declared_size(path: Path) -> None:
    """Reject a workbook above the limits. A sheet is loaded as a dense rectangle, including its empty cells."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise DataError(f"{path}: exceeds {MAX_WORKBOOK_BYTES >> 30} GiB uncompressed. Save it as CSV.")
        for name in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
            with archive.open(name) as member:
                match = _DIMENSION_PATTERN.search(member.read(4096))
            if match is None:
                continue
            n_columns = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(match[1])))
            if n_columns * int(match[2]) > MAX_WORKBOOK_CELLS:
                raise DataError(
                    f"{path}: a sheet extends to cell {(match[1] + match[2]).decode()}, which exceeds the limit of "
                    f"{MAX_WORKBOOK_CELLS:,} cells. Delete unused rows and columns, or save it as CSV."
                )
