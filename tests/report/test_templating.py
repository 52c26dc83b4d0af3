"""Escaping and strictness of the template environment."""

from xml.etree import ElementTree

import jinja2
import pandas as pd
import pytest

from spatialdeconv.report.cohort_index import render_cohort_index
from spatialdeconv.report.templating import get_environment


def test_every_code_point_renders_as_valid_xml():
    text = "".join(map(chr, range(0x10100)))
    document = get_environment().from_string('<text id="{{ text }}">{{ text }}</text>').render(text=text)
    assert ElementTree.fromstring(document.encode()).text.startswith(r"\x00\x01")


def test_undefined_variable_raises():
    with pytest.raises(jinja2.UndefinedError):
        get_environment().from_string("{{ missing }}").render()


def test_cohort_index_escapes_user_text():
    samples = [
        {"name": "a", "annotations": {"group": "x\x01"}, "error": None, "directories": {}, "has_report": False},
        {"name": "b", "annotations": {}, "error": "<b>\x00"},
    ]
    status = pd.DataFrame({"n_spots": [5, 0], "lambda": None, "flagged_share": None, "unexplained_share": None})
    composition = pd.DataFrame(
        [{"sample": "a", "region": "all", "cell_type": "T\x0b", "n_spots": 5, "mean_proportion": 1}]
    )
    page = render_cohort_index(
        samples, status, composition, pd.DataFrame(columns=["annotation"]), {"a": ["w\x1b"]}, "tsv"
    )
    assert page.replace("\n", "").isprintable()
    assert all(text in page for text in (r"x\x01", r"&lt;b&gt;\x00", r"T\x0b", r"w\x1b"))
