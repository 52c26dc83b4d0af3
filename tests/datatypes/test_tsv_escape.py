"""Escaping of spreadsheet formulas."""

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spatialdeconv.datatypes.tsv_escape import escape_formula, escape_formulas, unescape_formula, unescape_formulas


@pytest.mark.parametrize("text", ["=1+1", "+a", "-2+3", "@b", "\tx", "\rx", "'=A", "-1\n=2"])
def test_formula_gains_apostrophe(text):
    assert escape_formula(text) == f"'{text}"


@pytest.mark.parametrize("text", ["", "T cell", "CD4+", "-", "-12.5", "-10x20", "'a", "3'"])
def test_plain_text_is_unchanged(text):
    assert escape_formula(text) == unescape_formula(text) == text


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("'=+-@\t\r\n1x.a٣", max_size=5)))
def test_string_and_array_functions_agree_and_round_trip(texts):
    escaped = escape_formulas(pa.array(texts, pa.string()))
    assert escaped.to_pylist() == [escape_formula(text) for text in texts]
    assert unescape_formulas(escaped).to_pylist() == [unescape_formula(text) for text in escaped.to_pylist()] == texts
