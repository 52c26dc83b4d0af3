"""Two statistics of the difference between a slide and its reference. Every correction vanishes with them."""

from dataclasses import dataclass

import numpy as np

SHIFT_HALF_SATURATION = 0.08
VARIATION_HALF_SATURATION = 0.015
VARIATION_IN_TOTALS = 0.1  # the fraction of the variation between spots that persists in a slide's gene totals


@dataclass(frozen=True)
class ReferenceMismatch:
    """The mismatch statistics, and the weights in [0, 1] that are derived from them."""

    shift: float = 0.0  # the standard deviation over genes of log(slide total / fitted total), net of sampling noise
    variation: float = 0.0  # the squared coefficient of variation between spots, net of Poisson noise

    @property
    def shift_activation(self) -> float:
        """Near 1 if the reference is inexact."""
        return _evaluate_hill_function(self.shift, SHIFT_HALF_SATURATION)

    @property
    def variation_activation(self) -> float:
        """Near 1 if the counts are overdispersed after platform correction."""
        return _evaluate_hill_function(self.variation, VARIATION_HALF_SATURATION)

    @property
    def shrinkage_weight(self) -> float:
        """Near 1 if the reference is inexact in a way that platform factors do not correct."""
        return self.shift_activation * self.variation_activation

    @property
    def correction_weight(self) -> float:
        """The exponent of every correction: the fraction of the shift that variation between cells does not explain."""
        return self.shift_activation * self.shift**2 / (self.shift**2 + VARIATION_IN_TOTALS * self.variation + 1e-12)


def _evaluate_hill_function(value: float, half_saturation: float) -> float:
    """Evaluate the Hill function with the coefficient 4."""
    return value**4 / (value**4 + half_saturation**4)


def estimate_shift(totals: np.ndarray, expected: np.ndarray, noise_variance: np.ndarray, weights: np.ndarray) -> float:
    """Estimate the standard deviation of log(totals / expected) over genes, net of `noise_variance`.

    All arguments have the shape (n_genes,). Genes are averaged with `weights` times the root of `expected`.
    """
    log_ratios, weights = np.log((totals + 1) / (expected + 1)), weights * np.sqrt(expected) + 1e-300
    squared_deviations = (log_ratios - np.average(log_ratios, weights=weights)) ** 2
    return float(np.sqrt(max(np.average(squared_deviations - noise_variance, weights=weights), 0)))
