"""Intervals, p-values and q-values from estimates with standard errors, and errors from independent units."""

from dataclasses import dataclass

import numpy as np

CONFIDENCE_LEVEL = 0.95
FDR_THRESHOLD = 0.05
MIN_UNITS = 2
MIN_RECOMMENDED_UNITS = 3
_MIN_STANDARD_ERROR = 1e-9  # a constant column then has a p-value of 1, not 0 / 0


@dataclass(frozen=True)
class StudentEstimate:
    """Estimates whose errors follow t distributions. Each array has one shape, and NaN marks an unknown error."""

    values: np.ndarray
    standard_errors: np.ndarray
    degrees_of_freedom: np.ndarray

    def add_known_errors(self, errors: np.ndarray) -> StudentEstimate:
        """Add an independent error with the known standard deviations `errors`, by Satterthwaite's approximation."""
        own_errors = np.maximum(self.standard_errors, _MIN_STANDARD_ERROR)
        totals = np.hypot(own_errors, errors)
        return StudentEstimate(self.values, totals, self.degrees_of_freedom * (totals / own_errors) ** 4)

    def compute_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bounds at CONFIDENCE_LEVEL."""
        from scipy.special import stdtrit

        half_widths = stdtrit(self.degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2) * self.standard_errors
        return self.values - half_widths, self.values + half_widths

    def compute_p_values(self, margin: float = 0) -> np.ndarray:
        """Test the null hypothesis |value| <= `margin`, which for a margin of 0 is the two-sided t-test."""
        from scipy.special import stdtr

        magnitudes, errors = np.abs(self.values), np.maximum(self.standard_errors, _MIN_STANDARD_ERROR)
        tails = (stdtr(self.degrees_of_freedom, (shift - magnitudes) / errors) for shift in (margin, -margin))
        return np.add(*tails)


def estimate_unit_mean(values: np.ndarray) -> StudentEstimate:
    """Average `values`, shape (n_units, n_columns), over the units that are not NaN in each column."""
    n_units = np.isfinite(values).sum(axis=0)
    means = np.nansum(values, axis=0) / np.where(n_units > 0, n_units, np.nan)
    degrees_of_freedom = np.where(n_units >= MIN_UNITS, n_units - 1, np.nan)
    variances = np.nansum((values - means) ** 2, axis=0) / degrees_of_freedom
    return StudentEstimate(means, np.sqrt(variances / n_units), degrees_of_freedom)


def estimate_unpaired_errors(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the standard errors and degrees of freedom of a difference between means of (n_units, n_columns) arrays.

    This is Welch's test, with the pooled standard error as a floor. Proportions are skewed, so a small group often
    misses its own upper tail, and Welch's test alone then rejects too often.
    """
    if min(len(first), len(second)) < MIN_UNITS:
        missing = np.full(first.shape[1], np.nan)
        return missing, missing
    sizes = np.array([[len(first)], [len(second)]])
    variances = np.maximum([first.var(axis=0, ddof=1), second.var(axis=0, ddof=1)], _MIN_STANDARD_ERROR**2)
    welch = (variances / sizes).sum(axis=0)
    pooled = ((sizes - 1) * variances).sum(axis=0) / (sizes.sum() - 2) * (1 / sizes).sum()
    return np.sqrt(np.maximum(welch, pooled)), welch**2 / ((variances / sizes) ** 2 / (sizes - 1)).sum(axis=0)


def compute_q_values(p_values: np.ndarray) -> np.ndarray:
    """Return the Benjamini-Hochberg adjustment of the entries of `p_values` that are not NaN."""
    from scipy.stats import false_discovery_control

    q_values, is_tested = np.full(len(p_values), np.nan), np.isfinite(p_values)
    q_values[is_tested] = false_discovery_control(np.minimum(p_values[is_tested], 1))
    return q_values
