"""Boundaries between spatial domains, and their contrast in a proportion map."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from spatialdeconv.datatypes.containers import Graph

_MIN_CONTRAST = 0.15
_MIN_BOUNDARY_EDGES = 10
_MAX_BOUNDARIES = 50
_DOMAIN_AVERAGING_ITERATIONS = 2
_MAX_UNAVERAGED_SPOTS = 30  # neighbor averaging would merge the domains of a slide this small


@dataclass(frozen=True)
class Boundaries:
    """Sets of graph edges, each between one pair of domains."""

    domain_pairs: list[tuple[str, str]]
    n_edges: np.ndarray  # (n_boundaries,)
    difference_operator: sp.csr_array  # (n_boundaries, n_spots): the mean of p_i - p_j over each boundary's edges


def compute_contrast(difference_operator: sp.csr_array, proportions: np.ndarray) -> np.ndarray:
    """Return the total variation distance across each boundary, of shape (n_boundaries,).

    Signed differences are averaged before the norm is taken, so independent noise cancels.
    """
    return np.abs(difference_operator @ proportions).sum(axis=1) / 2


def compute_dominant_domains(graph: Graph, proportions: np.ndarray) -> np.ndarray:
    """Return each spot's dominant type index after neighbor averaging, which removes single-spot domains."""
    values = np.nan_to_num(proportions).astype(np.float32)
    adjacency = graph.to_adjacency_matrix().astype(np.float32)
    for _ in range(_DOMAIN_AVERAGING_ITERATIONS if graph.n_spots > _MAX_UNAVERAGED_SPOTS else 0):
        values += adjacency @ values
    return values.argmax(axis=1)


def detect_boundaries(graph: Graph, proportions: np.ndarray, domains: np.ndarray, names: Sequence[str]) -> Boundaries:
    """Select the longest boundaries whose contrast is at least _MIN_CONTRAST.

    Parameters
    ----------
    graph
        Neighbor graph of the slide.
    proportions
        Shape (n_spots, n_types). Spots with NaN rows belong to no domain.
    domains
        Shape (n_spots,): indices into `names`, or -1 for no domain.
    names
        Domain names.
    """
    domains = np.where(np.isnan(proportions[:, 0]), -1, domains)
    edges = np.stack([graph.source, graph.target])
    edges = edges[:, (domains[edges[0]] != domains[edges[1]]) & (domains[edges] >= 0).all(axis=0)]
    edges = np.where(domains[edges[0]] < domains[edges[1]], edges, edges[::-1])
    edge_codes = domains[edges[0]] * len(names) + domains[edges[1]]
    pair_codes, boundary_indices, n_edges = np.unique(edge_codes, return_inverse=True, return_counts=True)

    edge_weights = 1 / n_edges[boundary_indices]
    entries = np.concatenate([edge_weights, -edge_weights]), (np.tile(boundary_indices, 2), edges.ravel())
    operator = sp.csr_array(entries, shape=(len(pair_codes), graph.n_spots))
    has_enough_edges = n_edges >= min(_MIN_BOUNDARY_EDGES, int(n_edges.max(initial=0)))
    candidates = np.flatnonzero((compute_contrast(operator, proportions) >= _MIN_CONTRAST) & has_enough_edges)
    selected_indices = candidates[np.argsort(-n_edges[candidates], kind="stable")][:_MAX_BOUNDARIES]
    domain_pairs = [(names[code // len(names)], names[code % len(names)]) for code in pair_codes[selected_indices]]
    return Boundaries(domain_pairs, n_edges[selected_indices], operator[selected_indices])
