from dataclasses import replace

import numpy as np
import pytest
from scipy.special import xlogy

from spatialdeconv.numerics.count_splitting import CountSplitter
from spatialdeconv.numerics.hashing import hash_names
from spatialdeconv.smooth import lambda_selection
from spatialdeconv.smooth.adaptive_weights import compute_edge_deviances, estimate_adaptive_weights
from spatialdeconv.smooth.laplacian_prior import LaplacianPrior
from support.lattice import COLUMNS, N_SPOTS, LatticeSlide, build_gradient_truth, build_lattice_graph
from support.simulation import compute_rmse

STRUCTURE_MASKS = {"line": COLUMNS == 9, "isolated_spots": np.isin(np.arange(N_SPOTS), [0, 130, 300, 470])}


def estimate_weights(slide):
    return estimate_adaptive_weights(*slide.fit_arguments, slide.inputs.depth, LaplacianPrior(build_lattice_graph()))


def test_edge_deviances_match_dense_multinomial_likelihood():
    slide = LatticeSlide.from_truth(build_gradient_truth(STRUCTURE_MASKS["line"]), 300)
    graph, (_, model, p), depth = build_lattice_graph(), slide.fit_arguments, slide.inputs.depth
    source, target = graph.source, graph.target

    def compute_log_likelihood(rows, proportions):
        rates = proportions @ model.profiles.T
        return xlogy(slide.matrix[rows] * model.weights, rates / (rates @ model.weights)[:, None]).sum(axis=1)

    pooled = depth[source, None] * p[source] + depth[target, None] * p[target]
    losses = [compute_log_likelihood(rows, p[rows]) - compute_log_likelihood(rows, pooled) for rows in (source, target)]
    deviances, degrees_of_freedom = compute_edge_deviances(*slide.fit_arguments, depth, LaplacianPrior(graph))
    np.testing.assert_allclose(deviances, 2 * np.sum(losses, axis=0), atol=2e-3)
    np.testing.assert_array_equal(degrees_of_freedom, np.count_nonzero(pooled, axis=1) - 1)


@pytest.mark.parametrize(("depth", "variation"), [(50, 0), (3000, 0), (3000, 0.3)])
def test_noise_does_not_weaken_edges(depth, variation):
    weights = estimate_weights(LatticeSlide.from_truth(build_gradient_truth(), depth, variation=variation))
    assert len(weights.edge_indices) <= (0.01 * len(weights.prior.graph.weight) if variation else 0)
    assert (weights.dispersion > 2) == (variation > 0)


@pytest.mark.parametrize("structure", STRUCTURE_MASKS)
def test_default_smoothing_preserves_small_structure(structure):
    mask = STRUCTURE_MASKS[structure]
    truth = build_gradient_truth(mask)
    slide = LatticeSlide.from_truth(truth, 300)
    result = slide.smooth()
    smoothed, fitted = result.estimate.proportions, slide.estimate.proportions
    assert smoothed[mask, 4].mean() > 0.7
    assert compute_rmse(smoothed[~mask], truth[~mask]) < 0.5 * compute_rmse(fitted[~mask], truth[~mask])
    plain = slide.smooth(result.metadata["lambda"], adaptive_weights=False).estimate.proportions
    assert plain[mask, 4].mean() < 0.6


def test_weakened_edges_table_reproduces_result():
    mask, graph = STRUCTURE_MASKS["line"], build_lattice_graph()
    slide = LatticeSlide.from_truth(build_gradient_truth(mask), 1000)
    result = slide.smooth(100)
    table = {spec.name: columns for spec, columns in result.iter_tables()}["weakened_edges"]
    is_boundary = mask[graph.source] != mask[graph.target]
    endpoints = np.column_stack([graph.source, graph.target])[is_boundary]
    np.testing.assert_array_equal(table[["source", "target"]].astype(int), endpoints)
    graph.weight[is_boundary] = table["weight"]
    reproduced = slide.smooth(100, graph, adaptive_weights=False)
    np.testing.assert_array_equal(reproduced.estimate.proportions, result.estimate.proportions)
    assert reproduced.weakened_edges is None


def test_lambda_selection_estimates_weights_from_training_counts(monkeypatch):
    slide, calls = LatticeSlide.from_truth(build_gradient_truth(), 300), []

    def record_call(*arguments):
        calls.append(arguments)
        return estimate_adaptive_weights(*arguments)

    monkeypatch.setattr(lambda_selection, "estimate_adaptive_weights", record_call)
    slide.smooth()
    training, _ = CountSplitter(hash_names(slide.estimate.spots), slide.inputs.gene_hashes, 0).split(
        slide.inputs.counts
    )
    [(counts, _, _, depth, _)] = calls
    np.testing.assert_array_equal(counts.values, training.values)
    assert depth.sum() == pytest.approx(0.8 * slide.inputs.depth.sum(), rel=0.02)


def test_edges_keep_their_weights_when_spot_has_no_data_or_weight_is_zero():
    mask = STRUCTURE_MASKS["line"]
    slide, graph = LatticeSlide.from_truth(build_gradient_truth(mask), 1000), build_lattice_graph()
    slide = LatticeSlide.from_matrix(slide.matrix * (COLUMNS != 8)[:, None], slide.inputs.model)
    graph = replace(graph, weight=(COLUMNS[graph.target] != 10).astype(float))
    weights = estimate_adaptive_weights(*slide.fit_arguments, slide.inputs.depth, LaplacianPrior(graph))
    assert len(weights.edge_indices) == 0
