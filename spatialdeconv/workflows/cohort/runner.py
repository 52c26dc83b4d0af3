"""Commands on a cohort: the shared inputs, then one task per sample, then the combined results."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from spatialdeconv.config.choices import LastStep
from spatialdeconv.config.cohort import SHARED_DIRECTORY_NAME
from spatialdeconv.config.schema import Config
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.executors.factory import open_executor
from spatialdeconv.pipeline.runner import validate_output_early
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.readers.annotation_tables import read_regions
from spatialdeconv.storage.result_directory import Result
from spatialdeconv.workflows.cohort.aggregation import COMBINE_STEP, combine_samples
from spatialdeconv.workflows.cohort.sample_sheet import read_sample_configs, select_sample
from spatialdeconv.workflows.cohort.shared_inputs import prepare_shared_inputs
from spatialdeconv.workflows.cohort.shared_warnings import suppress_repeated_warnings
from spatialdeconv.workflows.run import get_step_names, run_slide

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CohortWorkflow:
    """What one command does with a cohort. The functions are picklable, because they run as tasks.

    Attributes
    ----------
    run_sample
        Takes the context and the output directory of one sample.
    step_names, has_report
        The subdirectories that `run_sample` writes, and whether it writes a report.
    combine_step, combine
        The last step, and its function, which has the parameters of `combine_samples`.
    is_sweep
        Passed to `prepare_shared_inputs`.
    """

    run_sample: Callable[[RunContext, Path], None]
    step_names: list[str]
    combine_step: StepSpec
    combine: Callable[[RunContext, list[dict[str, Any]], Path], None]
    has_report: bool = False
    is_sweep: bool = False


def run_cohort(
    context: RunContext, output_directory: Path, until: LastStep = "report", sample_selector: str | int | None = None
) -> None:
    """Run every step up to `until` on each sample, and combine the results. See `run_workflow`."""
    run_sample, has_report = partial(_run_steps, until=until), until == "report"
    workflow = CohortWorkflow(run_sample, get_step_names(until), COMBINE_STEP, combine_samples, has_report)
    run_workflow(workflow, context, output_directory, sample_selector)


def run_workflow(
    workflow: CohortWorkflow, context: RunContext, output_directory: Path, sample_selector: str | int | None
) -> None:
    """Run `workflow` on the samples of the config.

    Parameters
    ----------
    sample_selector
        The name or 1-based index of the only sample to run. It runs in this process, and nothing is combined.

    Raises
    ------
    DataError
        If any sample failed, after all others have finished.
    """
    config, command, output_directory = context.config, context.command, Path(os.path.abspath(output_directory))
    config.get_reference()  # raises if there is none
    samples, configs = read_sample_configs(config)
    selected_name = None if sample_selector is None else select_sample(list(configs), sample_selector)
    sheet_files = [config.samples] if isinstance(config.samples, Path) else []
    validate_output_early(workflow.combine_step, context, output_directory, sheet_files)
    # Otherwise --force would recompute the shared inputs in every job of an array.
    config = config.model_copy(update={"samples": None, "force": config.force and selected_name is None})
    slides = {name: sample_config.spots for name, sample_config in configs.items()}
    shared_arguments = (config, command, slides, output_directory / SHARED_DIRECTORY_NAME, workflow.is_sweep)
    if selected_name is not None:
        shared_sections, errors = prepare_shared_inputs(*shared_arguments)
        if selected_name in errors:
            raise DataError(f"sample {selected_name}: {errors[selected_name]}")
        sample_config = configs[selected_name].model_copy(update=shared_sections)
        return _run_sample(workflow, sample_config, command, output_directory / selected_name)

    # The first and last stages are tasks too, because this process often runs on a login node.
    with open_executor(config) as executor, suppress_repeated_warnings(slide.path for slide in slides.values()):
        shared_sections, errors = next(executor.run_tasks(prepare_shared_inputs, [shared_arguments])).get_value()
        for name, message in errors.items():
            logger.error("sample %s: %s", name, message)
        names = [name for name in configs if name not in errors]
        tasks = [
            (workflow, configs[name].model_copy(update=shared_sections), command, output_directory / name)
            for name in names
        ]
        for n_finished, result in enumerate(executor.run_tasks(_run_sample, tasks), 1):
            if result.error is None:
                logger.info("sample %s: done (%d of %d).", names[result.index], n_finished, len(names))
            else:
                errors[names[result.index]] = str(result.error)
                logger.error("sample %s: %s", names[result.index], result.error)
        entries: list[dict[str, Any]] = []
        for sample in samples:
            entries.append({"name": sample.name, "annotations": sample.annotations, "error": errors.get(sample.name)})
            if sample.name not in errors:
                directories = {step: output_directory / sample.name / step for step in workflow.step_names}
                regions = configs[sample.name].find_region_table()
                entries[-1].update(directories=directories, regions=regions, has_report=workflow.has_report)
        combine_arguments = (RunContext(config, command=command), entries, output_directory)
        next(executor.run_tasks(workflow.combine, [combine_arguments])).get_value()
    if errors:
        raise DataError(
            f"{len(errors)} of {len(samples)} samples failed: {format_name_list(errors, 20)}. The errors are above and "
            f"in {output_directory / f'status.{config.format}'}. Running the command again skips the finished steps."
        )


def _run_sample(workflow: CohortWorkflow, config: Config, command: tuple[str, ...], sample_directory: Path) -> None:
    logger.info("sample %s: starting.", sample_directory.name)
    workflow.run_sample(RunContext(config, command=command), sample_directory)


def _run_steps(context: RunContext, sample_directory: Path, until: LastStep) -> None:
    run_slide(context, sample_directory, until)
    if (region_table := context.config.find_region_table()) is not None:
        # An invalid table must fail this sample, not the aggregation of all samples.
        read_regions(*region_table, Result.open(sample_directory / "fit").spots())
