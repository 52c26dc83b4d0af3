"""Co-location of types, relative to what the constraint that proportions sum to 1 explains. See docs/niches.md.

If the abundances of the types vary independently and are then normalized, E[p_j p_k] is close to u_j u_k for j ≠ k:
exactly so for Dirichlet and multinomial spots. The enrichment of a pair is its residual from that model.
"""

import numpy as np

from spatialdeconv.groups.inference import StudentEstimate
from spatialdeconv.groups.spatial_errors import SpatialBlocks, estimate_spatial_errors

MIN_TYPES = 4  # three types have three pairs, which the null model fits exactly
MIN_MEAN_PROPORTION = 0.005
ENRICHMENT_MARGIN = 0.1  # log2; covers the approximation in the null model, and leakage between types
_PSEUDO_PRODUCT_FRACTION = 0.05  # of the product of the means; bounds the logarithm for types that never meet
_HUBER_THRESHOLD = 0.1  # log2
_REWEIGHTING_ITERATIONS = 10


def estimate_enrichment(
    proportions: np.ndarray, partners: np.ndarray, blocks: SpatialBlocks
) -> tuple[StudentEstimate, np.ndarray]:
    """Estimate the log2 enrichment and Pearson's correlation of each pair of types, in the order of `triu_indices`.

    Parameters
    ----------
    proportions
        Shape (n_spots, n_types), with at least MIN_TYPES types that are present.
    partners
        The same shape: `proportions` itself, or the mean of each spot's neighbors.
    blocks
        The spots to use.
    """
    n_types = proportions.shape[1]
    first, second = np.triu_indices(n_types, 1)
    moments = np.zeros((len(blocks.rows), 2 * n_types + 1, 2 * n_types + 1))
    for index, rows in enumerate(blocks.rows):
        values = np.hstack([proportions[rows], partners[rows], np.ones((len(rows), 1))])
        moments[index] = values.T @ values / len(rows)
    pooled = np.average(moments, axis=0, weights=blocks.sizes)
    means = pooled[-1]
    covariances = pooled - np.outer(means, means)
    deviations = np.sqrt(np.maximum(np.diag(covariances), 1e-12))

    def select_pairs(matrices: np.ndarray) -> np.ndarray:
        return (matrices[..., first, n_types + second] + matrices[..., second, n_types + first]) / 2

    products = select_pairs(pooled) + _PSEUDO_PRODUCT_FRACTION * means[first] * means[second]
    design = np.eye(n_types)[first] + np.eye(n_types)[second]
    coefficient_map = _fit_robust_coefficient_map(design, np.log2(products))

    def remove_type_effects(values: np.ndarray) -> np.ndarray:
        return values - values @ coefficient_map.T @ design.T

    influences = remove_type_effects(select_pairs(moments) / products / np.log(2))  # the delta method
    enrichment = StudentEstimate(
        remove_type_effects(np.log2(products)), *estimate_spatial_errors([blocks], [influences])
    )
    return enrichment, select_pairs(covariances / np.outer(deviations, deviations))


def _fit_robust_coefficient_map(design: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the matrix that maps `values` to their Huber regression coefficients, shape (n_types, n_pairs).

    With least squares, one enriched pair would make every other pair of its two types appear depleted.
    """
    weights = np.ones(len(values))
    for _ in range(_REWEIGHTING_ITERATIONS):
        coefficient_map = np.linalg.solve(design.T * weights @ design, design.T * weights)
        weights = 1 / np.maximum(np.abs(values - design @ (coefficient_map @ values)), _HUBER_THRESHOLD)
    return coefficient_map
