"""Count splitting: seeded binomial thinning into training counts and held-out counts.

The draw for an entry depends only on the seed and on the names of its spot and gene. `build-graph` and `smooth`
therefore obtain the same split, for any order and any subset of the spots and genes.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from spatialdeconv.numerics.hashing import apply_splitmix64
from spatialdeconv.numerics.jit import nonallocating_kernel
from spatialdeconv.numerics.sparse_counts import CsrArrays, SparseCounts
from spatialdeconv.runtime.threads import map_blocks

HELD_OUT_FRACTION = 0.2
_MAX_BERNOULLI_TRIALS = 1000  # larger counts use the normal approximation of the binomial distribution


@dataclass(frozen=True)
class CountSplitter:
    """Assigns each molecule to the held-out set with probability HELD_OUT_FRACTION."""

    spot_hashes: np.ndarray  # (n_spots,) uint64: `hash_names` of the spot names
    gene_hashes: np.ndarray  # (n_genes,) uint64: `hash_names` of the slide's gene names
    seed: int

    def select_spots(self, rows: np.ndarray) -> CountSplitter:
        """Return the splitter for `counts.select_spots(rows)`."""
        return replace(self, spot_hashes=self.spot_hashes[rows])

    def split(self, counts: SparseCounts) -> tuple[SparseCounts, SparseCounts]:
        """Return the training counts and the held-out counts. Both share the indices of `counts` and store zeros."""
        held_out = np.empty_like(counts.values)

        def sample_block(start: int, stop: int) -> None:
            block = counts.arrays._replace(indptr=counts.indptr[start : stop + 1])
            _sample_held_out_counts(block, self.spot_hashes[start:stop], self.gene_hashes, self.seed, held_out)

        map_blocks(sample_block, counts.n_spots, counts.block_size)
        return replace(counts, values=counts.values - held_out), replace(counts, values=held_out)


@nonallocating_kernel
def _sample_held_out_counts(
    counts: CsrArrays, spot_hashes: np.ndarray, gene_hashes: np.ndarray, seed: int, out: np.ndarray
) -> None:
    """Draw the held-out count of each entry. A fractional remainder is assigned as one trial."""
    threshold = np.uint64(HELD_OUT_FRACTION * 2.0**64)
    for row in range(len(spot_hashes)):
        spot_state = apply_splitmix64(spot_hashes[row] + np.uint64(seed))
        for entry in range(counts.indptr[row], counts.indptr[row + 1]):
            state = apply_splitmix64(spot_state ^ gene_hashes[counts.genes[entry]])
            remaining, held_out = float(counts.values[entry]), 0.0
            if remaining > _MAX_BERNOULLI_TRIALS:
                # Box-Muller transform.
                radius = math.sqrt(-2 * math.log((state + 1.0) / 2.0**64))
                cosine = math.cos(2 * math.pi * (apply_splitmix64(state) / 2.0**64))
                standard_deviation = math.sqrt(remaining * HELD_OUT_FRACTION * (1 - HELD_OUT_FRACTION))
                held_out, remaining = np.rint(remaining * HELD_OUT_FRACTION + standard_deviation * radius * cosine), 0.0
            while remaining > 0:
                held_out += min(remaining, 1.0) * (state < threshold)
                state, remaining = apply_splitmix64(state), remaining - 1
            out[entry] = held_out
