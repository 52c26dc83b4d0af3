"""Conversion of a `RawDataset` to a `Slide`: coordinates are joined, off-tissue spots removed and keys made unique."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from spatialdeconv.config.inputs import SpotsSource
from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.datatypes.count_source import SubsetCountSource
from spatialdeconv.datatypes.dataset import RawDataset, ReadOptions, take_annotations, to_labels
from spatialdeconv.datatypes.names import (
    VISIUM_COLUMNS,
    find_name,
    has_duplicates,
    normalize_header,
    resolve_name,
    to_arrow_strings,
    validate_unique,
)
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.preprocessing.sample_detection import build_spot_keys, detect_samples
from spatialdeconv.preprocessing.scale_detection import validate_count_scale
from spatialdeconv.preprocessing.spot_matching import align_spots
from spatialdeconv.runtime.events import emit_warning

logger = logging.getLogger(__name__)

_MAX_ABSOLUTE_COORDINATE = 1e15
_ARRAY_POSITION_PATTERN = r"^(?P<prefix>X?|.*[_:-])(?P<x>\d+(?:\.\d+)?)x(?P<y>\d+(?:\.\d+)?)$"
_IN_TISSUE_VALUES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "na": True}


def build_slide(
    dataset: RawDataset, source: SpotsSource, options: ReadOptions, coordinate_table: RawDataset | None = None
) -> Slide:
    """Validate `dataset` and convert it to a slide, without loading its counts.

    Parameters
    ----------
    dataset
        Spots in rows.
    source
        Only `sample_column`, `one_slide` and `coordinate_columns` are used.
    options
        The options with which `dataset` was read.
    coordinate_table
        Coordinates and further annotations, matched by spot name.
    """
    n_rows, n_genes = len(dataset.row_names), len(dataset.genes)
    if not n_rows or (dataset.counts is not None and not n_genes):
        raise DataError(f"{dataset.source_name}: is empty, with {n_rows} spots and {n_genes} genes.")
    validate_count_scale(dataset, options)
    if coordinate_table is not None:
        logger.info("Coordinates: %s", coordinate_table.source_name)
        dataset = _join_coordinates(dataset, coordinate_table, source.sample_column)
    elif source.coordinate_columns and dataset.counts is not None:
        dataset = replace(dataset, coordinates=_read_coordinate_columns(dataset, source.coordinate_columns))
    elif dataset.coordinates is None:
        dataset = replace(dataset, coordinates=_parse_array_positions(dataset.row_names))
    if (in_tissue_mask := find_in_tissue_mask(dataset)) is not None:
        dataset = _remove_off_tissue_spots(dataset, in_tissue_mask)
    samples, origin = None, ""
    if source.sample_column or not source.one_slide:
        samples, origin = detect_samples(dataset, source.sample_column)
    spots, metadata = build_spot_keys(dataset, samples), dict(dataset.metadata)
    if samples is not None:
        metadata |= {"samples": list(samples.categories), "samples_from": origin}
        metadata["keys"] = "barcode" if spots is dataset.row_names else "sample:barcode"
        logger.info("%s: %d samples, from %s.", dataset.source_name, len(samples.categories), origin)
    coordinates = _validate_coordinates(dataset, spots)
    slot_text = f", counts from {metadata['slot']}" if "slot" in metadata else ""
    gene_text = "" if dataset.counts is None else f" × {n_genes:,} genes"
    logger.info(f"Slide: {len(spots):,} spots{gene_text} ({metadata['layout']}{slot_text}).")
    visium_headers = set(map(normalize_header, VISIUM_COLUMNS))
    columns = {name: read for name, read in dataset.annotations.items() if normalize_header(name) not in visium_headers}
    slide = Slide(dataset.source_name, spots.rename(None), dataset.genes, dataset.counts, coordinates, samples)
    return replace(slide, files=dataset.files, metadata=metadata, annotations=columns)


def _read_coordinate_columns(dataset: RawDataset, names: Sequence[str]) -> np.ndarray:
    """Return the annotations `names` as coordinates of shape (n_rows, 2), with NaN for missing values."""
    columns = []
    for name in names:
        values = dataset.annotations[resolve_name(dataset.annotations, name, dataset.source_name)]().astype(object)
        try:
            columns.append(values.mask(values.isna() | values.isin(["", "NA"]), np.nan).to_numpy(np.float64))
        except (TypeError, ValueError) as error:
            raise DataError(
                f"{dataset.source_name}: column {name!r} is not numeric ({error}). Select x and y."
            ) from error
    return np.column_stack(columns)


def _parse_array_positions(names: pd.Index) -> np.ndarray | None:
    """Return the coordinates in names such as `10x12`, or None unless all have that form and one prefix."""
    if "x" not in names[0]:
        return None
    fields = pc.extract_regex(to_arrow_strings(names), _ARRAY_POSITION_PATTERN)
    if fields.null_count or len(pc.unique(pc.struct_field(fields, "prefix"))) > 1:
        return None
    logger.info("Coordinates: the array positions in the spot names, such as %r.", names[0])
    return np.column_stack([pc.struct_field(fields, axis).cast("float64").to_numpy() for axis in "xy"])


def _join_coordinates(dataset: RawDataset, table: RawDataset, sample_columns: Sequence[str]) -> RawDataset:
    """Left-join the coordinates and annotations of `table` on spot name, or on sample and name if names repeat."""
    assert table.coordinates is not None
    table_keys, dataset_keys = table.row_names, dataset.row_names
    if has_duplicates(table_keys):
        table_keys = build_spot_keys(table, detect_samples(table, sample_columns)[0])
        dataset_keys = build_spot_keys(dataset, detect_samples(dataset, sample_columns)[0])
    validate_unique(table_keys, table.source_name)
    rows = align_spots(table_keys, dataset_keys, table.source_name)
    coordinates = np.where(rows[:, None] >= 0, table.coordinates[rows], np.nan)
    annotations = {**dataset.annotations, **take_annotations(table.annotations, rows)}
    files, metadata = dataset.files + table.files, table.metadata | dataset.metadata
    return replace(dataset, coordinates=coordinates, annotations=annotations, files=files, metadata=metadata)


def find_in_tissue_mask(dataset: RawDataset) -> np.ndarray | None:
    """Return the `in_tissue` annotation as a mask of shape (n_rows,), or None if no spot is marked off tissue."""
    column = find_name(dataset.annotations, "in_tissue")
    if column is None:
        return None
    labels = to_labels(dataset.annotations[column]())
    values = [name.lower().removesuffix(".0") for name in labels.categories]
    if invalid_values := format_name_list(value for value in values if value not in _IN_TISSUE_VALUES):
        raise DataError(f"{dataset.source_name}: column {column!r} has {invalid_values}; expected 1 (in tissue) or 0.")
    mask = np.array([*(_IN_TISSUE_VALUES[value] for value in values), True])[labels.codes]  # missing is in tissue
    if not mask.any():
        raise DataError(f"{dataset.source_name}: no spot is in tissue ({column} is always 0). Check the coordinates.")
    return None if mask.all() else mask


def _remove_off_tissue_spots(dataset: RawDataset, in_tissue_mask: np.ndarray) -> RawDataset:
    """Restrict every per-row field of `dataset` to `in_tissue_mask`."""
    n_off_tissue = int((~in_tissue_mask).sum())
    logger.info(f"{dataset.source_name}: excluded {n_off_tissue:,} barcodes that are off tissue.")
    return replace(
        dataset,
        row_names=dataset.row_names[in_tissue_mask],
        counts=dataset.counts and SubsetCountSource(dataset.counts, in_tissue_mask),
        coordinates=None if dataset.coordinates is None else dataset.coordinates[in_tissue_mask],
        annotations=take_annotations(dataset.annotations, np.flatnonzero(in_tissue_mask)),
        metadata=dataset.metadata | {"n_off_tissue": n_off_tissue},
    )


def _validate_coordinates(dataset: RawDataset, spots: pd.Index) -> np.ndarray | None:
    """Reject out-of-range coordinates, and return the coordinates with NaN in both columns of incomplete rows."""
    coordinates = dataset.coordinates
    if coordinates is None:
        return None
    is_missing = ~(np.isfinite(coordinates[:, 0]) & np.isfinite(coordinates[:, 1]))
    if (is_out_of_range := (np.abs(coordinates) > _MAX_ABSOLUTE_COORDINATE).any(axis=1) & ~is_missing).any():
        raise DataError(
            f"{dataset.source_name}: the coordinates of {format_name_list(spots[is_out_of_range])} exceed "
            f"{_MAX_ABSOLUTE_COORDINATE:g} in magnitude. Leave unknown coordinates blank."
        )
    if not is_missing.any():
        return coordinates
    emit_warning(
        f"{dataset.source_name}: {is_missing.sum():,} of {len(spots):,} spots have no coordinates "
        f"({format_name_list(spots[is_missing])}). They are fitted, but have no neighbors."
    )
    return np.where(is_missing[:, None], np.nan, coordinates)
