"""The weighted Poisson model.

Spot i of sample s has the expected counts d_i f_s ⊙ (B p_i + r_i u), with the depth d, the sample's gene factors f, the
profiles B, the proportions p, and the ratio r of RNA that follows the unexplained profile u.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spatialdeconv.numerics.simd import COLUMN_GROUP_SIZE, pad_rows, round_up
from spatialdeconv.numerics.sparse_counts import SparseCounts

MIN_RATE = 1e-12  # keeps every logarithm and ratio finite in float32


class PoissonKernelInputs(NamedTuple):
    """The counts and the model in the memory layout of the kernels."""

    indptr: np.ndarray
    genes: np.ndarray
    values: np.ndarray
    weights: np.ndarray  # (n_genes,) float32
    sample_indices: np.ndarray  # (n_spots,) int32, or empty for one sample
    unexplained_ratios: np.ndarray  # (n_spots,) float32, or empty if all are 0
    exposures: np.ndarray  # (n_samples, n_types + 1) float64; the last column is that of the unexplained profile
    profiles: np.ndarray  # (n_genes * padded_types,) float32
    padded_types: int  # the number of profiles, rounded up to a multiple of COLUMN_GROUP_SIZE
    max_row_length: int  # the maximum number of entries of a spot
    block_size: int  # spots per thread pool task


@dataclass(frozen=True)
class CountModel:
    """Expression profiles, and the weight of each gene in the log-likelihood."""

    profiles: np.ndarray  # (n_genes, n_types); columns sum to 1
    weights: np.ndarray  # (n_genes,); 0 excludes a gene, and 1 gives its full Poisson log-likelihood
    unexplained_profile: np.ndarray | None = None  # (n_genes,), summing to 1
    sample_factors: np.ndarray | None = None  # (n_genes, n_samples); 0 for a gene that a sample did not measure

    @property
    def n_types(self) -> int:
        """Number of cell types."""
        return self.profiles.shape[1]

    def to_extended(self) -> CountModel:
        """Return the model in which the unexplained profile, if there is one, is an ordinary last type."""
        if self.unexplained_profile is None:
            return self
        profiles = np.column_stack([self.profiles, self.unexplained_profile])
        return CountModel(profiles, self.weights, sample_factors=self.sample_factors)

    @cached_property
    def exposure(self) -> np.ndarray:
        """`weights @ profiles`, shape (n_types,): the linear term of the log-likelihood, without spot covariates."""
        return self.weights.astype(np.float64) @ np.maximum(self.profiles, MIN_RATE, dtype=np.float64)

    def build_kernel_inputs(self, counts: SparseCounts) -> PoissonKernelInputs:
        """Combine the model with `counts`, which is not copied."""
        sample_indices, ratios = np.empty(0, np.int32), np.empty(0, np.float32)
        profiles, sample_weights = self.profiles, self.weights[:, None].astype(np.float64)
        if self.unexplained_profile is not None and counts.unexplained_ratios is not None:
            profiles, ratios = self.to_extended().profiles, np.array(counts.unexplained_ratios, np.float32)
        if self.sample_factors is not None:
            sample_weights = sample_weights * self.sample_factors
            if counts.sample_indices is not None:
                sample_indices = np.array(counts.sample_indices, np.int32)
        profiles = np.maximum(profiles, MIN_RATE, dtype=np.float64)
        exposures = np.zeros((sample_weights.shape[1], self.n_types + 1))
        exposures[:, : profiles.shape[1]] = sample_weights.T @ profiles
        padded_types = round_up(profiles.shape[1], COLUMN_GROUP_SIZE)
        weights = np.ascontiguousarray(self.weights, np.float32)
        tables = weights, sample_indices, ratios, exposures, pad_rows(profiles, padded_types)
        sizes = padded_types, int(np.diff(counts.indptr).max(initial=0)), 4 * counts.block_size
        return PoissonKernelInputs(*counts.arrays, *tables, *sizes)
