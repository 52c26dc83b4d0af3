"""The `sweep` step: fit the variants as resumable, distributable tasks, and write their comparison."""

import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from spatialdeconv.analysis.sweep import SweepInputs, VariantResult, fit_variants, restrict_to_common_genes
from spatialdeconv.analysis.sweep_tables import SweepResult, compare_variants
from spatialdeconv.config.graph import GraphSettings
from spatialdeconv.config.loader import DEFAULT_NAME
from spatialdeconv.config.schema import Config
from spatialdeconv.datatypes.table_specs import SWEEP_TABLES
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.executors.factory import run_tasks
from spatialdeconv.pipeline.graph_inputs import build_slide_graph
from spatialdeconv.pipeline.model_inputs import build_model_inputs
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.runner import run_step
from spatialdeconv.pipeline.step_spec import ALL_SECTIONS, StepSpec
from spatialdeconv.readers.annotation_tables import read_regions
from spatialdeconv.runtime.events import collect_events, emit_warning, time_phase
from spatialdeconv.storage.atomic import stage_file
from spatialdeconv.storage.checksums import compute_code_checksum, compute_text_checksum
from spatialdeconv.storage.locking import lock_output
from spatialdeconv.sweep.variants import Variant

logger = logging.getLogger(__name__)

SWEEP_STEP = StepSpec("sweep", ALL_SECTIONS, SWEEP_TABLES, uses_all_variants=True)

# At most one entry, keyed by checkpoint directory, so that a worker reads the inputs once for all its tasks.
_cached_inputs: dict[Path, SweepInputs] = {}


@dataclass(frozen=True)
class _Checkpoints:
    """The results of `variants`, stored as one .npz file each in `directory`."""

    directory: Path
    variants: Sequence[Variant]

    def get_path(self, variant: Variant) -> Path:
        return self.directory / f"{variant.name}.npz"

    def __iter__(self) -> Iterator[VariantResult]:
        for variant in self.variants:
            with np.load(self.get_path(variant)) as stored:
                arrays = stored["proportions"], stored["type_indices"], stored["independent_residuals"]
                yield VariantResult(variant, *arrays, json.loads(stored["measures"].item()))


def run_sweep(context: RunContext, output_directory: Path) -> None:
    """Run the config's sweep, unless `output_directory` is up to date. An interrupted sweep resumes."""
    config, absolute_path = context.config, Path(os.path.abspath(output_directory))
    checkpoint_prefix = f".{absolute_path.name}-unfinished"

    def compute_result(provenance: Provenance) -> SweepResult:
        with time_phase("read"):
            inputs, regions = _read_sweep_inputs(provenance), None
            if (region_table := config.find_region_table()) is not None:
                provenance.add_input("regions", [region_table[0]])
                regions = read_regions(*region_table, inputs.model_inputs.slide.spots, inputs.model_inputs.slide)
        directory = absolute_path.with_name(f"{checkpoint_prefix}-{_compute_checkpoint_key(provenance)}")
        # The inner event logs keep the phases of the individual fits out of run.json.
        with time_phase("fit"), collect_events():
            checkpoints = _Checkpoints(directory, inputs.list_variants())
            _fit_pending_variants(config, inputs, checkpoints)
        with time_phase("compare"), collect_events():
            return compare_variants(inputs, checkpoints, regions)

    with lock_output(output_directory):
        if run_step(SWEEP_STEP, context, output_directory, compute_result) is not None:
            for path in absolute_path.parent.iterdir():
                if path.name.rpartition("-")[0] == checkpoint_prefix:
                    shutil.rmtree(path, ignore_errors=True)


def _read_sweep_inputs(provenance: Provenance) -> SweepInputs:
    """Read the slide and all references, build all graphs, and record them in `provenance`."""
    config, cache = provenance.context.config, provenance.context.input_cache
    slide = cache.read_slide()
    provenance.add_input("spots", slide.files, config.get_slide())
    config.get_reference()  # raises UsageError if there is none
    matches: dict = {}
    for name in config.references:
        source = config.get_reference(name)
        reference = cache.read_reference(source)
        provenance.add_input(f"references.{name}" if matches else "reference", reference.files, source)
        matches[name] = cache.match_genes(slide, reference)
    match, references = restrict_to_common_genes(matches)
    graphs = {}
    if slide.coordinates is None or len(slide.spots) == 1:
        emit_warning(f"{slide.source_name}: has no neighboring spots, so λ and the graph are not varied.")
    else:
        for name, settings in (config.graphs or {DEFAULT_NAME: GraphSettings()}).items():
            graphs[name] = build_slide_graph(provenance.context, settings, provenance, f"graphs.{name}.").graph
            provenance.metadata.setdefault("graphs", {})[name] = provenance.metadata.pop("graph")
    sections = config.fit, config.smooth, config.lambda_, config.sweep
    return SweepInputs(build_model_inputs(provenance, slide, match), references, graphs, *sections, config.seed)


def _compute_checkpoint_key(provenance: Provenance) -> str:
    """Hash the code, inputs and settings that a variant depends on."""
    checksums = {name: record.checksum for name, record in provenance.inputs.items()}
    settings = provenance.context.config.model_dump(mode="json", exclude={"threads", "format", "cluster", "force"})
    return compute_text_checksum(json.dumps([compute_code_checksum(), checksums, settings]))[-16:]


def _fit_pending_variants(config: Config, inputs: SweepInputs, checkpoints: _Checkpoints) -> None:
    """Run one task per independent fit for the variants that have no checkpoint."""
    pending = [variant for variant in checkpoints.variants if not checkpoints.get_path(variant).exists()]
    if n_fitted := len(checkpoints.variants) - len(pending):
        logger.info("sweep: resuming, with %d of %d variants already fitted.", n_fitted, len(checkpoints.variants))
    groups = itertools.groupby(pending, lambda variant: (variant.reference, variant.corrections))
    task_arguments = [(config, replace(checkpoints, variants=list(group))) for _, group in groups]
    _cached_inputs[checkpoints.directory] = inputs
    try:
        for task_result in run_tasks(_write_checkpoints, task_arguments, config):
            task_result.get_value()
    finally:
        _cached_inputs.clear()


def _write_checkpoints(config: Config, checkpoints: _Checkpoints) -> None:
    """Fit and store `checkpoints.variants`, possibly on a remote worker."""
    if checkpoints.directory not in _cached_inputs:
        _cached_inputs.clear()
        _cached_inputs[checkpoints.directory] = _read_sweep_inputs(Provenance(RunContext(config), "sweep", Path()))
    for result in fit_variants(_cached_inputs[checkpoints.directory], checkpoints.variants):
        variant = result.variant
        arrays = {name: getattr(result, name) for name in ("proportions", "type_indices", "independent_residuals")}
        with stage_file(checkpoints.get_path(variant)) as staged_path:
            np.savez(staged_path, measures=json.dumps(result.measures, default=np.generic.item), **arrays)
        description = f"reference {variant.reference}, graph {variant.graph}, λ = {variant.penalty_weight:g}"
        logger.info("sweep: fitted %s (%s, corrections: %s).", variant.name, description, variant.corrections)
