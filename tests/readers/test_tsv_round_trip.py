"""TSV output escapes formula-like names. Reading it as input restores them."""

import numpy as np
import pandas as pd
import pytest

from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.datatypes.dataset import build_gene_table
from spatialdeconv.datatypes.names import build_type_columns
from spatialdeconv.readers.annotation_tables import read_spot_labels
from spatialdeconv.readers.edge_list import read_graph
from spatialdeconv.readers.formats.reference_summary import build_summary_columns
from spatialdeconv.readers.proportions import read_proportions
from spatialdeconv.storage.tables import write_table
from support.vendor_writers import read_reference_from, write_input_file

NAMES = ("=1+1", "+a", "-2+3", "@b", "'=quoted", "'plain", "-1")
MEANS = np.eye(len(NAMES)) + 1


@pytest.fixture(params=["a.tsv", "a.parquet"])
def table_path(request, tmp_path):
    return tmp_path / request.param


def test_proportions_restore_spot_and_type_names(table_path):
    write_table(table_path, build_type_columns(list(NAMES), NAMES, np.eye(len(NAMES))))
    spots, types, _ = read_proportions(table_path)
    assert tuple(spots) == types == NAMES


def test_edge_list_restores_spot_names(table_path):
    write_table(table_path, {"source": list(NAMES[:-1]), "target": list(NAMES[1:])})
    graph = read_graph(table_path, pd.Index(NAMES))
    assert graph.source.tolist() == (graph.target - 1).tolist() == list(range(len(NAMES) - 1))


def test_reference_summary_restores_gene_type_and_class_names(table_path):
    summary = Reference("atlas", build_gene_table(NAMES), NAMES, MEANS, classes=NAMES)
    write_table(table_path, build_summary_columns(summary))
    reference = read_reference_from(table_path)
    assert tuple(reference.genes["id"]) == reference.types == reference.classes == NAMES


def test_profiles_restore_gene_and_type_names(table_path):
    write_table(table_path, build_type_columns(list(NAMES), NAMES, MEANS, "gene"))
    reference = read_reference_from(table_path)
    assert tuple(reference.genes["name"]) == reference.types == NAMES


def test_csv_input_is_not_unescaped(tmp_path):
    assert list(read_spot_labels(write_input_file(tmp_path / "a.csv", "spot,region\ns1,'=a\n"))) == ["'=a"]
