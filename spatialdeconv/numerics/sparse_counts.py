"""The in-memory count matrix: CSR with four bytes per nonzero, restricted to the model's genes in the model's order."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numba.cpython.unsafe.numbers import trailing_zeros

from spatialdeconv.numerics.jit import kernel, to_unsigned_index
from spatialdeconv.runtime.threads import map_blocks

MAX_GENES = 2**16

# Bit flags returned by `compact_block`.
FLAG_INVALID = 1  # a value is negative, NaN or infinite
FLAG_FRACTIONAL = 2
FLAG_EXCEEDS_UINT16 = 4
FLAG_OUT_OF_RANGE = 8  # `indices` or `indptr` is corrupt; FLAG_INVALID is set too

_MAX_UINT16 = 2**16 - 1
_ENTRIES_PER_BLOCK = 100_000


class CsrArrays(NamedTuple):
    """The arrays of a CSR matrix, as a kernel argument."""

    indptr: np.ndarray
    genes: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class SparseCounts:
    """A spots × genes CSR matrix with sorted column indices and no stored zeros."""

    indptr: np.ndarray  # (n_spots + 1,) int64
    genes: np.ndarray  # (n_entries,) uint16
    values: np.ndarray  # (n_entries,) uint16, or float32 if any count is fractional or exceeds 65,535
    n_genes: int
    unfiltered_total: float = float("nan")  # the slide's total count, including the excluded genes
    # Per-spot covariates of the count model. They are stored here so that they follow every selection of rows.
    sample_indices: np.ndarray | None = None  # (n_spots,) int32: the column of `CountModel.sample_factors`
    unexplained_ratios: np.ndarray | None = None  # (n_spots,) float32: unexplained over explained RNA

    @property
    def n_spots(self) -> int:
        """Number of rows."""
        return len(self.indptr) - 1

    @property
    def block_size(self) -> int:
        """Number of spots per thread pool task."""
        return int(np.clip(_ENTRIES_PER_BLOCK * self.n_spots // max(len(self.values), 1), 16, 4096))

    @property
    def arrays(self) -> CsrArrays:
        """The CSR arrays, without a copy."""
        return CsrArrays(self.indptr, self.genes, self.values)

    @cached_property
    def spot_totals(self) -> np.ndarray:
        """Row sums, shape (n_spots,), float64."""
        totals = np.empty(self.n_spots)
        map_blocks(lambda start, stop: _sum_rows(self.arrays, start, stop, totals), self.n_spots, 65536)
        return totals

    def compute_gene_totals(self) -> np.ndarray:
        """Return the column sums, shape (n_genes,), float64."""
        totals = np.zeros(self.n_genes)
        _sum_columns(self.genes, self.values, totals)
        return totals

    def compute_sample_totals(self, n_samples: int) -> np.ndarray:
        """Return the column sums of each sample, shape (n_genes, n_samples), float64."""
        if self.sample_indices is None:
            return self.compute_gene_totals()[:, None]
        samples = (self.select_spots(np.flatnonzero(self.sample_indices == index)) for index in range(n_samples))
        return np.column_stack([sample.compute_gene_totals() for sample in samples])

    def select_genes(self, gene_indices: np.ndarray) -> SparseCounts:
        """Return the columns `gene_indices`, which must be ascending. Rows that become empty are retained."""
        if len(gene_indices) == self.n_genes:
            return self
        gene_columns = np.full(self.n_genes, -1, np.int32)
        gene_columns[gene_indices] = np.arange(len(gene_indices))
        indptr, genes, values = np.zeros_like(self.indptr), np.empty_like(self.genes), np.empty_like(self.values)
        _copy_columns(self.arrays, gene_columns, CsrArrays(indptr, genes, values))
        genes, values = genes[: indptr[-1]].copy(), values[: indptr[-1]].copy()
        return replace(self, indptr=indptr, genes=genes, values=values, n_genes=len(gene_indices))

    def select_spots(self, rows: np.ndarray) -> SparseCounts:
        """Return a copy of `rows`, in the given order."""
        indptr = np.concatenate([[0], np.cumsum(self.indptr[rows + 1] - self.indptr[rows])])
        genes, values = np.empty(indptr[-1], np.uint16), np.empty(indptr[-1], self.values.dtype)
        _copy_rows(self.arrays, self.indptr[rows], CsrArrays(indptr, genes, values))
        return self._build_subset(CsrArrays(indptr, genes, values), rows)

    def slice_spots(self, start: int, stop: int | None) -> SparseCounts:
        """Return a view of the rows `start:stop`."""
        indptr = self.indptr[start : None if stop is None else stop + 1]
        entries = slice(indptr[0], indptr[-1])
        arrays = CsrArrays(indptr - indptr[0], self.genes[entries], self.values[entries])
        return self._build_subset(arrays, slice(start, stop))

    def _build_subset(self, arrays: CsrArrays, rows: np.ndarray | slice) -> SparseCounts:
        """Combine the CSR arrays of `rows` with their covariates."""
        sample_indices = None if self.sample_indices is None else self.sample_indices[rows]
        ratios = None if self.unexplained_ratios is None else self.unexplained_ratios[rows]
        return SparseCounts(*arrays, self.n_genes, sample_indices=sample_indices, unexplained_ratios=ratios)

    def to_scipy(self, start: int = 0, stop: int | None = None) -> sp.csr_array:
        """Return a float32 copy of the rows `start:stop`."""
        block = self.slice_spots(start, stop)
        arrays = block.values.astype(np.float32), block.genes.astype(np.int32), block.indptr
        return sp.csr_array(arrays, shape=(block.n_spots, self.n_genes))

    def __matmul__(self, matrix: np.ndarray) -> np.ndarray:
        """Multiply by a dense (n_genes, n_columns) matrix in float32."""
        matrix = np.ascontiguousarray(matrix, np.float32)
        blocks = map_blocks(lambda start, stop: self.to_scipy(start, stop) @ matrix, self.n_spots, 2 * self.block_size)
        return np.concatenate(blocks)

    @classmethod
    def from_matrix(cls, matrix: np.ndarray | sp.sparray) -> SparseCounts:
        """Convert a dense or sparse (n_spots, n_genes) matrix, summing duplicate entries."""
        block, n_genes = sp.csr_array(matrix), matrix.shape[1]
        row_lengths, genes, values, _ = compact_block(block, np.arange(n_genes, dtype=np.int32), n_genes)
        return cls(np.concatenate([[0], np.cumsum(row_lengths)]), genes, values, n_genes)


def compact_block(
    block: sp.csr_array, gene_columns: np.ndarray, n_genes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Convert a block of rows to the layout of `SparseCounts`.

    Parameters
    ----------
    block
        Shape (n_rows, n_input_genes), any numeric dtype. Indices may be unsorted or duplicated.
    gene_columns
        Shape (n_input_genes,), int32: the output column of each input column, or -1 to drop it. Input columns with
        the same output column are summed.
    n_genes
        Number of output columns, at most MAX_GENES.

    Returns
    -------
    row_lengths
        Shape (n_rows,), int64: the number of entries of each row.
    genes, values
        Shape (n_entries,). `values` is uint16 if `flags` is 0, and float32 otherwise.
    flags
        Bitwise OR of the FLAG_ constants that apply.
    """
    data = block.data.astype(np.float32, copy=False)
    source = CsrArrays(block.indptr.astype(np.int64), block.indices.astype(np.int32, copy=False), data)
    row_lengths = np.zeros(block.shape[0], np.int64)
    genes, values = np.empty(len(data), np.uint16), np.empty(len(data), np.float32)
    if len(data) and (source.genes.view(np.uint32).max() >= len(gene_columns) or (np.diff(source.indptr) < 0).any()):
        return row_lengths, genes, values, FLAG_INVALID | FLAG_OUT_OF_RANGE
    n_words = n_genes // 64 + 1
    scratch = np.zeros(n_genes, np.float32), np.zeros(n_words, np.uint64), np.zeros(n_words // 64 + 1, np.uint64)
    n_entries, flags = _sort_rows(source, gene_columns, scratch, (row_lengths, genes, values))
    return row_lengths, genes[:n_entries], values[:n_entries] if flags else values[:n_entries].astype(np.uint16), flags


@kernel
def _sort_rows(source: CsrArrays, gene_columns: np.ndarray, scratch: tuple, out: tuple) -> tuple[int, int]:
    """Renumber, merge and sort the entries of each row in linear time, using a two-level bitmap of its genes."""
    indptr, indices, data = source
    sums, gene_bitmap, word_bitmap = scratch
    row_lengths, genes, values = out
    one, n_entries, flags = np.uint64(1), 0, 0
    for value in data:
        flags |= FLAG_INVALID * (not 0 <= value < np.inf) | FLAG_FRACTIONAL * (value != np.floor(value))
    for row in range(len(row_lengths)):
        for entry in range(indptr[row], indptr[row + 1]):
            gene = gene_columns[np.uint32(indices[to_unsigned_index(entry)])]
            if gene >= 0 and data[to_unsigned_index(entry)] != 0:
                sums[gene] += data[to_unsigned_index(entry)]
                gene_bitmap[gene >> 6] |= one << np.uint64(gene & 63)
                word_bitmap[gene >> 12] |= one << np.uint64((gene >> 6) & 63)
        row_start = n_entries
        for group in range(len(word_bitmap)):
            word_bits, word_bitmap[group] = word_bitmap[group], 0
            while word_bits:
                word = np.uint32(64 * group + np.int64(trailing_zeros(word_bits)))
                gene_bits, gene_bitmap[word] = gene_bitmap[word], 0
                while gene_bits:
                    column = np.uint32(64 * word + np.int64(trailing_zeros(gene_bits)))
                    genes[to_unsigned_index(n_entries)], values[to_unsigned_index(n_entries)] = column, sums[column]
                    flags |= FLAG_EXCEEDS_UINT16 * (sums[column] > _MAX_UINT16)
                    sums[column] = 0
                    n_entries += 1
                    gene_bits &= gene_bits - one
                word_bits &= word_bits - one
        row_lengths[row] = n_entries - row_start
    return n_entries, flags


@kernel
def _sum_rows(counts: CsrArrays, start: int, stop: int, totals: np.ndarray) -> None:
    """Write the sums of the rows `start:stop` to `totals`."""
    for row in range(start, stop):
        total = 0.0
        for entry in range(counts.indptr[row], counts.indptr[row + 1]):
            total += counts.values[to_unsigned_index(entry)]
        totals[row] = total


@kernel
def _sum_columns(genes: np.ndarray, values: np.ndarray, totals: np.ndarray) -> None:
    """Add the column sums to `totals`."""
    for entry in range(len(genes)):
        totals[genes[entry]] += values[entry]


@kernel
def _copy_columns(source: CsrArrays, gene_columns: np.ndarray, target: CsrArrays) -> None:
    """Copy the entries whose gene has a column of at least 0 in `gene_columns`."""
    n_entries = 0
    for row in range(len(source.indptr) - 1):
        for entry in range(source.indptr[row], source.indptr[row + 1]):
            # A dropped entry is written and then overwritten, which is faster than an unpredictable branch.
            column, index = gene_columns[source.genes[to_unsigned_index(entry)]], to_unsigned_index(n_entries)
            target.genes[index], target.values[index] = column, source.values[to_unsigned_index(entry)]
            n_entries += column >= 0
        target.indptr[row + 1] = n_entries


@kernel
def _copy_rows(source: CsrArrays, source_offsets: np.ndarray, target: CsrArrays) -> None:
    """Fill each row of `target` with the entries of `source` that start at `source_offsets[row]`."""
    for row in range(len(source_offsets)):
        shift = source_offsets[row] - target.indptr[row]
        for target_entry in range(target.indptr[row], target.indptr[row + 1]):
            entry, index = to_unsigned_index(target_entry + shift), to_unsigned_index(target_entry)
            target.genes[index], target.values[index] = source.genes[entry], source.values[entry]
