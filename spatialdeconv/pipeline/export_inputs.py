"""Reads the estimate that `export` writes, with the calls and niches that were computed from the same fit."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis.anndata_fields import CALL_COLUMNS
from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.errors import DataError
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.upstream import InputStatus, check_input
from spatialdeconv.preprocessing.spot_matching import align_spots
from spatialdeconv.runtime.events import emit_warning
from spatialdeconv.storage.result_directory import Result
from spatialdeconv.storage.run_record import RUN_RECORD_NAME


def open_final_result(context: RunContext, directory: Path) -> Result:
    """Open the result in `directory` or, in the output directory of `run`, the smoothed result or else the fit."""
    directory = directory.parent if directory.name == RUN_RECORD_NAME else directory
    subdirectories = [directory / step for step in ("smooth", "fit") if (directory / step / RUN_RECORD_NAME).is_file()]
    result = Result.open(subdirectories[0] if subdirectories else directory, "smooth", "fit")
    if (entry := result.run_record.inputs.get("fit")) is None or entry.directory is None:
        return result
    fit_directory = subdirectories[1] if len(subdirectories) > 1 else result.locate(entry.directory)
    if not (fit_directory / RUN_RECORD_NAME).is_file():
        return result
    if check_input(context, result, "fit", Result.open(fit_directory).identifying_files) is not InputStatus.CURRENT:
        message = f"{result.folder}: is out of date, since it comes from another fit than {fit_directory}."
        if subdirectories:
            raise DataError(f"{message} Rerun `smooth`, or pass the directory of the step to export.")
        emit_warning(f"{message} Rerun `smooth` to use that fit.")
    return result


def read_export_estimate(provenance: Provenance, result: Result, cohort_directory: Path | None) -> ProportionEstimate:
    """Read `result`, and add `classify` and `niches` from its parent directory, or `niches` of its cohort."""
    provenance.input_files.extend(map(result.path, result.run_record.tables))
    names = [name for name in ("status", "sample", "ambiguous") if name in result.columns("spots")]
    table, spots = result.arrow("spots", names).to_pandas(strings_to_categorical=True), result.spots()
    columns: dict[str, Any] = {name: table[name].array for name in names[1:]}
    if "ambiguous" in columns:
        columns["ambiguous"] = columns["ambiguous"].astype("boolean")
    directory = result.folder.parent
    if calls := _find_dependent_result(provenance, result, directory / "classify"):
        calls_table = calls.arrow("calls", list(CALL_COLUMNS)).to_pandas(strings_to_categorical=True)
        columns |= {name: calls_table[column].array for column, name in CALL_COLUMNS.items()}
    # The cohort's niches take precedence, because their names mean the same in every sample.
    niches = cohort_directory and _find_dependent_result(provenance, result, cohort_directory / "niches")
    is_shared = niches is not None
    if niches := niches or _find_dependent_result(provenance, result, directory / "niches"):
        labels = niches.table("spots")
        labels = labels[labels["sample"] == directory.name] if is_shared else labels
        rows = align_spots(pd.Index(labels["spot"]), spots, niches.path("spots"))
        columns["niche"] = pd.Categorical(labels["niche"].astype("str")).take(rows, allow_fill=True)
    arrays = result.matrix("proportions"), result.matrix("standard_errors"), table["status"].array
    return ProportionEstimate(str(result.folder), spots, result.types(), *arrays, columns)


def _find_dependent_result(provenance: Provenance, result: Result, directory: Path) -> Result | None:
    """Open the result of the step that `directory` is named after, if it comes from the same fit as `result`."""
    if not (directory / RUN_RECORD_NAME).is_file():
        return None
    dependent, fit_entry = Result.open(directory), result.run_record.inputs.get("fit")
    if dependent.run_record.step != directory.name:
        return None
    checksums = {provenance.context.checksums.compute(result.identifying_files), fit_entry and fit_entry.checksum}
    if not any(entry.checksum in checksums for entry in dependent.run_record.inputs.values()):
        emit_warning(
            f"{directory}: does not come from the fit of {result.folder}, and is not exported. Rerun that step."
        )
        return None
    provenance.input_files.extend(map(dependent.path, dependent.run_record.tables))
    return dependent


def select_rows(estimate: ProportionEstimate, rows: np.ndarray, spots: pd.Index) -> ProportionEstimate:
    """Select `rows` of `estimate` and name them `spots`; the index -1 gives missing values."""

    def take_rows(values: Any) -> Any:
        return pd.api.extensions.take(values, rows, allow_fill=True)

    arrays = take_rows(estimate.proportions), take_rows(estimate.standard_errors), take_rows(estimate.status)
    columns = {name: take_rows(values) for name, values in estimate.spot_columns.items()}
    return ProportionEstimate(estimate.source_name, spots, estimate.types, *arrays, columns)
