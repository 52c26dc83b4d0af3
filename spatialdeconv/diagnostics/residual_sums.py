"""Residual sums by spot and by gene, in one pass over the nonzero counts. The terms of zeros have a closed form."""

from dataclasses import dataclass

import numpy as np

from spatialdeconv.numerics import simd
from spatialdeconv.numerics.jit import nonallocating_kernel
from spatialdeconv.numerics.poisson_model import MIN_RATE
from spatialdeconv.numerics.simd import FLOAT32_LANES, broadcast_scalar, load_vector, reduce_sum
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.runtime.threads import map_blocks

# Uniform background in Pearson residuals. Without it, one count of a gene that is absent from the reference would
# dominate its spot and inflate the overdispersion.
BACKGROUND_FRACTION = 0.01
_BLOCK_ENTRIES = 1_000_000
_SPOT_OVERHEAD_ENTRIES = 30  # the fixed cost of a spot, in nonzero counts
_RATE_FLOOR_FRACTION = 0.1  # of the mean rate over at most 2,000 genes


@dataclass(frozen=True)
class ResidualSums:
    """Sums for counts y with expectations μ = total × profiles @ p. Spots without proportions or counts are NaN."""

    rss: np.ndarray  # (n_spots,): Σ (y - μ)²
    deviance: np.ndarray  # (n_spots,): 2 Σ y log(y / μ)
    pearson: np.ndarray  # (n_spots,): Σ (y - m)² / m, where m is μ plus the background
    excess_chi2: np.ndarray  # (n_spots,): χ² per molecule beyond multinomial noise, from the factorial moment y (y - 1)
    observed: np.ndarray  # (n_genes,): Σ y
    gene_rss: np.ndarray  # (n_genes,)
    gene_pearson: np.ndarray  # (n_genes,)
    type_counts: np.ndarray  # (n_types,): Σ total × p


def compute_residual_sums(counts: SparseCounts, profiles: np.ndarray, proportions: np.ndarray) -> ResidualSums:
    """Sum the residuals of `counts` for `profiles` (n_genes, n_types) and `proportions` (n_spots, n_types).

    The blocks depend only on the data and are summed in order, so the result is independent of the thread count.
    """
    width, gram = simd.round_up(profiles.shape[1], FLOAT32_LANES), profiles.T @ profiles
    padded_profiles, spot_totals = simd.pad_rows(np.maximum(profiles, MIN_RATE), width), counts.spot_totals
    statistics = np.zeros((4, counts.n_spots))
    rate_floor, background = _RATE_FLOOR_FRACTION / min(counts.n_genes, 2000), BACKGROUND_FRACTION / counts.n_genes

    def sum_block(start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        block, totals = counts.slice_spots(start, stop), spot_totals[start:stop]
        type_counts = proportions[start:stop] * totals[:, None]
        is_usable = type_counts.sum(axis=1) > 0
        type_counts[~is_usable] = 0
        ratios = np.ones(len(block.values) + 1, np.float32)  # the extra entry keeps reduceat in bounds
        spot_sums, gene_sums = np.zeros((stop - start, 3)), np.zeros((counts.n_genes, 3))
        offsets = np.outer(is_usable * totals, [rate_floor, background])
        factors = padded_profiles, simd.pad_rows(type_counts, width), width
        csr_arrays = block.indptr, block.genes, block.values
        _accumulate_nonzero_terms(csr_arrays, factors, offsets, ratios, spot_sums, gene_sums)
        np.log(ratios, out=ratios)[:-1] *= block.values
        rss = spot_sums[:, 0] + np.einsum("ik,ik->i", type_counts @ gram, type_counts)
        deviance = 2 * np.add.reduceat(ratios, block.indptr[:-1])
        pearson = spot_sums[:, 1] - (1 - BACKGROUND_FRACTION) * totals
        excess_chi2 = spot_sums[:, 2] / np.maximum(totals - 1, 1) - 1
        statistics[:, start:stop] = np.where(is_usable, np.maximum((rss, deviance, pearson, excess_chi2), 0), np.nan)
        return gene_sums, type_counts.sum(axis=0), type_counts.T @ type_counts

    block_size = max(int(_BLOCK_ENTRIES / (len(counts.values) / counts.n_spots + _SPOT_OVERHEAD_ENTRIES)), 1)
    block_sums = map_blocks(sum_block, counts.n_spots, block_size, "Residuals")
    gene_sums, type_counts, type_products = (sum(terms[1:], terms[0]) for terms in zip(*block_sums, strict=True))
    observed, rss_terms, pearson_terms = gene_sums.T
    gene_rss = np.maximum(rss_terms + (profiles @ type_products * profiles).sum(axis=1), 0)
    gene_pearson = np.maximum(pearson_terms - 2 * observed + (profiles + background) @ type_counts, 0)
    rss, deviance, pearson, excess_chi2 = statistics
    return ResidualSums(rss, deviance, pearson, excess_chi2, observed, gene_rss, gene_pearson, type_counts)


@nonallocating_kernel
def _accumulate_nonzero_terms(
    counts: tuple, factors: tuple, offsets: np.ndarray, ratios: np.ndarray, spot_sums: np.ndarray, gene_sums: np.ndarray
) -> None:
    """Accumulate y (y - 2μ), y² / (μ + background) and y (y - 1) / (μ + floor), and store y / μ in `ratios`."""
    indptr, genes, values = counts
    profiles, type_counts, width = factors
    for row in range(len(offsets)):
        rate_floor, background = offsets[row, 0], offsets[row, 1]
        if rate_floor == 0:
            continue
        rss_sum, pearson_sum, factorial_sum = 0.0, 0.0, 0.0
        for entry in range(indptr[row], indptr[row + 1]):
            gene, count = genes[np.uint64(entry)], np.float64(values[np.uint64(entry)])
            rate = broadcast_scalar(np.float32(0))
            for lane in range(0, width, FLOAT32_LANES):
                rate = rate + load_vector(type_counts, row * width + lane) * load_vector(profiles, gene * width + lane)
            expected = np.float64(reduce_sum(rate))
            pearson_term, rss_term = count * count / (expected + background), count * (count - 2 * expected)
            ratios[np.uint64(entry)] = count / expected
            rss_sum, pearson_sum = rss_sum + rss_term, pearson_sum + pearson_term
            factorial_sum += count * (count - 1) / (expected + rate_floor)
            gene_sums[gene, 0] += count
            gene_sums[gene, 1] += rss_term
            gene_sums[gene, 2] += pearson_term
        spot_sums[row, 0], spot_sums[row, 1], spot_sums[row, 2] = rss_sum, pearson_sum, factorial_sum
