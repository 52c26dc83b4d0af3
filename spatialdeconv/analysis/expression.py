"""Each type's expression in groups of spots, and the genes that differ within a type between groups."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis.block_coordinates import build_block_coordinates
from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.config.downstream import ExpressionSettings
from spatialdeconv.datatypes.table_specs import OutputTable, define_table
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.expression import regression
from spatialdeconv.expression.contrasts import compute_contrast
from spatialdeconv.expression.regression import GroupExpression, RegressionSums
from spatialdeconv.graph.blocks import split_into_blocks
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.runtime.events import emit_warning, time_phase

WHOLE_SLIDE_GROUP = "all"
_COUNTS_SCALE = 10_000
_FDR_THRESHOLD = 0.05
_MAX_GROUPS = 30
_UNMEASURED_FACTOR_THRESHOLD = 0.01  # a gene that a merged sample lacks would appear to be silenced
_BLOCKS_PER_GROUP = 16
_MIN_RECOMMENDED_UNITS = 3
_DETECTION_STANDARD_ERRORS = 2
_MAX_UNEXPLAINED_RATIO = 1  # a spot above it is mostly of a type that the reference lacks
_UNEXPLAINED_DIFFERENCE_THRESHOLD = 0.1

CONTRASTS_TABLE = define_table(
    "contrasts",
    "Change in each gene within each type, from `group_a` to `group_b`",
    "cell_type gene group_a group_b log2_fold_change standard_error p_value q_value",
)
MEANS_TABLE = define_table(
    "means", "Expression per 10,000 counts of the type, in each group", "cell_type gene group mean standard_error"
)
TYPES_TABLE = define_table(
    "types",
    "Whether each group has enough of each type to estimate its expression",
    "cell_type group status rna_proportion degrees_of_freedom",
)
EXPRESSION_TABLES = (CONTRASTS_TABLE, MEANS_TABLE, TYPES_TABLE)


@dataclass(frozen=True)
class ExpressionSample:
    """One fitted slide, and the group and the replicate of each of its spots."""

    estimate: ProportionEstimate
    counts: SparseCounts
    genes: pd.Index  # the columns of `counts`
    groups: pd.Categorical | None = None  # (n_spots,); NaN excludes a spot, and None is one group
    units: pd.Categorical | None = None  # (n_spots,); None selects spatial blocks

    def select_genes(self, mask: np.ndarray) -> ExpressionSample:
        """Restrict the sample to the genes of the boolean `mask`."""
        return replace(self, counts=self.counts.select_genes(np.flatnonzero(mask)), genes=self.genes[mask])


@dataclass(frozen=True)
class ExpressionResult:
    """The estimates and tests of `estimate_expression`."""

    types: tuple[str, ...]
    genes: pd.Index
    groups: dict[str, GroupExpression]
    contrasts: pd.DataFrame
    metadata: dict[str, Any]

    def iter_tables(self) -> Iterator[OutputTable]:
        """Yield the tables of `EXPRESSION_TABLES`."""
        yield CONTRASTS_TABLE, self.contrasts
        n_types, n_genes, groups = len(self.types), len(self.genes), list(self.groups.values())
        is_estimable = np.array([group.is_estimable for group in groups])
        group_codes, type_codes = np.nonzero(is_estimable)
        rows = [(groups[code], k) for code, k in zip(group_codes, type_codes, strict=True)]
        means = np.array([group.means[k] for group, k in rows], np.float32).ravel()
        variances = np.array([group.variances[k] for group, k in rows], np.float32).ravel()
        means_columns = {
            "cell_type": pd.Categorical.from_codes(type_codes.repeat(n_genes), list(self.types)),
            "gene": pd.Categorical.from_codes(np.tile(np.arange(n_genes), len(rows)), self.genes),
            "group": pd.Categorical.from_codes(group_codes.repeat(n_genes), list(self.groups)),
            "mean": _COUNTS_SCALE * np.maximum(means, 0),
            "standard_error": _COUNTS_SCALE * np.sqrt(variances),
        }
        yield MEANS_TABLE, means_columns
        degrees_of_freedom = np.array([group.degrees_of_freedom for group in groups])
        type_columns = {
            "cell_type": np.tile(self.types, len(groups)),
            "group": np.repeat(list(self.groups), n_types),
            "status": np.where(is_estimable.ravel(), "ok", "too_little"),
            "rna_proportion": np.concatenate([group.gram.sum(axis=1) / group.gram.sum() for group in groups]),
            "degrees_of_freedom": np.where(is_estimable, degrees_of_freedom, np.nan).ravel(),
        }
        yield TYPES_TABLE, type_columns

    def format_summary(self) -> str:
        """Return the numbers of groups, tests and discoveries."""
        summary = self.metadata["expression"]
        if len(self.groups) == 1:
            return f"{len(self.genes):,} genes in {len(self.types) - len(summary['skipped_types'])} types."
        return (
            f"{len(self.groups)} groups; {summary['n_significant']:,} of {len(self.contrasts):,} tests have a q-value "
            f"below {_FDR_THRESHOLD}."
        )


def estimate_expression(samples: Iterable[ExpressionSample], settings: ExpressionSettings) -> ExpressionResult:
    """Estimate each type's expression in each group, and test every pair of groups.

    Parameters
    ----------
    samples
        Either one slide without `units`, or slides that all have them. They are consumed one at a time, and must have
        the same types and genes.
    settings
        Only `min_spots` is read; the groups and units are those of `samples`.
    """
    sums: dict[str, dict[str, RegressionSums]] = defaultdict(dict)
    types, genes, has_units = tuple[str, ...](), pd.Index([]), False
    with time_phase("sums"):
        for sample in samples:
            if not types:
                types, genes, has_units = sample.estimate.types, sample.genes, sample.units is not None
            elif sample.estimate.types != types or not sample.genes.equals(genes):
                raise DataError(f"{sample.estimate.source_name}: has other types or genes than the first sample.")
            for group, replicate, part in _iter_sums(sample):
                sums[group][replicate] = sums[group][replicate] + part if replicate in sums[group] else part
    if not sums:
        raise DataError("No spot has both a group and an estimate. Check the labels of --regions or --by.")
    with time_phase("test"):
        groups = {name: _estimate_group(sums[name], has_units, settings.min_spots) for name in sorted(sums)}
        unit_counts = {name: len(sums[name]) for name in groups}
        if has_units and (names := [name for name, count in unit_counts.items() if count < _MIN_RECOMMENDED_UNITS]):
            emit_warning(
                f"Fewer than {_MIN_RECOMMENDED_UNITS} units are in {format_name_list(names)}. A group with one unit is "
                "not estimated, and tests with two have little power."
            )
        unexplained = _report_unexplained_rna(sums)
        skipped_types = _report_skipped_types(types, groups)
        contrasts, inflations = _test_groups(types, genes, groups)
    summary: dict[str, Any] = {"replicates": "units" if has_units else "blocks", "n_replicates": unit_counts}
    summary |= {"skipped_types": skipped_types, "median_inflation": float(np.median(inflations or [1]))}
    summary |= {"unexplained": unexplained, "n_significant": int((contrasts["q_value"] < _FDR_THRESHOLD).sum())}
    return ExpressionResult(types, genes, groups, contrasts, {"expression": summary})


def build_slide_sample(
    estimate: ProportionEstimate,
    counts: SparseCounts,
    model: CountModel,
    genes: pd.Index,
    regions: pd.Categorical | None,
    units: pd.Categorical | None = None,
) -> ExpressionSample:
    """Describe one fit. Without `units`, the samples of a merged slide are the units if each region has enough."""
    if units is None and "sample" in estimate.spot_columns:
        units = pd.Categorical(estimate.spot_columns["sample"])
        groups = np.zeros(len(units)) if regions is None else regions
        if pd.Series(units).groupby(groups, observed=True).nunique().min() < _MIN_RECOMMENDED_UNITS:
            emit_warning(
                f"{estimate.source_name}: a group occurs in fewer than {_MIN_RECOMMENDED_UNITS} samples, so spatial "
                "blocks are the replicates. The tests describe these slides only, including any batch effect."
            )
            units = None
    sample = ExpressionSample(estimate, counts, genes, regions, units)
    if model.sample_factors is None:
        return sample
    return sample.select_genes(model.sample_factors.min(axis=1) > _UNMEASURED_FACTOR_THRESHOLD)


def _iter_sums(sample: ExpressionSample) -> Iterator[tuple[str, str, RegressionSums]]:
    """Yield the group, the unit or block, and the sums of each part of `sample`."""
    estimate, n_spots = sample.estimate, sample.counts.n_spots
    groups = sample.groups
    if groups is None:
        groups = pd.Categorical.from_codes(np.zeros(n_spots, np.int8), [WHOLE_SLIDE_GROUP])
    if len(groups.categories) > _MAX_GROUPS:
        raise DataError(
            f"{estimate.source_name}: its spots have {len(groups.categories)} group labels; expected at most "
            f"{_MAX_GROUPS}. Select a column of regions, or merge labels."
        )
    # Unexplained RNA is not a regressor, because the fit also uses it to absorb the changes that are tested here.
    ratios, is_usable = sample.counts.unexplained_ratios, estimate.has_estimate
    if ratios is not None:
        is_usable = is_usable & ~(ratios > _MAX_UNEXPLAINED_RATIO)
    noise_errors = estimate.noise_errors  # the shared error scales a type's proportions, but does not hide the type
    assert noise_errors is not None
    design, is_detected = estimate.proportions, estimate.proportions > _DETECTION_STANDARD_ERRORS * noise_errors
    coordinates = build_block_coordinates(estimate) if sample.units is None else None
    for code, group in enumerate(groups.categories):
        if not len(rows := np.flatnonzero((groups.codes == code) & is_usable)):
            continue
        parts: Iterable[tuple[Any, np.ndarray]]
        if coordinates is not None:
            parts = enumerate(split_into_blocks(coordinates, rows, _BLOCKS_PER_GROUP))
        else:
            assert sample.units is not None
            units = sample.units[rows]
            parts = ((unit, rows[units == unit]) for unit in units.dropna().unique())
        for name, part_rows in parts:
            yield str(group), str(name), regression.compute_sums(sample.counts, design, is_detected, part_rows)


def _estimate_group(parts: dict[str, RegressionSums], has_units: bool, min_spots: float) -> GroupExpression:
    if has_units:
        return regression.estimate_from_units(parts, min_spots)
    return regression.estimate_from_blocks(list(parts.values()), min_spots)


def _report_unexplained_rna(sums: dict[str, dict[str, RegressionSums]]) -> dict[str, float]:
    """Return the mean unexplained fraction of each group, and warn if the groups differ in it."""
    fractions = {
        name: sum(part.unexplained for part in parts.values()) / sum(part.n_spots for part in parts.values())
        for name, parts in sorted(sums.items())
    }
    lowest, highest = min(fractions, key=fractions.__getitem__), max(fractions, key=fractions.__getitem__)
    if fractions[highest] - fractions[lowest] > _UNEXPLAINED_DIFFERENCE_THRESHOLD:
        emit_warning(
            f"The reference leaves {fractions[highest]:.0%} of the RNA unexplained in {highest}, and "
            f"{fractions[lowest]:.0%} in {lowest}. Genes of a type that it lacks appear as changes in the types that "
            "accompany that type. Check the programs of `residuals`."
        )
    return fractions


def _report_skipped_types(types: Sequence[str], groups: dict[str, GroupExpression]) -> dict[str, list[str]]:
    """Warn about the types that a group has too little of, and return those groups by type."""
    skipped = {
        cell_type: names
        for k, cell_type in enumerate(types)
        if (names := [name for name, group in groups.items() if not group.is_estimable[k]])
    }
    if skipped:
        labels = [
            name if len(names) == len(groups) else f"{name} in {'/'.join(names)}" for name, names in skipped.items()
        ]
        emit_warning(
            f"Skipped {format_name_list(labels, 10)}: too little of the type is present, or in too few replicates, to "
            "estimate its expression. The table `types` lists each group."
        )
    return skipped


def _test_groups(
    types: Sequence[str], genes: pd.Index, groups: dict[str, GroupExpression]
) -> tuple[pd.DataFrame, list[float]]:
    """Return the `contrasts` table, with Benjamini-Hochberg q-values over all its rows, and the null inflations."""
    from scipy.stats import false_discovery_control

    pairs = combinations(enumerate(groups.values()), 2)
    tests = [
        ((k, first_code, second_code), compute_contrast(first, second, int(k)))
        for (first_code, first), (second_code, second) in pairs
        for k in np.flatnonzero(first.is_estimable & second.is_estimable)
    ]
    sizes = [len(contrast.gene_indices) for _, contrast in tests]
    codes = np.array([key for key, _ in tests], np.int32).reshape(-1, 3).repeat(sizes, axis=0)

    def concatenate_field(name: str, dtype: type = float) -> np.ndarray:
        return np.concatenate([np.empty(0, dtype), *(getattr(contrast, name) for _, contrast in tests)])

    table = pd.DataFrame(
        {
            "cell_type": pd.Categorical.from_codes(codes[:, 0], list(types)),
            "gene": pd.Categorical.from_codes(concatenate_field("gene_indices", int), genes),
            "group_a": pd.Categorical.from_codes(codes[:, 1], list(groups)),
            "group_b": pd.Categorical.from_codes(codes[:, 2], list(groups)),
        }
        | {name: concatenate_field(name) for name in ("log2_fold_change", "standard_error", "p_value")}
    )
    table["q_value"] = false_discovery_control(table["p_value"].to_numpy())
    return table.sort_values("p_value", kind="stable", ignore_index=True), [test.inflation for _, test in tests]
