"""Expression profiles estimated from the reference alone, and the selection of informative genes."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from spatialdeconv.datatypes.containers import Reference

PSEUDOCOUNT = 2.0  # per gene and type, at the gene's mean over types
BACKGROUND_FRACTION = 0.1  # of a profile on a mismatched slide: molecules of neighboring cells and false detections
MAX_EFFECTIVE_COUNTS_PER_GENE = 20.0
_MIN_EFFECTIVE_COUNTS = 1e4
_MIN_MEAN_PROPORTION = 1e-10
_DUPLICATE_DISTANCE = 0.4  # relative to the mean distance between types
_SPECIFICITY_FLOOR = 0.03  # relative to the gene's mean; keeps values near 0 from dominating the log scale


@dataclass(frozen=True)
class ReferenceProfiles:
    """The uncorrected profiles and their sampling variance, both of shape (n_genes, n_types)."""

    proportions: np.ndarray
    relative_variance: np.ndarray  # the squared relative standard error; near 0 for a profile without cells

    @classmethod
    def from_reference(cls, reference: Reference) -> Self:
        """Estimate both arrays from `reference`, which is restricted to the shared genes."""
        counts = normalize_columns(reference.means) * np.nan_to_num(_compute_type_totals(reference), nan=1e15)
        variance = (counts * _compute_reference_dispersion(reference) + PSEUDOCOUNT) / (counts + PSEUDOCOUNT) ** 2
        return cls(estimate_reference_profiles(reference), variance)


def normalize_columns(values: np.ndarray) -> np.ndarray:
    """Scale each column to a sum of 1."""
    return values / values.sum(axis=0)


def _compute_type_totals(reference: Reference) -> np.ndarray:
    """Return each type's total count in the reference, or NaN for a profile without cells."""
    return reference.means.sum(axis=0) * (np.nan if reference.n_cells is None else reference.n_cells)


def _compute_reference_dispersion(reference: Reference) -> np.ndarray:
    """Return the variance-to-mean ratio between the cells of each type, at least 1, shape (n_genes, n_types)."""
    if reference.variances is None:
        return np.ones_like(reference.means)
    return np.fmax(reference.variances / np.maximum(reference.means, 1e-300), 1)


def _compute_type_weights(profiles: np.ndarray) -> np.ndarray:
    """Return weights for a mean over types in which near-duplicates, such as a split label, count once."""
    roots = np.sqrt(profiles)
    distances = 1 - roots.T @ roots  # squared Hellinger
    multiplicity = np.exp(-((distances / (_DUPLICATE_DISTANCE * distances.mean() + 1e-12)) ** 2)).sum(axis=1)
    return normalize_columns(1 / multiplicity)


def estimate_reference_profiles(reference: Reference, shrinkage_weight: float = 0) -> np.ndarray:
    """Estimate each type's profile, shrinking low counts toward the gene's mean over types.

    Parameters
    ----------
    reference
        On the shared genes.
    shrinkage_weight
        In [0, 1]. At 0, a signature table is treated as exact. At 1, a profile has a background, and its effective
        count is capped, because weakly expressed genes transfer worst between platforms at any number of cells.

    Returns
    -------
    Shape (n_genes, n_types), positive, with columns that sum to 1.
    """
    raw_profiles = normalize_columns(reference.means)
    max_total = max(MAX_EFFECTIVE_COUNTS_PER_GENE * len(raw_profiles), _MIN_EFFECTIVE_COUNTS)
    totals = _compute_type_totals(reference) / _compute_reference_dispersion(reference) ** (shrinkage_weight / 2)
    totals = np.fmin(totals, max_total / max(shrinkage_weight, 1e-5))
    type_weights = _compute_type_weights(raw_profiles)[:, None]
    gene_means = np.maximum(raw_profiles @ type_weights, _MIN_MEAN_PROPORTION)
    profiles = normalize_columns((raw_profiles * totals + PSEUDOCOUNT) / (totals + PSEUDOCOUNT / gene_means))
    background = BACKGROUND_FRACTION * shrinkage_weight
    return (1 - background) * profiles + background * (profiles @ type_weights)


def compute_gene_information(profiles: np.ndarray) -> np.ndarray:
    """Return each gene's term of the mutual information between a molecule's gene and its type, shape (n_genes,)."""
    return (profiles * np.log(profiles / profiles.mean(axis=1, keepdims=True))).sum(axis=1)


def compute_specificity(profiles: np.ndarray) -> np.ndarray:
    """Return each gene's variance of log expression between types, shape (n_genes,), positive."""
    return np.log(profiles + _SPECIFICITY_FLOOR * profiles.mean(axis=1, keepdims=True)).var(axis=1) + 1e-6
