import pandas as pd
import pytest

from spatialdeconv.errors import DataError
from support.vendor_writers import read_dense_counts, read_reference_from, read_slide_from, write_input_file


@pytest.fixture
def ambiguous_table(tmp_path):
    return write_input_file(tmp_path / "a.csv", ",p,q\na,6,1\nb,4,9\n")


@pytest.mark.parametrize(("header", "row_indices"), [("index", [0, 3, 4, 8, 9]), ("No", [1, 2, 3, 4, 5])])
def test_row_index_is_not_read_as_cell_type(header, row_indices, tmp_path):
    rows = "".join(f"{index},g{index},{10 - index},7\n" for index in row_indices)
    assert read_reference_from(write_input_file(tmp_path / "a.csv", f"{header},gene,A,B\n{rows}")).types == ("A", "B")


@pytest.mark.parametrize(
    "content",
    [
        "spot,a,b\nq,6,4\n",
        "gene,q\na,6\nb,4\n",
        ",a,b\nAAACAAGTATCTCCCA-1,6,4\n",
        ",AAACAAGTATCTCCCA.1\na,6\nb,4\n",
        ",q\nActb,6\nb,4\n",
        "gene_id,symbol,length,q\nE1,a,900,6\nE2,b,800,4\n",
    ],
)
def test_orientation_is_detected_from_names(content, tmp_path):
    assert read_dense_counts(read_slide_from(write_input_file(tmp_path / "a.csv", content))).tolist() == [[6, 4]]


def test_ambiguous_orientation_is_rejected(ambiguous_table):
    with pytest.raises(DataError, match="--genes-in rows"):
        read_slide_from(ambiguous_table)


def test_ambiguous_orientation_uses_genes_in(ambiguous_table):
    assert list(read_slide_from(ambiguous_table, genes_in="columns").spots) == ["a", "b"]


def test_ambiguous_orientation_uses_coordinates(ambiguous_table, tmp_path):
    coordinates_path = write_input_file(tmp_path / "b.csv", "spot,x,y\nq,0,0\np,1,1\n")
    assert list(read_slide_from(ambiguous_table, coordinates=coordinates_path).spots) == ["p", "q"]


def test_ambiguous_orientation_uses_reference_genes_in_fit_and_smooth(ambiguous_table, tmp_path, run_cli):
    reference_path = write_input_file(tmp_path / "c.csv", "gene,A,B\na,9,1\nb,1,9\n")
    edges_path = write_input_file(tmp_path / "d.csv", "source,target\np,q\n")
    run_cli("fit", ambiguous_table, "-r", reference_path, "-o", tmp_path / "fit")
    run_cli("smooth", tmp_path / "fit", "-g", edges_path, "--lambda", 1, "-o", tmp_path / "smooth")
    assert list(pd.read_parquet(tmp_path / "smooth/proportions.parquet")["spot"]) == ["p", "q"]


@pytest.mark.parametrize("key_header", ["gene", "", "NAME"])
def test_type_name_can_equal_key_column_name(key_header, tmp_path):
    path = write_input_file(tmp_path / "a.csv", f"{key_header},spot,NA,1,sample\na,1,2,3,4\nb,5,6,7,8\n")
    reference = read_reference_from(path)
    assert reference.types == ("spot", "NA", "1", "sample")
    assert reference.means[1].tolist() == [5, 6, 7, 8]
