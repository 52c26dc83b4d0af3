"""The per-spot `mismatch` score of the count model, and its calibration by parametric bootstrap."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse as sp

from spatialdeconv.diagnostics import mixture_projection as projection
from spatialdeconv.diagnostics.mixture_projection import EPSILON, compute_kl_divergence, fit_mixture_weights
from spatialdeconv.diagnostics.residual_sums import ResidualSums, compute_residual_sums
from spatialdeconv.diagnostics.sampling import find_top_k_indices
from spatialdeconv.fit.sufficient_statistics import compute_sufficient_statistics
from spatialdeconv.numerics.sparse_counts import SparseCounts

PATTERN_FIT_TOLERANCE = 0.2  # early stopping distributes a spot over similar patterns, which reduces the variance
_ENTROPY_OFFSET = 0.3  # the novelty weight of a pattern that projects onto a single type
_OUTLIER_WEIGHT = 0.2
_FENCE_IQR_MULTIPLE = 3.0
_THRESHOLD_MARGIN = 0.03  # for errors in the reference, which are not simulated
_TAIL_INFLATION = 1.5  # the patterns are fitted to the real spots, whose scores therefore vary more than simulated ones
_DEPTH_GRID_RATIO = 3.0
_MAX_SIMULATED_DEPTH = 3000  # sampling noise is negligible above this total count
_EXPECTED_TAIL_DRAWS = 4  # draws per depth, times the false-positive rate


def compute_shrunken_excess_chi2(sums: ResidualSums, counts: SparseCounts) -> np.ndarray:
    """Return each spot's misfit: log(1 + excess χ²), shrunk for its sampling variance of about 2 n_genes / total²."""
    return np.log1p(sums.excess_chi2) * counts.spot_totals**2 / (counts.spot_totals**2 + 2 * counts.n_genes)


@dataclass(frozen=True)
class MismatchScorer:
    """Computes the pattern term and the outlier term of the uncalibrated score."""

    pattern_profiles: np.ndarray  # (n_genes, n_patterns)
    novelty: np.ndarray  # (n_patterns,)
    outlier_fence: float  # Tukey's outer fence of the spot misfits

    @classmethod
    def from_patterns(cls, pattern_profiles: np.ndarray, reference_profiles: np.ndarray, misfits: np.ndarray) -> Self:
        """Set each pattern's novelty to its KL divergence from the closest mixture, weighted by that mixture's entropy.

        A state of a known type diverges but projects onto that type. A missing type projects onto several types.
        `reference_profiles` are uncorrected, and `misfits` are those of a sample of spots.
        """
        coefficients = projection.project_poisson(pattern_profiles, reference_profiles)
        divergence = compute_kl_divergence(pattern_profiles, reference_profiles @ coefficients)
        entropy = -(coefficients * np.log(coefficients + EPSILON)).sum(axis=0)
        lower_quartile, upper_quartile = np.quantile(misfits, [0.25, 0.75])
        outlier_fence = float(upper_quartile + _FENCE_IQR_MULTIPLE * (upper_quartile - lower_quartile))
        return cls(pattern_profiles, divergence * (_ENTROPY_OFFSET + entropy), outlier_fence)

    def compute_pattern_term(self, pattern_proportions: np.ndarray) -> np.ndarray:
        """Return each spot's root mean square novelty under `pattern_proportions`, shape (n_spots, n_patterns)."""
        return np.sqrt(pattern_proportions @ self.novelty**2)

    def compute_outlier_term(self, misfits: np.ndarray) -> np.ndarray:
        """Return the weighted excess of `misfits` over the fence. Smaller misfits are cell-to-cell variation."""
        return _OUTLIER_WEIGHT * np.maximum(misfits - self.outlier_fence, 0)

    def simulate_null_scores(
        self, sample: SparseCounts, profiles: np.ndarray, depths: np.ndarray, flag_rate: float, seed: int
    ) -> np.ndarray:
        """Score true mixtures of `profiles` with the compositions and the overdispersion of `sample`.

        The result has shape (len(depths), n_draws), with enough draws to estimate the quantile 1 - `flag_rate`.
        """
        n_draws = max(int(_EXPECTED_TAIL_DRAWS / flag_rate), 200)
        sample = sample.slice_spots(0, n_draws)
        proportions = fit_mixture_weights(sample, profiles)
        overdispersion = _estimate_overdispersion(sample, profiles, proportions)
        proportions = np.resize(proportions[proportions.any(axis=1)], (n_draws, proportions.shape[1]))
        proportions = np.tile(proportions, (len(depths), 1))
        counts = simulate_spots(profiles, proportions, np.repeat(depths.astype(int), n_draws), overdispersion, seed)
        misfits = compute_shrunken_excess_chi2(compute_residual_sums(counts, profiles, proportions), counts)
        pattern_proportions = fit_mixture_weights(counts, self.pattern_profiles, tolerance=PATTERN_FIT_TOLERANCE)
        scores = self.compute_pattern_term(pattern_proportions) + self.compute_outlier_term(misfits)
        return scores.reshape(len(depths), n_draws)


def build_depth_grid(spot_totals: np.ndarray) -> np.ndarray:
    """Return geometrically spaced total counts that span `spot_totals`, up to _MAX_SIMULATED_DEPTH."""
    minimum, maximum = np.clip([spot_totals.min(), spot_totals.max()], 1, _MAX_SIMULATED_DEPTH)
    n_depths = int(np.ceil(np.log(maximum / minimum) / np.log(_DEPTH_GRID_RATIO))) + 1
    return np.unique(np.rint(np.geomspace(minimum, maximum, n_depths)))


def calibrate_scores(
    raw_scores: np.ndarray, spot_totals: np.ndarray, null_scores: np.ndarray, depths: np.ndarray, flag_rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the depth-corrected scores and the flags, shape (n_spots,), given `null_scores` for each of `depths`."""
    # The threshold uses half the nominal rate, to allow for Monte Carlo error.
    median, tail = np.quantile(null_scores, [0.5, 1 - flag_rate / 2], axis=1, method="higher")
    log_totals, log_depths = np.log(np.maximum(spot_totals, 1)), np.log(depths)
    thresholds = np.interp(log_totals, log_depths, median + _TAIL_INFLATION * (tail - median) + _THRESHOLD_MARGIN)
    return np.maximum(raw_scores - np.interp(log_totals, log_depths, median - median[-1]), 0), raw_scores > thresholds


def simulate_spots(
    profiles: np.ndarray, proportions: np.ndarray, depths: np.ndarray, overdispersion: float, seed: int
) -> SparseCounts:
    """Draw `depths[i]` counts from `proportions[i]`, with gamma noise of variance `overdispersion` on each rate."""
    rng, n_genes, type_profiles = np.random.default_rng(seed), len(profiles), np.ascontiguousarray(profiles.T)
    noise, genes = rng.gamma(1 / overdispersion, overdispersion, 50 * n_genes) + 1e-9, []
    for mixture, depth, offset in zip(proportions, depths, rng.integers(49 * n_genes, size=len(depths)), strict=True):
        cumulative_rates = np.cumsum(mixture @ type_profiles * noise[offset : offset + n_genes])
        genes.append(np.searchsorted(cumulative_rates[:-1], np.sort(rng.random(depth)) * cumulative_rates[-1]))
    csr_arrays = np.ones(depths.sum(), np.float32), np.concatenate(genes), np.append(0, np.cumsum(depths))
    return SparseCounts.from_matrix(sp.csr_array(csr_arrays, shape=(len(depths), n_genes)))


def _estimate_overdispersion(counts: SparseCounts, profiles: np.ndarray, proportions: np.ndarray) -> float:
    """Estimate α in the variance μ + α μ², as the median over the most abundant fifth of the genes."""
    statistics = compute_sufficient_statistics(counts, profiles, (proportions + 1e-6) * counts.spot_totals[:, None])
    genes = find_top_k_indices(counts.compute_gene_totals(), max(counts.n_genes // 5, 1))
    return float(np.clip(np.median(statistics.excess_variance[genes] / statistics.expected_squares[genes]), 1e-6, 5))
