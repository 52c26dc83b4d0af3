"""The `export` command: write a result as one file for another program."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.config.choices import ExportTarget
from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.datatypes.dataset import InputFormat, to_labels
from spatialdeconv.datatypes.names import find_name, has_duplicates, to_string_index
from spatialdeconv.errors import DataError, UsageError, format_name_list, format_suggestion
from spatialdeconv.exporters.concatenation import concatenate_estimates, concatenate_slides
from spatialdeconv.exporters.h5ad import write_h5ad
from spatialdeconv.exporters.spatial_images import collect_libraries
from spatialdeconv.exporters.viewer_csv import build_viewer_columns, restore_vendor_barcodes
from spatialdeconv.pipeline.cohort_design import CohortResult
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.export_inputs import open_final_result, read_export_estimate, select_rows
from spatialdeconv.pipeline.map_inputs import get_image_settings
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.upstream import (
    build_fit_context,
    find_upstream_fit,
    read_fitted_slide,
)
from spatialdeconv.preprocessing.sample_detection import extract_barcodes
from spatialdeconv.preprocessing.spot_matching import align_spots
from spatialdeconv.storage.managed_file import stage_managed_file
from spatialdeconv.storage.result_directory import Result
from spatialdeconv.storage.run_record import RUN_RECORD_NAME
from spatialdeconv.storage.tables import write_table

logger = logging.getLogger(__name__)

_EXTENSIONS = {"h5ad": (".h5ad",), "seurat": (".csv", ".tsv"), "loupe": (".csv",), "xenium": (".csv",)}
_AGGREGATED_BARCODE_PATTERN = r"[ACGT]{16}-\d+"  # `spaceranger aggr` writes one Loupe file with these barcodes


def run_export(
    context: RunContext, result_directory: Path, output_path: Path, target: ExportTarget, sample: str | None = None
) -> None:
    """Export a fit or a smoothed result.

    Parameters
    ----------
    context
        Supplies `force` and, for a slide that has moved, `spots`.
    result_directory
        A result of `fit` or `smooth`, or the output directory of `run` on a slide or a cohort.
    output_path, target
        The file to write and its format.
    sample
        Export only this sample, under its original barcodes. Not valid for `h5ad` of a merged slide.
    """
    if output_path.suffix.lower() not in _EXTENSIONS[target]:
        raise UsageError(f"{output_path}: --to {target} requires the extension {' or '.join(_EXTENSIONS[target])}.")
    cohort = CohortResult.find(
        result_directory.parent if result_directory.name == RUN_RECORD_NAME else result_directory
    )
    if cohort is None and target == "h5ad" and sample is not None:
        raise UsageError("--to h5ad exports every sample of a merged slide. Remove --sample.")
    directories = {"": result_directory} if cohort is None else _select_cohort_samples(context, cohort, target, sample)
    provenance, force = Provenance(context, "export", output_path.parent), context.config.force
    estimates, slides, annotations, libraries = {}, [], {}, dict[str, dict]()
    for name, directory in directories.items():
        result = open_final_result(context, directory)
        estimate = read_export_estimate(provenance, result, cohort.combined.folder if cohort else None)
        if target == "h5ad":
            slides.append(slide := _read_slide(context, result, provenance))
            estimate = select_rows(estimate, align_spots(estimate.spots, slide.spots, slide.source_name), slide.spots)
            libraries |= collect_libraries(slide, get_image_settings(context, result), name)
        elif target == "xenium":
            estimate = replace(estimate, spots=_find_xenium_cell_ids(context, result, provenance, estimate.spots))
        estimates[name] = estimate
    if cohort is not None and sample is None:
        provenance.input_files.extend(map(cohort.combined.path, cohort.combined.run_record.tables))
        estimate = concatenate_estimates(estimates, str(result_directory))
        slides = slides and [concatenate_slides(slides, estimate)]
        codes = estimate.spot_columns["sample"].codes
        annotations = {
            name: pd.Categorical(values.astype(object)).take(codes) for name, values in cohort.annotations.items()
        }
    elif target != "h5ad":
        estimate = _select_sample(estimate, target, sample if cohort is None else None)
    with stage_managed_file(output_path, provenance.input_files, force) as staged_path:
        if target == "h5ad":
            write_h5ad(staged_path, slides[0], estimate, result.run_record.step, force, annotations, libraries)
        else:
            write_table(staged_path, build_viewer_columns(estimate, target, annotations))
    logger.info(f"export: {len(estimate.spots):,} spots of {estimate.source_name}, for {target}. Wrote {output_path}")


def _select_cohort_samples(
    context: RunContext, cohort: CohortResult, target: ExportTarget, sample: str | None
) -> dict[str, Path]:
    """Return the output directories of the samples to export, by name."""
    directories, source_name = cohort.directories, cohort.combined.folder
    if sample is not None:
        if sample not in directories:
            raise UsageError(f"{source_name}: has no sample {sample!r}. {format_suggestion(sample, directories)}")
        return {sample: directories[sample]}
    if target in ("loupe", "xenium"):
        choices = format_name_list(directories, 20)
        raise UsageError(f"{source_name}: --to {target} exports one slide. Pass --sample with one of {choices}.")
    if "spots.path" in context.overrides:
        raise UsageError(f"{source_name}: is a cohort, and --spots locates one slide. Add --sample, or remove --spots.")
    return directories


def _select_sample(estimate: ProportionEstimate, target: str, sample: str | None) -> ProportionEstimate:
    """Restrict `estimate` to `sample`, and restore the vendor's barcodes for Loupe and Xenium Explorer."""
    source_name, samples = estimate.source_name, estimate.spot_columns.get("sample")
    if sample is not None:
        if samples is None:
            raise UsageError(f"{source_name}: contains a single sample. Remove --sample.")
        if sample not in samples.categories:
            raise UsageError(
                f"{source_name}: has no sample {sample!r}. {format_suggestion(sample, samples.categories)}"
            )
        rows = np.flatnonzero(samples == sample)
        estimate = select_rows(estimate, rows, extract_barcodes(estimate.spots, samples)[rows])
    if target == "seurat" or (sample is None and estimate.spots.str.fullmatch(_AGGREGATED_BARCODE_PATTERN).all()):
        return estimate
    barcodes = restore_vendor_barcodes(estimate.spots, target)
    if sample is None and samples is not None:
        has_sample_prefixes = extract_barcodes(estimate.spots, samples) is not estimate.spots
        if has_sample_prefixes or not barcodes.equals(estimate.spots):
            choices = format_name_list(samples.categories, 20)
            raise UsageError(f"{source_name}: --to {target} exports one slide. Pass --sample with one of {choices}.")
    return estimate if has_duplicates(barcodes) else replace(estimate, spots=barcodes)


def _find_xenium_cell_ids(context: RunContext, result: Result, provenance: Provenance, spots: pd.Index) -> pd.Index:
    """Return `spots`, or `obs["cell_id"]` if they are the row numbers of an AnnData, as spatialdata-io writes it."""
    if not spots.str.isdigit().all() or (fit := find_upstream_fit(context, result)) is None:
        return spots
    if fit.run_record.inputs["spots"].metadata.get("layout") not in (InputFormat.ANNDATA, InputFormat.SPATIALDATA):
        return spots
    slide = _read_slide(context, result, provenance)
    if (column := find_name(slide.annotations, "cell_id")) is None:
        return spots
    cell_ids = to_string_index(np.asarray(to_labels(slide.annotations[column]()), object))
    return cell_ids[align_spots(slide.spots, spots, slide.source_name)]


def _read_slide(context: RunContext, result: Result, provenance: Provenance) -> Slide:
    """Read the slide of the upstream fit or, for an external table of proportions, the slide in the config."""
    if fit := find_upstream_fit(context, result):
        return read_fitted_slide(build_fit_context(context, fit), fit, provenance)
    if context.config.spots.path is None:
        raise UsageError(f"{result.folder}: was computed from an external table. Pass the slide to copy as --spots.")
    slide = context.input_cache.read_slide()
    if slide.counts is None:
        raise DataError(f"{slide.source_name}: has no counts to copy. Pass the slide itself as --spots.")
    provenance.input_files.extend(slide.files)
    return slide
