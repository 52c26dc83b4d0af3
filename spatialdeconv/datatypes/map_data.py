"""The per-spot values and tissue images that maps show, independent of whether they come from files or memory."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from spatialdeconv.datatypes.table_specs import CALL_NAMES

if TYPE_CHECKING:
    import scipy.sparse as sp

_INTERVAL_Z = NormalDist().inv_cdf(0.95)

# The content of AnnData's uns["spatial"]: by library ID, the mappings "images" and "scalefactors".
type SpatialLibraries = Mapping[str, Mapping[str, Any]]
# Returns the table of that name as a new float32 array of shape (n_spots, n_types), or None if there is none.
type MatrixLoader = Callable[[str], np.ndarray | None]


@dataclass(frozen=True)
class TissueImage:
    """An image whose top left corner is the origin of the coordinates, with x to the right and y downward."""

    pixels: np.ndarray  # (height, width, 3) uint8
    scale: float  # pixels per coordinate unit


@dataclass(frozen=True)
class SlideBackground:
    """The images of a slide, and what is known about the unit of its coordinates."""

    images: Mapping[str, TissueImage] = field(default_factory=dict)  # by sample; the key is "" for a single sample
    microns_per_unit: float | None = None
    visium_spot_diameter: float | None = None  # in coordinate units; set for the 100 µm lattice only


@dataclass(frozen=True)
class GeneCounts:
    """The counts and profiles of a fit, on its shared genes."""

    counts: sp.csr_array  # (n_spots, n_genes)
    genes: pd.Index
    profiles: np.ndarray  # (n_genes, n_types)
    marker_of: np.ndarray  # (n_genes,) the type of which the gene is a marker in the reference, or ""

    @classmethod
    def from_gene_table(cls, counts: sp.csr_array, genes: pd.Index, profiles: np.ndarray, table: pd.DataFrame) -> Self:
        """Take `marker_of` from `table`, the `genes` table of the fit."""
        marker_of = table.query("shared").drop_duplicates("gene").set_index("gene")["marker_of"]
        return cls(counts, genes, profiles, marker_of.reindex(genes).astype(object).fillna("").to_numpy())


@dataclass(frozen=True)
class MapData:
    """Everything that can be mapped for one slide. All per-spot values have the order of `spots`.

    Attributes
    ----------
    source_name
        Identifies the results in messages.
    positions
        The columns `x`, `y` and optionally `sample`. `x` and `y` are absent if the slide has no coordinates.
    estimates
        By label, "independent" or "smoothed". The last entry is the final estimate.
    scores
        Arrays of shape (n_spots,), under the keys "mismatch" and "unexplained".
    labels
        Categoricals of shape (n_spots,), under the keys "regions", "niches", "calls" and "singlets".
    load_counts
        None unless the counts of a count fit are available.
    selection
        Boolean mask of the spots of one selected sample. The coordinates of the other spots are NaN.
    """

    source_name: str
    spots: pd.Index
    types: tuple[str, ...]
    positions: pd.DataFrame
    estimates: Mapping[str, MatrixLoader]
    scores: Mapping[str, np.ndarray] = field(default_factory=dict)
    labels: Mapping[str, pd.Categorical] = field(default_factory=dict)
    is_count_model: bool = True
    background: SlideBackground = SlideBackground()
    load_counts: Callable[[], GeneCounts] | None = None
    selection: np.ndarray | None = None

    @property
    def final_label(self) -> str:
        """The key of the final estimate."""
        return list(self.estimates)[-1]

    def load_proportions(self, label: str | None = None) -> np.ndarray:
        """Return the proportions of shape (n_spots, n_types), by default those of the final estimate."""
        proportions = self.estimates[label or self.final_label]("proportions")
        assert proportions is not None
        return proportions

    def load_bounds(self, label: str, proportions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the 90% interval of `proportions`: the stored bounds, or else the normal approximation."""
        lower, upper = map(self.estimates[label], ("lower_bounds", "upper_bounds"))
        if lower is not None and upper is not None:
            return lower, upper
        errors = self.estimates[label]("standard_errors")
        margins = np.float32(np.nan) if errors is None else _INTERVAL_Z * errors
        return np.clip(proportions - margins, 0, 1), np.clip(proportions + margins, 0, 1)


def to_sorted_labels(values: pd.Series | pd.Categorical) -> pd.Categorical:
    """Convert `values` to labels whose categories are strings in natural order, with "2" before "10"."""
    labels = pd.Categorical(values).remove_unused_categories().rename_categories(str)

    def split_numbers(name: str) -> list[str | int]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]

    return labels.reorder_categories(sorted(labels.categories, key=split_numbers))


def select_scores(columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the entries of `MapData.scores` among the per-spot `columns`, except those that are always 0."""
    scores = {name: np.asarray(columns[name], np.float32) for name in ("mismatch", "unexplained") if name in columns}
    return {name: values for name, values in scores.items() if np.nan_to_num(values).any()}


def build_call_labels(calls: pd.DataFrame, types: tuple[str, ...]) -> dict[str, pd.Categorical]:
    """Return the entries of `MapData.labels` for the table `classify/calls`."""
    singlet_types = calls["first_type"].astype("str").where(calls["call"] == "singlet")
    return {
        "calls": pd.Categorical(calls["call"], CALL_NAMES),
        "singlets": pd.Categorical(singlet_types, types),
    }
