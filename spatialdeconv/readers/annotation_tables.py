"""Tables of labels and values per spot, cell, gene or cell type."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.datatypes.dataset import RawDataset, build_gene_table, to_labels
from spatialdeconv.datatypes.names import (
    GENE_KEYS,
    SPOT_KEYS,
    TYPE_KEYS,
    find_name,
    normalize_header,
    unescape_type_name,
    validate_unique,
)
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.preprocessing.gene_matching import align_gene_weights
from spatialdeconv.preprocessing.name_matching import merge_label_spellings
from spatialdeconv.preprocessing.spot_matching import align_spots
from spatialdeconv.readers.discovery import find_type_dictionary
from spatialdeconv.readers.regions import REGION_COLUMNS, read_slide_regions
from spatialdeconv.readers.registry import is_table_file
from spatialdeconv.readers.tabular.columns import build_annotations, build_columns_error, get_row_names, validate_header
from spatialdeconv.readers.tabular.roles import has_malformed_numbers, validate_key_column
from spatialdeconv.readers.tabular.table import InputTable, read_table
from spatialdeconv.runtime.events import emit_warning

_GENE_LIST_HEADERS = (*GENE_KEYS, "names", "marker", "markers")


def read_spot_values(path: Path, columns: Sequence[str] = ()) -> pd.DataFrame:
    """Read `columns`, by default all numeric ones, as float64 indexed by spot. Missing values are NaN."""
    table = read_table(path)
    key_column = table.detect_key_column(SPOT_KEYS)
    validate_key_column(table, key_column)
    indices = [table.require_column(name) for name in columns]
    if not columns:
        candidates = table.get_other_columns(key_column, *(table.find_composite_key() or ()))
        indices = [
            index for index in candidates if not table.is_text_column(index) or has_malformed_numbers(table, index)
        ]
        if not indices:
            raise build_columns_error(table, "a column of spots and at least one numeric column")
        if text_columns := [table.header[index] for index in candidates if index not in indices]:
            emit_warning(f"{path}: ignored the text columns {format_name_list(text_columns, 8)}.")
    validate_header(table, indices)
    names = pd.Index(list(columns) or [unescape_type_name(table.header[index]) for index in indices])
    validate_unique(names, path, "column")
    values = table.parse_numbers(indices)
    spots = get_row_names(table, key_column, "spot")
    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0]
        raise DataError(f"{path}: row {spots[row]!r}, column {names[column]!r} is infinite; expected a finite number.")
    return pd.DataFrame(values, spots, names, copy=False)


def _read_key_value_table(
    path: Path, key_names: Sequence[str], column: str | None, *default_columns: str
) -> tuple[InputTable, int, int]:
    """Read a table, and return it with the indices of its key column and its value column."""
    table = read_table(path, has_header=None if column is None else True)
    key_column = table.detect_key_column(key_names)
    other_columns = table.get_other_columns(key_column, *(table.find_composite_key() or ()))
    candidates = other_columns if column is None else [table.require_column(column)]
    value_column = candidates[0] if len(candidates) == 1 else table.find_column(*default_columns)
    if value_column is None or value_column == key_column:
        raise build_columns_error(table, f"{key_names[0]!r} and {default_columns[0]!r}, or an option that selects one")
    return table, key_column, value_column


def read_spot_labels(path: Path, column: str | None = None) -> pd.Series:
    """Read string labels indexed by spot. Blank labels are NaN."""
    table, key_column, value_column = _read_key_value_table(path, SPOT_KEYS, column, *REGION_COLUMNS)
    labels = np.asarray(merge_label_spellings(to_labels(table.get_text(value_column).to_series()), path), object)
    return pd.Series(labels, get_row_names(table, key_column, "spot"), name=table.header[value_column])


def read_regions(path: Path, column: str | None, spots: pd.Index, slide: Slide | None = None) -> pd.Categorical:
    """Read the region of each of `spots`. Spots that are absent or unlabeled are NaN.

    `path` is a table, or a slide with the annotation `column`. If it is the path of `slide`, it is not read again.
    """
    if slide is not None and slide.source_name == str(path):
        labels = read_slide_regions(path, column, slide)
    elif path.is_dir() or not is_table_file(path):
        labels = read_slide_regions(path, column)
    else:
        labels = read_spot_labels(path, column)
    return pd.Categorical(labels).take(align_spots(labels.index, spots, path), allow_fill=True)


def read_label_table(path: Path) -> RawDataset:
    """Read the annotations of reference cells, as a dataset without counts."""
    table = read_table(path, has_header=None)
    key_column = table.detect_key_column(SPOT_KEYS)
    cells = get_row_names(table, key_column, "cell")
    annotations = build_annotations(table, table.get_other_columns(key_column))
    dictionary_path, cluster_column = find_type_dictionary(path), find_name(annotations, "cluster")
    if dictionary_path is None or cluster_column is None:
        return RawDataset(str(path), cells, build_gene_table([]), None, annotations, files=(path,))
    types = _translate_clusters(annotations[cluster_column](), dictionary_path)
    annotations = {**annotations, cluster_column: types.copy}
    return RawDataset(str(path), cells, build_gene_table([]), None, annotations, files=(path, dictionary_path))


def _translate_clusters(clusters: pd.Series, path: Path) -> pd.Series:
    """Replace cluster numbers with the names in RCTD's dictionary of `Cluster` and `Name`."""
    table, key_column, value_column = _read_key_value_table(path, ("cluster",), None, "name")
    names = pd.Series(get_row_names(table, value_column, "type", False), get_row_names(table, key_column, "cluster"))
    if unknown := format_name_list(clusters[~clusters.isin([*names.index, ""])].unique()):
        raise DataError(f"{path}: has no name for the clusters {unknown}. Add one row for each.")
    return clusters.map(names)


def _read_nonnegative_values(path: Path, key_names: Sequence[str], noun: str, *default_columns: str) -> pd.Series:
    table, key_column, value_column = _read_key_value_table(path, key_names, None, *default_columns)
    values = pd.Series(table.parse_numbers([value_column])[:, 0], get_row_names(table, key_column, noun).astype(object))
    if len(invalid := values[~np.isfinite(values) | (values < 0)]):
        raise DataError(f"{path}: {noun} {invalid.index[0]!r} has {invalid.iloc[0]:g}; expected a finite number >= 0.")
    return values


def read_gene_values(path: Path) -> pd.Series:
    """Read one finite, nonnegative number per gene."""
    return _read_nonnegative_values(path, GENE_KEYS, "gene", "weight", "value")


def read_gene_weights(path: Path | None, gene_names: pd.Index, gene_ids: pd.Series | pd.Index) -> np.ndarray:
    """Read weights of shape (n_genes,), matched by name and then by ID. If `path` is None, all weights are 1."""
    if path is None:
        return np.ones(len(gene_names))
    return align_gene_weights(read_gene_values(path), gene_names, gene_ids, path)


def read_type_values(path: Path) -> pd.Series:
    """Read one finite, nonnegative number per cell type."""
    return _read_nonnegative_values(path, TYPE_KEYS, "type", "rna_per_cell", "rna", "value")


def read_type_labels(path: Path) -> pd.Series:
    """Read the class of each cell type."""
    table, key_column, value_column = _read_key_value_table(path, TYPE_KEYS, None, "class", "parent")
    classes = get_row_names(table, value_column, "class", require_unique=False)
    return pd.Series(classes, get_row_names(table, key_column, "type"), dtype=object)


def read_gene_list(path: Path) -> pd.Index:
    """Read the gene columns of a table or, if it has none, every text column, such as the markers of each type.

    A header is included, since it matches no gene.
    """
    table = read_table(path, has_header=False, delimiters="\t;,")
    columns = [table.get_text(index).astype(object) for index in range(len(table.header))]
    gene_columns = [column for column in columns if normalize_header(column[0]) in _GENE_LIST_HEADERS]
    text_columns = [
        column for column in columns if pd.isna(pd.to_numeric(column[1:][column[1:] != ""], "coerce")).any()
    ]
    names = pd.Index(np.concatenate((len(table) > 1 and (gene_columns or text_columns)) or columns), dtype=object)
    return names[names != ""]


def read_ortholog_columns(path: Path) -> list[pd.Index]:
    """Read every column of an ortholog table, with "" for missing genes. A header is included as a row."""
    table = read_table(path, has_header=False)
    if len(table.header) < 2:
        raise DataError(f"{path}: has one column; expected a column of genes for each of the two species.")
    return [(column := table.get_text(index)).where(column != "NA", "") for index in range(len(table.header))]
