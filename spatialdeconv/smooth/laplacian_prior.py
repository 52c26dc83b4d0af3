"""The graph Laplacian penalty (λ/2) Σ_edges w_ij ‖p_i - p_j‖², and the graph coloring for parallel updates."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.graph.statistics import label_components
from spatialdeconv.numerics.jit import inline_kernel, nonallocating_kernel, to_unsigned_index
from spatialdeconv.runtime.threads import map_blocks

ROWS_PER_BLOCK = 8192
_UNVISITED = -1
_QUEUED = -2


def run_row_kernel(row_kernel: Callable[..., None], n_rows: int, *arguments: Any) -> None:
    """Call `row_kernel(start, stop, *arguments)` on blocks of `range(n_rows)` in parallel."""
    map_blocks(lambda start, stop: row_kernel(start, stop, *arguments), n_rows, ROWS_PER_BLOCK)


class AdjacencyArrays(NamedTuple):
    """A symmetric CSR adjacency matrix, as a kernel argument."""

    indptr: np.ndarray  # int64
    neighbors: np.ndarray  # int32
    weights: np.ndarray  # float64

    @classmethod
    def from_scipy(cls, adjacency: sp.csr_array) -> AdjacencyArrays:
        """Convert the arrays of `adjacency` to the dtypes of the kernels."""
        neighbors = adjacency.indices.astype(np.int32, copy=False)
        return cls(adjacency.indptr.astype(np.int64), neighbors, adjacency.data.astype(np.float64, copy=False))


class LaplacianPrior:
    """The parts of the prior that depend only on the graph, and are reused for every λ."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.adjacency = graph.to_adjacency_matrix()
        self.edges = AdjacencyArrays.from_scipy(self.adjacency)
        self.degree = np.asarray(self.adjacency.sum(axis=1), np.float64)  # (n_spots,), weighted

    def induce_subgraph(self, rows: np.ndarray) -> LaplacianPrior:
        """Return the prior on the spots `rows`, which must be ascending."""
        return self if len(rows) == self.graph.n_spots else LaplacianPrior(self.graph.induce_subgraph(rows))

    @cached_property
    def components(self) -> np.ndarray:
        """The connected component of each spot, shape (n_spots,), numbered from 0."""
        return label_components(self.graph)

    @cached_property
    def colors(self) -> np.ndarray:
        """A graph coloring, shape (n_spots,). Spots of one color share no edge and can be updated in parallel."""
        colors = np.full(self.graph.n_spots, _UNVISITED, np.int32)
        max_degree = int(np.diff(self.edges.indptr).max(initial=0))
        _color_graph(self.edges, colors, np.empty_like(colors), np.full(max_degree + 2, -1))
        return colors

    def compute_roughness(self, proportions: np.ndarray) -> np.ndarray:
        """Return Σ_edges w_ij (p_i - p_j)² per type, shape (n_types,), omitting the edges of rows of NaN."""

        def sum_block(start: int, stop: int) -> np.ndarray:
            sums = np.zeros(proportions.shape[1])
            _accumulate_roughness(start, stop, self.edges, proportions, sums)
            return sums

        return np.sum(map_blocks(sum_block, len(proportions), ROWS_PER_BLOCK), axis=0)


@inline_kernel
def sum_neighbors(edges: AdjacencyArrays, values: np.ndarray, row: int, factor: float, out: np.ndarray) -> float:
    """Set out = factor × Σ_j w_ij values[j] for the spot i = `row`, and return its weighted degree Σ_j w_ij."""
    degree = 0.0
    for k in range(len(out)):
        out[k] = 0.0
    for edge in range(edges.indptr[row], edges.indptr[row + 1]):
        neighbor, weight = edges.neighbors[to_unsigned_index(edge)], edges.weights[to_unsigned_index(edge)]
        neighbor_values = values[to_unsigned_index(neighbor)]
        degree += weight
        for k in range(len(out)):
            out[k] += factor * weight * neighbor_values[k]
    return degree


@nonallocating_kernel
def _accumulate_roughness(start: int, stop: int, edges: AdjacencyArrays, p: np.ndarray, sums: np.ndarray) -> None:
    """Add the terms of the edges whose lower endpoint is in `start:stop` to `sums`."""
    for row in range(start, stop):
        for edge in range(edges.indptr[row], edges.indptr[row + 1]):
            neighbor = edges.neighbors[edge]
            if neighbor > row and not np.isnan(p[row, 0] + p[neighbor, 0]):
                weight, row_values, neighbor_values = edges.weights[edge], p[row], p[neighbor]
                for k in range(len(sums)):
                    sums[k] += weight * (row_values[k] - neighbor_values[k]) ** 2


@nonallocating_kernel
def _color_graph(edges: AdjacencyArrays, colors: np.ndarray, queue: np.ndarray, forbidden_for_row: np.ndarray) -> None:
    """Color greedily in breadth-first order, which gives a square lattice two colors for any numbering of its spots."""
    head = tail = 0
    for root in range(len(colors)):
        if colors[root] == _UNVISITED:
            queue[tail] = root
            tail += 1
        while head < tail:
            row = queue[head]
            head += 1
            for edge in range(edges.indptr[row], edges.indptr[row + 1]):
                neighbor = edges.neighbors[edge]
                if colors[neighbor] >= 0:
                    forbidden_for_row[colors[neighbor]] = row
                elif colors[neighbor] == _UNVISITED:
                    colors[neighbor], queue[tail] = _QUEUED, neighbor
                    tail += 1
            colors[row] = 0
            while forbidden_for_row[colors[row]] == row:
                colors[row] += 1
