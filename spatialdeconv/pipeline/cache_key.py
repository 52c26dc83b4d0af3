"""The settings, arguments and files that determine a step's output, found without parsing any data."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from spatialdeconv import __version__
from spatialdeconv.config.inputs import SpotsSource
from spatialdeconv.config.schema import Config
from spatialdeconv.errors import DataError
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.step_spec import EXECUTION_ONLY_SETTINGS, StepSpec
from spatialdeconv.readers.array_store import is_zarr_store
from spatialdeconv.readers.discovery import list_input_files
from spatialdeconv.storage.checksums import compute_code_checksum, compute_text_checksum
from spatialdeconv.storage.manifest import find_managed_files
from spatialdeconv.storage.result_directory import Result
from spatialdeconv.storage.run_record import RUN_RECORD_NAME, CacheKeyRecord, RunRecord, find_run_record

# Sections that a later step inherits from the fit, each with the config key whose flag overrides that.
_INHERITED_SECTIONS = {"spots": "spots.path", "references": "references.*.path"}
# These differ between two runs with identical results, so they do not invalidate later steps.
_VOLATILE_RECORD_KEYS = {"command", "started", "timings", "threads", "depends_on"}
_MAX_UPSTREAM_DEPTH = 3


class StepCacheKey:
    """The dependencies of one invocation of a step.

    Parameters
    ----------
    spec, context
        The step and its config.
    base_directory
        Recorded paths are relative to this directory.
    arguments
        The step's other parameters. A path to a result stands for its files and for the inputs of that result.

    Attributes
    ----------
    input_files
        The files that the step will read.
    upstream_files
        The inputs of the results among `arguments`.
    """

    def __init__(self, spec: StepSpec, context: RunContext, base_directory: Path, arguments: Mapping[str, Any]) -> None:
        self._base_directory = Path(os.path.abspath(base_directory))
        self._checksums = context.checksums
        self.input_files: list[Path] = []
        self.upstream_files: list[Path] = []
        settings = _select_settings(spec, context.config)
        for path in [path for path, section in _iter_paths(arguments) if section is None]:
            results = list(_iter_upstream_results(path.parent if path.name == RUN_RECORD_NAME else path))
            if not results:
                self.input_files.append(path)
            for result in results:
                self._add_result(result, settings)
        for path, section in _iter_paths([settings, arguments]):
            if section is not None:
                slide_source = section if isinstance(section, SpotsSource) and path == section.path else None
                self.input_files += list_input_files(path, slide_source)
        flags = [flag for key, flag in _INHERITED_SECTIONS.items() if key in settings and flag in context.overrides]
        self._record = CacheKeyRecord(
            version=__version__,
            code=compute_code_checksum(),
            settings=_to_json_value(settings, self._base_directory),
            arguments=_to_json_value(arguments, self._base_directory),
            flags=flags if self.upstream_files else [],
            files={},
        )

    def _add_result(self, result: Result, settings: dict[str, Any]) -> None:
        """Add a result's files, and drop settings that repeat a fit's, so that `run` and single commands agree."""
        self.input_files += [result.folder / name for name in sorted(find_managed_files(result.folder))]
        self.upstream_files += [file for name in result.run_record.inputs for file in result.locate_input_files(name)]
        if recorded_key := result.run_record.depends_on:
            self._checksums.import_entries(recorded_key.stamps)
            if result.run_record.step == "fit":
                for key in _INHERITED_SECTIONS.keys() & settings:
                    if _to_json_value(settings[key], result.folder) == recorded_key.settings.get(key):
                        del settings[key]

    def add_files(self, files: Iterable[Path]) -> None:
        """Record the checksum of each file that is not yet part of the key."""
        for file in files:
            self._record.files.setdefault(os.path.relpath(file, self._base_directory), self._find_checksum(file))

    def _find_checksum(self, file: Path) -> str | None:
        """Return the checksum of a file, or None if it is unreadable; a run.json counts without its volatile keys."""
        if file.name == RUN_RECORD_NAME and (record := find_run_record(file)):
            content = record.model_dump(exclude=_VOLATILE_RECORD_KEYS)
            content["config"] = {
                key: value for key, value in record.config.items() if key not in EXECUTION_ONLY_SETTINGS
            }
            return compute_text_checksum(json.dumps(content, sort_keys=True))
        with suppress(OSError):
            if file.is_file() or is_zarr_store(file):
                return self._checksums.compute([file])
        return None

    def find_rerun_reason(self, record: RunRecord | None) -> str | None:
        """Return why the result with the run record `record` is out of date, or None if it is up to date."""
        if record is None or record.depends_on is None:
            return "there is no complete result"
        previous, current = record.depends_on, self._record
        if (previous.version, previous.code) != (current.version, current.code):
            return "spatialdeconv has changed"
        for old_values, new_values in ((previous.settings, current.settings), (previous.arguments, current.arguments)):
            for key in sorted({*old_values, *new_values}):
                # Compared as text, because key order is significant: the first reference is the baseline.
                if json.dumps(old_values.get(key)) != json.dumps(new_values.get(key)):
                    return f"`{key}` has changed"
        if previous.flags != current.flags:
            return "different flags override the inputs of the fit"
        if new_names := sorted(current.files.keys() - previous.files.keys()):
            return f"{os.path.normpath(self._base_directory / new_names[0])} is new"
        for name, checksum in (previous.files | record.outputs).items():
            file = Path(os.path.normpath(self._base_directory / name))
            if self._find_checksum(file) != checksum:
                return f"{file} {'has changed' if file.exists() else 'is missing'}"
        return None

    def to_record(self) -> CacheKeyRecord:
        """Return the value of `depends_on` in `run.json`."""
        return self._record.model_copy(
            update={"stamps": self._checksums.export_entries(set(self._record.files.values()))}
        )


def find_input_files(spec: StepSpec, context: RunContext) -> list[Path]:
    """Return the files that the readers would select for the paths in the step's settings."""
    return StepCacheKey(spec, context, Path(), {}).input_files


def _select_settings(spec: StepSpec, config: Config) -> dict[str, Any]:
    """Select the step's config sections, omitting those that have their default value."""
    settings = {
        field.alias or name: getattr(config, name)
        for name, field in Config.model_fields.items()
        if getattr(config, name) != field.get_default(call_default_factory=True)
    }
    if not spec.uses_all_variants:
        settings["references"] = config.get_reference() if config.has_reference() else None
        settings["graphs"] = config.get_graph() if config.get_graph().model_dump(exclude_defaults=True) else None
    return {key: value for key, value in settings.items() if key in spec.config_sections and value is not None}


def _iter_upstream_results(directory: Path, depth: int = 0) -> Iterator[Result]:
    """Yield the result in `directory`, if any, and recursively the results that it was computed from."""
    try:
        result = Result.open(directory)
    except DataError:  # the step reports an invalid result
        return
    yield result
    for entry in result.run_record.inputs.values():
        if entry.directory and depth < _MAX_UPSTREAM_DEPTH:
            yield from _iter_upstream_results(result.locate(entry.directory), depth + 1)


def _iter_paths(value: Any, section: BaseModel | None = None) -> Iterator[tuple[Path, BaseModel | None]]:
    """Yield every path nested in `value`, with the innermost config section that contains it."""
    if isinstance(value, Path):
        yield value, section
    elif isinstance(value, BaseModel):
        yield from _iter_paths(dict(value), value)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_paths(item, section)


def _to_json_value(value: Any, base_directory: Path) -> Any:
    """Convert `value` to the form in which it reads back from JSON, with relative paths."""
    if isinstance(value, BaseModel):
        value = value.model_dump(by_alias=True, exclude_defaults=True)
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item, base_directory) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item, base_directory) for item in value]
    if isinstance(value, Path):
        return os.path.relpath(value, base_directory)
    return value if isinstance(value, str | int | float | None) else repr(value)
