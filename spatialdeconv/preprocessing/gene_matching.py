"""Matching of genes between a slide and a reference, by ID or by symbol."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.config.inputs import GeneSettings
from spatialdeconv.datatypes.containers import Reference, Slide
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.numerics.hashing import hash_names
from spatialdeconv.preprocessing.counts import get_count_source
from spatialdeconv.preprocessing.gene_affixes import strip_gene_affixes
from spatialdeconv.preprocessing.name_matching import to_r_name
from spatialdeconv.runtime.events import emit_warning

logger = logging.getLogger(__name__)

_VERSIONED_ID_PATTERN = re.compile(r"(ENS[A-Z]*\d{6,})\.\d+")
_DUPLICATE_SUFFIX_PATTERN = re.compile(r"(.+)[-.][1-9]")
_DATE_PATTERN = re.compile(r"(?i)\d{1,2}-(mar|sep|dec|oct)(-\d+)?|(mar|sep|dec|oct)-\d\d|\d{4}-\d\d-\d\d.*")
# An overlap is rejected if it is below both minimums. The fraction refers to the shorter gene list.
_MIN_SHARED_FRACTION = 0.05
_MIN_SHARED_GENES = 200
_LOW_COVERAGE_THRESHOLD = 0.2


@dataclass(frozen=True)
class GeneMatch:
    """The genes that a slide and a reference share.

    Attributes
    ----------
    columns
        Index into `names` for each slide gene, or -1; shape (n_slide_genes,), int32.
    names
        Unique sorted names of the shared genes.
    reference
        The reference restricted to `names`, in that order.
    reasons
        "", "not_in_reference", "not_included" or "excluded" for each slide gene.
    metadata
        The `genes` section of run.json.
    """

    columns: np.ndarray
    names: pd.Index
    reference: Reference
    reasons: np.ndarray
    metadata: dict[str, Any]


def match_genes(
    slide: Slide,
    reference: Reference,
    settings: GeneSettings,
    *,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
) -> GeneMatch:
    """Find the shared genes, summing the values of duplicate names.

    Parameters
    ----------
    slide, reference
        The inputs to match. The slide must have counts.
    settings
        `ignore_case` applies to all names. The paths appear only in messages.
    include, exclude
        Contents of the gene lists: IDs or symbols of either input.
    """
    get_count_source(slide)
    slide_genes, reference_genes = strip_gene_affixes(slide.genes, reference.genes)
    slide, reference = replace(slide, genes=slide_genes), replace(reference, genes=reference_genes)
    slide_keys, reference_keys, matched_by = _select_gene_keys(slide.genes, reference.genes, settings.ignore_case)
    is_shared = slide_keys.isin(reference_keys)
    _validate_overlap(slide, reference, slide_keys[is_shared].nunique(), settings.ignore_case)
    reasons = np.where(is_shared, "", "not_in_reference").astype(object)
    gene_tables = (slide.genes.set_axis(slide_keys), reference.genes.set_axis(reference_keys))
    if include is not None:
        listed_keys = _find_listed_keys(include, settings.include or "include", settings.ignore_case, gene_tables)
        reasons[is_shared & ~slide_keys.isin(listed_keys)] = "not_included"
    if exclude is not None:
        listed_keys = _find_listed_keys(exclude, settings.exclude or "exclude", settings.ignore_case, gene_tables)
        reasons[is_shared & slide_keys.isin(listed_keys)] = "excluded"
    if not (reasons == "").any():
        list_name = settings.include or settings.exclude or "include, exclude"
        raise DataError(f"{list_name}: removes all shared genes. Check the gene list.")
    genes = _assign_unique_names(gene_tables[1][reference_keys.isin(slide_keys[reasons == ""])])
    rows, columns = genes.index.get_indexer(reference_keys), genes.index.get_indexer(slide_keys).astype(np.int32)
    means = sum_rows(reference.means, rows, len(genes))
    variances = None if reference.variances is None else sum_rows(reference.variances, rows, len(genes))
    shared_reference = replace(reference, genes=genes.reset_index(drop=True), means=means, variances=variances)
    n_summed = int((columns >= 0).sum() + (rows >= 0).sum() - 2 * len(genes))
    metadata = {"matched_by": matched_by, "n_slide_genes": len(slide_keys), "n_reference_genes": len(reference_keys)}
    metadata |= {"n_shared": len(genes), "n_repeats_summed": n_summed}
    for reason, names in (("not_included", include), ("excluded", exclude)):
        if names is not None:
            metadata[f"n_{reason}"] = int((reasons == reason).sum())
    logger.info(
        f"Genes: {len(genes):,} shared, by {matched_by}, of the slide's {len(slide_keys):,} and the reference's "
        f"{len(reference_keys):,}{f'; {n_summed} duplicate names were summed' if n_summed else ''}."
    )
    return GeneMatch(columns, pd.Index(genes["name"].to_numpy()), shared_reference, reasons, metadata)


def report_count_coverage(shared_counts: float, all_counts: float) -> float:
    """Log and return the fraction of the slide's counts in the shared genes. Warn if it is below 20%."""
    fraction = shared_counts / all_counts if all_counts else 0.0
    message = f"The shared genes contain {fraction:.1%} of the slide's counts. Proportions refer to these counts."
    (emit_warning if fraction < _LOW_COVERAGE_THRESHOLD else logger.info)(message)
    return fraction


def hash_shared_genes(slide: Slide, columns: np.ndarray) -> np.ndarray:
    """Return a uint64 hash per shared gene, from the slide's gene names because `build-graph` has no reference."""
    hashes = np.zeros(columns.max() + 1, np.uint64)
    np.maximum.at(hashes, columns[columns >= 0], hash_names(slide.genes["name"][columns >= 0]))
    return hashes


def align_gene_weights(values: pd.Series, names: pd.Index, ids: pd.Series, source_name: object) -> np.ndarray:
    """Return the weight of each shared gene, shape (n_genes,), looked up in `values` by name and then by ID."""
    weights = values.reindex(names).to_numpy(float)
    weights = np.where(np.isnan(weights), values.reindex(ids).to_numpy(float), weights)
    if len(missing_genes := names[np.isnan(weights)]):
        description = f"{len(missing_genes):,} genes ({format_name_list(missing_genes)})"
        raise DataError(f"{source_name}: has no weight for {description}. Use the weight 0 to exclude a gene.")
    if weights.min() < 0 or not 0 < weights.max() < np.inf:
        actual = f"the weights range from {weights.min():g} to {weights.max():g}"
        raise DataError(
            f"{source_name}: {actual}; expected finite non-negative weights, at least one of them positive."
        )
    return weights


def sum_rows(values: np.ndarray, rows: np.ndarray, n_rows: int) -> np.ndarray:
    """Add row i of `values` to row `rows[i]` of a zero matrix of shape (n_rows, n_columns), skipping the index -1."""
    sums = np.zeros((n_rows, values.shape[1]))
    is_duplicate = pd.Index(rows).duplicated()
    assign_mask, add_mask = (rows >= 0) & ~is_duplicate, (rows >= 0) & is_duplicate
    sums[rows[assign_mask]] = values[assign_mask]
    np.add.at(sums, rows[add_mask], values[add_mask])
    return sums


def build_gene_keys(
    left_genes: pd.DataFrame, right_genes: pd.DataFrame, ignore_case: bool = False
) -> tuple[pd.Index, pd.Index, str]:
    """Return a key per row of each gene table, equal for the same gene, and the identifier used: "ID" or "name"."""
    return _select_gene_keys(*strip_gene_affixes(left_genes, right_genes), ignore_case)


def _select_gene_keys(
    left_genes: pd.DataFrame, right_genes: pd.DataFrame, ignore_case: bool
) -> tuple[pd.Index, pd.Index, str]:
    left, right = _build_key_candidates(left_genes, ignore_case), _build_key_candidates(right_genes, ignore_case)
    # IDs are unambiguous, so symbols are used only if they match over 10% more genes.
    scores = {
        (left_column, right_column): len(set(left[left_column]) & set(right[right_column]))
        * (1.1 if left_column == right_column == "id" else 1)
        for left_column in left
        for right_column in right
    }
    left_column, right_column = max(scores, key=scores.__getitem__)
    if "id" in (left_column, right_column):
        return left[left_column], right[right_column], "ID"
    return *_reconcile_symbols(left["name"], right["name"]), "name"


def _build_key_candidates(genes: pd.DataFrame, ignore_case: bool) -> dict[str, pd.Index]:
    """Normalize the `id` and `name` columns, omitting `id` if it equals `name`."""
    ids, names = normalize_gene_names(genes["id"], ignore_case), normalize_gene_names(genes["name"], ignore_case)
    return {"name": names} if ids.equals(names) else {"id": ids, "name": names}


def normalize_gene_names(names: Iterable[str], ignore_case: bool) -> pd.Index:
    """Remove Ensembl versions and the duplicate suffixes of `build_gene_table`."""
    bases = (name.partition("#")[0] for name in np.asarray(names, object).tolist())
    keys = [match[1] if "." in name and (match := _VERSIONED_ID_PATTERN.fullmatch(name)) else name for name in bases]
    return pd.Index([key.upper() for key in keys] if ignore_case else keys, dtype=object)


def _reconcile_symbols(left: pd.Index, right: pd.Index) -> tuple[pd.Index, pd.Index]:
    """Revert the renaming by R, Seurat and scanpy of symbols that have no exact match."""
    left_set, right_set = set(left), set(right)
    left_only, right_only = _index_by_r_name(left_set - right_set), _index_by_r_name(right_set - left_set)
    renames = {left_only[key]: right_only[key] for key in left_only.keys() & right_only.keys()}
    shared = (left_set & right_set) | set(renames.values())
    # `X-1` is a duplicate of `X` only if `X` is shared and `X-1` is not: NKX2-1 is a distinct gene.
    for name in (left_set ^ right_set) - shared - renames.keys():
        if (match := _DUPLICATE_SUFFIX_PATTERN.fullmatch(name)) and match[1] in shared:
            renames[name] = match[1]
    if not renames:
        return left, right
    return left.map(lambda name: renames.get(name, name)), right.map(lambda name: renames.get(name, name))


def _index_by_r_name(names: set[str]) -> dict[str, str]:
    """Key each name by the form that R's `make.names` would give it, omitting ambiguous keys."""
    originals = pd.Series(list(names), dtype=object)
    originals.index = pd.Index(list(map(to_r_name, originals)))
    return originals[~originals.index.duplicated(keep=False)].to_dict()


def _validate_overlap(slide: Slide, reference: Reference, n_shared: int, ignore_case: bool) -> None:
    """Reject an overlap that indicates different species or identifier types, and warn about date-like names."""
    slide_genes, reference_genes = slide.genes["name"], reference.genes["name"]
    for source_name, names in ((slide.source_name, slide_genes), (reference.source_name, reference_genes)):
        if dates := format_name_list(name for name in names.tolist() if "-" in name and _DATE_PATTERN.fullmatch(name)):
            emit_warning(f"{source_name}: a spreadsheet appears to have converted gene names to dates ({dates}).")
    max_shared = min(len(slide_genes), len(reference_genes))
    if 2 * n_shared >= max_shared:
        return
    n_case_insensitive = len(set(slide_genes.str.upper()) & set(reference_genes.str.upper()))
    if not ignore_case and n_case_insensitive > 2 * n_shared:
        hint = (
            f"{n_case_insensitive:,} match case-insensitively, as mouse and human symbols do. "
            "Add --orthologs with a table of gene pairs, or --ignore-gene-case, which is not an ortholog mapping."
        )
    elif n_shared < min(_MIN_SHARED_FRACTION * max_shared, _MIN_SHARED_GENES):
        hint = (
            "Both must use the same species, unless --orthologs is set, and the same identifier type (ID or symbol). "
            "If a table is transposed, add --genes-in or --reference-genes-in."
        )
    else:
        return
    raise DataError(
        f"Only {n_shared:,} genes are shared. {slide.source_name} has {len(slide_genes):,} "
        f"({format_name_list(slide_genes)}) and {reference.source_name} has {len(reference_genes):,} "
        f"({format_name_list(reference_genes)}). {hint}"
    )


def _find_listed_keys(
    names: Iterable[str], list_name: object, ignore_case: bool, gene_tables: tuple[pd.DataFrame, ...]
) -> list[str]:
    """Return the index values of the rows of `gene_tables` whose ID or symbol is in `names`."""
    requested = normalize_gene_names(names, ignore_case)
    keys: list[str] = []
    for genes in gene_tables:
        for column in ("id", "name"):
            keys.extend(genes.index[normalize_gene_names(genes[column], ignore_case).isin(requested)])
    if not keys:
        raise DataError(
            f"{list_name}: none of the listed genes ({format_name_list(requested)}) is in the slide "
            f"({format_name_list(gene_tables[0]['name'])}) or the reference. Check the gene list."
        )
    return keys


def _assign_unique_names(genes: pd.DataFrame) -> pd.DataFrame:
    """Keep one reference gene per key, append the ID to duplicate symbols, and sort by name."""
    if genes.index.has_duplicates:
        genes = genes.sort_values(["name", "id"])
        genes = genes[~genes.index.duplicated()]
    is_duplicate = genes["name"].duplicated(keep=False)
    qualified_names = genes["name"][is_duplicate] + "_" + genes["id"][is_duplicate]
    return genes.assign(name=genes["name"].mask(is_duplicate, qualified_names)).sort_values("name")
