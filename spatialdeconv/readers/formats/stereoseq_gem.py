"""Stereo-seq GEM tables: one record per gene and chip position, summed into bins or cells."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from spatialdeconv.datatypes.dataset import InputFormat, RawDataset, build_gene_table, validate_matrix_size
from spatialdeconv.datatypes.names import find_name, to_arrow_strings, to_string_index
from spatialdeconv.errors import DataError, UsageError
from spatialdeconv.readers.chunked_matrices import CooBatch, CooCountSource
from spatialdeconv.readers.tabular.dialect import open_binary
from spatialdeconv.readers.tabular.table import InputTable, iter_table_batches

logger = logging.getLogger(__name__)

DEFAULT_BIN_SIZE = 50
_COUNT_COLUMNS = ("MIDCount", "MIDCounts", "UMICount", "UMICounts")
_COORDINATE_LIMIT = 2**31  # Exclusive; x and y are packed into one int64 key.

type _RecordBatch = tuple[InputTable, np.ndarray, np.ndarray]  # records, int64 keys of their bins or cells, positions


def is_gem_header(header: list[str]) -> bool:
    """Return whether `header` has the gene, position and count columns of a GEM table."""
    return all(find_name(header, *names) for names in (("geneID",), ("x",), ("y",), _COUNT_COLUMNS))


def read_gem(path: Path, header: list[str], bin_size: float | None) -> RawDataset:
    """Read the spots and genes in one pass. A second pass reads the counts on first use.

    Parameters
    ----------
    path, header
        The GEM file and its column names.
    bin_size
        Side of a square bin, in chip positions. None selects cells if the file has a cell column, the file's own
        bins if it is already binned, and DEFAULT_BIN_SIZE otherwise.
    """
    if bin_size is not None and not (bin_size == int(bin_size) and bin_size < _COORDINATE_LIMIT):
        raise UsageError(f"spots.bin_size (--bin-size) is {bin_size:g}; expected a whole number of chip positions.")
    cell_column = None if bin_size else find_name(header, "CellID", "label")
    declared_size = 1 if cell_column else _read_declared_bin_size(path)
    size = 1 if cell_column else int(bin_size or (declared_size if declared_size > 1 else DEFAULT_BIN_SIZE))
    if size % declared_size:
        raise DataError(f"{path}: has bins of size {declared_size}. Set --bin-size to a multiple of that, not {size}.")
    # The side of a bin in the units of x and y, which in a binned file are chip positions or bin indices.
    side = size // declared_size if declared_size > 1 and _has_bin_indices(path, declared_size) else size
    genes, spot_sums = _scan_records(path, side, cell_column)
    validate_matrix_size(path, len(spot_sums), len(genes))

    def iter_entries() -> Iterator[CooBatch]:
        gene_ids = pd.Index(genes["id"])
        for batch, spot_keys, _ in _iter_records(path, side, cell_column):
            codes, batch_ids = pd.factorize(batch.get_text(batch.require_column("geneID")))
            values = batch.parse_numbers([batch.require_column(str(find_name(header, *_COUNT_COLUMNS)))])[:, 0]
            yield spot_sums.index.get_indexer(spot_keys), gene_ids.get_indexer(batch_ids.astype(object))[codes], values

    metadata: dict[str, object] = {"layout": InputFormat.STEREOSEQ_GEM, "units": "chip positions"}
    if cell_column:
        spots = to_string_index(spot_sums.index)
        coordinates = np.ascontiguousarray(spot_sums[["x", "y"]].to_numpy() / spot_sums[["n_records"]].to_numpy())
        logger.info("Stereo-seq: one spot per %s. For square bins, set --bin-size.", cell_column)
    else:
        corners = np.column_stack(np.divmod(spot_sums.index.to_numpy(), _COORDINATE_LIMIT)) * side
        x_text, y_text = (pa.array(axis).cast(pa.string()) for axis in corners.T)
        spots = to_string_index(pc.binary_join_element_wise(x_text, y_text, "_"))
        coordinates = corners * (size // side) + (size - 1) / 2
        metadata["bin_size"] = size
        logger.info("Stereo-seq: bins of %d × %d chip positions (--bin-size).", size, size)
    counts = CooCountSource(iter_entries, (len(spots), len(genes)))
    return RawDataset(str(path), spots, genes, counts, {}, coordinates, (path,), metadata, scale_validated=True)


def _read_declared_bin_size(path: Path) -> int:
    with open_binary(path) as stream:
        match = re.search(rb"(?m)^#BinSize=(\d+)", stream.read(4096))
    return max(int(match[1]), 1) if match else 1


def _has_bin_indices(path: Path, bin_size: int) -> bool:
    """Return whether any two x or y values of the first records are closer than bins in chip positions can be."""
    _, _, positions = next(_iter_records(path, 1, None))
    return any((np.diff(np.unique(axis)) < bin_size).any() for axis in positions.T)


def _scan_records(path: Path, bin_size: int, cell_column: str | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the gene table, and the sums of `x`, `y` and `n_records` indexed by spot key."""
    symbols: dict[str, str] = {}
    sums: list[pd.DataFrame] = []
    for batch, spot_keys, xy in _iter_records(path, bin_size, cell_column):
        ids = to_arrow_strings(batch.get_text(batch.require_column("geneID")))
        unique_ids = names = pc.unique(ids)
        if (name_column := batch.find_column("geneName")) is not None:
            names = to_arrow_strings(batch.get_text(name_column)).take(pc.index_in(unique_ids, ids))
        symbols.update(zip(unique_ids.to_pylist(), names.to_pylist(), strict=True))
        sums.append(pd.DataFrame({"x": xy[:, 0], "y": xy[:, 1], "n_records": 1}).groupby(spot_keys).sum())
        # Merging whenever the partial sums double in size bounds memory at amortized linear cost.
        if sum(map(len, sums[1:])) > len(sums[0]):
            sums = [pd.concat(sums).groupby(level=0).sum()]
    gene_ids = sorted(symbols)
    return build_gene_table(gene_ids, [symbols[gene] for gene in gene_ids]), pd.concat(sums).groupby(level=0).sum()


def _iter_records(path: Path, size: int, cell_column: str | None) -> Iterator[_RecordBatch]:
    names = [name for name in ("x", "y", cell_column) if name]
    for batch in iter_table_batches(path):
        values = batch.parse_numbers([batch.require_column(name) for name in names])
        if not (is_valid := (values >= 0) & (values < _COORDINATE_LIMIT)).all():
            row, column = np.argwhere(~is_valid)[0]
            defect = f"column {names[column]!r} has the value {values[row, column]:g}"
            raise DataError(f"{path}: {defect}; expected a number in [0, {_COORDINATE_LIMIT}). Export the GEM again.")
        integers = values.astype(np.int64)
        keys = integers[:, 2] if cell_column else integers[:, 0] // size * _COORDINATE_LIMIT + integers[:, 1] // size
        if cell_column == "label":  # In a segmentation mask, 0 is the background.
            batch, values, keys = replace(batch, cells=batch.cells.filter(keys > 0)), values[keys > 0], keys[keys > 0]
        yield batch, keys, values[:, :2]
