"""The size limit of the interactive map's data."""

import numpy as np
import pandas as pd

from spatialdeconv.datatypes.map_data import MapData
from spatialdeconv.report import explorer
from spatialdeconv.report.raster import compute_layout


def test_payload_is_bounded_when_values_are_incompressible(monkeypatch):
    monkeypatch.setattr(explorer, "_MAX_COMPRESSED_BYTES", 90_000)
    rng, n_spots = np.random.default_rng(0), 3000
    positions, values = pd.DataFrame(rng.random((n_spots, 2)), columns=["x", "y"]), rng.random((n_spots, 50))
    spots, types = pd.RangeIndex(n_spots).astype(str), tuple(map(str, range(50)))
    data = MapData("", spots, types, positions, {"independent": lambda table: values})
    result = explorer.build_explorer(data, compute_layout(positions))
    assert result.metadata["isAggregated"]
    assert 30_000 < len(result.payload) <= 120_000
