"""Locates the results and inputs of previous steps, and detects when they have moved or changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis.results import CellTypeMetadata
from spatialdeconv.config.inputs import DEFAULT_LABEL_COLUMN, SpotsSource
from spatialdeconv.datatypes.containers import Graph, Slide
from spatialdeconv.datatypes.names import to_arrow_strings
from spatialdeconv.errors import DataError
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.preprocessing.counts import assign_samples
from spatialdeconv.preprocessing.gene_matching import hash_shared_genes
from spatialdeconv.runtime.events import emit_warning
from spatialdeconv.storage.graph_file import read_graph_record
from spatialdeconv.storage.result_directory import STEP_NAMES, Result, ResultSet

_EDGE_LENGTH_TOLERANCE = 0.25  # relative; allows for rounded coordinates


class InputStatus(Enum):
    """The state of an input relative to the checksum in a run record."""

    CURRENT = auto()
    CHANGED = auto()
    MISSING = auto()


@dataclass(frozen=True)
class FittedCounts:
    """The counts and the model of a count fit, on its shared genes."""

    counts: SparseCounts
    model: CountModel
    genes: pd.Index
    gene_hashes: np.ndarray  # (n_genes,) uint64, for count splitting


def check_input(context: RunContext, result: Result, name: str, files: Sequence[Path] | None = None) -> InputStatus:
    """Compare `files`, by default the recorded ones, with the checksum of the input `name` of `result`."""
    files = result.locate_input_files(name) if files is None else files
    if not all(file.exists() for file in files):
        return InputStatus.MISSING
    is_current = context.checksums.compute(files) == result.run_record.inputs[name].checksum
    return InputStatus.CURRENT if is_current else InputStatus.CHANGED


def warn_on_changed_input(context: RunContext, result: Result, name: str, override_path: Path | None = None) -> None:
    """Warn if the input `name` of `result`, which the current step does not read, is missing or has changed."""
    files = result.locate_input_files(name)
    if override_path is not None and len(files) == 1:
        files = [override_path]
    match check_input(context, result, name, files):
        case InputStatus.MISSING:
            path = next(file for file in files if not file.exists())
            emit_warning(f"{path}: was moved or deleted after {result.folder} was written. Using the recorded values.")
        case InputStatus.CHANGED:
            emit_warning(f"{files[0]}: has changed since {result.folder} was written. Rerun `fit` to use it.")


def find_upstream_fit(context: RunContext, result: Result) -> Result | None:
    """Return the fit that `result` is or was smoothed from, or None if it was smoothed from an external table."""
    if result.run_record.step == "fit":
        return result
    if (entry := result.run_record.inputs.get("fit")) is None or entry.directory is None:
        return None
    fit = Result.open(result.locate(entry.directory), "fit")
    if check_input(context, result, "fit", fit.identifying_files) is not InputStatus.CURRENT:
        raise DataError(f"{fit.folder}: has changed since {result.folder} was computed from it. Rerun `smooth`.")
    return fit


def build_fit_context(context: RunContext, fit: Result) -> RunContext:
    """Return a context that reads inputs as `fit` did, with `spots` at the slide's current location."""
    config, source = context.config, fit.source("spots", SpotsSource)
    if "spots.path" in context.overrides or (config.spots.path and not (source.path and source.path.exists())):
        source = source.model_copy(update=config.spots.model_dump(exclude_defaults=True))
    elif not config.has_reference():  # the orientation of a count table may have been inferred from the reference
        source = source.model_copy(update={"genes_in": fit.run_record.inputs["spots"].metadata.get("genes_in")})
    fit_settings = config.fit.model_copy(update={"model": fit.run_record.fit_model})
    return context.with_config(config.model_copy(update={"spots": source, "fit": fit_settings}))


def read_fitted_slide(fit_context: RunContext, fit: Result, provenance: Provenance) -> Slide:
    """Read the slide of `fit` and verify that it is unchanged. `fit_context` comes from `build_fit_context`."""
    source = fit_context.config.get_slide()
    if not (source.path and source.path.exists()):
        raise DataError(f"{source.path}: the slide of {fit.folder} is missing. If it has moved, pass it as --spots.")
    slide = fit_context.input_cache.read_slide()
    provenance.add_input("spots", slide.files, source)
    if check_input(fit_context, fit, "spots", slide.files) is not InputStatus.CURRENT:
        if source.path == fit.source("spots", SpotsSource).path:
            raise DataError(f"{source.path}: has changed since {fit.folder} was fitted. Rerun `fit`.")
        if not to_arrow_strings(slide.spots).equals(to_arrow_strings(fit.spots())):
            raise _build_mismatch_error(slide, fit, "spots")
    return slide


def map_shared_genes(slide: Slide, fit: Result) -> tuple[pd.Index, np.ndarray]:
    """Return the fit's shared genes, and the index among them (int32, or -1) of each gene of `slide`."""
    shared_genes = pd.Index(fit.table("profiles", ["gene"])["gene"])
    genes = fit.table("genes", ["gene", "slide_id", "shared"]).query("shared")
    slide_indices = pd.Index(slide.genes["id"]).get_indexer(genes["slide_id"])
    if (slide_indices < 0).any():
        raise _build_mismatch_error(slide, fit, "genes")
    columns = np.full(len(slide.genes), -1, np.int32)
    columns[slide_indices] = shared_genes.get_indexer(genes["gene"])
    return shared_genes, columns


def read_fitted_counts(fit_context: RunContext, fit: Result, provenance: Provenance) -> FittedCounts:
    """Read the counts of `fit` and verify their spot totals. `fit_context` comes from `build_fit_context`."""
    slide = read_fitted_slide(fit_context, fit, provenance)
    genes, columns = map_shared_genes(slide, fit)
    counts = fit_context.input_cache.read_counts(columns)
    if not np.allclose(counts.spot_totals, fit.arrow("spots", ["total_counts"])[0].to_numpy(), rtol=1e-6, atol=0):
        raise _build_mismatch_error(slide, fit, "counts")
    model, counts = read_model(fit), assign_samples(counts, slide)
    if model.unexplained_profile is not None:
        fractions = fit.table("spots", ["unexplained"])["unexplained"].fillna(0).to_numpy()
        counts = replace(counts, unexplained_ratios=(fractions / (1 - fractions)).astype(np.float32))
    return FittedCounts(counts, model, genes, hash_shared_genes(slide, columns))


def _build_mismatch_error(slide: Slide, fit: Result, component: str) -> DataError:
    return DataError(
        f"{slide.source_name}: its {component} differ from those that {fit.folder} was fitted on. Rerun `fit`."
    )


def read_model(fit: Result) -> CountModel:
    """Read the count model of `fit`, on its shared genes. For least squares, the profiles and weights are as given."""
    columns = [name for name in ("gene", "shared", "weight", "unexplained_profile") if name in fit.columns("genes")]
    genes = fit.table("genes", columns).query("shared").drop_duplicates("gene").set_index("gene")
    genes = genes.loc[fit.table("profiles", ["gene"])["gene"]]
    unexplained_profile = np.array(genes.get("unexplained_profile", 0), float)
    return CountModel(
        fit.matrix("profiles"),
        np.array(genes["weight"], float),
        unexplained_profile if unexplained_profile.any() else None,
        fit.matrix("sample_factors") if fit.has("sample_factors") else None,
    )


def read_type_metadata(fit: Result | None) -> CellTypeMetadata:
    """Read the classes and RNA per cell from the `types` table of `fit`."""
    table = fit.table("types") if fit and fit.has("types") else pd.DataFrame()
    classes = tuple(table["class"]) if "class" in table else None
    return CellTypeMetadata(classes, table["rna_per_cell"].to_numpy() if "rna_per_cell" in table else None)


def warn_on_graph_mismatch(path: Path, graph: Graph, fit: Result) -> None:
    """Warn if the graph was built from another slide, which loads without error if the barcodes are the same."""
    record = read_graph_record(path)
    if record is None or record.inputs["spots"].checksum == fit.run_record.inputs["spots"].checksum:
        return
    if (n_spots := record.metadata["graph"]["n_spots"]) != graph.n_spots:
        difference = f"{n_spots:,} spots instead of {graph.n_spots:,}"
    elif "x" in fit.columns("spots") and not _has_matching_lengths(graph, fit.table("spots", ["x", "y"]).to_numpy()):
        difference = "different coordinates"
    else:
        return
    emit_warning(
        f"{path}: was built from another slide than {fit.folder}, with {difference}. "
        "Unless that is intended, rerun `build-graph`."
    )


def _has_matching_lengths(graph: Graph, coordinates: np.ndarray) -> bool:
    """Return whether the stored edge lengths are proportional to the distances between `coordinates`."""
    distances = np.linalg.norm(coordinates[graph.source] - coordinates[graph.target], axis=1)
    computed, stored = distances[np.isfinite(distances)], graph.distance[np.isfinite(distances)]
    return np.allclose(computed * stored.sum(), stored * computed.sum(), rtol=_EDGE_LENGTH_TOLERANCE)


def collect_results(context: RunContext, output_directory: Path) -> ResultSet:
    """Open the results in `output_directory`, excluding each one that was not computed from those before it."""
    results = ResultSet(output_directory)
    for step in [step for step in STEP_NAMES if (output_directory / step).is_dir()]:
        try:
            result = Result.open(output_directory / step, step)
        except DataError:
            results.notices.append(f"{step}/ is not a complete result of `{step}`, and is excluded. Rerun `{step}`.")
            continue
        origin = (
            _find_sweep_mismatch(result, results.fit)
            if step == "sweep"
            else _find_stale_origin(context, result, results)
        )
        if origin is None:
            setattr(results, step, result)
        else:
            results.notices.append(f"{step}/ is out of date, and is excluded: it comes from {origin}. Rerun `{step}`.")
    if not results.steps:
        raise DataError(
            f"{output_directory}: contains no complete result. Pass the output directory of `run` or of one sample."
        )
    if results.smooth is None:
        graph_paths = (output_directory / "graph.parquet", output_directory / "graph.tsv")
        results.graph_path = next(filter(Path.is_file, graph_paths), None)
    elif check_input(context, results.smooth, "graph") is InputStatus.CURRENT:
        results.graph_path = results.smooth.locate_input_files("graph")[0]
    else:
        name = results.smooth.locate_input_files("graph")[0].name
        results.notices.append(f"{name} is missing or has changed since `smooth`, and is excluded. Rerun `smooth`.")
    return results


def _find_stale_origin(context: RunContext, result: Result, accepted: ResultSet) -> str | None:
    """Describe what `result` was computed from, if that is not among the `accepted` results."""
    if "cohort" in result.run_record.inputs:
        names = [name for name in result.run_record.inputs if name.partition(".")[0] in ("cohort", "fit")]
        is_current = all(check_input(context, result, name) is InputStatus.CURRENT for name in names)
        return None if is_current else "another run of the cohort"
    for step, noun, upstream in (("fit", "fit", accepted.fit), ("smooth", "smoothing", accepted.smooth)):
        if step not in result.run_record.inputs:
            continue
        if upstream is None:
            return f"a {noun} that is out of date" if (accepted.directory / step).is_dir() or accepted.steps else None
        is_current = check_input(context, result, step, upstream.identifying_files) is InputStatus.CURRENT
        return None if is_current else f"another {noun}"
    return "another table of proportions" if accepted.steps else None


def _find_sweep_mismatch(sweep: Result, fit: Result | None) -> str | None:
    """Describe the input or settings in which the baseline of `sweep` differs from `fit`."""
    if fit is None:
        return None
    for name, noun in (("spots", "slide"), ("reference", "reference"), ("genes", "gene list")):
        if _get_input_identity(sweep, name) != _get_input_identity(fit, name):
            return f"another {noun} than the fit"
    # Paths change when a project is moved, so only their presence is compared.
    sweep_settings, fit_settings = (
        settings | {key: bool(settings.get(key)) for key in ("gene_weights", "shared_model")}
        for settings in (sweep.run_record.config["fit"], fit.run_record.config["fit"])
    )
    return None if sweep_settings == fit_settings else "other settings than the fit"


def _get_input_identity(result: Result, name: str) -> tuple[Any, ...] | None:
    """Return the checksum of an input and the settings that select different data from the same files."""
    if (entry := result.run_record.inputs.get(name)) is None:
        return None
    settings = (entry.source.get(key) for key in ("layer", "bin_size", "drop", "merge", "donor"))
    return entry.checksum, entry.source.get("label", DEFAULT_LABEL_COLUMN), *settings
