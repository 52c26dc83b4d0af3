import json

import numpy as np
import pytest
import zarr

from spatialdeconv.errors import CorruptFileError, DataError
from spatialdeconv.readers.centroids import read_cell_outlines, read_shape_centroids
from support.vendor_writers import write_input_file


def build_square(x, y, side):
    return [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]


@pytest.mark.parametrize(
    ("geometry_type", "coordinates", "expected_centroid"),
    [
        ("Polygon", [build_square(0, 0, 2)[:-1]], [1, 1]),
        ("Polygon", [build_square(0, 0, 4), build_square(0.5, 1, 2)], [13 / 6, 2]),
        ("MultiPolygon", [[build_square(0, 0, 2)], [build_square(4, 0, 2)]], [3, 1]),
        ("Polygon", [[[3, 4]]], [3, 4]),
        ("Polygon", [[]], [np.nan, np.nan]),
    ],
    ids=["unclosed", "hole", "two parts", "single vertex", "empty"],
)
def test_outline_centroid_is_area_weighted(geometry_type, coordinates, expected_centroid, tmp_path):
    feature = {"properties": {"cell_id": 7}, "geometry": {"type": geometry_type, "coordinates": coordinates}}
    outlines = read_cell_outlines(write_input_file(tmp_path / "a.geojson", json.dumps({"features": [feature]})))
    assert list(outlines.row_names) == ["cellid_000000007-1"]
    np.testing.assert_allclose(outlines.coordinates, [expected_centroid])


@pytest.mark.parametrize("n_cells", [0, 1024, 2100])
def test_outlines_keep_order_across_batches(n_cells, tmp_path):
    geometries = [{"type": "Polygon", "coordinates": [build_square(index, 0, 2)]} for index in range(n_cells)]
    features = [{"properties": {"cell_id": index}, "geometry": geometry} for index, geometry in enumerate(geometries)]
    outlines = read_cell_outlines(write_input_file(tmp_path / "a.geojson", json.dumps({"features": features})))
    np.testing.assert_allclose(outlines.coordinates[:, 0], np.arange(n_cells) + 1)


def test_truncated_geojson_is_rejected(tmp_path):
    with pytest.raises(DataError, match=r"a\.geojson: is truncated"):
        read_cell_outlines(write_input_file(tmp_path / "a.geojson", '{"features": ['))


@pytest.mark.parametrize(("ring_offsets", "polygon_offsets"), [([0, 500], [0, 1]), ([0, 5], [0, 9]), ([5, 0], [0, 1])])
def test_invalid_ragged_offsets_are_rejected(ring_offsets, polygon_offsets, tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w").create_group("shapes/cells")
    arrays = {"coords": build_square(0.0, 0.0, 2), "offset0": ring_offsets, "offset1": polygon_offsets, "Index": [0]}
    for key, values in arrays.items():
        group.create_array(key, data=np.array(values))
    with pytest.raises(CorruptFileError, match="offsets"):
        read_shape_centroids(tmp_path / "a.zarr", "cells")
