"""Columns and values that must not be mistaken for cell types, genes or expression."""

import numpy as np
import pandas as pd
import pytest

from spatialdeconv.config.inputs import GeneSettings
from spatialdeconv.errors import DataError
from spatialdeconv.preprocessing.gene_matching import match_genes
from spatialdeconv.preprocessing.signature_validation import validate_scale_against_slide
from spatialdeconv.readers.annotation_tables import read_gene_list
from spatialdeconv.readers.proportions import read_proportions
from spatialdeconv.runtime.events import collect_events
from support.vendor_writers import read_reference_from, read_slide_from, simulate_small_slide, write_input_file

TYPES = ("B", "T", "NK")
RNG = np.random.default_rng(0)
SIGNATURES = pd.DataFrame(RNG.lognormal(2, 1.2, (200, 3)), pd.Index([f"g{i}" for i in range(200)], name="gene"), TYPES)
PROPORTIONS = pd.DataFrame(RNG.dirichlet([1] * 3, 30), pd.Index([f"s{i}" for i in range(30)], name="spot"), TYPES)


@pytest.mark.parametrize("name", ["entrezgene_id", "HGNC ID", "gene_length", "start_position", "Average", "SD"])
def test_numeric_gene_annotation_is_not_cell_type(tmp_path, name):
    path = write_input_file(tmp_path / "a.csv", SIGNATURES.assign(**{name: np.arange(200) + 7}))
    assert read_reference_from(path).types == TYPES


def test_single_profile_can_be_named_mean(tmp_path):
    assert read_reference_from(write_input_file(tmp_path / "a.csv", "gene,mean\na,2\nb,3\n")).types == ("mean",)


@pytest.mark.parametrize("values", ["#DIV/0!", "n.d.", [f"{i}.5 TPM" for i in range(200)], 7 * np.arange(1, 201)])
def test_signature_column_with_unclear_role_is_rejected(tmp_path, values):
    with pytest.raises(DataError, match="'Mast'"):
        read_reference_from(write_input_file(tmp_path / "a.csv", SIGNATURES.assign(Mast=values)))


def test_unrecognized_text_column_is_reported(tmp_path):
    path = write_input_file(tmp_path / "a.csv", SIGNATURES.assign(pathway=["wnt", "notch"] * 100))
    with collect_events() as events:
        assert read_reference_from(path).types == TYPES
    assert "'pathway'" in events.warnings[0]


def test_header_can_contain_quoted_line_break(tmp_path):
    reference = read_reference_from(write_input_file(tmp_path / "a.csv", SIGNATURES.rename(columns={"T": "CD4\nT"})))
    assert reference.types == ("B", "CD4 T", "NK")
    np.testing.assert_allclose(reference.means, SIGNATURES)


def test_table_without_key_column_is_rejected(tmp_path):
    path = write_input_file(tmp_path / "a.csv", simulate_small_slide().to_frame().reset_index(drop=True))
    with pytest.raises(DataError, match="first column, 'Sym0a'"):
        read_slide_from(path)


def test_marker_indicators_are_rejected(tmp_path):
    with pytest.raises(DataError, match="only 0 and 1"):
        read_reference_from(write_input_file(tmp_path / "a.csv", (SIGNATURES > 20).astype(int)))


@pytest.mark.parametrize(("template", "mean"), [("plate1_B{:02}", 300), ("S{}", 2)])
def test_unlabeled_cells_are_rejected(tmp_path, template, mean):
    counts = np.random.default_rng(0).poisson(mean, (200, 40))
    path = write_input_file(tmp_path / "a.csv", pd.DataFrame(counts, SIGNATURES.index, map(template.format, range(40))))
    with pytest.raises(DataError, match="--labels"):
        read_reference_from(path)


def test_summed_counts_of_numbered_clusters_are_signatures(tmp_path):
    counts = np.random.default_rng(0).poisson(300, (200, 40))
    path = write_input_file(tmp_path / "a.csv", pd.DataFrame(counts, SIGNATURES.index, [f"c{i}" for i in range(40)]))
    assert len(read_reference_from(path).types) == 40


def validate_signatures_on_slide(directory, signatures):
    rng = np.random.default_rng(1)
    counts = rng.poisson(PROPORTIONS @ SIGNATURES.T * rng.lognormal(0, 0.4, 200))
    slide = read_slide_from(
        write_input_file(directory / "a.csv", pd.DataFrame(counts, PROPORTIONS.index, SIGNATURES.index))
    )
    match = match_genes(slide, read_reference_from(write_input_file(directory / "b.csv", signatures)), GeneSettings())
    validate_scale_against_slide(slide, match.reference, match.columns)


@pytest.mark.parametrize("base", [np.e, 2])
def test_log_means_on_small_panel_are_rejected(tmp_path, base):
    with pytest.raises(DataError, match="log scale"):
        validate_signatures_on_slide(tmp_path, np.log1p(SIGNATURES) / np.log(base))


@pytest.mark.parametrize("maximum", [3, 8, 20])
def test_linear_means_with_small_range_are_accepted(tmp_path, maximum):
    validate_signatures_on_slide(tmp_path, SIGNATURES * maximum / SIGNATURES.max(axis=None))


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("prediction.score.max", PROPORTIONS.max(axis=1)),
        ("res_ss", PROPORTIONS["B"] ** 2 / 200),
        ("quality", np.linspace(0.1, 0.9, 30)),
        ("fov", np.arange(30) // 10),
    ],
)
def test_statistic_among_proportions_is_ignored(tmp_path, name, values, scale):
    with collect_events() as events:
        _, types, actual = read_proportions(
            write_input_file(tmp_path / "a.csv", (scale * PROPORTIONS).assign(**{name: values}))
        )
    assert types == TYPES
    assert name in events.warnings[0]
    np.testing.assert_allclose(actual, PROPORTIONS)


def test_sum_of_abundances_is_ignored(tmp_path):
    abundances = PROPORTIONS.mul(np.arange(1, 31), axis=0)
    assert (
        read_proportions(
            write_input_file(tmp_path / "a.csv", abundances.assign(cells_per_spot=abundances.sum(axis=1)))
        )[1]
        == TYPES
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("spot,first_type,min_score,singlet_score\na,B,244.1,333\nb,T,231.5,356\n", "scores are not proportions"),
        ("spot,B,T,NK\na,0.5,0.2,#DIV/0!\nb,0.1,0.2,#DIV/0!\n", "'NK' is '#DIV/0!'"),
        ("B,T,NK\n0.5,0.2,0.3\n0.1,0.2,0.7\n", "first column, 'B'"),
        ("spot,B,T\na,1.05,-0.05\n", "expected a proportion >= 0"),
    ],
)
def test_invalid_proportions_are_rejected(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read_proportions(write_input_file(tmp_path / "a.csv", content))


def test_negative_round_off_is_clipped(tmp_path):
    assert read_proportions(write_input_file(tmp_path / "a.csv", "spot,B,T\na,1,-1.3e-05\n"))[2].tolist() == [[1, 0]]


@pytest.mark.parametrize(
    "content",
    [
        "B,T\nCd19,Cd3e\nCd79a,\n",
        '"","x"\n"1","Cd19"\n"2","Cd3e"\n"3","Cd79a"\n',
        "cluster,gene\nCd4,Cd19\nCd4,Cd3e\nT,Cd79a\n",
    ],
)
def test_gene_list_includes_every_gene_column(tmp_path, content):
    genes = read_gene_list(write_input_file(tmp_path / "a.csv", content))
    assert {name for name in genes if name.startswith("Cd") or name.isdigit()} == {"Cd19", "Cd3e", "Cd79a"}
