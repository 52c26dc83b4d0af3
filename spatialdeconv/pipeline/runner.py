"""Runs a step: lock the output, skip it if it is up to date, compute, write and commit."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from spatialdeconv.errors import DataError
from spatialdeconv.pipeline.cache_key import StepCacheKey
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.runtime.events import emit_warning, time_phase
from spatialdeconv.runtime.threads import map_in_order
from spatialdeconv.storage.locking import lock_output
from spatialdeconv.storage.managed_file import find_current_record, validate_output_file, validate_same_step
from spatialdeconv.storage.manifest import validate_no_input_overwrite, validate_output_directory
from spatialdeconv.storage.run_record import RUN_RECORD_NAME, find_run_record

logger = logging.getLogger(__name__)


def run_step[R](
    spec: StepSpec,
    context: RunContext,
    output_directory: Path,
    compute_result: Callable[[Provenance], R],
    arguments: Mapping[str, Any] | None = None,
    *,
    rerun_reason: str | None = None,
) -> R | None:
    """Run a step that writes a result directory, unless that result is up to date.

    Parameters
    ----------
    spec, context, output_directory
        The step, its config and its output.
    compute_result
        Reads the inputs, adds them to the provenance and computes the result. If it returns an `AnalysisResult`,
        its tables and metadata are written and its summary is logged. Otherwise it writes through the provenance.
    arguments
        The step's parameters that are not in the config. They are part of the cache key.
    rerun_reason
        Rerun even if the cache key matches. Unlike `force`, this does not permit overwriting modified files.

    Returns
    -------
    The return value of `compute_result`, or None if the step was skipped.
    """
    with lock_output(output_directory):
        provenance = prepare_step(spec, context, output_directory, arguments, rerun_reason=rerun_reason)
        if provenance is None:
            return None
        with provenance.stage_result():
            result = compute_result(provenance)
            if not (hasattr(result, "iter_tables") and hasattr(result, "metadata")):
                return result
            with time_phase("write"):
                tables = ((table.name, columns, table.description) for table, columns in result.iter_tables())
                list(map_in_order(lambda table: provenance.write_table(*table), tables))
            provenance.metadata.update(result.metadata)
    if hasattr(result, "format_summary"):
        logger.info("%s: %s Wrote %s", spec.name, result.format_summary(), output_directory)
    return result


def prepare_step(
    spec: StepSpec,
    context: RunContext,
    output_path: Path,
    arguments: Mapping[str, Any] | None = None,
    *,
    rerun_reason: str | None = None,
) -> Provenance | None:
    """Validate the locked `output_path` and return the step's provenance, or None if the output is up to date.

    For an up-to-date output, the warnings are emitted again and the mtime is updated for Make. The parameters are
    those of `run_step`.
    """
    arguments = arguments or {}
    validate_no_input_overwrite([output_path], [value for value in arguments.values() if isinstance(value, Path)])
    base_directory = output_path.parent if spec.writes_single_file else output_path
    cache_key = StepCacheKey(spec, context, base_directory, arguments)
    _validate_output(spec, context, output_path, cache_key.input_files)
    marker_path = output_path if spec.writes_single_file else output_path / RUN_RECORD_NAME
    record = find_current_record(marker_path) if spec.writes_single_file else find_run_record(marker_path)
    if record and record.depends_on:
        context.checksums.import_entries(record.depends_on.stamps)
    cache_key.add_files(cache_key.input_files + cache_key.upstream_files)
    reason = "--force" if context.config.force else rerun_reason or cache_key.find_rerun_reason(record)
    if record is None or reason:
        logger.log(logging.INFO if record else logging.DEBUG, "%s: running again: %s.", spec.name, reason)
        return Provenance(context, spec.name, base_directory, cache_key)
    with suppress(OSError):  # another user's result may be read-only
        os.utime(marker_path)
    logger.info("%s: skipped, since %s is up to date. --force runs it again.", spec.name, output_path)
    for warning in record.warnings:
        emit_warning(warning)
    return None


def validate_output_early(spec: StepSpec, context: RunContext, output_path: Path, input_files: Sequence[Path]) -> None:
    """Validate the output of a later step, taking its lock only if the check fails without it."""
    try:
        _validate_output(spec, context, output_path, input_files)
    except DataError, FileNotFoundError:  # a result that another job is committing can appear inconsistent
        with lock_output(output_path):
            _validate_output(spec, context, output_path, input_files)


def _validate_output(spec: StepSpec, context: RunContext, output_path: Path, input_files: Sequence[Path]) -> None:
    """Reject an output that would replace an input, another step's result, or an unmanaged or modified file."""
    config = context.config
    input_files = [*input_files, context.config_path] if context.config_path else input_files
    if spec.writes_single_file:
        validate_output_file(output_path, input_files, config.force, spec.name)
    else:
        names = [f"{table.name}.{config.format}" for table in spec.tables if not table.is_optional]
        validate_output_directory(output_path, names, input_files, config.force, context.checksums)
        validate_same_step(output_path, find_run_record(output_path / RUN_RECORD_NAME), spec.name)
