"""Differences and log ratios between the compositions of two groups. See docs/compare.md."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from spatialdeconv.groups.inference import StudentEstimate

_PSEUDO_PROPORTION = 0.005  # keeps the ratio of a nearly absent type finite
_MIN_BASELINE_PROPORTION = 0.01

# Takes the replicates of both groups, and returns the standard errors and degrees of freedom of the difference.
type ErrorEstimator = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class GroupComposition:
    """The composition of one group in a contrast."""

    means: np.ndarray  # (n_types,)
    shared_errors: np.ndarray  # (n_types,): the error that the profiles cause in `means`
    replicates: np.ndarray  # (n_replicates, n_types): the means of units or spatial blocks


def estimate_contrast(
    first: GroupComposition, second: GroupComposition, estimate_errors: ErrorEstimator
) -> tuple[StudentEstimate, StudentEstimate]:
    """Return `second` minus `first`, and their log2 ratio relative to that of the median type. Shape (n_types,).

    Proportions sum to 1, so an increase in one type lowers all others. That dilution is a common factor, which the
    relative ratio removes if most types are unchanged.
    """
    groups = first, second
    denominators = [group.means + _PSEUDO_PROPORTION for group in groups]
    is_baseline = np.minimum(first.means, second.means) >= _MIN_BASELINE_PROPORTION
    if is_baseline.sum() < 2:
        is_baseline = np.ones_like(is_baseline)
    log_ratios = np.log2(denominators[1] / denominators[0])
    log_ratios -= np.median(log_ratios[is_baseline])
    columns = []
    for group, denominator in zip(groups, denominators, strict=True):
        linearized = (group.replicates - group.means) / denominator / np.log(2)  # the delta method
        columns.append(np.hstack([group.replicates, linearized - linearized[:, is_baseline].mean(axis=1)[:, None]]))
    errors, degrees_of_freedom = (array.reshape(2, -1) for array in estimate_errors(*columns))

    # Errors of the profiles act linearly on a composition, so they cancel to the extent that the groups are similar.
    similarity = first.means @ second.means / np.linalg.norm(first.means) / np.linalg.norm(second.means)
    # The smaller error applies, because the excess comes from the change in the type itself and cannot create one.
    shared = np.sqrt(2 * max(1 - similarity, 0)) * np.minimum(first.shared_errors, second.shared_errors)
    relative_shared = shared / np.mean(denominators, axis=0) / np.log(2)
    return (
        StudentEstimate(second.means - first.means, errors[0], degrees_of_freedom[0]).add_known_errors(shared),
        StudentEstimate(log_ratios, errors[1], degrees_of_freedom[1]).add_known_errors(relative_shared),
    )
