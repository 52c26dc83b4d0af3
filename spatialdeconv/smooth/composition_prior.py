"""The posterior mean of each spot under a sparse prior that is centered on its neighborhood. See docs/smoothing.md.

With m_k the neighborhood mean of type k and N = _CONCENTRATION_FACTOR × √(weighted count), the type is present with
probability 1 - exp(-N m_k^1.5), and its proportion is then exponential with the mean m_k + 1 / N. The other factors of
the posterior are a quadratic approximation of the likelihood, and the penalty with the neighbors at their MAP values.
"""

import math
from typing import NamedTuple

import numpy as np

from spatialdeconv.numerics import poisson_kernels as kernels
from spatialdeconv.numerics.jit import inline_kernel, nonallocating_kernel
from spatialdeconv.numerics.poisson_kernels import SpotWorkspace
from spatialdeconv.numerics.poisson_model import CountModel, PoissonKernelInputs
from spatialdeconv.numerics.simplex import compute_tableau_stride, normalize_vector
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.runtime.threads import map_blocks
from spatialdeconv.smooth.expectation_propagation import EpWorkspace, allocate_ep_workspace, run_expectation_propagation
from spatialdeconv.smooth.laplacian_prior import ROWS_PER_BLOCK, AdjacencyArrays, LaplacianPrior, sum_neighbors
from spatialdeconv.smooth.neighborhood_mean import estimate_neighborhood_mean

# N grows as the inverse of the standard error, so the slab moves a proportion by a fixed number of standard errors at
# most, whatever the depth and however homogeneous the slide.
_CONCENTRATION_FACTOR = 2.0
# The power of the likelihood. Above 1, the mean assigns less to absent types and depends less on the neighbors, which
# enter through both the prior and the penalty.
_MEAN_INVERSE_TEMPERATURE = 3.0
_MIN_PRESENCE = 1e-5
_MAX_PRESENCE = 0.999
_CANDIDATE_THRESHOLD = 0.02  # a type with a MAP of 0 and a lower neighborhood mean stays at 0
# The likelihood is expanded at this fraction of the way from the MAP to the neighborhood mean, because its curvature at
# a proportion of 0 is atypical. The fraction is at most 1 / √(weighted count), so that its bias vanishes with depth.
_MAX_EXPANSION_OFFSET = 0.05
_SUM_PRECISION = 400.0  # of the Gaussian factor that replaces the constraint Σ p = 1; the result is normalized


class _PosteriorInputs(NamedTuple):
    """The arguments of `_compute_posterior_rows`. Matrices have the shape (n_spots, n_types)."""

    edges: AdjacencyArrays
    penalty_weight: float
    map_proportions: np.ndarray
    neighborhood_mean: np.ndarray
    inverse_temperature: float
    returns_presence: bool


class CompositionPrior:
    """The prior of every spot, which depends on the independent fit and the graph but not on λ.

    Parameters
    ----------
    counts, model
        The data and the model of the fit.
    proportions
        The independent fit, shape (n_spots, n_types), with a row of NaN for a spot without data. It is not retained.
    prior
        The graph.
    """

    def __init__(self, counts: SparseCounts, model: CountModel, proportions: np.ndarray, prior: LaplacianPrior) -> None:
        self._inputs, self._prior = model.build_kernel_inputs(counts), prior
        self.neighborhood_mean = estimate_neighborhood_mean(proportions, prior)

    def apply_inplace(self, penalty_weight: float, proportions: np.ndarray) -> None:
        """Replace `proportions`, the MAP for λ = `penalty_weight`, with the posterior mean.

        Spots without data or without neighbors keep their values.
        """
        means = self._compute_posterior(penalty_weight, proportions, _MEAN_INVERSE_TEMPERATURE, False)
        has_neighbors = self._prior.degree[:, None] > 0

        def normalize_block(start: int, stop: int) -> None:
            block = means[start:stop].astype(float)
            totals = np.einsum("ik->i", block)[:, None]
            np.divide(block, totals, out=proportions[start:stop], where=(totals > 0) & has_neighbors[start:stop])

        map_blocks(normalize_block, len(proportions), ROWS_PER_BLOCK)

    def compute_presence_probabilities(self, penalty_weight: float, proportions: np.ndarray) -> np.ndarray:
        """Return the untempered posterior probability that each proportion is positive.

        `proportions` is the MAP for λ = `penalty_weight`, which is the independent fit for λ = 0. The result has its
        shape, (n_spots, n_types), in float32, with a row of zeros for a spot without data.
        """
        return self._compute_posterior(penalty_weight, proportions, 1.0, True)

    def _compute_posterior(
        self, penalty_weight: float, proportions: np.ndarray, inverse_temperature: float, returns_presence: bool
    ) -> np.ndarray:
        """Return the presence probabilities or the unnormalized means, as float32."""
        inputs, mean, out = self._inputs, self.neighborhood_mean.proportions, np.zeros(proportions.shape, np.float32)
        posterior_inputs = _PosteriorInputs(
            self._prior.edges, float(penalty_weight), proportions, mean, inverse_temperature, returns_presence
        )

        def compute_block(start: int, stop: int) -> None:
            workspaces = kernels.allocate_spot_workspace(inputs), allocate_ep_workspace(out.shape[1])
            _compute_posterior_rows(start, stop, inputs, posterior_inputs, *workspaces, out)

        map_blocks(compute_block, len(out), inputs.block_size, "Composition prior")
        return out


@nonallocating_kernel
def _compute_posterior_rows(
    start: int,
    stop: int,
    inputs: PoissonKernelInputs,
    posterior: _PosteriorInputs,
    spot: SpotWorkspace,
    ep: EpWorkspace,
    out: np.ndarray,
) -> None:
    """Write the posterior of the candidate types of the spots `start:stop` to `out`, which must be 0."""
    candidates, expansion_point = spot.qp.working_set, spot.direction
    for row in range(start, stop):
        n_entries, weighted_count = kernels.load_spot(inputs, row, spot)
        p, mean, size = posterior.map_proportions[row], posterior.neighborhood_mean[row], 0
        if n_entries == 0 or np.isnan(p[0]):
            continue
        concentration = _CONCENTRATION_FACTOR * math.sqrt(weighted_count)
        offset = min(_MAX_EXPANSION_OFFSET, 1 / math.sqrt(weighted_count))
        for k in range(len(p)):
            expansion_point[k] = 0.0
            if p[k] > 0 or mean[k] > _CANDIDATE_THRESHOLD:
                expansion_point[k], candidates[size] = p[k] + offset * (mean[k] - p[k]), k
                presence = 1 - math.exp(-concentration * mean[k] * math.sqrt(mean[k]))
                ep.prior_presence[size] = min(max(presence, _MIN_PRESENCE), _MAX_PRESENCE)
                ep.slab_mean[size] = mean[k] + 1 / concentration
                size += 1
        normalize_vector(expansion_point)
        _fill_data_term(spot, n_entries, weighted_count, size, ep)
        degree = sum_neighbors(posterior.edges, posterior.map_proportions, row, 1.0, spot.linear_term)
        for a in range(size):
            for b in range(size):
                ep.matrix[a, b] = posterior.inverse_temperature * ep.matrix[a, b] + _SUM_PRECISION
            ep.matrix[a, a] += posterior.penalty_weight * degree
            penalty_term = posterior.penalty_weight * spot.linear_term[candidates[a]]
            ep.linear_term[a] = posterior.inverse_temperature * ep.linear_term[a] + _SUM_PRECISION + penalty_term
        run_expectation_propagation(ep, size)
        for a in range(size):
            out[row, candidates[a]] = ep.posterior_presence[a] if posterior.returns_presence else ep.posterior_mean[a]


@inline_kernel
def _fill_data_term(spot: SpotWorkspace, n_entries: int, weighted_count: float, size: int, ep: EpWorkspace) -> None:
    """Expand the log-likelihood, with the depth profiled out, on the working set around x = `spot.direction`.

    An entry has the score t_j = b_j / b_j·x - e / e·x, with the exposure e. The gradient is Σ v_j t_j and the
    information is Σ v_j t_j t_jᵀ. Both are orthogonal to x, so they are also the coefficients of p itself.
    """
    x, candidates, relative_exposure, total_exposure = spot.direction, spot.qp.working_set, ep.column, 0.0
    kernels.compute_score_vector(spot, n_entries, x)
    for k in range(len(x)):
        total_exposure += x[k] * spot.exposure[k]
    for a in range(size):
        relative_exposure[a] = spot.exposure[candidates[a]] / total_exposure
        ep.linear_term[a] = spot.sums[candidates[a]] - weighted_count * relative_exposure[a]
    kernels.fill_hessian(spot, n_entries, size, 0.0)
    stride, gradient = compute_tableau_stride(size), ep.linear_term
    for a in range(size):
        score = gradient[a] + weighted_count * relative_exposure[a]
        for b in range(size):
            centering_term = score * relative_exposure[b] + relative_exposure[a] * gradient[b]
            ep.matrix[a, b] = spot.qp.tableau[a * stride + b] - centering_term
