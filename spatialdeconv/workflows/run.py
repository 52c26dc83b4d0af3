"""`run` on one slide: the steps in sequence, in one process."""

from functools import partial
from pathlib import Path

import numpy as np

from spatialdeconv.config.choices import LastStep
from spatialdeconv.pipeline.cache_key import find_input_files
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.runner import prepare_step, validate_output_early
from spatialdeconv.pipeline.step_spec import ALL_SECTIONS, StepSpec
from spatialdeconv.pipeline.upstream import collect_results
from spatialdeconv.runtime.events import emit_warning
from spatialdeconv.steps.build_graph import GRAPH_STEP, compute_graph, write_graph
from spatialdeconv.steps.classify import CLASSIFY_STEP, is_classified_by_run, run_classify
from spatialdeconv.steps.fit import FIT_STEP, run_fit
from spatialdeconv.steps.report import REPORT_STEP, run_report
from spatialdeconv.steps.residuals import RESIDUALS_STEP, run_residuals
from spatialdeconv.steps.smooth import SMOOTH_STEP, run_smooth
from spatialdeconv.storage.graph_file import remove_other_format
from spatialdeconv.storage.locking import lock_output
from spatialdeconv.storage.managed_file import FIGURES_NAME, PAGE_NAME, is_unmodified_output, validate_output_file
from spatialdeconv.storage.result_directory import STEP_NAMES
from spatialdeconv.workflows.late_inputs import validate_late_inputs

_DIRECTORY_STEPS = {spec.name: spec for spec in (FIT_STEP, SMOOTH_STEP, RESIDUALS_STEP)}


def get_step_names(until: LastStep) -> list[str]:
    """Return the steps up to and including `until` that write a subdirectory of their name."""
    names = list(_DIRECTORY_STEPS)
    return names[: names.index(until) + 1] if until in names else names


def run_slide(context: RunContext, output_directory: Path, until: LastStep = "report") -> None:
    """Run every step up to `until` that is not up to date. Inputs and outputs are validated before the fit starts."""
    config, step_names = context.config, get_step_names(until)
    config.get_reference()  # this and the next call raise UsageError if the input is not configured
    config.get_slide()
    graph_path, page_path = output_directory / f"graph.{config.format}", output_directory / PAGE_NAME
    input_files = find_input_files(StepSpec("run", ALL_SECTIONS, uses_all_variants=True), context)
    for name in step_names:
        validate_output_early(_DIRECTORY_STEPS[name], context, output_directory / name, input_files)
    if "residuals" in step_names and config.classify.in_run:
        validate_output_early(CLASSIFY_STEP, context, output_directory / "classify", input_files)
    if until == "report":
        validate_output_file(page_path, input_files, config.force)
        validate_output_early(REPORT_STEP, context, output_directory / FIGURES_NAME, input_files)
    with lock_output(graph_path):
        # Nothing is written until the inputs of both the graph and the fit have been validated.
        provenance = prepare_step(GRAPH_STEP, context, graph_path)
        graph = compute_graph(provenance) if provenance and (until != "fit" or _has_coordinates(context)) else None
        run_fit(context, output_directory / "fit", partial(validate_late_inputs, context, until))
        if provenance and graph:
            write_graph(provenance, graph_path, graph)
        if graph_path.exists():
            remove_other_format(graph_path, input_files)
    if "smooth" in step_names:
        run_smooth(context, output_directory / "fit", graph_path, output_directory / "smooth")
    if "residuals" in step_names:
        if is_classified_by_run(context, output_directory / "fit"):
            run_classify(context, output_directory / "fit", output_directory / "classify", graph_path)
        run_residuals(context, output_directory / "smooth", output_directory / "residuals")
    # An existing report is regenerated, because it would otherwise show results that have been replaced.
    if until == "report" or (page_path.is_file() and is_unmodified_output(page_path)):
        run_report(context, output_directory)
    elif any((output_directory / name).is_dir() for name in STEP_NAMES if name not in step_names):
        for notice in collect_results(context, output_directory).notices:
            emit_warning(f"{output_directory}: {notice}")


def _has_coordinates(context: RunContext) -> bool:
    """Return whether at least two spots have coordinates, which a graph requires."""
    coordinates = context.input_cache.read_slide().coordinates
    return coordinates is not None and int(np.isfinite(coordinates[:, 0]).sum()) > 1
