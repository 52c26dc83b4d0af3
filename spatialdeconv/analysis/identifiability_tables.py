"""The tables of `residuals` that describe the reference: types, pairs, absorption and atlas matches."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from spatialdeconv.analysis.residual_inputs import ResidualInputs
from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.datatypes.table_specs import OutputTable, define_table
from spatialdeconv.diagnostics import identifiability
from spatialdeconv.diagnostics.base import ResidualDiagnostics
from spatialdeconv.diagnostics.identifiability import (
    Absorption,
    ProfileIdentifiability,
    compute_damped_cosine_similarity,
)
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.numerics.simplex import MAX_STANDARD_ERROR
from spatialdeconv.preprocessing.gene_matching import build_gene_keys, sum_rows
from spatialdeconv.runtime.events import emit_warning

_ABSORBABILITY = "absorbable mostly_taken_for residual_unconstrained residual_sum_to_one residual_simplex divergence"
TYPES_TABLE = define_table(
    "types",
    "Most confusable type and absorbability of each type",
    f"type mean_share moved_by_platform moved_by_learning nearest_type split_error confusable {_ABSORBABILITY}",
)
PAIRS_TABLE = define_table(
    "pairs", "Standard error of the split between two types", "type_a type_b standard_error confusable counts_needed"
)
ABSORBABILITY_TABLE = define_table(
    "absorbability", "Residual of each profile after regression on the other types", f"profile kind {_ABSORBABILITY}"
)
ABSORPTION_TABLE = define_table(
    "absorption", "Coefficients of those regressions", "profile kind absorbed_by unconstrained sum_to_one simplex"
)
ATLAS_MATCHES_TABLE = define_table(
    "atlas_matches", "Atlas types by similarity to each program", "program rank atlas_type similarity", is_optional=True
)
REFERENCE_TABLES = (TYPES_TABLE, PAIRS_TABLE, ABSORBABILITY_TABLE, ABSORPTION_TABLE, ATLAS_MATCHES_TABLE)

type _Absorptions = dict[tuple[str, str], Absorption]  # by the columns `kind` and `profile`


class AlignedAtlas(NamedTuple):
    """An atlas restricted to the shared genes."""

    types: tuple[str, ...]
    genes: np.ndarray  # indices of the shared genes that the atlas covers
    means: np.ndarray  # (len(genes), len(types))


def align_atlas(inputs: ResidualInputs) -> AlignedAtlas | None:
    """Match the genes of `inputs.atlas`, if there is one, and raise `DataError` if a profile has none of them."""
    if inputs.atlas is None:
        return None
    return match_atlas_genes(inputs.atlas, inputs.match.reference.genes, inputs.ignore_case, inputs.model.weights)


def match_atlas_genes(
    atlas: Reference, shared_genes: pd.DataFrame, ignore_case: bool, weights: np.ndarray | None = None
) -> AlignedAtlas:
    """Align `atlas` with `shared_genes`. A gene counts as used unless its entry of `weights` (n_genes,) is 0."""
    shared_keys, atlas_keys, _ = build_gene_keys(shared_genes, atlas.genes, ignore_case)
    genes = np.flatnonzero(shared_keys.isin(atlas_keys) & ~shared_keys.duplicated())
    means = sum_rows(atlas.means, shared_keys[genes].get_indexer(atlas_keys), len(genes))
    if (weights is not None and not weights[genes].any()) or not means.any(axis=0).all():
        raise DataError(
            f"{atlas.source_name}: a profile has none of the genes used. It has {format_name_list(atlas.genes['name'])}"
            f", and the reference has {format_name_list(shared_genes['name'])}. Use the same kind of identifier."
        )
    if 2 * len(genes) < len(shared_genes):
        emit_warning(f"{atlas.source_name}: covers only {len(genes)} of the {len(shared_genes)} shared genes.")
    return AlignedAtlas(atlas.types, genes, means)


def iter_tables(
    inputs: ResidualInputs, fitted: ProfileIdentifiability, diagnostics: ResidualDiagnostics, atlas: AlignedAtlas | None
) -> Iterator[OutputTable]:
    """Yield REFERENCE_TABLES. Pairs are evaluated on the `fitted` profiles, absorption on the uncorrected ones."""
    reference, programs = inputs.match.reference, diagnostics.programs
    pairs = _build_pair_table(fitted, reference.types, diagnostics.noise_variance)
    yield PAIRS_TABLE, pairs

    uncorrected = type(fitted)(fitted.convert_means(reference.means), fitted.weights)
    program_profiles = dict(zip(programs.names, programs.reference_scale_profiles.T, strict=True))
    absorptions: _Absorptions = {}
    for index, name in enumerate(reference.types if len(reference.types) > 1 else ()):
        absorptions["type", name] = uncorrected.compute_absorption(uncorrected.profiles[:, index], index)
    for name, profile in program_profiles.items():
        absorptions["program", name] = uncorrected.compute_absorption(profile)
    if atlas is not None:
        matches, candidates = _match_atlas_types(fitted, reference.means, atlas, program_profiles)
        absorptions |= {("candidate", name): absorption for name, absorption in candidates.items()}
        yield ATLAS_MATCHES_TABLE, matches
    absorbability, coefficients = _build_absorption_tables(reference.types, absorptions)
    yield from ((ABSORBABILITY_TABLE, absorbability), (ABSORPTION_TABLE, coefficients))

    mean_proportions = inputs.proportions.mean(axis=0, where=~np.isnan(inputs.proportions[:, :1]))
    types = pd.DataFrame({"type": reference.types, "mean_share": mean_proportions, **inputs.type_columns})
    ordered_pairs = pd.concat([pairs, pairs.rename(columns={"type_a": "type_b", "type_b": "type_a"})])
    nearest = ordered_pairs.sort_values("standard_error", ascending=False, kind="stable").drop_duplicates("type_a")
    nearest = nearest.set_index("type_a").rename(columns={"type_b": "nearest_type", "standard_error": "split_error"})
    types = types.join(nearest[["nearest_type", "split_error", "confusable"]], on="type")
    type_absorbability = absorbability[absorbability["kind"] == "type"].set_index("profile").drop(columns="kind")
    yield TYPES_TABLE, types.join(type_absorbability, on="type")


def _build_pair_table(fitted: ProfileIdentifiability, types: tuple[str, ...], noise_variance: float) -> pd.DataFrame:
    """Return one row per pair of types, in ascending order of Fisher information."""
    first, second = np.triu_indices(len(types), 1)
    information, names = fitted.compute_pair_information()[first, second], np.array(types, object)
    unit_variances = 1 / np.where(information > 1e-12 * np.trace(fitted.gram), information, np.nan)
    errors = np.fmin(np.sqrt(unit_variances * noise_variance), MAX_STANDARD_ERROR)
    pairs = pd.DataFrame({"type_a": names[first], "type_b": names[second], "standard_error": errors})
    pairs["confusable"] = errors > identifiability.CONFUSABLE_ERROR_THRESHOLD
    return pairs.assign(**fitted.build_depth_columns(unit_variances)).iloc[np.argsort(information, kind="stable")]


def _match_atlas_types(
    fitted: ProfileIdentifiability, reference_means: np.ndarray, atlas: AlignedAtlas, programs: dict[str, np.ndarray]
) -> tuple[pd.DataFrame, dict[str, Absorption]]:
    """Rank the atlas types by the similarity of their residuals to those of each program; return their absorptions."""
    means, rows = reference_means[atlas.genes], []
    restricted = type(fitted)(fitted.convert_means(means), fitted.weights[atlas.genes])
    absorptions = map(restricted.compute_absorption, fitted.convert_means(atlas.means, means).T)
    candidates = dict(zip(atlas.types, absorptions, strict=True))
    for program, profile in programs.items():
        residuals = restricted.compute_absorption(fitted.restrict_profile(profile, atlas.genes)).gene_residuals
        scores = [compute_damped_cosine_similarity(residuals, fit.gene_residuals) for fit in candidates.values()]
        ranking = sorted(zip(scores, candidates, strict=True), reverse=True)
        rows += [(program, rank, name, similarity) for rank, (similarity, name) in enumerate(ranking, 1)]
    matches = pd.DataFrame(rows, columns=ATLAS_MATCHES_TABLE.columns)
    return matches.astype({"rank": int, "similarity": float}), candidates


def _build_absorption_tables(types: tuple[str, ...], absorptions: _Absorptions) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the tables `absorbability` and `absorption`."""
    summary_rows, coefficient_rows = [], []
    for (kind, name), fit in absorptions.items():
        other_types = [other for other in types if (kind, name) != ("type", other)]
        main_type = other_types[fit.coefficients[2].argmax()]
        summary_rows.append((name, kind, fit.is_absorbable, main_type, *fit.relative_residuals, fit.divergence))
        coefficient_rows += [(name, kind, *row) for row in zip(other_types, *fit.coefficients, strict=True)]
    absorbability = pd.DataFrame(summary_rows, columns=ABSORBABILITY_TABLE.columns)
    return absorbability, pd.DataFrame(coefficient_rows, columns=ABSORPTION_TABLE.columns)
