"""Base class and field types of the config sections."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from spatialdeconv.errors import format_suggestion


def _make_absolute(path: Path, info: ValidationInfo) -> Path:
    """Resolve `path` against the `base_directory` of the validation context, or else the working directory."""
    base_directory = (info.context or {}).get("base_directory", "")
    # Symlinks stay unresolved: workflow managers stage inputs as symlinks, whose names determine the format.
    return Path(os.path.abspath(base_directory / path.expanduser()))


def _wrap_scalar(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


FilePath = Annotated[Path, AfterValidator(_make_absolute)]
type OneOrMore[T] = Annotated[tuple[T, ...], BeforeValidator(_wrap_scalar)]
Positive = Annotated[float, Field(gt=0)]


def define_setting(default: Any, description: str, **constraints: Any) -> Any:
    """Declare a config key. The CLI help and the reference page are generated from this declaration.

    Parameters
    ----------
    default
        The default value, a factory of the default value, or `...` for a required key.
    description
        The help text. If `default` is None and a fallback applies, the text ends in "Default: <fallback>."
    **constraints
        Passed to `pydantic.Field`.
    """
    constraints["default_factory" if callable(default) else "default"] = default
    return Field(description=description, **constraints)


class ConfigSection(BaseModel):
    """An immutable group of settings. Keys and literal choices are case-insensitive, and null selects the default."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, raw_value: Any) -> Any:
        """Lowercase keys and choices, reject unknown and duplicate keys, and expand a bare path to `{path: ...}`."""
        if isinstance(raw_value, str | os.PathLike) and "path" in cls.model_fields:
            return {"path": raw_value}
        if not isinstance(raw_value, dict):
            return raw_value
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        settings = {}
        for key, value in raw_value.items():
            name = str(key).lower()
            if name not in fields:
                context = {"key": key, "hint": format_suggestion(key, fields)}
                raise PydanticCustomError("unknown_key", "unknown key. {hint}", context)
            if name in settings:
                raise ValueError(f"duplicate key {name!r}. Remove one")
            is_choice = isinstance(value, str) and value.lower() in get_choices(fields[name].annotation)
            settings[name] = value.lower() if is_choice else value
        return {name: value for name, value in settings.items() if value is not None}


def get_choices(annotation: Any) -> list[Any]:
    """Return the values of every `Literal` nested in a type annotation."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in get_choices(argument)]
