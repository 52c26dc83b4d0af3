"""Dialect detection and number parsing, through the readers that use them."""

import pandas as pd
import pytest

from spatialdeconv.errors import DataError
from spatialdeconv.readers.annotation_tables import read_gene_list, read_regions, read_spot_labels, read_spot_values
from spatialdeconv.readers.tabular.table import read_table
from support.vendor_writers import read_dense_counts, read_slide_from, write_input_file

PLAIN_CSV = "spot,A,L2/3 IT\ns1,0.25,0.75\ns2,1,0\n"
DIALECTS = {
    "plain": PLAIN_CSV,
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "decimal commas": PLAIN_CSV.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": PLAIN_CSV.replace(",", "\t").replace(".", ","),
    "BOM and CRLF": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "title": "Proportions, second try\n\n" + PLAIN_CSV,
    "padded title": "Proportions,,\nDate:,2024-01-01,\n,,\n" + PLAIN_CSV,
    "comments": "# by a tool, v1, today\n" + PLAIN_CSV + "# end\n",
    "empty rows": PLAIN_CSV.replace("s2", ",,\n  \n\ns2") + ",,\n",
    "trailing delimiters": PLAIN_CSV.replace("\n", ",\n"),
    "padding": PLAIN_CSV.replace(",", " , ").replace("spot", "SPOT"),
    "write.table": '"A" "L2/3 IT"\n"s1" 0.25 0.75\n"s2" 1e+00 0\n',
    "write.csv with row index": '"","barcode","A","L2/3 IT"\n"1","s1",0.25,0.75\n"2","s2",1,0\n',
    "key last": "A,L2/3 IT,spot\n0.25,0.75,s1\n1,0,s2",
}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("file_name", ["a.csv", "a.txt.gz"])
def test_values_are_independent_of_dialect(dialect, file_name, tmp_path):
    table = read_spot_values(write_input_file(tmp_path / file_name, DIALECTS[dialect]))
    assert table.to_dict() == {"A": {"s1": 0.25, "s2": 1}, "L2/3 IT": {"s1": 0.75, "s2": 0}}


@pytest.mark.parametrize("dialect", [*DIALECTS, "quoted delimiter"])
def test_row_major_parser_supports_all_dialects(dialect, tmp_path, monkeypatch):
    monkeypatch.setattr("spatialdeconv.readers.tabular.parser._WIDE_TABLE_THRESHOLD", 1)
    path = write_input_file(tmp_path / "a.csv", DIALECTS.get(dialect, PLAIN_CSV.replace("s1", '"s,1"')))
    slide = read_slide_from(path, require_counts=False, genes_in="columns")
    assert read_dense_counts(slide).tolist() == [[0.25, 0.75], [1, 0]]


def test_quoted_line_break_parses_across_batch_boundary(tmp_path, monkeypatch):
    monkeypatch.setattr("spatialdeconv.readers.tabular.parser._BATCH_BYTES", 1)
    rows = "".join(f'spot{index},"upper\nlayer"\n' for index in range(3))
    plain_rows = "".join(f"other{index},L1\n" for index in range(60))
    labels = read_spot_labels(write_input_file(tmp_path / "a.csv", "spot,region\n" + plain_rows + rows))
    assert list(labels[-3:]) == ["upper\nlayer"] * 3


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("spot\tA\ns1\t1,234\ns2\t5\n", "decimals or thousands"),
        ("spot;A\ns1;1.234\ns2;5\n", "decimals or thousands"),
        ("spot;A\ns1;0,5\ns2;0.5\n", "others have points"),
        ("spot,A\ns1,#DIV/0!\ns2,5\n", "row 's1', column 'A' is '#DIV/0!'"),
        (PLAIN_CSV + "s3,1,0\ns4,1", "has 2 fields; expected 3"),
        (PLAIN_CSV + "Total,1.25,0.75\n", "sum of the others"),
        (PLAIN_CSV + "s1,1,0\n", "more than once"),
        ("s1,0.25,0.75\ns2,1,0\n", "Add a header"),
        ("spot,A\n", "no rows"),
        ("spot,A\ns1,1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_table_error_reports_cause(content, expected_message, tmp_path):
    with pytest.raises(DataError, match=expected_message):
        read_spot_values(write_input_file(tmp_path / "a.csv", content))


def test_names_and_labels_remain_strings(tmp_path):
    path = write_input_file(tmp_path / "a.csv", 'spot,region\n007,NA\n1e3,1\nNA,"a, ""b"""\nx,\n')
    assert read_spot_labels(path).dropna().to_dict() == {"007": "NA", "1e3": "1", "NA": 'a, "b"'}


def test_headerless_labels_keep_first_row(tmp_path):
    assert len(read_spot_labels(write_input_file(tmp_path / "a.tsv", "s1\tL1\ns2\tL1\ns3\tL2\n"))) == 3


def test_gene_list_keeps_first_row(tmp_path):
    assert list(read_gene_list(write_input_file(tmp_path / "a.txt", "Actb\r\n\r\nNA\r\n"))) == ["Actb", "NA"]


def test_has_header_is_true_when_names_equal_placeholders(tmp_path):
    path = write_input_file(tmp_path / "a.csv", "column 1,column 2\na,1\n")
    assert read_table(path, has_header=None).has_header


def test_barcode_row_is_not_detected_as_header(tmp_path):
    path = write_input_file(tmp_path / "a.csv", "AAACAAGTATCTCCCA,pia\nAAACACCAATAACTGC,L1\nAAACAGAGCGACTCCT,L1\n")
    assert list(read_spot_labels(path)) == ["pia", "L1", "L1"]


def test_quoted_comma_is_not_detected_as_delimiter(tmp_path):
    content = '"cell_type"\n"c1" "B cell"\n"c2" "CD4-positive, alpha-beta T cell"\n"c3" "T cell, naive"\n'
    assert read_spot_labels(write_input_file(tmp_path / "a.txt", content))["c3"] == "T cell, naive"


def test_coordinates_are_selected_by_column_name(tmp_path):
    assert read_slide_from(write_input_file(tmp_path / "a.csv", "spot,y,x\na,1,2\n")).coordinates.tolist() == [[2, 1]]


def test_regions_are_aligned_with_spots(tmp_path):
    path = write_input_file(tmp_path / "a.csv", "spot,region\nb,L2\na,L1\n")
    assert read_regions(path, None, pd.Index(["a", "c", "b"])).codes.tolist() == [0, -1, 1]
