"""The log-likelihood of each spot under a fixed list of compositions of its candidate types."""

import numpy as np

from spatialdeconv.numerics import poisson_kernels as kernels
from spatialdeconv.numerics.jit import kernel
from spatialdeconv.numerics.poisson_model import PoissonKernelInputs
from spatialdeconv.numerics.simd import (
    FLOAT32_LANES,
    broadcast_scalar,
    compute_log,
    load_vector,
    reduce_sum,
    store_vector,
)

MAX_ATOM_TYPES = 3


def compute_atom_likelihoods(
    inputs: PoissonKernelInputs, start: int, candidates: np.ndarray, backgrounds: np.ndarray, atoms: np.ndarray
) -> np.ndarray:
    """Return the weighted log-likelihood of the compositions `atoms[a] + backgrounds[i]`, with the depth profiled out.

    Parameters
    ----------
    inputs, start
        The counts and the model, and the row of the first spot.
    candidates
        Shape (n_rows, n_candidates): the type indices of each spot.
    backgrounds
        Shape (n_rows, n_candidates): the proportions that every composition of a spot includes.
    atoms
        Shape (n_atoms, n_candidates), with at most MAX_ATOM_TYPES nonzeros per row.

    Returns
    -------
    Shape (n_rows, n_atoms), float32, up to a constant per spot.
    """
    slots = np.argsort(-atoms, axis=1, kind="stable")[:, :MAX_ATOM_TYPES]
    padding = (0, 0), (0, MAX_ATOM_TYPES - slots.shape[1])
    shares = np.pad(np.take_along_axis(atoms, slots, axis=1), padding).astype(np.float32, order="C")
    out = np.empty((len(candidates), len(atoms)), np.float32)
    arguments = np.ascontiguousarray(candidates, np.int64), np.ascontiguousarray(backgrounds, np.float64)
    slots = np.ascontiguousarray(np.pad(slots, padding))
    _evaluate_atoms(start, inputs, kernels.allocate_spot_workspace(inputs), *arguments, slots, shares, out)
    return out


@kernel
def _evaluate_atoms(
    start: int,
    inputs: PoissonKernelInputs,
    spot: kernels.SpotWorkspace,
    candidates: np.ndarray,
    backgrounds: np.ndarray,
    slots: np.ndarray,
    shares: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set out = Σ_j v_j log(b_j·p) - (Σ_j v_j) log(exposure·p) for each composition p."""
    for index in range(len(candidates)):
        n_entries, weighted_count = kernels.load_spot(inputs, start + index, spot)
        types, background_exposure = candidates[index], 0.0
        for c in range(len(types)):
            background_exposure += backgrounds[index, c] * spot.exposure[types[c]]
        # Rates are relative to their sum over the candidates, which keeps the float32 sums small and precise.
        for j in range(0, n_entries, FLOAT32_LANES):
            rates = totals = broadcast_scalar(np.float32(0))
            for c in range(len(types)):
                profile = kernels.load_profile(spot, j, types[c])
                rates, totals = rates + broadcast_scalar(np.float32(backgrounds[index, c])) * profile, totals + profile
            store_vector(spot.buffer, j, rates)
            store_vector(spot.inverse_rates, j, broadcast_scalar(np.float32(1)) / totals)
        for a in range(len(slots)):
            k0, k1, k2 = types[slots[a, 0]], types[slots[a, 1]], types[slots[a, 2]]
            p0, p1, p2 = broadcast_scalar(shares[a, 0]), broadcast_scalar(shares[a, 1]), broadcast_scalar(shares[a, 2])
            sums = broadcast_scalar(np.float32(0))
            for j in range(0, n_entries, FLOAT32_LANES):
                rates = load_vector(spot.buffer, j) + p0 * kernels.load_profile(spot, j, k0)
                rates = rates + p1 * kernels.load_profile(spot, j, k1) + p2 * kernels.load_profile(spot, j, k2)
                sums = sums + load_vector(spot.counts, j) * compute_log(rates * load_vector(spot.inverse_rates, j))
            exposure = shares[a, 0] * spot.exposure[k0] + shares[a, 1] * spot.exposure[k1]
            exposure += shares[a, 2] * spot.exposure[k2] + background_exposure
            out[index, a] = reduce_sum(sums) - weighted_count * np.log(np.float32(exposure))
