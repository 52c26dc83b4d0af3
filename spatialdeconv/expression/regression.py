"""Regression of each gene's counts on the RNA of each type, with variances from replicates or spatial blocks.

The model is E[y_ig] = t_i Σ_k x_ik β_kg, for the total count t and the RNA proportions x. With the weights 1 / t_i, all
genes share one normal matrix, so the estimates need one sparse product and no iteration.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.runtime.threads import map_in_order

MIN_REPLICATES = 2
_RIDGE_SPOTS = 1e-3  # keeps the normal matrix invertible when a type is absent
_MIN_DETECTED_FRACTION = 0.3  # of a type's RNA; below it, the fitted proportions are mostly noise
_MAX_DENSE_TYPES = 48
_ENTRIES_PER_PRODUCT = 2_000_000


@dataclass(frozen=True)
class RegressionSums:
    """Sufficient statistics of a set of spots. They are additive over disjoint sets."""

    gram: np.ndarray  # (n_types, n_types): Σ t x xᵀ
    products: np.ndarray  # (n_types, n_genes): Σ x yᵀ
    detected_rna: np.ndarray  # (n_types,): Σ t x over the spots in which the type is detected
    n_spots: int
    unexplained: float  # the sum of the spots' unexplained fractions

    def __add__(self, other: RegressionSums) -> RegressionSums:
        arrays = self.gram + other.gram, self.products + other.products, self.detected_rna + other.detected_rna
        return RegressionSums(*arrays, self.n_spots + other.n_spots, self.unexplained + other.unexplained)

    @cached_property
    def mean_total(self) -> float:
        """Mean total count of a spot."""
        return float(self.gram.sum()) / self.n_spots

    @cached_property
    def regularized_gram(self) -> np.ndarray:
        """`gram` with a negligible ridge."""
        return self.gram + _RIDGE_SPOTS * self.mean_total * np.eye(len(self.gram))

    @cached_property
    def inverse_gram(self) -> np.ndarray:
        """Inverse of `regularized_gram`."""
        return np.linalg.inv(self.regularized_gram)

    def has_enough(self, min_spots: float) -> np.ndarray:
        """Return whether each type is detected, and is determined as precisely as by `min_spots` pure spots."""
        is_detected = self.detected_rna >= _MIN_DETECTED_FRACTION * self.gram.sum(axis=1)
        return is_detected & (np.diag(self.inverse_gram) * self.mean_total * min_spots <= 1)


@dataclass(frozen=True)
class GroupExpression:
    """The expression of each type in one group, as a fraction of the type's counts."""

    means: np.ndarray  # (n_types, n_genes); noise can make a value negative
    variances: np.ndarray  # (n_types, n_genes), of `means`
    degrees_of_freedom: np.ndarray  # (n_types,)
    poisson_scales: np.ndarray  # (n_types,): the variance of a mean under counting noise alone, over the gene's rate
    gram: np.ndarray  # (n_types, n_types)
    is_estimable: np.ndarray  # (n_types,)
    unit_means: dict[str, tuple[np.ndarray, np.ndarray]]  # by unit: its means, and the types that it contributes to


def compute_sums(
    counts: SparseCounts, proportions: np.ndarray, is_detected: np.ndarray, rows: np.ndarray
) -> RegressionSums:
    """Sum over the spots `rows`. `proportions` and `is_detected` have the shape (n_spots, n_types)."""
    n_entries = int((counts.indptr[rows + 1] - counts.indptr[rows]).sum())
    totals = counts.spot_totals

    def sum_batch(batch: np.ndarray) -> RegressionSums:
        design, block = proportions[batch], counts.select_spots(batch).to_scipy()
        rna = design * totals[batch, None]
        if design.shape[1] <= _MAX_DENSE_TYPES:
            products = (block.T @ design.astype(np.float32)).T
        else:  # a spot contains few of the types
            products = (sp.csr_array(design.T, dtype=np.float32) @ block).toarray()
        ratios = np.zeros(1) if counts.unexplained_ratios is None else counts.unexplained_ratios[batch]
        detected_rna, unexplained = (rna * is_detected[batch]).sum(axis=0), float(np.sum(ratios / (1 + ratios)))
        return RegressionSums(rna.T @ design, products, detected_rna, len(batch), unexplained)

    return add_sums(map_in_order(sum_batch, np.array_split(rows, n_entries // _ENTRIES_PER_PRODUCT + 1)))


def add_sums(parts: Iterable[RegressionSums]) -> RegressionSums:
    """Return the statistics of the union of at least one disjoint set."""
    first, *others = parts
    return sum(others, first)


def estimate_from_blocks(blocks: Sequence[RegressionSums], min_spots: float) -> GroupExpression:
    """Pool the spatial `blocks` of a group, with the delete-one-block jackknife variance (the CR3 sandwich)."""
    total = add_sums(blocks)
    inverse = total.inverse_gram
    means = inverse @ total.products
    variances, contributions = np.zeros_like(means), []
    for block in blocks:
        remaining_inverse = np.linalg.inv(total.regularized_gram - block.gram)
        variances += (means - remaining_inverse @ (total.products - block.products)) ** 2
        contributions.append(np.einsum("kl,kl->k", inverse @ block.gram, inverse))
    # Satterthwaite's approximation: a type that lies in a few blocks has few degrees of freedom.
    n_effective = np.sum(contributions, axis=0) ** 2 / np.maximum(np.square(contributions).sum(axis=0), 1e-300)
    is_estimable = total.has_enough(min_spots) & (n_effective >= MIN_REPLICATES)
    variances *= 1 - 1 / len(blocks)
    return GroupExpression(means, variances, n_effective - 1, np.diag(inverse), total.gram, is_estimable, {})


def estimate_from_units(units: dict[str, RegressionSums], min_spots: float) -> GroupExpression:
    """Average the separate estimates of the `units` that have enough of a type, with the variance between them."""
    unit_means = {
        name: ((sums.inverse_gram @ sums.products).astype(np.float32), sums.has_enough(min_spots))
        for name, sums in units.items()
    }
    n_units = np.sum([is_used for _, is_used in unit_means.values()], axis=0)
    divisors = np.maximum(n_units, 1)
    means = sum(values * (is_used / divisors)[:, None] for values, is_used in unit_means.values())
    squares = sum((values - means) ** 2 * is_used[:, None] for values, is_used in unit_means.values())
    variances = squares / (divisors * np.maximum(n_units - 1, 1))[:, None]
    scales = sum(np.diag(units[name].inverse_gram) * is_used for name, (_, is_used) in unit_means.items())
    gram = np.sum([sums.gram for sums in units.values()], axis=0)
    statistics = np.asarray(means), variances, n_units - 1.0, scales / divisors**2
    return GroupExpression(*statistics, gram, n_units >= MIN_REPLICATES, unit_means)
