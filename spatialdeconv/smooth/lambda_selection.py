"""Selection of λ: by count splitting, or by Stein's unbiased risk estimate (SURE) when there are no counts."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from spatialdeconv.fit.maximum_likelihood import fit_spots
from spatialdeconv.numerics.count_splitting import HELD_OUT_FRACTION, CountSplitter
from spatialdeconv.numerics.hashing import compute_seeded_ranks, select_seeded_sample
from spatialdeconv.numerics.poisson_model import MIN_RATE, CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.smooth.adaptive_weights import estimate_adaptive_weights
from spatialdeconv.smooth.data_term import DataTerm
from spatialdeconv.smooth.gaussian_term import MIN_VARIANCE, GaussianDataTerm
from spatialdeconv.smooth.laplacian_prior import LaplacianPrior
from spatialdeconv.smooth.poisson_term import PoissonDataTerm, compute_likelihood_terms
from spatialdeconv.smooth.solver import Smoother

MAX_VALIDATION_SPOTS = 20_000
_MIN_VALIDATION_SPOTS = 1000
_MAX_VALIDATION_ENTRIES = 2_500_000
_SPOTS_PER_TILE = 1000
_MIN_TILES = 8
_SOLVER_TOLERANCE = 1e-3  # sufficient to rank values of λ; the final solve uses smooth.tolerance
_MAX_SOLVER_ITERATIONS = 500
_UNIFORM_FRACTION = 0.01  # mixed into the proportions, to bound the loss from a molecule of a type estimated at 0
_GLS_RIDGE = 0.1  # in Fisher information per molecule; the result is insensitive to it from 0.01 to 1
_SURE_PERTURBATION_SCALE = 0.3  # in standard errors


@dataclass(frozen=True)
class LambdaScore:
    """The validation score of one λ."""

    penalty_weight: float
    score: float  # higher is better
    score_error: float  # standard error of the difference from the best score


class LambdaScorer(Protocol):
    """An estimator of the accuracy of the smoothed proportions."""

    def compute_spot_scores(self, penalty_weight: float) -> np.ndarray:
        """Return the (n_spots,) terms of the score. Call with ascending λ: each solve starts from the last solution."""


def compute_validation_size(counts: SparseCounts) -> int:
    """Return the number of spots on which to select λ, which is smaller for spots with more entries."""
    n_spots = _MAX_VALIDATION_ENTRIES * counts.n_spots // max(len(counts.values), 1)
    return int(np.clip(n_spots, _MIN_VALIDATION_SPOTS, MAX_VALIDATION_SPOTS))


def sample_validation_tiles(prior: LaplacianPrior, spot_hashes: np.ndarray, n_spots: int, seed: int) -> np.ndarray:
    """Return the ascending rows of about `n_spots` spots, in tiles grown by breadth-first search from seeded roots.

    All rows are returned if the slide has at most 1.5 × `n_spots`. `spot_hashes` is `hash_names` of the spot names.
    """
    if len(spot_hashes) <= 1.5 * n_spots:
        return np.arange(len(spot_hashes))
    ranks = np.where(prior.degree > 0, compute_seeded_ranks(spot_hashes, seed), np.uint64(2**64 - 1))
    roots = select_seeded_sample(ranks, n_spots)
    is_selected, n_selected, frontier = np.zeros(len(spot_hashes), bool), 0, roots[:0]
    n_tiles = max(_MIN_TILES, n_spots // _SPOTS_PER_TILE)
    while n_selected < n_spots:
        if len(frontier) == 0:  # initially, and when the tiles have filled their connected components
            frontier, n_tiles = roots[~is_selected[roots]][: min(n_tiles, n_spots - n_selected)], 2 * n_tiles
        is_selected[frontier], n_selected = True, n_selected + len(frontier)
        neighbors = np.unique(prior.adjacency[frontier].indices)
        frontier = neighbors[~is_selected[neighbors]]
    return np.flatnonzero(is_selected)


def score_lambda_grid(scorer: LambdaScorer, grid: Iterable[float]) -> list[LambdaScore]:
    """Score `grid` in ascending order, and stop after a λ that scores three standard errors below the best so far."""
    scores: dict[float, np.ndarray] = {}
    for penalty_weight in sorted(set(grid)):
        terms = scores[penalty_weight] = scorer.compute_spot_scores(penalty_weight)
        best = max(scores.values(), key=np.sum)
        if np.sum(best - terms) > 3 * _compute_sum_error(best - terms):
            break
    return [LambdaScore(value, float(terms.sum()), _compute_sum_error(best - terms)) for value, terms in scores.items()]


def _compute_sum_error(terms: np.ndarray) -> float:
    """Return the standard error of the sum of independent `terms`."""
    return float(terms.std() * np.sqrt(len(terms)))


def select_lambda_one_se(scores: list[LambdaScore]) -> float:
    """Return the smallest λ within `score_error` of the best score: the one-standard-error rule for less smoothing."""
    max_score = max(entry.score for entry in scores)
    return min(entry.penalty_weight for entry in scores if not max_score - entry.score > entry.score_error)


class CountSplittingScorer:
    """Fits the training counts, and estimates the squared error of the proportions from the held-out counts.

    Parameters
    ----------
    counts, model, prior, splitter
        Defined on the same spots and genes.
    variances
        Shape (n_spots, n_types), of the fit to all counts. If given, smoothing uses the Gaussian data term.
    adapts_weights
        Whether to smooth with adaptive edge weights, which are estimated from the training counts only.
    """

    def __init__(
        self,
        counts: SparseCounts,
        model: CountModel,
        prior: LaplacianPrior,
        splitter: CountSplitter,
        variances: np.ndarray | None = None,
        adapts_weights: bool = False,
    ) -> None:
        training, self._held_out = splitter.split(counts)
        fit = fit_spots(training, model)
        self._model, self._proportions, self._has_estimate = model, fit.proportions, fit.depth > 0
        if adapts_weights:
            prior = estimate_adaptive_weights(training, model, fit.proportions, fit.depth, prior).prior
        if variances is None:
            data_term: DataTerm = PoissonDataTerm(training, model, fit.depth)
        else:
            data_term = GaussianDataTerm(fit.proportions, variances / (1 - HELD_OUT_FRACTION))
        self._smoother = Smoother(data_term, prior, _SOLVER_TOLERANCE, _MAX_SOLVER_ITERATIONS)

        # Generalized least squares gives each molecule a linear estimate with the expectation metric @ proportions.
        # The metric is the identity, except between types that are nearly collinear.
        profiles = model.profiles / model.exposure
        uniform_total = self._has_estimate.sum() / model.n_types
        mixture = (self._compute_weighted_proportions().sum(axis=0) + uniform_total + 1e-9) / 2
        weighted_profiles = profiles * (model.weights / (profiles @ mixture / mixture.sum() + MIN_RATE))[:, None]
        gram = profiles.T @ weighted_profiles
        inverse_gram = np.linalg.inv(gram + _GLS_RIDGE * np.eye(model.n_types))
        sums = (self._held_out @ np.column_stack([weighted_profiles @ inverse_gram, model.weights])).astype(float)
        sums *= self._has_estimate[:, None] / max(sums[self._has_estimate, -1].sum(), 1e-300)
        self._held_out_estimates, self._spot_weights, self._metric = sums[:, :-1], sums[:, -1], gram @ inverse_gram

    def _compute_weighted_proportions(self) -> np.ndarray:
        """Return each type's proportion of a spot's weighted count, which is what the held-out counts estimate."""
        proportions = np.nan_to_num(self._proportions) * self._model.exposure
        return proportions / (proportions.sum(axis=1, keepdims=True) + 1e-300)

    def compute_spot_scores(self, penalty_weight: float) -> np.ndarray:
        """Return the negative squared error of each spot, up to a constant.

        A log-likelihood would favor proportions away from 0, and therefore too large a λ.
        """
        self._smoother.solve(penalty_weight, self._proportions)
        p = self._compute_weighted_proportions()
        return np.einsum("ik,ik->i", p, 2 * self._held_out_estimates - self._spot_weights[:, None] * (p @ self._metric))

    def compute_log_likelihood(self, penalty_weight: float) -> float:
        """Return the log-likelihood per weighted held-out count, which is comparable between references."""
        self._smoother.solve(penalty_weight, self._proportions)
        p = (1 - _UNIFORM_FRACTION) * np.nan_to_num(self._proportions) + _UNIFORM_FRACTION / self._model.n_types
        terms = compute_likelihood_terms(self._held_out, self._model, p)
        log_rates, weighted_counts, exposure = terms[:, self._has_estimate]
        return float((log_rates.sum() - weighted_counts @ np.log(exposure)) / max(weighted_counts.sum(), 1e-300))


class SureScorer:
    """Monte Carlo SURE (Ramani, Blu and Unser, 2008), with the divergence estimated from one random perturbation.

    `estimate` and `variances` have the shape (n_spots, n_types). A row of NaN in `estimate` is a spot without data.
    """

    def __init__(self, estimate: np.ndarray, variances: np.ndarray, prior: LaplacianPrior, seed: int) -> None:
        self._estimate, self._has_data = estimate, ~np.isnan(estimate[:, 0])
        variances = np.maximum(np.nan_to_num(variances), MIN_VARIANCE)
        noise = np.sqrt(variances) * np.random.default_rng(seed).choice([-1.0, 1.0], estimate.shape)
        # Condition the independent noise on a row sum of 0, because the proportions sum to 1.
        self._noise = noise - variances * (noise.sum(axis=1) / variances.sum(axis=1))[:, None]
        perturbed_estimate = estimate + _SURE_PERTURBATION_SCALE * self._noise
        data_terms = GaussianDataTerm(estimate, variances), GaussianDataTerm(perturbed_estimate, variances)
        self._smoothers = [Smoother(term, prior, _SOLVER_TOLERANCE, _MAX_SOLVER_ITERATIONS) for term in data_terms]
        self._solutions = estimate.copy(), estimate.copy()

    def compute_spot_scores(self, penalty_weight: float) -> np.ndarray:
        """Return each spot's contribution to the negative estimated mean squared error."""
        for smoother, proportions in zip(self._smoothers, self._solutions, strict=True):
            # λ is kept positive, because the perturbed estimate must be projected onto the simplex even at λ = 0.
            smoother.solve(max(penalty_weight, 1e-12), proportions)
        solution, perturbed_solution = self._solutions
        divergence_term = 2 * self._noise * (perturbed_solution - solution) / _SURE_PERTURBATION_SCALE
        risk = (solution - self._estimate) ** 2 + divergence_term - self._noise**2
        return -np.where(self._has_data, risk.mean(axis=1), 0) / max(self._has_data.sum(), 1)
