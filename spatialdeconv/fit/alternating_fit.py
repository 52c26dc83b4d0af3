"""The state of model estimation: the training spots' proportions under the current profiles."""

import numpy as np

from spatialdeconv.fit.gene_weights import compute_gene_weights, compute_variance_inflation
from spatialdeconv.fit.maximum_likelihood import fit_spots
from spatialdeconv.fit.reference_mismatch import ReferenceMismatch
from spatialdeconv.fit.sufficient_statistics import SufficientStatistics, compute_sufficient_statistics
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts

_TOLERANCE = 3e-3  # the profiles change by more than this between iterations
SHRINKAGE_THRESHOLD = 1.5  # in squared standard errors, on a slide of pure spots
BASELINE_MULTIPLE = 6.0  # of a diffuse type's median proportion, per unit of shift
DIFFUSE_PROPORTION = 0.13  # a type whose 99th percentile is below this is diffuse
_MIN_MEAN_PROPORTION = 1e-3


class AlternatingFit:
    """Proportions of the training spots, refitted after each update of the model.

    Attributes
    ----------
    counts
        Shape (n_spots, n_genes), on the training genes. Every spot has a count.
    totals
        Shape (n_genes, n_samples): the column sums of `counts` in each sample.
    profiles, weights, dispersion
        The current model. The last column of `profiles` may be the unexplained profile.
    sample_factors
        Shape (n_genes, n_samples).
    proportions
        Shape (n_spots, n_profiles).
    """

    def __init__(self, counts: SparseCounts, profiles: np.ndarray, weights: np.ndarray, factors: np.ndarray) -> None:
        self.counts, self.totals = counts, counts.compute_sample_totals(factors.shape[1])
        self.sample_indices = np.zeros(counts.n_spots, int) if counts.sample_indices is None else counts.sample_indices
        self.profiles, self.weights, self.dispersion = profiles, weights, np.ones(len(profiles))
        self.sample_factors = factors
        self.proportions = np.zeros((counts.n_spots, profiles.shape[1]))
        self.refit()

    @property
    def sparsity(self) -> float:
        """The fraction of the proportions that are 0."""
        return float(np.mean(self.proportions == 0))

    def refit(self) -> None:
        """Fit the spots to the current model, starting from the current proportions."""
        model = CountModel(self.profiles, self.weights, sample_factors=self.sample_factors)
        self.proportions = fit_spots(self.counts, model, self.proportions, _TOLERANCE).proportions

    def update_profiles(self, profiles: np.ndarray, mismatch: ReferenceMismatch) -> None:
        """Replace the profiles, of which the last may be new or removed, update the weights, and refit."""
        n_profiles, gene_totals = profiles.shape[1], self.totals.sum(axis=1)
        n_new = max(n_profiles - self.profiles.shape[1], 0)
        self.proportions = np.pad(self.proportions[:, :n_profiles], ((0, 0), (0, n_new)), constant_values=0.01)
        self.profiles = profiles
        self.weights = compute_gene_weights(profiles, gene_totals / gene_totals.mean(), self.dispersion, mismatch)
        self.refit()

    def compute_amounts(self, mismatch: ReferenceMismatch | None = None) -> np.ndarray:
        """Return each spot's RNA per profile, shape (n_spots, n_profiles), scaled to reproduce its total count.

        With `mismatch`, proportions that are small relative to their standard error are first shrunk toward 0, so
        that an absent type does not acquire the genes that other profiles lack. The shrinkage is stronger for rare
        types, and vanishes on a slide that has every type in every spot, where it would reinforce itself.
        """
        p, spot_totals = self.proportions, self.counts.spot_totals
        if mismatch is not None:
            noise = compute_variance_inflation(self.profiles, self.weights, self.dispersion, spot_totals @ p)
            variances = noise.inflation / noise.information / spot_totals[:, None]
            # A diffuse type's median is a baseline that platform factors could explain equally well.
            medians, peaks = np.quantile(p, [0.5, 0.99], axis=0)
            variances += (BASELINE_MULTIPLE * mismatch.shift * medians) ** 2 / (1 + (peaks / DIFFUSE_PROPORTION) ** 4)
            rarity = 1 / (p.shape[1] * (p.mean(axis=0) + _MIN_MEAN_PROPORTION))
            threshold = SHRINKAGE_THRESHOLD * mismatch.variation_activation * self.sparsity * np.sqrt(rarity)
            p = p * p * p / (p * p + threshold * variances + 1e-12)
        profile_totals = (self.sample_factors.T @ self.profiles)[self.sample_indices]
        return p * (spot_totals / np.einsum("ik,ik->i", p, profile_totals))[:, None]

    def sum_by_sample(self, amounts: np.ndarray) -> np.ndarray:
        """Sum the rows of `amounts` in each sample. The result has the shape (n_samples, n_profiles)."""
        n_samples = self.totals.shape[1]
        return np.column_stack([np.bincount(self.sample_indices, column, n_samples) for column in amounts.T])

    def compute_exposure(self, amounts: np.ndarray) -> np.ndarray:
        """Return the expected count per unit of each profile entry, shape (n_genes, n_profiles)."""
        return self.sample_factors @ self.sum_by_sample(amounts)

    def run_expectation_step(self, amounts: np.ndarray) -> SufficientStatistics:
        """Assign the counts to the profiles, given `amounts`, and update `dispersion`."""
        statistics = compute_sufficient_statistics(self.counts, self.profiles, amounts, self.sample_factors)
        self.dispersion = statistics.dispersion
        return statistics
