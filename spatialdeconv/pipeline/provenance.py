"""Collects the inputs, warnings, timings and tables of a running step, and builds its run record."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from spatialdeconv import __version__
from spatialdeconv.config.base import ConfigSection
from spatialdeconv.config.inputs import GeneSettings
from spatialdeconv.datatypes.table_specs import Columns
from spatialdeconv.errors import DataError
from spatialdeconv.pipeline.cache_key import StepCacheKey
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.runtime.events import EventLog, collect_events
from spatialdeconv.runtime.threads import get_thread_count
from spatialdeconv.storage.atomic import stage_directory
from spatialdeconv.storage.managed_file import write_recorded_table
from spatialdeconv.storage.manifest import list_relative_files
from spatialdeconv.storage.result_directory import Result
from spatialdeconv.storage.run_record import FORMAT_VERSION, RUN_RECORD_NAME, InputRecord, RunRecord, TableRecord
from spatialdeconv.storage.tables import write_table


class Provenance:
    """The builder of one step's run record, and the writer of its output.

    Attributes
    ----------
    metadata
        The step-specific top-level keys of `run.json`.
    input_files
        Files that the output must not overwrite.
    staging_directory
        Within `stage_result`, the directory for files other than tables.
    is_complete
        If set to False, the result is committed without `run.json`, so that it is not up to date.
    """

    staging_directory: Path

    def __init__(
        self, context: RunContext, step_name: str, output_directory: Path, cache_key: StepCacheKey | None = None
    ) -> None:
        self.context = context
        self.metadata: dict[str, Any] = {}
        self.inputs: dict[str, InputRecord] = {}
        self.input_files = [context.config_path] if context.config_path else []
        self.is_complete = True
        self._output_directory = output_directory
        self._cache_key = cache_key
        self._tables: dict[str, TableRecord] = {}
        self._event_logs: list[EventLog] = []
        self._start_time = time.perf_counter()
        config: dict[str, Any] = context.config.to_json()  # without the job script's prologue and directives
        if address := config["cluster"]["scheduler"]:
            config["cluster"]["scheduler"] = _redact_credentials(address)
        self._initial_record = RunRecord(
            format_version=FORMAT_VERSION,
            tool_version=__version__,
            step=step_name,
            command=[_redact_credentials(argument) for argument in context.command],
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            directory=os.path.abspath(output_directory),
            config=config,
            threads=get_thread_count(),
        )

    @property
    def warnings(self) -> list[str]:
        """The warnings emitted within `record_events`."""
        return [warning for event_log in self._event_logs for warning in event_log.warnings]

    @contextmanager
    def record_events(self) -> Iterator[None]:
        """Add the warnings and phase timings of the block to the record."""
        with collect_events() as event_log:
            self._event_logs.append(event_log)
            yield

    def add_input(
        self, name: str, files: Sequence[Path], source: ConfigSection | None = None, *, metadata: dict | None = None
    ) -> InputRecord:
        """Record input files with their checksum, the settings `source` and the reader's `metadata`."""
        self.input_files.extend(files)
        if self._cache_key:
            self._cache_key.add_files(files)
        entry = InputRecord(files=list(map(os.path.abspath, files)), checksum=self.context.checksums.compute(files))
        if source is not None:
            entry.source = source.model_dump(mode="json", exclude_defaults=True)
        if metadata is not None:
            entry.metadata = metadata
        self.inputs[name] = entry
        return entry

    def add_result(self, name: str, result: Result) -> None:
        """Record another step's result as an input."""
        self.add_input(name, result.identifying_files).directory = str(result.folder)

    def add_gene_lists(self, settings: GeneSettings) -> None:
        """Record the gene lists and the ortholog table, if any, as the input `genes`."""
        if files := [path for path in (settings.include, settings.exclude, settings.orthologs) if path]:
            self.add_input("genes", files, settings)

    def write_table(self, name: str, columns: Columns, description: str | None = None) -> None:
        """Add a table in the configured format. Valid within `stage_result`, from any thread."""
        file_name = f"{name}.{self.context.config.format}"
        path = self.staging_directory / file_name
        path.parent.mkdir(exist_ok=True)
        self._tables[name] = write_table(path, columns, {"description": description} if description else None)
        self._tables[name].file = file_name

    def write_file(self, path: Path, columns: Columns) -> None:
        """Write the output of a step that produces a single table."""
        write_recorded_table(path, columns, self._build_record(), self.input_files, self.context.config.force)

    @contextmanager
    def stage_result(self) -> Iterator[None]:
        """Stage the result directory, and on success write `run.json` and commit."""
        checksums, force = self.context.checksums, self.context.config.force
        with stage_directory(self._output_directory, self.input_files, force, checksums) as staged:
            self.staging_directory = staged
            with self.record_events():
                yield
            record = self._build_record()
            record.tables = dict(sorted(self._tables.items()))
            record.outputs = {name: checksums.compute([staged / name]) for name in sorted(list_relative_files(staged))}
            if self.is_complete:
                (staged / RUN_RECORD_NAME).write_text(record.to_json(), encoding="utf-8")

    def _build_record(self) -> RunRecord:
        """Complete the record, rejecting inputs that changed meanwhile and so may have been read inconsistently."""
        for entry in self.inputs.values():
            files = [Path(file) for file in entry.files]
            if all(file.exists() for file in files) and self.context.checksums.compute(files) != entry.checksum:
                raise DataError(f"{files[0]}: changed while `{self._initial_record.step}` was running. Run it again.")
        timings = {phase: seconds for event_log in self._event_logs for phase, seconds in event_log.timings.items()}
        timings["total"] = round(time.perf_counter() - self._start_time, 3)
        fields = self.metadata | {"inputs": self.inputs, "warnings": self.warnings, "timings": timings}
        if self._cache_key:
            fields["depends_on"] = self._cache_key.to_record()
        return self._initial_record.model_copy(update=fields)


def _redact_credentials(text: str) -> str:
    """Remove the user name and password from any URL in `text`."""
    return re.sub(r"(?<=://)[^/\s]*@", "<redacted>@", text)
