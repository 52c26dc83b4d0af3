"""The estimators against direct computations, and the tests on data with known changes."""

import numpy as np
import pandas as pd
import pytest

from spatialdeconv.analysis.expression import ExpressionSample, estimate_expression
from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.config.downstream import ExpressionSettings
from spatialdeconv.expression import regression
from spatialdeconv.graph.blocks import split_into_blocks
from spatialdeconv.numerics.sparse_counts import SparseCounts
from support.simulation import N_TYPES, simulate_counts, simulate_profiles, simulate_proportions

GRID = np.column_stack(np.divmod(np.arange(900), 30)).astype(float)
HALVES = pd.Categorical(np.repeat(["a", "b"], 450))


def solve_weighted(design, matrix):
    roots = np.sqrt(matrix.sum(axis=1))[:, None]
    return np.linalg.lstsq(design * roots, matrix / roots)[0]


def analyze_matrix(matrix, proportions, groups=HALVES, units=None):
    types, columns = tuple(f"t{k}" for k in range(N_TYPES)), {"x": GRID[:, 0], "y": GRID[:, 1]}
    estimate = ProportionEstimate("fit", pd.RangeIndex(900), types, proportions, proportions * 0 + 0.02, None, columns)
    sample = ExpressionSample(estimate, SparseCounts.from_matrix(matrix), pd.RangeIndex(400), groups, units)
    return estimate_expression([sample], ExpressionSettings())


def select_expressed_genes(profiles):
    return np.flatnonzero((profiles[:, 0] > profiles.mean(axis=1)) & (profiles[:, 0] > 1e-3) & (profiles[:, 0] < 4e-3))[
        :10
    ]


@pytest.mark.parametrize("max_dense_types", [0, 48])
def test_block_estimates_match_refitted_jackknife(max_dense_types, monkeypatch):
    monkeypatch.setattr(regression, "_MAX_DENSE_TYPES", max_dense_types)
    rng = np.random.default_rng(0)
    design = simulate_proportions(rng, 900)
    matrix, blocks = (
        simulate_counts(rng, design, simulate_profiles(rng)),
        split_into_blocks(GRID, np.arange(900), 9),
    )
    counts = SparseCounts.from_matrix(matrix)
    actual = regression.estimate_from_blocks(
        [regression.compute_sums(counts, design, design > 0, rows) for rows in blocks], 1
    )
    expected = solve_weighted(design, matrix)
    refits = np.array([solve_weighted(np.delete(design, rows, 0), np.delete(matrix, rows, 0)) for rows in blocks])
    np.testing.assert_array_equal(np.sort(np.concatenate(blocks)), np.arange(900))
    np.testing.assert_allclose(actual.means, expected, rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(actual.variances, ((refits - expected) ** 2).sum(axis=0) * 8 / 9, rtol=0.02, atol=1e-13)


def test_change_is_attributed_to_its_type_despite_leakage():
    rng = np.random.default_rng(1)
    profiles = simulate_profiles(rng)
    truth = np.vstack([rng.dirichlet(alpha, 450) for alpha in ([1, 0.2, 1, 0.5, 0.5, 0.5], [1, 1, 0.2, 0.5, 0.5, 0.5])])
    changed_profiles, genes = profiles.copy(), select_expressed_genes(profiles)
    changed_profiles[genes, 0] *= 4
    matrix = np.vstack(
        [simulate_counts(rng, truth[:450], profiles, 3000), simulate_counts(rng, truth[450:], changed_profiles, 3000)]
    )
    noisy = truth * rng.lognormal(0, 0.3, truth.shape)
    found = analyze_matrix(matrix, noisy / noisy.sum(axis=1, keepdims=True)).contrasts.query("q_value < 0.05")
    is_true = (found["cell_type"] == "t0") & found["gene"].isin(genes)
    assert is_true.sum() == len(genes)
    assert (~is_true).sum() <= 2
    assert found.loc[is_true, "log2_fold_change"].median() == pytest.approx(2, abs=0.4)


@pytest.mark.parametrize("use_units", [False, True])
def test_null_p_values_are_valid_when_noise_is_shared_within_clusters(use_units):
    rng = np.random.default_rng(2)
    profiles, truth = simulate_profiles(rng), simulate_proportions(rng, 900)
    clusters = np.arange(900) // 90 if use_units else (GRID[:, 0] // 5 * 6 + GRID[:, 1] // 5).astype(int)
    matrix = rng.poisson(3000 * truth @ profiles.T * rng.lognormal(0, 0.3, (36, 400))[clusters])
    p_values = analyze_matrix(matrix, truth, units=pd.Categorical(clusters) if use_units else None).contrasts["p_value"]
    assert len(p_values) > 1000
    assert 0.01 < np.mean(p_values < 0.05) < 0.075


def test_pairing_removes_differences_between_units():
    rng = np.random.default_rng(3)
    profiles, truth, units = simulate_profiles(rng), simulate_proportions(rng, 900), np.arange(900) % 5
    genes = select_expressed_genes(profiles)
    rates = truth @ profiles.T
    rates[450:, genes] += 0.6 * truth[450:, :1] * profiles[genes, 0]
    matrix = rng.poisson(20_000 * rates * rng.lognormal(0, 0.3, (5, 400))[units])
    medians = [
        analyze_matrix(matrix, truth, units=pd.Categorical(labels))
        .contrasts.query("cell_type == 't0' and gene in @genes", local_dict={"genes": list(genes)})["p_value"]
        .median()
        for labels in (units, units + 5 * HALVES.codes)
    ]
    assert medians[0] < medians[1] / 10


def test_absent_type_is_skipped_with_warning(caplog):
    rng = np.random.default_rng(4)
    truth = simulate_proportions(rng, 900)
    truth[450:, 0], truth[450:, 5] = truth[450:, 0] + truth[450:, 5], 0
    result = analyze_matrix(simulate_counts(rng, truth, simulate_profiles(rng)), truth)
    assert result.metadata["expression"]["skipped_types"] == {"t5": ["b"]}
    assert "t5" not in set(result.contrasts["cell_type"])
    assert "t5 in b" in caplog.text
