"""A check of each type's estimate against its markers in the uncorrected reference.

Residuals cannot show that a corrected profile has drifted, since the correction removes them. The reference's own
markers can: where a type is estimated, they must be expressed.
"""

from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from spatialdeconv.fit.reference_profiles import ReferenceProfiles
from spatialdeconv.numerics.sparse_counts import SparseCounts

MIN_MARKER_FOLD_CHANGE = 3.0  # over every other type
MIN_MARKERS = 3
MAX_MARKERS = 20
MIN_MARKER_RATIO = 0.2  # a platform effect alone seldom lowers the median marker further
MIN_MEAN_PROPORTION = 0.01
_MAX_RELATIVE_VARIANCE = 0.25  # of a marker's level in the reference
_MIN_EXPECTED_COUNT = 5.0


class MarkerSupport(StrEnum):
    """The values of the column `support`."""

    SUPPORTED = auto()
    UNSUPPORTED = auto()
    TOO_RARE = auto()
    NO_MARKERS = auto()


@dataclass(frozen=True)
class MarkerCheck:
    """The result for one type."""

    support: MarkerSupport
    marker_ratio: float  # the median over markers of observed / expected counts; NaN if not tested
    gene_indices: np.ndarray  # of the markers, in descending order of expression above the other types


def select_markers(reference: ReferenceProfiles, is_measured: np.ndarray) -> list[np.ndarray]:
    """Return each type's marker gene indices, among the genes of the mask `is_measured`, shape (n_genes,)."""
    profiles = reference.proportions
    genes, top_types = np.arange(len(profiles)), profiles.argmax(axis=1)
    second_levels, top_levels = np.sort(np.pad(profiles, ((0, 0), (1, 0))), axis=1)[:, -2:].T
    is_marker = is_measured & (top_levels >= MIN_MARKER_FOLD_CHANGE * second_levels)
    is_marker &= reference.relative_variance[genes, top_types] <= _MAX_RELATIVE_VARIANCE
    ranked = genes[is_marker][np.argsort((second_levels - top_levels)[is_marker], kind="stable")]
    return [ranked[top_types[ranked] == index][:MAX_MARKERS] for index in range(profiles.shape[1])]


def check_markers(
    counts: SparseCounts, proportions: np.ndarray, reference: ReferenceProfiles, is_measured: np.ndarray
) -> list[MarkerCheck]:
    """Compare each type's marker counts with those that its estimate implies, in the spots where it is estimated.

    Parameters
    ----------
    counts, proportions
        Shapes (n_spots, n_genes) and (n_spots, n_types), without missing rows.
    reference
        The uncorrected profiles.
    is_measured
        Shape (n_genes,): whether every sample measured the gene.
    """
    spot_weights = proportions / np.maximum(proportions.max(axis=0), 1e-12)
    observed = counts.to_scipy().T @ spot_weights.astype(np.float32)
    expected = reference.proportions @ ((proportions * counts.spot_totals[:, None]).T @ spot_weights)
    checks = []
    for index, genes in enumerate(select_markers(reference, is_measured)):
        tested_genes = genes[expected[genes, index] >= _MIN_EXPECTED_COUNT]
        if len(genes) < MIN_MARKERS:
            checks.append(MarkerCheck(MarkerSupport.NO_MARKERS, np.nan, genes))
        elif len(tested_genes) < MIN_MARKERS or proportions[:, index].mean() < MIN_MEAN_PROPORTION:
            checks.append(MarkerCheck(MarkerSupport.TOO_RARE, np.nan, genes))
        else:
            ratio = float(np.median(observed[tested_genes, index] / expected[tested_genes, index]))
            support = MarkerSupport.SUPPORTED if ratio >= MIN_MARKER_RATIO else MarkerSupport.UNSUPPORTED
            checks.append(MarkerCheck(support, ratio, genes))
    return checks
