"""The schema of `run.json`."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

RUN_RECORD_NAME = "run.json"
FORMAT_VERSION = 1


class _Record(BaseModel):
    """Base class that preserves unknown keys and maps attributes to JSON keys by alias."""

    model_config = ConfigDict(extra="allow", validate_by_name=True, serialize_by_alias=True, defer_build=True)


def _define_alias(key: str, **options: Any) -> Any:
    return Field(alias=key, **options)


class InputRecord(_Record):
    """Files that were read together, with absolute paths."""

    files: list[str]
    checksum: str = _define_alias("fingerprint")
    source: dict[str, Any] = {}  # the non-default settings with which the files were read
    metadata: dict[str, Any] = _define_alias("facts", default={})  # what the reader detected
    directory: str | None = _define_alias("folder", default=None)  # set if the input is another step's result


class TableRecord(_Record):
    """One table of a result directory."""

    file: str
    rows: int
    columns: dict[str, str]  # Arrow type by column name
    escaped: bool = False  # a TSV with escaped formulas and quoted empty strings; version 0.1.0 wrote neither


class CacheKeyRecord(_Record):
    """Everything that determines a step's output. Paths are relative to the output, so that a project can be moved."""

    version: str
    code: str  # checksum of the package's source
    settings: dict[str, Any]
    arguments: dict[str, Any]
    flags: list[str]
    files: dict[str, str | None]  # checksum by path; None if the file was missing
    stamps: dict[str, str] = {}  # checksum by stat signature


class RunRecord(_Record):
    """The provenance of one result. Keys that are specific to a step are in `metadata`."""

    format_version: int
    tool_version: str = ""
    step: str
    command: list[str] = []
    started: str = ""  # ISO 8601, UTC
    directory: str = _define_alias("folder")
    config: dict[str, Any] = {}
    threads: int = 1
    inputs: dict[str, InputRecord] = {}
    warnings: list[str] = []
    timings: dict[str, float] = {}  # seconds by phase
    tables: dict[str, TableRecord] = {}
    outputs: dict[str, str] = {}  # checksum by file name
    depends_on: CacheKeyRecord | None = None

    @property
    def metadata(self) -> dict[str, Any]:
        """The step-specific keys, such as `lambda` and `convergence`."""
        return self.model_extra or {}

    @property
    def fit_model(self) -> str:
        """The value of the setting `fit.model`."""
        return self.config["fit"]["model"]

    def to_json(self) -> str:
        """Serialize the fields that were set, converting NumPy values to plain ones."""
        content = self.model_dump(exclude_unset=True)
        return json.dumps(content, indent=1, ensure_ascii=False, default=_convert_to_json_value) + "\n"


def _convert_to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def find_run_record(path: Path) -> RunRecord | None:
    """Return the record in the JSON file `path`, or None if the file is missing or invalid."""
    try:
        return RunRecord.model_validate(json.loads(path.read_bytes()))
    except OSError, ValueError:
        return None


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file is missing or contains anything else."""
    try:
        content = json.loads(path.read_bytes())
    except OSError, ValueError:
        return {}
    return content if isinstance(content, dict) else {}
