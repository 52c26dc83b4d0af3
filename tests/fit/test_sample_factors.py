"""Several samples in one model: batch effects and unmeasured genes must not become composition."""

import numpy as np
import pytest

from spatialdeconv.fit.sample_factors import estimate_gene_factors, estimate_measured_probability
from support.simulation import (
    deconvolve_matrix,
    normalize_columns,
    simulate_counts,
    simulate_profiles,
    simulate_proportions,
)


@pytest.mark.parametrize("difference", ["batch effect", "unmeasured genes"])
def test_samples_with_equal_composition_agree(difference):
    rng = np.random.default_rng(0)
    profiles, truth = simulate_profiles(rng), simulate_proportions(rng, 300)
    n_genes = len(profiles)
    factors = rng.lognormal(0, 0.5, n_genes) if difference == "batch effect" else rng.random(n_genes) < 0.7
    counts = np.vstack([simulate_counts(rng, truth, matrix) for matrix in (profiles, profiles * factors[:, None])])

    def compute_disagreement(sample_indices):
        proportions = deconvolve_matrix(counts, profiles, sample_indices=sample_indices).proportions
        return np.abs((proportions[:300] - proportions[300:]).mean(axis=0)).sum() / 2

    disagreement = compute_disagreement(np.repeat([0, 1], 300).astype(np.int32))
    assert disagreement < 0.025
    assert disagreement < 0.7 * compute_disagreement(None)


@pytest.mark.parametrize("n_unmeasured", [0, 10, 150])
def test_measured_genes_have_unit_factors_without_batch_effect(n_unmeasured):
    rng = np.random.default_rng(0)
    expected = 2e5 * normalize_columns(rng.lognormal(0, 1, 400))
    totals = rng.poisson(expected) * (np.arange(400) >= n_unmeasured)
    factors = estimate_gene_factors(totals, expected, np.ones(400))
    np.testing.assert_allclose(factors[n_unmeasured:], 1, atol=0.01)
    assert factors[:n_unmeasured] @ expected[:n_unmeasured] <= 0.1 * expected[:n_unmeasured].sum()


def test_sampling_zeros_are_not_taken_for_unmeasured_genes():
    rng = np.random.default_rng(0)
    expected = rng.lognormal(0, 2, 5000)
    assert estimate_measured_probability(rng.poisson(expected), expected).min() > 0.99


def test_factors_do_not_erase_markers_of_absent_type():
    rng = np.random.default_rng(0)
    expected = np.full(400, 2000.0)
    totals = rng.poisson(expected * rng.lognormal(0, 0.3, 400) * np.where(np.arange(400) < 10, 0.02, 1))
    assert estimate_gene_factors(totals, expected, np.ones(400))[:10].min() >= 0.5
