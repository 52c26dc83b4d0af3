"""Independent estimation of each spot's RNA proportions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis import estimate_tables
from spatialdeconv.analysis.model_tables import build_gene_table
from spatialdeconv.analysis.models import MODEL_CLASSES, DeconvolutionModel, ModelFit
from spatialdeconv.analysis.results import CellTypeMetadata, ModelInputs, ProportionEstimate
from spatialdeconv.config.analysis import FitSettings
from spatialdeconv.datatypes import table_specs
from spatialdeconv.datatypes.names import build_type_columns
from spatialdeconv.errors import DataError
from spatialdeconv.preprocessing.counts import list_samples
from spatialdeconv.runtime.events import emit_warning
from spatialdeconv.sweep.variants import ModelVariant


@dataclass(frozen=True)
class FitResult:
    """The estimate of `fit_proportions`, with the inputs and the model that later operations reuse."""

    estimate: ProportionEstimate
    inputs: ModelInputs
    model_fit: ModelFit
    metadata: dict[str, Any]

    def iter_tables(self) -> Iterator[table_specs.OutputTable]:
        """Yield the tables of `table_specs.FIT_TABLES` that apply."""
        spots, types, fit = self.estimate.spots, self.estimate.types, self.model_fit
        if fit.detect_presence is not None:
            yield table_specs.PRESENT_TABLE, build_type_columns(spots, types, fit.detect_presence())
        yield table_specs.GENES_TABLE, build_gene_table(self.inputs, fit.model.weights, fit.gene_columns)
        yield table_specs.PROFILES_TABLE, build_type_columns(self.inputs.match.names, types, fit.model.profiles, "gene")
        if (factors := fit.model.sample_factors) is not None:
            samples = list_samples(self.inputs.slide) or ["factor"]
            yield (
                table_specs.SAMPLE_FACTORS_TABLE,
                build_type_columns(self.inputs.match.names, samples, factors, "gene"),
            )
        type_metadata = self.estimate.type_metadata
        columns = {"type": types, "class": type_metadata.classes, "rna_per_cell": type_metadata.rna_per_cell}
        type_columns = {name: np.array(values) for name, values in columns.items() if values is not None}
        yield table_specs.TYPES_TABLE, type_columns | fit.type_columns
        yield from estimate_tables.iter_estimate_tables(self.estimate)

    def format_summary(self) -> str:
        """Return the spot, type and gene counts."""
        n_genes = self.metadata["genes"]["n_used"]
        return f"{estimate_tables.format_estimate_summary(self.estimate)} {n_genes:,} genes used."


def fit_baseline(model: DeconvolutionModel, inputs: ModelInputs) -> ModelFit:
    """Fit the reference of `inputs`, and raise `DataError` if no spot gets an estimate."""
    model_fit = model.fit_reference(inputs.match.reference, ModelVariant())
    if not model_fit.estimate.has_estimate.any():
        raise DataError(f"{inputs.slide.source_name}: no spot has a count on the genes used. Check the count matrix.")
    return model_fit


def fit_proportions(inputs: ModelInputs, settings: FitSettings, *, seed: int) -> FitResult:
    """Estimate each spot's RNA proportions and their standard errors, without spatial information.

    Parameters
    ----------
    inputs
        The slide and the reference.
    settings
        Selects the model and its corrections. The path `settings.gene_weights` is not read: see `inputs.gene_weights`.
    seed
        Seed of the spot subsample on which the count model estimates profiles and gene weights.

    Returns
    -------
    FitResult
        `estimate.proportions` has shape (n_spots, n_types), with NaN rows for spots without usable counts.
    """
    type_metadata = CellTypeMetadata.from_reference(inputs.match.reference, settings.cell_fractions)
    model_fit = fit_baseline(MODEL_CLASSES[settings.model](inputs, settings, seed), inputs)
    estimate = replace(model_fit.estimate, type_metadata=type_metadata)
    if type_metadata.classes is not None and model_fit.compute_class_errors is not None:
        class_indices, _ = pd.factorize(np.array(type_metadata.classes))
        estimate = replace(estimate, load_class_errors=partial(model_fit.compute_class_errors, class_indices))

    metadata = model_fit.metadata | estimate_tables.build_estimate_metadata(estimate)
    n_genes = int(np.count_nonzero(model_fit.model.weights))
    metadata["genes"] = inputs.match.metadata | metadata.get("genes", {}) | {"n_used": n_genes}
    n_not_converged = metadata["status"].get(table_specs.SpotStatus.NOT_CONVERGED, 0)
    metadata.setdefault("convergence", {}).update(converged=n_not_converged == 0, n_not_converged=n_not_converged)
    if n_not_converged:
        emit_warning(f"{n_not_converged} spots did not converge and have the status `not_converged`.")
    return FitResult(estimate, inputs, model_fit, metadata)
