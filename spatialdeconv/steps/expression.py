"""The `expression` step: read one fit or a cohort, and write each type's expression and its differences."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd

from spatialdeconv.analysis import expression
from spatialdeconv.analysis.expression import ExpressionSample
from spatialdeconv.config.inputs import SpotsSource
from spatialdeconv.errors import DataError, UsageError
from spatialdeconv.pipeline import upstream
from spatialdeconv.pipeline.cohort_design import CohortResult
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.count_fit import find_fit_directory, open_count_fit, read_fit_estimate
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.runner import run_step
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.readers.annotation_tables import read_regions
from spatialdeconv.runtime.events import time_phase
from spatialdeconv.storage.run_record import RUN_RECORD_NAME

EXPRESSION_STEP = StepSpec("expression", ("spots", "expression", "format"), expression.EXPRESSION_TABLES)
_REGION_KEYWORD = "region"


def run_expression(context: RunContext, source: Path, output_directory: Path) -> None:
    """Estimate expression within types for `source`, a fit or a cohort, unless `output_directory` is up to date."""
    cohort = CohortResult.find(source.parent if source.name == RUN_RECORD_NAME else source)
    source = find_fit_directory(source) if cohort is None else cohort.combined.folder

    def compute_result(provenance: Provenance) -> expression.ExpressionResult:
        samples = [_read_slide(provenance, source)] if cohort is None else _iter_cohort_samples(provenance, cohort)
        return expression.estimate_expression(samples, context.config.expression)

    fit_directories = [directory / "fit" for directory in cohort.directories.values()] if cohort else []
    run_step(EXPRESSION_STEP, context, output_directory, compute_result, {"source": source, "fits": fit_directories})


def _read_slide(provenance: Provenance, source: Path) -> ExpressionSample:
    """Read one fit, its counts and the optional regions."""
    context, settings, regions = provenance.context, provenance.context.config.expression, None
    if settings.by is not None or settings.unit is not None:
        raise UsageError(f"{source}: is not a cohort, which --by and --unit require. For one fit, pass --regions.")
    with time_phase("read"):
        fit = open_count_fit(source, "expression")
        provenance.add_result("fit", fit)
        estimate = read_fit_estimate(fit)
        if settings.regions is not None:
            provenance.add_input("regions", [settings.regions])
            regions = read_regions(settings.regions, settings.region_column, estimate.spots)
        fitted = upstream.read_fitted_counts(upstream.build_fit_context(context, fit), fit, provenance)
    return expression.build_slide_sample(estimate, fitted.counts, fitted.model, fitted.genes, regions)


def _iter_cohort_samples(provenance: Provenance, cohort: CohortResult) -> Iterator[ExpressionSample]:
    """Read one sample at a time, so that memory does not grow with the number of spots in the cohort."""
    context, settings = provenance.context, provenance.context.config.expression
    if settings.regions is not None or "spots.path" in context.overrides:
        raise UsageError(
            f"{cohort.combined.folder}: is a cohort, so --regions and --spots do not apply. Pass --by COLUMN, or "
            f"--by {_REGION_KEYWORD} for the `regions` of each sample."
        )
    units = cohort.get_labels(cohort.detect_unit_column(settings.unit), "--unit")
    is_by_region = settings.by == _REGION_KEYWORD and settings.by not in cohort.annotations
    labels = cohort.get_labels(settings.by, "--by") if settings.by is not None and not is_by_region else {}
    provenance.add_input("cohort", [cohort.combined.path("status")])
    config = context.config.model_copy(update={"spots": SpotsSource()})
    fits = {name: open_count_fit(directory / "fit", "expression") for name, directory in cohort.directories.items()}
    gene_lists = [pd.Index(fit.table("profiles", ["gene"])["gene"]) for fit in fits.values()]
    common_genes = reduce(pd.Index.intersection, gene_lists)
    if common_genes.empty:
        raise DataError(
            f"{cohort.combined.folder}: no gene is in every sample. Run the cohort on samples of one panel."
        )
    for name, fit in fits.items():
        provenance.add_result(f"fit.{name}", fit)
        estimate = read_fit_estimate(fit)
        codes = np.zeros(len(estimate.spots), np.int8)
        groups = pd.Categorical.from_codes(codes, [labels[name]]) if labels else None
        if is_by_region:
            path, groups = cohort.read_regions(name, estimate.spots)
            provenance.add_input(f"regions.{name}", [path])
        fit_context = upstream.build_fit_context(replace(context, config=config, cached_inputs={}), fit)
        fitted = upstream.read_fitted_counts(fit_context, fit, provenance)
        provenance.inputs[f"spots.{name}"] = provenance.inputs.pop("spots")
        unit = pd.Categorical.from_codes(codes, [units[name]])
        yield ExpressionSample(estimate, fitted.counts, fitted.genes, groups, unit).select_genes(
            fitted.genes.isin(common_genes)
        )
