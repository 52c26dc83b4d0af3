"""Translation of a reference's genes to those of a slide from another species."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd

from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.preprocessing.gene_matching import normalize_gene_names

logger = logging.getLogger(__name__)


def translate_reference(
    reference: Reference, slide_genes: pd.DataFrame, columns: Sequence[pd.Index], source_name: object
) -> Reference:
    """Restrict `reference` to the genes with a one-to-one ortholog on the slide, and name them as the slide does.

    Parameters
    ----------
    reference, slide_genes
        The inputs. The reference keeps its gene IDs.
    columns
        The columns of the ortholog table, with "" for no ortholog. The two that link the most genes are used.
    source_name
        The name of that table in messages.
    """
    columns = [normalize_gene_names(column, ignore_case=False) for column in columns]
    reference_rows = [_find_gene_rows(reference.genes, column) for column in columns]
    slide_rows = [_find_gene_rows(slide_genes, column) for column in columns]

    def count_links(pair: tuple[int, ...]) -> int:
        is_linked = (reference_rows[pair[0]] >= 0) & (slide_rows[pair[1]] >= 0)
        return len(np.unique(reference_rows[pair[0]][is_linked]))

    source, target = max(permutations(range(len(columns)), 2), key=count_links)
    pairs = pd.DataFrame({"source": columns[source], "target": columns[target]})
    pairs = pairs[(pairs != "").all(axis=1)].drop_duplicates()
    # Paralogs are judged on the whole table, so that the result does not depend on the genes of a panel.
    rows = pairs.index[~pairs["source"].duplicated(keep=False) & ~pairs["target"].duplicated(keep=False)].to_numpy()
    rows = rows[(reference_rows[source][rows] >= 0) & (slide_rows[target][rows] >= 0)]
    if not len(rows):
        raise DataError(
            f"{source_name}: has no one-to-one pair of a gene of the reference "
            f"({format_name_list(reference.genes['name'])}) and a gene of the slide "
            f"({format_name_list(slide_genes['name'])}). Provide one column of IDs or symbols for each species."
        )
    n_ambiguous = count_links((source, target)) - len(rows)
    logger.info(f"Orthologs: {len(rows):,} one-to-one pairs; excluded {n_ambiguous:,} genes with several orthologs.")
    # Rows of the reference that repeat a symbol get the same ortholog, and are summed by `match_genes`.
    target_rows, source_names = slide_rows[target][rows], columns[source][rows]
    id_indices, name_indices = (
        source_names.get_indexer(normalize_gene_names(reference.genes[column], False)) for column in ("id", "name")
    )
    pair_indices = np.where(id_indices >= 0, id_indices, name_indices)
    keep_mask = pair_indices >= 0
    names = slide_genes["name"].to_numpy()[target_rows[pair_indices[keep_mask]]]
    genes = reference.genes[keep_mask].reset_index(drop=True).assign(name=pd.Series(names, dtype=object))
    variances = None if reference.variances is None else reference.variances[keep_mask]
    return replace(reference, genes=genes, means=reference.means[keep_mask], variances=variances)


def _find_gene_rows(genes: pd.DataFrame, names: pd.Index) -> np.ndarray:
    """Return the first row of `genes` whose ID, or else whose symbol, is each of `names`, or -1."""
    keys = normalize_gene_names([*genes["id"], *genes["name"]], ignore_case=False)
    rows = pd.Series(np.tile(np.arange(len(genes)), 2), keys)
    return rows[~keys.duplicated()].reindex(names, fill_value=-1).to_numpy()
