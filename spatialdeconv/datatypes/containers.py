"""Validated containers that readers return and the statistical packages accept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd
    import scipy.sparse as sp

    from spatialdeconv.datatypes.count_source import CountSource

# Column name -> function that reads the column. Columns are read lazily because an atlas can have hundreds.
type Annotations = Mapping[str, Callable[[], pd.Series]]


@dataclass(frozen=True)
class Slide:
    """The in-tissue spots of one input, which may contain several samples.

    Attributes
    ----------
    source_name
        Name of the input in messages.
    spots
        Unique spot keys in input order, shape (n_spots,).
    genes
        One row per column of `counts`: `id` (unique) and `name` (the symbol, or the ID if there is none).
    counts
        Matrix of shape (n_spots, n_genes), or None if the input is a coordinate table.
    coordinates
        x and y in the units of the input, shape (n_spots, 2), float64. NaN for spots without coordinates.
    samples
        Sample of each spot, or None if the input contains one sample.
    files
        Every file that was read, for checksums.
    metadata
        Properties reported by run.json and `check`, such as `layout`, `slot` and `units`.
    annotations
        Per-spot columns in which overlapping sections may be detected.
    """

    source_name: str
    spots: pd.Index
    genes: pd.DataFrame
    counts: CountSource | None
    coordinates: np.ndarray | None = None
    samples: pd.Categorical | None = None
    files: tuple[Path, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)
    annotations: Annotations = field(default_factory=dict)


@dataclass(frozen=True)
class Reference:
    """Expression statistics per cell type.

    `variances`, `n_cells` and `size_cv` are None for a signature table, and NaN for a type added from one.

    Attributes
    ----------
    source_name, genes, files, metadata
        As in `Slide`.
    types
        Cell type names.
    means
        Mean count per cell, shape (n_genes, n_types), float64. A signature table may use any linear scale.
    variances
        Mean of (count - cell total × gene fraction)², shape (n_genes, n_types).
    n_cells
        Number of cells, shape (n_types,), float64.
    size_cv
        Coefficient of variation of the total count per cell, shape (n_types,).
    classes
        Class of each type, if configured.
    rna_per_cell
        Relative RNA content per cell, shape (n_types,), if configured.
    design_effects
        If donors are configured, shape (n_types,): the variance of `means` with donors as the sampling units, over
        that with cells as the units. NaN for a type with one donor.
    """

    source_name: str
    genes: pd.DataFrame
    types: tuple[str, ...]
    means: np.ndarray
    variances: np.ndarray | None = None
    n_cells: np.ndarray | None = None
    size_cv: np.ndarray | None = None
    classes: tuple[str, ...] | None = None
    rna_per_cell: np.ndarray | None = None
    files: tuple[Path, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)
    design_effects: np.ndarray | None = None


@dataclass(frozen=True)
class Graph:
    """Undirected weighted edge list without duplicate edges or self-loops.

    Attributes
    ----------
    n_spots
        Number of nodes.
    source, target
        Spot indices, shape (n_edges,), int32.
    distance
        Edge length in coordinate units, shape (n_edges,), float64. NaN if a user's edge list has none.
    weight
        Finite non-negative weights, shape (n_edges,), float64.
    """

    n_spots: int
    source: np.ndarray
    target: np.ndarray
    distance: np.ndarray
    weight: np.ndarray

    def induce_subgraph(self, rows: np.ndarray) -> Graph:
        """Return the subgraph induced by the spot indices `rows`, with nodes renumbered in that order."""
        new_indices = np.full(self.n_spots, -1, np.int32)
        new_indices[rows] = np.arange(len(rows), dtype=np.int32)
        source, target = new_indices[self.source], new_indices[self.target]
        keep_mask = (source >= 0) & (target >= 0)
        return Graph(len(rows), source[keep_mask], target[keep_mask], self.distance[keep_mask], self.weight[keep_mask])

    def to_adjacency_matrix(self) -> sp.csr_array:
        """Return the symmetric matrix of positive weights, shape (n_spots, n_spots)."""
        import scipy.sparse as sp

        is_positive = self.weight > 0
        endpoints = (self.source[is_positive], self.target[is_positive])
        directed = sp.csr_array((self.weight[is_positive], endpoints), shape=(self.n_spots, self.n_spots))
        return directed + directed.T


def encode_edges(source: np.ndarray, target: np.ndarray, n_spots: int) -> np.ndarray:
    """Return one int64 code per unordered spot pair: min(source, target) * n_spots + max(source, target)."""
    return np.minimum(source, target).astype(np.int64) * n_spots + np.maximum(source, target)
