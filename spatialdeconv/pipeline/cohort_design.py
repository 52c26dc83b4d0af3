"""The samples of a finished cohort, with their annotations, fits and region tables."""

import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from spatialdeconv.errors import DataError, UsageError, format_name_list, format_suggestion
from spatialdeconv.readers.annotation_tables import read_regions
from spatialdeconv.storage.result_directory import Result
from spatialdeconv.storage.run_record import RUN_RECORD_NAME, find_run_record

_UNIT_COLUMN_PATTERN = re.compile(r"(?i)(patient|donor|subject|individual|animal|mouse)([ _.]?id)?")


@dataclass(frozen=True)
class CohortResult:
    """The output directory of `run` on a cohort."""

    combined: Result
    annotations: pd.DataFrame  # one row per sample, as text: `sample`, then the columns of the sample sheet

    @classmethod
    def find(cls, directory: Path) -> CohortResult | None:
        """Open `directory`, or return None if it is not the output of a cohort."""
        record = find_run_record(directory / RUN_RECORD_NAME)
        if record is None and (directory / "index.html").is_file():
            raise DataError(f"{directory}: is an incomplete cohort. Fix or remove the failed samples, and rerun `run`.")
        if record is None or record.step != "combine":
            return None
        combined = Result.open(directory)
        columns = combined.columns("status")
        return cls(combined, combined.table("status", columns[: columns.index("status")]).astype("string"))

    @property
    def directories(self) -> dict[str, Path]:
        """The output directory of each sample, by name."""
        return {name: self.combined.folder / name for name in self.annotations["sample"]}

    def detect_unit_column(self, column: str | None) -> str:
        """Return `column` or, by default, the first annotation that names an individual, or else `sample`."""
        return column or next(filter(_UNIT_COLUMN_PATTERN.fullmatch, self.annotations.columns), "sample")

    def get_labels(self, column: str, flag: str) -> dict[str, str]:
        """Return each sample's value of the annotation `column`, which `flag` selected."""
        if column not in self.annotations:
            hint = format_suggestion(column, self.annotations.columns)
            raise UsageError(f"{self.combined.folder}: the samples have no annotation {column!r} ({flag}). {hint}")
        labels = self.annotations.set_index("sample", drop=False)[column].fillna("")
        if missing_samples := format_name_list(labels.index[labels == ""]):
            raise DataError(
                f"{self.combined.folder}: {column!r} is empty for {missing_samples}. Complete the sample sheet, and "
                "rerun `run`."
            )
        return labels.to_dict()

    def find_region_table(self, sample: str) -> tuple[Path, str | None] | None:
        """Return the path and column of the regions that the config gave `sample`."""
        cache_key = self.combined.run_record.depends_on
        entries = cache_key.arguments.get("samples", ()) if cache_key else ()
        table = next((entry.get("regions") for entry in entries if entry["name"] == sample), None)
        return table and (self.combined.locate(Path(self.combined.run_record.directory, table[0])), table[1])

    def read_regions(self, sample: str, spots: pd.Index) -> tuple[Path, pd.Categorical]:
        """Read the region of each of the `spots` of `sample`, and return it with the table's path."""
        if (table := self.find_region_table(sample)) is None:
            raise UsageError(f"{self.combined.folder}: sample {sample} has no `regions`. Add them, and rerun `run`.")
        return table[0], read_regions(*table, spots)
