"""Name lookup, duplicate detection and type name escaping."""

from hypothesis import given, settings
from hypothesis import strategies as st

from spatialdeconv.datatypes.names import (
    escape_type_name,
    find_name,
    has_duplicates,
    to_string_index,
    unescape_type_name,
)

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=50)


@SEEDED
@given(st.from_regex(r"_?(spot)?_{0,3}x?", fullmatch=True))
def test_type_name_escaping_round_trips(name):
    assert escape_type_name(name) != "spot"
    assert unescape_type_name(escape_type_name(name)) == name


@SEEDED
@given(st.lists(st.text("abé", max_size=2), max_size=6), st.booleans())
def test_has_duplicates_matches_set_size(names, is_sorted):
    assert has_duplicates(to_string_index(sorted(names) if is_sorted else names)) == (len(set(names)) < len(names))


def test_find_name_prefers_earlier_candidate_then_exact_spelling():
    names = ["label", "Cell.Type", "cell_type"]
    assert find_name(names, "cell_type", "label") == "cell_type"
    assert find_name(names, "celltype", "label") == "Cell.Type"
    assert find_name(names, "cluster") is None
