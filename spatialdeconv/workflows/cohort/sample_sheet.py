"""The list of a cohort's samples, and the config of each sample."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from spatialdeconv.config.cohort import KEY_ALIASES, RESERVED_COLUMNS, SampleSettings, validate_unique_names
from spatialdeconv.config.inputs import SpotsSource
from spatialdeconv.config.loader import format_validation_error
from spatialdeconv.config.schema import Config
from spatialdeconv.datatypes.names import find_name, normalize_header
from spatialdeconv.errors import UsageError, format_name_list, format_suggestion
from spatialdeconv.readers.tabular.table import read_table
from spatialdeconv.runtime.events import emit_warning

logger = logging.getLogger(__name__)

_PLACEHOLDER = "{sample}"
# Headers that are used, in this order, if a sheet has no column `sample` or `name`, or none `spots` or `path`.
_FALLBACK_HEADERS = {
    "name": ("sample_id", "sample_name", "library_id", "id"),
    "path": ("file", "file_path", "file_name", "directory", "folder", "spaceranger_dir"),
}


def read_sample_configs(config: Config) -> tuple[Sequence[SampleSettings], dict[str, Config]]:
    """Return the samples of `config` and the single-slide config of each, by sample name."""
    if config.samples is None:
        raise UsageError("The config has no `samples:`. Add that key, or omit --sample and --sample-index.")
    samples = _read_sample_sheet(config.samples) if isinstance(config.samples, Path) else config.samples
    has_region_tables = any(sample.regions for sample in samples)
    configs = {sample.name: _build_sample_config(config, sample, has_region_tables) for sample in samples}
    # Slides of one design have the same barcodes, so the table of another slide would match without an error.
    usage_counts: Counter[Path | None] = Counter()
    for sample_config in configs.values():
        rule_tables = {getattr(rule, "table", None) for rule in sample_config.get_graph().weights}
        usage_counts[sample_config.image.path] += 1
        usage_counts.update({sample_config.spots.coordinates, sample_config.residuals.regions, *rule_tables})
    for path in sorted(path for path, count in usage_counts.items() if path and count > 1):
        emit_warning(f"{path}: is used for more than one sample. For per-sample files, put {_PLACEHOLDER} in its path.")
    return samples, configs


def _read_sample_sheet(path: Path) -> Sequence[SampleSettings]:
    """Read one sample per row; columns that are not keys of `SampleSettings` become annotations."""
    table = read_table(path, delimiters="\t;,")
    keys = _map_headers_to_keys(table.header)
    if "path" not in keys or len(set(keys)) < len(keys) or not len(table):
        raise UsageError(
            f"{path}: expected one row per sample and the columns `sample` and `spots` once each, "
            f"but found {len(table)} rows and the columns {format_name_list(table.header, 8)}."
        )
    setting_keys = SampleSettings.model_fields.keys() - {"annotations"}
    annotation_indices = {
        name + "_" * (name in RESERVED_COLUMNS): index
        for index, name in enumerate(table.header)
        if keys[index] not in setting_keys
    }
    if annotation_indices:
        logger.info("%s: using the columns %s as annotations.", path, format_name_list(annotation_indices, 8))
    samples = []
    for row_number, cells in enumerate(zip(*map(table.get_text, range(len(keys))), strict=True), 1):
        settings: dict[str, Any] = {"annotations": {name: cells[index] for name, index in annotation_indices.items()}}
        for key, cell in zip(keys, cells, strict=True):
            if key in setting_keys and cell and (cell != "NA" or key == "name"):  # R writes missing values as NA
                settings[key] = cell
        try:
            samples.append(SampleSettings.model_validate(settings, context={"base_directory": path.parent}))
        except ValidationError as error:
            raise UsageError(f"{path}, sample {row_number}: {format_validation_error(error)}") from error
    try:
        return validate_unique_names(samples)
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from error


def _map_headers_to_keys(header: list[str]) -> list[str]:
    """Return the key of `SampleSettings` that each header names, ignoring case and punctuation, or else the header."""
    known_keys = {normalize_header(key): key for key in SampleSettings.model_fields} | KEY_ALIASES
    keys = [known_keys.get(normalize_header(name), name.lower()) for name in header]
    for key, aliases in _FALLBACK_HEADERS.items():
        if key not in keys and (name := find_name(header, *aliases)) is not None:
            keys[header.index(name)] = key
    return keys


def select_sample(names: Sequence[str], selector: str | int) -> str:
    """Return the element of `names` that `selector` identifies by name or by 1-based index."""
    if isinstance(selector, int) and not 1 <= selector <= len(names):
        raise UsageError(f"--sample-index is {selector}; expected a number from 1 to {len(names)} for this cohort.")
    if isinstance(selector, str) and selector not in names:
        raise UsageError(f"The cohort has no sample named {selector!r}. {format_suggestion(selector, names)}")
    return names[selector - 1] if isinstance(selector, int) else selector


def _build_sample_config(config: Config, sample: SampleSettings, has_region_tables: bool) -> Config:
    """Merge the settings of `sample` into `config`, and substitute its name in paths."""
    settings = config.model_dump(by_alias=True, exclude_defaults=True, exclude={"samples"})
    read_options = sample.model_dump(include=set(SpotsSource.model_fields), exclude_defaults=True)
    settings["spots"] = settings.get("spots", {}) | read_options
    if sample.regions is not None:
        settings.setdefault("residuals", {})["regions"] = sample.regions
        for rule in (rule for graph in settings.get("graphs", {}).values() for rule in graph.get("weights", ())):
            if rule["rule"] == "regions":
                rule["table"] = sample.regions
    elif has_region_tables and config.residuals.regions is None:
        # The column belongs to the tables of the other samples, not to this slide.
        settings.get("residuals", {}).pop("region_column", None)
    for section in settings.keys() & {"spots", "graphs", "residuals", "image"}:
        settings[section] = _substitute_placeholder(settings[section], sample.name)
    return Config.model_validate(settings)


def _substitute_placeholder(value: Any, sample_name: str) -> Any:
    if isinstance(value, dict):
        return {key: _substitute_placeholder(item, sample_name) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_substitute_placeholder(item, sample_name) for item in value]
    return Path(str(value).replace(_PLACEHOLDER, sample_name)) if isinstance(value, Path) else value
