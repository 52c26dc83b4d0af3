from dataclasses import replace

import numpy as np
import pytest

from spatialdeconv.errors import UsageError
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.smooth import composition_prior
from spatialdeconv.smooth.composition_prior import CompositionPrior
from spatialdeconv.smooth.laplacian_prior import LaplacianPrior
from spatialdeconv.smooth.poisson_term import PoissonDataTerm
from spatialdeconv.smooth.solver import Smoother
from support.lattice import COLUMNS, N_SPOTS, ROWS, LatticeSlide, build_gradient_truth, build_lattice_graph
from support.simulation import N_TYPES, compute_rmse, simulate_counts, simulate_profiles

# Pure patches of 3 × 3 spots, like bins that are smaller than a cell.
PATCH_TRUTH = np.eye(N_TYPES)[np.random.default_rng(0).integers(N_TYPES, size=(8, 8))[ROWS // 3, COLUMNS // 3]]


@pytest.fixture(scope="module")
def slide():
    return LatticeSlide.from_truth(PATCH_TRUTH, 60)


def test_prior_reduces_proportions_of_absent_types(slide):
    smoothed, plain = (slide.smooth(composition_prior=value).estimate.proportions for value in (None, False))
    assert smoothed[PATCH_TRUTH == 0].mean() < 0.7 * plain[PATCH_TRUTH == 0].mean()
    assert compute_rmse(smoothed, PATCH_TRUTH) < 0.9 * compute_rmse(plain, PATCH_TRUTH)
    assert smoothed.min() >= 0
    np.testing.assert_allclose(smoothed.sum(axis=1), 1, atol=1e-12)


@pytest.mark.parametrize("penalty_weight", [0.1, 30])
def test_posterior_mean_matches_quadrature_for_two_types(penalty_weight):
    rng, graph = np.random.default_rng(0), build_lattice_graph()
    profiles, first_proportion = simulate_profiles(rng)[:, [0, 2]], np.clip((ROWS - 8) / 20, 0, 1)
    model = CountModel(profiles, rng.uniform(0.2, 1, len(profiles)))
    matrix = simulate_counts(rng, np.column_stack([first_proportion, 1 - first_proportion]), profiles, 100)
    slide, prior = LatticeSlide.from_matrix(matrix, model), LaplacianPrior(graph)
    settings = {"penalty_weight": penalty_weight, "adaptive_weights": False}
    map_proportions = slide.smooth(**settings, composition_prior=False).estimate.proportions
    mean = CompositionPrior(*slide.fit_arguments, prior).neighborhood_mean.proportions.astype(float)

    # The nodes are the two vertices of the simplex and the midpoints of 400 intervals between them.
    first_nodes = np.concatenate([[0, 1], (np.arange(400) + 0.5) / 400])
    nodes, weighted_counts = np.column_stack([first_nodes, 1 - first_nodes]), matrix * model.weights
    expansion_point = 0.95 * map_proportions + 0.05 * mean
    scores = profiles / (expansion_point @ profiles.T)[..., None]
    scores -= (model.exposure / (expansion_point @ model.exposure)[:, None])[:, None]
    gradient = np.einsum("ig,igk->ik", weighted_counts, scores)
    information = np.einsum("ig,igk,igl->ikl", weighted_counts, scores, scores)
    log_density = gradient @ nodes.T - np.einsum("nk,ikl,nl->in", nodes, information, nodes) / 2
    log_density *= composition_prior._MEAN_INVERSE_TEMPERATURE
    neighbor_products = prior.adjacency @ map_proportions @ nodes.T
    log_density += penalty_weight * (neighbor_products - np.outer(prior.degree, np.sum(nodes**2, axis=1)) / 2)
    concentration = composition_prior._CONCENTRATION_FACTOR * np.sqrt(weighted_counts.sum(axis=1, keepdims=True))
    presence = np.clip(1 - np.exp(-concentration * mean**1.5), 1e-5, 0.999)[:, None]
    slab_mean = (mean + 1 / concentration)[:, None]
    masses = np.where(nodes > 0, presence * np.exp(-nodes / slab_mean) / slab_mean, 1 - presence).prod(axis=2)
    masses[:, 2:] /= 400
    weights = masses * np.exp(log_density - log_density.max(axis=1, keepdims=True))
    errors = slide.smooth(**settings).estimate.proportions[:, 0] - weights @ first_nodes / weights.sum(axis=1)
    map_errors = map_proportions[:, 0] - weights @ first_nodes / weights.sum(axis=1)
    assert np.abs(errors).mean() < 0.001 < 0.1 * np.abs(map_errors).mean()


def test_presence_probabilities_separate_present_and_absent_types(slide):
    prior = CompositionPrior(*slide.fit_arguments, LaplacianPrior(build_lattice_graph()))
    probabilities = prior.compute_presence_probabilities(0, slide.estimate.proportions)
    assert 0 <= probabilities.min() <= probabilities.max() <= 1
    assert probabilities[PATCH_TRUTH > 0].mean() > 0.95
    assert probabilities[PATCH_TRUTH == 0].mean() < 0.2


def test_result_is_exact_map_when_additions_are_off(slide):
    expected, inputs = slide.estimate.proportions.copy(), slide.inputs
    data_term = PoissonDataTerm(inputs.counts, inputs.model, inputs.depth)
    Smoother(data_term, LaplacianPrior(build_lattice_graph()), 1e-4, 2000).solve(3, expected)
    result = slide.smooth(3, adaptive_weights=False, composition_prior=False)
    np.testing.assert_array_equal(result.estimate.proportions, expected)
    assert result.metadata["adaptive_weights"] is result.metadata["composition_prior"] is None


@pytest.mark.parametrize("penalty_weight", [1e5, 1e12])
def test_posterior_mean_approaches_map_when_lambda_is_large(penalty_weight):
    slide = LatticeSlide.from_truth(build_gradient_truth(), 100)
    smoothed, plain = (slide.smooth(penalty_weight, composition_prior=value).estimate for value in (True, False))
    np.testing.assert_allclose(smoothed.proportions, plain.proportions, atol=1e-4 + 5 / np.sqrt(penalty_weight))


def test_selected_lambda_is_positive_and_reproduces_result():
    slide = LatticeSlide.from_truth(np.random.default_rng(0).dirichlet(np.full(N_TYPES, 0.2), N_SPOTS), 3000)
    assert slide.smooth(grid=[0, 1000], composition_prior=False).metadata["lambda"] == 0
    result = slide.smooth(grid=[0, 1000])
    assert result.metadata["lambda"] == 0.1
    assert 0.1 in [score.penalty_weight for score in result.lambda_scores]
    np.testing.assert_array_equal(slide.smooth(0.1).estimate.proportions, result.estimate.proportions)
    np.testing.assert_array_equal(slide.smooth(0).estimate.proportions, slide.estimate.proportions)


def test_prior_skips_spots_without_data_or_neighbors(slide):
    matrix, graph, empty_rows, isolated_rows = slide.matrix.copy(), build_lattice_graph(), [30, 200], [100, 200]
    matrix[empty_rows] = 0
    is_removed = np.isin(graph.source, isolated_rows) | np.isin(graph.target, isolated_rows)
    slide, graph = LatticeSlide.from_matrix(matrix, slide.inputs.model), replace(graph, weight=1.0 - is_removed)
    smoothed, plain = (slide.smooth(1, graph, composition_prior=value).estimate for value in (True, False))
    np.testing.assert_array_equal(smoothed.proportions[[30, 100, 200]], plain.proportions[[30, 100, 200]])
    assert np.flatnonzero(~smoothed.has_estimate).tolist() == [200]


@pytest.mark.parametrize("type_indices", [[0], [0, 0, 2]], ids=["one_type", "identical_types"])
@pytest.mark.parametrize("depth", [1, 1e6])
def test_result_is_on_simplex_when_problem_is_degenerate(type_indices, depth):
    rng = np.random.default_rng(0)
    profiles = simulate_profiles(rng, 50)[:, type_indices]
    matrix = simulate_counts(rng, rng.dirichlet(np.ones(len(type_indices)), N_SPOTS), profiles, depth)
    slide = LatticeSlide.from_matrix(matrix, CountModel(profiles, np.ones(len(profiles))))
    smoothed = slide.smooth(1).estimate.proportions
    assert smoothed.min() >= 0
    np.testing.assert_allclose(smoothed.sum(axis=1), 1, atol=1e-9)
    if depth > 1:
        np.testing.assert_allclose(smoothed[:, -1], slide.estimate.proportions[:, -1], atol=5e-3)


@pytest.mark.parametrize("key", ["adaptive_weights", "composition_prior"])
def test_addition_is_off_by_default_and_rejected_when_likelihood_is_gaussian(slide, key):
    assert slide.smooth(1, likelihood="gaussian").metadata[key] is None
    with pytest.raises(UsageError, match="requires the count likelihood"):
        slide.smooth(1, likelihood="gaussian", **{key: True})
