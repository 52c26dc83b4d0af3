"""Degrees and connected components. Edges with weight 0 are cut and connect nothing."""

import numpy as np

from spatialdeconv.datatypes.containers import Graph


def compute_degrees(graph: Graph) -> np.ndarray:
    """Return each spot's number of edges with positive weight, shape (n_spots,)."""
    is_positive = graph.weight > 0
    return np.bincount(np.concatenate([graph.source[is_positive], graph.target[is_positive]]), minlength=graph.n_spots)


def label_components(graph: Graph) -> np.ndarray:
    """Return each spot's connected component, shape (n_spots,), numbered from 0 in order of the first member."""
    from scipy.sparse import csgraph, csr_array

    is_positive = graph.weight > 0
    endpoints = (graph.source[is_positive], graph.target[is_positive])
    adjacency = csr_array((graph.weight[is_positive], endpoints), shape=(graph.n_spots, graph.n_spots))
    return csgraph.connected_components(adjacency, directed=False)[1].astype(np.int64)


def compute_graph_statistics(graph: Graph) -> dict[str, int | float]:
    """Return the edge, degree and component counts under their keys in run.json."""
    degrees = compute_degrees(graph)
    return {
        "n_spots": graph.n_spots,
        "n_edges": len(graph.weight),
        "n_cut_edges": int(np.sum(graph.weight == 0)),
        "min_degree": int(degrees.min()),
        "median_degree": float(np.median(degrees)),
        "max_degree": int(degrees.max()),
        "n_components": int(label_components(graph).max()) + 1,
        "n_isolated": int(np.sum(degrees == 0)),
    }
