"""Reversible escaping of text that a spreadsheet would evaluate as a formula (CSV injection, CWE-1236).

A formula gains a leading apostrophe. So does a formula that already has apostrophes, which makes the mapping injective.
Negative numbers and coordinate names such as `-10x20` are not formulas.
"""

import re

import pyarrow as pa
import pyarrow.compute as pc

_FORMULA_PATTERN = r"('*(?:[=+@\t\r]|-(?s:.*)[^0-9_x.]))"


def escape_formula(text: str) -> str:
    """Return `text` with a leading apostrophe if it is a formula."""
    return f"'{text}" if re.match(_FORMULA_PATTERN, text) else text


def unescape_formula(text: str) -> str:
    """Invert `escape_formula`."""
    return text[1:] if re.match(f"'{_FORMULA_PATTERN}", text) else text


def escape_formulas[T: (pa.Array, pa.ChunkedArray)](strings: T) -> T:
    """Apply `escape_formula` to every element of an Arrow string array."""
    return pc.replace_substring_regex(strings, f"^{_FORMULA_PATTERN}", r"'\1")


def unescape_formulas[T: (pa.Array, pa.ChunkedArray)](strings: T) -> T:
    """Apply `unescape_formula` to every element of an Arrow string array."""
    if not pc.any(pc.starts_with(strings, "'")).as_py():
        return strings
    return pc.replace_substring_regex(strings, f"^'{_FORMULA_PATTERN}", r"\1")
