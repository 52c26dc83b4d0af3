"""Simulated slides and references as arrays, for tests of the count model."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from spatialdeconv.config.analysis import FitSettings
from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.fit.maximum_likelihood import SpotFit, fit_spots, fit_spots_and_unexplained
from spatialdeconv.fit.model_estimation import EstimatedCountModel, estimate_count_model
from spatialdeconv.fit.standard_errors import compute_standard_errors
from spatialdeconv.numerics.hashing import hash_names
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts

N_TYPES = 6


def normalize_columns(values):
    return values / values.sum(axis=0)


def simulate_profiles(rng, n_genes=400):
    """Return (n_genes, N_TYPES) profiles in which the types 2i and 2i + 1 are similar."""

    def sample_effects(n_columns, gene_fraction):
        return rng.normal(0, 1.5, (n_genes, n_columns)) * (rng.random((n_genes, n_columns)) < gene_fraction)

    class_effects = np.repeat(sample_effects(N_TYPES // 2, 0.2), 2, axis=1)
    return normalize_columns(np.exp(rng.normal(0, 1.2, (n_genes, 1)) + class_effects + sample_effects(N_TYPES, 0.08)))


def simulate_proportions(rng, n_spots=600, concentration=0.2):
    return rng.dirichlet(np.full(N_TYPES, concentration), n_spots)


def simulate_counts(rng, truth, profiles, depth=1500, variation=0):
    """Return Poisson counts, or negative binomial counts with the squared coefficient of variation `variation`."""
    expected = truth @ profiles.T * depth * rng.lognormal(0, 0.3, (len(truth), 1))
    return rng.poisson(expected * rng.gamma(1 / variation, variation, expected.shape) if variation else expected)


def build_signature_reference(profiles):
    return Reference("reference", pd.DataFrame(), tuple(map(str, range(profiles.shape[1]))), profiles)


@dataclass
class Deconvolution:
    counts: SparseCounts
    estimated_model: EstimatedCountModel
    fit: SpotFit

    @property
    def proportions(self):
        return self.fit.proportions

    def compute_errors(self, class_indices=None):
        return compute_standard_errors(self.counts, self.estimated_model, self.fit, class_indices).standard_errors


def deconvolve_matrix(matrix, profiles, spot_names=None, sample_indices=None, **settings):
    counts = replace(SparseCounts.from_matrix(matrix), sample_indices=sample_indices)
    spot_hashes = hash_names(pd.Index(np.arange(len(matrix)) if spot_names is None else spot_names).astype(str))
    reference = build_signature_reference(profiles)
    estimated_model = estimate_count_model(counts, reference, FitSettings(**settings), spot_hashes, seed=0)
    fit, counts = fit_spots_and_unexplained(counts, estimated_model.model)
    return Deconvolution(counts, estimated_model, fit)


def fit_without_correction(matrix, profiles):
    return fit_spots(SparseCounts.from_matrix(matrix), CountModel(profiles, np.ones(len(profiles)))).proportions


def compute_rmse(estimate, truth):
    return np.sqrt(np.mean((estimate - truth) ** 2))


def compute_coverage(estimate, standard_errors, truth):
    """Return the coverage of 90% intervals over the entries where the estimate or the truth is at least 5%."""
    return np.mean((np.abs(estimate - truth) <= 1.645 * standard_errors)[np.maximum(estimate, truth) >= 0.05])
