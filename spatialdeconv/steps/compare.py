"""The `compare` step: read one result or a cohort, and write the differences in composition between groups."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from spatialdeconv.analysis.compare import COMPARE_TABLES, CompareResult, CompareSample, compare_composition
from spatialdeconv.errors import DataError, UsageError, format_name_list, format_suggestion
from spatialdeconv.pipeline.cohort_design import CohortResult
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.independent_fit import open_independent_fit, read_proportion_estimate
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.runner import run_step
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.readers.annotation_tables import read_regions
from spatialdeconv.readers.cohort_regions import CohortRegions
from spatialdeconv.runtime.events import emit_warning
from spatialdeconv.storage.result_directory import Result
from spatialdeconv.storage.run_record import RUN_RECORD_NAME, find_run_record

COMPARE_STEP = StepSpec("compare", ("compare", "format"), COMPARE_TABLES)
_REGION_KEYWORD = "region"


def run_compare(context: RunContext, source: Path, output_directory: Path) -> None:
    """Compare the groups of `source`, one result or a cohort, unless `output_directory` is up to date."""
    source, settings = source.parent if source.name == RUN_RECORD_NAME else source, context.config.compare
    cohort = CohortResult.find(source)
    directories = cohort.directories if cohort else {"": source}
    fits = {name: open_independent_fit(context, directory) for name, directory in directories.items()}

    def compute_result(provenance: Provenance) -> CompareResult:
        if settings.regions is not None:
            provenance.add_input("regions", [settings.regions])
        if cohort is None:
            return compare_composition([_read_slide(provenance, fits[""])], settings.unit)
        unit_column = cohort.detect_unit_column(settings.unit)
        return compare_composition(_iter_cohort_samples(provenance, cohort, fits, unit_column), unit_column)

    arguments = {"cohort": cohort and source, "fits": [fit.folder for fit in fits.values()]}
    run_step(COMPARE_STEP, context, output_directory, compute_result, arguments)


def _read_slide(provenance: Provenance, fit: Result) -> CompareSample:
    """Read one fit, with its groups and optional units from the regions table."""
    settings = provenance.context.config.compare
    if settings.regions is None or settings.within is not None:
        raise UsageError(
            f"{fit.folder}: is not a cohort. Pass --regions TABLE, with the group of each spot, and no --within."
        )
    provenance.add_result("fit", fit)
    estimate = read_proportion_estimate(fit)
    _warn_on_circular_regions(settings.regions)
    column = settings.region_column or (None if settings.by == _REGION_KEYWORD else settings.by)
    units = None if settings.unit is None else read_regions(settings.regions, settings.unit, estimate.spots)
    return CompareSample(estimate, read_regions(settings.regions, column, estimate.spots), units)


def _iter_cohort_samples(
    provenance: Provenance, cohort: CohortResult, fits: dict[str, Result], unit_column: str
) -> Iterator[CompareSample]:
    """Read one sample at a time, so that memory does not grow with the number of spots in the cohort."""
    settings = provenance.context.config.compare
    by = _get_group_column(provenance, cohort)
    units, labels = cohort.get_labels(unit_column, "--unit"), cohort.get_labels(by, "--by") if by else {}
    provenance.add_input("cohort", [cohort.combined.path("status")])
    table = None if settings.regions is None else CohortRegions.read(settings.regions, settings.region_column)
    region_names, excluded_samples = set[str](), []
    for name, fit in fits.items():
        provenance.add_result(f"fit.{name}", fit)
        estimate = read_proportion_estimate(fit)
        codes = np.zeros(len(estimate.spots), np.int8)
        groups = pd.Categorical.from_codes(codes, [labels.get(name, "")])
        if not by or settings.within is not None:
            regions = _read_sample_regions(provenance, cohort, table, name, estimate.spots)
            region_names.update(regions.categories)
            groups = (
                pd.Categorical.from_codes(np.where(regions == settings.within, 0, -1), [labels[name]])
                if by
                else regions
            )
        if (groups.codes < 0).all():
            excluded_samples.append(name)
        # The regions of a single sample have no other replicates than spatial blocks.
        yield CompareSample(
            estimate, groups, pd.Categorical.from_codes(codes, [units[name]]) if len(fits) > 1 else None
        )
    if settings.within is not None and settings.within not in region_names:
        hint = format_suggestion(settings.within, sorted(region_names))
        raise DataError(f"{cohort.combined.folder}: no sample has the region {settings.within!r} (--within). {hint}")
    if excluded_samples:
        emit_warning(f"Excluded {format_name_list(excluded_samples, 10)}: no spot is in a compared region.")


def _get_group_column(provenance: Provenance, cohort: CohortResult) -> str | None:
    """Validate the settings for a cohort, and return the annotation of the groups, or None if they are regions."""
    settings, directory = provenance.context.config.compare, cohort.combined.folder
    if settings.by is None and settings.regions is None:
        raise UsageError(
            f"{directory}: is a cohort. Pass --by with one of {format_name_list(cohort.annotations.columns, 10)}, or "
            f"--by {_REGION_KEYWORD} for the `regions` of each sample."
        )
    if settings.by in (None, _REGION_KEYWORD):
        if settings.within is not None:
            raise UsageError("--within selects one region, so --by must name a sample annotation. Remove one of them.")
        return None
    if settings.regions is not None and settings.within is None:
        raise UsageError(f"--by {settings.by} compares whole samples. Add --within REGION, or remove --regions.")
    return settings.by


def _read_sample_regions(
    provenance: Provenance, cohort: CohortResult, table: CohortRegions | None, sample: str, spots: pd.Index
) -> pd.Categorical:
    """Read the regions of `sample` from `table`, or else from its own table. Without either, all are NaN."""
    if table is not None:
        path, regions = table.path, table.align_to_spots(sample, spots)
    elif cohort.find_region_table(sample) is None and any(map(cohort.find_region_table, cohort.directories)):
        return pd.Categorical.from_codes(np.full(len(spots), -1), [])
    else:
        path, regions = cohort.read_regions(sample, spots)
        provenance.add_input(f"regions.{sample}", [path])
    if sample == next(iter(cohort.directories)):
        _warn_on_circular_regions(path)
    return regions


def _warn_on_circular_regions(path: Path) -> None:
    if (record := find_run_record(path.parent / RUN_RECORD_NAME)) and record.step == "niches":
        emit_warning(
            f"{path}: niches are defined by their composition, so they differ in it by construction. Read the "
            "differences as a description; the p-values are too small."
        )
