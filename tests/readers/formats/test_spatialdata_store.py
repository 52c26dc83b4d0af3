"""Stores in the layout of spatialdata 0.7, whose tables have no obsm["spatial"]."""

import shutil
import struct
import warnings

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from spatialdeconv.errors import CorruptFileError
from spatialdeconv.runtime.events import collect_events
from support.vendor_writers import read_slide_from, simulate_small_slide

SLIDE = simulate_small_slide()
RANGE_IDS = pd.RangeIndex(5, 77, 2)
SQUARE = np.array([[-1, -1], [0, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]])
# Two polygons with a joint centroid at the origin: area 15 (16 minus a hole) at x = -2, and area 4 at x = 7.5.
MULTIPOLYGON_RINGS = [[2 * SQUARE + [-2, 0], SQUARE / 2 + [-2, 0]], [SQUARE[::-1] + np.array([7.5, 0])]]


def encode_wkb_point(center):
    return struct.pack("<BIdd", 1, 1, *center)


def encode_wkb_polygon(center, rings=(SQUARE,)):
    encoded_rings = (struct.pack("<I", len(ring)) + (ring + center).astype("<f8").tobytes() for ring in rings)
    return struct.pack("<BII", 1, 3, len(rings)) + b"".join(encoded_rings)


def encode_wkb_multipolygon(center):
    return struct.pack("<BII", 1, 6, 2) + b"".join(encode_wkb_polygon(center, rings) for rings in MULTIPOLYGON_RINGS)


def encode_geoarrow_point(center):
    return dict(zip("xy", center, strict=True))


def encode_geoarrow_multipolygon(center):
    return [[list(map(encode_geoarrow_point, ring + center)) for ring in rings] for rings in MULTIPOLYGON_RINGS]


def write_store(directory, encoders, instance_ids=RANGE_IDS):
    """Write one element per entry of `encoders`; the encoder None denotes an element that is not shapes."""
    path = directory / "a.zarr"
    root = zarr.open_group(path, mode="w", zarr_format=2)
    with warnings.catch_warnings(action="ignore"):
        table = anndata.concat(dict.fromkeys(encoders, SLIDE.to_anndata()), label="element")
        table.obs["instance"] = np.tile(instance_ids, len(encoders))
        table.obs_names = np.arange(table.n_obs).astype(str)
        del table.obsm["spatial"]
        anndata.io.write_elem(root.create_group("tables"), "table", table)
    root["tables/table"].attrs.update({"region_key": "element", "instance_key": "instance"})
    order = slice(None) if isinstance(instance_ids, pd.RangeIndex) else np.random.default_rng(0).permutation(36)
    for name, encode_shape in encoders.items():
        if encode_shape is not None:
            root.require_group("shapes").create_group(name)
            frame = pd.DataFrame({"geometry": list(map(encode_shape, SLIDE.coordinates[order]))}, instance_ids[order])
            pq.write_table(pa.Table.from_pandas(frame), path / f"shapes/{name}/shapes.parquet")
    return path


@pytest.mark.parametrize(
    "encode_shape",
    [
        encode_wkb_point,
        encode_wkb_polygon,
        encode_wkb_multipolygon,
        encode_geoarrow_point,
        encode_geoarrow_multipolygon,
    ],
)
@pytest.mark.parametrize("instance_ids", [RANGE_IDS, pd.Index(SLIDE.spots, name="cell_id")], ids=["range", "names"])
def test_coordinates_are_shape_centroids(encode_shape, instance_ids, tmp_path):
    slide = read_slide_from(write_store(tmp_path, {"cells": encode_shape}, instance_ids))
    np.testing.assert_allclose(slide.coordinates, SLIDE.coordinates)
    assert slide.samples is None
    assert slide.files[-1] == tmp_path / "a.zarr/shapes/cells"


def test_shapes_stored_as_zarr_arrays_are_readable(tmp_path):
    path = write_store(tmp_path, {"cells": None})
    group = zarr.open_group(path, mode="r+").require_group("shapes").create_group("cells")
    arrays = {"coords": (SLIDE.coordinates[:, None] + SQUARE).reshape(-1, 2), "Index": np.array(RANGE_IDS)}
    for key, values in (arrays | {"offset0": 6 * np.arange(37), "offset1": np.arange(37)}).items():
        anndata.io.write_elem(group, key, values)
    np.testing.assert_allclose(read_slide_from(path).coordinates, SLIDE.coordinates)


@pytest.mark.parametrize("is_zipped", [False, True])
def test_each_element_is_separate_sample(is_zipped, tmp_path, run_cli):
    path = write_store(tmp_path, {"a": encode_wkb_point, "b": encode_wkb_polygon})
    source = shutil.make_archive(path, "zip", path) if is_zipped else path
    log = run_cli("build-graph", source, "-o", tmp_path / "graph.tsv").stderr
    assert "2 samples, from the column 'element'" in log
    assert len(pd.read_csv(tmp_path / "graph.tsv", sep="\t", comment="#")) == 120


def test_label_image_yields_warning_and_no_coordinates(tmp_path):
    with collect_events() as events:
        assert read_slide_from(write_store(tmp_path, {"mask": None})).coordinates is None
    assert "--coordinates" in events.warnings[0]


def test_corrupt_shapes_error_includes_element_path(tmp_path):
    with pytest.raises(CorruptFileError, match="shapes/cells"):
        read_slide_from(write_store(tmp_path, {"cells": lambda center: encode_wkb_polygon(center)[:-3]}))
