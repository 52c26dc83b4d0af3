"""The `ResidualModel` protocol and its result types."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from spatialdeconv.config.analysis import ResidualSettings
from spatialdeconv.diagnostics.identifiability import ProfileIdentifiability
from spatialdeconv.diagnostics.mixture_projection import EPSILON
from spatialdeconv.fit.reference_profiles import normalize_columns

MIN_DIAGNOSTIC_SPOTS = 40  # with fewer, a recurring residual cannot be distinguished from noise


@dataclass(frozen=True)
class ResidualPrograms:
    """Additional profiles that explain recurring residuals. A program is evidence of mismatch, not a cell type."""

    profiles: np.ndarray  # (n_genes, n_programs), on the scale of the slide
    closest_mixtures: np.ndarray  # (n_genes, n_programs): the closest mixture of the reference types
    reference_scale_profiles: np.ndarray  # (n_genes, n_programs): `profiles` without the platform factors
    type_attribution: np.ndarray  # (n_types, n_programs): see `attribute_programs_to_types`
    proportions: np.ndarray  # (n_spots, n_programs) float32, from a joint fit of types and programs

    @classmethod
    def create_empty(cls, n_spots: int, n_genes: int, n_types: int) -> Self:
        """Return a set of zero programs."""
        profiles = np.empty((n_genes, 0))
        return cls(profiles, profiles, profiles, np.empty((n_types, 0)), np.empty((n_spots, 0), np.float32))

    @property
    def names(self) -> list[str]:
        """The names in the output tables: `program_1`, `program_2` and so on."""
        return [f"program_{index + 1}" for index in range(self.profiles.shape[1])]


def attribute_programs_to_types(proportions: np.ndarray, joint_proportions: np.ndarray) -> np.ndarray:
    """Return the fraction of each program's RNA that `proportions` assigns to each type, shape (n_types, n_programs).

    This is the decrease of each type from `proportions` (n_spots, n_types) to `joint_proportions`
    (n_spots, n_types + n_programs), with spots weighted by their squared program proportion.
    """
    type_columns, program_columns = np.split(np.nan_to_num(joint_proportions), [proportions.shape[1]], axis=1)
    return normalize_columns(np.maximum(proportions - type_columns, 0).T @ program_columns**2 + EPSILON)


@dataclass(frozen=True)
class ResidualDiagnostics:
    """The residual statistics of one slide."""

    spot_columns: dict[str, np.ndarray]  # (n_spots,) each; NaN for spots without proportions or counts
    gene_columns: dict[str, np.ndarray]  # (n_genes,) each
    programs: ResidualPrograms
    noise_variance: float  # of a typical spot: divided by a pair's Fisher information, the variance of its split
    metadata: dict[str, Any]  # entries of run.json


class ResidualModel(Protocol):
    """Compares the values of a slide with their expectations under one observation model."""

    spot_statistic: ClassVar[str]  # the spot column whose Moran's I is reported
    gene_statistic: ClassVar[str]  # the gene column that selects genes for Moran's I
    residual_column: ClassVar[str]  # name of the standardized residual in the `matrix` table
    identifiability_class: ClassVar[type[ProfileIdentifiability]]
    proportions: np.ndarray  # (n_spots, n_types); NaN rows for spots without an estimate
    shuffled_rows: np.ndarray  # the usable spots, in seeded random order
    settings: ResidualSettings

    def compute_diagnostics(self) -> ResidualDiagnostics:
        """Compute all statistics. Must be called first, because it estimates the scale of the residuals."""

    def compute_dense_residuals(self, rows: np.ndarray, genes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return observed values, expected values and standardized residuals for ascending `rows` and `genes`."""

    def compute_group_sums(self, codes: np.ndarray, n_groups: int) -> tuple[np.ndarray, np.ndarray]:
        """Return observed and expected sums of shape (n_groups, n_genes), excluding spots whose code is -1."""

    def standardize_differences(self, observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Return differences between sums or profiles, shape (..., n_genes), on a scale common to all genes."""
