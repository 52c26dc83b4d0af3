"""Tables join with a slide although R or Seurat rewrote their barcodes."""

import pandas as pd
import pytest

from spatialdeconv.errors import DataError
from spatialdeconv.preprocessing.spot_matching import align_spots
from spatialdeconv.runtime.events import collect_events

BARCODES = ["AAACAAGTATCTCCCA", "AAACACCAATAACTGC", "AAACAGAGCGACTCCT"]


def format_barcodes(*templates):
    return pd.Index([template.format(barcode) for template in templates for barcode in BARCODES])


@pytest.mark.parametrize("template", ["{}", "{}.1", "{}_1", "{}-1_1", "{}-1_2", "slice1_{}-1"])
def test_rewritten_barcodes_match_with_warning(template):
    with collect_events() as events:
        assert align_spots(format_barcodes(template)[::-1], format_barcodes("{}-1"), "a.csv").tolist() == [2, 1, 0]
        assert align_spots(format_barcodes("{}-1")[:2], format_barcodes(template), "a.csv").tolist() == [0, 1, -1]
    assert len(events.warnings) == 2


@pytest.mark.parametrize(
    ("available", "requested"),
    [(["{}-2"], "{}-1"), (["a_{}-1"], "b_{}-1"), (["{}-1_1"], "{}-1_2"), (["{}-1_1", "{}-1_2"], "{}-1")],
)
def test_barcodes_of_other_samples_are_rejected(available, requested):
    with pytest.raises(DataError, match=r"no name matches.*AAACAAGTATCTCCCA"):
        align_spots(format_barcodes(*available), format_barcodes(requested), "a.csv")
