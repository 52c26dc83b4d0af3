"""Single-file outputs, each with a checksum that shows whether it is still byte for byte as it was written.

| Output | Location of the checksum |
|---|---|
| Parquet table | Footer, next to the run record |
| TSV table | Sidecar `NAME.json`, next to the run record |
| HTML page | Trailing comment |
| Export | Hidden sidecar `.NAME.checksum` |
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from spatialdeconv.datatypes.table_specs import Columns
from spatialdeconv.errors import DataError
from spatialdeconv.storage.atomic import stage_file, validate_regular_file
from spatialdeconv.storage.checksums import compute_file_checksum, compute_text_checksum
from spatialdeconv.storage.manifest import build_overwrite_error, validate_no_input_overwrite
from spatialdeconv.storage.run_record import RUN_RECORD_NAME, RunRecord, find_run_record, read_json_object
from spatialdeconv.storage.tables import CHECKSUM_KEY, is_parquet, write_table

PAGE_NAME = "report.html"
FIGURES_NAME = "figures"
_RECORD_KEY = "spatialdeconv"
# A sidecar is committed before its file. After a crash between the two, the file still has this checksum.
_PREVIOUS_CHECKSUM_KEY = "spatialdeconv_previous_checksum"
_PAGE_TRAILER = "<!-- spatialdeconv checksum {} -->\n"
_PAGE_TRAILER_BYTES = len(_PAGE_TRAILER.format(compute_text_checksum("")))


def get_figures_directory(page_path: Path) -> Path:
    """Return the directory of the figures and the run record of a report."""
    return page_path.with_name(FIGURES_NAME if page_path.name == PAGE_NAME else f"{page_path.stem}_{FIGURES_NAME}")


def get_sidecar_path(path: Path, has_record: bool = True) -> Path:
    """Return the path of the JSON file with the checksum of `path`."""
    return path.with_name(f"{path.name}.json" if has_record else f".{path.name}.checksum")


def read_file_record(path: Path) -> RunRecord | None:
    """Return the run record of a table from `write_recorded_table`, or None for any other table.

    Raises `ValueError` or `pyarrow.ArrowException` if the record or the Parquet footer is corrupt.
    """
    if is_parquet(path):
        content = json.loads((pq.read_metadata(path).metadata or {}).get(_RECORD_KEY.encode(), "{}"))
    else:
        content = json.loads(get_sidecar_path(path).read_bytes()) if get_sidecar_path(path).is_file() else {}
    return RunRecord.model_validate(content) if "format_version" in content else None


def find_current_record(path: Path) -> RunRecord | None:
    """Return the run record of a table only if the table's content matches the checksum stored with that record."""
    with suppress(OSError, ValueError, pa.ArrowException):
        if record := read_file_record(path):
            if is_parquet(path):
                footer = pq.read_metadata(path)
                data_bytes = path.stat().st_size - footer.serialized_size - 8  # footer length and magic number
                is_current = (
                    footer.metadata.get(CHECKSUM_KEY.encode()) == compute_file_checksum(path, data_bytes).encode()
                )
            else:
                is_current = record.metadata.get(CHECKSUM_KEY) == compute_file_checksum(path)
            return record if is_current else None
    return None


def is_unmodified_output(path: Path) -> bool:
    """Return whether spatialdeconv wrote the file `path` and its content has not changed since."""
    if not path.is_file():
        return False
    if _has_valid_trailer(path) or (is_parquet(path) and find_current_record(path)):
        return True
    sidecars = [read_json_object(get_sidecar_path(path, has_record)) for has_record in (True, False)]
    checksums = [sidecar.get(key) for sidecar in sidecars for key in (CHECKSUM_KEY, _PREVIOUS_CHECKSUM_KEY)]
    if report_record := find_run_record(get_figures_directory(path) / RUN_RECORD_NAME):
        checksums.append(report_record.metadata.get("page"))  # pages of version 0.1.0 have no trailer
    return any(checksums) and compute_file_checksum(path) in checksums


def _has_valid_trailer(path: Path) -> bool:
    with path.open("rb") as file:
        body_bytes = file.seek(max(0, file.seek(0, os.SEEK_END) - _PAGE_TRAILER_BYTES))
        trailer = file.read().decode(errors="replace")
    return trailer.startswith("<!--") and trailer == _PAGE_TRAILER.format(compute_file_checksum(path, body_bytes))


def validate_output_file(path: Path, input_files: Sequence[Path], force: bool, step_name: str | None = None) -> None:
    """Raise unless `path` is missing, empty or an unmodified output, or `force` is set.

    Regardless of `force`, an input is rejected, and so is the table of a step other than `step_name`.
    """
    validate_no_input_overwrite([path], input_files)
    validate_regular_file(path)
    if step_name:
        validate_same_step(path, find_current_record(path), step_name)
    if not force and path.exists() and path.stat().st_size and not is_unmodified_output(path):
        raise build_overwrite_error(path)


def validate_same_step(path: Path, record: RunRecord | None, step_name: str) -> None:
    """Raise `DataError` if `record`, the run record of the output `path`, belongs to another step."""
    if record and record.step != step_name:
        raise DataError(
            f"{path}: contains the result of `{record.step}`, which `{step_name}` would replace. Pass another -o."
        )


@contextmanager
def stage_managed_file(
    path: Path, input_files: Sequence[Path], force: bool, record: RunRecord | None = None
) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success, subject to `validate_output_file`.

    Unless the file is Parquet, its checksum and `record` are written to a sidecar.
    """
    step_name = record.step if record else "export"
    with stage_file(path) as staged_path:
        validate_output_file(path, input_files, force, step_name)
        yield staged_path
        validate_output_file(path, input_files, force, step_name)
        if is_parquet(path):
            return
        sidecar_path = get_sidecar_path(path, has_record=record is not None)
        validate_no_input_overwrite([sidecar_path], input_files)
        if not force and sidecar_path.exists() and CHECKSUM_KEY not in read_json_object(sidecar_path):
            raise build_overwrite_error(sidecar_path)
        content = json.loads(record.to_json()) if record else {}
        content[CHECKSUM_KEY] = compute_file_checksum(staged_path)
        if is_unmodified_output(path):
            content[_PREVIOUS_CHECKSUM_KEY] = compute_file_checksum(path)
        with stage_file(sidecar_path) as staged_sidecar:
            staged_sidecar.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def write_recorded_table(
    path: Path, columns: Columns, record: RunRecord, input_files: Sequence[Path], force: bool
) -> None:
    """Write a Parquet or TSV table together with its run record and checksum."""
    with stage_managed_file(path, input_files, force, record) as staged_path:
        write_table(staged_path, columns, {_RECORD_KEY: record.to_json()}, embed_checksum=True)


def write_page(path: Path, html: str, input_files: Sequence[Path], force: bool) -> None:
    """Write an HTML page, followed by a comment with its checksum."""
    with stage_file(path) as staged_path:
        staged_path.write_text(html, encoding="utf-8")
        with staged_path.open("a", encoding="utf-8") as file:
            file.write(_PAGE_TRAILER.format(compute_file_checksum(staged_path)))
        validate_output_file(path, input_files, force)
