"""The likelihood kernel, the calls and their calibration."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from spatialdeconv.analysis.classify import ClassifyInputs, classify_spots, is_cell_sized
from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.classify.likelihood import compute_atom_likelihoods
from spatialdeconv.classify.posterior import build_atoms
from spatialdeconv.config.downstream import ClassifySettings
from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.fit.maximum_likelihood import fit_spots
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts
from support.simulation import N_TYPES, normalize_columns, simulate_counts, simulate_profiles

N_SPOTS = 1500
CHAIN = Graph(N_SPOTS, np.arange(N_SPOTS - 1), np.arange(1, N_SPOTS), np.ones(N_SPOTS - 1), np.ones(N_SPOTS - 1))


def classify_matrix(matrix, profiles, graph=None, ratios=None):
    counts, model = SparseCounts.from_matrix(matrix), CountModel(profiles, np.ones(len(profiles)))
    types = tuple(map(str, range(profiles.shape[1])))
    estimate = ProportionEstimate("fit", pd.RangeIndex(len(matrix)), types, fit_spots(counts, model).proportions)
    inputs = ClassifyInputs(estimate, replace(counts, unexplained_ratios=ratios), model, np.ones(len(profiles)), 0)
    return classify_spots(inputs, graph, ClassifySettings())


def find_correct_calls(result, truth):
    codes = np.column_stack([result.calls[name].codes for name in ("first_type", "second_type")])
    return ((codes[:, :, None] == np.arange(truth.shape[1])).any(axis=1) == (truth >= 0.2)).all(axis=1)


def simulate_doublets(rng, n_types=N_TYPES):
    shares = np.where(rng.random(N_SPOTS) < 0.4, rng.uniform(0.25, 0.5, N_SPOTS), 0)[:, None]
    first, second = np.eye(n_types)[rng.integers(n_types, size=(2, N_SPOTS))]
    return (1 - shares) * first + shares * second


def test_atom_likelihoods_match_dense_formula_with_samples_and_unexplained_rna():
    rng = np.random.default_rng(0)
    profiles, weights, factors = simulate_profiles(rng), rng.random(400), rng.lognormal(0, 0.3, (400, 2))
    unexplained, matrix = rng.dirichlet(np.ones(400)), rng.poisson(0.4, (8, 400))
    samples, ratios = np.arange(8, dtype=np.int32) % 2, rng.random(8).astype(np.float32)
    counts = replace(SparseCounts.from_matrix(matrix), sample_indices=samples, unexplained_ratios=ratios)
    candidates, backgrounds = rng.random((8, N_TYPES)).argsort()[:, :4], 0.1 * rng.dirichlet(np.ones(4), 8)
    inputs, atoms = (
        CountModel(profiles, weights, unexplained, factors).build_kernel_inputs(counts),
        0.9 * build_atoms(4)[0],
    )
    actual = compute_atom_likelihoods(inputs, 0, candidates, backgrounds, atoms)
    for row in range(8):
        rates = (atoms + backgrounds[row]) @ profiles[:, candidates[row]].T + ratios[row] * unexplained
        rates *= factors[:, samples[row]]
        expected = np.log(rates / (rates @ weights)[:, None]) @ (weights * matrix[row])
        np.testing.assert_allclose(actual[row] - actual[row, 0], expected - expected[0], atol=1e-3)


def test_probabilities_match_accuracy():
    rng = np.random.default_rng(1)
    profiles, truth = simulate_profiles(rng), simulate_doublets(rng)
    result = classify_matrix(simulate_counts(rng, truth, profiles, 60), profiles)
    is_correct = find_correct_calls(result, truth)
    assert 0.7 < is_correct.mean() < 0.97
    assert result.calls["probability"].mean() == pytest.approx(is_correct.mean(), abs=0.06)


def test_doublets_are_found_among_hundred_types():
    rng = np.random.default_rng(2)
    profiles, truth = normalize_columns(rng.lognormal(0, 1.2, (400, 100))), simulate_doublets(rng, 100)
    result = classify_matrix(simulate_counts(rng, truth, profiles, 300), profiles)
    assert find_correct_calls(result, truth)[truth.max(axis=1) < 1].mean() > 0.9


@pytest.mark.parametrize("run_length", [1, 25])
def test_neighbors_are_used_only_when_informative(run_length):
    rng = np.random.default_rng(3)
    profiles = simulate_profiles(rng)
    truth = np.eye(N_TYPES)[rng.integers(N_TYPES, size=N_SPOTS // run_length).repeat(run_length)]
    matrix = simulate_counts(rng, truth, profiles, 8)
    gain = np.subtract(
        *(find_correct_calls(classify_matrix(matrix, profiles, graph), truth).mean() for graph in (CHAIN, None))
    )
    assert gain > (0.05 if run_length > 1 else -0.01)


def test_empty_unexplained_and_mixed_spots_are_not_singlets():
    rng = np.random.default_rng(4)
    profiles, truth, ratios = simulate_profiles(rng), simulate_doublets(rng), np.zeros(N_SPOTS, np.float32)
    truth[2], ratios[1] = [0.4, 0, 0.33, 0, 0.27, 0], 2
    matrix = simulate_counts(rng, truth, profiles, 1500)
    matrix[0] = 0
    tables = {
        spec.name: pd.DataFrame(table) for spec, table in classify_matrix(matrix, profiles, CHAIN, ratios).iter_tables()
    }
    assert list(tables["calls"]["call"][:3]) == ["uncertain", "uncertain", "mixed"]
    assert tables["calls"].loc[0, ["probability", "first_type", "second_type"]].isna().all()
    assert tables["probabilities"].iloc[0, 1:].isna().all()
    np.testing.assert_allclose(tables["probabilities"].iloc[2, 1:].astype(float), truth[2] > 0, atol=0.01)


@pytest.mark.parametrize("n_types", [1, 2])
def test_calls_are_correct_when_types_are_fewer_than_candidates(n_types):
    rng = np.random.default_rng(5)
    profiles, truth = simulate_profiles(rng)[:, ::2][:, :n_types], simulate_doublets(rng, n_types)
    assert find_correct_calls(classify_matrix(simulate_counts(rng, truth, profiles), profiles), truth).mean() > 0.95


@pytest.mark.parametrize(
    ("metadata", "depth", "n_spots", "expected"),
    [
        ({"bin_size": 8}, 900, 100, True),
        ({"bin_size": 64}, 100, 100, False),
        ({"bin_size": 20, "layout": "Stereo-seq GEM"}, 900, 100, True),
        ({"segmented": True}, 5000, 100, True),
        ({}, 200, 100, True),
        ({}, 900, 50_000, True),
        ({}, 5000, 4000, False),
    ],
)
def test_cell_size_detection(metadata, depth, n_spots, expected):
    assert is_cell_sized(metadata, np.full(n_spots, depth), np.linspace(0, 1, n_spots), 1) == expected


def test_shallow_spots_are_not_cell_sized_when_none_is_pure():
    assert not is_cell_sized({}, np.full(1000, 200), np.linspace(0, 0.6, 1000), 1)
