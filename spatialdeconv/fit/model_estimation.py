"""Estimation of the count model's profiles and gene weights from a reference and a slide. See docs/model.md."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from spatialdeconv.config.analysis import FitSettings
from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.fit import reference_profiles
from spatialdeconv.fit.alternating_fit import AlternatingFit
from spatialdeconv.fit.gene_weights import compute_gene_weights, compute_variance_inflation
from spatialdeconv.fit.profile_correction import CorrectedProfiles, correct_profiles, measure_mismatch
from spatialdeconv.fit.profile_errors import ProfileErrors, estimate_profile_errors
from spatialdeconv.fit.reference_mismatch import ReferenceMismatch
from spatialdeconv.fit.reference_profiles import PSEUDOCOUNT, estimate_reference_profiles, normalize_columns
from spatialdeconv.fit.sample_factors import estimate_gene_factors, estimate_measured_probability
from spatialdeconv.fit.subsample import select_training_rows
from spatialdeconv.fit.sufficient_statistics import compute_sufficient_statistics
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts

MAX_REFERENCE_GENES = 5000  # the most informative in the reference
MAX_SLIDE_GENES = 300  # the most variable on the slide among the rest, which may mark a type that the reference lacks
_SAMPLE_FACTOR_ITERATIONS = 12


@dataclass(frozen=True)
class EstimatedCountModel:
    """The count model, and the statistics that standard errors and output tables need."""

    model: CountModel
    reference_profiles: np.ndarray  # (n_genes, n_types), before any correction
    mismatch: ReferenceMismatch
    platform_factors: np.ndarray  # (n_genes,)
    dispersion: np.ndarray  # (n_genes,): the variance of the counts around the fit, over their mean
    inflation: np.ndarray  # (n_types,): an estimate's variance over the one that the weighted likelihood implies
    profile_errors: ProfileErrors


def estimate_count_model(
    counts: SparseCounts, reference: Reference, settings: FitSettings, spot_hashes: np.ndarray, seed: int
) -> EstimatedCountModel:
    """Estimate the shared model on a bounded subsample, and each sample's factors if there are several.

    Parameters
    ----------
    counts
        Shape (n_spots, n_genes), with `sample_indices` if it holds several samples.
    reference
        On the same genes.
    settings
        Selects the corrections.
    spot_hashes, seed
        Determine the subsample. `spot_hashes` has the shape (n_spots,).
    """
    n_samples = _count_samples(counts)
    training_counts = counts.select_spots(select_training_rows(counts, spot_hashes, seed, n_samples))
    estimated_model = estimate_shared_model(training_counts, reference, settings)
    return estimated_model if n_samples == 1 else adapt_to_samples(estimated_model, counts, spot_hashes, seed)


def estimate_shared_model(counts: SparseCounts, reference: Reference, settings: FitSettings) -> EstimatedCountModel:
    """Measure the mismatch on the training spots `counts`, correct the profiles in proportion, and weight the genes.

    The spots may come from several samples, with zeros for genes that a sample did not measure. The result has no
    sample factors: see `adapt_to_samples`.
    """
    if silent_types := np.array(reference.types)[~reference.means.any(axis=0)].tolist():
        raise DataError(
            f"{reference.source_name}: cell type {format_name_list(silent_types)} expresses none of the genes shared "
            "with the slide; expected at least one. List it under `drop`, or check the gene names."
        )
    uncorrected, n_types = reference_profiles.ReferenceProfiles.from_reference(reference), len(reference.types)
    estimate_errors = partial(estimate_profile_errors, uncorrected.relative_variance, reference.design_effects)
    genes = _select_training_genes(counts, reference)
    counts, training_counts = _drop_empty_spots(counts, genes)
    if counts.n_spots == 0:
        profiles, ones = uncorrected.proportions, np.ones(counts.n_genes)
        model = CountModel(profiles, ones)
        errors = estimate_errors(model, ReferenceMismatch(), 0.0)
        return EstimatedCountModel(model, profiles, ReferenceMismatch(), ones, ones, np.ones(n_types), errors)

    sample_totals = counts.compute_sample_totals(_count_samples(counts))
    totals, sample_factors = sample_totals.sum(axis=1), _estimate_measured_genes(sample_totals)
    profiles = normalize_columns(uncorrected.proportions[genes])
    specificity = reference_profiles.compute_specificity(profiles)
    fit = AlternatingFit(training_counts, profiles, specificity / (specificity + 1), sample_factors[genes])
    initial_proportions = fit.proportions
    mismatch = measure_mismatch(fit, uncorrected.relative_variance[genes])
    fit.proportions = initial_proportions
    shrunken = estimate_reference_profiles(reference, mismatch.shrinkage_weight * settings.learn_profiles)
    corrected = correct_profiles(fit, shrunken[genes], mismatch, settings)

    # The other genes get platform factors too, since proportions refer to the RNA of all shared genes.
    sample_factors[genes], amounts = fit.sample_factors, fit.compute_amounts()
    type_amounts = fit.sum_by_sample(amounts)[:, :n_types] / (corrected.platform_factors @ shrunken[genes])
    expected = (sample_factors * (shrunken @ type_amounts.T)).sum(axis=1) * amounts.sum() / amounts[:, :n_types].sum()
    exponent = mismatch.correction_weight * settings.platform_factors
    factors = ((totals + PSEUDOCOUNT) / (expected + PSEUDOCOUNT)) ** exponent
    factors[genes] = corrected.platform_factors
    profiles = _extend_to_all_genes(corrected, shrunken * factors[:, None], genes)

    amounts /= profiles[genes].sum(axis=0)
    dispersion = compute_sufficient_statistics(counts, profiles, amounts, sample_factors).dispersion
    abundance = totals / totals[genes].mean()
    weights = compute_gene_weights(profiles / profiles[genes].sum(axis=0), abundance, dispersion, mismatch)
    # Genes outside the training set have no discrepancies, so they are used only if the reference is exact.
    weights[np.setdiff1d(np.arange(len(weights)), genes)] *= max(1 - 2 * mismatch.shift_activation, 0)
    weights /= weights.max()
    inflation = compute_variance_inflation(profiles, weights, dispersion, amounts.sum(axis=0)).inflation[:n_types]
    model = CountModel(profiles[:, :n_types], weights, profiles[:, -1] if profiles.shape[1] > n_types else None)
    statistics = mismatch, factors, dispersion, inflation, estimate_errors(model, mismatch, fit.sparsity)
    return EstimatedCountModel(model, uncorrected.proportions, *statistics)


def _extend_to_all_genes(corrected: CorrectedProfiles, profiles: np.ndarray, genes: np.ndarray) -> np.ndarray:
    """Replace the rows `genes` of `profiles`, preserving their sums, and append any unexplained profile."""
    training_profiles = corrected.profiles
    if corrected.unexplained_profile is not None:
        training_profiles = np.column_stack([training_profiles, corrected.unexplained_profile])
        profiles = np.column_stack([profiles, profiles.mean(axis=1)])
    profiles[genes] = training_profiles * profiles[genes].sum(axis=0)
    return normalize_columns(profiles)


def adapt_to_samples(
    shared_model: EstimatedCountModel, counts: SparseCounts, spot_hashes: np.ndarray, seed: int
) -> EstimatedCountModel:
    """Add the factors of each sample in `counts` to `shared_model`, estimating each on its own bounded subsample."""
    model, n_samples = shared_model.model.to_extended(), _count_samples(counts)
    factors = np.ones((counts.n_genes, n_samples))
    rows = select_training_rows(counts, spot_hashes, seed)
    genes = np.flatnonzero(model.weights)
    for index in range(n_samples):
        sample_rows = rows if counts.sample_indices is None else rows[counts.sample_indices[rows] == index]
        sample_counts, training_counts = _drop_empty_spots(counts.select_spots(sample_rows), genes)
        if sample_counts.n_spots == 0:
            continue
        totals = sample_counts.compute_gene_totals()
        expected = model.profiles.mean(axis=1) * totals.sum()
        factors[:, index] = estimate_measured_probability(totals, expected)
        training_counts = replace(training_counts, sample_indices=None)
        fit = AlternatingFit(training_counts, model.profiles[genes], model.weights[genes], factors[genes, index, None])
        for iteration in range(_SAMPLE_FACTOR_ITERATIONS):
            if iteration:
                fit.refit()
            amounts = fit.compute_amounts().sum(axis=0)
            factors[:, index] = estimate_gene_factors(totals, model.profiles @ amounts, shared_model.dispersion)
            fit.sample_factors = factors[genes, index, None]
    return replace(shared_model, model=replace(shared_model.model, sample_factors=factors))


def _count_samples(counts: SparseCounts) -> int:
    """Return the number of columns that `CountModel.sample_factors` needs for `counts`."""
    return 1 if counts.sample_indices is None else int(counts.sample_indices.max(initial=0)) + 1


def _estimate_measured_genes(totals: np.ndarray) -> np.ndarray:
    """Return the probability that each sample measured each gene, given the totals of shape (n_genes, n_samples)."""
    if totals.shape[1] == 1:
        return np.ones_like(totals)
    sample_totals = totals.sum(axis=0)
    gene_rates = totals.sum(axis=1) / np.maximum((totals > 0) @ sample_totals, 1)
    return np.column_stack([estimate_measured_probability(column, gene_rates * column.sum()) for column in totals.T])


def _select_training_genes(counts: SparseCounts, reference: Reference) -> np.ndarray:
    """Return the ascending indices of the most informative genes of the reference and most variable of the slide."""
    if counts.n_genes <= MAX_REFERENCE_GENES + MAX_SLIDE_GENES or counts.n_spots == 0:
        return np.arange(counts.n_genes)
    information = reference_profiles.compute_gene_information(estimate_reference_profiles(reference, 1))
    order = np.argsort(-information, kind="stable")
    genes, other_genes = order[:MAX_REFERENCE_GENES], order[MAX_REFERENCE_GENES:]
    totals = counts.compute_sample_totals(_count_samples(counts))
    ones, mean_profiles = np.ones((counts.n_genes, 1)), totals / np.maximum(totals.sum(axis=0), 1e-300)
    dispersion = compute_sufficient_statistics(counts, ones, counts.spot_totals[:, None], mean_profiles).dispersion
    return np.union1d(genes, other_genes[np.argsort(-dispersion[other_genes], kind="stable")[:MAX_SLIDE_GENES]])


def _drop_empty_spots(counts: SparseCounts, genes: np.ndarray) -> tuple[SparseCounts, SparseCounts]:
    """Return the spots with a count on `genes`: on all genes, and on `genes` only."""
    selected_counts = counts.select_genes(genes)
    if (has_counts := np.diff(selected_counts.indptr) > 0).all():
        return counts, selected_counts
    rows = np.flatnonzero(has_counts)
    return counts.select_spots(rows), selected_counts.select_spots(rows)
