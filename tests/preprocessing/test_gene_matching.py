"""Matching of gene IDs and symbols between a slide and a reference."""

import numpy as np
import pytest
import scipy.sparse as sp

from spatialdeconv.config.inputs import GeneSettings
from spatialdeconv.datatypes.containers import Reference, Slide
from spatialdeconv.datatypes.count_source import InMemoryCountSource
from spatialdeconv.datatypes.dataset import build_gene_table
from spatialdeconv.datatypes.names import to_string_index
from spatialdeconv.errors import DataError
from spatialdeconv.preprocessing.gene_matching import match_genes

IDS = [f"ENSMUSG{index:011d}" for index in range(10)]


def match_gene_names(slide_genes, reference_ids, reference_symbols=None, *, ignore_case=False, **gene_lists):
    """Match against a reference in which gene i has the mean 2**i, so that each sum identifies its terms."""
    counts = InMemoryCountSource(sp.csr_array(np.ones((1, len(slide_genes)))))
    slide = Slide("slide", to_string_index(["s1"]), build_gene_table(slide_genes), counts)
    means = 2.0 ** np.arange(len(reference_ids))[:, None]
    reference = Reference("reference", build_gene_table(reference_ids, reference_symbols), ("T",), means)
    return match_genes(slide, reference, GeneSettings(ignore_case=ignore_case), **gene_lists)


def test_ids_match_across_versions_and_use_reference_symbols():
    match = match_gene_names([f"{IDS[1]}.7", IDS[0], IDS[2], IDS[9]], [f"{IDS[0]}.2", IDS[1], IDS[2]], ["b", "a", "b"])
    assert list(match.names) == ["a", f"b_{IDS[0]}.2", f"b_{IDS[2]}"]
    assert match.columns.tolist() == [0, 1, 2, -1]
    assert match.reasons[-1] == "not_in_reference"


def test_duplicate_and_renamed_symbols_are_reconciled():
    slide_genes = ["TBCE", "TBCE", "NKX2", "NKX2-1", "mt.Co1", "X1700Rik"]
    match = match_gene_names(slide_genes, ["TBCE", "TBCE.1", "NKX2", "NKX2-1", "mt-Co1", "1700Rik"])
    assert list(match.names) == ["1700Rik", "NKX2", "NKX2-1", "TBCE", "mt-Co1"]
    assert match.columns.tolist() == [3, 3, 1, 2, 4, 0]
    assert match.reference.means.ravel().tolist() == [32, 4, 8, 3, 16]


def test_low_overlap_error_lists_genes_of_both_inputs():
    with pytest.raises(DataError, match=r"ENSMUSG.*Actb.*same identifier type"):
        match_gene_names(IDS[:5], ["Actb", "Mbp", "C3"])


def test_case_mismatch_requires_ignore_case():
    with pytest.raises(DataError, match="--ignore-gene-case"):
        match_gene_names(["Actb", "Mbp", "C3"], ["ACTB", "MBP", "C3"])
    assert len(match_gene_names(["Actb", "Mbp"], ["ACTB", "MBP"], ignore_case=True).names) == 2


def test_gene_lists_accept_ids_and_symbols():
    match = match_gene_names(list("abc"), ["E1", "E2", "E3"], list("abc"), include=["E1", "b"], exclude=["E2"])
    assert match.reasons.tolist() == ["", "excluded", "not_included"]
    assert (match.metadata["n_not_included"], match.metadata["n_excluded"]) == (1, 1)


@pytest.mark.parametrize(
    ("exclude", "message"), [(["z"], "none of the listed genes"), (["a", "b"], "all shared genes")]
)
def test_unusable_gene_list_is_rejected(exclude, message):
    with pytest.raises(DataError, match=message):
        match_gene_names(["a", "b"], ["a", "b"], exclude=exclude)
