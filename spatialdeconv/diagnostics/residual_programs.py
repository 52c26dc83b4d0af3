"""Residual programs of the count model: profiles that the reference cannot explain, even with platform factors."""

from dataclasses import dataclass, replace

import numpy as np

from spatialdeconv.diagnostics import mixture_projection as projection
from spatialdeconv.diagnostics.expression_patterns import ExpressionPatterns
from spatialdeconv.diagnostics.mixture_projection import compute_kl_divergence, fit_mixture_weights, project_poisson
from spatialdeconv.diagnostics.residual_sums import compute_residual_sums
from spatialdeconv.diagnostics.sampling import find_top_k_indices
from spatialdeconv.fit.reference_profiles import normalize_columns
from spatialdeconv.fit.sufficient_statistics import compute_sufficient_statistics
from spatialdeconv.numerics.sparse_counts import SparseCounts

_PSEUDOCOUNT = 5.0  # shrinks the platform factors of rare genes toward 1
_IRLS_ITERATIONS = 10
_IRLS_DIVERGENCE_OFFSET = 0.02  # nats per molecule
_MIN_CANDIDATE_DIVERGENCE = 0.01  # lower than MIN_DISTINCT_DIVERGENCE, because a pattern is a diluted profile
_MIN_HELD_OUT_GAIN = 0.04  # nats per held-out molecule of the program
_MIN_GAIN_Z_SCORE = 3.0
_MAX_REJECTED_CANDIDATES = 1
_EM_ITERATIONS = 3
_PROPORTION_HALF_SATURATION = 0.07


@dataclass(frozen=True)
class AugmentedReference:
    """Reference profiles with platform factors, extended by residual programs."""

    reference_profiles: np.ndarray  # (n_genes, n_types)
    platform_factors: np.ndarray  # (n_genes,)
    programs: np.ndarray  # (n_genes, n_programs), on the scale of the slide

    @property
    def corrected_profiles(self) -> np.ndarray:
        """The reference profiles on the scale of the slide, shape (n_genes, n_types)."""
        return normalize_columns(self.reference_profiles * self.platform_factors[:, None])

    @property
    def profiles(self) -> np.ndarray:
        """The corrected profiles followed by the programs, shape (n_genes, n_types + n_programs)."""
        return np.column_stack([self.corrected_profiles, self.programs])

    def run_em(self, sample: SparseCounts, n_iterations: int, weights: np.ndarray | None = None) -> AugmentedReference:
        """Alternate between fitting the spots with the gene `weights` and EM updates of the factors and programs."""
        model, reference = self, self.reference_profiles
        n_types, proportions = reference.shape[1], None
        prior = 0.5 * sample.n_genes * normalize_columns(sample.compute_gene_totals() + 0.5)[:, None]
        for _ in range(n_iterations):
            proportions = fit_mixture_weights(sample, model.profiles, weights, proportions)
            # Shrink small program proportions, which are noise and would make a program absorb known types' genes.
            shrunken, squares = proportions.copy(), proportions[:, n_types:] ** 2
            shrunken[:, n_types:] *= squares / (squares + _PROPORTION_HALF_SATURATION**2)
            type_counts = normalize_columns(shrunken.T + 1e-4).T * sample.spot_totals[:, None]
            for _ in range(2):
                assigned = compute_sufficient_statistics(sample, model.profiles, type_counts).assigned
                uncorrected = model.corrected_profiles @ type_counts[:, :n_types].sum(axis=0) / model.platform_factors
                factors = (assigned[:, :n_types].sum(axis=1) + _PSEUDOCOUNT) / (uncorrected + _PSEUDOCOUNT)
                model = AugmentedReference(reference, factors, normalize_columns(assigned[:, n_types:] + prior))
        return model

    def extend_to_all_genes(self, panel: np.ndarray, reference: np.ndarray, sample: SparseCounts) -> AugmentedReference:
        """Extend a model of the genes `panel` to all genes of `sample` and of `reference`, shape (n_genes, n_types)."""
        if len(panel) == len(reference):
            return self
        factors, weights = np.ones(len(reference)), np.zeros(len(reference))
        factors[panel], weights[panel] = self.platform_factors, 1
        mean_profile = normalize_columns(sample.compute_gene_totals() + 0.5)
        programs = np.repeat(mean_profile[:, None], self.programs.shape[1], axis=1)
        programs[panel] = self.programs * mean_profile[panel].sum()
        return AugmentedReference(reference, factors, programs).run_em(sample, _EM_ITERATIONS, weights)


def estimate_robust_platform_factors(patterns: ExpressionPatterns, reference_profiles: np.ndarray) -> np.ndarray:
    """Estimate one factor per gene by iteratively reweighted fitting of the patterns.

    A platform effect changes all patterns and a missing type only a few, so poorly fitted patterns are downweighted.
    """
    targets, proportions = projection.to_pseudo_counts(patterns.profiles), None
    factors = np.ones(len(reference_profiles))
    for _ in range(_IRLS_ITERATIONS):
        corrected_profiles = normalize_columns(reference_profiles * factors[:, None])
        proportions = fit_mixture_weights(targets, corrected_profiles, initial_proportions=proportions)
        mixtures = corrected_profiles @ proportions.T
        divergence = compute_kl_divergence(patterns.profiles, mixtures) + _IRLS_DIVERGENCE_OFFSET
        weights = patterns.total_counts * np.minimum(np.quantile(divergence, 0.25) / divergence, 1) ** 2
        factors = (patterns.profiles @ weights + _PSEUDOCOUNT) / (mixtures @ weights / factors + _PSEUDOCOUNT)
    return factors


def estimate_programs(
    sample: SparseCounts, patterns: ExpressionPatterns, reference: np.ndarray, type_noise: np.ndarray, max_programs: int
) -> AugmentedReference:
    """Add programs by forward selection, initializing each from the pattern with the largest divergence.

    Parameters
    ----------
    sample, patterns
        Spots in random order, and their patterns, on the gene panel.
    reference
        Uncorrected profiles, shape (n_genes, n_types).
    type_noise
        KL divergence expected from the sampling error of each reference profile, shape (n_types,).
    max_programs
        Upper bound on the number of programs.
    """
    factors = estimate_robust_platform_factors(patterns, reference)
    model = AugmentedReference(reference, factors, np.empty((len(reference), 0)))
    is_tested = np.zeros(len(patterns.total_counts), bool)
    while is_tested.sum() - _MAX_REJECTED_CANDIDATES <= model.programs.shape[1] < max_programs:
        coefficients = project_poisson(patterns.profiles, model.profiles)
        mixtures = model.profiles @ coefficients
        noise = patterns.sampling_divergence + type_noise @ coefficients[: len(type_noise)]
        divergence = np.where(is_tested, 0, compute_kl_divergence(patterns.profiles, mixtures) - noise)
        index = int(divergence.argmax())
        if divergence[index] < _MIN_CANDIDATE_DIVERGENCE:
            break
        is_tested[index], pattern = True, patterns.profiles[:, index]
        # EM is slow to remove expression that the known types could explain, so most of it is subtracted first.
        initial_profile = normalize_columns(np.maximum(pattern - 0.7 * mixtures[:, index], 0.1 * pattern))
        candidate = replace(model, programs=np.column_stack([model.programs, initial_profile]))
        if _passes_cross_validation(candidate, sample):
            candidate = candidate.run_em(sample, 2 * _EM_ITERATIONS)
            model = candidate if _exceeds_min_divergence(candidate, type_noise) else model
    return model


def _passes_cross_validation(candidate: AugmentedReference, sample: SparseCounts) -> bool:
    """Return whether the last program improves the held-out likelihood in two-fold cross-validation over spots."""
    folds = sample.slice_spots(0, sample.n_spots // 2), sample.slice_spots(sample.n_spots // 2, sample.n_spots)
    fold_results = []
    for training, validation in (folds, folds[::-1]):
        fold_results.append(_compute_held_out_gain(candidate.run_em(training, _EM_ITERATIONS).profiles, validation))
        gains, program_counts = np.hstack(fold_results)
        if gains.sum() < -np.linalg.norm(gains):
            return False
    return bool(gains.sum() > max(_MIN_GAIN_Z_SCORE * np.linalg.norm(gains), _MIN_HELD_OUT_GAIN * program_counts.sum()))


def _exceeds_min_divergence(model: AugmentedReference, type_noise: np.ndarray) -> bool:
    """Return whether the last program differs from every mixture of the other profiles by more than their noise."""
    other_profiles, program = model.profiles[:, :-1], model.programs[:, -1:]
    coefficients = project_poisson(program, other_profiles)
    divergence = compute_kl_divergence(program, other_profiles @ coefficients)[0]
    return bool(divergence - type_noise @ coefficients[: len(type_noise), 0] > projection.MIN_DISTINCT_DIVERGENCE)


def _compute_held_out_gain(profiles: np.ndarray, counts: SparseCounts) -> np.ndarray:
    """Return the log-likelihood gain of the last profile over its closest mixture, and its counts, by fold and spot.

    Proportions are fitted on one half of the genes and scored on the other. Only correlated genes therefore give a
    gain; sampling noise and independently overdispersed genes do not.
    """
    mixture = profiles[:, :-1] @ project_poisson(profiles[:, -1:], profiles[:, :-1])
    ranked_genes = find_top_k_indices((np.sqrt(profiles[:, -1]) - np.sqrt(mixture[:, 0])) ** 2, counts.n_genes)
    fold_results = []
    for validation_genes in (np.sort(ranked_genes[::2]), np.sort(ranked_genes[1::2])):
        weights, gains = np.ones(counts.n_genes), np.zeros(counts.n_spots)
        weights[validation_genes] = 0
        proportions, validation = fit_mixture_weights(counts, profiles, weights), counts.select_genes(validation_genes)
        for sign, last_profile in ((1, mixture), (-1, profiles[:, -1:])):
            rates = np.column_stack([profiles[validation_genes, :-1], last_profile[validation_genes]])
            rescaled = proportions * rates.sum(axis=0)
            rescaled /= rescaled.sum(axis=1, keepdims=True) + projection.EPSILON
            deviance = compute_residual_sums(validation, normalize_columns(rates), rescaled).deviance
            gains += sign * np.nan_to_num(deviance) / 2
        # Weighting by the proportion keeps the many spots with a spurious small one from masking a rare program.
        fold_results.append([gains * proportions[:, -1], proportions[:, -1] ** 2 * validation.spot_totals])
    return np.hstack(fold_results)
