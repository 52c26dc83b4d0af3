"""Edge weight rules. Each `compute_*_factors` function returns one factor per edge, of shape (n_edges,)."""

import numpy as np

from spatialdeconv.datatypes.containers import Graph, encode_edges
from spatialdeconv.numerics.count_splitting import CountSplitter
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.runtime.threads import map_blocks

_KERNELS = {
    "gaussian": lambda x: np.exp(-0.5 * x**2),
    "exponential": lambda x: np.exp(-x),
    "inverse": lambda x: 1 / (1 + x),  # finite for duplicate coordinates
}
_MAX_EMBEDDING_SPOTS = 5000
_MAX_EMBEDDING_GENES = 1000
_EMBEDDING_DIMENSIONS = 10


def compute_kernel_factors(distances: np.ndarray, scale: float, kernel: str = "gaussian") -> np.ndarray:
    """Evaluate `kernel` with a bandwidth of `scale` times the median positive distance. NaN gives a factor of 1."""
    positive_distances = distances[distances > 0]
    if len(positive_distances) == 0:
        return np.ones(len(distances))
    return _KERNELS[kernel](np.nan_to_num(distances) / (scale * np.median(positive_distances)))


def compute_region_factors(graph: Graph, region_codes: np.ndarray, boundary_factor: float) -> np.ndarray:
    """Return `boundary_factor` for edges between different regions, and 1 otherwise or if a code is -1 (unlabeled)."""
    source_codes, target_codes = region_codes[graph.source], region_codes[graph.target]
    return np.where((source_codes != target_codes) & (source_codes >= 0) & (target_codes >= 0), boundary_factor, 1.0)


def compute_feature_factors(graph: Graph, features: np.ndarray, scale: float) -> np.ndarray:
    """Evaluate a Gaussian kernel of the Euclidean distance between standardized features.

    `features` has shape (n_spots, n_features); the edges of a row with NaN get a factor of 1. The bandwidth is `scale`
    times the median distance over the edges.
    """
    standard_deviation = np.nanstd(features, axis=0)
    distances = _compute_feature_distances(graph, features / np.where(standard_deviation > 0, standard_deviation, 1))
    finite_distances = distances[np.isfinite(distances)]
    # For a piecewise constant feature the median is 0, so the mean is used.
    unit_distance = (np.median(finite_distances) or np.mean(finite_distances)) if len(finite_distances) else 0
    return _KERNELS["gaussian"](np.nan_to_num(distances) / (scale * (unit_distance or 1)))


def compute_expression_factors(graph: Graph, counts: SparseCounts, splitter: CountSplitter, scale: float) -> np.ndarray:
    """Evaluate a Gaussian kernel of the distance in a correspondence analysis embedding, relative to Poisson noise.

    Only the training counts of `splitter` are used, so the held-out counts remain valid for selecting λ. The bandwidth
    is `scale` times the median distance over the edges.
    """

    def select_training_counts(rows: np.ndarray) -> SparseCounts:
        return splitter.select_spots(rows).split(counts.select_spots(rows))[0]

    sample_rows = np.sort(np.argsort(splitter.spot_hashes)[:_MAX_EMBEDDING_SPOTS])
    loadings = _compute_correspondence_loadings(select_training_counts(sample_rows))
    embedding, depth = np.empty((counts.n_spots, loadings.shape[1] - 1), np.float32), np.empty(counts.n_spots)
    chunk_size = 32 * counts.block_size
    for start in range(0, counts.n_spots, chunk_size):
        rows = np.arange(start, min(start + chunk_size, counts.n_spots))
        projections = select_training_counts(rows) @ loadings
        depth[rows] = np.where(projections[:, 0] > 0, projections[:, 0], np.nan)
        embedding[rows] = projections[:, 1:] / depth[rows, None]
    # Poisson noise has variance 1 / depth on each axis. Without this scaling, low-depth spots would be disconnected.
    standard_error = np.sqrt(1 / depth[graph.source] + 1 / depth[graph.target])
    return compute_kernel_factors(_compute_feature_distances(graph, embedding) / standard_error, scale)


def apply_edge_overrides(graph: Graph, overrides: Graph) -> Graph:
    """Return the union of both edge sets, with the weight from `overrides` for edges in both."""
    codes = [encode_edges(edges.source, edges.target, graph.n_spots) for edges in (overrides, graph)]
    unique_codes, indices = np.unique(np.concatenate(codes), return_index=True)
    source, target = (nodes.astype(np.int32) for nodes in np.divmod(unique_codes, graph.n_spots))
    distance = np.concatenate([overrides.distance, graph.distance])[indices]
    return Graph(graph.n_spots, source, target, distance, np.concatenate([overrides.weight, graph.weight])[indices])


def _compute_feature_distances(graph: Graph, features: np.ndarray) -> np.ndarray:
    """Return the Euclidean distance between the feature rows of each edge's endpoints."""

    def compute_block(start: int, stop: int) -> np.ndarray:
        return np.linalg.norm(features[graph.source[start:stop]] - features[graph.target[start:stop]], axis=1)

    return np.concatenate(map_blocks(compute_block, len(graph.source), max(1, 500_000 // features.shape[1])))


def _compute_correspondence_loadings(counts: SparseCounts) -> np.ndarray:
    """Return an indicator of the genes used, followed by the leading axes, in shape (n_genes, 1 + n_axes)."""
    matrix = counts.to_scipy()
    gene_totals = matrix.sum(axis=0, dtype=np.float64)
    genes = np.argsort(-gene_totals, kind="stable")[: min(_MAX_EMBEDDING_GENES, max(np.count_nonzero(gene_totals), 1))]
    table, gene_mass = matrix[:, genes].toarray(), gene_totals[genes] + 1e-9
    root_mass, root_depth = np.sqrt(gene_mass / gene_mass.sum()), np.sqrt(table.sum(axis=1, keepdims=True) + 1e-9)
    residuals = (table / (root_depth * root_mass) - root_depth * root_mass).astype(np.float32)
    axes = np.linalg.eigh(residuals.T @ residuals)[1][:, -_EMBEDDING_DIMENSIONS:]
    loadings = np.zeros((counts.n_genes, 1 + axes.shape[1]), np.float32)
    loadings[genes] = np.column_stack([np.ones(len(genes)), axes / root_mass[:, None]])
    return loadings
