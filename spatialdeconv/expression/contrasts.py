"""Tests of the difference in one type's expression between two groups.

Errors in the fitted proportions mix the types' profiles, and do so differently in groups of different composition.
Across genes, that leakage is a linear combination of the profiles, so it is estimated and subtracted.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from spatialdeconv.expression.regression import GroupExpression

_MIN_EXPECTED_COUNTS = 5  # the precision of a tested mean, as the count of a pure sample
_MIN_RELATIVE_EXPRESSION = 0.25  # of a tested gene, relative to the other types in the same spots
_MAX_LEAKAGE_TYPES = 12
_MIN_GENES_PER_PARAMETER = 10
_LEAKAGE_MARGIN = 0.1  # standard deviation of the remaining leakage, relative to the other types' contribution
_CORRECTION_RELATIVE_ERROR = 0.5  # leakage is only approximately the same for all genes
_ROBUST_ITERATIONS = 8
_BISQUARE_THRESHOLD = 4.685
_MAX_PRIOR_DEGREES_OF_FREEDOM = 20
_MIN_GENES_FOR_MODERATION = 50


@dataclass(frozen=True)
class TypeContrast:
    """The tests of one type between two groups. All arrays have the shape (n_tested_genes,)."""

    gene_indices: np.ndarray
    log2_fold_change: np.ndarray
    standard_error: np.ndarray
    p_value: np.ndarray
    inflation: float  # the factor by which the empirical null widened the standard errors


def compute_contrast(first: GroupExpression, second: GroupExpression, type_index: int) -> TypeContrast:
    """Test `second` minus `first` for each gene that the type `type_index` expresses measurably."""
    k, gram = type_index, first.gram + second.gram
    # The most frequent companions include the types with which this one is confused.
    companions = np.argsort(-gram[k], kind="stable")
    types = np.append(k, companions[(companions != k) & (gram[k, companions] > 0)][:_MAX_LEAKAGE_TYPES])
    scales = first.poisson_scales[types], second.poisson_scales[types]
    # A type without a usable unit has the scale 0, and must get no weight.
    precisions = [np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0) for scale in scales]
    second_weights = precisions[1] / np.maximum(precisions[0] + precisions[1], 1e-300)
    differences = second.means[types] - first.means[types]
    pooled = np.maximum(first.means[types] + second_weights[:, None] * differences, 0)
    mixture = gram[k, types] / gram[k, types].sum()
    background = mixture[1:] @ pooled[1:]
    rates = mixture[0] * pooled[0] + background
    poisson_variances = rates * (scales[0][0] + scales[1][0])
    is_tested = (pooled[0] > 0) & (pooled[0] ** 2 >= _MIN_EXPECTED_COUNTS * poisson_variances)
    is_tested &= pooled[0] * mixture[1:].sum() >= _MIN_RELATIVE_EXPRESSION * background
    if not len(genes := np.flatnonzero(is_tested)):
        return TypeContrast(genes, np.empty(0), np.empty(0), np.empty(0), 1.0)

    levels, poisson_variances = pooled[0, genes], poisson_variances[genes]
    variances, degrees_of_freedom = _compute_difference_variances(first, second, k, genes)
    variances = np.maximum(variances, 1e-3 * poisson_variances)
    variances, degrees_of_freedom = _moderate_variances(variances, degrees_of_freedom, poisson_variances, levels)
    variances = np.maximum(variances, poisson_variances)
    variances += _LEAKAGE_MARGIN**2 * _compute_leakage_scales(first, second, types, mixture, genes) ** 2
    n_profiles = len(genes) // _MIN_GENES_PER_PARAMETER
    adjusted, variances = _subtract_leakage(differences[0, genes], pooled[:n_profiles, genes].T, variances)
    inflation = 1.0
    if len(genes) >= _MIN_GENES_FOR_MODERATION:  # correlation beyond the blocks widens the statistics of all genes
        median_statistic = np.median(np.abs(adjusted) / np.sqrt(variances))
        inflation = max(float(median_statistic / special.stdtrit(degrees_of_freedom, 0.75)), 1)
    errors = inflation * np.sqrt(variances)
    p_values = 2 * special.stdtr(degrees_of_freedom, -np.abs(adjusted) / errors)
    return TypeContrast(genes, *_convert_to_log2(levels, adjusted, errors, second_weights[0]), p_values, inflation)


def _compute_difference_variances(
    first: GroupExpression, second: GroupExpression, k: int, genes: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the variance of each difference and its degrees of freedom, pairing the units that are in both groups."""
    variances = first.variances[k, genes], second.variances[k, genes]
    sizes = first.degrees_of_freedom[k], second.degrees_of_freedom[k]
    names = [[name for name, (_, is_used) in group.unit_means.items() if is_used[k]] for group in (first, second)]
    if not (paired_names := [name for name in names[0] if name in names[1]]):
        first_share = np.median(variances[0] / np.maximum(variances[0] + variances[1], 1e-300))
        return variances[0] + variances[1], float(1 / (first_share**2 / sizes[0] + (1 - first_share) ** 2 / sizes[1]))
    covariances = sum(
        (first.unit_means[name][0][k, genes] - first.means[k, genes])
        * (second.unit_means[name][0][k, genes] - second.means[k, genes])
        for name in paired_names
    ) / np.sqrt(sizes[0] * (sizes[0] + 1) * sizes[1] * (sizes[1] + 1))
    return variances[0] + variances[1] - 2 * covariances, float(min(sizes))


def _moderate_variances(
    variances: np.ndarray, degrees_of_freedom: float, poisson_variances: np.ndarray, levels: np.ndarray
) -> tuple[np.ndarray, float]:
    """Shrink the variances towards their trend in expression, by the moment estimator of limma's empirical Bayes."""
    if len(variances) < _MIN_GENES_FOR_MODERATION:
        return variances, degrees_of_freedom
    half = degrees_of_freedom / 2
    log_ratios = np.log(variances / poisson_variances) - special.digamma(half) + np.log(half)
    design = np.vander(np.log(levels**2 / poisson_variances), 3)
    trend = design @ np.linalg.lstsq(design, log_ratios)[0]
    excess = np.var(log_ratios - trend, ddof=3) - special.polygamma(1, half)
    candidates = np.geomspace(_MAX_PRIOR_DEGREES_OF_FREEDOM / 2, 0.05, 200)
    prior_half = float(np.interp(excess, special.polygamma(1, candidates), candidates))
    prior = poisson_variances * np.exp(trend + special.digamma(prior_half) - np.log(prior_half))
    return (prior_half * prior + half * variances) / (prior_half + half), 2 * (prior_half + half)


def _compute_leakage_scales(
    first: GroupExpression, second: GroupExpression, types: np.ndarray, mixture: np.ndarray, genes: np.ndarray
) -> np.ndarray:
    """Return the size of what can leak into `types[0]`: the other types' counts in its spots, and their change."""
    first_counts, second_counts = (
        (group.gram[types[0], types[1:]] / group.gram[types[0]].sum())
        @ np.maximum(group.means[np.ix_(types[1:], genes)], 0)
        for group in (first, second)
    )
    return np.hypot((first_counts + second_counts) / 2, (second_counts - first_counts) / np.sqrt(mixture[0]))


def _subtract_leakage(
    differences: np.ndarray, profiles: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the residuals of a bisquare regression on `profiles`, and `variances` plus that of the correction.

    `profiles` has the shape (n_genes, n_profiles). The first is the tested type's own, which normalizes its total.
    """
    if not profiles.shape[1]:
        return differences, variances
    errors = np.sqrt(variances)
    design, response = profiles / errors[:, None], differences / errors
    # Without this cap, one abundant marker would determine a coefficient and so hide its own change.
    squared_norms = np.square(design / np.maximum(np.median(design[:, 0]), 1e-300)).sum(axis=1)
    base_weights = 1 / np.maximum(squared_norms / np.quantile(squared_norms, 0.9), 1)
    residuals = response - design[:, 0] * np.median(response / design[:, 0])
    for _ in range(_ROBUST_ITERATIONS):
        scale = max(np.median(np.abs(residuals)) / special.ndtri(0.75), 1)
        weights = base_weights * np.maximum(1 - (residuals / (_BISQUARE_THRESHOLD * scale)) ** 2, 0) ** 2
        weighted_design = design.T * weights
        covariance = np.linalg.pinv(weighted_design @ design, hermitian=True)
        coefficients = covariance @ (weighted_design @ response)
        residuals = response - design @ coefficients
    leverages, leakage = np.einsum("gk,gk->g", design @ covariance, design), design[:, 1:] @ coefficients[1:]
    return residuals * errors, variances * (1 + leverages + (_CORRECTION_RELATIVE_ERROR * leakage) ** 2)


def _convert_to_log2(
    levels: np.ndarray, differences: np.ndarray, errors: np.ndarray, second_weight: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return log2 fold changes, and standard errors that preserve the ratio of `differences` to `errors`."""
    # The lower mean is not resolved below half a standard error, so the fold change is then a bound.
    lower_means = levels - np.abs(differences) * np.where(differences > 0, second_weight, 1 - second_weight)
    lower_means = np.maximum(lower_means, np.minimum(errors, levels) / 2)
    relative_changes = np.maximum(np.abs(differences) / lower_means, 1e-12)
    slopes = np.log1p(relative_changes) / (relative_changes * lower_means * np.log(2))
    return differences * slopes, errors * slopes
