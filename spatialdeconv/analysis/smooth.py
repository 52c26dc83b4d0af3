"""Smoothing of an estimate: selection of λ, the MAP under a graph Laplacian prior, and the composition prior."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis import estimate_tables
from spatialdeconv.analysis.results import LikelihoodInputs, ProportionEstimate
from spatialdeconv.config.analysis import LambdaSettings, SmoothSettings
from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.datatypes.table_specs import LAMBDA_TABLE, WEAKENED_EDGES_TABLE, OutputTable, SpotStatus
from spatialdeconv.errors import DataError, UsageError
from spatialdeconv.fit.intervals import ErrorParts, add_shared_errors, remove_shared_errors
from spatialdeconv.numerics.count_splitting import CountSplitter
from spatialdeconv.numerics.hashing import hash_names
from spatialdeconv.runtime.events import emit_warning, time_phase
from spatialdeconv.smooth import lambda_selection
from spatialdeconv.smooth.adaptive_weights import AdaptiveWeights, estimate_adaptive_weights
from spatialdeconv.smooth.composition_prior import CompositionPrior
from spatialdeconv.smooth.data_term import DataTerm
from spatialdeconv.smooth.gaussian_term import MIN_VARIANCE, GaussianDataTerm
from spatialdeconv.smooth.lambda_selection import MAX_VALIDATION_SPOTS, LambdaScore, LambdaScorer
from spatialdeconv.smooth.laplacian_prior import LaplacianPrior
from spatialdeconv.smooth.neighborhood_mean import PREDICTOR_NAMES
from spatialdeconv.smooth.poisson_term import PoissonDataTerm
from spatialdeconv.smooth.posterior_errors import compute_posterior_errors
from spatialdeconv.smooth.solver import Smoother

INHERITED_SPOT_COLUMNS = ("total_counts", "depth", "unexplained", "x", "y", "sample")
# λ = 0 turns off the composition prior too, so with that prior `auto` uses this negligible penalty instead.
_MIN_LAMBDA_WITH_COMPOSITION_PRIOR = 0.1


@dataclass(frozen=True)
class SmoothResult:
    """The estimate of `smooth_proportions`, and the score of each λ that was evaluated."""

    estimate: ProportionEstimate
    lambda_scores: list[LambdaScore]
    metadata: dict[str, Any]
    weakened_edges: pd.DataFrame | None = None  # None unless adaptive weights were applied

    def iter_tables(self) -> Iterator[OutputTable]:
        """Yield the tables of `table_specs.SMOOTH_TABLES` that apply."""
        scores = pd.DataFrame(self.lambda_scores, dtype=float).rename(columns={"penalty_weight": "lambda"})
        yield LAMBDA_TABLE, scores.assign(chosen=scores["lambda"] == self.metadata["lambda"])
        if self.weakened_edges is not None:
            yield WEAKENED_EDGES_TABLE, self.weakened_edges
        yield from estimate_tables.iter_estimate_tables(self.estimate)

    def format_summary(self) -> str:
        """Return λ, the likelihood, the iteration count and the spot counts."""
        convergence = self.metadata["convergence"]
        return (
            f"λ = {self.metadata['lambda']:g} ({self.metadata['likelihood']} likelihood), "
            f"{'converged' if convergence['converged'] else 'NOT converged'} in {convergence['sweeps']} iterations. "
            f"{estimate_tables.format_estimate_summary(self.estimate)}"
        )


@dataclass(frozen=True)
class SmoothingProblem:
    """An independent estimate with its likelihood: the part of smoothing that depends on neither graph nor λ."""

    estimate: ProportionEstimate
    likelihood_inputs: LikelihoodInputs | None
    settings: SmoothSettings
    seed: int

    def __post_init__(self) -> None:
        for key in ("adaptive_weights", "composition_prior"):
            if getattr(self.settings, key) and self.likelihood != "counts":
                raise UsageError(
                    f"{self.estimate.source_name}: --{key.replace('_', '-')} requires the count likelihood, and "
                    f"therefore a fit of the count model. Remove the flag or `smooth.{key}`."
                )

    @property
    def likelihood(self) -> str:
        """The name of the likelihood: "counts" or "gaussian"."""
        return "gaussian" if self.likelihood_inputs is None else self.settings.likelihood or "counts"

    @property
    def has_adaptive_weights(self) -> bool:
        """Whether a positive λ uses adaptive edge weights."""
        return self.likelihood == "counts" and self.settings.adaptive_weights is not False

    @property
    def has_composition_prior(self) -> bool:
        """Whether a positive λ uses the composition prior."""
        return self.likelihood == "counts" and self.settings.composition_prior is not False

    @property
    def standard_errors(self) -> np.ndarray:
        """Shape (n_spots, n_types). An estimate without standard errors has unit variances."""
        errors = self.estimate.standard_errors
        return 1 + 0 * self.estimate.proportions if errors is None else errors

    @property
    def split_seed(self) -> int:
        """Seed of the count split. Expression weights fix it, since they were computed from its training counts."""
        inputs = self.likelihood_inputs
        return self.seed if inputs is None or inputs.split_seed is None else inputs.split_seed

    def estimate_weights(self, prior: LaplacianPrior) -> AdaptiveWeights | None:
        """Return the adaptive weights of `prior` from all counts, or None if they are off."""
        if (inputs := self.likelihood_inputs) is None or not self.has_adaptive_weights:
            return None
        return estimate_adaptive_weights(inputs.counts, inputs.model, self.estimate.proportions, inputs.depth, prior)

    def build_composition_prior(self, prior: LaplacianPrior) -> CompositionPrior | None:
        """Return the composition prior on the graph of `prior`, or None if it is off."""
        if (inputs := self.likelihood_inputs) is None or not self.has_composition_prior:
            return None
        return CompositionPrior(inputs.counts, inputs.model, self.estimate.proportions, prior)

    def build_smoother(self, prior: LaplacianPrior) -> Smoother:
        """Build the MAP solver for `prior`."""
        data_term: DataTerm
        if (inputs := self.likelihood_inputs) is not None and self.likelihood == "counts":
            data_term = PoissonDataTerm(inputs.counts, inputs.model, inputs.depth)
        else:
            data_term = GaussianDataTerm(self.estimate.proportions, self.standard_errors**2)
        return Smoother(data_term, prior, self.settings.tolerance, self.settings.max_iterations)

    def sample_validation_rows(self, prior: LaplacianPrior, max_spots: int = MAX_VALIDATION_SPOTS) -> np.ndarray:
        """Return the ascending indices of about `max_spots` spots at most, in connected tiles of `prior`."""
        if self.likelihood_inputs is not None:
            max_spots = min(max_spots, lambda_selection.compute_validation_size(self.likelihood_inputs.counts))
        return lambda_selection.sample_validation_tiles(prior, hash_names(self.estimate.spots), max_spots, self.seed)

    def build_scorer(self, prior: LaplacianPrior, rows: np.ndarray) -> LambdaScorer:
        """Build a scorer on the spots `rows`: count splitting if counts are available, otherwise SURE."""
        prior, errors = prior.induce_subgraph(rows), self.standard_errors[rows]
        if (inputs := self.likelihood_inputs) is None:
            variances = errors.astype(float) ** 2
            return lambda_selection.SureScorer(self.estimate.proportions[rows], variances, prior, self.seed)
        splitter = CountSplitter(hash_names(self.estimate.spots[rows]), inputs.gene_hashes, self.split_seed)
        counts, is_gaussian = inputs.counts.select_spots(rows), self.likelihood == "gaussian"
        return lambda_selection.CountSplittingScorer(
            counts, inputs.model, prior, splitter, errors**2 if is_gaussian else None, self.has_adaptive_weights
        )

    def select_lambda(self, prior: LaplacianPrior, settings: LambdaSettings) -> tuple[list[LambdaScore], dict]:
        """Return the scores of the λ grid and the run.json entries, with the selected λ under "lambda"."""
        if settings.value != "auto":
            return [LambdaScore(settings.value, np.nan, np.nan)], {"lambda": settings.value, "lambda_method": "given"}
        rows = self.sample_validation_rows(prior)
        grid, min_lambda = set(settings.grid), 0.0
        if self.has_composition_prior and 0 in grid and len(grid) > 1:
            grid.add(min_lambda := min(_MIN_LAMBDA_WITH_COMPOSITION_PRIOR, *(grid - {0})))
        scores = lambda_selection.score_lambda_grid(self.build_scorer(prior, rows), grid)
        return scores, {
            "lambda_search": {"n_spots": len(rows), "seed": self.split_seed},
            "lambda": max(lambda_selection.select_lambda_one_se(scores), min_lambda),
            "lambda_method": "sure" if self.likelihood_inputs is None else "count_splitting",
        }


def convert_variances_to_errors(variances: np.ndarray, source_name: object) -> np.ndarray:
    """Return the square roots of user-supplied `variances`, floored at MIN_VARIANCE with a warning."""
    if n_floored := int(np.sum(variances < MIN_VARIANCE)):
        emit_warning(f"{source_name}: {n_floored} variances below {MIN_VARIANCE:g} were raised to that minimum.")
    return np.sqrt(np.maximum(variances, MIN_VARIANCE))


def smooth_proportions(
    estimate: ProportionEstimate,
    graph: Graph,
    settings: SmoothSettings,
    lambda_settings: LambdaSettings,
    *,
    likelihood_inputs: LikelihoodInputs | None,
    seed: int,
    inplace: bool = False,
    graph_name: str = "graph",
) -> SmoothResult:
    """Minimize the data term plus (λ/2) Σ w_ij ‖p_i - p_j‖², with each spot's proportions on the simplex.

    With the count likelihood and a positive λ, by default the weights are adaptive, and the minimum is then replaced
    with the posterior mean under the composition prior.

    Parameters
    ----------
    estimate
        Independent proportions of shape (n_spots, n_types).
    graph
        Edges between the rows of `estimate`, with the weights w_ij.
    settings
        Likelihood, additions to the MAP, and stopping criteria.
    lambda_settings
        λ, or "auto" and the grid to select it from by the one-standard-error rule.
    likelihood_inputs
        From a fit of the count model. If None, the likelihood is Gaussian and λ is selected by SURE.
    seed
        Seed of the validation tiles, the count split and the SURE perturbation.
    inplace
        Whether to overwrite `estimate.proportions` instead of copying it.
    graph_name
        Identifies `graph` in error messages.

    Returns
    -------
    SmoothResult
        The smoothed estimate with posterior standard errors. `metadata["lambda"]` is the λ that was used.
    """
    name = estimate.source_name
    if settings.likelihood == "counts" and likelihood_inputs is None:
        raise UsageError(f"{name}: --likelihood counts requires a fit of the count model. Use --likelihood gaussian.")
    if lambda_settings.value == "auto" and estimate.standard_errors is None:
        raise UsageError(f"{name}: λ cannot be selected without variances. Pass --lambda NUMBER or --variances.")
    _validate_graph(graph, graph_name, estimate)
    problem, prior = SmoothingProblem(estimate, likelihood_inputs, settings, seed), LaplacianPrior(graph)
    with time_phase("choose_lambda"):
        scores, metadata = problem.select_lambda(prior, lambda_settings)
    penalty_weight = metadata["lambda"]
    if len(scores) > 1 and penalty_weight == max(lambda_settings.grid):
        emit_warning(f"λ = {penalty_weight:g} is the maximum of the grid. Extend `lambda.grid` to test larger values.")

    had_estimate, input_errors = estimate.has_estimate, problem.standard_errors
    result = estimate if inplace else replace(estimate, proportions=estimate.proportions.copy())
    with time_phase("adapt_weights"):
        if weights := problem.estimate_weights(prior) if penalty_weight else None:
            prior = weights.prior
    with time_phase("solve"):
        metadata |= _smooth_inplace(problem, prior, penalty_weight, result)
    metadata["adaptive_weights"] = weights and {"n_weakened": len(weights.z_scores), "dispersion": weights.dispersion}

    def propagate_errors(errors: np.ndarray, shared_errors: np.ndarray | None) -> ErrorParts:
        errors = np.ascontiguousarray(remove_shared_errors(errors, shared_errors), np.float32)
        errors = compute_posterior_errors(errors, prior, penalty_weight)
        errors[~result.has_estimate] = np.nan
        return add_shared_errors(errors, shared_errors)

    with time_phase("errors"):
        errors, shared_errors = propagate_errors(input_errors, estimate.shared_errors)
    status = _build_status(result, had_estimate, prior, metadata["convergence"]["converged"])
    columns = {name: estimate.spot_columns[name] for name in INHERITED_SPOT_COLUMNS if name in estimate.spot_columns}
    columns["n_neighbors"] = np.diff(prior.edges.indptr)
    result = replace(result, standard_errors=errors, shared_errors=shared_errors, status=status, spot_columns=columns)
    if (load_class_errors := estimate.load_class_errors) is not None:
        result = replace(result, load_class_errors=lambda: propagate_errors(*load_class_errors()))
    metadata |= {"likelihood": problem.likelihood} | estimate_tables.build_estimate_metadata(result)
    return SmoothResult(result, scores, metadata, weights and _build_weakened_edges_table(weights, estimate.spots))


def _build_weakened_edges_table(weights: AdaptiveWeights, spots: pd.Index) -> pd.DataFrame:
    """Return the columns of WEAKENED_EDGES_TABLE."""
    graph, indices = weights.prior.graph, weights.edge_indices
    endpoints = {"source": spots[graph.source[indices]], "target": spots[graph.target[indices]]}
    return pd.DataFrame(endpoints | {"weight": graph.weight[indices], "z_score": weights.z_scores})


def _validate_graph(graph: Graph, graph_name: str, estimate: ProportionEstimate) -> None:
    """Reject a graph that has no edges, or that connects different samples."""
    if len(graph.weight) == 0:
        raise DataError(f"{graph_name}: has no edge between these spots. Build the graph from the same slide.")
    if "sample" in estimate.spot_columns:
        sample_codes = pd.Categorical(estimate.spot_columns["sample"]).codes
        if (graph.weight[sample_codes[graph.source] != sample_codes[graph.target]] > 0).any():
            raise DataError(f"{graph_name}: connects spots of different samples. Run `build-graph` on the same slide.")


def _smooth_inplace(
    problem: SmoothingProblem, prior: LaplacianPrior, penalty_weight: float, estimate: ProportionEstimate
) -> dict[str, Any]:
    """Overwrite `estimate.proportions` with the smoothed values, and return the run.json entries."""
    # Built first, because the solver may overwrite the independent fit.
    composition_prior = problem.build_composition_prior(prior) if penalty_weight else None
    metadata = _solve_inplace(problem.build_smoother(prior), penalty_weight, estimate)
    if composition_prior is None:
        return metadata | {"composition_prior": None}
    composition_prior.apply_inplace(penalty_weight, estimate.proportions)
    coefficients = composition_prior.neighborhood_mean.coefficients.tolist()
    return metadata | {"composition_prior": dict(zip(PREDICTOR_NAMES, coefficients, strict=True))}


def _solve_inplace(smoother: Smoother, penalty_weight: float, estimate: ProportionEstimate) -> dict[str, Any]:
    """Overwrite `estimate.proportions` with the MAP, and return the run.json entries of the solve."""

    def compute_objective() -> dict[str, Any]:
        penalties = penalty_weight / 2 * smoother.prior.compute_roughness(estimate.proportions)
        return {
            "data_term": smoother.data_term.compute_objective(estimate.proportions),
            "penalty": penalties.sum(),
            "penalty_per_type": dict(zip(estimate.types, penalties, strict=True)),
        }

    initial_objective = compute_objective()
    convergence = smoother.solve(penalty_weight, estimate.proportions, "Smoothing")
    if not convergence.converged:
        emit_warning(
            f"Smoothing did not converge in {convergence.sweeps} iterations: the KKT violation is at most "
            f"{convergence.violation:.2g}, and the tolerance is {convergence.tolerance:g}. Raise --max-iterations."
        )
    objective = {"input": initial_objective, "solution": compute_objective() if penalty_weight else initial_objective}
    return {"objective": objective, "convergence": asdict(convergence)}


def _build_status(
    estimate: ProportionEstimate, had_estimate: np.ndarray, prior: LaplacianPrior, converged: bool
) -> pd.Categorical:
    """Combine `estimate.status`, which is that of the input, with the outcome of smoothing."""
    masks = {SpotStatus.NO_ESTIMATE: ~had_estimate}
    if estimate.status is not None:
        masks = {SpotStatus(name): estimate.status == name for name in estimate.status.unique() if name != "ok"}
    is_smoothed = (prior.degree > 0) & estimate.has_estimate
    masks[SpotStatus.NOT_CONVERGED] = masks.get(SpotStatus.NOT_CONVERGED, False) | (is_smoothed & (not converged))
    masks[SpotStatus.NOT_PLACED] = np.isnan(estimate.spot_columns.get("x", 0.0)) & had_estimate & ~is_smoothed
    masks[SpotStatus.FILLED_FROM_NEIGHBORS] = is_smoothed & ~had_estimate
    return estimate_tables.build_status_column(len(had_estimate), masks)
