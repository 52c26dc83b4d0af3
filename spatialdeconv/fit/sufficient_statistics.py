"""The per-gene sums of the E-step, computed in one pass over the counts."""

from dataclasses import dataclass

import numpy as np

from spatialdeconv.numerics import simd
from spatialdeconv.numerics.jit import nonallocating_kernel
from spatialdeconv.numerics.simd import FLOAT32_LANES, load_vector
from spatialdeconv.numerics.sparse_counts import CsrArrays, SparseCounts
from spatialdeconv.runtime.threads import map_blocks

_MAX_BLOCKS = 8  # each block allocates a genes × types accumulator
_MIN_BLOCK_SPOTS = 128


@dataclass(frozen=True)
class SufficientStatistics:
    """Sums over spots, for counts y with expectations μ."""

    assigned: np.ndarray  # (n_genes, n_types): y, divided among the types in proportion to their terms of μ
    expected: np.ndarray  # (n_genes,): Σ μ
    expected_squares: np.ndarray  # (n_genes,): Σ μ²
    residual_squares: np.ndarray  # (n_genes,): Σ (y - μ)²

    @property
    def excess_variance(self) -> np.ndarray:
        """The residual sum of squares minus its Poisson expectation, shape (n_genes,)."""
        return self.residual_squares - self.assigned.sum(axis=1)

    @property
    def dispersion(self) -> np.ndarray:
        """Variance over mean, and at least the Poisson value of 1, shape (n_genes,)."""
        return 1 + np.maximum(self.excess_variance, 0) / (np.maximum(self.expected, self.assigned.sum(axis=1)) + 1)


def compute_sufficient_statistics(
    counts: SparseCounts, profiles: np.ndarray, amounts: np.ndarray, sample_factors: np.ndarray | None = None
) -> SufficientStatistics:
    """Compute the sums for μ_ig = sample_factors[g, s_i] (amounts @ profiles.T)_ig.

    Parameters
    ----------
    counts
        Shape (n_spots, n_genes). `counts.sample_indices` gives s.
    profiles, amounts
        Shapes (n_genes, n_types) and (n_spots, n_types).
    sample_factors
        Shape (n_genes, n_samples). None means 1.
    """
    n_genes, n_types = profiles.shape
    factors = np.ones((1, n_genes)) if sample_factors is None else np.ascontiguousarray(sample_factors.T)
    sample_indices = np.zeros(counts.n_spots, np.int32)
    if sample_factors is not None and counts.sample_indices is not None:
        sample_indices[:] = counts.sample_indices
    width = simd.round_up(n_types, FLOAT32_LANES)
    tables = simd.pad_rows(profiles, width), simd.pad_rows(amounts, width), width, factors, sample_indices

    def sum_block(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        ratios, squares = simd.allocate_aligned(n_genes * width, np.float32), np.zeros(n_genes)
        _sum_block(counts.arrays, start, stop, tables, ratios, squares)
        return ratios.reshape(n_genes, width)[:, :n_types], squares

    blocks = map_blocks(sum_block, counts.n_spots, max(-(-counts.n_spots // _MAX_BLOCKS), _MIN_BLOCK_SPOTS))
    ratios, squares = (np.sum(block_sums, axis=0, dtype=float) for block_sums in zip(*blocks, strict=True))
    expected, expected_squares = np.zeros((2, n_genes))
    for index, gene_factors in enumerate(factors):
        sample_amounts = amounts[sample_indices == index]
        expected += gene_factors * (profiles @ sample_amounts.sum(axis=0))
        gram_matrix = sample_amounts.T @ sample_amounts
        expected_squares += gene_factors**2 * np.einsum("gk,gk->g", profiles @ gram_matrix, profiles)
    return SufficientStatistics(ratios * profiles, expected, expected_squares, squares + expected_squares)


@nonallocating_kernel
def _sum_block(counts: CsrArrays, start: int, stop: int, tables: tuple, ratios: np.ndarray, out: np.ndarray) -> None:
    """Accumulate y / (Bx) × amounts in `ratios`, and (y - μ)² - μ² in `out`, over the spots `start:stop`."""
    profiles, amounts, width, factors, sample_indices = tables
    for row in range(start, stop):
        sample = sample_indices[row]
        for entry in range(counts.indptr[row], counts.indptr[row + 1]):
            gene, count = counts.genes[np.uint64(entry)], np.float32(counts.values[np.uint64(entry)])
            terms = simd.broadcast_scalar(np.float32(1e-25))
            for k in range(0, width, FLOAT32_LANES):
                terms = terms + load_vector(profiles, gene * width + k) * load_vector(amounts, row * width + k)
            rate = simd.reduce_sum(terms)
            out[gene] += count * (count - 2.0 * rate * factors[sample, gene])  # 0 where y is 0
            ratio = simd.broadcast_scalar(count / rate)
            for k in range(0, width, FLOAT32_LANES):
                offset, increment = gene * width + k, ratio * load_vector(amounts, row * width + k)
                simd.store_vector(ratios, offset, load_vector(ratios, offset) + increment)
