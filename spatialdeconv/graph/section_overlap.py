"""Detection of several tissue sections in one coordinate system.

Spots, beads and cells of one section have a minimum separation, and those of different sections do not. In an overlay,
same-section pairs are therefore depleted at short distances. In a single section, the closest pairs share a label at
least as often as random pairs, however finely its cell types are mixed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from spatialdeconv.errors import DataError
from spatialdeconv.graph.lattice import to_complex

# Returns each spot's non-negative group code for every annotation column that could identify sections.
type GroupLoader = Callable[[], Mapping[str, np.ndarray]]

_MIN_SPOTS = 8
_MAX_DUPLICATE_FRACTION = 0.3
_MIN_CLOSE_PAIRS_PER_SPOT = 0.05  # fewer may be doublets, or borders between fields of view
_MIN_EXPECTED_PAIRS = 30
_MAX_OBSERVED_RATIO = 0.1
_LATTICE_PROBE_COUNT = 600
_LATTICE_NEIGHBOR_COUNT = 64
_DEPLETION_PROBE_COUNT = 8000
_DEPLETION_NEIGHBOR_COUNT = 7
_SYMMETRY_TOLERANCE = 0.01  # relative to the farthest neighbor, so that under 1% of random pairs are symmetric
_PIXEL_ROUNDING_TOLERANCE = 1.5  # integer coordinates displace a reflection by up to 1 along each axis
_ANY_LATTICE_SYMMETRY_THRESHOLD = 0.05  # fraction of point-symmetric pairs
_SINGLE_LATTICE_SYMMETRY_THRESHOLD = 0.7  # two overlaid lattices reach at most 0.5
_COVERING_RADIUS_PITCHES = 0.72  # maximum distance of any point from a square or hexagonal lattice
_EVEN_SPACING_THRESHOLD = 0.6  # ratio of the shortest nearest-neighbor distances to the median spacing
_ALIGNMENT_THRESHOLD = 0.4  # of the nematic order parameter: 1 for parallel vectors, 0 for isotropic ones
_ROW_CHUNK_COUNTS = (4, 16, 64, 512)


class SectionOverlapError(DataError):
    """The spots belong to several sections. The message is the evidence, and `columns` identify the sections."""

    def __init__(self, evidence: str, columns: tuple[str, ...] = ()) -> None:
        super().__init__(evidence)
        self.columns = columns


@dataclass(frozen=True)
class _NeighborPairs:
    """A random sample of spots, each paired with its k nearest neighbors."""

    probes: np.ndarray  # (n_probes, 1)
    neighbors: np.ndarray  # (n_probes, k)
    distances: np.ndarray  # (n_probes, k), ascending in each row
    vectors: np.ndarray  # (n_probes, k), complex
    distance_order: np.ndarray  # sorts the flattened pairs by distance

    @classmethod
    def from_tree(cls, tree: KDTree, n_probes: int, k: int) -> Self:
        probes = np.random.default_rng(0).choice(tree.n, min(n_probes, tree.n), replace=False)[:, None]
        distances, indices = tree.query(tree.data[probes[:, 0]], k + 1)
        # With duplicate coordinates, the probe is not necessarily its own first result.
        neighbors = np.where(indices[:, 1:] == probes, indices[:, :1], indices[:, 1:])
        vectors = to_complex(tree.data[neighbors] - tree.data[probes])
        return cls(probes, neighbors, distances[:, 1:], vectors, np.argsort(distances[:, 1:], axis=None))

    def has_pair_depletion(
        self, is_same_group: np.ndarray, null_probability: np.ndarray | float, max_distance: float = np.inf
    ) -> bool:
        """Return whether same-group pairs are depleted at some distance below `max_distance`.

        Pairs are depleted if their expected count under `null_probability` is at least _MIN_EXPECTED_PAIRS and the
        observed count is at most _MAX_OBSERVED_RATIO times that.
        """
        order = self.distance_order[: np.count_nonzero(self.distances < max_distance)]
        observed = np.cumsum(is_same_group.ravel()[order])
        expected = np.cumsum(np.broadcast_to(null_probability, is_same_group.shape).ravel()[order])
        is_depleted = (expected >= _MIN_EXPECTED_PAIRS) & (observed <= _MAX_OBSERVED_RATIO * expected)
        return bool(is_depleted[int(_MIN_CLOSE_PAIRS_PER_SPOT * len(self.probes)) :].any())


def validate_single_section(tree: KDTree, load_groups: GroupLoader) -> None:
    """Raise `SectionOverlapError` if the points of `tree` belong to overlapping sections.

    `load_groups` is not called if the coordinates are evenly spaced or form a single lattice.
    """
    if tree.n < _MIN_SPOTS:
        return
    pairs = _NeighborPairs.from_tree(tree, _LATTICE_PROBE_COUNT, min(_LATTICE_NEIGHBOR_COUNT, 4 + tree.n // 8))
    is_symmetric, evidence = _find_point_symmetric_neighbors(tree, pairs), None
    if (duplicate_fraction := np.mean(pairs.distances[:, 0] == 0)) > _MAX_DUPLICATE_FRACTION:
        evidence = f"{duplicate_fraction:.0%} of the spots have duplicate coordinates"
    elif _has_overlapping_lattices(tree, pairs, is_symmetric):
        evidence = "the spots form several overlapping lattices"
    elif _is_evenly_spaced(pairs) or is_symmetric.mean() > _SINGLE_LATTICE_SYMMETRY_THRESHOLD:
        return
    pairs = _NeighborPairs.from_tree(tree, _DEPLETION_PROBE_COUNT, _DEPLETION_NEIGHBOR_COUNT)
    columns = tuple(name for name, codes in load_groups().items() if _has_overlapping_groups(pairs, codes))
    if evidence or columns:
        evidence = evidence or f"the closest spot pairs have different values in column {columns[0]!r}"
        raise SectionOverlapError(evidence, columns)
    if _has_overlapping_row_chunks(pairs, tree.n):
        raise SectionOverlapError("the closest spot pairs come from different row ranges of the file")


def _find_point_symmetric_neighbors(tree: KDTree, pairs: _NeighborPairs, min_tolerance: float = 0) -> np.ndarray:
    """Return whether each neighbor's reflection through its probe is also a spot, as it is within one lattice."""
    tolerance = np.maximum(_SYMMETRY_TOLERANCE * pairs.distances[:, -1:], min_tolerance)
    tolerance = np.minimum(tolerance, pairs.distances / 2)
    reflections = 2 * tree.data[pairs.probes] - tree.data[pairs.neighbors]
    return tree.query(reflections, distance_upper_bound=tolerance.max())[0] < tolerance


def _has_overlapping_lattices(tree: KDTree, pairs: _NeighborPairs, is_symmetric: np.ndarray) -> bool:
    """Return whether point-symmetric pairs are common overall but depleted within one lattice cell."""
    # Collinear points are often symmetric by chance.
    if is_symmetric.mean() < _ANY_LATTICE_SYMMETRY_THRESHOLD or _is_aligned(pairs.vectors[is_symmetric]):
        return False
    pitch = np.quantile(pairs.distances[is_symmetric], 2 / _LATTICE_NEIGHBOR_COUNT)  # within the first shell
    # The probability is per probe, so that irregular or duplicate spots next to a lattice do not contribute.
    null_probability = is_symmetric.mean(axis=1, keepdims=True) * (pairs.distances > 0)
    if np.array_equal(pairs.vectors, pairs.vectors.round()):
        is_symmetric = _find_point_symmetric_neighbors(tree, pairs, _PIXEL_ROUNDING_TOLERANCE)
    return pairs.has_pair_depletion(is_symmetric, null_probability, _COVERING_RADIUS_PITCHES * pitch)


def _is_evenly_spaced(pairs: _NeighborPairs) -> bool:
    """Compare the shortest nearest-neighbor distances with the median distance to the fourth neighbor."""
    short_distance = np.quantile(pairs.distances[:, 0], _MIN_CLOSE_PAIRS_PER_SPOT)
    return bool(short_distance > _EVEN_SPACING_THRESHOLD * np.median(pairs.distances[:, 3]))


def _is_aligned(vectors: np.ndarray) -> bool:
    """Return whether the complex `vectors` share one axis, as in a lattice row but not in a section."""
    return len(vectors) > _MIN_EXPECTED_PAIRS and abs(np.mean(np.exp(2j * np.angle(vectors)))) > _ALIGNMENT_THRESHOLD


def _has_overlapping_row_chunks(pairs: _NeighborPairs, n_spots: int) -> bool:
    """Return whether pairs with similar row indices are depleted, as in concatenated sections."""
    if _is_aligned(pairs.vectors[:, 0]):  # a rectangular lattice may be listed along its longer pitch
        return False
    row_gaps = np.abs(pairs.probes - pairs.neighbors)
    return any(pairs.has_pair_depletion(row_gaps < n_spots / n, 1 - (1 - 1 / n) ** 2) for n in _ROW_CHUNK_COUNTS)


def _has_overlapping_groups(pairs: _NeighborPairs, codes: np.ndarray) -> bool:
    """Return whether pairs with equal `codes` are depleted, unless the groups are lattice rows."""
    is_same_group = codes[pairs.probes] == codes[pairs.neighbors]
    null_probability = (np.bincount(codes)[codes[pairs.probes]] - 1) / len(codes)
    return pairs.has_pair_depletion(is_same_group, null_probability) and not _is_aligned(pairs.vectors[is_same_group])
