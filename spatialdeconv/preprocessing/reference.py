"""Conversion of a `RawDataset` to a `Reference`, and validation of the result."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd

from spatialdeconv.config.inputs import DEFAULT_LABEL_COLUMN, ReferenceSource
from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.datatypes.dataset import InputFormat, RawDataset, ReadOptions, take_annotations, to_labels
from spatialdeconv.datatypes.names import resolve_name, unescape_type_name
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.preprocessing.cell_labels import MAX_TYPES, select_labels
from spatialdeconv.preprocessing.name_matching import match_type_names
from spatialdeconv.preprocessing.reference_statistics import summarize_cells
from spatialdeconv.preprocessing.scale_detection import validate_count_scale, validate_linear_profiles
from spatialdeconv.preprocessing.signature_validation import has_cell_names, is_cell_matrix, validate_signature_values
from spatialdeconv.preprocessing.spot_matching import align_spots
from spatialdeconv.runtime.events import emit_warning

logger = logging.getLogger(__name__)

_SMALL_TYPE_THRESHOLD = 25  # cells
_MIN_MEAN_COLUMNS_PER_TYPE = 5  # with fewer, `B.1` and `B.2` could be numbered subtypes


def build_reference(
    dataset: RawDataset, source: ReferenceSource, options: ReadOptions, label_table: RawDataset | None = None
) -> Reference:
    """Summarize labeled cells, or convert a signature table.

    Parameters
    ----------
    dataset
        Cells or signatures in rows.
    source
        Only `label`, `donor` and `class_column` are used.
    options
        The options with which `dataset` was read.
    label_table
        Annotations that replace those of `dataset`, matched by cell name.
    """
    if dataset.counts is None or not len(dataset.row_names) or not len(dataset.genes):
        raise DataError(f"{dataset.source_name}: has no expression values. Provide labeled cells or a signature table.")
    if label_table is not None:
        rows = align_spots(label_table.row_names, dataset.row_names, label_table.source_name)
        annotations = take_annotations(label_table.annotations, rows)
        dataset = replace(dataset, annotations=annotations, files=dataset.files + label_table.files)
    elif dataset.metadata["layout"] in (InputFormat.TABLE, InputFormat.R_MATRIX) and not dataset.annotations:
        names = _strip_duplicate_suffixes(dataset.row_names)
        if not names.has_duplicates:
            if source.class_column is not None:
                raise DataError(f"{dataset.source_name}: has no cells, which --class-column requires. Use --classes.")
            return _convert_signatures(dataset, options.require_counts)
        # CIBERSORTx tables name each cell by its type. A few duplicates indicate an error in a signature table.
        if 2 * names.nunique() > len(names):
            duplicates = format_name_list(names[names.duplicated()].unique())
            raise DataError(f"{dataset.source_name}: has more than one profile named {duplicates}. Use unique names.")
        dataset = replace(dataset, row_names=names, annotations={source.label or DEFAULT_LABEL_COLUMN: names.to_series})
    label_source = (label_table or dataset).source_name
    labels, column = select_labels(dataset, source.label, label_source)
    validate_count_scale(dataset, options)
    metadata = dataset.metadata | {"label": column, "n_cells": len(labels), "n_unlabelled": int(labels.isna().sum())}
    donors = None
    if source.donor is not None:
        donors = to_labels(dataset.annotations[resolve_name(dataset.annotations, source.donor, label_source)]())
        metadata |= {"donor": source.donor, "n_donors": len(donors.categories)}
    classes = _find_classes(dataset, labels, source.class_column, label_source) if source.class_column else None
    reference = summarize_cells(dataset, labels, donors, options)
    return replace(reference, classes=classes, metadata=metadata)


def _find_classes(dataset: RawDataset, labels: pd.Categorical, column: str, source_name: str) -> tuple[str, ...]:
    """Return the value of the annotation `column` for each type. The cells of a type must agree."""
    cell_classes = to_labels(dataset.annotations[resolve_name(dataset.annotations, column, source_name)]())
    pairs = pd.DataFrame({"type": labels, "class": cell_classes}).dropna().drop_duplicates()
    classes = [pairs["class"][pairs["type"] == name].tolist() for name in labels.categories]
    for name, values in zip(labels.categories, classes, strict=True):
        if len(values) != 1:
            raise DataError(
                f"{source_name}: the cells of {name!r} have {len(values)} values in {column!r} "
                f"({format_name_list(values)}); expected one. Select a coarser column, or pass a table as --classes."
            )
    return tuple(values[0] for values in classes)


def _strip_duplicate_suffixes(names: pd.Index) -> pd.Index:
    """Revert the numbering `B`, `B.1`, `B.2` that R and pandas apply to duplicate headers."""
    bases = names.str.replace(r"\.\d+$", "", regex=True)
    bases = bases.where(bases.isin(names), names)
    return bases if _MIN_MEAN_COLUMNS_PER_TYPE * bases.nunique() <= len(names) else names


def _convert_signatures(dataset: RawDataset, require_counts: bool) -> Reference:
    """Use each row as the profile of one type, unless the rows resemble unlabeled cells."""
    assert dataset.counts is not None
    names = dataset.row_names
    unlabeled_error = DataError(
        f"{dataset.source_name}: appears to contain {len(names):,} cells ({format_name_list(names)}); expected one "
        f"profile for each of at most {MAX_TYPES:,} types. Add --labels with a table of cell and cell_type."
    )
    if len(names) > MAX_TYPES or has_cell_names(names):
        raise unlabeled_error
    means = np.ascontiguousarray(np.vstack([block.toarray() for block in dataset.counts.iter_blocks()]).T, np.float64)
    if is_cell_matrix(names, means):
        raise unlabeled_error
    if require_counts:
        validate_signature_values(dataset.source_name, names, means)
        validate_linear_profiles(dataset.source_name, means)
    types = tuple(unescape_type_name(name, "gene") for name in names)
    metadata = dataset.metadata | {"layout": InputFormat.SIGNATURES}
    return Reference(dataset.source_name, dataset.genes, types, means, files=dataset.files, metadata=metadata)


def get_values_by_type(values: pd.Series, reference: Reference, source_name: object) -> np.ndarray:
    """Return `values`, which are indexed by type name, in the order of `reference.types`."""
    rows = match_type_names(list(values.index), reference.types, source_name)
    if missing_types := format_name_list(np.array(reference.types)[rows < 0], 8):
        raise DataError(f"{source_name}: has no row for {missing_types}. List every type of the reference.")
    return values.to_numpy()[rows]


def validate_reference(reference: Reference, require_counts: bool) -> None:
    """Raise `DataError` for a non-positive `rna_per_cell` and, for the count model, negative or all-zero profiles."""
    source_name, types = reference.source_name, np.array(reference.types)
    if require_counts and reference.means.min() < 0:
        row, column = np.argwhere(reference.means < 0)[0]
        raise DataError(
            f"{source_name}: gene {reference.genes['name'].iloc[row]!r} is {reference.means[row, column]:g} in "
            f"{reference.types[column]!r}. The count model requires non-negative expression on a linear scale."
        )
    if require_counts and (empty_types := format_name_list(types[~reference.means.any(axis=0)])):
        raise DataError(f"{source_name}: {empty_types} expresses no gene. Remove it, or list it in `drop`.")
    if reference.rna_per_cell is not None and (invalid_types := format_name_list(types[~(reference.rna_per_cell > 0)])):
        raise DataError(f"{source_name}: `rna_per_cell` must be above 0 for {invalid_types}.")


def log_reference(reference: Reference) -> None:
    """Log the size and origin of `reference`, and warn about types with few cells."""
    metadata = reference.metadata
    origin = str(metadata["layout"])
    origin += f", {metadata['n_cells']:,} cells labeled by {metadata['label']!r}" if "label" in metadata else ""
    origin += f", counts from {metadata['slot']}" if "slot" in metadata else ""
    logger.info(f"Reference: {len(reference.types)} types × {len(reference.genes):,} genes ({origin}).")
    if reference.n_cells is not None:
        sizes = zip(reference.types, reference.n_cells, strict=True)
        if small_types := ", ".join(f"{name!r} ({size:.0f})" for name, size in sizes if size < _SMALL_TYPE_THRESHOLD):
            emit_warning(
                f"Types with fewer than {_SMALL_TYPE_THRESHOLD} cells have noisy profiles: {small_types}. "
                "They are included; use `merge` or `drop` to change that."
            )
