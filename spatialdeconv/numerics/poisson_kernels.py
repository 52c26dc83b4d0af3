"""Kernels for the Poisson likelihood of one spot: gradient, Hessian and Newton's method on the simplex.

With v_j the weighted count of the spot's j-th entry and b_j the profile row of its gene, the objective is

    -Σ_j v_j log(b_j·p) + linear_term·p + prior_curvature ‖p‖² / 2

The independent fit and the smoother differ only in `linear_term` and `prior_curvature`. `j` indexes entries, `k` cell
types, and `a` and `b` the working set. `n_entries` is the padded entry count that `load_spot` returns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from spatialdeconv.numerics import simd, simplex
from spatialdeconv.numerics.jit import inline_kernel, to_unsigned_index
from spatialdeconv.numerics.poisson_model import PoissonKernelInputs
from spatialdeconv.numerics.simd import FLOAT32_LANES, broadcast_scalar, load_vector, reduce_sum, store_vector
from spatialdeconv.runtime.threads import map_blocks

GRADIENT_ROUNDING_ERROR = 1e-6  # of float32 sums, relative to the weighted count
_HESSIAN_RIDGE = 4e-6  # relative to the diagonal; keeps the float32 Hessian positive definite
_SKIP_RECHECK_VIOLATION_RATIO = 100
_MAX_BACKTRACKING_ITERATIONS = 40
_ZERO = np.float32(0)
_ONE = np.float32(1)


class SpotWorkspace(NamedTuple):
    """Scratch arrays for one spot. Entries are padded to whole vectors with counts of 0."""

    padded_types: int
    tiles: np.ndarray  # b, flat, indexed as [j // FLOAT32_LANES, k, j % FLOAT32_LANES]
    # Per entry:
    row_offsets: np.ndarray  # of b_j in PoissonKernelInputs.profiles
    counts: np.ndarray  # v_j
    inverse_rates: np.ndarray  # 1 / b_j·p
    buffer: np.ndarray
    # Per type:
    exposure: np.ndarray  # Σ_g w_g f_g b_gk, over all genes
    all_types: np.ndarray  # 0, 1, ..., padded_types - 1
    support_offsets: np.ndarray  # offsets within a tile of the types with a nonzero coefficient
    support_values: np.ndarray  # those coefficients
    sums: np.ndarray  # the output of `multiply_transposed_profiles`
    linear_term: np.ndarray
    gradient: np.ndarray
    direction: np.ndarray
    qp: simplex.ActiveSetWorkspace


class NewtonSettings(NamedTuple):
    """Parameters of `minimize_spot_objective`."""

    prior_curvature: float
    # Replaces `prior_curvature` in the Hessian. A smaller value over-relaxes the directions that the prior dominates.
    relaxed_curvature: float
    kkt_scale: float  # see `simplex.compute_kkt_violation`
    tolerance: float  # on the KKT violation
    max_iterations: int


def run_spot_kernel(spot_kernel: Callable, inputs: PoissonKernelInputs, *args: Any, label: str | None = None) -> None:
    """Call `spot_kernel(start, stop, inputs, workspace, args)` on blocks of spots in parallel, reporting `label`."""

    def run_block(start: int, stop: int) -> None:
        spot_kernel(start, stop, inputs, allocate_spot_workspace(inputs), args)

    map_blocks(run_block, len(inputs.indptr) - 1, inputs.block_size, label)


def allocate_spot_workspace(inputs: PoissonKernelInputs) -> SpotWorkspace:
    """Allocate a workspace that fits every spot of `inputs`. Each thread needs its own."""
    padded_types, n_types = inputs.padded_types, inputs.exposures.shape[1] - 1
    capacity = simd.round_up(inputs.max_row_length + 1, FLOAT32_LANES)
    tiles = simd.allocate_aligned(capacity * padded_types, np.float32)
    per_entry = np.zeros(capacity, np.intp), *simd.allocate_aligned(3 * capacity, np.float32).reshape(3, capacity)
    per_type = np.arange(padded_types), np.zeros(padded_types, np.intp), *np.zeros((2, padded_types), np.float32)
    arrays = *per_entry, np.zeros(n_types), *per_type, *np.zeros((3, n_types))
    return SpotWorkspace._make((padded_types, tiles, *arrays, simplex.allocate_active_set_workspace(n_types)))


@inline_kernel
def load_spot(inputs: PoissonKernelInputs, row: int, spot: SpotWorkspace) -> tuple[int, float]:
    """Gather the entries of `row` with a positive weight into `spot`, and return the padded entry count and Σ_j v_j."""
    weights, n_entries = inputs.weights, 0
    for entry in range(inputs.indptr[row], inputs.indptr[row + 1]):
        gene, index = inputs.genes[to_unsigned_index(entry)], to_unsigned_index(n_entries)
        count = weights[gene] * np.float32(inputs.values[to_unsigned_index(entry)])
        spot.row_offsets[index], spot.counts[index] = gene * spot.padded_types, count
        n_entries += count > 0
    while n_entries % FLOAT32_LANES:
        spot.row_offsets[to_unsigned_index(n_entries)], spot.counts[to_unsigned_index(n_entries)] = 0, 0
        n_entries += 1
    weighted_count = broadcast_scalar(_ZERO)
    for j in range(0, n_entries, FLOAT32_LANES):
        weighted_count = weighted_count + load_vector(spot.counts, j)
        for k in range(0, spot.padded_types, simd.COLUMN_GROUP_SIZE):
            tile_offset = j * spot.padded_types + k * FLOAT32_LANES
            simd.transpose_rows(inputs.profiles, spot.row_offsets[to_unsigned_index(j) :], k, spot.tiles, tile_offset)
    _apply_covariates(inputs, row, spot, n_entries)
    return n_entries, np.float64(reduce_sum(weighted_count))


@inline_kernel
def _apply_covariates(inputs: PoissonKernelInputs, row: int, spot: SpotWorkspace, n_entries: int) -> None:
    """Set the exposure for the sample of `row`, and add its unexplained RNA to every profile.

    Proportions sum to 1, so B p + r u equals (B + r u 1ᵀ) p, and the other kernels need no offset term.
    """
    n_types = len(spot.exposure)
    sample = inputs.sample_indices[row] if len(inputs.sample_indices) else 0
    ratio = inputs.unexplained_ratios[row] if len(inputs.unexplained_ratios) else _ZERO
    for k in range(n_types):
        spot.exposure[k] = inputs.exposures[sample, k] + ratio * inputs.exposures[sample, n_types]
    for j in range(0, n_entries if ratio > 0 else 0, FLOAT32_LANES):
        start = j * spot.padded_types
        unexplained_rates = broadcast_scalar(ratio) * load_vector(spot.tiles, start + n_types * FLOAT32_LANES)
        for offset in range(start, start + n_types * FLOAT32_LANES, FLOAT32_LANES):
            simd.store_vector(spot.tiles, offset, load_vector(spot.tiles, offset) + unexplained_rates)


@inline_kernel
def load_profile(spot: SpotWorkspace, j: int, k: int) -> np.ndarray:
    """Return the vector of b_jk for the FLOAT32_LANES entries that start at `j`."""
    return load_vector(spot.tiles, j * spot.padded_types + k * FLOAT32_LANES)


@inline_kernel
def compute_rates(spot: SpotWorkspace, n_entries: int, coefficients: np.ndarray, out: np.ndarray) -> None:
    """Set out_j = b_j·coefficients, skipping the types whose coefficient is 0."""
    support_size = 0
    for k in range(len(coefficients)):
        index = to_unsigned_index(support_size)
        spot.support_offsets[index], spot.support_values[index] = k * FLOAT32_LANES, coefficients[k]
        support_size += coefficients[k] != 0
    for j in range(0, n_entries, FLOAT32_LANES):
        rates = broadcast_scalar(_ZERO)
        for a in range(support_size):
            profile = load_vector(spot.tiles, j * spot.padded_types + spot.support_offsets[a])
            rates = rates + broadcast_scalar(spot.support_values[a]) * profile
        store_vector(out, j, rates)


@inline_kernel
def multiply_transposed_profiles(spot: SpotWorkspace, n_entries: int, types: np.ndarray, n_types: int) -> None:
    """Set sums_a = Σ_j buffer_j b_j[types[a]] for a < `n_types`, with eight accumulators held in registers."""
    for start in range(0, n_types, simd.COLUMN_GROUP_SIZE):
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = broadcast_scalar(_ZERO)
        group = types[to_unsigned_index(start) :]
        k0, k1, k2, k3, k4, k5, k6, k7 = group[0], group[1], group[2], group[3], group[4], group[5], group[6], group[7]
        for j in range(0, n_entries, FLOAT32_LANES):
            x = load_vector(spot.buffer, j)
            s0, s1 = s0 + x * load_profile(spot, j, k0), s1 + x * load_profile(spot, j, k1)
            s2, s3 = s2 + x * load_profile(spot, j, k2), s3 + x * load_profile(spot, j, k3)
            s4, s5 = s4 + x * load_profile(spot, j, k4), s5 + x * load_profile(spot, j, k5)
            s6, s7 = s6 + x * load_profile(spot, j, k6), s7 + x * load_profile(spot, j, k7)
        simd.store_sums(spot.sums, start, (s0, s1, s2, s3, s4, s5, s6, s7))


@inline_kernel
def compute_score_vector(spot: SpotWorkspace, n_entries: int, p: np.ndarray) -> None:
    """Set `inverse_rates`, and sums_k = Σ_j v_j b_jk / b_j·p, which is the negative gradient of the log term."""
    compute_rates(spot, n_entries, p, spot.buffer)
    for j in range(0, n_entries, FLOAT32_LANES):
        inverse_rates = broadcast_scalar(_ONE) / load_vector(spot.buffer, j)
        store_vector(spot.inverse_rates, j, inverse_rates)
        store_vector(spot.buffer, j, load_vector(spot.counts, j) * inverse_rates)
    multiply_transposed_profiles(spot, n_entries, spot.all_types, len(p))


@inline_kernel
def fill_hessian(spot: SpotWorkspace, n_entries: int, size: int, diagonal_shift: float) -> None:
    """Write the log term's Hessian on the working set, plus `diagonal_shift`, to the QP tableau."""
    tableau, stride = spot.qp.tableau, simplex.compute_tableau_stride(size)
    for a in range(size):
        for j in range(0, n_entries, FLOAT32_LANES):
            inverse_rates, profile = load_vector(spot.inverse_rates, j), load_profile(spot, j, spot.qp.working_set[a])
            store_vector(spot.buffer, j, (profile * inverse_rates) * (load_vector(spot.counts, j) * inverse_rates))
        multiply_transposed_profiles(spot, n_entries, spot.qp.working_set, a + 1)
        for b in range(a):
            tableau[to_unsigned_index(a * stride + b)] = tableau[to_unsigned_index(b * stride + a)] = spot.sums[b]
        tableau[to_unsigned_index(a * stride + a)] = spot.sums[a] * (1 + _HESSIAN_RIDGE) + diagonal_shift


@inline_kernel
def compute_centered_hessian_diagonal(spot: SpotWorkspace, n_entries: int, k: int) -> float:
    """Return Σ_j v_j (b_jk / b_j·p - 1)², the log term's curvature from p toward vertex `k` of the simplex.

    Requires the `inverse_rates` set by `compute_score_vector`.
    """
    squares = broadcast_scalar(_ZERO)
    for j in range(0, n_entries, FLOAT32_LANES):
        deviation = load_profile(spot, j, k) * load_vector(spot.inverse_rates, j) - broadcast_scalar(_ONE)
        squares = squares + load_vector(spot.counts, j) * deviation * deviation
    return reduce_sum(squares)


@inline_kernel
def _try_diagonal_step(spot: SpotWorkspace, n_entries: int, p: np.ndarray, size: int, settings: NewtonSettings) -> bool:
    """Solve the QP with a diagonal Hessian, in linear time, if the prior dominates the counts; else return False."""
    # Over-relaxation tolerates less error in the Hessian, so the prior must dominate by a larger factor.
    relaxed_curvature = settings.relaxed_curvature
    curvature_margin = 2 * relaxed_curvature - settings.prior_curvature
    if not curvature_margin > settings.kkt_scale:
        return False
    solution, inverse_curvature, inverse_curvature_sum = spot.qp.solution[:size], spot.qp.direction[:size], 0.0
    for a in range(size):
        k = spot.qp.working_set[a]
        data_curvature = compute_centered_hessian_diagonal(spot, n_entries, k)
        if data_curvature > relaxed_curvature:
            return False
        inverse_curvature[a] = 1 / (data_curvature + relaxed_curvature)
        solution[a] = p[k] - inverse_curvature[a] * spot.gradient[k]
        inverse_curvature_sum += inverse_curvature[a]
    if inverse_curvature_sum * (curvature_margin + relaxed_curvature) < size:
        return False  # the harmonic mean of the data curvature would cancel the over-relaxation
    simplex.project_onto_simplex(solution, inverse_curvature)
    return True


@inline_kernel
def _backtrack_step_size(spot: SpotWorkspace, n_entries: int, slope: float, prior: float, relaxed: float) -> float:
    """Find a step size along `direction` that descends, by the bound x - log(1 + x) ≤ x² / (2 (1 + min(x, 0))).

    `prior` and `relaxed` are the two curvatures of `NewtonSettings`, times the squared norm of `direction`.
    """
    compute_rates(spot, n_entries, spot.direction, spot.buffer)
    zeros = min_change = squares = broadcast_scalar(_ZERO)
    for j in range(0, n_entries, FLOAT32_LANES):
        relative_change = load_vector(spot.buffer, j) * load_vector(spot.inverse_rates, j)
        store_vector(spot.buffer, j, relative_change)
        min_change = simd.compute_minimum(min_change, relative_change)
        squares = squares + load_vector(spot.counts, j) * relative_change * relative_change
    # A diagonal step overshoots when similar types move together, so it is truncated at the minimum along its line.
    # A step size of exactly 1 preserves the zeros of the QP solution.
    max_decrease, curvature = -simd.reduce_min(min_change), reduce_sum(squares) + relaxed
    step_size = -slope / curvature if 0.99 * curvature > -slope > 0 else 1.0
    if max_decrease < 0.01:
        return step_size
    step_size = min(step_size, 0.9 / max_decrease)  # Newton's method converges slowly from a rate near 0
    for _ in range(_MAX_BACKTRACKING_ITERATIONS):
        bound, step_sizes = zeros, broadcast_scalar(np.float32(step_size))
        for j in range(0, n_entries, FLOAT32_LANES):
            x = load_vector(spot.buffer, j)
            denominator = broadcast_scalar(_ONE) + step_sizes * simd.compute_minimum(x, zeros)
            bound = bound + load_vector(spot.counts, j) * x * x / denominator
        if 0.5 * step_size * (reduce_sum(bound) + prior) <= -0.99 * slope:
            break
        step_size *= 0.7
    return step_size


@inline_kernel
def minimize_spot_objective(spot: SpotWorkspace, n_entries: int, p: np.ndarray, settings: NewtonSettings) -> float:
    """Minimize the objective over the simplex by damped Newton steps.

    Parameters
    ----------
    spot
        Filled by `load_spot`, with `linear_term` set.
    n_entries
        The padded entry count returned by `load_spot`.
    p
        Shape (n_types,): the initial point, which is overwritten with the result.
    settings
        The prior's curvature and the stopping criteria.

    Returns
    -------
    The KKT violation at `p`. If the violation before the last allowed step exceeds _SKIP_RECHECK_VIOLATION_RATIO times
    the tolerance, that value is returned instead, because the spot needs another update in any case.
    """
    prior_curvature, relaxed_curvature, kkt_scale, tolerance, max_iterations = settings
    gradient, direction, iteration = spot.gradient, spot.direction, 0
    while True:
        compute_score_vector(spot, n_entries, p)
        for k in range(len(p)):
            gradient[k] = spot.linear_term[k] + prior_curvature * p[k] - spot.sums[k]
            direction[k] = 0.0
        violation = simplex.compute_kkt_violation(p, gradient, kkt_scale)
        if violation <= tolerance or iteration == max_iterations:
            return violation
        size = simplex.select_working_set(p, gradient, spot.qp.working_set)
        if not _try_diagonal_step(spot, n_entries, p, size, settings):
            fill_hessian(spot, n_entries, size, relaxed_curvature + 1e-7 * kkt_scale)
            simplex.solve_simplex_qp(p, gradient, size, spot.qp)
        slope, norm_squared = 0.0, 0.0
        for a in range(size):
            k = to_unsigned_index(spot.qp.working_set[a])
            direction[k] = spot.qp.solution[a] - p[k]
            slope += gradient[k] * direction[k]
            norm_squared += direction[k] * direction[k]
        curvatures = prior_curvature * norm_squared, relaxed_curvature * norm_squared
        step_size = _backtrack_step_size(spot, n_entries, slope, *curvatures)
        for k in range(len(p)):
            p[k] = max(p[k] + step_size * direction[k], 0.0)
        iteration += 1
        if iteration == max_iterations and violation > _SKIP_RECHECK_VIOLATION_RATIO * tolerance:
            return violation
