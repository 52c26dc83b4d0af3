"""Matrix Market counts with separate barcode and feature files: 10x MEX and Curio Seeker."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import csv

from spatialdeconv.datatypes.dataset import InputFormat, RawDataset, validate_matrix_size
from spatialdeconv.datatypes.names import GENE_KEYS, SPOT_KEYS, normalize_header
from spatialdeconv.errors import CorruptFileError, DataError
from spatialdeconv.readers.chunked_matrices import CooBatch, CooCountSource
from spatialdeconv.readers.formats.tenx_hdf5 import build_gene_expression_dataset
from spatialdeconv.readers.sidecars import TEXT_SUFFIX_PATTERN, find_sidecar_file
from spatialdeconv.readers.tabular.dialect import open_binary
from spatialdeconv.readers.tabular.table import InputTable, read_table

FILE_PATTERN = r"(matrix|counts?|MoleculesPerMatchedBead)?\.mtx(\.gz)?"
_NAME_FILE_HEADERS = {"", "x", "0", "v1", "id", "index", "featureid", *GENE_KEYS, *SPOT_KEYS}
_MAX_HEADER_BYTES = 1 << 20


@dataclass(frozen=True)
class _MatrixHeader:
    shape: tuple[int, int]
    n_entries: int
    is_integer: bool
    n_lines: int
    delimiter: str


def find_name_files(matrix_path: Path) -> tuple[Path, Path]:
    """Return the barcode file and the feature file of a matrix, or raise `DataError` if either is missing."""
    find_file = partial(find_sidecar_file, matrix_path, FILE_PATTERN, [matrix_path.parent])
    barcodes_path = find_file(["barcodes" + TEXT_SUFFIX_PATTERN])
    features_path = find_file(["features" + TEXT_SUFFIX_PATTERN, "genes" + TEXT_SUFFIX_PATTERN])
    if barcodes_path is None or features_path is None:
        name = "barcodes.tsv" if barcodes_path is None else "features.tsv or genes.tsv"
        raise DataError(f"{matrix_path}: found no {name} with the same prefix. Put the three files in one directory.")
    return barcodes_path, features_path


def read_matrix_market(path: Path) -> RawDataset:
    """Read the barcodes and genes of a matrix in either orientation. The counts are read on first use."""
    name_files = find_name_files(path)
    header = _read_matrix_header(path)
    n_rows, n_columns = header.shape
    validate_matrix_size(path, max(header.shape), min(header.shape))  # The orientation is not known yet.
    barcode_table, feature_table = (read_table(file, has_header=False, delimiters="\t,") for file in name_files)
    has_gene_rows = _has_name_count(feature_table, n_rows) and _has_name_count(barcode_table, n_columns)
    n_genes, n_spots = (n_rows, n_columns) if has_gene_rows else (n_columns, n_rows)
    if not (_has_name_count(feature_table, n_genes) and _has_name_count(barcode_table, n_spots)):
        raise DataError(
            f"{path}: is {n_rows:,} × {n_columns:,}, but {name_files[1].name} has {len(feature_table):,} lines and "
            f"{name_files[0].name} {len(barcode_table):,}. Check that the files are complete and belong together."
        )
    validate_matrix_size(path, n_spots, n_genes)
    counts = CooCountSource(partial(_iter_entries, path, header, has_gene_rows), (n_spots, n_genes))
    barcodes = _get_name_columns(barcode_table, n_spots)[0]
    features = _get_name_columns(feature_table, n_genes)
    dataset = build_gene_expression_dataset((path, *name_files), InputFormat.MATRIX_MARKET, barcodes, features, counts)
    return replace(dataset, scale_validated=header.is_integer)


def _has_name_count(table: InputTable, n_names: int) -> bool:
    """Return whether `table` has `n_names` rows, not counting a header added by R or pandas."""
    has_extra_row = len(table) == n_names + 1
    return len(table) == n_names or (has_extra_row and normalize_header(table.get_text(0)[0]) in _NAME_FILE_HEADERS)


def _get_name_columns(table: InputTable, n_names: int) -> list[pd.Index]:
    """Return the last `n_names` rows of each column, omitting a row index."""
    columns = [table.get_text(index)[len(table) - n_names :] for index in range(len(table.header))]
    has_row_index = len(columns) > 1 and list(columns[0][:2]) in (["0", "1"], ["1", "2"]) and not table.get_text(0)[0]
    return columns[1:] if has_row_index else columns


def _read_matrix_header(path: Path) -> _MatrixHeader:
    import scipy.io

    with open_binary(path) as stream:
        header_bytes = stream.read(_MAX_HEADER_BYTES)
    try:
        n_rows, n_columns, n_entries, storage, field, symmetry = scipy.io.mminfo(io.BytesIO(header_bytes))
    except (ValueError, OverflowError) as error:
        raise CorruptFileError.from_cause(path, error) from error
    if n_entries and (storage != "coordinate" or field not in ("integer", "real") or symmetry != "general"):
        raise DataError(f"{path}: is `{storage} {field} {symmetry}`; expected `coordinate integer general`.")
    lines = header_bytes.splitlines()
    n_lines = next(number for number, line in enumerate(lines, 1) if line.strip() and not line.startswith(b"%"))
    delimiter = "\t" if b"\t" in b"".join(lines[n_lines : n_lines + 1]) else " "
    return _MatrixHeader((n_rows, n_columns), n_entries, field == "integer", n_lines, delimiter)


def _iter_entries(path: Path, header: _MatrixHeader, transpose: bool) -> Iterator[CooBatch]:
    """Yield batches of zero-based entries; `scipy.io.mmread` would load all of them at once."""
    if not header.n_entries:
        return
    column_types = {"row": pa.int32(), "column": pa.int32(), "value": pa.float64()}
    read_options = csv.ReadOptions(column_names=list(column_types), skip_rows=header.n_lines, block_size=1 << 22)
    parse_options = csv.ParseOptions(delimiter=header.delimiter)
    convert_options = csv.ConvertOptions(column_types=column_types, null_values=[])
    n_rows, n_columns = header.shape
    n_entries = 0
    try:
        with open_binary(path) as stream:
            for batch in csv.open_csv(stream, read_options, parse_options, convert_options):
                rows, columns, values = (column.to_numpy() for column in batch.columns)
                if min(rows.min(), columns.min()) < 1 or rows.max() > n_rows or columns.max() > n_columns:
                    raise CorruptFileError.from_cause(path, f"an entry is outside the shape {header.shape}")
                n_entries += len(values)
                yield (columns - 1, rows - 1, values) if transpose else (rows - 1, columns - 1, values)
    except pa.ArrowInvalid as error:
        raise CorruptFileError.from_cause(path, error) from error
    if n_entries != header.n_entries:
        raise CorruptFileError.from_cause(path, f"{n_entries:,} entries; the header declares {header.n_entries:,}")
