"""The `residuals` step: resolves the slide and the reference of some proportions, and writes their diagnostics."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis.residual_inputs import ResidualInputs
from spatialdeconv.analysis.residuals import RESIDUAL_TABLES, ResidualResult, compute_residuals
from spatialdeconv.analysis.results import ModelInputs, ProportionEstimate
from spatialdeconv.config.base import ConfigSection
from spatialdeconv.config.inputs import GeneSettings, ReferenceSource
from spatialdeconv.datatypes.containers import Graph, Slide
from spatialdeconv.errors import DataError, NonCountDataError, UsageError
from spatialdeconv.pipeline import upstream
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.runner import run_step
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.pipeline.upstream import InputStatus, check_input
from spatialdeconv.preprocessing.gene_matching import GeneMatch
from spatialdeconv.preprocessing.spot_matching import align_spots
from spatialdeconv.readers.annotation_tables import read_gene_weights, read_regions
from spatialdeconv.readers.proportions import read_proportions
from spatialdeconv.runtime.events import emit_warning, time_phase
from spatialdeconv.storage.result_directory import Result
from spatialdeconv.storage.run_record import RUN_RECORD_NAME

_CONFIG_SECTIONS = ("spots", "references", "genes", "fit", "residuals", "format", "seed")
RESIDUALS_STEP = StepSpec("residuals", _CONFIG_SECTIONS, RESIDUAL_TABLES)


def run_residuals(context: RunContext, source: Path, output_directory: Path, graph: Path | None = None) -> None:
    """Write the diagnostics of `source`: a result of `fit` or `smooth`, or a table of proportions.

    `graph` is an edge list for Moran's I and for pooling low-depth spots. It defaults to that of a `smooth` result.
    """

    def compute_result(provenance: Provenance) -> ResidualResult:
        with time_phase("read"):
            inputs = _read_inputs(provenance, source.parent if source.name == RUN_RECORD_NAME else source, graph)
        return compute_residuals(inputs, context.config.residuals, seed=context.config.seed)

    run_step(RESIDUALS_STEP, context, output_directory, compute_result, {"source": source, "graph": graph})


def _read_inputs(provenance: Provenance, source: Path, graph_path: Path | None) -> ResidualInputs:
    """Read the proportions with their model, and the optional graph, regions and atlas."""
    context, settings, regions, atlas = provenance.context, provenance.context.config.residuals, None, None
    result = Result.open(source, "fit", "smooth") if source.is_dir() else None
    fit = result and upstream.find_upstream_fit(context, result)
    if result is None:
        estimate = ProportionEstimate(str(source), *read_proportions(source))
        provenance.add_input("proportions", [source])
    else:
        estimate = ProportionEstimate(str(source), result.spots(), result.types(), result.matrix("proportions"))
        provenance.add_result(result.run_record.step, result)
    if fit is None:
        inputs = _read_external_inputs(provenance, estimate)
    else:
        context = upstream.build_fit_context(context, fit)
        inputs = _read_fit_inputs(context, provenance, fit, estimate)
    graph = _read_graph(provenance, graph_path, result, inputs.slide.spots)
    if settings.regions is not None:
        provenance.add_input("regions", [settings.regions])
        regions = read_regions(settings.regions, settings.region_column, inputs.slide.spots, inputs.slide)
    elif settings.region_column is not None:
        slide_path = Path(inputs.slide.source_name)
        regions = read_regions(slide_path, settings.region_column, inputs.slide.spots, inputs.slide)
    if settings.atlas is not None:
        atlas_source = ReferenceSource(path=settings.atlas, label=settings.atlas_label)
        atlas = context.input_cache.read_reference(atlas_source)
        provenance.add_input("atlas", atlas.files, atlas_source)
    return replace(inputs, graph=graph, regions=regions, atlas=atlas, ignore_case=context.config.genes.ignore_case)


def _read_external_inputs(provenance: Provenance, estimate: ProportionEstimate) -> ResidualInputs:
    """Read the configured slide and reference for proportions that do not come from a fit."""
    context, cache, source_name = provenance.context, provenance.context.input_cache, estimate.source_name
    if context.config.spots.path is None or not context.config.has_reference():
        raise UsageError(f"{source_name}: does not record its slide and reference. Pass both --spots and -r.")
    try:
        slide = cache.read_slide()
        provenance.add_input("spots", slide.files, context.config.get_slide())
        rows = align_spots(estimate.spots, slide.spots, source_name)
        if n_missing := np.sum(rows < 0):
            emit_warning(f"{source_name}: has no row for {n_missing} slide spots; their status is `no_estimate`.")
        proportions = np.where(rows[:, None] >= 0, estimate.proportions[rows], np.nan)
        reference = cache.read_reference()
        provenance.add_input("reference", reference.files, context.config.get_reference())
        estimate = replace(estimate, spots=slide.spots, proportions=proportions)
        return _build_uncorrected_inputs(context, provenance, slide, cache.match_genes(slide, reference), estimate)
    except NonCountDataError as error:
        raise NonCountDataError(f"{error} To evaluate the values as given, add --model least-squares.") from error


def _build_uncorrected_inputs(
    context: RunContext, provenance: Provenance, slide: Slide, match: GeneMatch, estimate: ProportionEstimate
) -> ResidualInputs:
    """Read the optional gene weights, and evaluate `estimate` against the reference as given."""
    gene_weights = None
    if (path := context.config.fit.gene_weights) is not None:
        provenance.add_input("gene_weights", [path])
        gene_weights = read_gene_weights(path, match.names, match.reference.genes["id"])
    model_inputs = ModelInputs(slide, match, context.input_cache.read_counts, gene_weights)
    return ResidualInputs.from_reference(model_inputs, context.config.fit.model, estimate)


def _read_fit_inputs(
    fit_context: RunContext, provenance: Provenance, fit: Result, estimate: ProportionEstimate
) -> ResidualInputs:
    """Read the inputs as `fit` did, with its model unless the user selected a different reference."""
    context, record, source_name = provenance.context, fit.run_record, estimate.source_name
    if "fit.model" in context.overrides and context.config.fit.model != record.fit_model:
        raise UsageError(f"{source_name}: was fitted with another --model. To change it, pass the proportions table.")
    slide = upstream.read_fitted_slide(fit_context, fit, provenance)
    reference_source = _resolve_reference_source(fit_context, fit)
    reference = fit_context.input_cache.read_reference(reference_source)
    genes = fit.source("genes", GeneSettings) if "genes" in record.inputs else GeneSettings(**record.config["genes"])
    _reject_ineffective_overrides(context, source_name, "spots.", fit_context.config.spots, slide.metadata)
    _reject_ineffective_overrides(context, source_name, "references.*.", reference_source, reference.metadata)
    _reject_ineffective_overrides(context, source_name, "genes.", genes, {})
    provenance.add_input("reference", reference.files, reference_source)
    match = fit_context.input_cache.match_genes(slide, reference, genes)
    if check_input(context, fit, "reference", reference.files) is not InputStatus.CURRENT:
        emit_warning(
            f"{reference.source_name}: is not the reference that {fit.folder} was fitted with. The proportions are "
            "evaluated against it as given, without refitting and without the corrections of the fit."
        )
        return _build_uncorrected_inputs(fit_context, provenance, slide, match, estimate)
    if reference.types != fit.types() or not match.names.equals(pd.Index(fit.table("profiles", ["gene"])["gene"])):
        raise DataError(f"{reference.source_name}: its types or genes differ from those in {fit.folder}. Rerun `fit`.")
    if "fit.gene_weights" in context.overrides and "gene_weights" not in record.inputs:
        raise UsageError(f"{source_name}: was fitted without --gene-weights. To use them, pass its proportions table.")
    counts = upstream.read_fitted_counts(fit_context, fit, provenance).counts if record.fit_model == "counts" else None
    gene_table = fit.table("genes").query("shared").drop_duplicates("gene").set_index("gene").loc[match.names]
    factors = gene_table["platform_factor"].to_numpy(float) if "platform_factor" in gene_table else None
    type_columns = fit.table("types").filter(like="moved_by").to_dict("series") if fit.has("types") else {}
    data = source_name, slide, match, estimate.proportions
    return ResidualInputs(*data, record.fit_model, upstream.read_model(fit), counts, True, factors, type_columns)


def _reject_ineffective_overrides(
    context: RunContext, source_name: str, prefix: str, recorded: ConfigSection, detected: Mapping[str, Any]
) -> None:
    """Reject overrides under `prefix` that differ from both the fit's setting and the value its reader detected."""
    config, baseline = context.config, next(iter(context.config.references.values()), None)
    section = {"spots.": config.spots, "genes.": config.genes}.get(prefix, baseline)
    for key in sorted({name.removeprefix(prefix) for name in context.overrides if name.startswith(prefix)} - {"path"}):
        requested, actual = getattr(section, key), getattr(recorded, key)
        if isinstance(requested, Path) and isinstance(actual, Path):
            requested, actual = context.checksums.compute([requested]), context.checksums.compute([actual])
        if requested not in (actual, detected.get("slot" if key == "layer" else key)):
            raise UsageError(
                f"{source_name}: was not fitted with `{key}` = {getattr(section, key)}, and its inputs are read with "
                "the settings of the fit. Remove that option, rerun `fit` with it, or pass the proportions table."
            )


def _resolve_reference_source(context: RunContext, fit: Result) -> ReferenceSource:
    """Return the reference of `fit` at its current location, unless the user selected a different one."""
    recorded, files = fit.source("reference", ReferenceSource), fit.locate_input_files("reference")
    missing_files = [file for file in files if not file.exists()]
    if "references.*.path" in context.overrides or (missing_files and context.config.has_reference()):
        requested = context.config.get_reference()
        files = [path for path in (requested.path, *files[1:]) if path is not None]
        if all(map(Path.is_file, files)) and check_input(context, fit, "reference", files) is InputStatus.CURRENT:
            return _replace_base_path(recorded, requested.path)
        return requested
    if missing_files:
        raise DataError(f"{missing_files[0]}: the reference of {fit.folder} is missing. If it moved, pass it as -r.")
    reference = context.input_cache.read_reference(recorded)
    if check_input(context, fit, "reference", reference.files) is not InputStatus.CURRENT:
        raise DataError(
            f"{files[0]}: has changed since {fit.folder} was fitted. Rerun `fit`, or pass it as -r to evaluate the "
            "existing proportions against it."
        )
    return recorded


def _replace_base_path(source: ReferenceSource, path: Path | None) -> ReferenceSource:
    """Set the path of the innermost `base` of `source`."""
    if isinstance(source.base, ReferenceSource):
        return source.model_copy(update={"base": _replace_base_path(source.base, path)})
    return source.model_copy(update={"path": path})


def _read_graph(provenance: Provenance, path: Path | None, result: Result | None, spots: pd.Index) -> Graph | None:
    """Read the graph at `path`, or else the one that `result` was smoothed with, if it is unchanged."""
    if path is None:
        if result is None or "graph" not in result.run_record.inputs:
            return None
        path = result.locate_input_files("graph")[0]
        if check_input(provenance.context, result, "graph") is not InputStatus.CURRENT:
            emit_warning(f"{path}: is missing or has changed since `smooth`, so Moran's I is omitted. Pass one as -g.")
            return None
    provenance.add_input("graph", [path])
    return provenance.context.input_cache.read_graph(path, spots)
