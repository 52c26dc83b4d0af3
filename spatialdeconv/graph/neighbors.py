"""Neighbor search. Default length scales are estimated from the coordinates, so their unit is irrelevant."""

from functools import partial

import numpy as np
from scipy.spatial import Delaunay, KDTree, QhullError

from spatialdeconv.config.graph import DEFAULT_NEIGHBOR_COUNT, MAX_NEIGHBORS, GraphSettings
from spatialdeconv.datatypes.containers import Graph, encode_edges
from spatialdeconv.errors import DataError
from spatialdeconv.graph.lattice import MIN_LATTICE_ORDER, detect_visium_index_scale, fit_lattice, to_complex
from spatialdeconv.graph.section_overlap import GroupLoader, validate_single_section
from spatialdeconv.runtime.events import emit_warning
from spatialdeconv.runtime.threads import map_blocks

_PROBE_COUNT = 2000
_PROBE_NEIGHBOR_COUNT = 12
# An edge crosses a tissue gap if its length exceeds either multiple of the distance to the fourth neighbor.
_MAX_LOCAL_SPACING_RATIO = 2.0  # at its denser endpoint
_MAX_MEDIAN_SPACING_RATIO = 4.0  # over the sample
_ROUNDING_FACTOR = 1 + 1e-9

_build_tree = partial(KDTree, balanced_tree=False, compact_nodes=False)


def find_neighbors(
    coordinates: np.ndarray, samples: np.ndarray | None, settings: GraphSettings, load_groups: GroupLoader | None = dict
) -> tuple[Graph, list[str]]:
    """Connect neighboring spots within each sample.

    Parameters
    ----------
    coordinates
        Shape (n_spots, 2), in any unit. Spots with NaN get no edges.
    samples
        Sample code of each spot, shape (n_spots,), or None for one sample.
    settings
        Selects the method. The weight rules are not applied.
    load_groups
        Annotations for the detection of overlapping sections. None disables the detection.

    Returns
    -------
    graph
        Edges with weight 1, sorted by source and target.
    methods
        The method used for each sample with at least two spots.
    """
    rows = np.flatnonzero(np.isfinite(coordinates).all(axis=1))
    rows_by_sample = [rows]
    if samples is not None:
        rows = rows[np.argsort(samples[rows], kind="stable")]
        rows_by_sample = np.split(rows, np.flatnonzero(np.diff(samples[rows])) + 1)
    n_spots, sample_codes, methods = len(coordinates), [np.empty(0, np.int64)], []
    for rows in rows_by_sample:
        if len(rows) > 1:
            load_sample_groups = load_groups and partial(_load_group_subset, load_groups, rows)
            pairs, method = _find_sample_pairs(coordinates[rows], settings, load_sample_groups)
            source, target = rows[pairs[:, 0]], rows[pairs[:, 1]]
            sample_codes.append(encode_edges(source, target, n_spots)[source != target])
            methods.append(method)
    codes = np.sort(np.concatenate(sample_codes))
    source, target = (nodes.astype(np.int32) for nodes in np.divmod(codes[np.diff(codes, prepend=-1) > 0], n_spots))
    points = to_complex(coordinates)
    distance = np.abs(points[source] - points[target])
    keep_mask = slice(None) if settings.radius is None else distance <= settings.radius * _ROUNDING_FACTOR
    distance = distance[keep_mask]
    return Graph(n_spots, source[keep_mask], target[keep_mask], distance, np.ones(len(distance))), methods


def _load_group_subset(load_groups: GroupLoader, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Restrict every column of group codes to `rows`."""
    return {name: codes[rows] for name, codes in load_groups().items()}


def _find_sample_pairs(
    points: np.ndarray, settings: GraphSettings, load_groups: GroupLoader | None
) -> tuple[np.ndarray, str]:
    """Return the index pairs of one sample, which may include duplicates and self-pairs, and the method used."""
    method = settings.neighbors
    if method == "auto" and (settings.k or settings.radius):
        method = "knn" if settings.k else "radius"
    if method in ("auto", "hex") and len(points) > 12 and (scale := detect_visium_index_scale(points)) is not None:
        emit_warning("The coordinates are Visium array indices. Using the six hexagonal neighbors of each spot.")
        points, method = points * scale, "hex"
    tree = _build_tree(points)
    if load_groups:
        validate_single_section(tree, load_groups)
    probes = points[:: max(1, len(points) // _PROBE_COUNT)]
    distances, neighbors = (array[:, 1:] for array in tree.query(probes, min(_PROBE_NEIGHBOR_COUNT + 1, len(points))))
    if duplicate_fraction := np.mean(distances[:, 0] == 0):
        emit_warning(f"About {duplicate_fraction:.1%} of the spots have duplicate coordinates, and become neighbors.")
    spacing = float(np.median(distances[:, :4][:, -1]))
    if method == "radius":
        return _find_radius_pairs(tree, settings.radius or 1.2 * spacing), method
    if method == "knn":
        return _find_knn_pairs(tree, settings.k or DEFAULT_NEIGHBOR_COUNT)[0], method
    if method == "delaunay":
        return _find_delaunay_pairs(points, settings.radius or _MAX_MEDIAN_SPACING_RATIO * spacing), method
    lattice = fit_lattice(points[neighbors] - probes[:, None], ("grid", "hex") if method == "auto" else (method,))
    if lattice.order_parameter < MIN_LATTICE_ORDER:
        if method == "auto":
            return _find_pruned_knn_pairs(tree, spacing), "knn without gaps"
        emit_warning(f"The spots do not form a {method} lattice. Check the graph, or use --neighbors auto.")
    if not np.array_equal(lattice.transform, np.eye(2)):
        tree = _build_tree(points @ lattice.transform)
    return _find_radius_pairs(tree, lattice.radius), lattice.kind


def _find_radius_pairs(tree: KDTree, radius: float) -> np.ndarray:
    """Return all pairs within `radius`, after validating the mean degree on a subsample."""
    mean_degree = tree.query_ball_point(tree.data[:: max(1, tree.n // 200)], radius, return_length=True).mean() - 1
    if mean_degree > MAX_NEIGHBORS:
        raise DataError(
            f"a radius of {radius:g} gives about {mean_degree:,.0f} neighbors per spot; the limit is {MAX_NEIGHBORS}. "
            "Set a smaller `radius` (--radius), in the units of the coordinates."
        )
    return tree.query_pairs(radius * _ROUNDING_FACTOR, output_type="ndarray")


def _find_knn_pairs(tree: KDTree, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Pair each spot with itself and its `k` nearest neighbors, and return the distances of shape (n_spots, k + 1)."""
    n_results = min(k + 1, tree.n)
    distances, neighbors = np.empty((tree.n, n_results)), np.empty((tree.n, n_results), np.int32)

    def query_block(start: int, stop: int) -> None:
        rows = tree.indices[start:stop]  # tree order, for cache locality
        distances[rows], neighbors[rows] = tree.query(tree.data[rows], n_results)

    map_blocks(query_block, tree.n, 32768, "Finding neighbors")
    return np.column_stack([np.repeat(np.arange(tree.n, dtype=np.int32), n_results), neighbors.ravel()]), distances


def _find_pruned_knn_pairs(tree: KDTree, spacing: float) -> np.ndarray:
    """Return the k-nearest-neighbor pairs that do not cross a tissue gap."""
    pairs, distances = _find_knn_pairs(tree, DEFAULT_NEIGHBOR_COUNT)
    local_spacing = distances[:, :5][:, -1]
    max_length = np.clip(_MAX_LOCAL_SPACING_RATIO * local_spacing, spacing, _MAX_MEDIAN_SPACING_RATIO * spacing)
    return pairs[distances.ravel() <= np.minimum(max_length[pairs[:, 0]], max_length[pairs[:, 1]])]


def _find_delaunay_pairs(points: np.ndarray, max_length: float) -> np.ndarray:
    """Return the edges of the Delaunay triangulation that are at most `max_length` long."""
    try:
        mesh = Delaunay(points - points.mean(axis=0))
        # Qhull omits duplicate points from the simplices, and lists each in `coplanar` with its nearest vertex.
        pairs = np.concatenate([mesh.simplices[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2), mesh.coplanar[:, [0, 2]]])
        pairs = pairs[pairs.max(axis=1) < len(points)]
    except QhullError:  # collinear points
        order = np.argsort(points[:, np.ptp(points, axis=0).argmax()], kind="stable")
        pairs = np.column_stack([order[:-1], order[1:]])
    return pairs[np.hypot(*(points[pairs[:, 0]] - points[pairs[:, 1]]).T) <= max_length * _ROUNDING_FACTOR]
