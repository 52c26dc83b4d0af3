"""Conversion of AnnData fields to a `RawDataset`, shared by the file reader and the in-memory API."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.datatypes.containers import Annotations
from spatialdeconv.datatypes.count_source import BLOCK_ENTRIES, CountSource, InMemoryCountSource, SubsetCountSource
from spatialdeconv.datatypes.dataset import InputFormat, RawDataset, ReadOptions, build_gene_table, to_labels
from spatialdeconv.datatypes.names import find_coordinate_columns, find_name, normalize_header, to_string_index
from spatialdeconv.errors import CorruptFileError, DataError, NonCountDataError, format_name_list, format_suggestion
from spatialdeconv.preprocessing.scale_detection import Scale, detect_scale
from spatialdeconv.runtime.events import emit_warning

SPATIAL_KEYS = ("spatial", "X_spatial")
_COUNT_LAYERS = ("counts", "count", "rawcounts", "raw", "umi", "umis", "umicounts")
_VELOCITY_LAYERS = ("layers/spliced", "layers/unspliced", "layers/ambiguous")
_ID_COLUMNS = ("gene_ids", "gene_id", "ensembl_id", "ensembl_ids", "ensembl", "feature_id", "accession")
_SYMBOL_COLUMNS = (
    *("feature_name", "gene_symbols", "gene_symbol", "gene_name", "gene_names", "symbol", "gene"),
    *("hgnc_symbol", "mgi_symbol", "gene_short_name", "features"),
)


@dataclass(frozen=True)
class MatrixSlot:
    """One matrix of an AnnData: `X`, `raw.X` or a layer."""

    shape: tuple[int, int]
    counts: CountSource
    probe_scale: Callable[[], Scale | None] = lambda: None  # faster than reading a block; None if inconclusive

    @cached_property
    def scale(self) -> Scale:
        """The scale of the first non-zero values. All values are validated later, when they are streamed."""
        blocks = (block for block in self.counts.iter_blocks() if block.nnz)
        return self.probe_scale() or detect_scale(next(blocks, sp.csr_array((1, 1))))


@dataclass(frozen=True)
class LazyFrame:
    """An `obs` or `var` table whose columns are read on demand."""

    index: pd.Index
    columns: Annotations

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """Wrap an in-memory table."""
        return cls(to_string_index(frame.index.astype(str)), {str(name): partial(frame.get, name) for name in frame})


@dataclass(frozen=True)
class ArrayCountSource:
    """A `CountSource` for a dense, sparse or backed matrix, which is converted to CSR only when it is read."""

    matrix: Any

    def iter_blocks(self) -> Iterator[sp.csr_array]:
        """Yield consecutive row blocks."""
        if sp.issparse(self.matrix):
            yield from InMemoryCountSource(sp.csr_array(self.matrix)).iter_blocks()
            return
        block_rows = max(1, 2 * BLOCK_ENTRIES // max(self.matrix.shape[1], 1))
        for start in range(0, self.matrix.shape[0], block_rows):
            yield sp.csr_array(self.matrix[start : start + block_rows].astype(np.float64))


def convert_anndata(adata: Any, options: ReadOptions, source_name: str, spatial_key: str | None = None) -> RawDataset:
    """Convert an AnnData object without modifying it. `spatial_key` defaults to the first of SPATIAL_KEYS."""
    matrices = {"X": adata.X, "raw.X": None if adata.raw is None else adata.raw.X}
    matrices |= {f"layers/{name}": matrix for name, matrix in adata.layers.items() if name is not None}
    matrices = {name: matrix for name, matrix in matrices.items() if matrix is not None}
    matrices = {name: matrix for name, matrix in matrices.items() if getattr(matrix, "nnz", 1)} or matrices
    slots = {name: MatrixSlot(matrix.shape, ArrayCountSource(matrix)) for name, matrix in matrices.items()}
    slot_name = select_slot(source_name, slots, options)
    if spatial_key is not None and spatial_key not in adata.obsm:
        raise DataError(f"{source_name}: has no obsm[{spatial_key!r}]. {format_suggestion(spatial_key, adata.obsm)}")
    spatial_key = spatial_key or find_name(adata.obsm, *SPATIAL_KEYS)
    spatial = None if spatial_key is None else adata.obsm[spatial_key]
    obs, var = LazyFrame.from_frame(adata.obs), LazyFrame.from_frame((adata.raw if slot_name == "raw.X" else adata).var)
    return build_dataset(source_name, slot_name, slots[slot_name], obs, var, spatial, "schema_version" in adata.uns)


def select_slot(source_name: str, slots: dict[str, MatrixSlot], options: ReadOptions) -> str:
    """Return the key of `slots` that `options.layer` names, or else the first one with an accepted scale."""
    if not slots:
        raise DataError(f"{source_name}: has no matrix in X, raw or layers. Save it again with its counts.")
    layers = [name for name in slots if name.startswith("layers/")]
    if options.layer is not None:
        aliases = (f"layers/{options.layer}", options.layer, "raw.X" if options.layer in ("raw", "raw/X") else None)
        candidates = [name for name in aliases if name in slots][:1]
        if not candidates:
            raise DataError(f"{source_name}: has no slot {options.layer!r}. {format_suggestion(options.layer, slots)}")
    else:
        count_layers = [name for name in layers if normalize_header(name.removeprefix("layers/")) in _COUNT_LAYERS]
        main_slots = [name for name in ("X", "raw.X") if name in slots]
        candidates = count_layers + main_slots if options.require_counts else main_slots + layers
    for name in candidates:
        # With `fractional_counts`, a corrected matrix takes precedence over raw counts in a later slot.
        if not options.require_counts or slots[name].scale.is_accepted(options):
            return name
    count_slots = [name for name in slots if slots[name].scale is Scale.COUNTS]
    if options.layer is None and len(count_slots) == 1 and normalize_header(count_slots[0]) not in _VELOCITY_LAYERS:
        return count_slots[0]
    rejected = candidates or layers
    problem = f"{source_name}: " + "; ".join(f"{name} contains {slots[name].scale}" for name in rejected)
    if count_slots:
        raise DataError(f"{problem}. Counts are in {format_name_list(count_slots, 8)}: set {options.flag_prefix}layer.")
    raise NonCountDataError(f"{problem}, and no slot contains counts. {slots[rejected[0]].scale.format_hint(options)}")


def build_dataset(
    source_name: str,
    slot_name: str,
    slot: MatrixSlot,
    obs: LazyFrame,
    var: LazyFrame,
    spatial: Any,
    is_cellxgene: bool = False,
) -> RawDataset:
    """Assemble a dataset from the selected slot, its `obs` and `var`, and `obsm["spatial"]` or None.

    `is_cellxgene` states that the file declares the CELLxGENE schema, which is also recognized by its columns.
    """
    if slot.shape != (len(obs.index), len(var.index)):
        mismatch = f"{slot_name} has shape {slot.shape}, but obs has {len(obs.index)} rows and var {len(var.index)}"
        raise CorruptFileError.from_cause(source_name, mismatch)
    genes, counts = _extract_genes(var), slot.counts
    keep_mask = ~is_deprecated_probe(genes["id"]) & ~is_deprecated_probe(var.index)
    if (type_column := find_name(var.columns, "feature_types", "feature_type", "type")) is not None:
        feature_types = var.columns[type_column]()
        if (is_gene := is_gene_expression(feature_types)).any():  # CELLxGENE stores biotypes in the same column
            keep_mask &= is_gene | to_labels(feature_types).isna()  # an outer join leaves some feature types missing
    if not keep_mask.all():
        genes, counts = genes[keep_mask].reset_index(drop=True), SubsetCountSource(counts, column_mask=keep_mask)
    if "cell_type" in obs.columns and (is_cellxgene or "cell_type_ontology_term_id" in obs.columns):
        obs = replace(obs, columns={**obs.columns, "cell_type": partial(_read_known_types, obs.columns["cell_type"])})
    metadata = {"layout": InputFormat.ANNDATA, "slot": slot_name}
    dataset = RawDataset(source_name, obs.index, genes, counts, obs.columns, metadata=metadata, scale_validated=True)
    coordinates = _extract_coordinates(source_name, spatial, obs)
    if coordinates is None or coordinates.shape[1] == 2:
        return replace(dataset, coordinates=coordinates)
    if len(np.unique(coordinates[:, 2])) > 1:
        emit_warning(f"{source_name}: only x and y are used. If z identifies sections, add --sample-column z.")
    annotations: Annotations = {"z": partial(pd.Series, coordinates[:, 2]), **obs.columns}
    return replace(dataset, coordinates=np.ascontiguousarray(coordinates[:, :2]), annotations=annotations)


def _read_known_types(read_column: Callable[[], pd.Series]) -> pd.Series:
    """Read CELLxGENE's `cell_type`, whose schema reserves `unknown` and `na` for cells without a label."""
    values = read_column()
    return values.mask(values.isin(["unknown", "na"]))


def is_deprecated_probe(gene_ids: pd.Index | pd.Series) -> np.ndarray:
    """Return a boolean mask of the IDs that 10x excludes from a filtered matrix. Seurat rewrites `_` as `-`."""
    return np.asarray(gene_ids.str.startswith(("DEPRECATED_", "DEPRECATED-")), bool)


def is_gene_expression(feature_types: pd.Index | pd.Series) -> np.ndarray:
    """Return a boolean mask of the 10x feature types that denote genes."""
    return np.asarray(feature_types.astype(str).str.strip().str.lower().isin(["gene expression", "gex"]), bool)


def _extract_genes(var: LazyFrame) -> pd.DataFrame:
    """Build the gene table from the ID and symbol columns of `var`, using its index for missing values."""
    id_column, symbol_column = find_name(var.columns, *_ID_COLUMNS), find_name(var.columns, *_SYMBOL_COLUMNS)
    index = pd.Series(var.index, dtype=object)

    def read_column(name: str | None) -> pd.Series:
        values = index if name is None else np.asarray(var.columns[name](), object)
        return index.mask(pd.notna(values) & (pd.Series(values).fillna("") != ""), values).astype(str)

    genes = build_gene_table(read_column(id_column), read_column(symbol_column))
    if id_column and symbol_column and not (index.equals(genes["id"]) or index.str.match("ENS").any()):
        genes["name"] = index
    return genes


def _extract_coordinates(source_name: str, spatial: Any, obs: LazyFrame) -> np.ndarray | None:
    """Convert `spatial`, or else the coordinate columns of `obs`, to an array with at least two columns."""
    location = f"{source_name}: obsm['spatial']"
    if isinstance(spatial, pd.DataFrame):
        columns = find_coordinate_columns(spatial.columns)
        if columns is None and spatial.shape[1] > 2 and not str(spatial.columns[0]).isdigit():
            raise DataError(f"{location} has the columns {format_name_list(spatial, 8)}. Name two of them `x` and `y`.")
        spatial = spatial[list(columns or spatial.columns)]
    elif spatial is None:
        if (columns := find_coordinate_columns(obs.columns)) is None:
            return None
        spatial = np.column_stack([pd.to_numeric(obs.columns[name](), errors="coerce") for name in columns])
    try:
        coordinates = np.ascontiguousarray(spatial, np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"{location} is not numeric ({error}). Store x and y as numbers.") from error
    if coordinates.ndim != 2 or coordinates.shape[0] != len(obs.index) or coordinates.shape[1] < 2:
        raise DataError(f"{location} has shape {coordinates.shape}; expected ({len(obs.index)}, 2), with x and y.")
    return coordinates
