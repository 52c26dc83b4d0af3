"""Diagnostics of the mismatch between a slide and its reference."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis import identifiability_tables, marker_tables, residual_tables
from spatialdeconv.analysis.residual_inputs import RESIDUAL_MODEL_FACTORIES, ResidualInputs
from spatialdeconv.config.analysis import ResidualSettings
from spatialdeconv.datatypes.table_specs import OutputTable
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.runtime.events import time_phase

RESIDUAL_TABLES = (marker_tables.MARKERS_TABLE, *residual_tables.SLIDE_TABLES, *identifiability_tables.REFERENCE_TABLES)
MAX_REGIONS = 500


@dataclass(frozen=True)
class ResidualResult:
    """The tables and the run.json entries of `compute_residuals`."""

    slide_tables: residual_tables.SlideTables
    reference_tables: list[OutputTable]
    metadata: dict[str, Any]

    def iter_tables(self) -> Iterator[OutputTable]:
        """Yield the tables of RESIDUAL_TABLES that apply."""
        with time_phase("spots_and_genes"):
            yield from self.slide_tables.iter_tables()
        yield from self.reference_tables

    def format_summary(self) -> str:
        """Return the number of flagged spots and a description of the first program."""
        tables = self.slide_tables
        summary = (
            f"{self.metadata['n_flagged']:,} of {np.isfinite(tables.spot_columns['rss']).sum():,} spots flagged "
            f"(nominal false-positive rate {100 * tables.model.settings.flag_rate:g}%)."
        )
        if (programs := tables.build_program_tables()[0]).empty:
            outcome = "No residual program" if self.metadata["looked_for_programs"] else "No search for programs"
            return f"{summary} {outcome}; a small residual does not validate the proportions."
        genes = format_name_list(programs["genes_in_excess"].iloc[0].split(residual_tables.GENE_SEPARATOR))
        return (
            f"{summary} Residual programs: {len(programs)}. The first explains {programs['mean_share'].iloc[0]:.1%} "
            f"of the RNA, with {genes} in excess. That is evidence of a mismatch, not a cell-type label."
        )


def validate_region_count(regions: pd.Categorical, source_name: object) -> None:
    """Raise `DataError` if there are more than MAX_REGIONS regions."""
    if (n_regions := len(regions.categories)) > MAX_REGIONS:
        raise DataError(
            f"{source_name}: has {n_regions:,} regions; the limit is {MAX_REGIONS}. "
            "Select another column with residuals.region_column (--region-column)."
        )


def compute_residuals(inputs: ResidualInputs, settings: ResidualSettings, *, seed: int) -> ResidualResult:
    """Compute residual statistics by spot, gene and region, residual programs, and the identifiability of the types.

    Parameters
    ----------
    inputs
        The proportions, which are not modified, and the model to evaluate them against.
    settings
        The paths `settings.regions` and `settings.atlas` are not read: see `inputs.regions` and `inputs.atlas`.
    seed
        Seed of the spot subsample and of the parametric bootstrap.
    """
    if inputs.regions is not None:
        validate_region_count(inputs.regions, settings.regions or settings.region_column or "regions")
    atlas = identifiability_tables.align_atlas(inputs)
    matrix_indices = residual_tables.resolve_matrix_indices(inputs.slide, inputs.match, settings)
    with time_phase("examine"):
        model = RESIDUAL_MODEL_FACTORIES[inputs.model_name](inputs, settings, seed)
        diagnostics = model.compute_diagnostics()
    slide_tables = residual_tables.SlideTables(inputs, model, diagnostics, matrix_indices)
    status_counts = slide_tables.spot_columns["status"].value_counts()
    identifiability = model.identifiability_class(inputs.model.profiles, inputs.model.weights)
    with time_phase("reference"):
        reference_tables = list(identifiability_tables.iter_tables(inputs, identifiability, diagnostics, atlas))
    metadata = diagnostics.metadata | {"model": inputs.model_name, "as_given": not inputs.is_fitted_model}
    if inputs.counts is not None:
        with time_phase("markers"):
            reference_tables.append((marker_tables.MARKERS_TABLE, marker_tables.build_marker_table(inputs, seed)))
        metadata["missing_type"] = marker_tables.find_missing_type(inputs, diagnostics.programs)
    metadata["status"] = status_counts[status_counts > 0].to_dict()
    metadata["n_flagged"] = int(diagnostics.spot_columns["flagged"].sum())
    metadata["condition_number"] = identifiability.compute_condition_number()
    return ResidualResult(slide_tables, reference_tables, metadata)
