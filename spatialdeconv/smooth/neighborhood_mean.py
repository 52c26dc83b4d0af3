"""The composition that the graph predicts for each spot, from the independent fits of the other spots."""

import itertools
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from spatialdeconv.runtime.threads import map_blocks
from spatialdeconv.smooth.laplacian_prior import ROWS_PER_BLOCK, LaplacianPrior

PREDICTOR_NAMES = ("neighbors", "second_neighbors", "component")
_MIN_COMPONENT_COEFFICIENT = 0.03  # so that a type that no nearby spot contains keeps a positive prior probability
_SLIDE_PSEUDO_SPOTS = 20  # shrinks the mean of a small connected component toward the mean of the slide
_FALLBACK_WEIGHT = 1e-3  # of the component's mean in each local mean, for spots whose neighbors have no data


@dataclass(frozen=True)
class NeighborhoodMean:
    """A convex combination of the predictors `PREDICTOR_NAMES`."""

    proportions: np.ndarray  # (n_spots, n_types) float32; rows sum to 1
    coefficients: np.ndarray  # (3,), summing to 1


def estimate_neighborhood_mean(proportions: np.ndarray, prior: LaplacianPrior) -> NeighborhoodMean:
    """Regress each spot's fit on the weighted means at one and two edges, and on the mean of its component.

    Parameters
    ----------
    proportions
        The independent fit, shape (n_spots, n_types), with a row of NaN for a spot without data.
    prior
        The graph. The local means are those of a random walk on its weights, without the walks that return.
    """
    n_spots, n_types = proportions.shape
    values = proportions.astype(np.float32)
    values[np.isnan(values[:, 0])] = 0
    inverse_degree = np.divide(1, prior.degree, out=np.zeros(n_spots), where=prior.degree > 0)
    adjacency = prior.adjacency
    probabilities = (adjacency.data * np.repeat(inverse_degree, np.diff(adjacency.indptr))).astype(np.float32)
    transition = sp.csr_array((probabilities, adjacency.indices, adjacency.indptr), shape=adjacency.shape)
    reverse_probabilities = probabilities * (adjacency.data * inverse_degree[adjacency.indices])
    return_probability = sp.csr_array((reverse_probabilities, adjacency.indices, adjacency.indptr)).sum(axis=1)
    first_step, component_means = transition @ values, _compute_component_means(values, prior.components)

    def normalize_local_mean(sums: np.ndarray, component_mean: np.ndarray) -> np.ndarray:
        sums = np.maximum(sums, 0) + np.float32(_FALLBACK_WEIGHT) * component_mean
        return sums / np.einsum("ik->i", sums)[:, None]

    def accumulate_block(start: int, stop: int) -> np.ndarray:
        # Overwrites the block of `values` with the second predictor, to bound memory at two float32 matrices.
        rows, columns = slice(start, stop), np.empty((4, stop - start, n_types), np.float32)
        columns[2], columns[3] = component_means[prior.components[rows]], values[rows]
        second_step = transition[rows] @ first_step - return_probability[rows, None].astype(np.float32) * values[rows]
        columns[0] = normalize_local_mean(first_step[rows], columns[2])
        columns[1] = values[rows] = normalize_local_mean(second_step, columns[2])
        columns[:, np.isnan(proportions[rows, 0]) | (prior.degree[rows] == 0)] = 0
        flat_columns = columns.reshape(4, -1).astype(float)
        return np.einsum("ai,bi->ab", flat_columns[:3], flat_columns)

    products = np.sum(map_blocks(accumulate_block, n_spots, ROWS_PER_BLOCK), axis=0)
    coefficients = _solve_nonnegative_least_squares(products[:, :3], products[:, 3])
    coefficients[2] = max(coefficients[2], _MIN_COMPONENT_COEFFICIENT)
    coefficients /= coefficients.sum()
    first, second, component = coefficients.astype(np.float32)

    def combine_block(start: int, stop: int) -> None:
        component_mean = component_means[prior.components[start:stop]]
        values[start:stop] *= second
        values[start:stop] += first * normalize_local_mean(first_step[start:stop], component_mean)
        values[start:stop] += component * component_mean

    map_blocks(combine_block, n_spots, ROWS_PER_BLOCK)
    return NeighborhoodMean(values, coefficients)


def _compute_component_means(values: np.ndarray, components: np.ndarray) -> np.ndarray:
    """Return the shrunken mean composition of each connected component, shape (n_components, n_types), float32."""
    membership = sp.csc_array((np.ones(len(values), np.float32), components, np.arange(len(values) + 1)))
    sums = membership @ values
    slide_sums = sums.sum(axis=0, dtype=float) + 1e-6
    sums += (_SLIDE_PSEUDO_SPOTS * slide_sums / slide_sums.sum()).astype(np.float32)
    return sums / sums.sum(axis=1, keepdims=True)


def _solve_nonnegative_least_squares(gram: np.ndarray, target_products: np.ndarray) -> np.ndarray:
    """Solve the normal equations on every support, and return the best nonnegative solution.

    For three coefficients this costs less than importing `scipy.optimize`.
    """
    solutions = [
        np.linalg.lstsq(gram * np.outer(support, support), target_products * support, rcond=1e-9)[0] * support
        for support in itertools.product((0, 1), repeat=len(gram))
    ]
    return max((solution for solution in solutions if solution.min() >= 0), key=target_products.dot)
