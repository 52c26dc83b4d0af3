"""Result objects of the AnnData API, which expose the output tables as DataFrames."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis.anndata_fields import align_to_observations
from spatialdeconv.analysis.fit import FitResult
from spatialdeconv.analysis.smooth import SmoothResult
from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.datatypes.table_specs import AnalysisResult
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.fit.intervals import compute_bound
from spatialdeconv.preprocessing.spot_matching import match_names
from spatialdeconv.tools.inputs import AnnDataSlide


@dataclass(frozen=True, repr=False)
class SpotGraph:
    """A weighted graph, with the keys of its spots and its run.json entries."""

    spots: pd.Index
    graph: Graph
    metadata: dict[str, Any]

    @property
    def edges(self) -> pd.DataFrame:
        """One row per edge, with the columns `source`, `target`, `distance` and `weight`."""
        endpoints = {"source": self.spots[self.graph.source], "target": self.spots[self.graph.target]}
        return pd.DataFrame(endpoints | {"distance": self.graph.distance, "weight": self.graph.weight})

    def align_to_spots(self, spots: pd.Index) -> Graph:
        """Return the subgraph induced by `spots`, in that order, or raise `DataError` if one is not a node."""
        rows, _ = match_names(self.spots, spots)
        if missing_spots := format_name_list(spots[rows < 0]):
            raise DataError(f"graph: lacks the spots {missing_spots}. Build it from the AnnData that was fitted.")
        return self.graph.induce_subgraph(rows)


@dataclass(frozen=True, repr=False)
class TableResult:
    """The output of one operation."""

    result: AnalysisResult

    @property
    def metadata(self) -> dict[str, Any]:
        """The entries that the corresponding command writes to run.json."""
        return self.result.metadata

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables that the corresponding command writes, by name. They are computed on first access."""
        return {spec.name: pd.DataFrame(columns) for spec, columns in self.result.iter_tables()}

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.result.format_summary()}>"


@dataclass(frozen=True, repr=False)
class EstimateResult(TableResult):
    """Independent or smoothed RNA proportions of the observations of an AnnData."""

    result: FitResult | SmoothResult
    fit: FitResult  # `result` itself, or the fit that it smooths
    source: AnnDataSlide

    @property
    def proportions(self) -> pd.DataFrame:
        """Shape (n_obs, n_types), indexed by `obs_names`. NaN for observations off tissue or without an estimate."""
        return self._build_frame(self.result.estimate.proportions)

    @property
    def standard_errors(self) -> pd.DataFrame:
        """Standard errors of `proportions`, with the same shape and index."""
        return self._build_frame(self.result.estimate.standard_errors)

    @property
    def lower_bounds(self) -> pd.DataFrame:
        """Lower bounds of the 90% intervals of `proportions`, with the same shape and index."""
        return self._build_bound_frame(is_upper=False)

    @property
    def upper_bounds(self) -> pd.DataFrame:
        """Upper bounds of the 90% intervals of `proportions`, with the same shape and index."""
        return self._build_bound_frame(is_upper=True)

    @property
    def shared_errors(self) -> pd.DataFrame | None:
        """The part of `standard_errors` that averaging over spots does not reduce. None for least squares."""
        errors = self.result.estimate.shared_errors
        return None if errors is None else self._build_frame(errors)

    def _build_bound_frame(self, is_upper: bool) -> pd.DataFrame:
        estimate = self.result.estimate
        assert estimate.standard_errors is not None
        return self._build_frame(compute_bound(estimate.proportions, estimate.standard_errors, is_upper=is_upper))

    def _build_frame(self, values: np.ndarray | None) -> pd.DataFrame:
        return align_to_observations(
            values, self.source.spot_indices, self.source.obs_names, self.result.estimate.types
        )
