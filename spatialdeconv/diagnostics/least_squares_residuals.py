"""Residuals of least squares, on the values as given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import ClassVar

import numpy as np
import scipy.sparse as sp

from spatialdeconv.config.analysis import ResidualSettings
from spatialdeconv.diagnostics import base
from spatialdeconv.diagnostics.identifiability import ProfileIdentifiability
from spatialdeconv.diagnostics.mixture_projection import EPSILON, project_least_squares
from spatialdeconv.diagnostics.sampling import find_top_k_indices
from spatialdeconv.fit.least_squares import fit_least_squares

_MAX_SAMPLE_SPOTS = 2000
_MAX_SAMPLE_GENES = 1000
_SINGULAR_VALUE_THRESHOLD = 1.5  # times the Marchenko-Pastur edge, the largest singular value of pure noise
_PROGRAM_SPOT_FRACTION = 0.02
_MIN_RELATIVE_RESIDUAL = 0.1  # of a program, after projection onto the other profiles
_CANCELLATION_TOLERANCE = 1e-14


@dataclass
class LeastSquaresResidualModel:
    """The `ResidualModel` of least squares. It streams the slide instead of holding it in memory."""

    spot_statistic: ClassVar[str] = "rss"
    gene_statistic: ClassVar[str] = "weighted_rss"
    residual_column: ClassVar[str] = "weighted_residual"
    identifiability_class: ClassVar[type[ProfileIdentifiability]] = ProfileIdentifiability

    iter_blocks: Callable[[], Iterator[sp.csr_array]]  # all rows of the slide, on the shared genes
    profiles: np.ndarray  # (n_genes, n_types)
    weights: np.ndarray  # (n_genes,)
    proportions: np.ndarray
    shuffled_rows: np.ndarray
    settings: ResidualSettings

    def compute_diagnostics(self) -> base.ResidualDiagnostics:
        """Compute the statistics, outlier flags and programs, from the expansion |y - Bp|² = y·y - (2y - Bp)·Bp."""
        profiles, (n_spots, n_types) = self.profiles, self.proportions.shape
        rss, weighted_rss, squared_norms, totals = np.full((4, n_spots), np.nan)
        observed, gene_squares = np.zeros((2, len(profiles)))
        cross_products, type_products, type_sums = np.zeros(profiles.shape), np.zeros((n_types,) * 2), np.zeros(n_types)
        for span, block in self._iter_block_spans():
            rows = span.start + np.flatnonzero(np.isfinite(block.sum(axis=1) + self.proportions[span, 0]))
            y, p = block[rows - span.start], self.proportions[rows]
            squares = y.multiply(y)
            for spot_sums, weights in ((rss, np.ones(len(profiles))), (weighted_rss, self.weights)):
                weighted_profiles = profiles * weights[:, None]
                explained = ((2 * y @ weighted_profiles - p @ (profiles.T @ weighted_profiles)) * p).sum(axis=1)
                spot_sums[rows] = _subtract_explained(squares @ weights, explained)
            squared_norms[rows], totals[rows] = squares @ self.weights, y.sum(axis=1)
            observed, gene_squares = observed + y.sum(axis=0), gene_squares + squares.sum(axis=0)
            cross_products += y.T @ p
            type_products, type_sums = type_products + p.T @ p, type_sums + p.sum(axis=0)
        explained = ((2 * cross_products - profiles @ type_products) * profiles).sum(axis=1)
        gene_rss, expected = _subtract_explained(gene_squares, explained), profiles @ type_sums
        rows = self.shuffled_rows[~np.isnan(rss[self.shuffled_rows])]
        scores = np.sqrt(weighted_rss / np.maximum(squared_norms, weighted_rss).clip(EPSILON**2))
        spot_columns = {"mismatch": scores, "flagged": self._detect_outliers(weighted_rss, squared_norms, rows)}
        spot_columns |= {"rss": rss, "weighted_rss": weighted_rss, "total_counts": totals}
        residual = (observed - expected) / max(np.isfinite(rss).sum(), 1)
        gene_columns = {"observed": observed, "expected": expected, "residual": residual}
        gene_columns["weighted_residual"] = residual * np.sqrt(self.weights)
        gene_columns |= {"rss": gene_rss, "weighted_rss": gene_rss * self.weights}
        degrees_of_freedom = max(np.count_nonzero(self.weights) - n_types + 1, 1)
        variance = float(np.median(weighted_rss[rows]) / degrees_of_freedom) if len(rows) else 0.0
        should_search = len(rows) >= base.MIN_DIAGNOSTIC_SPOTS and self.settings.programs > 0
        programs = self._estimate_programs(gene_columns["weighted_rss"], rows) if should_search else None
        programs = programs or base.ResidualPrograms.create_empty(n_spots, *profiles.shape)
        metadata = {"residual_variance": variance, "looked_for_programs": should_search}
        return base.ResidualDiagnostics(spot_columns, gene_columns, programs, variance, metadata)

    def compute_dense_residuals(self, rows: np.ndarray, genes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return values, fitted values and weighted residuals, each of shape (len(rows), len(genes))."""
        observed, expected = self._read_rows(rows)[:, genes].toarray(), self.proportions[rows] @ self.profiles[genes].T
        return observed, expected, (observed - expected) * np.sqrt(self.weights[genes])

    def compute_group_sums(self, codes: np.ndarray, n_groups: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sums of the values and of the fitted values of each group, shape (n_groups, n_genes)."""
        rows = np.flatnonzero(codes >= 0)
        membership = sp.csc_array((np.ones(len(rows)), (codes[rows], rows)), shape=(n_groups, len(codes)))
        observed = sum((membership[:, span] @ block).toarray() for span, block in self._iter_block_spans())
        return np.asarray(observed), membership @ self.proportions @ self.profiles.T

    def standardize_differences(self, observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Return the difference times the square root of the gene weight."""
        return (observed - expected) * np.sqrt(self.weights)

    def _iter_block_spans(self) -> Iterator[tuple[slice, sp.csr_array]]:
        """Yield each block with its row range."""
        start = 0
        for block in self.iter_blocks():
            yield slice(start, start + block.shape[0]), block
            start += block.shape[0]

    def _read_rows(self, rows: np.ndarray) -> sp.csr_array:
        """Collect the ascending `rows` in one pass over the slide."""
        spans = self._iter_block_spans()
        subsets = [block[rows[(rows >= span.start) & (rows < span.stop)] - span.start] for span, block in spans]
        return sp.csr_array(sp.vstack(subsets))

    def _detect_outliers(self, rss: np.ndarray, squared_norms: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Flag spots whose RSS is extreme among `rows` of similar norm, after the Wilson-Hilferty cube root."""
        if len(rows) < base.MIN_DIAGNOSTIC_SPOTS:
            return np.zeros(len(rss), bool)
        cube_roots = np.cbrt(rss)
        bins = np.array_split(rows[np.argsort(squared_norms[rows], kind="stable")], np.clip(len(rows) // 200, 1, 20))
        lower, median = np.array([np.quantile(cube_roots[bin_rows], [0.16, 0.5]) for bin_rows in bins]).T
        bin_thresholds = median + 2 * NormalDist().inv_cdf(1 - self.settings.flag_rate) * (median - lower)
        bin_norms = [np.median(squared_norms[bin_rows]) for bin_rows in bins]
        extrapolation = np.cbrt(np.maximum(squared_norms / max(bin_norms[-1], EPSILON), 1))
        thresholds = np.interp(squared_norms, bin_norms, bin_thresholds) * extrapolation
        return (cube_roots > thresholds) & (rss > 1e-6 * squared_norms)

    def _estimate_programs(self, gene_rss: np.ndarray, shuffled_rows: np.ndarray) -> base.ResidualPrograms | None:
        """Add the mean of the top spots on the first residual principal component, while that exceeds the noise."""
        rows, weights = np.sort(shuffled_rows[:_MAX_SAMPLE_SPOTS]), self.weights
        genes = np.sort(find_top_k_indices(gene_rss, min(_MAX_SAMPLE_GENES, int(np.count_nonzero(gene_rss)))))
        if len(genes) < 2:
            return None
        sample, profiles, n_types = self._read_rows(rows), self.profiles, self.profiles.shape[1]
        observed, sample_fit = sample[:, genes].toarray(), fit_least_squares([sample], profiles, weights).proportions
        for _ in range(self.settings.programs):
            scores = _compute_leading_component(observed - np.nan_to_num(sample_fit) @ profiles[genes].T)
            if scores is None:
                break
            top_rows = find_top_k_indices(scores, max(int(_PROGRAM_SPOT_FRACTION * len(rows)), 3))
            candidate = sample[top_rows].mean(axis=0)[:, None]
            residual = candidate - profiles @ project_least_squares(candidate, profiles, weights)
            if not weights @ residual**2 > _MIN_RELATIVE_RESIDUAL**2 * (weights @ candidate**2):
                break
            profiles = np.column_stack([profiles, candidate])
            sample_fit = fit_least_squares([sample], profiles, weights).proportions
        if (programs := profiles[:, n_types:]).shape[1] == 0:
            return None
        mixtures = self.profiles @ project_least_squares(programs, self.profiles, weights)
        fits = [fit_least_squares([block], profiles, weights).proportions[:, n_types:] for block in self.iter_blocks()]
        attribution = base.attribute_programs_to_types(self.proportions[rows], sample_fit)
        return base.ResidualPrograms(programs, mixtures, programs, attribution, np.concatenate(fits, dtype=np.float32))


def _subtract_explained(total: np.ndarray, explained: np.ndarray) -> np.ndarray:
    """Return the residual sum of squares, or 0 where it is within rounding error of an exact fit."""
    return np.where(total - explained > _CANCELLATION_TOLERANCE * total, total - explained, 0.0)


def _compute_leading_component(residuals: np.ndarray) -> np.ndarray | None:
    """Return the spot scores of the first principal component, with positive skew, or None if it is within noise."""
    scaled = residuals / (np.sqrt(np.mean(residuals**2, axis=0)) + EPSILON)
    scaled /= np.sqrt(np.mean(scaled**2, axis=1, keepdims=True)) + EPSILON
    eigenvalues, eigenvectors = np.linalg.eigh(scaled.T @ scaled)
    if eigenvalues[-1] < (_SINGULAR_VALUE_THRESHOLD * np.sqrt(scaled.shape).sum()) ** 2:
        return None
    scores = scaled @ eigenvectors[:, -1]
    return scores * np.sign(np.sum(scores**3))
