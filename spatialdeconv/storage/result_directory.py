"""Read access to the result of one step, and to the results in one output directory."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from spatialdeconv.config.base import ConfigSection
from spatialdeconv.datatypes.names import to_string_index, unescape_type_name
from spatialdeconv.errors import DataError, UsageError, format_suggestion
from spatialdeconv.storage.checksums import compute_file_checksum
from spatialdeconv.storage.run_record import FORMAT_VERSION, RUN_RECORD_NAME, RunRecord, TableRecord
from spatialdeconv.storage.tables import iter_table_batches

STEP_NAMES = ("fit", "smooth", "residuals", "classify", "expression", "compare", "niches", "sweep")
_TRANSPOSE_BATCH_ROWS = 8192  # small enough to transpose in the CPU cache


@dataclass(frozen=True)
class Result:
    """The complete result of one step.

    Attributes
    ----------
    folder
        Absolute path of the result directory.
    record
        The content of `run.json`.
    """

    folder: Path
    record: dict[str, Any]
    _verified_tables: set[str] = field(default_factory=set, repr=False, compare=False)

    @classmethod
    def open(cls, folder: Path, *steps: str) -> Self:
        """Open a result directory. If `steps` are given, one of them must have written it."""
        path = folder / RUN_RECORD_NAME
        expected_steps = " or ".join(f"`{step}`" for step in steps) or "a step"
        hint = f"Pass the directory that {expected_steps} wrote."
        if not path.is_file():
            raise DataError(f"{folder}: has no {RUN_RECORD_NAME}, so it is not a complete result. {hint}")
        try:
            result = cls(Path(os.path.abspath(folder)), json.loads(path.read_bytes()))
            if (version := int(result.record["format_version"])) > FORMAT_VERSION:
                raise DataError(f"{path}: a newer release wrote it, in format {version}. Upgrade spatialdeconv.")
            step = result.run_record.step
        except (ValueError, KeyError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise DataError(f"{path}: is corrupt or not a run record ({cause}). Rerun {expected_steps}.") from error
        if steps and step not in steps:
            raise DataError(f"{folder}: contains the result of `{step}`. {hint}")
        return result

    @cached_property
    def run_record(self) -> RunRecord:
        """The typed form of `record`."""
        return RunRecord.model_validate(self.record)

    @property
    def identifying_files(self) -> list[Path]:
        """The tables whose checksum identifies this result. `run.json` is excluded, because its timings vary."""
        return [self.path(table) for table in ("proportions", "spots", "genes") if self.has(table)]

    def has(self, table: str) -> bool:
        """Return whether the result contains `table`."""
        return table in self.run_record.tables

    def path(self, table: str) -> Path:
        """Return the path of the file of `table`."""
        return self.folder / self._get_table_record(table).file

    def columns(self, table: str) -> list[str]:
        """Return the column names of `table`."""
        return list(self._get_table_record(table).columns)

    def arrow(self, table: str, columns: Sequence[str] | None = None) -> pa.Table:
        """Read `table`, or only its `columns`, as an Arrow table."""
        return pa.concat_tables(self._iter_batches(table, self.columns(table) if columns is None else columns))

    def table(self, table: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Read `table`, or only its `columns`, as a DataFrame."""
        return self.arrow(table, columns).to_pandas()

    def types(self, table: str = "proportions") -> tuple[str, ...]:
        """Return the cell types of a table with one column per type."""
        key, *columns = self.columns(table)
        return tuple(unescape_type_name(column, key) for column in columns)

    def matrix(self, table: str, dtype: type = np.float64) -> np.ndarray:
        """Read a table without its key column, as a row-major array of shape (n_rows, n_types) with NaN for null."""
        columns = self.columns(table)[1:]
        values: np.ndarray = np.empty((self._get_table_record(table).rows, len(columns)), dtype)
        start = 0
        for row_group in self._iter_batches(table, columns):
            for batch in row_group.to_batches(_TRANSPOSE_BATCH_ROWS):
                arrays = [column.to_numpy(zero_copy_only=False) for column in batch]
                values[start : start + len(batch)] = np.array(arrays).T
                start += len(batch)
        return values

    def spots(self) -> pd.Index:
        """Read the spot names, in row order."""
        return to_string_index(self.arrow("spots", ["spot"])[0])

    def locate(self, path: Path | str) -> Path:
        """Return the current location of a recorded path: relative to the result if it exists there, else unchanged."""
        relocated_path = Path(os.path.normpath(self.folder / os.path.relpath(path, self.run_record.directory)))
        return relocated_path if relocated_path.exists() else Path(path)

    def locate_input_files(self, name: str) -> list[Path]:
        """Return the current locations of the files of the input `name`."""
        return [self.locate(file) for file in self.run_record.inputs[name].files]

    def source[S: ConfigSection](self, name: str, kind: type[S]) -> S:
        """Return the settings with which the input `name` was read, with its paths at their current locations."""

        def relocate_paths(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: relocate_paths(item) for key, item in value.items()}
            if isinstance(value, tuple):
                return [relocate_paths(item) for item in value]
            return self.locate(value) if isinstance(value, Path) else value

        recorded_source = kind.model_validate(self.run_record.inputs[name].source)
        return kind.model_validate(relocate_paths(recorded_source.model_dump(exclude_unset=True)))

    def _get_table_record(self, table: str) -> TableRecord:
        if not self.has(table):
            raise UsageError(
                f"{self.folder}: has no table {table!r}. {format_suggestion(table, self.run_record.tables)}"
            )
        return self.run_record.tables[table]

    def _iter_batches(self, table: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Verify the table's checksum first, because an edit could break the row alignment between tables."""
        record, path = self._get_table_record(table), self.path(table)
        for column in columns:
            if column not in record.columns:
                raise UsageError(f"{path}: has no column {column!r}. {format_suggestion(column, record.columns)}")
        if table not in self._verified_tables:
            if not path.is_file() or compute_file_checksum(path) != self.run_record.outputs.get(record.file):
                step = self.run_record.step
                raise DataError(
                    f"{path}: is missing, or was changed after `{step}` wrote it. Rerun `{step}` with --force."
                )
            self._verified_tables.add(table)
        return iter_table_batches(path, record, columns)


@dataclass
class ResultSet:
    """The mutually consistent results in one output directory."""

    directory: Path
    fit: Result | None = None
    smooth: Result | None = None
    residuals: Result | None = None
    classify: Result | None = None
    expression: Result | None = None
    compare: Result | None = None
    niches: Result | None = None
    sweep: Result | None = None
    graph_path: Path | None = None
    notices: list[str] = field(default_factory=list)  # one message per excluded result

    @property
    def estimate(self) -> Result | None:
        """The result with the final proportions."""
        return self.smooth or self.fit

    @property
    def steps(self) -> list[Result]:
        """The results that are present, in the order of STEP_NAMES."""
        return [result for step in STEP_NAMES if (result := getattr(self, step))]


def collect_distinct_warnings(results: Iterable[Result]) -> dict[str, str]:
    """Map each warning to the first step that emitted it. Steps that read the same input repeat its warnings."""
    steps_by_warning: dict[str, str] = {}
    for result in results:
        for warning in result.run_record.warnings:
            steps_by_warning.setdefault(warning, result.run_record.step)
    return steps_by_warning
