"""Expectation propagation (EP) for a Gaussian likelihood with a spike-and-exponential prior on each coordinate.

The target density is exp(-½ pᵀ A p + hᵀ p) Π_k [(1 - π_k) δ(p_k) + π_k Exponential(p_k; mean θ_k)]. EP replaces each
prior factor by a Gaussian site, and matches the mean and variance of one coordinate at a time (Minka, 2001).
"""

import math
from typing import NamedTuple

import numpy as np

from spatialdeconv.numerics.jit import inline_kernel
from spatialdeconv.numerics.simd import (
    FLOAT64_LANES,
    allocate_aligned,
    broadcast_scalar,
    load_vector,
    round_up,
    store_vector,
)

_PASSES = 3
_DAMPING = 0.8  # the fraction of each update that is applied, to the mean and the variance
_MIN_SITE_PRECISION = 0.5  # a bimodal marginal asks for a negative one, which could make the covariance indefinite
_MAX_INITIAL_SITE_PRECISION = 100.0
_MIN_VARIANCE = 1e-6
_MIN_CAVITY_PRECISION = 1e-3
_CONTINUED_FRACTION_THRESHOLD = -6.0
_CERTAIN_THRESHOLD = 8.0  # above it, the truncation at 0 has no effect in float64


class EpWorkspace(NamedTuple):
    """The problem and its solution. Only the first `size` entries of each axis are used."""

    matrix: np.ndarray  # (n_types, padded_types): A on input, overwritten with the covariance
    linear_term: np.ndarray  # h, overwritten
    prior_presence: np.ndarray  # π, in (0, 1)
    slab_mean: np.ndarray  # θ
    posterior_mean: np.ndarray  # output
    posterior_presence: np.ndarray  # output: the probability of p_k > 0
    gaussian_mean: np.ndarray
    site_precision: np.ndarray
    site_shift: np.ndarray  # the precision times the mean
    column: np.ndarray


def allocate_ep_workspace(n_types: int) -> EpWorkspace:
    """Allocate a workspace for at most `n_types` coordinates. Each thread needs its own."""
    padded_types, n_vectors = round_up(n_types, FLOAT64_LANES), len(EpWorkspace._fields) - 1
    rows = allocate_aligned((n_types + n_vectors) * padded_types, np.float64).reshape(-1, padded_types)
    return EpWorkspace(rows[:n_types], *rows[n_types:])


@inline_kernel
def compute_tilted_moments(mean: float, variance: float, presence: float, slab_mean: float) -> tuple[float, ...]:
    """Return P(p > 0), the mean and the variance of p under Normal(`mean`, `variance`) times the prior."""
    deviation = math.sqrt(variance)
    slab_rate = deviation / slab_mean
    z = mean / deviation - slab_rate  # in units of `deviation`, the slab is Normal(z, 1) truncated at 0
    if z > _CERTAIN_THRESHOLD:
        return 1.0, deviation * z, variance
    if z > _CONTINUED_FRACTION_THRESHOLD:
        hazard = math.sqrt(2 / math.pi) * math.exp(-z * z / 2) / math.erfc(-z / math.sqrt(2))  # φ(z) / Φ(z)
        first_moment = z + hazard
        second_moment = 1 + z * first_moment
    else:  # Laplace's continued fraction avoids the cancellation in both moments
        tail = 2 / (3 / (4 / (5 / -z - z) - z) - z)
        first_moment = 1 / (tail - z)
        hazard, second_moment = first_moment - z, tail * first_moment
    probability = presence * slab_rate / (presence * slab_rate + (1 - presence) * hazard)
    first_moment *= probability
    return probability, deviation * first_moment, variance * (probability * second_moment - first_moment**2)


@inline_kernel
def _add_to_row(matrix: np.ndarray, row: int, factor: float, vector: np.ndarray, size: int) -> None:
    """Add `factor` × `vector` to a row of `matrix`, on `size` entries rounded up to whole SIMD vectors."""
    for b in range(0, size, FLOAT64_LANES):
        offset = row * matrix.shape[1] + b
        store_vector(matrix, offset, load_vector(matrix, offset) + broadcast_scalar(factor) * load_vector(vector, b))


@inline_kernel
def _scale_row(matrix: np.ndarray, row: int, factor: float, out: np.ndarray, size: int) -> None:
    """Set `out` to `factor` × a row of `matrix`, on `size` entries rounded up to whole SIMD vectors."""
    for b in range(0, size, FLOAT64_LANES):
        store_vector(out, b, broadcast_scalar(factor) * load_vector(matrix, row * matrix.shape[1] + b))


@inline_kernel
def _invert_inplace(matrix: np.ndarray, size: int, pivot_row: np.ndarray) -> None:
    """Invert the positive definite `matrix[:size, :size]` by Gauss-Jordan elimination, and zero the padding."""
    for a in range(size):
        for b in range(size, size + -size % FLOAT64_LANES):
            matrix[a, b] = 0.0
    for pivot in range(size):
        inverse_pivot = 1 / matrix[pivot, pivot]
        matrix[pivot, pivot] = 1.0
        _scale_row(matrix, pivot, inverse_pivot, pivot_row, size)
        for a in range(size):
            factor, matrix[a, pivot] = matrix[a, pivot], 0.0
            _add_to_row(matrix, a, -factor, pivot_row, size)
        for b in range(0, size, FLOAT64_LANES):
            store_vector(matrix, pivot * matrix.shape[1] + b, load_vector(pivot_row, b))


@inline_kernel
def run_expectation_propagation(ep: EpWorkspace, size: int) -> None:
    """Set `posterior_mean` and `posterior_presence` for the first `size` coordinates of the problem in `ep`."""
    covariance, mean, column = ep.matrix, ep.gaussian_mean, ep.column
    for a in range(size):
        prior_mean = ep.prior_presence[a] * ep.slab_mean[a]
        ep.site_precision[a] = min(1 / (prior_mean * (2 * ep.slab_mean[a] - prior_mean)), _MAX_INITIAL_SITE_PRECISION)
        ep.site_shift[a] = ep.site_precision[a] * prior_mean
        covariance[a, a] += ep.site_precision[a]
        ep.linear_term[a] += ep.site_shift[a]
    _invert_inplace(covariance, size, column)
    for a in range(size):
        total = 0.0
        for b in range(size):
            total += covariance[a, b] * ep.linear_term[b]
        mean[a] = total
    for _ in range(_PASSES):
        for k in range(size):
            variance = covariance[k, k]
            precision = 1 / variance
            cavity_precision = max(precision - ep.site_precision[k], _MIN_CAVITY_PRECISION)
            cavity_shift, cavity_variance = mean[k] * precision - ep.site_shift[k], 1 / cavity_precision
            presence, new_mean, new_variance = compute_tilted_moments(
                cavity_shift * cavity_variance, cavity_variance, ep.prior_presence[k], ep.slab_mean[k]
            )
            ep.posterior_presence[k], ep.posterior_mean[k] = presence, new_mean
            max_variance = 1 / (cavity_precision + _MIN_SITE_PRECISION)
            new_variance = min(max(new_variance, 1 / (cavity_precision + 1 / _MIN_VARIANCE)), max_variance)
            mean_change, variance_change = _DAMPING * (new_mean - mean[k]), _DAMPING * (new_variance - variance)
            new_precision = 1 / (variance + variance_change)
            ep.site_precision[k] = new_precision - cavity_precision
            ep.site_shift[k] = (mean[k] + mean_change) * new_precision - cavity_shift
            _scale_row(covariance, k, precision, column, size)
            for a in range(size):
                mean[a] += column[a] * mean_change
                _add_to_row(covariance, a, column[a] * variance_change, column, size)
