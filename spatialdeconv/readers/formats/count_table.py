"""Dense tables of counts or signatures, with genes in rows or in columns."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse as sp

from spatialdeconv.config.choices import GeneAxis
from spatialdeconv.datatypes import names
from spatialdeconv.datatypes.dataset import InputFormat, RawDataset, ReadOptions, build_gene_table, validate_matrix_size
from spatialdeconv.datatypes.names import GENE_KEYS, SPOT_KEYS, TYPE_KEYS, find_coordinate_columns, normalize_header
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.preprocessing.spot_matching import match_names
from spatialdeconv.readers.chunked_matrices import convert_dense_to_csr, transpose_source
from spatialdeconv.readers.coordinates import read_coordinates
from spatialdeconv.readers.tabular import columns
from spatialdeconv.readers.tabular.dialect import is_number
from spatialdeconv.readers.tabular.roles import (
    ColumnRole,
    ColumnRoles,
    assign_matrix_roles,
    validate_key_column,
    validate_text_columns,
)
from spatialdeconv.readers.tabular.table import InputTable, iter_table_batches
from spatialdeconv.runtime.events import emit_warning

logger = logging.getLogger(__name__)

_SPOT_PATTERN = re.compile(names.BARCODE_PATTERN.pattern + r"|(?i:^(spot|cell|bin|bead)[ _.-]?\d)|^X?\d+[x_]\d+$")
_GENE_PATTERN = re.compile(r"(?i)^(ENS[A-Z]*G\d{6}|gene[ _.-]?\d|mt[-.](co|nd)\d|(rp[ls]\d+|actb|gapdh|malat1|ptprc)$)")
_MARKER_HEADERS = ("p_val", "p_val_adj", "pvals", "pvals_adj", "padj", "avg_log2FC", "avg_logFC", "logfoldchanges")
_BIOMART_SYMBOL_HEADERS = ("external_gene_name", "hgnc_symbol", "mgi_symbol")
_MAX_SAMPLE_NAMES = 50_000


@dataclass(frozen=True)
class _BlockListSource:
    blocks: list[sp.csr_array]

    def iter_blocks(self) -> Iterator[sp.csr_array]:
        return iter(self.blocks)


def read_count_table(path: Path, options: ReadOptions, default_genes_in: GeneAxis | None = None) -> RawDataset:
    """Read a table in batches, keeping only nonzero values. `default_genes_in` applies if detection fails."""
    batches = iter_table_batches(path)
    table = next(batches)
    key_column = table.detect_key_column((*GENE_KEYS, *SPOT_KEYS))
    roles = _assign_roles(table, key_column, options)
    value_columns = roles.select(ColumnRole.VALUE)
    annotation_columns = roles.select(ColumnRole.ANNOTATION, ColumnRole.TEXT)
    if not value_columns and (options.coordinate_columns or find_coordinate_columns(table.header)):
        return read_coordinates(path, options.coordinate_columns)
    if not value_columns:
        raise columns.build_columns_error(table, "at least one column of counts")
    columns.validate_header(table, value_columns)
    validate_key_column(table, key_column)
    blocks, label_batches, has_composite_key = [], [], table.find_composite_key() is not None
    for batch in filter(len, map(_drop_unassigned_transcripts, chain([table], batches))):
        blocks.append(_parse_sparse_block(batch, key_column, value_columns))
        label_cells = batch.cells.select([key_column, *annotation_columns])
        if has_composite_key:
            label_cells = label_cells.set_column(0, "key", names.to_arrow_strings(batch.get_keys(key_column)))
        label_batches.append(label_cells)
    if not blocks:
        raise DataError(f"{path}: contains only unassigned transcripts (cell_ID 0). Export it after segmentation.")
    label_header = [table.header[index] for index in (key_column, *annotation_columns)]
    labels = replace(table, header=label_header, cells=pa.concat_tables(label_batches))
    row_names = columns.get_row_names(labels, 0, "spot or gene", require_unique=False).rename(None)
    column_names = names.to_string_index([table.header[index] for index in value_columns])
    _validate_matrix_layout(table, labels, row_names, column_names)
    genes_in = options.genes_in or _detect_orientation(labels, row_names, column_names, options, default_genes_in)
    # The annotation columns depend on the orientation: a cell type can be named `spot`, but not `length`.
    oriented_options = replace(options, genes_in=genes_in)
    orientation_changed = (genes_in == "rows") != _has_gene_rows(table.header[key_column], options)
    if orientation_changed and value_columns != _assign_roles(table, key_column, oriented_options).select(
        ColumnRole.VALUE
    ):
        return read_count_table(path, oriented_options)
    metadata: dict[str, object] = {"layout": InputFormat.TABLE, "genes_in": genes_in}
    if n_controls := len(roles.select(ColumnRole.CONTROL)):
        metadata["n_other_features"] = n_controls
        logger.info("%s: excluded %d control probes.", path, n_controls)
    counts = _BlockListSource(blocks)
    if genes_in == "rows":
        validate_matrix_size(path, len(column_names), len(row_names))
        _report_ignored_columns(table, _assign_roles(table, key_column, oriented_options))
        id_column = labels.find_column("gene_id", "gene_ids", "ensembl_id", "ensembl_gene_id", "id") or 0
        symbol_column = (
            labels.find_column("gene_name", "gene_symbol", "symbol", "gene", "name", *_BIOMART_SYMBOL_HEADERS) or 0
        )
        genes = build_gene_table(labels.get_text(id_column), labels.get_text(symbol_column))
        transposed_counts = transpose_source(counts, (len(column_names), len(row_names)))
        return RawDataset(str(path), column_names, genes, transposed_counts, files=(path,), metadata=metadata)
    validate_matrix_size(path, len(row_names), len(column_names))
    xy_columns = [labels.header.index(name) for name in find_coordinate_columns(labels.header[1:]) or ()]
    coordinates = np.ascontiguousarray(labels.parse_numbers(xy_columns)) if xy_columns else None
    annotations = columns.build_annotations(labels, labels.get_other_columns(0))
    genes = build_gene_table(column_names)
    return RawDataset(str(path), row_names, genes, counts, annotations, coordinates, (path,), metadata)


def _validate_matrix_layout(table: InputTable, labels: InputTable, row_names: pd.Index, column_names: pd.Index) -> None:
    """Reject a column of totals, a marker list, a table in long form, and a missing header."""
    if len(column_names) > 1:
        columns.reject_totals(table.path, column_names[-1])
    if (index := table.find_column(*_MARKER_HEADERS)) is not None:
        hint = "Pass the cells, or a table of mean expression per gene and type."
        raise DataError(f"{table.path}: column {table.header[index]!r} indicates a list of marker genes. {hint}")
    has_two_keys = table.find_column(*GENE_KEYS) is not None and table.find_column(*SPOT_KEYS, *TYPE_KEYS) is not None
    if has_two_keys and len(table.header) - len(labels.header) <= 2 and 2 * row_names.nunique() <= len(row_names):
        raise columns.build_columns_error(table, "one row per gene, not long form. Pivot the table")
    has_key_header = normalize_header(labels.header[0]) in ("", *GENE_KEYS)
    if column_names.has_duplicates and all(map(is_number, column_names)) and not has_key_header:
        raise DataError(f"{table.path}: the first row is numeric ({format_name_list(column_names)}). Add a header row.")


def _has_gene_rows(key_header: str, options: ReadOptions) -> bool:
    return options.genes_in == "rows" or (options.genes_in is None and normalize_header(key_header) in GENE_KEYS)


def _assign_roles(table: InputTable, key_column: int, options: ReadOptions) -> ColumnRoles:
    has_gene_rows = _has_gene_rows(table.header[key_column], options)
    return assign_matrix_roles(
        table, key_column, has_gene_rows, options.annotation_columns + options.coordinate_columns
    )


def _report_ignored_columns(table: InputTable, roles: ColumnRoles) -> None:
    """Name the columns of a table with genes in rows that are neither values nor known annotations."""
    validate_text_columns(table, roles)
    if ignored_names := [table.header[index] for index in roles.select(ColumnRole.TEXT, ColumnRole.SUMMARY)]:
        emit_warning(f"{table.path}: ignored the columns {format_name_list(ignored_names, 8)}: text or summaries.")


def _drop_unassigned_transcripts(batch: InputTable) -> InputTable:
    """Remove the rows in which CosMx counts the transcripts outside cells, one per field of view."""
    if (composite_key := batch.find_composite_key()) is None:
        return batch
    return replace(batch, cells=batch.cells.filter(np.asarray(batch.get_text(composite_key[0]) != "0", bool)))


def _parse_sparse_block(batch: InputTable, key_column: int, value_columns: Sequence[int]) -> sp.csr_array:
    """Parse a batch into CSR, as float32 if that is lossless."""
    values = batch.parse_numbers(value_columns)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        location = f"row {batch.get_text(key_column)[row]!r}, column {batch.header[value_columns[column]]!r}"
        raise DataError(f"{batch.path}: {location} is empty, missing or infinite. Write 0 for a zero count.")
    block = convert_dense_to_csr(values.T).T.tocsr()
    float32_data = block.data.astype(np.float32)
    block.data = float32_data if (float32_data == block.data).all() else block.data
    return block


def _detect_orientation(
    labels: InputTable, row_names: pd.Index, column_names: pd.Index, options: ReadOptions, default: GeneAxis | None
) -> GeneAxis:
    """Return the axis of the genes according to the first decisive heuristic, or else `default`."""

    def compare_overlap(known_names: pd.Index | None) -> float:
        """Return the fraction of row names in `known_names`, minus that of column names."""
        if known_names is None or not len(known_names):
            return 0
        row_matches, column_matches = (match_names(known_names.unique(), axis)[0] for axis in (row_names, column_names))
        return (row_matches >= 0).mean() - (column_matches >= 0).mean()

    def compute_match_fraction(pattern: re.Pattern[str], axis: pd.Index) -> float:
        return sum(pattern.search(name) is not None for name in axis[:_MAX_SAMPLE_NAMES]) / len(axis)

    def compare_matches(pattern: re.Pattern[str]) -> float:
        return compute_match_fraction(pattern, row_names) - compute_match_fraction(pattern, column_names)

    def iter_scores() -> Iterator[float]:
        """Yield scores in decreasing order of reliability: positive for genes in rows, 0 if undecided."""
        yield -round(1.9 * compare_overlap(options.known_rows))  # Decides if the fractions differ by over 26%.
        key_header = normalize_header(labels.header[0])
        yield (key_header in GENE_KEYS) - (key_header in (*SPOT_KEYS, *TYPE_KEYS))
        yield -(find_coordinate_columns(labels.header) is not None or labels.find_column(*TYPE_KEYS) is not None)
        yield -round(compare_matches(_SPOT_PATTERN))
        yield compare_matches(_GENE_PATTERN)
        yield compare_overlap(names.to_string_index(list(options.get_known_genes())))
        yield -compare_overlap(options.known_rows)

    if score := next(filter(None, iter_scores()), 0):
        return "rows" if score > 0 else "columns"
    if default is not None:
        return default
    flag = f"{options.flag_prefix}genes-in"
    raise DataError(
        f"{labels.path}: cannot determine whether the genes are the rows ({format_name_list(row_names)}) or the "
        f"columns ({format_name_list(column_names)}). Set {flag} rows or {flag} columns."
    )
