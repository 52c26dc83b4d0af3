"""90% intervals of proportions, and the sum of the two parts of their error. See docs/uncertainty.md."""

from typing import NamedTuple

import numpy as np

from spatialdeconv.fit.derived_quantities import Z_90
from spatialdeconv.runtime.threads import map_blocks

MIN_STANDARD_ERROR = 1e-6
MAX_TOTAL_ERROR = 0.61  # just above 1 / Z_90, so that the interval of any estimate can be all of [0, 1]
SPOTS_PER_BLOCK = 4096


class ErrorParts(NamedTuple):
    """Standard errors, and their part that is shared between spots if it is known. Both have the same shape."""

    standard_errors: np.ndarray
    shared_errors: np.ndarray | None


def add_shared_errors(noise_errors: np.ndarray, shared_errors: np.ndarray | None) -> ErrorParts:
    """Combine two independent parts of shape (n_spots, n_types), overwriting `noise_errors` with the result.

    A spot that has a noise error but no shared error, because it was filled from its neighbors, gets the type's mean.
    """
    if shared_errors is None:
        return ErrorParts(noise_errors, None)
    is_missing = np.isnan(shared_errors[:, 0])
    if (is_filled := is_missing & ~np.isnan(noise_errors[:, 0])).any():
        means = shared_errors.mean(axis=0, where=~is_missing[:, None], dtype=np.float64)
        shared_errors = np.where(is_filled[:, None], means.astype(shared_errors.dtype), shared_errors)

    def add_block(start: int, stop: int) -> None:
        errors = np.sqrt(noise_errors[start:stop] ** 2 + shared_errors[start:stop] ** 2)
        noise_errors[start:stop] = np.minimum(errors, MAX_TOTAL_ERROR)

    map_blocks(add_block, len(noise_errors), SPOTS_PER_BLOCK)
    return ErrorParts(noise_errors, shared_errors)


def remove_shared_errors(standard_errors: np.ndarray, shared_errors: np.ndarray | None) -> np.ndarray:
    """Return the part of `standard_errors`, shape (n_spots, n_types), that is independent between spots."""
    if shared_errors is None:
        return standard_errors
    noise_errors = np.empty_like(standard_errors)

    def subtract_block(start: int, stop: int) -> None:
        variances = standard_errors[start:stop] ** 2 - shared_errors[start:stop] ** 2
        noise_errors[start:stop] = np.sqrt(np.maximum(variances, MIN_STANDARD_ERROR**2))

    map_blocks(subtract_block, len(noise_errors), SPOTS_PER_BLOCK)
    return noise_errors


def compute_bound(proportions: np.ndarray, standard_errors: np.ndarray, *, is_upper: bool) -> np.ndarray:
    """Return one bound of the 90% intervals, in [0, 1]. All arrays have the shape (n_spots, n_types).

    The result is float32 and column-major, for writing.
    """
    bounds, sign = np.empty(proportions.shape, np.float32, order="F"), 1 if is_upper else -1

    def compute_block(start: int, stop: int) -> None:
        half_widths = Z_90 * np.maximum(standard_errors[start:stop], MIN_STANDARD_ERROR)  # exceeds the rounding error
        bounds[start:stop] = np.clip(proportions[start:stop].astype(np.float32) + sign * half_widths, 0, 1)

    map_blocks(compute_block, len(bounds), SPOTS_PER_BLOCK)
    return bounds


def compute_bounds(proportions: np.ndarray, standard_errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and the upper result of `compute_bound`."""
    lower = compute_bound(proportions, standard_errors, is_upper=False)
    return lower, compute_bound(proportions, standard_errors, is_upper=True)
