"""Standard errors of the independent fit: noise plus errors of the profiles. See docs/uncertainty.md."""

import numpy as np

from spatialdeconv.fit.derived_quantities import Z_90
from spatialdeconv.fit.intervals import MAX_TOTAL_ERROR, MIN_STANDARD_ERROR, ErrorParts, remove_shared_errors
from spatialdeconv.fit.maximum_likelihood import SpotFit
from spatialdeconv.fit.model_estimation import EstimatedCountModel
from spatialdeconv.numerics import poisson_kernels
from spatialdeconv.numerics.jit import inline_kernel, nonallocating_kernel
from spatialdeconv.numerics.poisson_kernels import SpotWorkspace
from spatialdeconv.numerics.poisson_model import PoissonKernelInputs
from spatialdeconv.numerics.simd import FLOAT32_LANES, broadcast_scalar, load_vector, reduce_sum, store_vector
from spatialdeconv.numerics.simplex import MAX_STANDARD_ERROR
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.runtime.threads import map_blocks

_PRIOR_PRECISION = 4.0  # 1 / MAX_STANDARD_ERROR²: the precision of a proportion without data
# The variance from differences between cells of one type, which are correlated between genes, as a multiple of the
# sandwich variance, which treats genes as independent. Calibrated on real tissues.
_CELL_VARIATION_COEFFICIENT = 2.6


def compute_standard_errors(
    counts: SparseCounts, estimated_model: EstimatedCountModel, fit: SpotFit, class_indices: np.ndarray | None = None
) -> ErrorParts:
    """Compute each spot's noise by the delta method or the profile likelihood, and add the errors of the profiles.

    Parameters
    ----------
    counts
        Shape (n_spots, n_genes).
    estimated_model
        The model of the fit, with its variance inflation and profile errors.
    fit
        The result of `fit_spots(counts, estimated_model.model)`.
    class_indices
        Shape (n_types,): the class of each type, numbered from 0. If given, the errors are those of the class sums.

    Returns
    -------
    Arrays of shape (n_spots, n_types) or (n_spots, n_classes), float32. NaN for a spot without an estimate.
    """
    inputs, n_types = estimated_model.model.build_kernel_inputs(counts), estimated_model.model.n_types
    indices = np.arange(n_types) if class_indices is None else class_indices.astype(np.int64)
    inflation = np.bincount(indices, estimated_model.inflation) / np.bincount(indices)
    cell_inflation = 1 + _CELL_VARIATION_COEFFICIENT * float(estimated_model.mismatch.shrinkage_weight)
    errors, shared_errors = (np.empty((counts.n_spots, len(inflation)), np.float32) for _ in range(2))
    arrays = fit.proportions, fit.depth, indices, inflation, cell_inflation, errors

    def compute_block(start: int, stop: int) -> None:
        scratch = np.zeros((n_types, n_types)), *np.zeros((4, len(inflation)))
        _compute_row_errors(inputs, start, stop, arrays, poisson_kernels.allocate_spot_workspace(inputs), scratch)
        shared_variances = estimated_model.profile_errors.compute_variances(fit.proportions[start:stop], class_indices)
        variances = errors[start:stop] ** 2 + shared_variances
        errors[start:stop] = np.minimum(np.sqrt(variances), MAX_TOTAL_ERROR)
        shared_errors[start:stop] = errors[start:stop] * np.sqrt(shared_variances / variances)  # the cap scales both

    map_blocks(compute_block, counts.n_spots, inputs.block_size, "Standard errors")
    return ErrorParts(errors, shared_errors)


def detect_present_types(proportions: np.ndarray, errors: ErrorParts) -> np.ndarray:
    """Test each proportion against 0, one-sided at the 5% level, given the profiles.

    Only the noise counts, since the exchange of RNA with other types has no variance at a proportion of 0. The arrays
    and the boolean result have the shape (n_spots, n_types). Spots without an estimate give False.
    """
    return proportions > Z_90 * remove_shared_errors(*errors)


@nonallocating_kernel
def _compute_row_errors(
    inputs: PoissonKernelInputs, start: int, stop: int, arrays: tuple, spot: SpotWorkspace, scratch: tuple
) -> None:
    """Write the noise errors of the spots `start:stop`. `k` and `j` index types, and `c` indexes classes."""
    proportions, depth, class_indices, inflation, cell_inflation, errors = arrays
    hessian, class_sum, class_variance, total_covariance, boundary_error = scratch
    for row in range(start, stop):
        p, exposure = proportions[row], spot.exposure
        for c in range(len(class_sum)):
            class_sum[c] = class_variance[c] = total_covariance[c] = boundary_error[c] = 0.0
            errors[row, c] = np.nan
        if depth[row] == 0:
            continue
        n_entries, _ = poisson_kernels.load_spot(inputs, row, spot)
        poisson_kernels.compute_score_vector(spot, n_entries, p)
        for k in range(len(p)):
            spot.gradient[k] = max(depth[row] * exposure[k] - spot.sums[k], 0.0)
        _compute_hessian_rows(spot, n_entries, p, hessian)
        _apply_sweep_operator(p, hessian)

        # With the depth free, the abundances x of the present types have the covariance C = -hessian. A class sum is
        # s = aᵀx / 1ᵀx for an indicator vector a, so its variance is aᵀCa - 2 s aᵀC1 + s² 1ᵀC1.
        for k in range(len(p)):
            c = class_indices[k]
            if p[k] > 0:
                class_sum[c] += p[k]
                for j in range(len(p)):
                    total_covariance[c] -= hessian[k, j] * (p[j] > 0)
                    class_variance[c] -= hessian[k, j] * ((p[j] > 0) & (class_indices[j] == c))
            else:
                # At p = 0, the interval ends where the profile log-likelihood has decreased by z² / 2.
                slope, deviance = spot.gradient[k], Z_90**2 * inflation[c]
                discriminant = slope * slope + max(hessian[k, k], _PRIOR_PRECISION) * deviance
                boundary_error[c] = max(boundary_error[c], deviance / (slope + np.sqrt(discriminant)) / Z_90)
        total_variance = max_boundary_error = 0.0
        for c in range(len(class_sum)):
            total_variance += total_covariance[c]
            max_boundary_error = max(max_boundary_error, boundary_error[c] * (class_sum[c] == 0))
        for c in range(len(class_sum)):
            s = class_sum[c]
            variance = inflation[c] * max(class_variance[c] - 2 * s * total_covariance[c] + s * s * total_variance, 0.0)
            error = np.sqrt(cell_inflation * (variance + s * max_boundary_error**2)) if s > 0 else boundary_error[c]
            errors[row, c] = min(max(error, MIN_STANDARD_ERROR), MAX_STANDARD_ERROR)


@inline_kernel
def _compute_hessian_rows(spot: SpotWorkspace, n_entries: int, p: np.ndarray, hessian: np.ndarray) -> None:
    """Compute the Hessian's rows for the present types and all diagonal entries, after `compute_score_vector`."""
    for k in range(len(p)):
        squares = broadcast_scalar(np.float32(0))
        for j in range(0, n_entries, FLOAT32_LANES):
            inverse_rates = load_vector(spot.inverse_rates, j)
            ratios = poisson_kernels.load_profile(spot, j, k) * inverse_rates
            weighted_ratios = ratios * load_vector(spot.counts, j)
            squares = squares + ratios * weighted_ratios
            store_vector(spot.buffer, j, weighted_ratios * inverse_rates)
        if p[k] > 0:
            poisson_kernels.multiply_transposed_profiles(spot, n_entries, spot.all_types, len(p))
            for j in range(len(p)):
                hessian[k, j] = spot.sums[j]
        hessian[k, k] = reduce_sum(squares) * (1 + 1e-5) + _PRIOR_PRECISION


@inline_kernel
def _apply_sweep_operator(p: np.ndarray, hessian: np.ndarray) -> None:
    """Apply the sweep operator (Goodnight, 1979) to the present types.

    Their block of `hessian` becomes its negative inverse, and an absent type's diagonal entry its Schur complement.
    """
    for k in range(len(p)):
        if p[k] > 0:
            pivot_row, inverse = hessian[k], 1 / max(hessian[k, k], _PRIOR_PRECISION)
            for i in range(len(p)):
                factor = pivot_row[i] * inverse
                if p[i] == 0:
                    hessian[i, i] -= factor * pivot_row[i]
                elif i != k:
                    for j in range(len(p)):
                        hessian[i, j] -= factor * pivot_row[j]
                    hessian[i, k] = factor
            for j in range(len(p)):
                pivot_row[j] *= inverse
            pivot_row[k] = -inverse
