"""Dense reference implementations of the solvers, which share no code with them, and random test problems."""

import numpy as np
from hypothesis import settings
from scipy.linalg import block_diag, null_space

from spatialdeconv.datatypes.containers import Graph

seeded_examples = settings(derandomize=True, deadline=None, database=None, max_examples=40)


def minimize_with_log_barrier(compute_derivatives, n_spots, n_types):
    """Minimize over a product of simplices. `compute_derivatives(p)` returns the gradient and the Hessian."""
    tangent = np.kron(np.eye(n_spots), null_space(np.ones((1, n_types))))
    p = np.full(n_spots * n_types, 1 / n_types)
    for barrier in np.logspace(1, -11, 25):
        for _ in range(60):
            gradient, hessian = compute_derivatives(p.reshape(n_spots, n_types))
            gradient = tangent.T @ (gradient.ravel() - barrier / p)
            hessian = tangent.T @ (hessian + np.diag(barrier / p**2)) @ tangent
            step = -tangent @ np.linalg.solve(hessian, gradient)
            p += step / max(1, 2 * np.max(-step / p))
            if np.abs(step / p).max() < 1e-2:
                break
    return p.reshape(n_spots, n_types)


def build_laplacian(graph):
    laplacian = np.zeros((graph.n_spots, graph.n_spots))
    for source, target, weight in zip(graph.source, graph.target, graph.weight, strict=True):
        laplacian[np.ix_([source, target], [source, target])] += [[weight, -weight], [-weight, weight]]
    return laplacian


def add_prior_derivatives(compute_derivatives, graph, penalty_weight):
    prior_hessian = penalty_weight * build_laplacian(graph)

    def compute_total_derivatives(p):
        gradient, hessian = compute_derivatives(p)
        return gradient + prior_hessian @ p, hessian + np.kron(prior_hessian, np.eye(p.shape[1]))

    return compute_total_derivatives


def build_poisson_derivatives(counts, profiles, weights, depth):
    def compute_derivatives(p):
        rates = p @ profiles.T
        gradient = (weights * (depth[:, None] - counts / rates)) @ profiles
        return gradient, block_diag(*(profiles.T @ (profiles * row[:, None]) for row in weights * counts / rates**2))

    return compute_derivatives


def build_gaussian_derivatives(estimate, variances):
    return lambda p: ((p - estimate) / variances, np.diag(1 / variances.ravel()))


def sample_ring_graph(rng, n_spots):
    """Return a ring with random chords, and weights that span two orders of magnitude."""
    pairs = {(spot, spot + 1) for spot in range(n_spots - 1)} | {(0, n_spots - 1)}
    pairs |= {tuple(sorted(rng.choice(n_spots, 2, replace=False))) for _ in range(n_spots // 2)}
    source, target = np.array(sorted(pairs), np.int32).T.copy()
    return Graph(n_spots, source, target, np.ones(len(source)), 10 ** rng.uniform(-2, 0.3, len(source)))


def sample_sparse_proportions(rng, n_spots, n_types):
    """Return proportions with many zeros and an absent last type, so that constraints are active."""
    p = rng.dirichlet(np.full(n_types, 0.4), n_spots) * (rng.random((n_spots, n_types)) < 0.7)
    p[:, -1], p[:, 0] = 0, p[:, 0] + 0.01
    return p / p.sum(axis=1, keepdims=True)


def sample_poisson_problem(rng, n_spots, n_types, n_genes=60):
    """Return counts with unequal depths, profiles and gene weights."""
    profiles = rng.dirichlet(np.full(n_genes, 0.6), n_types).T + 1e-4
    profiles /= profiles.sum(axis=0)
    rates = sample_sparse_proportions(rng, n_spots, n_types) @ profiles.T * 10 ** rng.uniform(1.7, 3.3, (n_spots, 1))
    return rng.poisson(rates), profiles, rng.uniform(0.1, 1, n_genes) * (rng.random(n_genes) < 0.85)
