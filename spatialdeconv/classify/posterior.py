"""The posterior over sets of one, two or three types in each spot.

Each spot considers only a few candidate types, so the cost does not grow with the square of the number of types. The
prior of a set S is proportional to `size_weights[|S|] × Π_{k in S} m_k`, where m is the local abundance of the types.
"""

from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np
import scipy.sparse as sp

from spatialdeconv.classify.likelihood import MAX_ATOM_TYPES, compute_atom_likelihoods
from spatialdeconv.numerics.poisson_model import CountModel, PoissonKernelInputs
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.runtime.threads import map_blocks

MAX_CANDIDATES = 5
# By set size. Each share is at least 0.2, the RNA proportion from which a type counts as present.
_COMPOSITIONS: dict[int, list[tuple[float, ...]]] = {
    1: [(1,)],
    2: [(0.72, 0.28), (0.5, 0.5), (0.28, 0.72)],
    3: [(1 / 3, 1 / 3, 1 / 3)],
}
_SPILLOVER_FRACTION = 0.1  # of a spot's RNA, which follows the local abundance
_ABUNDANCE_EXPONENT = 0.9  # below 1, because the neighbors' proportions are estimates
_NEIGHBOR_WEIGHT_GRID = (0, 0.4, 0.7, 0.9, 0.98)
_TRAINING_SPOTS = 3000
_SIZE_WEIGHT_ITERATIONS = 50
_BLOCK_SPOTS = 4096


@dataclass(frozen=True)
class SetPosterior:
    """The posterior of every spot over the sets of its candidates, and the prior's estimated parameters."""

    candidates: np.ndarray  # (n_spots, n_candidates): type indices
    sets: np.ndarray  # (n_sets, n_candidates) bool: the candidates in each set
    probabilities: np.ndarray  # (n_spots, n_sets) float32
    shares: np.ndarray  # (n_spots, n_candidates) float32: the posterior mean of the composition
    neighbor_weight: float
    size_weights: np.ndarray  # (MAX_ATOM_TYPES,)


@dataclass(frozen=True)
class _Neighborhoods:
    """The fitted proportions, with zero rows for spots without an estimate, and the weights of the neighbors."""

    proportions: np.ndarray  # (n_spots, n_types) float32
    slide_mean: np.ndarray  # (n_types,) float32
    adjacency: sp.csr_array | None

    def compute_terms(self, rows: np.ndarray | slice, neighbor_weight: float) -> tuple[np.ndarray, ...]:
        """Return the candidates of `rows`, their abundance, their prior factors m, and the prior's normalizers."""
        own = self.proportions[rows]
        local = np.zeros_like(own) if self.adjacency is None else self.adjacency[rows] @ self.proportions
        local += np.float32(1e-6) * self.slide_mean  # the limit for an isolated spot
        local /= local.sum(axis=1, keepdims=True)
        n_candidates = min(MAX_CANDIDATES, own.shape[1])
        scores = own + local / 2 + self.slide_mean / 20
        candidates = np.argpartition(-scores, n_candidates - 1, axis=1)[:, :n_candidates]
        abundance = neighbor_weight * local + (1 - neighbor_weight) * self.slide_mean
        factors = abundance**_ABUNDANCE_EXPONENT
        factors /= factors.sum(axis=1, keepdims=True)
        # Newton's identities give the sums of Π m over all sets of each size, including those of other types.
        squares, cubes = np.einsum("ik,ik->i", factors, factors), np.einsum("ik,ik,ik->i", factors, factors, factors)
        normalizers = np.column_stack([np.ones(len(own)), (1 - squares) / 2, (1 - 3 * squares + 2 * cubes) / 6])
        selected = (np.take_along_axis(values, candidates, axis=1) for values in (abundance, factors))
        return candidates, *selected, np.maximum(normalizers, 0)


@cache
def build_atoms(n_candidates: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the compositions (n_atoms, n_candidates), the sets (n_sets, n_candidates), and each atom's set index."""
    members = [slots for size in _COMPOSITIONS for slots in combinations(range(n_candidates), size)]
    entries = [(index, shares) for index, slots in enumerate(members) for shares in _COMPOSITIONS[len(slots)]]
    atoms = np.zeros((len(entries), n_candidates), np.float32)
    for atom, (index, shares) in zip(atoms, entries, strict=True):
        atom[list(members[index])] = shares
    sets = np.array([np.isin(np.arange(n_candidates), slots) for slots in members])
    return atoms, sets, np.array([index for index, _ in entries])


def compute_set_posterior(
    counts: SparseCounts,
    model: CountModel,
    proportions: np.ndarray,
    adjacency: sp.csr_array | None,
    variance_inflation: float,
    temperatures: np.ndarray,
) -> SetPosterior:
    """Estimate the prior by maximum marginal likelihood on a subsample, and compute every spot's posterior.

    Parameters
    ----------
    counts, model, proportions
        The fit. `proportions` has the shape (n_spots, n_types), with NaN rows for spots without an estimate.
    adjacency
        Edge weights of shape (n_spots, n_spots), or None to use the slide's mean composition for every spot.
    variance_inflation
        The weighted log-likelihood is divided by this, to describe the sampling noise.
    temperatures
        Shape (n_spots,), at least 1: a further divisor in the posterior, for the error of the profiles.
    """
    estimated_rows = np.flatnonzero(~np.isnan(proportions[:, 0]))
    fitted = np.nan_to_num(proportions.astype(np.float32), copy=False)
    slide_mean = (fitted.sum(axis=0, dtype=np.float64) + 1 / fitted.shape[1]) / (len(estimated_rows) + 1)
    weights = None if adjacency is None else (adjacency / (adjacency.data.max(initial=0) or 1)).astype(np.float32)
    neighborhoods = _Neighborhoods(fitted, slide_mean.astype(np.float32), weights)
    atoms, sets, atom_sets = build_atoms(min(MAX_CANDIDATES, model.n_types))
    is_in_atom, size_indices = (atoms > 0).T.astype(np.float32), sets.sum(axis=1)[atom_sets] - 1
    log_atom_shares = -np.log(np.bincount(atom_sets)[atom_sets], dtype=np.float32)

    def evaluate_atoms(
        inputs: PoissonKernelInputs, start: int, terms: tuple[np.ndarray, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        candidates, abundance, factors, _ = terms
        backgrounds = _SPILLOVER_FRACTION * abundance / abundance.sum(axis=1, keepdims=True)
        values = compute_atom_likelihoods(inputs, start, candidates, backgrounds, (1 - _SPILLOVER_FRACTION) * atoms)
        return values / np.float32(variance_inflation), np.log(factors) @ is_in_atom + log_atom_shares

    training_rows = estimated_rows[:: len(estimated_rows) // _TRAINING_SPOTS + 1]
    training_inputs, priors = model.build_kernel_inputs(counts.select_spots(training_rows)), []
    for weight in _NEIGHBOR_WEIGHT_GRID if adjacency is not None else (0,):
        terms = neighborhoods.compute_terms(training_rows, weight)
        priors.append(
            (*_estimate_size_weights(*evaluate_atoms(training_inputs, 0, terms), size_indices, terms[-1]), weight)
        )
    _, size_weights, neighbor_weight = max(priors, key=lambda prior: prior[0])

    inputs, atom_to_set = model.build_kernel_inputs(counts), np.eye(len(sets), dtype=np.float32)[atom_sets]
    candidates, shares = (np.empty((counts.n_spots, sets.shape[1]), dtype) for dtype in (np.int32, np.float32))
    probabilities = np.empty((counts.n_spots, len(sets)), np.float32)

    def evaluate_block(start: int, stop: int) -> None:
        terms = neighborhoods.compute_terms(slice(start, stop), neighbor_weight)
        log_posterior, log_prior = evaluate_atoms(inputs, start, terms)
        log_posterior /= temperatures[start:stop, None]
        log_posterior += log_prior + np.log(size_weights[size_indices], dtype=np.float32)
        # The lower limit avoids subnormal numbers, which are slow.
        posterior = np.exp(np.maximum(log_posterior - log_posterior.max(axis=1, keepdims=True), -60))
        posterior /= posterior.sum(axis=1, keepdims=True)
        candidates[start:stop], shares[start:stop] = terms[0], posterior @ atoms
        probabilities[start:stop] = posterior @ atom_to_set

    map_blocks(evaluate_block, counts.n_spots, _BLOCK_SPOTS, "Classifying")
    return SetPosterior(candidates, sets, probabilities, shares, neighbor_weight, size_weights)


def _estimate_size_weights(
    log_likelihood: np.ndarray, log_prior: np.ndarray, size_indices: np.ndarray, normalizers: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the log marginal likelihood and the weights of the set sizes, by iterative scaling.

    The weights are conditional on the candidates, because pruning omits more of the large sets than of the small ones.
    """
    log_joint = np.add(log_likelihood, log_prior, dtype=np.float64)
    prior_masses = np.exp(log_prior, dtype=np.float64) @ np.eye(MAX_ATOM_TYPES)[size_indices]
    offsets = log_joint.max(axis=1, keepdims=True)
    evidence, weights = np.exp(log_joint - offsets) @ np.eye(MAX_ATOM_TYPES)[size_indices], np.ones(MAX_ATOM_TYPES)
    for _ in range(_SIZE_WEIGHT_ITERATIONS):
        observed, expected = (weights * ((1 / (terms @ weights)) @ terms) for terms in (evidence, prior_masses))
        weights *= (observed + 1) / (expected + 1)  # one pseudo-spot per size keeps every weight positive
        weights /= weights[0]
    return float(np.log(evidence @ weights / (normalizers @ weights)).sum() + offsets.sum()), weights
