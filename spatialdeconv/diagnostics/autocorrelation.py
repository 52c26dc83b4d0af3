"""Spatial autocorrelation of residuals: Moran's I (Moran, 1950)."""

import numpy as np

from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.diagnostics.base import ResidualModel

_EDGE_CHUNK_SIZE = 2_000_000
_SAMPLED_EDGE_COUNT = 3000


def compute_morans_i(values: np.ndarray, graph: Graph) -> tuple[float, float]:
    """Return Moran's I of `values`, shape (n_spots,), and its z-score under the normality assumption.

    Spots with NaN are excluded. The results are NaN with fewer than three spots, no edges or constant values.
    """
    has_value = ~np.isnan(values)
    if (n_spots := int(has_value.sum())) < 3:
        return np.nan, np.nan
    centered = np.where(has_value, values - values[has_value].mean(), 0)
    cross_product, squared_weights, degrees = 0.0, 0.0, np.zeros(len(values))
    for start in range(0, len(graph.weight), _EDGE_CHUNK_SIZE):
        chunk = slice(start, start + _EDGE_CHUNK_SIZE)
        source, target = graph.source[chunk], graph.target[chunk]
        weight = graph.weight[chunk] * (has_value[source] & has_value[target] if n_spots < len(values) else 1)
        cross_product += weight @ (centered[source] * centered[target])
        squared_weights += weight @ weight
        degrees += np.bincount(source, weight, len(values)) + np.bincount(target, weight, len(values))
    # The weight sums S0, S1 and S2 of Cliff and Ord (1981), for a symmetric weight matrix.
    s0, s1, s2, sum_of_squares = degrees.sum(), 4 * squared_weights, 4 * degrees @ degrees, centered @ centered
    if s0 == 0 or sum_of_squares == 0:
        return np.nan, np.nan
    morans_i, null_mean = 2 * n_spots * cross_product / (s0 * sum_of_squares), -1 / (n_spots - 1)
    variance = (n_spots**2 * s1 - n_spots * s2 + 3 * s0**2) / ((n_spots**2 - 1) * s0**2) - null_mean**2
    return float(morans_i), float((morans_i - null_mean) / np.sqrt(variance)) if variance > 1e-15 else np.nan


def estimate_gene_morans_i(model: ResidualModel, graph: Graph, genes: np.ndarray) -> np.ndarray:
    """Estimate Moran's I of the standardized residuals of the ascending `genes`, from the edges of sampled spots."""
    is_sampled, has_estimate = np.zeros(graph.n_spots, bool), ~np.isnan(model.proportions[:, 0])
    is_sampled[model.shuffled_rows[: _SAMPLED_EDGE_COUNT * graph.n_spots // max(2 * len(graph.weight), 1) + 1]] = True
    edges = np.flatnonzero(is_sampled[graph.source] | is_sampled[graph.target])
    edges = edges[has_estimate[graph.source[edges]] & has_estimate[graph.target[edges]] & (graph.weight[edges] > 0)]
    if len(edges) < 2:
        return np.full(len(genes), np.nan)
    rows, endpoints = np.unique(np.concatenate([graph.source[edges], graph.target[edges]]), return_inverse=True)
    residuals = np.nan_to_num(model.compute_dense_residuals(rows, genes)[2])
    residuals -= residuals.mean(axis=0)
    weights = graph.weight[edges] / graph.weight[edges].sum()
    source_residuals, target_residuals = np.split(residuals[endpoints], 2)
    variance = weights @ (source_residuals**2 + target_residuals**2) / 2
    return weights @ (source_residuals * target_residuals) / np.where(variance > 0, variance, np.nan)
