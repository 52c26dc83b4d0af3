"""Opens the fit of the count model that `classify` and `expression` start from."""

from pathlib import Path

import numpy as np

from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.errors import UsageError
from spatialdeconv.storage.result_directory import Result
from spatialdeconv.storage.run_record import RUN_RECORD_NAME


def find_fit_directory(path: Path) -> Path:
    """Return the directory that `path` stands for: that of a run.json, or the `fit` of an output directory of `run`."""
    directory = path.parent if path.name == RUN_RECORD_NAME else path
    return directory / "fit" if (directory / "fit" / RUN_RECORD_NAME).is_file() else directory


def open_count_fit(path: Path, step_name: str) -> Result:
    """Open the fit in the directory `path`, and reject a least-squares fit."""
    fit = Result.open(path, "fit")
    if fit.run_record.fit_model != "counts":
        raise UsageError(f"{path}: is a least-squares fit, but `{step_name}` models counts. Refit with --model counts.")
    return fit


def read_fit_estimate(fit: Result, *, with_errors: bool = True) -> ProportionEstimate:
    """Read the proportions of `fit`, with the coordinates and sample of each spot."""
    names = [name for name in ("status", "x", "y", "sample") if name in fit.columns("spots")]
    columns = fit.arrow("spots", names).to_pandas(strings_to_categorical=True)
    errors = fit.matrix("standard_errors", np.float32) if with_errors else None
    arrays = fit.matrix("proportions"), errors, columns.pop("status").array
    shared_errors = fit.matrix("shared_errors", np.float32) if with_errors and fit.has("shared_errors") else None
    return ProportionEstimate(
        str(fit.folder), fit.spots(), fit.types(), *arrays, dict(columns.items()), shared_errors=shared_errors
    )
