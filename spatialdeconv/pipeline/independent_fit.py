"""Opens the unsmoothed proportions that `compare` and `niches` start from, whichever model fitted them."""

from pathlib import Path

import numpy as np

from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.datatypes.table_specs import SHARED_ERRORS_TABLE
from spatialdeconv.errors import UsageError
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.upstream import find_upstream_fit
from spatialdeconv.storage.result_directory import Result
from spatialdeconv.storage.run_record import RUN_RECORD_NAME


def open_independent_fit(context: RunContext, directory: Path) -> Result:
    """Open the fit in `directory` or in its subdirectory `fit`, or the fit that `directory` was smoothed from."""
    directory = directory / "fit" if (directory / "fit" / RUN_RECORD_NAME).is_file() else directory
    if (fit := find_upstream_fit(context, Result.open(directory, "fit", "smooth"))) is None:
        raise UsageError(
            f"{directory}: was smoothed from a table, and smoothing creates co-location and blurs the borders of "
            "regions. Pass the directory that `fit` wrote."
        )
    return fit


def read_proportion_estimate(result: Result, *, with_shared_errors: bool = True) -> ProportionEstimate:
    """Read the proportions of a fit or a smoothed result, with the coordinates and sample of each spot."""
    names = [name for name in ("status", "x", "y", "sample") if name in result.columns("spots")]
    columns = result.arrow("spots", names).to_pandas(strings_to_categorical=True)
    has_errors = with_shared_errors and result.has(SHARED_ERRORS_TABLE.name)
    return ProportionEstimate(
        *(str(result.folder), result.spots(), result.types(), result.matrix("proportions")),
        spot_columns=dict(columns.items()),
        shared_errors=result.matrix(SHARED_ERRORS_TABLE.name, np.float32) if has_errors else None,
    )
