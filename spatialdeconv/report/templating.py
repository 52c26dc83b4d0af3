"""The Jinja environment of all templates: strict, autoescaped, and safe for control characters."""

import re
from functools import cache
from typing import TYPE_CHECKING, Any

from spatialdeconv import __version__
from spatialdeconv.report.palettes import select_text_color

if TYPE_CHECKING:
    import jinja2

# Control characters, surrogates and noncharacters, which XML 1.0 or HTML forbid even as character references.
_FORBIDDEN_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


@cache
def get_environment() -> jinja2.Environment:
    """Return the shared environment, which loads from `templates/`."""
    import jinja2

    loader = jinja2.PackageLoader("spatialdeconv.report")
    environment = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, autoescape=True)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.finalize = escape_control_characters
    environment.globals.update(version=__version__, select_text_color=select_text_color)
    return environment


def escape_control_characters(value: Any) -> Any:
    """Replace forbidden characters with their Python escape sequences. The output of macros is already escaped."""
    if not isinstance(value, str) or hasattr(value, "__html__") or value.isprintable():
        return value
    return _FORBIDDEN_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], value)
