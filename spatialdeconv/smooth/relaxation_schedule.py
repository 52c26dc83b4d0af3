"""Adapts the successive over-relaxation (SOR) factor, and switches to Newton steps when convergence is slow."""

import math

INITIAL_CURVATURE_FACTOR = 3.0  # assumed data curvature of the slowest modes, relative to the minimum curvature
_ADAPTATION_INTERVAL = 5  # iterations after a change of the factor before the convergence rate is estimated
_ITERATIONS_PER_NEWTON_STEP = 2
# Newton steps are cheaper once an iteration only halves the error, but they need ten more copies of the proportions,
# so larger problems switch later. Maps the maximum number of proportions to (convergence rate, iteration count).
_NEWTON_SWITCH_THRESHOLDS = {5e6: (0.45, 40), 25e6: (0.75, 80), math.inf: (0.9, 300)}


class RelaxationSchedule:
    """Adaptive SOR (Hageman and Young, 1981).

    Parameters
    ----------
    prior_curvature, data_curvature
        Curvatures of a typical spot along the slowest modes. `data_curvature` is revised by `record_iteration`.
    n_proportions
        n_spots × n_types.
    """

    def __init__(self, prior_curvature: float, data_curvature: float, n_proportions: int) -> None:
        self._prior_curvature, self.data_curvature = prior_curvature, data_curvature
        size_class = min(max_size for max_size in _NEWTON_SWITCH_THRESHOLDS if n_proportions <= max_size)
        self._max_sor_rate, self._max_sor_iterations = _NEWTON_SWITCH_THRESHOLDS[size_class]
        self._factor = _compute_optimal_sor_factor(prior_curvature / (prior_curvature + data_curvature))
        self._update_norms: list[float] = []
        self._last_adaptation = 0
        self._use_newton_steps = self._factor - 1 > self._max_sor_rate

    @property
    def sor_factor(self) -> float:
        """The current factor. It is 1 between Newton steps, where iterations only damp high-frequency error."""
        return 1.0 if self._use_newton_steps else self._factor

    @property
    def needs_newton_step(self) -> bool:
        """Whether a Newton step follows the last recorded iteration."""
        return self._use_newton_steps and len(self._update_norms) % _ITERATIONS_PER_NEWTON_STEP == 0

    def record_iteration(self, update_norm: float, updated_fraction: float) -> None:
        """Adapt to an iteration that changed `updated_fraction` of the spots by a total of `update_norm`."""
        norms, iteration = self._update_norms, len(self._update_norms) + 1
        norms.append(update_norm)
        if self._use_newton_steps or iteration - self._last_adaptation <= _ADAPTATION_INTERVAL or norms[-3] == 0:
            return
        rate, factor = math.sqrt(update_norm / norms[-3]), self._factor
        if updated_fraction > 0.5 and (factor - 1) ** 0.8 < rate < 1:
            # The observed rate determines the spectral radius of the Jacobi iteration, and thus the optimal factor.
            jacobi_rate = (rate + factor - 1) / (factor * math.sqrt(rate))
            self.data_curvature = self._prior_curvature * (1 / jacobi_rate - 1)
            self._factor = min(_compute_optimal_sor_factor(jacobi_rate), factor + 0.4 * (2 - factor))
            self._last_adaptation = iteration
        self._use_newton_steps = self._factor - 1 > self._max_sor_rate or iteration > self._max_sor_iterations


def _compute_optimal_sor_factor(jacobi_rate: float) -> float:
    """Return Young's optimal factor, at which the convergence rate is the factor minus 1."""
    return 2 / (1 + math.sqrt(max(1 - jacobi_rate**2, 0)))
