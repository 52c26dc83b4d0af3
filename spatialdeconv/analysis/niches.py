"""Recurring neighborhoods, and the co-location of types, in one slide or across a cohort."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.analysis.block_coordinates import build_block_coordinates
from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.config.groups import NicheSettings
from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.datatypes.table_specs import OutputTable, define_table
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.groups import clustering, colocation, inference
from spatialdeconv.groups.inference import StudentEstimate
from spatialdeconv.groups.spatial_errors import SpatialBlocks
from spatialdeconv.runtime.events import emit_warning, time_phase

_COUNTS_PER_HOP = 1500  # hops × counts per spot: the spots in a neighborhood grow in proportion to the hops
_MAX_AUTOMATIC_HOPS = 8
_MIN_SAME_SPOT_COUNTS = 1000  # below it, the correlated errors of similar types within a spot resemble avoidance
_PRIVATE_NICHE_THRESHOLD = 0.9  # of a niche's summed fractions that one unit contributes
_RELATIONS = ("same_spot", "neighbors")

SPOTS_TABLE = define_table("spots", "Niche of each spot; `sample` is present for a cohort", "sample spot niche")
SAMPLE_SPOTS_TABLE = define_table("spots_{sample}", "The rows of one sample of a cohort", "spot niche", True)
COMPOSITION_TABLE = define_table(
    "composition", "Mean RNA proportions in the neighborhoods of each niche", "niche cell_type n_spots mean_proportion"
)
ABUNDANCE_TABLE = define_table("abundance", "Size of each niche in each sample", "sample unit niche n_spots fraction")
COLOCATION_TABLE = define_table(
    "colocation",
    "Enrichment of each pair of types in the same spot and in neighboring spots",
    "type_a type_b relation correlation log2_enrichment lower upper p_value q_value n_units",
)
NICHES_TABLES = (SPOTS_TABLE, SAMPLE_SPOTS_TABLE, COMPOSITION_TABLE, ABUNDANCE_TABLE, COLOCATION_TABLE)


@dataclass(frozen=True)
class NicheSample:
    """One independent fit with its graph."""

    estimate: ProportionEstimate
    graph: Graph
    name: str | None = None  # in a cohort
    units: pd.Categorical | None = None  # (n_spots,); by default each section is a unit


@dataclass(frozen=True)
class _Section:
    """What remains in memory of one tissue section."""

    name: str
    unit: str
    sample_index: int
    rows: np.ndarray  # the spots of the sample that have an estimate
    neighborhoods: np.ndarray  # (n_rows, n_types), float32
    pairs: np.ndarray  # (4, n_relations * n_pairs): enrichment, standard error, degrees of freedom, correlation
    n_blocks: int


@dataclass(frozen=True)
class NichesResult:
    """The output of `find_niches`."""

    spots: dict[str | None, pd.DataFrame]  # by the sample's name, which is None outside a cohort
    composition: pd.DataFrame
    abundance: pd.DataFrame
    colocation: pd.DataFrame
    metadata: dict[str, Any]

    def iter_tables(self) -> Iterator[OutputTable]:
        """Yield the tables of `NICHES_TABLES`."""
        if None in self.spots:
            yield SPOTS_TABLE, self.spots[None]
        else:
            yield SPOTS_TABLE, pd.concat(self.spots, names=["sample"]).reset_index("sample").reset_index(drop=True)
            for name, table in self.spots.items():
                yield replace(SAMPLE_SPOTS_TABLE, name=SAMPLE_SPOTS_TABLE.name.format(sample=name)), table
        yield COMPOSITION_TABLE, self.composition
        yield ABUNDANCE_TABLE, self.abundance
        yield COLOCATION_TABLE, self.colocation

    def format_summary(self) -> str:
        """Return the numbers of niches, tests and discoveries."""
        summary = self.metadata["niches"]
        return (
            f"{summary['count']} niches; {summary['n_significant']:,} of {self.colocation['p_value'].count():,} "
            f"co-location tests have a q-value below {inference.FDR_THRESHOLD}."
        )


def compute_median_counts(total_counts: Iterable[Any]) -> float:
    """Return the median over samples of the median of their positive `total_counts`, or infinity if there are none."""
    arrays = (np.asarray(values, float) for values in total_counts)
    medians = [np.median(values[values > 0]) for values in arrays if (values > 0).any()]
    return float(np.median(medians)) if medians else np.inf


def find_niches(
    samples: Iterable[NicheSample], settings: NicheSettings, median_counts: float, seed: int
) -> NichesResult:
    """Cluster the neighborhoods of all samples together, and test the co-location of each pair of types.

    Parameters
    ----------
    samples
        Slides with the same types. They are consumed one at a time.
    settings
        All but `unit` are read; the units are those of `samples`.
    median_counts
        From `compute_median_counts`. It determines the default radius, and whether `same_spot` is tested.
    seed
        Of the subsample and the initial centers.
    """
    sections: list[_Section] = []
    spots: dict[str | None, pd.Index] = {}
    types: tuple[str, ...] = ()
    automatic_hops = min(max(round(_COUNTS_PER_HOP / median_counts), 1), _MAX_AUTOMATIC_HOPS)
    n_hops = automatic_hops if settings.hops is None else settings.hops
    with time_phase("neighborhoods"):
        for index, sample in enumerate(samples):
            if types and sample.estimate.types != types:
                raise DataError(f"{sample.estimate.source_name}: has other types than the first sample. Rerun `run`.")
            types, spots[sample.name] = sample.estimate.types, sample.estimate.spots
            sections += _iter_sections(sample, index, n_hops)
    if not sections:
        raise DataError("No spot has both an estimate and a unit. Check the fit and the labels of --unit.")
    with time_phase("cluster"):
        neighborhoods, niche_count = [section.neighborhoods for section in sections], settings.count
        model = clustering.fit_niche_model(neighborhoods, niche_count, settings.center_samples, seed)
        n_niches = len(model.centers)
        if niche_count and n_niches < niche_count:
            emit_warning(f"The neighborhoods support only {n_niches} of the {niche_count} niches of --niche-count.")
        names = [f"niche_{number:0{len(str(n_niches))}d}" for number in range(1, n_niches + 1)]
        codes = [np.full(len(index), -1, np.int8) for index in spots.values()]
        sums, sizes = np.zeros((n_niches, len(types))), np.zeros((len(sections), n_niches), int)
        for index, section in enumerate(sections):
            codes[section.sample_index][section.rows] = labels = model.assign_niches(section.neighborhoods)
            sums += np.column_stack([np.bincount(labels, column, n_niches) for column in section.neighborhoods.T])
            sizes[index] = np.bincount(labels, minlength=n_niches)
    spot_tables = {
        name: pd.DataFrame({"spot": index, "niche": pd.Categorical.from_codes(sample_codes, names)})
        for (name, index), sample_codes in zip(spots.items(), codes, strict=True)
    }
    composition = pd.DataFrame(
        {"niche": np.repeat(names, len(types)), "cell_type": np.tile(types, n_niches)}
        | {"n_spots": sizes.sum(axis=0).repeat(len(types))}
        | {"mean_proportion": (sums / np.maximum(sizes.sum(axis=0), 1)[:, None]).ravel()}
    )
    pairs, replicates = _test_colocation(sections, types, median_counts >= _MIN_SAME_SPOT_COUNTS)
    summary = {"count": n_niches, "hops": n_hops, "silhouettes": {str(k): v for k, v in model.silhouettes.items()}}
    summary |= {"replicates": replicates, "n_significant": int((pairs["q_value"] < inference.FDR_THRESHOLD).sum())}
    return NichesResult(spot_tables, composition, _build_abundance(sections, names, sizes), pairs, {"niches": summary})


def _iter_sections(sample: NicheSample, sample_index: int, n_hops: int) -> Iterator[_Section]:
    """Split a sample into the sections that its file contains, and summarize each."""
    estimate, n_spots = sample.estimate, len(sample.estimate.spots)
    adjacency, coordinates = sample.graph.to_adjacency_matrix(), build_block_coordinates(estimate)
    if not adjacency.nnz:
        emit_warning(f"{estimate.source_name}: its graph has no edges, so each spot is its own neighborhood.")
    whole_slide = pd.Categorical.from_codes(np.zeros(n_spots, np.int8), [sample.name or "all"])
    section_labels = estimate.spot_columns.get("sample", whole_slide)
    labels = pd.DataFrame({"section": section_labels, "unit": section_labels if sample.units is None else sample.units})
    for (name, unit), section_rows in labels.groupby(["section", "unit"], observed=True).indices.items():
        if pd.isna(unit) or not len(rows := section_rows[estimate.has_estimate[section_rows]]):
            continue
        proportions = estimate.proportions[rows].astype(np.float32)
        edges = adjacency if len(rows) == n_spots else adjacency[rows][:, rows]
        blocks = SpatialBlocks.from_rows(coordinates[rows], np.arange(len(rows)))
        pairs = _estimate_section_pairs(proportions, edges, blocks)
        neighborhoods = clustering.compute_neighborhoods(proportions, edges, n_hops)
        yield _Section(sample.name or str(name), str(unit), sample_index, rows, neighborhoods, pairs, len(blocks.rows))


def _estimate_section_pairs(proportions: np.ndarray, adjacency: sp.csr_array, blocks: SpatialBlocks) -> np.ndarray:
    """Return `_Section.pairs`, with NaN for the pairs that include a rare type."""
    means = proportions.mean(axis=0, dtype=float)
    is_present = means >= colocation.MIN_MEAN_PROPORTION
    first, second = np.triu_indices(len(means), 1)
    pairs = np.full((4, len(_RELATIONS), len(first)), np.nan)
    if is_present.sum() >= colocation.MIN_TYPES:
        present = np.ascontiguousarray(proportions[:, is_present])
        # Edge weights may derive from expression, which would make neighbors similar by construction.
        edges, degrees = adjacency.astype(bool).astype(np.float32), np.diff(adjacency.indptr)
        neighbors = edges @ present / np.maximum(degrees, 1)[:, None].astype(np.float32)
        neighbors[degrees == 0] = means[is_present]
        for code, partners in enumerate([present, neighbors] if adjacency.nnz else [present]):
            enrichment, correlations = colocation.estimate_enrichment(present, partners, blocks)
            statistics = enrichment.values, enrichment.standard_errors, enrichment.degrees_of_freedom, correlations
            pairs[:, code, is_present[first] & is_present[second]] = statistics
    return pairs.reshape(4, -1)


def _test_colocation(
    sections: Sequence[_Section], types: Sequence[str], tests_same_spot: bool
) -> tuple[pd.DataFrame, str]:
    """Return the `colocation` table, and whether its replicates are `blocks`, `sections` or `units`."""
    n_units: Any
    if len(sections) == 1:
        *statistics, correlations = sections[0].pairs
        enrichment, n_units, replicates = StudentEstimate(*statistics), sections[0].n_blocks, "blocks"
    else:
        units = pd.Index([section.unit for section in sections])
        replicates = "units" if units.nunique() > 1 else "sections"
        if units.nunique() < inference.MIN_RECOMMENDED_UNITS:
            emit_warning(
                f"Too few units to test co-location in a population: found {format_name_list(units.unique())}. "
                + ("The tests have little power." if replicates == "units" else "Its sections are the replicates.")
            )
        keys = units if replicates == "units" else np.arange(len(sections))
        unit_enrichments, unit_correlations = (
            pd.DataFrame([section.pairs[row] for section in sections]).groupby(keys).mean() for row in (0, 3)
        )
        enrichment = inference.estimate_unit_mean(unit_enrichments.to_numpy())
        n_units, correlations = unit_enrichments.count().to_numpy(), unit_correlations.mean().to_numpy()
    first, second = (np.tile(np.array(types)[indices], len(_RELATIONS)) for indices in np.triu_indices(len(types), 1))
    lower, upper = enrichment.compute_bounds()
    p_values = enrichment.compute_p_values(colocation.ENRICHMENT_MARGIN)
    if not tests_same_spot:
        p_values[: len(p_values) // len(_RELATIONS)] = np.nan
    table = pd.DataFrame(
        {"type_a": first, "type_b": second, "relation": np.repeat(_RELATIONS, len(first) // len(_RELATIONS))}
        | {"correlation": correlations, "log2_enrichment": enrichment.values, "lower": lower, "upper": upper}
        | {"p_value": p_values, "q_value": inference.compute_q_values(p_values), "n_units": n_units}
    ).dropna(subset="log2_enrichment")
    if table.empty:
        emit_warning(
            f"Co-location is not tested: it requires {colocation.MIN_TYPES} types with a mean proportion of at least "
            f"{colocation.MIN_MEAN_PROPORTION:.1%} in one section."
        )
    return table.sort_values("p_value", kind="stable", ignore_index=True), replicates


def _build_abundance(sections: Sequence[_Section], names: Sequence[str], sizes: np.ndarray) -> pd.DataFrame:
    """Return the `abundance` table from `sizes`, shape (n_sections, n_niches), and warn of niches of one unit."""
    index = pd.MultiIndex.from_tuples([(section.name, section.unit) for section in sections], names=["sample", "unit"])
    counts = pd.DataFrame(sizes, index, pd.Index(names, name="niche")).groupby(["sample", "unit"], sort=False).sum()
    fractions = counts.div(counts.sum(axis=1), axis=0)
    by_unit = fractions.groupby("unit").mean()
    is_private = by_unit.max() > _PRIVATE_NICHE_THRESHOLD * by_unit.sum()
    if len(by_unit) > 1 and (private_niches := format_name_list(by_unit.columns[is_private], 10)):
        emit_warning(
            f"One unit has over {_PRIVATE_NICHE_THRESHOLD:.0%} of each of {private_niches}. "
            "Such a niche may reflect that patient or its batch. --center-samples finds niches that recur."
        )
    return pd.DataFrame({"n_spots": counts.stack(), "fraction": fractions.stack()}).reset_index()
