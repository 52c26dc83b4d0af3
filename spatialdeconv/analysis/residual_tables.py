"""The tables of `residuals` that describe the slide: spots, genes, regions and programs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spatialdeconv.analysis.estimate_tables import build_coordinate_columns, build_status_column
from spatialdeconv.analysis.residual_inputs import ResidualInputs
from spatialdeconv.config.analysis import ResidualSettings
from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.datatypes.names import build_type_columns
from spatialdeconv.datatypes.table_specs import OutputTable, SpotStatus, TableSpec, define_table
from spatialdeconv.diagnostics.autocorrelation import compute_morans_i, estimate_gene_morans_i
from spatialdeconv.diagnostics.base import ResidualDiagnostics, ResidualModel
from spatialdeconv.diagnostics.sampling import find_top_k_indices
from spatialdeconv.errors import DataError, UsageError, format_name_list, format_suggestion
from spatialdeconv.fit.reference_profiles import estimate_reference_profiles
from spatialdeconv.fit.unexplained_profile import cap_marker_genes
from spatialdeconv.preprocessing.gene_matching import GeneMatch

GENE_SEPARATOR = ", "
_PROGRAM_PRESENCE_THRESHOLD = 0.1
_MAX_SUMMARY_GENES = 8
_MAX_RANKED_GENES = 50
_MAX_AUTOCORRELATION_GENES = 400
_MAX_MATRIX_ENTRIES = 20_000_000

_GENE_LISTS = "genes_in_excess genes_in_deficit"
_GENE_SCORES = "gene observed expected score"
SPOTS_TABLE = define_table(
    "spots",
    "Mismatch score and residual statistics of each spot, and one column per residual program",
    "spot status mismatch flagged rss deviance pearson weighted_rss total_counts unexplained_share x y sample region",
)
GENES_TABLE = define_table(
    "genes",
    "Residual statistics of each shared gene",
    "gene used observed expected residual weighted_residual rss weighted_rss pearson log2_ratio "
    "log2_ratio_to_reference platform_factor morans_i",
)
SPATIAL_TABLE = define_table("spatial", "Moran's I of the spot statistics", "quantity morans_i z", is_optional=True)
MATRIX_TABLE = define_table(
    "matrix",
    "Residuals of the requested spots and genes",
    "spot gene observed expected residual pearson weighted_residual",
    is_optional=True,
)
REGIONS_TABLE = define_table(
    "regions",
    "Mismatch in each region",
    f"region n_spots median_mismatch flagged_share unexplained_share {_GENE_LISTS}",
    is_optional=True,
)
REGION_GENES_TABLE = define_table("region_genes", "Top genes by region", f"region {_GENE_SCORES}", is_optional=True)
PROGRAMS_TABLE = define_table(
    "programs",
    "Abundance and top genes of each residual program",
    f"program mean_share n_spots peak_spot peak_share mostly_taken_for {_GENE_LISTS}",
)
PROGRAM_GENES_TABLE = define_table("program_genes", "Top genes by residual program", f"program {_GENE_SCORES}")
DISCREPANCY_TABLE = TableSpec(
    "discrepancy", "One profile per program on the reference's scale, for `add:` in a config", ("gene",), True, True
)
SLIDE_TABLES = (
    *(SPOTS_TABLE, GENES_TABLE, SPATIAL_TABLE, MATRIX_TABLE, REGIONS_TABLE, REGION_GENES_TABLE),
    *(PROGRAMS_TABLE, PROGRAM_GENES_TABLE, DISCREPANCY_TABLE),
)

type MatrixIndices = tuple[np.ndarray, np.ndarray] | None
type _GeneRanking = tuple[pd.DataFrame, dict[str, list[str]]]


def resolve_matrix_indices(slide: Slide, match: GeneMatch, settings: ResidualSettings) -> MatrixIndices:
    """Return the ascending spot and gene indices of the `matrix` table, or None if it was not requested."""
    if not settings.genes and not settings.spots:
        return None
    rows = _resolve_names(settings.spots, slide.spots, "spot of the slide")
    genes = _resolve_names(settings.genes, match.names, "gene that slide and reference share")
    if len(rows) * len(genes) > _MAX_MATRIX_ENTRIES:
        raise UsageError(
            f"{len(rows):,} spots × {len(genes):,} genes exceeds the limit of {_MAX_MATRIX_ENTRIES:,} residuals. "
            "Select fewer with --for-genes and --for-spots."
        )
    return rows, genes


def _resolve_names(requested: Sequence[str], names: pd.Index, description: str) -> np.ndarray:
    """Return the indices of `requested`, whose entries may be comma-separated lists, or all if it is empty."""
    requested = [item.strip() for entry in requested for item in ([entry] if entry in names else entry.split(","))]
    if unknown := [name for name in requested if name not in names]:
        suggestion = format_suggestion(unknown[0], names[:50_000])
        raise DataError(f"{format_name_list(unknown)} is not a {description}. {suggestion}")
    return np.unique(names.get_indexer(requested)) if requested else np.arange(len(names))


class SlideTables:
    """Builds the tables of SLIDE_TABLES on demand. Sets the program proportions of unusable spots to NaN."""

    def __init__(
        self, inputs: ResidualInputs, model: ResidualModel, diagnostics: ResidualDiagnostics, indices: MatrixIndices
    ) -> None:
        self.inputs, self.model, self._diagnostics, self._matrix_indices = inputs, model, diagnostics, indices
        statistics, proportions = diagnostics.spot_columns, diagnostics.programs.proportions
        self._is_missing = np.isnan(statistics["rss"])
        proportions[self._is_missing] = np.nan
        masks = {SpotStatus.NO_ESTIMATE: self._is_missing, SpotStatus.NO_COUNTS: statistics["total_counts"] == 0}
        columns = {"spot": inputs.slide.spots, "status": build_status_column(len(proportions), masks), **statistics}
        columns["unexplained_share"] = np.where(self._is_missing, np.float32(np.nan), proportions.sum(axis=1))
        columns |= dict(zip(diagnostics.programs.names, proportions.T, strict=True))
        columns |= build_coordinate_columns(inputs.slide)
        self.spot_columns: dict[str, Any] = columns if inputs.regions is None else columns | {"region": inputs.regions}

    def iter_tables(self) -> Iterator[OutputTable]:
        """Yield the tables that apply to the inputs."""
        inputs, spots, programs = self.inputs, self.spot_columns, self._diagnostics.programs
        yield SPOTS_TABLE, spots | {"flagged": pa.array(spots["flagged"], mask=self._is_missing)}
        gene_columns = {"gene": inputs.match.names, "used": inputs.model.weights > 0, **self._diagnostics.gene_columns}
        if inputs.graph is not None:
            quantities = ["mismatch", self.model.spot_statistic, *programs.names]
            morans_i, z = np.array([compute_morans_i(spots[name].astype(float), inputs.graph) for name in quantities]).T
            yield SPATIAL_TABLE, {"quantity": quantities, "morans_i": morans_i, "z": z}
            genes = np.sort(find_top_k_indices(gene_columns[self.model.gene_statistic], _MAX_AUTOCORRELATION_GENES))
            gene_columns["morans_i"] = np.full(len(inputs.match.names), np.nan)
            gene_columns["morans_i"][genes] = estimate_gene_morans_i(self.model, inputs.graph, genes)
        yield GENES_TABLE, gene_columns
        if self._matrix_indices is not None:
            yield MATRIX_TABLE, self._build_matrix_table(*self._matrix_indices)
        if inputs.regions is not None:
            yield from zip((REGIONS_TABLE, REGION_GENES_TABLE), self._build_region_tables(inputs.regions), strict=True)
        yield from zip((PROGRAMS_TABLE, PROGRAM_GENES_TABLE), self.build_program_tables(), strict=True)
        if programs.names:
            profiles = programs.reference_scale_profiles
            if inputs.counts is not None:  # uncapped, a program that is a cell state would replace its type
                reference = estimate_reference_profiles(inputs.match.reference)
                profiles = np.column_stack([cap_marker_genes(column, reference, reference) for column in profiles.T])
            yield DISCREPANCY_TABLE, build_type_columns(inputs.match.names, programs.names, profiles, "gene")

    def build_program_tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the tables `programs` and `program_genes`."""
        programs, types = self._diagnostics.programs, np.array(self.inputs.match.reference.types, object)
        names, peak_rows = np.array(programs.names, object), np.nanargmax(programs.proportions, axis=0)
        gene_table, gene_lists = self._rank_genes("program", names, programs.profiles.T, programs.closest_mixtures.T)
        columns = {
            "program": names,
            "mean_share": np.nanmean(programs.proportions, axis=0, dtype=float),
            "n_spots": (programs.proportions >= _PROGRAM_PRESENCE_THRESHOLD).sum(axis=0),
            "peak_spot": self.inputs.slide.spots[peak_rows],
            "peak_share": programs.proportions[peak_rows, np.arange(len(names))],
            "mostly_taken_for": np.array([_format_majority(types, row) for row in programs.type_attribution.T], object),
        }
        return pd.DataFrame(columns | {name: np.array(text, object) for name, text in gene_lists.items()}), gene_table

    def _build_matrix_table(self, rows: np.ndarray, genes: np.ndarray) -> dict[str, Any]:
        """Return the residuals of `rows` × `genes` in long format."""
        observed, expected, standardized = (array.ravel() for array in self.model.compute_dense_residuals(rows, genes))
        spot_codes, gene_codes = np.divmod(np.arange(len(observed), dtype=np.int32), len(genes))
        columns = {"spot": pd.Categorical.from_codes(spot_codes, self.inputs.slide.spots[rows])}
        columns["gene"] = pd.Categorical.from_codes(gene_codes, self.inputs.match.names[genes])
        columns |= {"observed": observed, "expected": expected, "residual": observed - expected}
        return columns | {self.model.residual_column: standardized}

    def _build_region_tables(self, regions: pd.Categorical) -> tuple[dict[str, Any], pd.DataFrame]:
        """Return the tables `regions` and `region_genes`."""
        names, codes = list(regions.categories), np.where(self._is_missing, -1, regions.codes)
        statistics = {name: self.spot_columns[name] for name in ("mismatch", "flagged", "unexplained_share")}
        groups = pd.DataFrame(statistics, copy=False).groupby(codes)
        summary = groups.agg({"mismatch": "median", "flagged": "mean", "unexplained_share": "mean"})
        summary = summary.rename(columns={"mismatch": "median_mismatch", "flagged": "flagged_share"})
        gene_table, gene_lists = self._rank_genes("region", names, *self.model.compute_group_sums(codes, len(names)))
        columns = {"region": names, "n_spots": np.bincount(codes[codes >= 0], minlength=len(names))}
        return columns | summary.reindex(range(len(names))).to_dict("series") | gene_lists, gene_table

    def _rank_genes(self, key: str, names: Any, observed: np.ndarray, expected: np.ndarray) -> _GeneRanking:
        """Return each row's genes with the largest excess and deficit, as a long table and as two text columns."""
        scores, gene_names = self.model.standardize_differences(observed, expected), self.inputs.match.names
        indices, gene_lists = [np.empty((2, 0), int)], {name: list[str]() for name in _GENE_LISTS.split()}
        for row, row_scores in enumerate(scores):
            for text_column, signed_scores in zip(gene_lists.values(), (row_scores, -row_scores), strict=True):
                genes = find_top_k_indices(signed_scores, min(_MAX_RANKED_GENES, int((signed_scores > 0).sum())))
                text_column.append(GENE_SEPARATOR.join(gene_names[genes[:_MAX_SUMMARY_GENES]]) or "none")
                indices.append(np.array([np.full(len(genes), row), genes]))
        rows, genes = np.concatenate(indices, axis=1)
        values = {"observed": observed[rows, genes], "expected": expected[rows, genes], "score": scores[rows, genes]}
        return pd.DataFrame({key: np.array(names, object)[rows], "gene": gene_names[genes], **values}), gene_lists


def _format_majority(types: np.ndarray, fractions: np.ndarray) -> str:
    """Join the smallest set of types whose fractions sum to more than 0.5."""
    order = find_top_k_indices(fractions, len(fractions))
    return " + ".join(types[order[: np.searchsorted(np.cumsum(fractions[order]), 0.5, "right") + 1]])
