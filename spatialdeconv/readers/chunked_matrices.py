"""`CountSource` implementations for on-disk matrices, and an external sort for those not stored by row."""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from spatialdeconv.datatypes.count_source import BLOCK_ENTRIES, CountSource, compute_block_bounds
from spatialdeconv.datatypes.dataset import MAX_FEATURES
from spatialdeconv.errors import CorruptFileError
from spatialdeconv.readers.array_store import read_array

type StoreOpener = Callable[[], AbstractContextManager[Any]]
type CooBatch = tuple[np.ndarray, np.ndarray, np.ndarray]  # row indices, column indices, values

_MAX_BUFFER_BYTES = 256 << 20
_ENTRY_DTYPE = np.dtype([("row", np.int32), ("column", np.int32), ("value", np.float64)])


@dataclass(frozen=True)
class StoredSparseSource:
    """A CSR matrix stored as `data`, `indices` and `indptr` in the HDF5 or Zarr group `key`."""

    path: Path
    open_root: StoreOpener
    key: str
    shape: tuple[int, int]

    def iter_blocks(self) -> Iterator[sp.csr_array]:
        """Yield consecutive row blocks, after validating their structure."""
        n_rows, n_columns = self.shape
        # Duplicate entries are summed, so a row can be longer than n_columns.
        max_row_length = max(n_columns, MAX_FEATURES)
        with self.open_root() as root:
            data, indices = root[self.key]["data"], root[self.key]["indices"]
            indptr = read_array(root[self.key]["indptr"], (n_rows + 1, 1)).astype(np.int64)
            if indptr.shape != (n_rows + 1,) or indptr[0] or (np.diff(indptr) < 0).any():
                raise self._build_error(f"indptr is not {n_rows + 1:,} nondecreasing offsets from 0")
            if (row_length := np.diff(indptr).max(initial=0)) > max_row_length:
                raise self._build_error(f"a row of {row_length:,} entries exceeds the limit of {max_row_length:,}")
            if data.ndim != 1 or indices.ndim != 1 or indptr[-1] > min(data.shape[0], indices.shape[0]):
                raise self._build_error(f"data or indices is not a vector of at least {indptr[-1]:,} entries")
            for start, stop in pairwise(compute_block_bounds(indptr)):
                entries = slice(int(indptr[start]), int(indptr[stop]))
                columns = indices[entries].astype(np.int32, copy=False)
                if columns.size and columns.view(np.uint32).max() >= n_columns:
                    raise self._build_error(f"an index is outside [0, {n_columns:,})")
                block_indptr = (indptr[start : stop + 1] - indptr[start]).astype(np.int32)
                values = _to_supported_dtype(data[entries])
                yield sp.csr_array((values, columns, block_indptr), shape=(stop - start, n_columns))

    def _build_error(self, defect: str) -> CorruptFileError:
        return CorruptFileError.from_cause(self.path, f"{self.key}: {defect}")


@dataclass(frozen=True)
class StoredDenseSource:
    """A dense matrix stored as the HDF5 or Zarr array `key`."""

    open_root: StoreOpener
    key: str

    def iter_blocks(self) -> Iterator[sp.csr_array]:
        """Yield consecutive row blocks, aligned with the storage chunks so that each is decompressed once."""
        with self.open_root() as root:
            array = root[self.key]
            block_size = max(1, 2 * BLOCK_ENTRIES // max(array.shape[1], 1))
            if array.chunks:
                block_size = min(array.chunks[0] * max(1, block_size // array.chunks[0]), 16 * block_size)
            for start in range(0, array.shape[0], block_size):
                yield convert_dense_to_csr(_to_supported_dtype(array[start : start + block_size]))


def convert_dense_to_csr(dense: np.ndarray) -> sp.csr_array:
    """Return the equivalent of `csr_array(dense)`, computed several times faster."""
    flat_indices = np.flatnonzero(dense != 0)
    indptr = np.searchsorted(flat_indices, np.arange(dense.shape[0] + 1) * dense.shape[1]).astype(np.int32)
    columns = (flat_indices % max(dense.shape[1], 1)).astype(np.int32)
    return sp.csr_array((dense.ravel()[flat_indices], columns, indptr), shape=dense.shape)


def _to_supported_dtype(values: np.ndarray) -> np.ndarray:
    """Convert float16 and non-native byte orders, which SciPy's sparse arrays reject, to float64."""
    return values if values.dtype.isnative and values.dtype != np.float16 else values.astype(np.float64)


class ExternalCooBuffer:
    """COO entries in batches sorted by row, held in memory up to 256 MiB and in a temporary file beyond that."""

    def __init__(self, batches: Iterable[CooBatch], n_rows: int) -> None:
        """Consume `batches`, whose row indices must be in [0, n_rows)."""
        self._file = tempfile.SpooledTemporaryFile(_MAX_BUFFER_BYTES)  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.close)
        self.batch_offsets = [0]
        self.row_lengths = np.zeros(n_rows, np.int64)
        for rows, columns, values in batches:
            order = np.argsort(rows, kind="stable") if (rows[1:] < rows[:-1]).any() else slice(None)
            entries = np.empty(len(rows), _ENTRY_DTYPE)
            entries["row"], entries["column"], entries["value"] = rows[order], columns[order], values[order]
            self._file.write(entries.data)
            self.batch_offsets.append(self.batch_offsets[-1] + len(entries))
            self.row_lengths += np.bincount(rows, minlength=n_rows)

    def read_entries(self, start: int, stop: int) -> np.ndarray:
        """Return the entries at offsets [start, stop) as a structured array of `row`, `column` and `value`."""
        self._file.seek(start * _ENTRY_DTYPE.itemsize)
        return np.frombuffer(self._file.read((stop - start) * _ENTRY_DTYPE.itemsize), _ENTRY_DTYPE)


@dataclass(frozen=True)
class CooCountSource:
    """A matrix whose entries are in arbitrary order. They are read once, on first use; duplicates are summed."""

    iter_entries: Callable[[], Iterable[CooBatch]]
    shape: tuple[int, int]

    @cached_property
    def _buffer(self) -> ExternalCooBuffer:
        return ExternalCooBuffer(self.iter_entries(), self.shape[0])

    def iter_blocks(self) -> Iterator[sp.csr_array]:
        """Yield consecutive row blocks, each merged from the matching slice of every sorted batch."""
        buffer = self._buffer
        bounds = compute_block_bounds(np.cumulative_sum(buffer.row_lengths, include_initial=True))
        batch_ranges = pairwise(buffer.batch_offsets)
        splits = [start + buffer.read_entries(start, stop)["row"].searchsorted(bounds) for start, stop in batch_ranges]
        for index, (start, stop) in enumerate(pairwise(bounds)):
            ranges = (offsets[index : index + 2] for offsets in splits if offsets[index] < offsets[index + 1])
            entries = np.concatenate([np.empty(0, _ENTRY_DTYPE), *(buffer.read_entries(*pair) for pair in ranges)])
            indices = (entries["row"] - np.int32(start), entries["column"])
            yield sp.csr_array((entries["value"], indices), shape=(stop - start, self.shape[1]))


def transpose_source(source: CountSource, shape: tuple[int, int]) -> CooCountSource:
    """Return the transpose of `source`. `shape` is the shape of the result."""

    def iter_entries() -> Iterator[CooBatch]:
        start = 0
        for block in source.iter_blocks():
            transposed_block = block.T.tocsr().tocoo()
            yield transposed_block.row, transposed_block.col + start, transposed_block.data
            start += block.shape[0]

    return CooCountSource(iter_entries, shape)
