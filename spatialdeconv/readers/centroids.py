"""Centroids of GeoJSON cell outlines and of SpatialData shapes."""

import json
import zipfile
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from spatialdeconv.datatypes.dataset import MAX_ROWS, InputFormat, RawDataset, build_gene_table
from spatialdeconv.datatypes.names import to_string_index
from spatialdeconv.errors import CorruptFileError, DataError
from spatialdeconv.readers.array_store import find_zip_root, open_store, read_array, read_names
from spatialdeconv.readers.tabular.dialect import open_binary

PIXEL_UNITS = "pixels of the full-resolution image"
_MAX_VERTICES = 5 * MAX_ROWS
_OUTLINE_BATCH_SIZE = 1024


def read_cell_outlines(path: Path) -> RawDataset:
    """Read the centroids of Space Ranger's `cell_segmentations.geojson`, as a dataset without counts."""
    pending: list[list] = []
    centroid_batches: list[np.ndarray] = []
    outline_indices = count()

    def replace_with_index(node: dict[str, Any]) -> Any:
        """Reduce outlines to centroids during parsing, so that only one batch of vertices is in memory."""
        if node.get("type") not in ("Polygon", "MultiPolygon"):
            return node
        if len(pending) == _OUTLINE_BATCH_SIZE:
            centroid_batches.append(_compute_geojson_centroids(pending))
            pending.clear()
        parts = [node["coordinates"]] if node["type"] == "Polygon" else node["coordinates"]
        # Repeating the first vertex pads a degenerate ring to the minimum length that GEOS requires.
        pending.append([[np.array(ring + ring[:1] * 2, np.float64)[:, :2] for ring in part if ring] for part in parts])
        return {"index": next(outline_indices)}

    with open_binary(path) as stream:
        text = stream.read()
    try:
        features = json.loads(text, object_hook=replace_with_index)["features"]
        cells = {item["properties"]["cell_id"]: item["geometry"]["index"] for item in features if item["geometry"]}
        centroids = np.vstack([*centroid_batches, _compute_geojson_centroids(pending)])[list(cells.values())]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise DataError(f"{path}: is truncated, or is not Space Ranger's cell outlines ({error!r}).") from error
    names = to_string_index([f"cellid_{int(cell):09d}-1" if str(cell).isdigit() else str(cell) for cell in cells])
    metadata = {"layout": InputFormat.CELL_OUTLINES, "units": PIXEL_UNITS}
    return RawDataset(str(path), names, build_gene_table([]), None, {}, centroids, (path,), metadata)


def read_shape_centroids(store_path: Path, name: str) -> tuple[pd.Index, np.ndarray]:
    """Read the element `name` of a SpatialData store, encoded as ragged Zarr arrays, GeoArrow or WKB.

    Returns
    -------
    names
        Instance ID of each shape.
    centroids
        Shape (n_shapes, 2), before any coordinate transformation; NaN for an empty geometry.
    """
    with open_store(store_path, f"shapes/{name}") as group:
        if "coords" in group:
            offsets = [read_array(group[key]) for key in ("offset0", "offset1", "offset2") if key in group]
            vertices = read_array(group["coords"], (_MAX_VERTICES, 4))[:, :2]
            return read_names(group["Index"]), _compute_centroids(vertices, offsets)
    file = (
        (store_path if store_path.is_dir() else zipfile.Path(store_path, find_zip_root(store_path)))
        / "shapes"
        / name
        / "shapes.parquet"
    )
    try:
        table = pq.read_table(pa.BufferReader(file.read_bytes()))
        names = to_string_index(table.drop_columns("geometry").to_pandas().index.astype(str))
        return names, np.vstack([np.empty((0, 2)), *map(_compute_arrow_centroids, table["geometry"].chunks)])
    except (pa.ArrowException, LookupError, ValueError) as error:
        raise CorruptFileError.from_cause(store_path / "shapes" / name, error) from error


def _compute_geojson_centroids(multipolygons: list[list]) -> np.ndarray:
    polygons = list(chain.from_iterable(multipolygons))
    rings = list(chain.from_iterable(polygons))
    offsets = [np.cumsum([0, *map(len, level)]) for level in (rings, polygons, multipolygons)]
    return _compute_centroids(np.concatenate([np.empty((0, 2)), *rings]), offsets)


def _compute_arrow_centroids(geometry: pa.Array) -> np.ndarray:
    if not pa.types.is_nested(geometry.type):
        return _compute_centroids(np.array([wkb or None for wkb in geometry.to_pylist()], object), None)
    offsets: list[np.ndarray] = []
    while pa.types.is_list(geometry.type):
        offsets.insert(0, geometry.offsets.to_numpy())
        geometry = geometry.values
    return _compute_centroids(np.column_stack([geometry.field(axis) for axis in "xy"]), offsets)


def _compute_centroids(values: np.ndarray, offsets: list[np.ndarray] | None) -> np.ndarray:
    """Compute centroids of WKB `values` if `offsets` is None, or else of vertices in shapely's ragged encoding."""
    import shapely

    if offsets == []:  # Points are their own centroids.
        return values
    # shapely.from_ragged_array segfaults on a multipolygon with an empty part, so each level is built separately.
    constructors = (shapely.linearrings, shapely.polygons, shapely.multipolygons)
    try:
        geometries = shapely.from_wkb(values) if offsets is None else values
        for construct, level in zip(constructors, offsets or (), strict=False):
            lengths: np.ndarray = np.diff(level.astype(np.int64), prepend=0, append=len(geometries))
            if (lengths < 0).any():
                raise ValueError("shape offsets are decreasing or out of range")
            children, geometries = geometries[level[0] : level[-1]], np.full(len(level) - 1, None)
            if len(children):
                construct(children, indices=np.repeat(np.arange(len(geometries)), lengths[1:-1]), out=geometries)
        return shapely.bounds(shapely.centroid(geometries))[:, :2]
    except shapely.GEOSException as error:
        raise ValueError(error) from error
