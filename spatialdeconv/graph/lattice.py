"""Detection of square and hexagonal lattices at any scale and rotation, by bond-orientational order."""

from dataclasses import dataclass

import numpy as np

MIN_LATTICE_ORDER = 0.75
# Maximum edge length in pitches: between the first neighbor shell (1) and the second (√2 or √3).
_RADIUS_PITCHES = {"grid": 1.2, "hex": 1.36}
_SYMMETRY_ORDERS = {"grid": 4, "hex": 6}
_MAX_VISIUM_ROW = 77
_MAX_VISIUM_INDEX = 223


@dataclass(frozen=True)
class Lattice:
    """A lattice fitted to the offsets between nearest neighbors."""

    kind: str  # "grid" or "hex"
    radius: float  # maximum edge length, in transformed coordinates
    transform: np.ndarray  # (2, 2); `coordinates @ transform` has the same pitch along both axes
    order_parameter: float  # 1 for a perfect lattice, near 0 for random points


def fit_lattice(offsets: np.ndarray, kinds: tuple[str, ...]) -> Lattice:
    """Return the lattice with the highest order parameter.

    Parameters
    ----------
    offsets
        Vectors from sampled spots to their nearest neighbors, shape (n_probes, k, 2).
    kinds
        Candidates among "grid" and "hex". A grid may have different pitches along its axes.
    """
    candidates = [_evaluate_lattice(offsets, kind, np.eye(2)) for kind in kinds]
    if "grid" in kinds:
        candidates.append(_evaluate_lattice(offsets, "grid", _estimate_isotropic_transform(offsets)))
    return max(candidates, key=lambda lattice: round(lattice.order_parameter, 2))


def detect_visium_index_scale(coordinates: np.ndarray) -> np.ndarray | None:
    """Return the axis factors, shape (2,), that make Visium array indices isotropic, or None for other coordinates.

    The row and column index of a spot have equal parity, so unscaled indices form a square lattice rotated by 45°.
    """
    if coordinates.min() < 0 or coordinates.max() > _MAX_VISIUM_INDEX or (coordinates % 1).any():
        return None
    if (coordinates.sum(axis=1) % 2).any() or len(set(coordinates[:, 0] % 2)) < 2:
        return None
    is_x_row_index = coordinates[:, 1].max() > max(coordinates[:, 0].max(), _MAX_VISIUM_ROW)
    return np.array([np.sqrt(3), 1.0] if is_x_row_index else [1.0, np.sqrt(3)])


def to_complex(vectors: np.ndarray) -> np.ndarray:
    """Return x + iy for `vectors` of shape (..., 2)."""
    return vectors @ np.array([1, 1j])


def _evaluate_lattice(offsets: np.ndarray, kind: str, transform: np.ndarray) -> Lattice:
    """Estimate the radius and the order parameter |mean(exp(i n θ))| of the first neighbor shell."""
    vectors = to_complex(offsets @ transform)
    lengths = np.sort(np.where(vectors == 0, np.inf, np.abs(vectors)), axis=1)
    first_length, second_length = np.median(lengths[:, 0]), np.median(lengths[:, min(1, lengths.shape[1] - 1)])
    # With jitter, the distance to the nearest neighbor underestimates the pitch; the second is less biased.
    radius = _RADIUS_PITCHES[kind] * (second_length if second_length < 1.2 * first_length else first_length)
    in_shell = (vectors != 0) & (np.abs(vectors) <= radius)
    if not in_shell.any() or not np.isfinite(radius):
        return Lattice(kind, 0.0, transform, 0.0)
    directions = vectors[in_shell] / np.abs(vectors[in_shell])
    order_parameter = abs(np.mean(directions ** _SYMMETRY_ORDERS[kind])) * in_shell.any(axis=1).mean()
    has_row_edges_only = abs(np.mean(directions**2)) > 0.9 and _is_transverse(vectors, directions[0]).any()
    return Lattice(kind, float(radius), transform, 0.0 if has_row_edges_only else float(order_parameter))


def _is_transverse(vectors: np.ndarray, direction: complex) -> np.ndarray:
    """Return whether each complex vector deviates by more than 30° from the axis of the unit vector `direction`."""
    return np.abs((vectors / direction).imag) > 0.5 * np.abs(vectors)


def _estimate_isotropic_transform(offsets: np.ndarray) -> np.ndarray:
    """Estimate the linear map from a rectangular lattice to a square one."""
    vectors = to_complex(offsets)
    nearest_vectors = vectors[:, 0][vectors[:, 0] != 0]
    if len(nearest_vectors) == 0:
        return np.eye(2)
    direction = np.exp(0.5j * np.angle(np.mean(nearest_vectors**2)))
    row_pitch = np.median(np.where(_is_transverse(vectors, direction), np.abs(vectors), np.inf).min(axis=1))
    ratio = np.median(np.abs(nearest_vectors)) / row_pitch if np.isfinite(row_pitch) else 1.0
    return np.array([[direction.real, -direction.imag * ratio], [direction.imag, direction.real * ratio]])
