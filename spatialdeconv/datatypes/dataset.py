"""The format-independent output of a reader, before it is converted to a slide or a reference."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.config.choices import GeneAxis
from spatialdeconv.datatypes.containers import Annotations
from spatialdeconv.datatypes.count_source import CountSource
from spatialdeconv.datatypes.names import resolve_name
from spatialdeconv.errors import DataError, format_name_list

MAX_ROWS = 100_000_000
MAX_FEATURES = 1_000_000


class InputFormat(StrEnum):
    """Values of `metadata["layout"]`, as written to run.json."""

    ANNDATA = "AnnData"
    SPATIALDATA = "SpatialData"
    TENX_HDF5 = "10x HDF5"
    MATRIX_MARKET = "Matrix Market"
    STEREOSEQ_GEM = "Stereo-seq GEM"
    COSMX = "CosMx"
    MERSCOPE = "MERSCOPE"
    SEURAT = "Seurat"
    SUMMARIZED_EXPERIMENT = "SummarizedExperiment"
    R_MATRIX = "R matrix"
    TABLE = "table"
    COORDINATES = "coordinates"
    CELL_OUTLINES = "cell outlines"
    SIGNATURES = "signatures"
    SUMMARY = "summary"


@dataclass(frozen=True)
class ReadOptions:
    """Settings and context for reading one matrix. Undocumented fields are the config keys of the same name."""

    require_counts: bool  # True for the count model; least squares accepts any scale
    fractional_counts: bool = False
    flag_prefix: str = "--"  # prefix of this input's command-line flags, for messages
    layer: str | None = None
    table: str | None = None
    bin_size: float | None = None
    segmented: bool = False
    genes_in: GeneAxis | None = None
    annotation_columns: tuple[str, ...] = ()  # columns of a count table that are not genes, even if numeric
    coordinate_columns: tuple[str, ...] = ()
    known_rows: pd.Index | None = None  # spot or cell names from a coordinate or label table
    get_known_genes: Callable[[], Iterable[str]] = tuple  # called only if the orientation of a table is ambiguous


@dataclass(frozen=True)
class RawDataset:
    """Rows (spots or cells) with optional counts, annotations and coordinates. Fields are as in `Slide`."""

    source_name: str
    row_names: pd.Index  # may contain duplicates
    genes: pd.DataFrame
    counts: CountSource | None
    annotations: Annotations = field(default_factory=dict)
    coordinates: np.ndarray | None = None
    files: tuple[Path, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)
    scale_validated: bool = False  # the reader checked the scale of the values, or their dtype is integer
    sample_columns: tuple[str, ...] = ()  # annotations that identify samples according to the file format


def validate_matrix_size(source_name: object, n_rows: int, n_features: int) -> None:
    """Raise `DataError` if a declared shape exceeds MAX_ROWS × MAX_FEATURES. Call this before allocating."""
    if n_rows > MAX_ROWS or n_features > MAX_FEATURES:
        raise DataError(
            f"{source_name}: {n_rows:,} spots or cells × {n_features:,} genes exceeds the limit of "
            f"{MAX_ROWS:,} × {MAX_FEATURES:,}. Split the file, or check that it is not transposed."
        )


def build_gene_table(ids: Iterable[str], symbols: Iterable[str | None] | None = None) -> pd.DataFrame:
    """Return the `id` and `name` columns of `Slide.genes`. Duplicate IDs get the suffixes #2, #3 and so on."""
    gene_ids = pd.Series(np.asarray(ids, object), dtype=object)
    names = gene_ids if symbols is None else pd.Series(np.asarray(symbols, object), dtype=object)
    names = names.where(names.notna() & (names != ""), gene_ids)
    if not gene_ids.is_unique:
        occurrence = gene_ids.groupby(gene_ids).cumcount() + 1
        gene_ids = gene_ids.where(occurrence == 1, gene_ids + "#" + occurrence.astype(str))
    return pd.DataFrame({"id": gene_ids, "name": names})


def to_labels(values: pd.Series) -> pd.Categorical:
    """Convert a column to sorted string categories, dropping unused ones. Blanks are missing; `NA` is a label."""
    labels = pd.Categorical(values)
    names = [str(int(name) if isinstance(name, float) and name.is_integer() else name) for name in labels.categories]
    is_used = np.bincount(labels.codes + np.int64(1), minlength=len(names) + 1)[1:] > 0
    used_names = pd.Series([name.strip() or None for name in names], dtype=object).where(is_used)
    codes, categories = pd.factorize(used_names, sort=True)
    return pd.Categorical.from_codes(np.append(codes, -1)[labels.codes], categories)


def take_annotations(annotations: Annotations, rows: np.ndarray) -> Annotations:
    """Return lazy columns that contain the row indices `rows`. The index -1 yields a missing value."""

    def read_column(name: str) -> pd.Series:
        return pd.Series(annotations[name]().array.take(rows, allow_fill=True))

    return {name: partial(read_column, name) for name in annotations}


def select_table(source_name: object, names: list[str], options: ReadOptions, plural_noun: str) -> str:
    """Return `options.table`, or the only entry of `names`, for a file that can contain several matrices."""
    if options.table is not None:
        return resolve_name(names, options.table, source_name, "table")
    if len(names) > 1:
        raise DataError(
            f"{source_name}: contains the {plural_noun} {format_name_list(names, 10)}. "
            f"Select one with {options.flag_prefix}table."
        )
    return names[0]
