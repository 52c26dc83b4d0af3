import pandas as pd
import pytest

from spatialdeconv.errors import DataError
from spatialdeconv.readers.edge_list import read_edges, read_graph
from spatialdeconv.runtime.events import collect_events
from support.vendor_writers import write_input_file

SPOTS = pd.Index(["a", "b", "c"])


def test_third_column_is_weight_when_header_is_absent(tmp_path):
    assert read_edges(write_input_file(tmp_path / "a.tsv", "a\tb\t0.5\nb\tc\t2\n"))["weight"].tolist() == [0.5, 2]


@pytest.mark.parametrize("name", ["score", "column 3"])
def test_unrecognized_numeric_column_is_rejected(name, tmp_path):
    with pytest.raises(DataError, match=f"unrecognized numeric column '{name}'"):
        read_edges(write_input_file(tmp_path / "a.csv", f"source,target,{name}\na,b,3\n"))


def test_graph_drops_duplicates_self_loops_and_unknown_spots(tmp_path):
    path = write_input_file(tmp_path / "a.csv", "from,to,w\nb,c,2\na,b,1\nb,a,1\nc,c,1\nc,z,1\n")
    with collect_events() as events:
        graph = read_graph(path, SPOTS)
    assert list(zip(graph.source, graph.target, graph.weight, strict=True)) == [(0, 1, 1), (1, 2, 2)]
    assert len(events.warnings) == 2


@pytest.mark.parametrize(("rows", "expected_message"), [("a,b,1\nb,a,2\n", "listed twice"), ("a,b,-1\n", "weight -1")])
def test_invalid_weight_is_rejected(rows, expected_message, tmp_path):
    with pytest.raises(DataError, match=expected_message):
        read_graph(write_input_file(tmp_path / "a.csv", "source,target,weight\n" + rows), SPOTS)
