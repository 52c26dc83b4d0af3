import io
import runpy

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import jensenshannon

from support.projects import REPOSITORY_ROOT
from support.simulation import simulate_profiles

build_case, score_cases = (
    runpy.run_path(str(REPOSITORY_ROOT / "benchmarks" / name)) for name in ("build_case.py", "score_cases.py")
)


def write_cells(path, profiles, type_names, seed=0):
    """Write 80 simulated cells per type, with more RNA in each later type."""
    codes = np.repeat(np.arange(len(type_names)), 80)
    counts = np.random.default_rng(seed).poisson(profiles.T[codes] * 500 * (1 + codes[:, None]))
    obs = pd.DataFrame({"cell_type": np.array(type_names)[codes]}, [f"c{index}" for index in range(len(codes))])
    var = pd.DataFrame(index=[f"g{index}" for index in range(len(profiles))])
    anndata.AnnData(counts, obs, var).write_h5ad(path)
    return str(path)


@pytest.fixture
def build_arguments(tmp_path):
    profiles = simulate_profiles(np.random.default_rng(0))
    cells = write_cells(tmp_path / "cells.h5ad", profiles, list("ABCD"))
    reference = write_cells(tmp_path / "reference.h5ad", profiles, list("ABCDEF"), seed=1)
    return [cells, reference, "--n-spots", "150", "-o", str(tmp_path / "cases/simulated")]


def test_truth_equals_molecule_fractions_when_types_share_no_gene(tmp_path):
    cells = write_cells(tmp_path / "cells.h5ad", np.eye(4), ["a", "B", "C", "unmatched"])
    reference = write_cells(tmp_path / "reference.h5ad", np.eye(4), list("ABCD"))
    (tmp_path / "names.tsv").write_text("label\tname\na\tA\n")
    options = ["--rename", str(tmp_path / "names.tsv"), "--depth", "400", "--reference-cells", "7"]
    build_case["main"]([cells, reference, "-o", str(tmp_path / "case"), *options])
    counts = anndata.read_h5ad(tmp_path / "case/spots.h5ad").X.toarray()
    truth = pd.read_parquet(tmp_path / "case/truth.parquet").set_index("spot")
    np.testing.assert_allclose(truth, counts / counts.sum(axis=1, keepdims=True))
    assert (truth.sum() > 0).to_dict() == {"A": True, "B": True, "C": True, "D": False}
    assert np.median(counts.sum(axis=1)) == pytest.approx(400, rel=0.1)
    assert (anndata.read_h5ad(tmp_path / "case/reference.h5ad").obs["cell_type"].value_counts() == 7).all()


def test_built_case_is_scored_for_every_method(build_arguments, tmp_path, capsys):
    build_case["main"](build_arguments)
    (directory := tmp_path / "cases/simulated/estimates").mkdir()
    pd.read_parquet(directory.parent / "truth.parquet").iloc[::-1, ::-1].to_parquet(directory / "oracle.parquet")
    score_cases["main"]([str(tmp_path / "cases")])
    scores = pd.read_csv(io.StringIO(capsys.readouterr().out), sep="\t", index_col="method")
    assert scores.loc["estimates/oracle", "rmse"] == 0
    assert scores.loc["fit", "rmse"] < scores.loc["nnls", "rmse"] < 0.1
    assert scores.loc["fit", "coverage"] > 0.8


def test_divergence_matches_scipy():
    estimate, truth = np.random.default_rng(0).dirichlet(np.ones(4), (2, 10))
    expected = np.mean(jensenshannon(estimate, truth, base=2, axis=1) ** 2)
    assert score_cases["score_proportions"](3 * estimate, truth)["jsd"] == pytest.approx(expected)


def test_interval_score_adds_penalty_to_width():
    estimate, lower, upper, truth = np.array([[[0.5, 0.5]], [[0.4, 0.2]], [[0.6, 0.6]], [[0.7, 0.3]]])
    scores = score_cases["score_intervals"](estimate, lower, upper, truth)
    assert scores == pytest.approx({"coverage": 0.5, "interval_score": 0.2 + 0.4 + 20 * 0.1})


@pytest.mark.parametrize(
    ("options", "message"), [(["--label", "cluster"], "no column 'cluster'"), (["--min-cells", "20"], "--max-cells")]
)
def test_invalid_option_writes_no_case(build_arguments, tmp_path, capsys, options, message):
    with pytest.raises(SystemExit):
        build_case["main"]([*build_arguments, *options])
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "cases").exists()
