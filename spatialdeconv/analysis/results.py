"""Inputs and estimates that the in-memory operations share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from spatialdeconv.analysis.shared_model import SharedModels
from spatialdeconv.datatypes.containers import Reference, Slide
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.fit.intervals import ErrorParts, remove_shared_errors
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.preprocessing.gene_matching import GeneMatch
from spatialdeconv.runtime.events import emit_warning


@dataclass(frozen=True)
class ModelInputs:
    """A slide and a reference, aligned on their shared genes."""

    slide: Slide
    match: GeneMatch
    load_counts: Callable[[np.ndarray], SparseCounts]  # takes `match.columns`; only the count model calls it
    gene_weights: np.ndarray | None = None  # (n_genes,), for least squares
    shared_models: SharedModels | None = None  # of a cohort; if None, the count model is estimated on the slide


@dataclass(frozen=True)
class LikelihoodInputs:
    """What the Poisson likelihood and count splitting need from a fit of the count model."""

    counts: SparseCounts  # on the shared genes
    model: CountModel
    depth: np.ndarray  # (n_spots,)
    gene_hashes: np.ndarray  # (n_genes,) uint64
    split_seed: int | None = None  # of a graph whose expression weights were computed from a training split


@dataclass(frozen=True)
class CellTypeMetadata:
    """Per-type values that enable the class and cell-fraction tables. Each is None if not requested."""

    classes: tuple[str, ...] | None = None
    rna_per_cell: np.ndarray | None = None  # (n_types,), in any one unit

    @classmethod
    def from_reference(cls, reference: Reference, infer_rna_per_cell: bool) -> Self:
        """Use the reference's values; with `infer_rna_per_cell`, RNA per cell defaults to its mean total counts."""
        if reference.rna_per_cell is not None or not infer_rna_per_cell:
            return cls(reference.classes, reference.rna_per_cell)
        is_signature = np.full(len(reference.types), True) if reference.n_cells is None else np.isnan(reference.n_cells)
        if is_signature.any():
            raise DataError(
                f"{reference.source_name}: cell fractions require RNA per cell, which a signature table does not "
                f"provide for {format_name_list(np.array(reference.types)[is_signature])}. Pass --rna-per-cell TABLE."
            )
        emit_warning(
            "Cell fractions assume that the reference's counts per cell apply to this slide, which often fails "
            "across platforms. Pass measured values with --rna-per-cell."
        )
        return cls(reference.classes, reference.means.sum(axis=0))


@dataclass(frozen=True)
class ProportionEstimate:
    """RNA proportions of every spot, from a fit, from smoothing or from another tool.

    Attributes
    ----------
    source_name
        Identifies the estimate in messages.
    proportions
        Shape (n_spots, n_types), float64. A row sums to 1, or is NaN if the spot has no estimate.
    standard_errors
        Shape (n_spots, n_types). None for an external table without variances.
    status
        One `SpotStatus` per spot. None for an external table.
    spot_columns
        Further columns of the `spots` table, such as `total_counts`, `depth`, `x`, `y` and `sample`.
    load_class_errors
        Returns the errors of the class sums, of shape (n_spots, n_classes). None if unavailable.
    shared_errors
        Shape (n_spots, n_types): the part of `standard_errors` that errors of the profiles cause, and that averaging
        over spots does not reduce. None if it is unknown, as for least squares.
    """

    source_name: str
    spots: pd.Index
    types: tuple[str, ...]
    proportions: np.ndarray
    standard_errors: np.ndarray | None = None
    status: pd.Categorical | None = None
    spot_columns: Mapping[str, Any] = field(default_factory=dict)
    type_metadata: CellTypeMetadata = CellTypeMetadata()
    load_class_errors: Callable[[], ErrorParts] | None = None
    shared_errors: np.ndarray | None = None

    @property
    def noise_errors(self) -> np.ndarray | None:
        """The part of `standard_errors` that is independent between spots, computed on each access."""
        return None if self.standard_errors is None else remove_shared_errors(self.standard_errors, self.shared_errors)

    @property
    def has_estimate(self) -> np.ndarray:
        """Boolean mask of shape (n_spots,)."""
        return ~np.isnan(self.proportions[:, 0])
