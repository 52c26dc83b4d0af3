"""The protocol for block-wise access to a count matrix, and its in-memory implementations."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
import scipy.sparse as sp

BLOCK_ENTRIES = 500_000


class CountSource(Protocol):
    """A matrix of shape (n_spots, n_genes) that can be streamed repeatedly without loading it completely."""

    def iter_blocks(self) -> Iterator[sp.csr_array]:
        """Yield consecutive row blocks of about BLOCK_ENTRIES entries, in any numeric dtype and column order."""


def compute_block_bounds(indptr: np.ndarray) -> np.ndarray:
    """Return the ascending row offsets, from 0 to n_rows, that split a CSR matrix every BLOCK_ENTRIES entries."""
    inner_bounds = np.searchsorted(indptr, np.arange(BLOCK_ENTRIES, indptr[-1], BLOCK_ENTRIES))
    return np.unique([0, *inner_bounds, len(indptr) - 1])


@dataclass(frozen=True)
class InMemoryCountSource:
    """A `CountSource` backed by a CSR matrix."""

    matrix: sp.csr_array

    def iter_blocks(self) -> Iterator[sp.csr_array]:
        """Yield copies of consecutive row blocks."""
        for start, stop in pairwise(compute_block_bounds(self.matrix.indptr)):
            yield self.matrix[start:stop]


@dataclass(frozen=True)
class SubsetCountSource:
    """The rows and columns of another `CountSource` that boolean masks select. None selects all."""

    source: CountSource
    row_mask: np.ndarray | None = None
    column_mask: np.ndarray | None = None

    def iter_blocks(self) -> Iterator[sp.csr_array]:
        """Yield the masked blocks of `source`, skipping those without rows."""
        start = 0
        for block in self.source.iter_blocks():
            stop = start + block.shape[0]
            if self.row_mask is not None and not self.row_mask[start:stop].all():
                block = block[self.row_mask[start:stop]]
            if self.column_mask is not None and not self.column_mask.all():
                block = block[:, self.column_mask]
            start = stop
            if block.shape[0]:
                yield block
