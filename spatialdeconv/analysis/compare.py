"""Composition between conditions or regions, with units or spatial blocks as the replicates."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis.block_coordinates import build_block_coordinates
from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.datatypes.table_specs import OutputTable, define_table
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.groups import inference
from spatialdeconv.groups.contrasts import ErrorEstimator, GroupComposition, estimate_contrast
from spatialdeconv.groups.inference import MIN_RECOMMENDED_UNITS, MIN_UNITS, StudentEstimate
from spatialdeconv.groups.spatial_errors import MIN_BLOCKS, MIN_SPOTS_PER_BLOCK, SpatialBlocks, estimate_spatial_errors
from spatialdeconv.runtime.events import emit_warning, time_phase

_MAX_GROUPS = 30

CONTRASTS_TABLE = define_table(
    "contrasts",
    "Change in each type's mean RNA proportion from `group_a` to `group_b`, and relative to the median type",
    "cell_type group_a group_b mean_a mean_b difference lower upper p_value q_value n_units design "
    "log2_ratio ratio_lower ratio_upper ratio_p_value ratio_q_value",
)
UNITS_TABLE = define_table(
    "units", "Mean RNA proportions of each replicate in each group", "group unit cell_type n_spots mean_proportion"
)
COMPARE_TABLES = (CONTRASTS_TABLE, UNITS_TABLE)


@dataclass(frozen=True)
class CompareSample:
    """One fitted slide, and the group and the replicate of each of its spots."""

    estimate: ProportionEstimate
    groups: pd.Categorical  # (n_spots,); NaN excludes a spot
    units: pd.Categorical | None = None  # (n_spots,); None selects the slide's samples, or else spatial blocks


@dataclass(frozen=True)
class _Replicate:
    means: np.ndarray  # (n_types,)
    shared_errors: np.ndarray  # (n_types,)
    n_spots: int

    @classmethod
    def from_rows(cls, estimate: ProportionEstimate, rows: np.ndarray) -> _Replicate:
        means, errors = estimate.proportions[rows].mean(axis=0), estimate.shared_errors
        return cls(means, 0 * means if errors is None else np.nan_to_num(errors[rows]).mean(axis=0), len(rows))


type _Replicates = dict[str, _Replicate]


@dataclass(frozen=True)
class CompareResult:
    """The tests of `compare_composition`, and the replicates that they use."""

    contrasts: pd.DataFrame
    units: pd.DataFrame
    metadata: dict[str, Any]

    def iter_tables(self) -> Iterator[OutputTable]:
        """Yield the tables of `COMPARE_TABLES`."""
        yield from zip(COMPARE_TABLES, (self.contrasts, self.units), strict=True)

    def format_summary(self) -> str:
        """Return the numbers of groups, tests and discoveries."""
        summary = self.metadata["compare"]
        return (
            f"{len(summary['n_replicates'])} groups, replicated by {summary['unit']}; {summary['n_significant']:,} of "
            f"{self.contrasts['p_value'].count():,} tests have a q-value below {inference.FDR_THRESHOLD}."
        )


def compare_composition(samples: Iterable[CompareSample], unit_name: str | None = None) -> CompareResult:
    """Test each type's mean proportion between every pair of groups.

    Parameters
    ----------
    samples
        Either one slide, or slides with the same types that all have `units`. They are consumed one at a time.
    unit_name
        The column that the `units` come from, for messages.
    """
    sections: dict[str, dict[str, list[_Replicate]]] = defaultdict(lambda: defaultdict(list))
    blocks: dict[str, SpatialBlocks] = {}
    types: tuple[str, ...] = ()
    with time_phase("means"):
        for sample in samples:
            if types and sample.estimate.types != types:
                raise DataError(f"{sample.estimate.source_name}: has other types than the first sample. Rerun `run`.")
            types = sample.estimate.types
            for group, unit, rows in _iter_replicate_rows(sample, blocks):
                sections[group][unit].append(_Replicate.from_rows(sample.estimate, rows))
    if not 2 <= len(sections) <= _MAX_GROUPS:
        raise DataError(
            f"Expected 2 to {_MAX_GROUPS} groups with estimated spots, but found {len(sections)}: "
            f"{format_name_list(sections) or 'none'}. Select other labels with --by or --regions."
        )
    groups = {name: {unit: _pool(parts) for unit, parts in sections[name].items()} for name in sorted(sections)}
    with time_phase("test"):
        contrasts = pd.concat(
            [_test_pair(pair, groups, blocks, types) for pair in combinations(groups, 2)], ignore_index=True
        )
    for prefix in ("", "ratio_"):
        contrasts[f"{prefix}q_value"] = inference.compute_q_values(contrasts[f"{prefix}p_value"].to_numpy())
    _warn_on_few_replicates(contrasts, unit_name or "sample")
    unit_rows = [
        (group, unit, cell_type, replicate.n_spots, mean)
        for group, replicates in groups.items()
        for unit, replicate in replicates.items()
        for cell_type, mean in zip(types, replicate.means, strict=True)
    ]
    summary = {
        "replicates": "blocks" if blocks else "units",
        "unit": "spatial block" if blocks else unit_name or "sample",
        "n_replicates": {name: len(replicates) for name, replicates in groups.items()},
        "confidence_level": inference.CONFIDENCE_LEVEL,
        "n_significant": int((contrasts["q_value"] < inference.FDR_THRESHOLD).sum()),
    }
    units = pd.DataFrame(unit_rows, columns=list(UNITS_TABLE.columns))
    return CompareResult(contrasts[list(CONTRASTS_TABLE.columns)], units, {"compare": summary})


def estimate_mean_bounds(
    estimate: ProportionEstimate, coordinates: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the 95% bounds of the mean proportions of the spots `rows`, shape (n_types,); NaN for too few spots.

    They include the spatial variation within the slide and the shared errors. `coordinates` has the shape (n_spots, 2).
    """
    blocks, mean = SpatialBlocks.from_rows(coordinates, rows), _Replicate.from_rows(estimate, rows)
    errors, degrees_of_freedom = estimate_spatial_errors([blocks], [blocks.compute_means(estimate.proportions)])
    lower, upper = (
        StudentEstimate(mean.means, errors, degrees_of_freedom).add_known_errors(mean.shared_errors).compute_bounds()
    )
    return np.maximum(lower, 0), np.minimum(upper, 1)


def _iter_replicate_rows(
    sample: CompareSample, blocks: dict[str, SpatialBlocks]
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield the group, unit and spots of each section. If the units are spatial blocks, add them to `blocks`."""
    estimate, units = sample.estimate, sample.units
    section_labels = pd.Categorical(estimate.spot_columns.get("sample", np.zeros(len(estimate.spots), np.int8)))
    if units is None and len(section_labels.categories) > 1:
        units = section_labels
    labels = pd.DataFrame({"group": sample.groups, "section": section_labels}).where(
        pd.Series(estimate.has_estimate), axis=0
    )
    if units is not None:
        parts = labels.assign(unit=units).groupby(["group", "unit", "section"], observed=True).indices
        yield from ((str(key[0]), str(key[1]), rows) for key, rows in parts.items() if not any(map(pd.isna, key)))
        return
    coordinates = build_block_coordinates(estimate)
    for group, rows in labels.groupby("group", observed=True).indices.items():
        blocks[str(group)] = SpatialBlocks.from_rows(coordinates, rows)
        for number, block in enumerate(blocks[str(group)].rows, 1):
            yield str(group), f"block_{number}", block


def _pool(parts: Sequence[_Replicate], weights: np.ndarray | None = None) -> _Replicate:
    """Average `parts`, by default with equal weights, so that a large section does not dominate its unit."""
    means, errors = np.average([(part.means, part.shared_errors) for part in parts], axis=0, weights=weights)
    return _Replicate(means, errors, sum(part.n_spots for part in parts))


def _select_design(first: _Replicates, second: _Replicates) -> tuple[str, list[str], list[str]]:
    """Return `paired` or `unpaired`, and the units of each group that the test uses."""
    shared_units = [unit for unit in first if unit in second]
    if len(shared_units) >= max(min(len(first), len(second)) / 2, 1):
        return "paired", shared_units, shared_units
    # The groups must be independent, so the few shared units remain in the smaller group only.
    if len(first) <= len(second):
        return "unpaired", list(first), [unit for unit in second if unit not in first]
    return "unpaired", [unit for unit in first if unit not in second], list(second)


def _estimate_paired_errors(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    estimate = inference.estimate_unit_mean(second - first)
    return estimate.standard_errors, estimate.degrees_of_freedom


def _test_pair(
    pair: tuple[str, str], groups: dict[str, _Replicates], blocks: dict[str, SpatialBlocks], types: Sequence[str]
) -> pd.DataFrame:
    """Return the rows of `contrasts` for two groups, without q-values, and with `n_smaller` replicates per group."""
    estimate_errors: ErrorEstimator
    if blocks:
        design, unit_lists = "spatial", [list(groups[name]) for name in pair]

        def estimate_errors(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return estimate_spatial_errors([blocks[name] for name in pair], [first, second])
    else:
        design, *unit_lists = _select_design(groups[pair[0]], groups[pair[1]])
        estimate_errors = _estimate_paired_errors if design == "paired" else inference.estimate_unpaired_errors
    compositions = []
    for name, units in zip(pair, unit_lists, strict=True):
        replicates = [groups[name][unit] for unit in units]
        mean = _pool(replicates, blocks[name].sizes if blocks else None)
        compositions.append(GroupComposition(mean.means, mean.shared_errors, np.array([r.means for r in replicates])))
    first, second = compositions
    difference, ratio = estimate_contrast(first, second, estimate_errors)
    lower, upper = np.clip(difference.compute_bounds(), -1, 1)
    ratio_lower, ratio_upper = ratio.compute_bounds()
    unit_counts = [len(units) for units in unit_lists]
    return pd.DataFrame(
        {"cell_type": types, "group_a": pair[0], "group_b": pair[1], "mean_a": first.means, "mean_b": second.means}
        | {"difference": difference.values, "lower": lower, "upper": upper, "p_value": difference.compute_p_values()}
        | {"n_units": unit_counts[0] if design == "paired" else sum(unit_counts), "n_smaller": min(unit_counts)}
        | {"design": design, "log2_ratio": ratio.values, "ratio_lower": ratio_lower, "ratio_upper": ratio_upper}
        | {"ratio_p_value": ratio.compute_p_values()}
    )


def _warn_on_few_replicates(contrasts: pd.DataFrame, unit_name: str) -> None:
    pairs = contrasts.drop_duplicates(["group_a", "group_b"])
    names, counts = pairs["group_a"] + " vs " + pairs["group_b"], pairs["n_smaller"]
    if (pairs["design"] == "spatial").all():
        if untested := format_name_list(names[counts < MIN_BLOCKS], 6):
            emit_warning(
                f"Too few spots to test {untested}: each region requires {MIN_BLOCKS * MIN_SPOTS_PER_BLOCK}. The "
                "differences have no intervals or p-values."
            )
        return
    if untested := format_name_list(names[counts < MIN_UNITS], 6):
        emit_warning(
            f"Too few units to test {untested}: each group requires {MIN_UNITS} values of {unit_name!r}, and more "
            "spots or sections do not replace them. The differences have no intervals or p-values."
        )
    if weak := format_name_list(names[(counts >= MIN_UNITS) & (counts < MIN_RECOMMENDED_UNITS)], 6):
        emit_warning(
            f"Too few units for a useful test of {weak}: a group has only {MIN_UNITS} values of {unit_name!r}."
        )
