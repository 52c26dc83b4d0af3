"""Fitting the variants of a sensitivity sweep on one gene set."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from spatialdeconv.analysis.fit import fit_baseline
from spatialdeconv.analysis.models import MODEL_CLASSES, DeconvolutionModel, ModelFit
from spatialdeconv.analysis.results import ModelInputs
from spatialdeconv.analysis.smooth import SmoothingProblem
from spatialdeconv.config.analysis import FitSettings, LambdaSettings, SmoothSettings, SweepSettings
from spatialdeconv.datatypes.containers import Graph, Reference
from spatialdeconv.errors import DataError
from spatialdeconv.preprocessing.gene_matching import GeneMatch
from spatialdeconv.runtime.events import emit_warning
from spatialdeconv.smooth.lambda_selection import CountSplittingScorer
from spatialdeconv.smooth.laplacian_prior import LaplacianPrior
from spatialdeconv.sweep.variants import (
    ModelVariant,
    Variant,
    build_reference_factories,
    list_corrections,
    plan_variants,
)

_MAX_SCORED_SPOTS = 5000  # the held-out score needs a second solve at every λ, so it uses a subsample


@dataclass
class SweepInputs:
    """The data and settings that all variants share. Models are fitted on first use.

    Attributes
    ----------
    model_inputs, references
        The slide with the baseline match, and all named references, as `restrict_to_common_genes` returns them.
    graphs
        Named graphs, the baseline first. If empty, only the references and the corrections are varied.
    """

    model_inputs: ModelInputs
    references: dict[str, Reference]
    graphs: dict[str, Graph]
    fit_settings: FitSettings
    smooth_settings: SmoothSettings
    lambda_settings: LambdaSettings
    settings: SweepSettings
    seed: int

    def __post_init__(self) -> None:
        self._reference_factories = build_reference_factories(self.references, self.settings, self.seed)
        self.reference_names = [*self.references, *self._reference_factories]
        # The union of all references' types, the baseline's first.
        self.types = tuple(dict.fromkeys(name for reference in self.references.values() for name in reference.types))
        indices, values = np.empty(0, np.int32), np.empty(0)
        graphs = self.graphs or {"none": Graph(len(self.model_inputs.slide.spots), indices, indices, values, values)}
        self.priors = {name: LaplacianPrior(graph) for name, graph in graphs.items()}
        self.baseline_prior = next(iter(self.priors.values()))

    @cached_property
    def model(self) -> DeconvolutionModel:
        """The model, whose gene weights are the same for all variants."""
        alternatives = dict(list(self.references.items())[1:])
        return MODEL_CLASSES[self.fit_settings.model](self.model_inputs, self.fit_settings, self.seed, alternatives)

    @cached_property
    def baseline_fit(self) -> ModelFit:
        """The independent fit to the first reference."""
        return fit_baseline(self.model, self.model_inputs)

    def fit_model(self, variant: ModelVariant) -> ModelFit:
        """Return the independent fit to the named or derived reference of `variant`, with its corrections."""
        if variant == ModelVariant():
            return self.baseline_fit
        name = self.reference_names[0] if variant.reference is None else variant.reference
        return self.model.fit_reference(self.references.get(name) or self._reference_factories[name](), variant)

    def build_problem(self, fit: ModelFit) -> SmoothingProblem:
        """Build the smoothing problem of `fit`."""
        return SmoothingProblem(fit.estimate, fit.likelihood_inputs, self.smooth_settings, self.seed)

    def list_variants(self) -> list[Variant]:
        """Select the baseline λ, which may fit the baseline, and return all variants with the baseline first."""
        baseline_lambda, grid = (self.lambda_settings.value, self.lambda_settings.grid) if self.graphs else (0.0, ())
        if baseline_lambda == "auto":
            problem = self.build_problem(self.baseline_fit)
            baseline_lambda = problem.select_lambda(self.baseline_prior, self.lambda_settings)[1]["lambda"]
        product, corrections = self.settings.product, list_corrections(self.fit_settings, self.settings)
        return plan_variants(self.reference_names, self.priors, float(baseline_lambda), grid, product, corrections)


@dataclass(frozen=True)
class VariantResult:
    """The smoothed estimate of one variant."""

    variant: Variant
    proportions: np.ndarray  # (n_spots, n_variant_types) float32
    type_indices: np.ndarray  # (n_variant_types,): indices into `SweepInputs.types`
    independent_residuals: np.ndarray  # (n_spots,): deviance or sum of squares before smoothing
    measures: dict[str, float]  # `held_out_score`, `residual`, `roughness` and `converged`


def restrict_to_common_genes(matches: dict[str, GeneMatch]) -> tuple[GeneMatch, dict[str, Reference]]:
    """Return the first match, and every reference, on the genes that all of `matches` cover, in the first's order."""
    baseline = next(iter(matches.values()))
    slide_genes = np.flatnonzero(np.all([match.columns >= 0 for match in matches.values()], axis=0))
    if len(slide_genes) == 0:
        source_name = baseline.reference.source_name
        raise DataError(f"{source_name}: no gene of the slide is in every reference. List fewer `references`.")
    old_columns, first_indices, new_columns = np.unique(
        baseline.columns[slide_genes], return_index=True, return_inverse=True
    )
    n_common, n_baseline = len(old_columns), len(baseline.names)
    if n_common < n_baseline:
        emit_warning(f"All variants use the {n_common} of {n_baseline} baseline genes that every reference covers.")
    columns = np.full_like(baseline.columns, -1)
    columns[slide_genes] = new_columns
    references = {}
    for name, match in matches.items():
        rows, reference = match.columns[slide_genes[first_indices]], match.reference
        variances = None if reference.variances is None else reference.variances[rows]
        genes = reference.genes.iloc[rows].reset_index(drop=True)
        references[name] = replace(reference, genes=genes, means=reference.means[rows], variances=variances)
    reference = next(iter(references.values()))
    return replace(baseline, columns=columns, names=baseline.names[old_columns], reference=reference), references


def fit_variants(inputs: SweepInputs, variants: Sequence[Variant]) -> Iterator[VariantResult]:
    """Fit `variants`, and yield each result as it is computed.

    Consecutive variants with the same reference and corrections share one independent fit. Those that also have the
    same graph are solved in ascending order of λ, each starting from the previous solution.
    """
    total_edge_weight = inputs.baseline_prior.graph.weight.sum() or np.nan
    groups = itertools.groupby(variants, lambda variant: variant.to_model_variant(inputs.reference_names[0]))
    for model_variant, reference_variants in groups:
        fit = inputs.fit_model(model_variant)
        problem = inputs.build_problem(fit)
        type_indices = np.array([inputs.types.index(name) for name in fit.estimate.types])
        fit_residuals = fit.compute_residuals(fit.estimate.proportions)
        # Tiles of the baseline graph, so that all variants are scored on the same spots and held-out counts.
        scored_rows = problem.sample_validation_rows(inputs.baseline_prior, _MAX_SCORED_SPOTS)
        for graph_name, graph_variants in itertools.groupby(reference_variants, lambda variant: variant.graph):
            prior, map_proportions = inputs.priors[graph_name], fit.estimate.proportions.copy()
            scorer = problem.build_scorer(prior, scored_rows)
            if weights := problem.estimate_weights(prior):
                prior = weights.prior
            smoother, composition_prior = problem.build_smoother(prior), problem.build_composition_prior(prior)
            for variant in sorted(graph_variants, key=lambda variant: variant.penalty_weight):
                convergence = smoother.solve(variant.penalty_weight, map_proportions, f"Variant {variant.name}")
                proportions = map_proportions.copy()
                if composition_prior is not None and variant.penalty_weight:
                    composition_prior.apply_inplace(variant.penalty_weight, proportions)
                score = np.nan
                if isinstance(scorer, CountSplittingScorer):
                    score = scorer.compute_log_likelihood(variant.penalty_weight)
                measures = {
                    "held_out_score": score,
                    "residual": fit.compute_residuals(proportions)[fit.estimate.has_estimate].mean(),
                    "roughness": inputs.baseline_prior.compute_roughness(proportions).sum() / total_edge_weight,
                    "converged": fit.converged and convergence.converged,
                }
                yield VariantResult(variant, proportions.astype(np.float32), type_indices, fit_residuals, measures)
