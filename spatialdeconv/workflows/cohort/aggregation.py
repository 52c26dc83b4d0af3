"""The combined results of a cohort: the `composition` and `status` tables and index.html."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis.block_coordinates import build_block_coordinates
from spatialdeconv.analysis.compare import estimate_mean_bounds
from spatialdeconv.config.cohort import COMPOSITION_COLUMNS, MISMATCH_COLUMNS, SHARED_DIRECTORY_NAME
from spatialdeconv.datatypes.table_specs import TableSpec
from spatialdeconv.groups.agreement import AGREEMENT_COLUMNS, compute_agreement
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.independent_fit import read_proportion_estimate
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.runner import run_step
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.readers.annotation_tables import read_regions
from spatialdeconv.report.cohort_index import WHOLE_SLIDE, render_cohort_index
from spatialdeconv.storage.result_directory import Result, collect_distinct_warnings
from spatialdeconv.workflows.cohort.shared_inputs import list_shared_directories
from spatialdeconv.workflows.cohort.shared_warnings import remove_slide_path

logger = logging.getLogger(__name__)

type SampleEntry = Mapping[str, Any]

_ALL_SAMPLES = "All samples"  # for warnings of the shared steps that no sample repeats
_STATUS_COLUMNS = ("sample", "status", "n_spots", "lambda", *MISMATCH_COLUMNS, "error")
COMPOSITION_TABLE = TableSpec(
    "composition", "RNA proportions by sample and region, with 95% intervals", COMPOSITION_COLUMNS
)
STATUS_TABLE = TableSpec("status", "Outcome, λ and reference mismatch of each sample", _STATUS_COLUMNS)
AGREEMENT_TABLE = TableSpec(
    "agreement", "Distance in composition between samples that share an annotation", AGREEMENT_COLUMNS, is_optional=True
)
COHORT_TABLES = (COMPOSITION_TABLE, STATUS_TABLE, AGREEMENT_TABLE)
COMBINE_STEP = StepSpec("combine", ("format", "seed"), COHORT_TABLES, uses_all_variants=True)


def combine_samples(context: RunContext, samples: Sequence[SampleEntry], output_directory: Path) -> None:
    """Write the combined results, unless they are up to date. run.json is written only if no sample failed.

    Parameters
    ----------
    samples
        Per sample: `name`, `annotations` and `error`; if `error` is None, also `directories` (by step name),
        `regions` (path and column, or None) and `has_report`.
    """
    shared_directories = list_shared_directories(context.config, output_directory / SHARED_DIRECTORY_NAME)
    write_results = partial(_write_combined_results, samples, shared_directories)
    if run_step(
        COMBINE_STEP, context, output_directory, write_results, {"shared": shared_directories, "samples": samples}
    ):
        n_succeeded = sum(not sample["error"] for sample in samples)
        logger.info("cohort: %d of %d samples. Wrote %s", n_succeeded, len(samples), output_directory / "index.html")


def _write_combined_results(samples: Sequence[SampleEntry], shared_directories: list, provenance: Provenance) -> bool:
    """Write the tables and the page, and return True to distinguish this from a skipped step."""
    shared_warnings = collect_distinct_warnings(map(Result.open, shared_directories))
    warnings = {_ALL_SAMPLES: list(shared_warnings)}
    status_rows, composition_rows = [], list[tuple]()
    for sample in samples:
        results = {step: Result.open(directory, step) for step, directory in sample.get("directories", {}).items()}
        status_rows.append(_build_status_row(sample, results))
        composition_rows += _iter_composition_rows(sample, results.get("smooth", results["fit"])) if results else []
        sample_warnings = collect_distinct_warnings(results.values())
        warnings[sample["name"]] = [
            remove_slide_path(warning, results["fit"].run_record.inputs["spots"].source["path"])
            for warning in sample_warnings
        ]
        warnings[_ALL_SAMPLES] = [warning for warning in warnings[_ALL_SAMPLES] if warning not in sample_warnings]
    annotations = pd.DataFrame([{"sample": sample["name"]} | sample["annotations"] for sample in samples])
    status = annotations.join(pd.DataFrame(status_rows, columns=list(_STATUS_COLUMNS[1:])))
    composition = annotations.merge(pd.DataFrame(composition_rows, columns=list(COMPOSITION_COLUMNS)), on="sample")
    slides = composition[composition["region"] == WHOLE_SLIDE].set_index(["sample", "cell_type"])["mean_proportion"]
    agreement = compute_agreement(slides.unstack(fill_value=0).astype(float), annotations.set_index("sample"))
    for spec, table in zip(COHORT_TABLES, (composition, status, agreement), strict=True):
        if len(table) or not spec.is_optional:
            provenance.write_table(spec.name, table, spec.description)
    page = render_cohort_index(samples, status, composition, agreement, warnings, provenance.context.config.format)
    (provenance.staging_directory / "index.html").write_text(page, encoding="utf-8")
    provenance.is_complete = bool(composition_rows) and not any(sample["error"] for sample in samples)
    return True


def _build_status_row(sample: SampleEntry, results: Mapping[str, Result]) -> tuple:
    """Return the values of _STATUS_COLUMNS after `sample`."""
    n_spots = sum(results["fit"].run_record.metadata["status"].values()) if results else 0
    penalty_weight = results["smooth"].run_record.metadata["lambda"] if "smooth" in results else np.nan
    mismatch_means = [np.nan, np.nan]
    if "residuals" in results:
        mismatch_means = list(
            results["residuals"].table("spots", ["flagged", "unexplained_share"]).astype(float).mean()
        )
    return "failed" if sample["error"] else "ok", n_spots, penalty_weight, *mismatch_means, sample["error"]


def _iter_composition_rows(sample: SampleEntry, result: Result) -> Iterator[tuple]:
    """Yield rows of COMPOSITION_COLUMNS, computed over the spots that have an estimate."""
    estimate = read_proportion_estimate(result)
    proportions, has_estimate = estimate.proportions, estimate.has_estimate
    coordinates = build_block_coordinates(estimate) if "x" in estimate.spot_columns else None
    total_counts = np.nan_to_num(result.table("spots", ["total_counts"])["total_counts"].to_numpy(float))
    region_masks = {WHOLE_SLIDE: has_estimate}
    if sample["regions"] is not None:
        path, column = sample["regions"]
        regions = read_regions(path, column, result.spots())
        for code, name in enumerate(regions.categories):
            escaped_name = f"{name}_" if name.rstrip("_") == WHOLE_SLIDE else name
            region_masks[escaped_name] = has_estimate & (regions.codes == code)
    for region, mask in region_masks.items():
        if mask.any():
            region_proportions, weights = proportions[mask], total_counts[mask]
            weighted_means = weights @ region_proportions / (weights.sum() or np.nan)
            bounds = (np.full(len(estimate.types), np.nan),) * 2
            if coordinates is not None:
                bounds = estimate_mean_bounds(estimate, coordinates, np.flatnonzero(mask))
            columns = estimate.types, region_proportions.mean(axis=0), weighted_means, *bounds
            for cell_type, *values in zip(*columns, strict=True):
                yield sample["name"], region, cell_type, len(weights), *values
