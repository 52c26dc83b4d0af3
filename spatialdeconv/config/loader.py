"""Builds a Config from a YAML file and overrides, and reports the location of invalid values."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from spatialdeconv.config.schema import Config
from spatialdeconv.config.yaml_loader import KeyPath, read_yaml
from spatialdeconv.errors import UsageError, format_suggestion

DEFAULT_NAME = "default"  # of a reference or graph that only overrides define


def load_config(path: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Read and validate a config.

    Parameters
    ----------
    path
        A YAML file. Relative paths in it are resolved against its directory. None gives the defaults.
    overrides
        Values by dotted key, such as `{"lambda.value": 3}`. `*` stands for the first entry of a mapping, and
        `{"graphs": NAME}` makes that graph the first.

    Raises
    ------
    UsageError
        If the file cannot be read or a value is invalid.
    """
    config = Config.model_validate({}) if path is None else _read_config(Path(path))
    return apply_overrides(config, overrides) if overrides else config


def apply_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Return a validated copy of `config` with `overrides`, which are as in `load_config`."""
    settings: dict[str, Any] = config.model_dump(by_alias=True, exclude_defaults=True)
    overrides = dict(overrides)
    if isinstance(overrides.get("graphs"), str):
        graph_name = overrides.pop("graphs")
        config.get_graph(graph_name)  # raises if the name is undefined
        settings["graphs"] = {graph_name: None} | settings["graphs"]
    for dotted_key, value in overrides.items():
        *parent_keys, leaf_key = dotted_key.split(".")
        section = settings
        for key in parent_keys:
            section = section.setdefault(next(iter(section), DEFAULT_NAME) if key == "*" else key, {})
        if leaf_key == "path":
            section.pop("base", None)
        section[leaf_key] = value
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise UsageError(format_validation_error(error)) from error


def _read_config(path: Path) -> Config:
    settings, line_numbers = read_yaml(path)
    try:
        return Config.model_validate(settings or {}, context={"base_directory": path.parent})
    except ValidationError as error:
        raise UsageError(format_validation_error(error, path, line_numbers)) from error


def format_validation_error(
    error: ValidationError, path: Path | None = None, line_numbers: dict[KeyPath, int] | None = None
) -> str:
    """Describe the first error by its dotted key, preceded by the file and line if those are passed."""
    details = error.errors()[0]
    context, location = details.get("ctx", {}), list(details["loc"])
    message = details["msg"].removeprefix("Value error, ")
    match details["type"]:
        case "unknown_key":
            location.append(context["key"])
        case "literal_error" | "union_tag_invalid":
            raw_value = context.get("tag", details["input"])
            choices = re.findall("'([^']*)'", context.get("expected") or context["expected_tags"])
            message = f"{raw_value!r} is not a valid choice. {format_suggestion(raw_value, choices)}"
        case "union_tag_not_found":
            message = f"the key {context['discriminator']} is missing"
        case "model_type" | "dict_type" | "model_attributes_type":
            message = f"expected `key: value` entries, not {details['input']!r:.60}"
        case error_type if error_type not in ("value_error", "missing"):
            message = f"{message.replace('Input should', 'should')}, not {details['input']!r:.60}"
    if path is None or line_numbers is None:
        return f"{'.'.join(str(key) for key in location if key != DEFAULT_NAME)}: {message}"
    key_path: KeyPath = ()
    for key in location:  # pydantic inserts elements that are not in the file, such as union tags
        if (*key_path, key) in line_numbers:
            key_path = (*key_path, key)
    dotted_key = ".".join(map(str, (*key_path, location[-1]) if details["type"] == "missing" else key_path))
    if not dotted_key:
        return f"{path}: {message}"
    return f"{path}, line {line_numbers.get(key_path, 1)}: {dotted_key}: {message}"
