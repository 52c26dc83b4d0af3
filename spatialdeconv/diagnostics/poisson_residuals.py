"""Residuals of the count model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from spatialdeconv.config.analysis import ResidualSettings
from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.diagnostics import base, mismatch_score
from spatialdeconv.diagnostics import mixture_projection as projection
from spatialdeconv.diagnostics.expression_patterns import estimate_patterns, select_gene_panel
from spatialdeconv.diagnostics.identifiability import PoissonIdentifiability, ProfileIdentifiability
from spatialdeconv.diagnostics.mismatch_score import compute_shrunken_excess_chi2
from spatialdeconv.diagnostics.mixture_projection import COARSE_TOLERANCE, fit_mixture_weights
from spatialdeconv.diagnostics.residual_programs import estimate_programs
from spatialdeconv.diagnostics.residual_sums import BACKGROUND_FRACTION, ResidualSums, compute_residual_sums
from spatialdeconv.diagnostics.sampling import pool_patches
from spatialdeconv.fit.maximum_likelihood import fit_spots
from spatialdeconv.fit.reference_profiles import ReferenceProfiles, normalize_columns
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts

_SAMPLE_ENTRIES = 1_500_000
_SPOT_OVERHEAD_ENTRIES = 60  # the fixed cost of a spot, in nonzero counts
_MIN_SAMPLE_SPOTS = 1000
_TARGET_PATCH_COUNTS = 200
_CHUNK_ROWS = 100_000
_SMALL_SLIDE_FLAG_THRESHOLD = 1.0
_REFIT_MISFIT_THRESHOLD = 0.2


@dataclass
class PoissonResidualModel:
    """The `ResidualModel` of the count model."""

    spot_statistic: ClassVar[str] = "pearson"
    gene_statistic: ClassVar[str] = "pearson"
    residual_column: ClassVar[str] = "pearson"
    identifiability_class: ClassVar[type[ProfileIdentifiability]] = PoissonIdentifiability

    counts: SparseCounts
    model: CountModel  # with the corrections of the fit
    proportions: np.ndarray
    reference: ReferenceProfiles  # uncorrected
    shuffled_rows: np.ndarray
    settings: ResidualSettings
    seed: int
    graph: Graph | None = None  # for pooling low-depth spots
    platform_factors: np.ndarray | None = None  # (n_genes,), applied by the fit
    overdispersion: float = 0.0  # ρ of the Dirichlet-multinomial distribution: the variance is μ (1 + ρ (total - 1))

    def compute_diagnostics(self) -> base.ResidualDiagnostics:
        """Estimate the overdispersion, and compute the statistics, mismatch scores and programs."""
        counts, totals, rows = self.counts, self.counts.spot_totals, self.shuffled_rows
        sums = compute_residual_sums(counts, self.model.profiles, self.proportions)
        pearson = sums.pearson / max(counts.n_genes - 1, 1)
        self.overdispersion = float(np.clip(np.median((pearson[rows] - 1) / np.maximum(totals[rows] - 1, 1)), 0, 1))
        inflation, smoothed = self._compute_inflation(totals), projection.smooth_profiles(self.reference.proportions)
        if len(rows) >= base.MIN_DIAGNOSTIC_SPOTS:
            scores, flags, programs = self._analyze_patterns(smoothed, *self._compute_misfits(sums))
        else:
            scores = compute_shrunken_excess_chi2(compute_residual_sums(counts, smoothed, self.proportions), counts)
            flags, programs = scores > _SMALL_SLIDE_FLAG_THRESHOLD, None
        spot_columns = {"mismatch": scores, "flagged": flags, "rss": sums.rss, "deviance": sums.deviance}
        spot_columns |= {"pearson": pearson / inflation, "total_counts": totals}
        is_usable, expected = ~np.isnan(sums.rss), self.model.profiles @ sums.type_counts
        uncorrected = self.reference.proportions @ sums.type_counts
        gene_columns = {
            "observed": sums.observed,
            "expected": expected,
            "residual": (sums.observed - expected) / is_usable.sum(),
            "rss": sums.gene_rss,
            "pearson": sums.gene_pearson / inflation[is_usable].sum(),
            "log2_ratio": np.log2((sums.observed + 1) / (expected + 1)),
            "log2_ratio_to_reference": np.log2((sums.observed + 1) / (uncorrected + 1)),
            "platform_factor": np.ones(counts.n_genes) if self.platform_factors is None else self.platform_factors,
        }
        metadata = {"overdispersion": self.overdispersion, "median_counts": float(np.median(totals[rows]))}
        metadata["looked_for_programs"] = len(rows) >= base.MIN_DIAGNOSTIC_SPOTS and self.settings.programs > 0
        programs = programs or base.ResidualPrograms.create_empty(counts.n_spots, *self.model.profiles.shape)
        return base.ResidualDiagnostics(spot_columns, gene_columns, programs, 1 / metadata["median_counts"], metadata)

    def compute_dense_residuals(self, rows: np.ndarray, genes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return counts, expected counts and Pearson residuals, each of shape (len(rows), len(genes))."""
        totals = self.counts.spot_totals[rows, None]
        observed = self.counts.select_spots(rows).select_genes(genes).to_scipy().toarray()
        expected = totals * self.proportions[rows] @ self.model.profiles[genes].T
        mean = expected + totals * (BACKGROUND_FRACTION / self.counts.n_genes)
        variance = mean * self._compute_inflation(totals) + projection.EPSILON
        return observed, expected, (observed - mean) / np.sqrt(variance)

    def compute_group_sums(self, codes: np.ndarray, n_groups: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the observed and expected counts of each group, shape (n_groups, n_genes)."""
        observed, expected = np.zeros((2, n_groups, self.counts.n_genes))
        for group in range(n_groups):
            for rows in _iter_row_chunks(codes == group):
                observed[group] += self.counts.select_spots(rows).compute_gene_totals()
                expected[group] += self.model.profiles @ (self.counts.spot_totals[rows] @ self.proportions[rows])
        return observed, expected

    def standardize_differences(self, observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Return the difference after the variance-stabilizing transformation 2√y."""
        return 2 * (np.sqrt(observed) - np.sqrt(expected))

    def _compute_inflation(self, spot_totals: np.ndarray) -> np.ndarray:
        """Return the variance-to-mean ratio at these total counts."""
        return 1 + self.overdispersion * np.maximum(spot_totals - 1, 0)

    def _compute_misfits(self, sums: ResidualSums) -> tuple[np.ndarray, np.ndarray]:
        """Return each spot's misfit at its MLE, and the log-likelihood loss of `proportions` in nats per molecule.

        The loss is due to smoothing or to another tool. It excludes three standard deviations of its null distribution.
        """
        misfits, losses = compute_shrunken_excess_chi2(sums, self.counts), np.zeros(self.counts.n_spots)
        null_deviance = self.model.n_types + 3 * np.sqrt(2 * self.model.n_types)
        for rows in _iter_row_chunks(misfits > _REFIT_MISFIT_THRESHOLD):
            chunk = self.counts.select_spots(rows)
            refitted = fit_spots(chunk, self.model, self.proportions[rows], tolerance=COARSE_TOLERANCE).proportions
            refit_sums = compute_residual_sums(chunk, self.model.profiles, refitted)
            misfits[rows] = np.fmin(misfits[rows], compute_shrunken_excess_chi2(refit_sums, chunk))
            excess_deviance = sums.deviance[rows] - refit_sums.deviance - null_deviance
            losses[rows] = np.fmax(excess_deviance, 0) / (2 * chunk.spot_totals)
        return misfits, losses

    def _draw_sample(self) -> tuple[np.ndarray, SparseCounts]:
        """Return sampled rows and their counts, pooled with neighboring spots if the depth is low."""
        counts, rows = self.counts, self.shuffled_rows
        patch_size = 1 if self.graph is None else int(_TARGET_PATCH_COUNTS / np.median(counts.spot_totals[rows]))
        patch_size = max(min(patch_size, counts.n_spots // _MIN_SAMPLE_SPOTS), 1)
        patch_entries = patch_size * np.diff(counts.indptr)[rows].mean() + _SPOT_OVERHEAD_ENTRIES
        rows = rows[: min(max(int(_SAMPLE_ENTRIES / patch_entries), _MIN_SAMPLE_SPOTS), counts.n_spots // patch_size)]
        if self.graph is None or patch_size == 1:
            return rows, counts.select_spots(rows)
        return rows, pool_patches(counts, self.graph, rows, patch_size)

    def _analyze_patterns(
        self, reference: np.ndarray, misfits: np.ndarray, losses: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, base.ResidualPrograms | None]:
        """Compare the slide's patterns with the `reference` profiles, and return the scores, flags and programs."""
        counts, n_types, flag_rate = self.counts, self.model.n_types, self.settings.flag_rate
        rows, full_sample = self._draw_sample()
        panel = select_gene_panel(full_sample)
        sample, panel_reference = full_sample.select_genes(panel), normalize_columns(reference[panel])
        patterns = estimate_patterns(sample, n_types, misfits[rows])
        type_noise = (panel_reference * self.reference.relative_variance[panel]).sum(axis=0)
        panel_model = estimate_programs(sample, patterns, panel_reference, type_noise, self.settings.programs)

        scorer = mismatch_score.MismatchScorer.from_patterns(patterns.profiles, panel_reference, misfits[rows])
        padded_patterns = np.zeros((counts.n_genes, len(scorer.novelty)))
        padded_patterns[panel] = patterns.profiles
        pattern_fits = self._iter_panel_fits(padded_patterns, panel, mismatch_score.PATTERN_FIT_TOLERANCE)
        raw_scores = np.concatenate(list(map(scorer.compute_pattern_term, pattern_fits)))
        raw_scores = raw_scores + scorer.compute_outlier_term(misfits) + losses
        panel_totals = counts.spot_totals * (sample.spot_totals.sum() / full_sample.spot_totals.sum())
        depths = mismatch_score.build_depth_grid(panel_totals[self.shuffled_rows])
        null_scores = scorer.simulate_null_scores(sample, panel_model.corrected_profiles, depths, flag_rate, self.seed)
        scores, flags = mismatch_score.calibrate_scores(raw_scores, panel_totals, null_scores, depths, flag_rate)
        if panel_model.programs.shape[1] == 0:
            return scores, flags, None

        model = panel_model.extend_to_all_genes(panel, reference, full_sample)
        mixtures = model.corrected_profiles @ projection.project_poisson(model.programs, model.corrected_profiles)
        joint_fits = self._iter_panel_fits(model.profiles, panel, COARSE_TOLERANCE)
        proportions = np.concatenate([fit[:, n_types:].astype(np.float32) for fit in joint_fits])
        uncorrected = normalize_columns(model.programs / model.platform_factors[:, None])
        sample_fit = fit_mixture_weights(counts.select_spots(rows).select_genes(panel), panel_model.profiles)
        attribution = base.attribute_programs_to_types(self.proportions[rows], sample_fit)
        return scores, flags, base.ResidualPrograms(model.programs, mixtures, uncorrected, attribution, proportions)

    def _iter_panel_fits(self, profiles: np.ndarray, panel: np.ndarray, tolerance: float) -> Iterator[np.ndarray]:
        """Fit all spots to `profiles` on the genes `panel`, and yield the proportions one chunk at a time."""
        weights = np.zeros(len(profiles))
        weights[panel] = 1
        for start in range(0, self.counts.n_spots, _CHUNK_ROWS):
            chunk = self.counts.slice_spots(start, start + _CHUNK_ROWS)
            yield fit_mixture_weights(chunk, profiles, weights, tolerance=tolerance)


def _iter_row_chunks(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the true indices of `mask` in chunks of _CHUNK_ROWS."""
    rows = np.flatnonzero(mask)
    return (rows[start : start + _CHUNK_ROWS] for start in range(0, len(rows), _CHUNK_ROWS))
