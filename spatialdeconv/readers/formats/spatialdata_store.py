"""One table of a SpatialData store, with coordinates from the shapes that it annotates."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from spatialdeconv.datatypes.dataset import InputFormat, RawDataset, ReadOptions, select_table, to_labels
from spatialdeconv.datatypes.names import resolve_name, to_string_index, validate_unique
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.preprocessing.spot_matching import align_spots
from spatialdeconv.readers.array_store import open_store
from spatialdeconv.readers.centroids import read_shape_centroids
from spatialdeconv.readers.formats.anndata_store import read_anndata
from spatialdeconv.readers.visium_hd import parse_bin_size, select_bin_size
from spatialdeconv.runtime.events import emit_warning

logger = logging.getLogger(__name__)


def read_spatialdata(path: Path, options: ReadOptions, needs_coordinates: bool) -> RawDataset:
    """Read the table that `options` select. Shapes are read only if `needs_coordinates` and the table has none."""
    with open_store(path) as root:
        parent = next((name for name in ("tables", "table") if name in root), None)
        tables = sorted(root[parent]) if parent else []
    if not tables:
        raise DataError(f"{path}: is a Zarr store without an AnnData table. Provide the count matrix.")
    tables_by_bin_size = {size: name for name in tables if (size := parse_bin_size(Path(name)))}
    cell_tables = [name for name in tables if "cell" in name.lower() and "seg" in name.lower()]
    if options.segmented and cell_tables and options.table is None:
        table = select_table(path, cell_tables, options, "tables")
    elif tables_by_bin_size and options.table is None:
        table = tables_by_bin_size[select_bin_size(path, sorted(tables_by_bin_size), options.bin_size)]
    else:
        table = select_table(path, tables, options, "tables")
    dataset = read_anndata(path, options, f"{parent}/{table}")
    dataset.metadata.update(layout=InputFormat.SPATIALDATA, table=table)
    if table in cell_tables:
        dataset.metadata["segmented"] = True
    if table in tables_by_bin_size.values():
        dataset.metadata["bin_size"] = parse_bin_size(Path(table))
    with open_store(path, f"{parent}/{table}") as group:
        keys = [group.attrs.get("region_key"), group.attrs.get("instance_key")]
    if not all(keys):
        return dataset
    region_key, instance_key = (resolve_name(dataset.annotations, key, path) for key in keys)
    # Each spatial element has its own coordinate system, so rows of different elements are different samples.
    dataset = replace(dataset, sample_columns=(region_key,))
    if needs_coordinates and dataset.coordinates is None:
        return _join_shape_centroids(path, dataset, region_key, instance_key)
    return dataset


def _join_shape_centroids(path: Path, dataset: RawDataset, region_key: str, instance_key: str) -> RawDataset:
    """Set the coordinates of each row to the centroid of the shape that it annotates."""
    regions = to_labels(dataset.annotations[region_key]())
    instances = to_string_index(dataset.annotations[instance_key]())
    with open_store(path) as root:
        has_shapes = regions.categories.isin(list(root.get("shapes", ())))
    if not has_shapes.all():
        emit_warning(
            f"{path}: the table annotates {format_name_list(regions.categories[~has_shapes])}, which is not a shapes "
            "element. Add --coordinates, or store the centroids in obsm['spatial']."
        )
    if not has_shapes.any():
        return dataset
    element_paths = {name: path / "shapes" / name for name in regions.categories[has_shapes]}
    coordinates = np.full((len(regions), 2), np.nan)
    for name, element_path in element_paths.items():
        shape_names, centroids = read_shape_centroids(path, name)
        validate_unique(shape_names, element_path, "shape")
        spot_indices = np.flatnonzero(regions == name)
        rows = align_spots(shape_names, instances[spot_indices], element_path)
        coordinates[spot_indices[rows >= 0]] = centroids[rows[rows >= 0]]
    logger.info("Coordinates: the shapes %s", format_name_list(element_paths, 8))
    shape_files = tuple(element_paths.values()) if path.is_dir() else ()
    return replace(dataset, coordinates=coordinates, files=dataset.files + shape_files)
