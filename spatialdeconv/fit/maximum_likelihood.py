"""Maximum-likelihood proportions of each spot under the weighted Poisson model, without a spatial prior."""

from dataclasses import dataclass, replace

import numpy as np

from spatialdeconv.numerics import poisson_kernels
from spatialdeconv.numerics.jit import inline_kernel, nonallocating_kernel
from spatialdeconv.numerics.poisson_kernels import NewtonSettings, SpotWorkspace
from spatialdeconv.numerics.poisson_model import CountModel, PoissonKernelInputs
from spatialdeconv.numerics.simd import FLOAT32_LANES, broadcast_scalar, load_vector, store_vector
from spatialdeconv.numerics.simplex import normalize_vector
from spatialdeconv.numerics.sparse_counts import SparseCounts

GRADIENT_TOLERANCE = 4e-6  # KKT violation per weighted count
_MAX_NEWTON_ITERATIONS = 200
_EM_ITERATIONS = 6
MAX_UNEXPLAINED_FRACTION = 0.95  # leaves every spot some RNA from which its proportions are defined


@dataclass(frozen=True)
class SpotFit:
    """The independent fit of every spot."""

    proportions: np.ndarray  # (n_spots, n_types); NaN for a spot with no count on any gene of positive weight
    depth: np.ndarray  # (n_spots,): the expected counts are depth × profiles @ p; 0 for a spot without an estimate
    converged: np.ndarray  # (n_spots,) bool


def fit_spots(
    counts: SparseCounts,
    model: CountModel,
    initial_proportions: np.ndarray | None = None,
    tolerance: float = GRADIENT_TOLERANCE,
    label: str | None = None,
) -> SpotFit:
    """Minimize Σ_g w_g [d (Bp)_g - y_g log(d (Bp)_g)] over p on the simplex and the depth d, for every spot.

    Parameters
    ----------
    counts
        The counts y, shape (n_spots, n_genes).
    model
        The profiles B and the gene weights w.
    initial_proportions
        Shape (n_spots, n_types): a warm start from a similar model. Rows of NaN are initialized by EM.
    tolerance
        Maximum KKT violation, divided by the spot's weighted count.
    label
        Progress label, or None to report no progress.
    """
    inputs, shape = model.build_kernel_inputs(counts), (counts.n_spots, model.n_types)
    proportions = np.zeros(shape) if initial_proportions is None else np.array(initial_proportions, float, order="C")
    depth, converged = np.zeros(counts.n_spots), np.ones(counts.n_spots, np.bool_)
    poisson_kernels.run_spot_kernel(_fit_rows, inputs, tolerance, proportions, depth, converged, label=label)
    return SpotFit(proportions, depth, converged)


def fit_spots_and_unexplained(
    counts: SparseCounts, model: CountModel, label: str | None = None
) -> tuple[SpotFit, SparseCounts]:
    """Fit every spot's proportions jointly with its amount of unexplained RNA.

    Returns
    -------
    fit
        The proportions and the depth of the RNA that the reference's types explain.
    counts
        The same counts with the fitted `unexplained_ratios`, on which all later estimates are conditional.
    """
    fit = fit_spots(counts, model.to_extended(), label=label)
    if model.unexplained_profile is None:
        return fit, counts
    fractions = np.minimum(np.nan_to_num(fit.proportions[:, -1]), MAX_UNEXPLAINED_FRACTION)
    counts = replace(counts, unexplained_ratios=(fractions / (1 - fractions)).astype(np.float32))
    proportions, depth = fit.proportions[:, :-1] / (1 - fractions)[:, None], fit.depth * (1 - fractions)
    if len(capped_rows := np.flatnonzero(fractions == MAX_UNEXPLAINED_FRACTION)):
        refit = fit_spots(counts.select_spots(capped_rows), model)
        proportions[capped_rows], depth[capped_rows] = refit.proportions, refit.depth
        fit.converged[capped_rows] = refit.converged
    return SpotFit(proportions, depth, fit.converged), counts


@nonallocating_kernel
def _fit_rows(start: int, stop: int, inputs: PoissonKernelInputs, spot: SpotWorkspace, args: tuple) -> None:
    """Fit the spots `start:stop`."""
    # With the depth profiled out, the weighted counts follow a multinomial mixture of the profiles divided by their
    # exposure. Solve for its mixture weights, then convert them to proportions.
    tolerance, proportions, depth, converged = args
    for row in range(start, stop):
        p, exposure = proportions[row], spot.exposure
        n_entries, weighted_count = poisson_kernels.load_spot(inputs, row, spot)
        if n_entries == 0:
            for k in range(len(p)):
                p[k] = np.nan
            continue
        for k in range(len(p)):
            p[k] *= exposure[k]
            inverse_exposure = broadcast_scalar(np.float32(1 / exposure[k]))
            for j in range(0, n_entries, FLOAT32_LANES):
                offset = j * spot.padded_types + k * FLOAT32_LANES
                store_vector(spot.tiles, offset, inverse_exposure * load_vector(spot.tiles, offset))
        if not normalize_vector(p) > 0:
            _initialize_with_em(spot, n_entries, weighted_count, p)
        settings = NewtonSettings(0.0, 0.0, weighted_count, tolerance * weighted_count, _MAX_NEWTON_ITERATIONS)
        converged[row] = poisson_kernels.minimize_spot_objective(spot, n_entries, p, settings) <= settings.tolerance
        for k in range(len(p)):
            p[k] /= exposure[k]
        depth[row] = weighted_count * normalize_vector(p)


@inline_kernel
def _initialize_with_em(spot: SpotWorkspace, n_entries: int, weighted_count: float, p: np.ndarray) -> None:
    """Run over-relaxed EM and zero the small, decreasing proportions, so that Newton starts with a small support."""
    for k in range(len(p)):
        p[k] = 1 / len(p)
    for iteration in range(_EM_ITERATIONS):
        poisson_kernels.compute_score_vector(spot, n_entries, p)
        max_proportion = 0.0
        for k in range(len(p)):
            max_proportion = max(max_proportion, p[k])
        for k in range(len(p)):
            em_factor = spot.sums[k] / weighted_count
            is_pruned = (iteration > 1) & (em_factor < 0.95) & (p[k] * em_factor < 0.02 * max_proportion)
            p[k] *= em_factor * min(em_factor, 1.5) * (not is_pruned)
        normalize_vector(p)
