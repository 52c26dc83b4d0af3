"""The Poisson and least-squares deconvolution models behind one protocol."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, Protocol

import numpy as np
import scipy.sparse as sp
from scipy.special import xlogy

from spatialdeconv.analysis.estimate_tables import build_coordinate_columns, build_status_column
from spatialdeconv.analysis.model_tables import build_gene_statistics, build_type_statistics
from spatialdeconv.analysis.results import LikelihoodInputs, ModelInputs, ProportionEstimate
from spatialdeconv.config.analysis import FitSettings
from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.datatypes.table_specs import SpotStatus
from spatialdeconv.errors import UsageError
from spatialdeconv.fit.intervals import ErrorParts
from spatialdeconv.fit.least_squares import fit_least_squares
from spatialdeconv.fit.maximum_likelihood import GRADIENT_TOLERANCE, fit_spots_and_unexplained
from spatialdeconv.fit.model_estimation import EstimatedCountModel, estimate_count_model
from spatialdeconv.fit.standard_errors import compute_standard_errors, detect_present_types
from spatialdeconv.numerics.hashing import hash_names
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.preprocessing.counts import assign_samples, get_count_source, project_to_shared_genes
from spatialdeconv.preprocessing.gene_matching import hash_shared_genes, report_count_coverage
from spatialdeconv.runtime.events import emit_warning, time_phase
from spatialdeconv.runtime.threads import map_blocks
from spatialdeconv.smooth.poisson_term import compute_likelihood_terms
from spatialdeconv.sweep.variants import ModelVariant


@dataclass(frozen=True)
class ModelFit:
    """The independent fit of every spot to one reference. The last four fields are specific to the count model."""

    estimate: ProportionEstimate
    model: CountModel  # for least squares, the profiles and weights as given
    converged: bool
    compute_residuals: Callable[[np.ndarray], np.ndarray]  # proportions to each spot's deviance or sum of squares
    metadata: dict[str, dict[str, Any]]  # entries of run.json
    gene_columns: dict[str, Any]  # (n_genes,) each
    type_columns: dict[str, Any] = field(default_factory=dict)  # (n_types,) each
    likelihood_inputs: LikelihoodInputs | None = None
    compute_class_errors: Callable[[np.ndarray], ErrorParts] | None = None  # takes each type's class index
    detect_presence: Callable[[], np.ndarray] | None = None  # (n_spots, n_types) bool


@dataclass
class DeconvolutionModel(Protocol):
    """An observation model for one slide, with one gene set and one weight per gene for all references.

    Attributes
    ----------
    inputs
        The slide and the baseline reference.
    settings, seed
        The `fit` section of the config, and the seed of the training subsample.
    alternatives
        In a sweep, the other references by name, on the same genes. None if only the baseline will be fitted.
    """

    inputs: ModelInputs
    settings: FitSettings
    seed: int
    alternatives: Mapping[str, Reference] | None = None

    def fit_reference(self, reference: Reference, variant: ModelVariant) -> ModelFit:
        """Fit every spot independently to `reference`, the reference of `variant` on the shared genes."""


def _build_estimate(
    inputs: ModelInputs, reference: Reference, proportions: np.ndarray, errors: np.ndarray, masks: dict, columns: dict
) -> ProportionEstimate:
    """Attach spot names, type names, the status from `masks` and the per-spot columns to fitted arrays."""
    slide, status = inputs.slide, build_status_column(len(proportions), masks)
    columns |= build_coordinate_columns(slide)
    return ProportionEstimate(slide.source_name, slide.spots, reference.types, proportions, errors, status, columns)


@dataclass
class PoissonModel(DeconvolutionModel):
    """Weighted Poisson maximum likelihood, with profiles and gene weights estimated from the slide.

    A gene's weight is the maximum over the baseline and the alternatives that add a type, so that an added type
    keeps its markers.
    """

    def __post_init__(self) -> None:
        inputs, baseline = self.inputs, self.inputs.match.reference
        if inputs.gene_weights is not None:
            raise UsageError("fit.gene_weights (--gene-weights) requires --model least-squares, not the count model.")
        self._gene_hashes = hash_shared_genes(inputs.slide, inputs.match.columns)
        with time_phase("counts"):
            self._counts = assign_samples(inputs.load_counts(inputs.match.columns), inputs.slide)
        self._coverage = report_count_coverage(self._counts.spot_totals.sum(), self._counts.unfiltered_total)
        references = {ModelVariant(): baseline}
        for name, other in (self.alternatives or {}).items():
            if not set(other.types) <= set(baseline.types):
                references[ModelVariant(name)] = other
        with time_phase("learn"):
            self._weighting_models = {key: self._estimate_model(other, key) for key, other in references.items()}
        self._weights = np.max([estimated.model.weights for estimated in self._weighting_models.values()], axis=0)

    def _estimate_model(self, reference: Reference, variant: ModelVariant) -> EstimatedCountModel:
        """Estimate profiles and gene weights for `reference` on the seeded subsample, or adapt those of the cohort."""
        spot_hashes, settings = hash_names(self.inputs.slide.spots), variant.apply_to(self.settings)
        if (shared_models := self.inputs.shared_models) is not None:
            return shared_models.adapt_model(variant, reference, self._counts, settings, spot_hashes, self.seed)
        return estimate_count_model(self._counts, reference, settings, spot_hashes, self.seed)

    def fit_reference(self, reference: Reference, variant: ModelVariant) -> ModelFit:
        """Adapt the profiles of `reference` to the slide, and maximize each spot's likelihood."""
        estimated_model = self._weighting_models.get(variant) or self._estimate_model(reference, variant)
        model = replace(estimated_model.model, weights=self._weights)
        estimated_model = replace(estimated_model, model=model)
        with time_phase("solve"):
            fit, counts = fit_spots_and_unexplained(self._counts, model, label="Fitting")
        with time_phase("errors"):
            errors = compute_standard_errors(counts, estimated_model, fit)
        status_masks = {
            SpotStatus.NOT_CONVERGED: ~fit.converged,
            SpotStatus.NO_INFORMATIVE_COUNTS: fit.depth == 0,
            SpotStatus.NO_COUNTS: counts.spot_totals == 0,
        }
        mismatch = estimated_model.mismatch
        metadata = {
            "genes": {"share_of_counts": self._coverage},
            "mismatch": {"shift": mismatch.shift, "variation": mismatch.variation, "trust": mismatch.correction_weight},
            "convergence": {"tolerance": GRADIENT_TOLERANCE},
        }
        ratios = (
            np.zeros(counts.n_spots, np.float32) if counts.unexplained_ratios is None else counts.unexplained_ratios
        )
        unexplained = np.where(fit.depth > 0, ratios / (1 + ratios.astype(np.float64)), np.nan)
        columns = {"total_counts": counts.spot_totals, "depth": fit.depth, "unexplained": unexplained}
        estimate = _build_estimate(
            self.inputs, reference, fit.proportions, errors.standard_errors, status_masks, columns
        )
        return ModelFit(
            replace(estimate, shared_errors=errors.shared_errors),
            model,
            converged=bool(fit.converged.all()),
            compute_residuals=partial(self._compute_deviance, counts, model),
            metadata=metadata,
            gene_columns=build_gene_statistics(estimated_model, reference.types),
            type_columns=build_type_statistics(estimated_model),
            likelihood_inputs=LikelihoodInputs(counts, model, fit.depth, self._gene_hashes),
            compute_class_errors=partial(compute_standard_errors, counts, estimated_model, fit),
            detect_presence=partial(detect_present_types, fit.proportions, errors),
        )

    @cached_property
    def _saturated_log_likelihood(self) -> np.ndarray:
        """Σ w y log y of each spot."""

        def sum_block(start: int, stop: int) -> np.ndarray:
            block = self._counts.to_scipy(start, stop)
            block.data *= np.log(block.data)
            return block @ self._weights

        return np.concatenate(map_blocks(sum_block, self._counts.n_spots, 4 * self._counts.block_size))

    def _compute_deviance(self, counts: SparseCounts, model: CountModel, proportions: np.ndarray) -> np.ndarray:
        """Return each spot's weighted Poisson deviance, with its depth profiled out."""
        log_rates, weighted_counts, exposure = compute_likelihood_terms(counts, model, proportions)
        depth_term = xlogy(weighted_counts, weighted_counts / exposure)
        return 2 * np.maximum(self._saturated_log_likelihood - log_rates - depth_term, 0)


@dataclass
class LeastSquaresModel(DeconvolutionModel):
    """Simplex-constrained weighted least squares on the values as given. Only a sweep holds them in memory."""

    def __post_init__(self) -> None:
        weights = self.inputs.gene_weights
        self._weights = np.ones(len(self.inputs.match.names)) if weights is None else weights
        self._cached_blocks = None if self.alternatives is None else list(self._iter_blocks())

    def _iter_blocks(self) -> Iterator[sp.csr_array]:
        """Stream the slide's values on the shared genes."""
        for block in get_count_source(self.inputs.slide).iter_blocks():
            yield project_to_shared_genes(block, self.inputs.match.columns)

    def fit_reference(self, reference: Reference, variant: ModelVariant) -> ModelFit:
        """Minimize each spot's weighted residual sum of squares against `reference.means`."""
        profiles, weights = reference.means, self._weights
        with time_phase("solve"):
            fit = fit_least_squares(self._cached_blocks or self._iter_blocks(), profiles, weights)
        if variant == ModelVariant():
            self._warn_on_scale_mismatch(fit.spot_totals[fit.spot_totals > 0], profiles.sum(axis=0))

        @cache
        def compute_normal_equations() -> tuple[np.ndarray, np.ndarray]:
            weighted_profiles, blocks = profiles * weights[:, None], self._cached_blocks or self._iter_blocks()
            return profiles.T @ weighted_profiles, np.vstack([block @ weighted_profiles for block in blocks])

        def compute_rss(proportions: np.ndarray) -> np.ndarray:
            gram, linear_terms = compute_normal_equations()
            mean_gradient = (proportions + fit.proportions) @ gram - 2 * linear_terms
            return np.maximum(fit.rss + np.einsum("ik,ik->i", proportions - fit.proportions, mean_gradient), 0)

        status_masks = {
            SpotStatus.NOT_CONVERGED: ~fit.converged,
            SpotStatus.NO_COUNTS: np.isnan(fit.proportions[:, 0]),
            SpotStatus.NOT_FINITE: ~np.isfinite(fit.spot_totals),
        }
        columns = {"total_counts": fit.spot_totals, "rss": fit.rss}
        return ModelFit(
            _build_estimate(self.inputs, reference, fit.proportions, fit.standard_errors, status_masks, columns),
            CountModel(profiles, weights),
            converged=bool(fit.converged.all()),
            compute_residuals=compute_rss,
            metadata={"objective": {"rss": float(np.nansum(fit.rss))}},
            gene_columns={"reason": np.where(weights > 0, "", "zero_weight")},
        )

    def _warn_on_scale_mismatch(self, spot_totals: np.ndarray, profile_totals: np.ndarray) -> None:
        """Warn if the median spot total is over a factor of 2 outside the range that a mixture's total can have."""
        minimum, maximum = profile_totals.min(), profile_totals.max()
        if minimum > 0 and len(spot_totals) and not minimum / 2 <= (median := np.median(spot_totals)) <= 2 * maximum:
            emit_warning(
                f"{self.inputs.slide.source_name}: the median spot total is {median:.4g}, but profile totals span "
                f"{minimum:.4g} to {maximum:.4g}. Least squares does not rescale, so the proportions are unreliable. "
                "Normalize both to one scale, or use --model counts."
            )


MODEL_CLASSES: dict[str, Callable] = {"counts": PoissonModel, "least-squares": LeastSquaresModel}
