"""Weight rules and input errors of `build-graph`."""

import json

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from spatialdeconv.numerics.count_splitting import CountSplitter
from spatialdeconv.numerics.hashing import hash_names
from spatialdeconv.numerics.sparse_counts import SparseCounts
from support.projects import SAMPLE_DIRECTORY

SLIDE_PATH = SAMPLE_DIRECTORY / "spots.h5ad"
EXPRESSION_RULES = [{"rule": "expression"}]


@pytest.fixture
def compute_weights(run_cli, tmp_path):
    """Return a function that builds a graph, by default of four collinear spots, and maps edge names to weights."""
    (tmp_path / "line.csv").write_text("spot,x,y\na,0,0\nb,10,0\nc,20,0\nd,30,0\n")

    def run_build_graph(rules, slide_path=tmp_path / "line.csv", file_name="graph.parquet"):
        config_path, output_path = tmp_path / "config.yaml", tmp_path / file_name
        config_path.write_text(f"graphs:\n  other: {{}}\n  weighted:\n    weights: {rules}\n")
        run_cli("build-graph", slide_path, "-c", config_path, "--graph-name", "weighted", "-o", output_path)
        table = pd.read_csv(output_path, sep="\t") if output_path.suffix == ".tsv" else pd.read_parquet(output_path)
        assert list(table) == ["source", "target", "distance", "weight"]
        return dict(zip(table["source"] + table["target"], table["weight"], strict=True))

    return run_build_graph


def test_override_rule_applies_after_multiplicative_rules(compute_weights, tmp_path):
    (tmp_path / "regions.tsv").write_text("spot\tlayer\nd\tL2\nc\tL2\nb\tL1\na\tL1\n")
    (tmp_path / "edges.tsv").write_text("source\ttarget\tweight\nd\tc\t7\na\td\t0.5\n")
    rules = [
        {"rule": "overrides", "table": "edges.tsv"},
        {"rule": "uniform", "weight": 2},
        {"rule": "distance", "kernel": "exponential", "scale": 2},
        {"rule": "regions", "table": "regions.tsv", "across": 0.05},
    ]
    expected = {"ab": 2 * np.exp(-0.5), "bc": 0.1 * np.exp(-0.5), "cd": 7, "ad": 0.5}
    assert compute_weights(rules) == pytest.approx(expected)


def test_cut_edges_split_components_and_unlabeled_spots_keep_edges(compute_weights, tmp_path):
    (tmp_path / "regions.tsv").write_text("spot\tlayer\na\tL1\nb\tL2\nc\tL2\n")
    rules = [{"rule": "regions", "table": "regions.tsv", "across": 0}]
    assert compute_weights(rules, file_name="graph.tsv") == {"ab": 0, "bc": 1, "cd": 1}
    run_record = json.loads((tmp_path / "graph.tsv.json").read_text())
    assert (run_record["graph"]["n_components"], run_record["graph"]["n_isolated"]) == (2, 1)
    assert "1 spots have no region" in run_record["warnings"][0]


def test_feature_rule_downweights_edge_at_discontinuity(compute_weights, tmp_path):
    (tmp_path / "histology.tsv").write_text("spot\tstain\tconstant\na\t5\t1\nb\t5\t1\nc\t90\t1\nd\t90\t1\n")
    weights = compute_weights([{"rule": "features", "table": "histology.tsv"}])
    assert weights["ab"] == weights["cd"] == 1
    assert weights["bc"] < 0.2


@pytest.mark.parametrize("kernel", ["gaussian", "exponential", "inverse"])
def test_duplicate_coordinates_give_unit_weight_and_no_self_loops(compute_weights, tmp_path, kernel):
    (tmp_path / "spots.tsv").write_text("spot\tx\ty\na\t0\t0\nb\t0\t0\nc\t1\t0\nd\t2\t0\ne\t3\t0\n")
    weights = compute_weights([{"rule": "distance", "kernel": kernel}], tmp_path / "spots.tsv")
    assert weights["ab"] == max(weights.values()) == 1
    assert all(source != target for source, target in weights)


def test_expression_rule_downweights_layer_boundaries(compute_weights, tmp_path):
    weights = compute_weights(EXPRESSION_RULES, SLIDE_PATH, "graph.tsv")
    run_record = json.loads((tmp_path / "graph.tsv.json").read_text())
    assert run_record["split"]["seed"] == 0
    assert "unstable" in run_record["warnings"][0]
    layers = pd.read_csv(SAMPLE_DIRECTORY / "regions.tsv", sep="\t", index_col="spot")["layer"].to_dict()
    is_boundary = np.array([layers[name[:10]] != layers[name[10:]] for name in weights])
    values = np.array(list(weights.values()))
    assert values[is_boundary].mean() < 0.5 * values[~is_boundary].mean()


def test_expression_rule_ignores_held_out_counts(compute_weights, tmp_path, monkeypatch):
    expected, adata = compute_weights(EXPRESSION_RULES, SLIDE_PATH, "graph.tsv"), anndata.read_h5ad(SLIDE_PATH)
    splitter = CountSplitter(hash_names(adata.obs_names), hash_names(adata.var_names), 0)
    adata.X = sp.csr_matrix(splitter.split(SparseCounts.from_matrix(adata.X))[0].to_scipy())
    adata.write_h5ad(tmp_path / "training.h5ad")
    monkeypatch.setattr(CountSplitter, "split", lambda self, counts: (counts, None))
    assert compute_weights(EXPRESSION_RULES, tmp_path / "training.h5ad") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("radius", "hint"), [(1, "Increase `radius`"), (1e5, "smaller `radius`")])
def test_radius_in_wrong_units_is_rejected(run_cli, tmp_path, radius, hint):
    output_path = tmp_path / "graph.tsv"
    assert hint in run_cli("build-graph", SLIDE_PATH, "--radius", radius, "-o", output_path, exit_status=1).stderr
    assert not output_path.exists()
