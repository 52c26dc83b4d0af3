"""Standard errors of means over autocorrelated spots. See docs/compare.md.

The spots are reduced to block means, which are modeled as a Gaussian process with an exponential kernel plus
independent noise. One slide determines the range poorly, so the variance is averaged over a grid of models, weighted by
their restricted likelihoods, and the disagreement between the models lowers the degrees of freedom.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from spatialdeconv.graph.blocks import split_into_blocks

MIN_BLOCKS = 2
MIN_SPOTS_PER_BLOCK = 4
_MAX_BLOCKS = 32
_POINTS_PER_BLOCK = 8
_RELATIVE_RANGES = np.geomspace(0.01, 0.5, 7)  # of the diameter of the tissue
_NOISE_FRACTIONS = np.array([0.02, 0.25, 0.5, 0.75, 0.98])  # of the variance between block means
_SCALE_RATIOS = np.geomspace(1 / 4, 4, 5)  # of the standard deviations in two regions
_MIN_VARIANCE = 1e-24


@dataclass(frozen=True)
class SpatialBlocks:
    """A partition of a set of spots into compact blocks of equal size."""

    rows: list[np.ndarray]
    points: np.ndarray  # (n_blocks, _POINTS_PER_BLOCK, 2): coordinates that represent each block

    @classmethod
    def from_rows(cls, coordinates: np.ndarray, rows: np.ndarray) -> Self:
        """Partition the nonempty spot indices `rows`. `coordinates` has the shape (n_spots, 2)."""
        blocks = split_into_blocks(coordinates, rows, min(len(rows) // MIN_SPOTS_PER_BLOCK, _MAX_BLOCKS))
        # A rank-1 lattice in the order of x is spread over a block, even if a grid of spots has a matching period.
        offsets = np.arange(1, _POINTS_PER_BLOCK + 1) * (np.sqrt(5) - 1) / 2 % 1
        points = []
        for block in blocks:
            values = coordinates[block[:: len(block) // 500 + 1]]
            points.append(values[np.lexsort(values.T[::-1])[(offsets * len(values)).astype(int)]])
        return cls(blocks, np.array(points))

    @property
    def sizes(self) -> np.ndarray:
        """Number of spots in each block."""
        return np.array([len(rows) for rows in self.rows])

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Average `values`, shape (n_spots, n_columns), to the shape (n_blocks, n_columns)."""
        return np.array([values[rows].mean(axis=0, dtype=float) for rows in self.rows])


def estimate_spatial_errors(
    regions: Sequence[SpatialBlocks], block_means: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the error of the mean of one region, or of the difference between the means of two.

    Parameters
    ----------
    regions
        One or two regions of the same slide.
    block_means
        Per region, the shape (n_blocks, n_columns).

    Returns
    -------
    standard_errors, degrees_of_freedom
        Shape (n_columns,). NaN if a region has fewer than MIN_BLOCKS blocks.
    """
    if min(map(len, block_means)) < MIN_BLOCKS:
        missing = np.full(block_means[0].shape[1], np.nan)
        return missing, missing
    values = np.concatenate([means - means.mean(axis=0) for means in block_means])
    design = np.eye(len(regions)).repeat([len(means) for means in block_means], axis=0)
    contrast = np.concatenate([(-1) ** code * blocks.sizes / blocks.sizes.sum() for code, blocks in enumerate(regions)])
    covariances = _build_covariances(regions)
    precisions = np.linalg.inv(covariances)
    whitened_design = precisions @ design
    information = design.T @ whitened_design
    projections = precisions - whitened_design @ np.linalg.solve(information, whitened_design.mT)
    n_residuals = len(values) - len(regions)
    squares = np.array([((projection @ values) * values).sum(axis=0) for projection in projections])
    log_scales = np.log(np.maximum(squares / n_residuals, _MIN_VARIANCE))  # (n_models, n_columns)
    log_determinants = np.linalg.slogdet(covariances)[1] + np.linalg.slogdet(information)[1]
    log_likelihoods = -0.5 * (log_determinants[:, None] + n_residuals * log_scales)
    weights = np.exp(log_likelihoods - log_likelihoods.max(axis=0))
    log_variances = log_scales + np.log(covariances @ contrast @ contrast)[:, None]
    log_variance = np.average(log_variances, axis=0, weights=weights)
    spread = np.average((log_variances - log_variance) ** 2, axis=0, weights=weights)
    # The logarithm of a variance estimate with ν degrees of freedom has a variance of about 2 / ν.
    return np.exp(log_variance / 2), 2 / (spread + 2 / n_residuals)


def _build_covariances(regions: Sequence[SpatialBlocks]) -> np.ndarray:
    """Return the covariance of the block means under each model, up to scale: shape (n_models, n_blocks, n_blocks)."""
    from scipy.spatial.distance import cdist

    points = np.concatenate([blocks.points for blocks in regions]).reshape(-1, 2)
    sizes = np.concatenate([blocks.sizes for blocks in regions])
    distances = cdist(points, points)
    distances = (distances / (distances.max() or 1)).reshape((len(sizes), _POINTS_PER_BLOCK) * 2)
    kernels = np.array([np.exp(-distances / length).mean(axis=(1, 3)) for length in _RELATIVE_RANGES])
    variances = np.diagonal(kernels, axis1=1, axis2=2).mean(axis=1) - kernels.mean(axis=(1, 2))
    kernels /= np.maximum(variances, 1e-6)[:, None, None]
    noise = np.diag(1 / sizes / np.mean(1 / sizes))
    covariances = np.concatenate([(1 - fraction) * kernels + fraction * noise for fraction in _NOISE_FRACTIONS])
    if len(regions) == 1:
        return covariances
    scales = _SCALE_RATIOS[:, None] ** (np.arange(len(sizes)) >= len(regions[0].rows))
    return np.concatenate([covariances * np.outer(scale, scale) for scale in scales])
