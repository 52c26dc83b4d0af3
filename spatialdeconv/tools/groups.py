"""`compare` and `niches` on the results of the AnnData API."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from spatialdeconv.analysis import compare, niches
from spatialdeconv.config.groups import NicheSettings
from spatialdeconv.config.schema import Config
from spatialdeconv.datatypes.dataset import to_labels
from spatialdeconv.tools.inputs import AnnDataSlide, parse_options, read_obs_column
from spatialdeconv.tools.results import EstimateResult, SpotGraph, TableResult


@dataclass(frozen=True, repr=False)
class NicheLabelResult(TableResult):
    """The niches of the observations of an AnnData."""

    source: AnnDataSlide

    @property
    def niches(self) -> pd.Series:
        """The niche of each observation, indexed by `obs_names`. NaN if it is off tissue or has no estimate."""
        labels = self.tables["spots"]["niche"].array.take(self.source.spot_indices, allow_fill=True)
        return pd.Series(labels, self.source.obs_names, name="niche")


def compare_composition(fit: EstimateResult, *, by: str, unit: str | None = None) -> TableResult:
    """Test each type's mean proportion between every pair of groups of spots.

    Parameters
    ----------
    fit
        Output of `fit_proportions`. Of a smoothed result, the underlying fit is used.
    by
        The column of `adata.obs` with the region or condition of each observation.
    unit
        The column that identifies replicates, such as patients. By default they are the samples, and in a single
        sample spatial blocks.
    """
    groups = to_labels(read_obs_column(fit.source.slide, by))
    sample = compare.CompareSample(fit.fit.estimate, groups, _read_units(fit, unit))
    return TableResult(compare.compare_composition([sample], unit))


def find_niches(fit: EstimateResult, graph: SpotGraph, **options: Any) -> NicheLabelResult:
    """Cluster the neighborhoods of the spots, and test the co-location of each pair of types.

    Parameters
    ----------
    fit
        Output of `fit_proportions`. Of a smoothed result, the underlying fit is used.
    graph
        Output of `build_graph` or `get_graph`, with a node for every spot of `fit`.
    **options
        `count`, `hops`, `center_samples`, `seed`, and `unit`: the column of `adata.obs` that identifies replicates.
    """
    settings, config = parse_options(options, NicheSettings, Config)
    estimate, has_counts = fit.fit.estimate, fit.fit.model_fit.likelihood_inputs is not None
    median_counts = niches.compute_median_counts([estimate.spot_columns["total_counts"]] if has_counts else [])
    sample = niches.NicheSample(estimate, graph.align_to_spots(estimate.spots), units=_read_units(fit, settings.unit))
    return NicheLabelResult(niches.find_niches([sample], settings, median_counts, config.seed), fit.source)


def _read_units(fit: EstimateResult, column: str | None) -> pd.Categorical | None:
    return None if column is None else to_labels(read_obs_column(fit.source.slide, column))
