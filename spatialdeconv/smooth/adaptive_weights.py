"""Edge weights that fall to nearly 0 where a likelihood-ratio test rejects equal proportions. See docs/smoothing.md."""

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from spatialdeconv.numerics import poisson_kernels as kernels
from spatialdeconv.numerics import simd
from spatialdeconv.numerics.jit import nonallocating_kernel
from spatialdeconv.numerics.poisson_kernels import SpotWorkspace
from spatialdeconv.numerics.poisson_model import CountModel, PoissonKernelInputs
from spatialdeconv.numerics.simd import FLOAT32_LANES, load_vector
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.smooth.laplacian_prior import LaplacianPrior

Z_SCORE_THRESHOLD = 4.0  # noise exceeds it on 3 edges in 100,000
_DECADES_PER_Z_SCORE = 3.0  # steep, because λ can be in the hundreds
_MIN_WEIGHT_FACTOR = 1e-6  # positive, so that the connected components do not change


@dataclass(frozen=True)
class AdaptiveWeights:
    """A graph in which the edges across significant differences are weakened."""

    prior: LaplacianPrior
    edge_indices: np.ndarray  # (n_weakened_edges,): indices into the edge list of `prior.graph`
    z_scores: np.ndarray  # (n_weakened_edges,)
    dispersion: float  # the median deviance over its median under Poisson noise; at least 1


def estimate_adaptive_weights(
    counts: SparseCounts, model: CountModel, proportions: np.ndarray, depth: np.ndarray, prior: LaplacianPrior
) -> AdaptiveWeights:
    """Weaken each edge whose deviance is more than Z_SCORE_THRESHOLD standard deviations above that of a typical edge.

    Parameters
    ----------
    counts, model
        The data and the model.
    proportions, depth
        The independent fit of `counts`, with the shapes (n_spots, n_types) and (n_spots,). A spot with a depth of 0
        has no data, and its edges keep their weights.
    prior
        The graph. It is not modified.
    """
    graph = prior.graph
    deviances, degrees_of_freedom = compute_edge_deviances(counts, model, proportions, depth, prior)
    edge_indices = np.flatnonzero(degrees_of_freedom)
    # Wilson-Hilferty: the cube root of a chi-squared variable over its degrees of freedom is nearly normal.
    roots = np.cbrt(deviances[edge_indices] / degrees_of_freedom[edge_indices])
    variances = np.float32(2 / 9) / degrees_of_freedom[edge_indices]
    # The median absorbs overdispersion, and the differences that most neighbors have because they hold few cells.
    root_dispersion = max(float(np.median(roots / (1 - variances))), 1.0) if len(roots) else 1.0
    z_scores = (roots / root_dispersion - (1 - variances)) / np.sqrt(variances)
    is_weakened = z_scores > Z_SCORE_THRESHOLD
    edge_indices, z_scores = edge_indices[is_weakened], z_scores[is_weakened].astype(float)
    if len(edge_indices):
        weights = graph.weight.copy()
        factors = 10 ** (_DECADES_PER_Z_SCORE * (Z_SCORE_THRESHOLD - z_scores))
        weights[edge_indices] *= np.maximum(factors, _MIN_WEIGHT_FACTOR)
        prior = LaplacianPrior(replace(graph, weight=weights))
    return AdaptiveWeights(prior, edge_indices, z_scores, root_dispersion**3)


def compute_edge_deviances(
    counts: SparseCounts, model: CountModel, proportions: np.ndarray, depth: np.ndarray, prior: LaplacianPrior
) -> tuple[np.ndarray, np.ndarray]:
    """Return twice the log-likelihood that the two spots of each edge lose at their depth-weighted mean proportions.

    The second array holds the degrees of freedom: the number of types in either spot, less 1. Both have the shape
    (n_edges,), and are 0 for an edge of weight 0 or with a spot without data.
    """
    adjacency, source, target = prior.adjacency, prior.graph.source, prior.graph.target
    if len(source) == 0:
        return np.zeros(0, np.float32), np.zeros(0, np.float32)
    out = np.zeros((2, adjacency.nnz), np.float32)
    arguments = prior.edges, proportions, np.array(depth, np.float64), out
    kernels.run_spot_kernel(_compute_directed_deviances, model.build_kernel_inputs(counts), *arguments)
    deviances, degrees_of_freedom = (
        sp.csr_array((values, adjacency.indices, adjacency.indptr), shape=adjacency.shape) for values in out
    )
    return deviances[source, target] + deviances[target, source], degrees_of_freedom[source, target]


@nonallocating_kernel
def _compute_directed_deviances(
    start: int, stop: int, inputs: PoissonKernelInputs, spot: SpotWorkspace, args: tuple
) -> None:
    """Write the deviance of the spots `start:stop`, and the degrees of freedom, for each entry of the adjacency."""
    edges, proportions, depth, out = args
    pooled, own_rates = spot.direction, spot.inverse_rates
    for row in range(start, stop):
        if not depth[row] > 0:
            continue
        n_entries, weighted_count = kernels.load_spot(inputs, row, spot)
        p = proportions[row]
        kernels.compute_rates(spot, n_entries, p, own_rates)
        for edge in range(edges.indptr[row], edges.indptr[row + 1]):
            neighbor = edges.neighbors[edge]
            if not depth[neighbor] > 0:
                continue
            fraction, neighbor_p = depth[neighbor] / (depth[row] + depth[neighbor]), proportions[neighbor]
            exposure, pooled_exposure, support_size = 0.0, 0.0, 0
            for k in range(len(p)):
                pooled[k] = p[k] + fraction * (neighbor_p[k] - p[k])
                exposure += p[k] * spot.exposure[k]
                pooled_exposure += pooled[k] * spot.exposure[k]
                support_size += p[k] + neighbor_p[k] > 0
            kernels.compute_rates(spot, n_entries, pooled, spot.buffer)
            log_ratios = simd.broadcast_scalar(np.float32(0))
            for j in range(0, n_entries, FLOAT32_LANES):
                rate_ratios = load_vector(own_rates, j) / load_vector(spot.buffer, j)
                log_ratios = log_ratios + load_vector(spot.counts, j) * simd.compute_log(rate_ratios)
            out[0, edge] = 2 * (simd.reduce_sum(log_ratios) + weighted_count * math.log(pooled_exposure / exposure))
            out[1, edge] = support_size - 1
