"""The parts of an R object that correspond to those of an AnnData."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.datatypes.dataset import InputFormat
from spatialdeconv.datatypes.names import find_coordinate_columns
from spatialdeconv.readers.r_objects.values import RValue, UnsupportedObjectError


@dataclass(frozen=True)
class LayerPart:
    """A matrix of genes × cells with its names. A split Seurat layer has one part per sample."""

    matrix: RValue
    genes: pd.Index | None
    cells: pd.Index | None


@dataclass(frozen=True)
class RExperiment:
    """Layers and annotations. Annotations are indexed by name, or are in the order of every layer."""

    layout: InputFormat
    layers: dict[str, list[LayerPart]]
    cell_table: pd.DataFrame = field(default_factory=pd.DataFrame)
    gene_table: pd.DataFrame = field(default_factory=pd.DataFrame)
    coordinates: pd.DataFrame | None = None  # the columns x and y, with the index of `cell_table`
    sample_columns: tuple[str, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)


def convert_frame(frame: RValue) -> pd.DataFrame:
    """Convert a data.frame, a DataFrame or a matrix. Without row names, the result has a `RangeIndex`."""
    if frame.is_matrix:
        return pd.DataFrame(frame.to_transposed_matrix().T, *frame.get_dimension_names())
    row_names = (frame["row.names"] or frame["rownames"]).to_names()
    return pd.DataFrame({name: column.array for name, column in frame.to_columns().items()}, row_names)


def select_coordinates(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the recognized coordinate columns of `frame`, or else its first two, as `x` and `y`."""
    if frame.shape[1] < 2:
        raise UnsupportedObjectError(f"its coordinates have {frame.shape[1]} columns; expected x and y")
    names = find_coordinate_columns(frame.columns) or frame.columns[:2]
    return frame[list(names)].astype(np.float64).set_axis(["x", "y"], axis=1)
