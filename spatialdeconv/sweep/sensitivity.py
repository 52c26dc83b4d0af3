"""The shift of each variant's proportions from the baseline, and the sensitivity verdict of each type."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

SHIFT_THRESHOLD = 0.2
RESIDUAL_CHANGE_THRESHOLD = 0.02
_ASSUMPTIONS = ("prior", "reference", "corrections")
_SHIFT_DENOMINATOR_OFFSET = 0.01  # added to the mean proportion, so that doubling a very rare type is a small shift


class SensitivityAccumulator:
    """Streaming comparison of variants with a baseline, in memory that is independent of the variant count.

    Parameters
    ----------
    baseline
        Proportions of shape (n_spots, n_types), with a column, possibly of zeros, for every type of any variant.
    residuals
        Shape (n_spots,): deviance or residual sum of squares of the baseline's independent fit.
    """

    def __init__(self, baseline: np.ndarray, residuals: np.ndarray) -> None:
        self.has_estimate = ~np.isnan(baseline[:, 0])
        self._baseline, self._residuals = np.nan_to_num(baseline), np.nan_to_num(residuals)
        self.dominant_indices = self._baseline.argmax(axis=1)
        self._minimum, self._maximum = baseline.copy(), baseline.copy()
        self._n_agreeing, self._n_compared = np.zeros((2, len(baseline)))

    def add_variant(
        self, proportions: np.ndarray, residuals: np.ndarray, type_mask: np.ndarray
    ) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        """Update the per-spot statistics, and compare one variant with the baseline.

        Parameters
        ----------
        proportions, residuals
            As for the baseline.
        type_mask
            Shape (n_types,): the types in the variant's reference. The others get a NaN shift.

        Returns
        -------
        statistics
            `distance`, the mean total variation distance per spot, and `dominant_agreement`.
        type_statistics
            Arrays of shape (n_types,): `mean_share`; `shift`, the mean absolute change over the mean proportion;
            and `residual_change`, the relative change of the residuals weighted by the type's absolute change.
        """
        is_comparable = self.has_estimate & ~np.isnan(proportions[:, 0])
        proportions = np.where(is_comparable[:, None], proportions, self._baseline)
        np.minimum(self._minimum, proportions, out=self._minimum, where=type_mask)
        np.maximum(self._maximum, proportions, out=self._maximum, where=type_mask)
        is_agreeing = is_comparable & (proportions.argmax(axis=1) == self.dominant_indices)
        self._n_agreeing += is_agreeing
        self._n_compared += is_comparable & type_mask[self.dominant_indices]

        changes = np.abs(proportions - self._baseline)
        n_spots = max(self.has_estimate.sum(), 1)
        variant_mean, baseline_mean, mean_change = (
            values.sum(axis=0, dtype=float) / n_spots for values in (proportions, self._baseline, changes)
        )
        shift = mean_change / ((variant_mean + baseline_mean) / 2 + _SHIFT_DENOMINATOR_OFFSET)
        old_residual, new_residual = np.array([self._residuals, np.nan_to_num(residuals)], np.float32) @ changes
        residual_scale = np.maximum(old_residual, new_residual) + 1e-6 * mean_change + 1e-300
        statistics = {"distance": mean_change.sum() / 2, "dominant_agreement": is_agreeing.sum() / n_spots}
        return statistics, {
            "mean_share": variant_mean,
            "shift": np.where(type_mask, shift, np.nan),
            "residual_change": np.where(type_mask, (new_residual - old_residual) / residual_scale, np.nan),
        }

    def compute_ranges(self) -> np.ndarray:
        """Return the maximum minus the minimum proportion across the variants, of shape (n_spots, n_types)."""
        return self._maximum - self._minimum

    def compute_dominant_stability(self) -> np.ndarray:
        """Return the fraction of variants with the baseline's dominant type, of shape (n_spots,)."""
        return self._n_agreeing / np.where(self._n_compared > 0, self._n_compared, np.nan)


def assign_verdicts(changes: pd.DataFrame, types: Sequence[str]) -> pd.DataFrame:
    """Classify the sensitivity of each of `types`.

    `changes` has one row per variant and type, with the columns `variant`, `type`, `shift`, `residual_change` and
    `assumption`. Only rows whose `assumption` is "prior", "reference" or "corrections" affect a verdict.
    """
    rows = []
    for name in types:
        type_changes = changes[(changes["type"] == name) & changes["shift"].notna()]
        type_changes = type_changes.sort_values("shift", ascending=False)
        by_assumption = {value: type_changes[type_changes["assumption"] == value] for value in _ASSUMPTIONS}
        prior, reference, corrections = by_assumption.values()
        shifted = reference[reference["shift"] > SHIFT_THRESHOLD]
        variants_by_verdict = {
            "weakly_identified": shifted[shifted["residual_change"].abs() < RESIDUAL_CHANGE_THRESHOLD],
            "dependent_on_reference": shifted,
            "sensitive_to_prior": prior[prior["shift"] > SHIFT_THRESHOLD],
            "dependent_on_corrections": corrections[corrections["shift"] > SHIFT_THRESHOLD],
        }
        verdict = next((verdict for verdict, variants in variants_by_verdict.items() if len(variants)), "robust")
        evidence = "" if verdict == "robust" else variants_by_verdict[verdict]["variant"].iloc[0]
        max_shifts = {f"{value}_shift": variants["shift"].max() for value, variants in by_assumption.items()}
        rows.append({"type": name, "verdict": verdict, "evidence": evidence} | max_shifts)
    return pd.DataFrame(rows)
