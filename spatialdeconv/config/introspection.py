"""Enumerates the config keys, for the CLI help and the reference page."""

from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from spatialdeconv.config.base import ConfigSection, OneOrMore
from spatialdeconv.config.schema import Config

_CONTAINER_SUFFIXES: dict[Any, str] = {dict: ".*", tuple: "[]", OneOrMore: "[]"}


def iter_settings(
    annotation: Any = Config, prefix: str = "", ancestors: tuple[type, ...] = ()
) -> Iterator[tuple[str, type[ConfigSection], FieldInfo]]:
    """Yield the dotted key, section class and field of every setting nested in `annotation`, depth first.

    In a key, `*` stands for the name of a mapping entry and `[]` for a list element. `ancestors` stops the recursion
    at self-referential sections.
    """
    if not (isinstance(annotation, type) and issubclass(annotation, ConfigSection)):
        for argument in get_args(annotation):
            yield from iter_settings(argument, prefix + _CONTAINER_SUFFIXES.get(get_origin(annotation), ""), ancestors)
    elif annotation not in ancestors:
        for name, field in annotation.model_fields.items():
            key = f"{prefix}.{field.alias or name}".removeprefix(".")
            yield key, annotation, field
            yield from iter_settings(field.annotation, key, (*ancestors, annotation))


def describe_setting(field: FieldInfo) -> tuple[str, str]:
    """Return the description of a setting and its default as text, which is empty if there is none."""
    description, _, fallback = (field.description or "").partition(" Default: ")
    if field.is_required() or field.default_factory or field.default in (None, ()):
        return description, fallback.removesuffix(".")
    values = field.default if isinstance(field.default, tuple) else [field.default]
    return description, ", ".join(str(value).lower() if isinstance(value, bool) else str(value) for value in values)
