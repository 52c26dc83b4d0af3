"""The constrained MAP estimate by multicolor Gauss-Seidel iteration, with Newton steps when it converges slowly."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spatialdeconv.runtime.progress import report_progress
from spatialdeconv.runtime.threads import map_blocks
from spatialdeconv.smooth.data_term import DataTerm, SolverState
from spatialdeconv.smooth.laplacian_prior import LaplacianPrior
from spatialdeconv.smooth.multigrid import MultigridLevel, build_multigrid_levels
from spatialdeconv.smooth.newton import take_newton_step
from spatialdeconv.smooth.relaxation_schedule import INITIAL_CURVATURE_FACTOR, RelaxationSchedule

_PRIOR_ROUNDING_ERROR = 2e-14  # of the prior's gradient in float64, relative to the prior curvature


@dataclass(frozen=True)
class Convergence:
    """The outcome of one solve. The field names are keys of `run.json`."""

    converged: bool
    violation: float  # an upper bound on the maximum KKT violation, on the scale of `tolerance`
    tolerance: float
    sweeps: int  # the number of Gauss-Seidel iterations
    newton_steps: int


class Smoother:
    """Minimizes data term + (λ/2) Σ_edges w_ij ‖p_i - p_j‖², with every p_i on the simplex.

    Parameters
    ----------
    data_term, prior
        Defined on the same spots.
    tolerance
        Maximum KKT violation of a spot divided by its curvature, which is in units of a proportion.
    max_iterations
        Maximum number of Gauss-Seidel iterations per solve.
    """

    def __init__(self, data_term: DataTerm, prior: LaplacianPrior, tolerance: float, max_iterations: int) -> None:
        self.data_term, self.prior, self.tolerance, self.max_iterations = data_term, prior, tolerance, max_iterations
        self.has_data = data_term.curvature > 0
        # A spot is reachable if its connected component contains a spot with data.
        self.is_reachable = (np.bincount(prior.components, self.has_data) > 0)[prior.components]
        self._is_active = self.is_reachable & (prior.degree > 0)
        self._slow_mode_curvature = 0.0  # estimated by the last solve; sets the initial SOR factor of the next
        colors = np.where(self._is_active, prior.colors, -1)
        self._rows_by_color = [np.flatnonzero(colors == color) for color in range(colors.max() + 1)]

    @cached_property
    def _multigrid_levels(self) -> list[MultigridLevel]:
        return build_multigrid_levels(self.prior.adjacency)

    def solve(self, penalty_weight: float, proportions: np.ndarray, label: str | None = None) -> Convergence:
        """Overwrite `proportions` with the solution for λ = `penalty_weight`.

        Parameters
        ----------
        penalty_weight
            λ ≥ 0. At 0, `proportions` is not modified.
        proportions
            Shape (n_spots, n_types), float64, C-contiguous: the independent fit, or the solution for another λ > 0.
            Spots that are not reachable are set to NaN.
        label
            Progress label, or None to report no progress.
        """
        if penalty_weight == 0 or not self._is_active.any():
            return Convergence(True, 0.0, self.tolerance, 0, 0)
        if (is_missing := np.isnan(proportions[:, 0])).any():
            proportions[is_missing] = np.mean(proportions, axis=0, where=~is_missing[:, None])
        convergence = self._run_iterations(self._build_state(float(penalty_weight), proportions), label)
        proportions[~self.is_reachable] = np.nan
        return convergence

    def _build_state(self, penalty_weight: float, proportions: np.ndarray) -> SolverState:
        """Build the initial state, in which every active spot needs an update."""
        prior_curvature, data_curvature = penalty_weight * self.prior.degree, self.data_term.curvature
        # The prior constrains a spot only as far as data constrain its neighbors, hence the cap at the median.
        scale = data_curvature + np.minimum(prior_curvature, np.median(data_curvature[self.has_data]))
        tolerance = self.tolerance * scale + self.data_term.rounding_error + _PRIOR_ROUNDING_ERROR * prior_curvature
        bounds, update_norms = np.where(self._is_active, np.inf, 0.0), np.zeros(len(proportions))
        return SolverState(self.prior.edges, penalty_weight, proportions, scale, tolerance, bounds, update_norms)

    def _run_iterations(self, state: SolverState, label: str | None) -> Convergence:
        """Iterate until convergence or `max_iterations`."""
        is_active = self._is_active
        prior_curvature = state.penalty_weight * self.prior.degree[is_active]
        curvature = self._slow_mode_curvature or INITIAL_CURVATURE_FACTOR * self.data_term.curvature[is_active].mean()
        schedule = RelaxationSchedule(prior_curvature.mean(), curvature, state.proportions.size)
        # For a very large λ, an error common to all spots is below the rounding error of each spot's gradient.
        # It is then measured by the norm of a Newton step.
        rounding_errors = _PRIOR_ROUNDING_ERROR * prior_curvature
        common_error = float(np.any(rounding_errors > self.tolerance * state.kkt_scale[is_active]))
        iteration = n_newton_steps = 0
        with report_progress(label, None, "iterations") as advance:
            for iteration in range(1, self.max_iterations + 1):
                for rows in self._rows_by_color:
                    self._update_color(state, rows, schedule.sor_factor)
                advance(1)
                n_updated = np.count_nonzero(state.last_update_norm)
                is_stationary = n_updated == 0 and (state.violation_bound <= state.kkt_tolerance).all()
                if (is_stationary and common_error <= self.tolerance) or iteration == self.max_iterations:
                    break
                schedule.record_iteration(state.last_update_norm.sum(), n_updated / len(prior_curvature))
                if is_stationary or schedule.needs_newton_step:
                    step_norm = take_newton_step(self.data_term, self._multigrid_levels, state, is_active)
                    common_error = step_norm if common_error else 0.0
                    state.violation_bound[is_active], state.last_update_norm[:] = np.inf, 0
                    n_newton_steps += 1
        self._slow_mode_curvature = schedule.data_curvature
        bounds = state.violation_bound + 2 * state.penalty_weight * (self.prior.adjacency @ state.last_update_norm)
        max_ratio = float(np.max(bounds[is_active] / state.kkt_tolerance[is_active]))
        violation = max(self.tolerance * max_ratio, common_error)
        return Convergence(violation <= self.tolerance, violation, self.tolerance, iteration, n_newton_steps)

    def _update_color(self, state: SolverState, rows: np.ndarray, sor_factor: float) -> None:
        """Update the spots `rows`, which share no edge, in parallel."""
        update_spots, block_size = self.data_term.update_spots, self.data_term.block_size
        map_blocks(lambda start, stop: update_spots(state, rows[start:stop], sor_factor), len(rows), block_size)
