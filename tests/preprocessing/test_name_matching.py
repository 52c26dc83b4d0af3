"""Matching of types, regions and genes across spellings and species."""

import numpy as np
import pandas as pd
import pytest

from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.datatypes.dataset import build_gene_table
from spatialdeconv.errors import DataError
from spatialdeconv.preprocessing.gene_matching import build_gene_keys
from spatialdeconv.preprocessing.name_matching import match_type_names, merge_label_spellings
from spatialdeconv.preprocessing.orthologs import translate_reference

TYPES = ["L2/3 IT", "CD14+ Mono", "5-HT cell"]
SYMBOLS = ["Actb", "Nkx2-1", "mt-Co1", "Gfap"]


@pytest.mark.parametrize(
    "names",
    [
        ["L2.3.IT", "CD14..Mono", "X5.HT.cell"],
        ["l2_3_it", "CD14+\u00a0Mono", "5HT cell"],
        [f"q05cell_abundance_w_sf_{name}" for name in TYPES],
        ["prediction.score.L2.3.IT", "prediction.score.CD14..Mono", "prediction.score.5.HT.cell"],
        [f"{name}_fraction" for name in TYPES],
    ],
)
def test_rewritten_types_match(names):
    assert match_type_names(TYPES, names[::-1], "a").tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("available", "requested"), [(["CD16+ NK", "CD16- NK"], "CD16..NK"), (["CD16+ NK"], "CD16- NK"), (["T 1"], "T 2")]
)
def test_ambiguous_or_different_types_do_not_match(available, requested):
    assert match_type_names(available, [requested], "a").tolist() == [-1]


def test_region_spellings_merge_into_most_frequent():
    labels = merge_label_spellings(pd.Categorical(["Layer 1", "layer\u00a01", None, "WM", "Layer 1"]), "a")
    assert (list(labels.categories), labels.codes.tolist()) == (["Layer 1", "WM"], [0, 0, -1, 1, 0])


@pytest.mark.parametrize(
    "template",
    ["GRCm39-{name}", "mm10___{name}", "{name}_ENSMUSG{index:011}", "ENSMUSG{index:011}.2|{name}", "{name}|{index}"],
)
def test_gene_affix_is_ignored(template):
    names = [template.format(name=name, index=index) for index, name in enumerate(SYMBOLS)]
    left_keys, right_keys, _ = build_gene_keys(build_gene_table(SYMBOLS), build_gene_table(names))
    assert list(left_keys) == list(right_keys) == SYMBOLS


def test_only_best_matching_genome_prefix_is_removed():
    names = [f"mm10_{name}" for name in (*SYMBOLS, "C3")] + ["hg19_ACTB", "hg19_GFAP", "hg19_C3"]
    left_keys, right_keys, _ = build_gene_keys(build_gene_table([*SYMBOLS, "C3"]), build_gene_table(names))
    assert right_keys.isin(left_keys).tolist() == [True] * 5 + [False] * 3


def test_orthologs_keep_only_one_to_one_pairs():
    reference = Reference("a", build_gene_table(["Trp53", "Ins1", "Ins2", "Gm1", "Actb"]), ("T",), np.c_[1:6])
    columns = [
        ["many", "many", "one", "one", ""],
        ["E3", "E3", "E2", "E1", ""],
        ["Ins1", "Ins2", "Actb", "Trp53", "Gm1"],
    ]
    slide_genes = build_gene_table(["E1", "E2", "E3"], ["TP53", "ACTB", "INS"])
    translated = translate_reference(reference, slide_genes, list(map(pd.Index, columns)), "b")
    assert dict(zip(translated.genes["name"], translated.means[:, 0], strict=True)) == {"TP53": 1, "ACTB": 5}
    with pytest.raises(DataError, match="no one-to-one pair"):
        translate_reference(reference, slide_genes, list(map(pd.Index, columns[:2])), "b")
