"""Approximate posterior standard errors. They are smaller than the fit's because of the prior, not of new data."""

import numpy as np

from spatialdeconv.numerics.jit import nonallocating_kernel
from spatialdeconv.numerics.simplex import MAX_STANDARD_ERROR
from spatialdeconv.smooth.gaussian_term import MIN_VARIANCE
from spatialdeconv.smooth.laplacian_prior import AdjacencyArrays, LaplacianPrior, run_row_kernel

_PROPAGATION_ITERATIONS = 3


def compute_posterior_errors(standard_errors: np.ndarray, prior: LaplacianPrior, penalty_weight: float) -> np.ndarray:
    """Approximate the posterior standard errors by three iterations of Gaussian belief propagation per type.

    The result is exact for a pair of spots. It ignores the simplex constraints and spots more than three edges away.

    Parameters
    ----------
    standard_errors
        Of the independent fit: shape (n_spots, n_types), float32, NaN for a spot without data.
    prior, penalty_weight
        The graph and λ.

    Returns
    -------
    A new float32 array of the same shape.
    """
    if penalty_weight == 0:
        return standard_errors.copy()
    precision, previous_precision = np.zeros_like(standard_errors), np.empty_like(standard_errors)
    for _ in range(_PROPAGATION_ITERATIONS):
        previous_precision, precision = precision, previous_precision
        precision.fill(0)
        arrays = prior.degree, standard_errors, previous_precision, precision
        run_row_kernel(_propagate_precision, len(precision), prior.edges, float(penalty_weight), arrays)
    run_row_kernel(_convert_to_standard_errors, len(precision), standard_errors, precision)
    return precision


def _convert_to_standard_errors(start: int, stop: int, standard_errors: np.ndarray, precision: np.ndarray) -> None:
    """Add each spot's own precision to `precision[start:stop]`, and convert the sum to standard errors in place."""
    block = precision[start:stop]
    block += np.fmax(1 / np.maximum(standard_errors[start:stop] ** 2, MIN_VARIANCE), 0)
    np.divide(1, np.sqrt(np.maximum(block, MAX_STANDARD_ERROR**-2)), out=block)


@nonallocating_kernel
def _propagate_precision(start: int, stop: int, edges: AdjacencyArrays, penalty_weight: float, arrays: tuple) -> None:
    """Add the precision messages from the neighbors of the spots `start:stop` to `precision`."""
    degree, standard_errors, previous_precision, precision = arrays
    zero, one, min_variance = np.float32(0), np.float32(1), np.float32(MIN_VARIANCE)
    for row in range(start, stop):
        for edge in range(edges.indptr[row], edges.indptr[row + 1]):
            neighbor, weight = edges.neighbors[edge], edges.weights[edge]
            edge_precision = np.float32(penalty_weight * weight + 1e-30)
            # Exclude the fraction of the neighbor's incoming precision that it received over this edge.
            cavity_fraction = np.float32(1 - weight / degree[neighbor])
            errors, incoming_precision, out = standard_errors[neighbor], previous_precision[neighbor], precision[row]
            for k in range(len(out)):
                data_precision = one / max(errors[k] * errors[k], min_variance) if errors[k] >= 0 else zero
                cavity_precision = data_precision + cavity_fraction * incoming_precision[k]
                out[k] += edge_precision * cavity_precision / (edge_precision + cavity_precision)
