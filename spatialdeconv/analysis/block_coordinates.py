"""The coordinates in which the spots of an estimate are split into spatial blocks."""

import numpy as np
import pandas as pd

from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.runtime.events import emit_warning


def build_block_coordinates(estimate: ProportionEstimate) -> np.ndarray:
    """Return coordinates of shape (n_spots, 2) in which the samples do not overlap, or else the row order."""
    columns = estimate.spot_columns
    if "x" not in columns:
        emit_warning(
            f"{estimate.source_name}: has no coordinates, so blocks are consecutive rows. Standard errors are too "
            "small if the rows are not in spatial order."
        )
        return np.column_stack([np.arange(len(estimate.spots)), np.zeros(len(estimate.spots))])
    coordinates = np.nan_to_num(np.column_stack([columns["x"], columns["y"]]).astype(float))
    if "sample" in columns:
        coordinates[:, 0] += 10 * np.ptp(coordinates) * pd.Categorical(columns["sample"]).codes
    return coordinates
