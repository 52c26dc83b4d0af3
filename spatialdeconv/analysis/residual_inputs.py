"""The inputs of the residual diagnostics, and the construction of their `ResidualModel`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.analysis.results import ModelInputs, ProportionEstimate
from spatialdeconv.config.analysis import ResidualSettings
from spatialdeconv.datatypes.containers import Graph, Reference, Slide
from spatialdeconv.diagnostics.base import ResidualModel
from spatialdeconv.diagnostics.least_squares_residuals import LeastSquaresResidualModel
from spatialdeconv.diagnostics.poisson_residuals import PoissonResidualModel
from spatialdeconv.diagnostics.sampling import shuffle_rows
from spatialdeconv.errors import DataError, UsageError, format_name_list
from spatialdeconv.fit.reference_profiles import ReferenceProfiles, estimate_reference_profiles
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.preprocessing.counts import get_count_source, project_to_shared_genes
from spatialdeconv.preprocessing.gene_matching import GeneMatch
from spatialdeconv.preprocessing.name_matching import match_type_names
from spatialdeconv.runtime.events import emit_warning

if TYPE_CHECKING:
    from spatialdeconv.analysis.fit import FitResult


@dataclass(frozen=True)
class ResidualInputs:
    """Proportions from a fit, a smoothing or another tool, with the slide and the model to evaluate them against."""

    source_name: str  # identifies the proportions in messages
    slide: Slide
    match: GeneMatch
    proportions: np.ndarray  # (n_spots, n_types), in the order of the slide and the reference
    model_name: str  # a key of RESIDUAL_MODEL_FACTORIES
    model: CountModel
    counts: SparseCounts | None  # on the shared genes; None for a model that streams the slide
    is_fitted_model: bool = False  # False if `model` is the uncorrected reference
    platform_factors: np.ndarray | None = None  # (n_genes,), from the fit
    type_columns: Mapping[str, Any] = field(default_factory=dict)  # the fit's `moved_by_*` columns
    graph: Graph | None = None
    regions: pd.Categorical | None = None  # (n_spots,)
    atlas: Reference | None = None
    ignore_case: bool = False  # in matching the genes of the atlas

    @classmethod
    def from_fit(cls, fit: FitResult, estimate: ProportionEstimate | None = None) -> Self:
        """Evaluate `estimate`, by default that of `fit`, against the fitted model."""
        estimate, model_fit = estimate or fit.estimate, fit.model_fit
        counts = model_fit.likelihood_inputs.counts if model_fit.likelihood_inputs else None
        data = estimate.source_name, fit.inputs.slide, fit.inputs.match, estimate.proportions
        fit_columns = model_fit.gene_columns.get("platform_factor"), model_fit.type_columns
        return cls(*data, "counts" if counts else "least-squares", model_fit.model, counts, True, *fit_columns)

    @classmethod
    def from_reference(cls, inputs: ModelInputs, model_name: str, estimate: ProportionEstimate) -> Self:
        """Evaluate `estimate`, whose rows are in slide order, against the uncorrected reference of `inputs`."""
        match, reference = inputs.match, inputs.match.reference
        proportions, profiles, counts = _align_types(estimate, reference), reference.means, None
        if model_name == "counts":
            if inputs.gene_weights is not None:
                raise UsageError("fit.gene_weights (--gene-weights) requires --model least-squares.")
            profiles, counts = estimate_reference_profiles(reference), inputs.load_counts(match.columns)
        model = CountModel(profiles, np.ones(len(profiles)) if inputs.gene_weights is None else inputs.gene_weights)
        return cls(estimate.source_name, inputs.slide, match, proportions, model_name, model, counts)


def _align_types(estimate: ProportionEstimate, reference: Reference) -> np.ndarray:
    """Order the columns of the proportions as in `reference`, with zeros for the types that `estimate` lacks."""
    columns = match_type_names(reference.types, estimate.types, estimate.source_name)
    if unknown_types := list(np.array(estimate.types)[columns < 0]):
        raise DataError(
            f"{estimate.source_name}: has types that {reference.source_name} lacks ({format_name_list(unknown_types)}; "
            f"it has {format_name_list(reference.types)}). Pass the reference of this estimate, or rename the columns."
        )
    if missing_types := format_name_list(np.delete(reference.types, columns)):
        emit_warning(f"{estimate.source_name}: has no column for the reference's {missing_types}; assuming 0.")
    aligned = np.repeat(estimate.proportions[:, :1] * 0, len(reference.types), axis=1)  # preserves NaN rows
    aligned[:, columns] = estimate.proportions
    return aligned


def _shuffle_usable_rows(inputs: ResidualInputs, seed: int, has_counts: np.ndarray | bool = True) -> np.ndarray:
    """Shuffle the spots that have proportions and counts, and raise `DataError` if there are none."""
    if not (is_usable := ~np.isnan(inputs.proportions[:, 0]) & has_counts).any():
        raise DataError(f"{inputs.source_name}: no spot has both proportions and counts. Check that --spots matches.")
    return shuffle_rows(inputs.slide.spots, is_usable, seed)


def _build_poisson_model(inputs: ResidualInputs, settings: ResidualSettings, seed: int) -> ResidualModel:
    assert inputs.counts is not None
    rows = _shuffle_usable_rows(inputs, seed, inputs.counts.spot_totals > 0)
    # Residuals measure what the reference's types do not explain, so they include the unexplained RNA.
    model = CountModel(inputs.model.profiles, inputs.model.weights)
    data = inputs.counts, model, inputs.proportions, ReferenceProfiles.from_reference(inputs.match.reference)
    return PoissonResidualModel(*data, rows, settings, seed, inputs.graph, inputs.platform_factors)


def _build_least_squares_model(inputs: ResidualInputs, settings: ResidualSettings, seed: int) -> ResidualModel:
    def iter_blocks() -> Iterator[sp.csr_array]:
        for block in get_count_source(inputs.slide).iter_blocks():
            yield project_to_shared_genes(block, inputs.match.columns)

    model, rows = inputs.model, _shuffle_usable_rows(inputs, seed)
    return LeastSquaresResidualModel(iter_blocks, model.profiles, model.weights, inputs.proportions, rows, settings)


RESIDUAL_MODEL_FACTORIES: dict[str, Callable[[ResidualInputs, ResidualSettings, int], ResidualModel]] = {
    "counts": _build_poisson_model,
    "least-squares": _build_least_squares_model,
}
