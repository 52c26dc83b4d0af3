"""Adaptation of the reference to the slide: platform factors per gene, then bounded discrepancies per type."""

from dataclasses import dataclass

import numpy as np

from spatialdeconv.config.analysis import FitSettings
from spatialdeconv.fit import unexplained_profile as unexplained
from spatialdeconv.fit.alternating_fit import AlternatingFit
from spatialdeconv.fit.reference_mismatch import ReferenceMismatch, estimate_shift
from spatialdeconv.fit.reference_profiles import PSEUDOCOUNT, compute_specificity, normalize_columns
from spatialdeconv.fit.sample_factors import update_sample_factors

PLATFORM_ITERATIONS = 2
DISCREPANCY_ITERATIONS = 8
PRIOR_COUNTS = 5.0  # of a discrepancy, times the gene's dispersion
PRIOR_FRACTION = 0.03  # of the gene's total, so that a large slide does not outweigh the prior
MAX_DISCREPANCY_SHIFTS = 1.5  # the bound on |log discrepancy|, as a multiple of the shift
CORRECTION_HALF_SATURATION_SPOTS = 10  # on fewer spots, a correction would mostly absorb their composition
_EXACT_MODEL_ITERATIONS = 8  # further platform iterations if there is no overdispersion
_PROBE_ITERATIONS = 2
_BULK_ITERATIONS = 8  # stopping early keeps poorly determined types near the fit of the spots
_BULK_STEP_SIZE = 1.5
_MIN_SHRINKAGE_WEIGHT = 0.01  # below this, discrepancies would be negligible
_UNEXPLAINED_START_ITERATION = 2
_UNEXPLAINED_TEST_ITERATION = 7


@dataclass(frozen=True)
class CorrectedProfiles:
    """The result of `correct_profiles`, on the training genes."""

    profiles: np.ndarray  # (n_genes, n_types); columns sum to 1
    platform_factors: np.ndarray  # (n_genes,)
    unexplained_profile: np.ndarray | None  # (n_genes,)


def _estimate_platform_factors(
    fit: AlternatingFit, reference: np.ndarray, factors: np.ndarray, amounts: np.ndarray
) -> np.ndarray:
    """Return the ratio of the slide's gene totals to those that `reference` predicts, with a geometric mean of 1."""
    n_types = reference.shape[1]
    totals, exposure = fit.totals.sum(axis=1), fit.compute_exposure(amounts)
    if amounts.shape[1] > n_types:
        expected = fit.profiles * exposure
        totals = totals * expected[:, :n_types].sum(axis=1) / (expected.sum(axis=1) + 1e-300)
    expected = (reference / (factors @ reference) * exposure[:, :n_types]).sum(axis=1)
    log_ratios = np.log((totals + PSEUDOCOUNT) / (expected * totals.sum() / expected.sum() + PSEUDOCOUNT))
    return np.exp(log_ratios - np.average(log_ratios, weights=np.sqrt(totals)))


def _fit_bulk_composition(fit: AlternatingFit, profiles: np.ndarray, shift: float) -> np.ndarray:
    """Regress the slide's gene totals on `profiles` on the log scale, and return each type's amount.

    Where spots mix all types, alternating updates cannot separate platform factors from composition and stay near
    their start. This start treats the factors as independent random effects, so abundant genes do not dominate it.
    """
    totals, specificity = fit.totals.sum(axis=1), compute_specificity(profiles)
    design = profiles * (fit.sample_factors @ fit.totals.sum(axis=0) / totals.sum())[:, None]
    amounts = fit.compute_amounts().sum(axis=0)
    amounts += 0.1 * amounts.mean()  # a multiplicative update cannot leave 0
    for _ in range(_BULK_ITERATIONS):
        amounts *= totals.sum() / (design @ amounts).sum()
        expected = design @ amounts
        weights = specificity / (specificity + 1) / (fit.dispersion + shift**2 * expected)
        residuals = np.log((totals + 1) / (expected + 1))
        residuals -= np.average(residuals, weights=weights * expected)
        amounts *= np.exp(np.clip(_BULK_STEP_SIZE * ((weights * residuals) @ design) / (weights @ design), -1, 1))
    return amounts


def measure_mismatch(fit: AlternatingFit, relative_variance: np.ndarray) -> ReferenceMismatch:
    """Measure the shift at the reference profiles of `fit`, and the variation after a platform correction.

    `relative_variance`, of shape (n_genes, n_types), is the sampling variance of the reference. `fit` is modified.
    """
    reference, totals, factors = fit.profiles, fit.totals.sum(axis=1), np.ones(len(fit.profiles))
    type_counts = reference * fit.compute_exposure(fit.compute_amounts())
    for _ in range(_PROBE_ITERATIONS):
        factors = _estimate_platform_factors(fit, reference, factors, fit.compute_amounts())
        fit.profiles = normalize_columns(reference * factors[:, None])
        update_sample_factors(fit)
        fit.refit()
    statistics = fit.run_expectation_step(fit.compute_amounts())
    weights = fit.weights / (statistics.expected + 1)
    variation = weights @ statistics.excess_variance / (weights @ statistics.expected_squares)

    expected = type_counts.sum(axis=1)
    noise_variance = fit.dispersion / (expected + 1) + (type_counts**2 * relative_variance).sum(axis=1) / expected**2
    return ReferenceMismatch(estimate_shift(totals, expected, noise_variance, fit.weights), float(max(variation, 0)))


def _estimate_discrepancies(
    fit: AlternatingFit, assigned: np.ndarray, expected: np.ndarray, mismatch: ReferenceMismatch
) -> np.ndarray:
    """Return the posterior mean ratio of `assigned` to `expected` counts under a gamma prior, clipped to the bound.

    The prior grows with the gene's total, so a type can change only genes of which it has a substantial part.
    """
    prior_counts = (PRIOR_COUNTS * fit.dispersion + PRIOR_FRACTION * fit.totals.sum(axis=1))[:, None]
    bound = np.exp(MAX_DISCREPANCY_SHIFTS * mismatch.shift)
    return np.clip((assigned + prior_counts) / (expected + prior_counts), 1 / bound, bound)


def correct_profiles(
    fit: AlternatingFit, reference: np.ndarray, mismatch: ReferenceMismatch, settings: FitSettings
) -> CorrectedProfiles:
    """Alternate between the proportions of `fit` and corrections of `reference`, shape (n_genes, n_types)."""
    (n_genes, n_types), n_spots = reference.shape, fit.counts.n_spots
    exponent = mismatch.correction_weight * n_spots / (n_spots + CORRECTION_HALF_SATURATION_SPOTS)
    estimates_profiles = settings.learn_profiles and mismatch.shrinkage_weight > _MIN_SHRINKAGE_WEIGHT
    estimates_unexplained = estimates_profiles and n_genes >= unexplained.MIN_GENES
    # Iterating to convergence is safe only if platform factors are the whole mismatch. Otherwise they drift.
    n_platform_iterations = PLATFORM_ITERATIONS + round(_EXACT_MODEL_ITERATIONS * (1 - mismatch.variation_activation))
    n_platform_iterations *= settings.platform_factors
    factors, free_profile = np.ones(n_genes), None
    if settings.platform_factors:
        amounts = np.tile(_fit_bulk_composition(fit, normalize_columns(reference), mismatch.shift), (n_spots, 1))
        factors = _estimate_platform_factors(fit, reference, factors, amounts) ** exponent
    profiles = center = normalize_columns(reference * factors[:, None])
    fit.update_profiles(profiles, mismatch)

    for iteration in range(n_platform_iterations + DISCREPANCY_ITERATIONS * estimates_profiles):
        amounts = fit.compute_amounts(mismatch)
        assigned, exposure = fit.run_expectation_step(amounts).assigned, fit.compute_exposure(amounts)
        if iteration < n_platform_iterations:
            factors = _estimate_platform_factors(fit, reference, factors, amounts) ** exponent
            profiles = center = normalize_columns(reference * factors[:, None])
        else:
            ratios = _estimate_discrepancies(fit, assigned[:, :n_types], center * exposure[:, :n_types], mismatch)
            profiles = normalize_columns(center * ratios ** (exponent * mismatch.variation_activation))

        if free_profile is not None:
            free_profile = unexplained.update_unexplained_profile(assigned[:, -1], exposure[:, -1], profiles)
        elif iteration == _UNEXPLAINED_START_ITERATION and estimates_unexplained:
            free_profile = unexplained.initialize_unexplained_profile(fit)
        if free_profile is not None:
            free_profile = unexplained.cap_marker_genes(free_profile, profiles, reference)
            if iteration == _UNEXPLAINED_TEST_ITERATION and not unexplained.is_cell_type(free_profile, profiles, fit):
                free_profile = None
        fit.update_profiles(profiles if free_profile is None else np.column_stack([profiles, free_profile]), mismatch)
        update_sample_factors(fit)
    return CorrectedProfiles(profiles, factors, free_profile)
