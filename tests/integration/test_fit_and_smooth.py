"""`fit` and `smooth` through the command line, on the simulated tissue."""

import json
import shutil

import anndata
import numpy as np
import pandas as pd
import pytest

from spatialdeconv.cli import invoke
from spatialdeconv.datatypes.table_specs import FIT_TABLES, SMOOTH_TABLES
from spatialdeconv.numerics import sparse_counts
from spatialdeconv.smooth import lambda_selection, laplacian_prior, newton
from support.projects import SAMPLE_DIRECTORY
from support.results import read_file_contents, read_run_record

SPOTS_PATH = SAMPLE_DIRECTORY / "spots.h5ad"
ATLAS_PATH = SAMPLE_DIRECTORY / "atlas.h5ad"
TRUE_PROPORTIONS = pd.read_csv(SAMPLE_DIRECTORY / "truth.tsv", sep="\t", index_col="spot")
DEFAULT_OPTIONAL_TABLES = ("shared_errors", "weakened_edges")
TWO_SPOT_TABLE = "spot\tA\tB\na\t1\t0\nb\t0\t1\n"


def read_indexed_table(directory, name="proportions"):
    if (directory / f"{name}.tsv").exists():
        return pd.read_csv(directory / f"{name}.tsv", sep="\t", index_col=0)
    table = pd.read_parquet(directory / f"{name}.parquet")
    return table.set_index(table.columns[0])


def compute_rmse(directory, spots=slice(None)):
    return np.sqrt(((read_indexed_table(directory) - TRUE_PROPORTIONS).loc[spots] ** 2).to_numpy().mean())


def run_smooth(run_cli, results, output_directory, *options, exit_status=0):
    arguments = [results / "fit", "-g", results / "graph.parquet", "-o", output_directory, *options]
    return run_cli("smooth", *arguments, exit_status=exit_status)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    directory = tmp_path_factory.mktemp("baseline")
    assert invoke(["run", str(SPOTS_PATH), "-r", str(ATLAS_PATH), "-o", str(directory), "--until", "smooth", "-q"]) == 0
    return directory


def test_smoothed_proportions_sum_to_one_in_input_order(baseline):
    proportions = read_indexed_table(baseline / "smooth")
    assert list(proportions.index) == list(TRUE_PROPORTIONS.index)
    np.testing.assert_allclose(proportions.sum(axis=1), 1, atol=1e-9)


def test_smoothing_reduces_rmse(baseline):
    assert compute_rmse(baseline / "smooth") < 0.9 * compute_rmse(baseline / "fit") < 0.05


def test_selected_lambda_follows_one_standard_error_rule(baseline):
    candidates = read_indexed_table(baseline / "smooth", "lambda").query("score + score_error >= score.max()")
    assert candidates.index.min() == candidates["chosen"].idxmax() == read_run_record(baseline / "smooth")["lambda"] > 0


def test_smoothing_reduces_standard_errors(baseline):
    smoothed, independent = (read_indexed_table(baseline / step, "standard_errors") for step in ("smooth", "fit"))
    assert ((smoothed > 0) & (smoothed < independent)).all(axis=None)


def test_smoothing_reduces_objective(baseline):
    objective = read_run_record(baseline / "smooth")["objective"]
    initial, final = (objective[key]["data_term"] + objective[key]["penalty"] for key in ("input", "solution"))
    assert final < initial


@pytest.mark.parametrize(("step", "specs"), [("fit", FIT_TABLES), ("smooth", SMOOTH_TABLES)])
def test_written_tables_match_specs(baseline, step, specs):
    tables = read_run_record(baseline / step)["tables"]
    expected_specs = [spec for spec in specs if not spec.is_optional or spec.name in DEFAULT_OPTIONAL_TABLES]
    assert set(tables) == {spec.name for spec in expected_specs}
    for spec in expected_specs:
        columns = list(tables[spec.name]["columns"])
        type_columns = list(TRUE_PROPORTIONS) if spec.has_type_columns else []
        fixed_columns = [name for name in spec.columns if name in columns]
        assert columns[: len(fixed_columns)] == fixed_columns
        assert sorted(columns[len(fixed_columns) :]) == sorted(type_columns)


def test_separate_tsv_steps_equal_run(run_cli, baseline, tmp_path):
    run_cli("build-graph", SPOTS_PATH, "-o", tmp_path / "graph.tsv")
    run_cli("fit", SPOTS_PATH, "-r", ATLAS_PATH, "-o", tmp_path / "fit", "--format", "tsv")
    run_cli("smooth", tmp_path / "fit", "-g", tmp_path / "graph.tsv", "-o", tmp_path / "smooth", "--format", "tsv")
    actual, expected = (read_indexed_table(directory / "smooth") for directory in (tmp_path, baseline))
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("penalty_weight", ["auto", 1e6])
def test_results_are_invariant_to_thread_count_and_gene_order(run_cli, tmp_path, monkeypatch, penalty_weight):
    # Small blocks, so that the fit, Gauss-Seidel, multigrid and Newton steps each run as many parallel tasks.
    monkeypatch.setattr(sparse_counts, "_ENTRIES_PER_BLOCK", 2000)
    monkeypatch.setattr(laplacian_prior, "ROWS_PER_BLOCK", 64)
    monkeypatch.setattr(newton, "_ELEMENTS_PER_BLOCK", 1000)
    rng = np.random.default_rng(0)
    for path in (SPOTS_PATH, ATLAS_PATH):
        adata = anndata.read_h5ad(path)
        adata[:, rng.permutation(adata.n_vars)].copy().write_h5ad(tmp_path / path.name)
    for thread_count, directory in ((1, SAMPLE_DIRECTORY), (2, tmp_path)):
        inputs = [directory / SPOTS_PATH.name, "-r", directory / ATLAS_PATH.name]
        options = ["--threads", thread_count, "--until", "smooth", "--lambda", penalty_weight]
        run_cli("run", *inputs, *options, "-o", tmp_path / str(thread_count))
    if penalty_weight != "auto":
        assert read_run_record(tmp_path / "2/smooth")["convergence"]["newton_steps"] > 0
    for step, name in [("fit", "proportions"), ("fit", "genes"), ("smooth", "proportions"), ("smooth", "lambda")]:
        serial, parallel = (read_indexed_table(tmp_path / thread_count / step, name) for thread_count in "12")
        pd.testing.assert_frame_equal(serial, parallel, check_exact=True)


@pytest.mark.parametrize("likelihood", ["counts", "gaussian"])
def test_zero_lambda_preserves_fit(run_cli, baseline, tmp_path, likelihood):
    run_smooth(run_cli, baseline, tmp_path, "--lambda", 0, "--likelihood", likelihood)
    pd.testing.assert_frame_equal(read_indexed_table(tmp_path), read_indexed_table(baseline / "fit"), check_exact=True)


def test_gaussian_likelihood_reduces_rmse(run_cli, baseline, tmp_path):
    run_smooth(run_cli, baseline, tmp_path, "--likelihood", "gaussian")
    assert compute_rmse(tmp_path) < 0.95 * compute_rmse(baseline / "fit")


def test_validation_tiles_select_lambda_within_one_grid_step(run_cli, baseline, tmp_path, monkeypatch):
    monkeypatch.setattr(lambda_selection, "compute_validation_size", lambda counts: 500)
    run_smooth(run_cli, baseline, tmp_path)
    run_record = read_run_record(tmp_path)
    assert 500 <= run_record["lambda_search"]["n_spots"] < 750
    assert 0.29 < run_record["lambda"] / read_run_record(baseline / "smooth")["lambda"] < 3.4


def test_selected_lambda_is_small_when_coordinates_are_permuted(run_cli, baseline, tmp_path):
    coordinates = read_indexed_table(baseline / "fit", "spots")[["x", "y"]]
    permuted_spots = np.random.default_rng(0).permutation(coordinates.index)
    coordinates.set_axis(permuted_spots).rename_axis("spot").to_csv(tmp_path / "xy.csv")
    run_cli("build-graph", tmp_path / "xy.csv", "-o", tmp_path / "g.parquet")
    run_cli("smooth", baseline / "fit", "-g", tmp_path / "g.parquet", "-o", tmp_path / "smooth")
    assert read_run_record(tmp_path / "smooth")["lambda"] <= 3
    assert compute_rmse(tmp_path / "smooth") < 1.01 * compute_rmse(baseline / "fit")


def test_region_weights_reduce_rmse_at_boundaries(run_cli, baseline, tmp_path):
    rule = {"rule": "regions", "table": str(SAMPLE_DIRECTORY / "regions.tsv")}
    (tmp_path / "c.yaml").write_text(json.dumps({"graphs": {"layers": {"weights": [rule]}}}))
    run_cli("build-graph", SPOTS_PATH, "-c", tmp_path / "c.yaml", "-o", tmp_path / "g.parquet")
    run_cli("smooth", baseline / "fit", "-g", tmp_path / "g.parquet", "-o", tmp_path / "smooth")
    boundary_edges = pd.read_parquet(tmp_path / "g.parquet").query("weight < 1")
    boundary_spots = pd.unique(boundary_edges[["source", "target"]].to_numpy().ravel())
    uniform, unsmoothed = (compute_rmse(baseline / step, boundary_spots) for step in ("smooth", "fit"))
    assert compute_rmse(tmp_path / "smooth", boundary_spots) < min(uniform, unsmoothed)


def test_non_convergence_is_reported_in_log_record_and_status(run_cli, baseline, tmp_path):
    output = run_smooth(run_cli, baseline, tmp_path, "--lambda", 1000, "--max-iterations", 2, "--quiet")
    assert "did not converge" in output.stderr
    assert read_run_record(tmp_path)["convergence"]["converged"] is False
    assert (read_indexed_table(tmp_path, "spots")["status"] == "not_converged").all()


@pytest.fixture
def noisy_table_command(baseline, tmp_path):
    noisy = (TRUE_PROPORTIONS + np.random.default_rng(0).normal(0, 0.08, TRUE_PROPORTIONS.shape)).clip(lower=0)
    noisy.div(noisy.sum(axis=1), axis=0).to_csv(tmp_path / "p.csv")
    return ["smooth", tmp_path / "p.csv", "-g", baseline / "graph.parquet", "-o", tmp_path / "out"]


def test_lambda_selection_requires_variances_for_external_table(run_cli, noisy_table_command):
    assert "--lambda NUMBER" in run_cli(*noisy_table_command, exit_status=2).stderr


def test_count_likelihood_is_rejected_for_external_table(run_cli, noisy_table_command):
    output = run_cli(*noisy_table_command, "--lambda", 1, "--likelihood", "counts", exit_status=2)
    assert "--likelihood gaussian" in output.stderr


def test_sure_selects_near_optimal_lambda_for_external_table(run_cli, noisy_table_command, tmp_path):
    (TRUE_PROPORTIONS * 0 + 0.08**2).to_csv(tmp_path / "v.csv")
    rmse = {}
    for penalty_weight in (0, 3, 10, 30, 100, 300, "auto"):
        run_cli(*noisy_table_command, "--variances", tmp_path / "v.csv", "--lambda", penalty_weight)
        rmse[penalty_weight] = compute_rmse(tmp_path / "out")
    assert read_run_record(tmp_path / "out")["lambda_method"] == "sure"
    assert rmse["auto"] < 1.1 * min(rmse.values()) < rmse[0]


def test_status_identifies_spots_without_counts_or_coordinates(run_cli, tmp_path):
    slide = anndata.read_h5ad(SPOTS_PATH)[:200].copy()
    slide.X = slide.X.toarray()
    slide.X[[50, 70]] = 0
    slide.obsm["spatial"][[60, 70]] = np.nan
    slide.write_h5ad(tmp_path / "s.h5ad")
    run_cli("run", tmp_path / "s.h5ad", "-r", ATLAS_PATH, "-o", tmp_path, "--until", "smooth", "--lambda", 10)
    rows, directories = [0, 50, 60, 70], (tmp_path / "fit", tmp_path / "smooth")
    fit_status, smooth_status = (read_indexed_table(path, "spots")["status"].iloc[rows] for path in directories)
    assert fit_status.tolist() == ["ok", "no_counts", "ok", "no_counts"]
    assert smooth_status.tolist() == ["ok", "filled_from_neighbors", "not_placed", "no_counts"]
    fit, smoothed = (read_indexed_table(path).iloc[rows] for path in directories)
    assert fit.isna().all(axis=1).tolist() == [False, True, False, True]
    assert smoothed.isna().any(axis=1).tolist() == [False, False, False, True]
    assert smoothed.iloc[2].equals(fit.iloc[2])


@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
def test_invalid_count_is_rejected_without_modifying_previous_result(run_cli, baseline, tmp_path, value):
    output_directory = shutil.copytree(baseline, tmp_path / "out")
    expected_contents = read_file_contents(output_directory)
    slide = anndata.read_h5ad(SPOTS_PATH)
    slide.X.data[-1] = value
    slide.write_h5ad(tmp_path / "invalid.h5ad")
    output = run_cli("run", tmp_path / "invalid.h5ad", "-r", ATLAS_PATH, "-o", output_directory, exit_status=1)
    assert "invalid.h5ad" in output.stderr
    assert read_file_contents(output_directory) == expected_contents


@pytest.fixture
def moved_project(run_cli, tmp_path):
    original = tmp_path / "original"
    data = shutil.copytree(SAMPLE_DIRECTORY, original / "data")
    run_cli("run", data / "spots.h5ad", "-r", data / "atlas.h5ad", "-o", original / "out", "--until", "fit")
    return original.rename(tmp_path / "moved")


def test_smooth_finds_inputs_when_project_is_moved(run_cli, moved_project, tmp_path):
    run_smooth(run_cli, moved_project / "out", tmp_path / "smooth", "--lambda", 1)
    assert read_run_record(tmp_path / "smooth")["warnings"] == []


def test_smooth_requires_spots_flag_when_slide_is_moved(run_cli, moved_project, tmp_path):
    results = moved_project / "out"
    run_smooth(run_cli, results, tmp_path / "expected", "--lambda", 1)
    slide_path = (moved_project / "data/spots.h5ad").rename(tmp_path / "moved.h5ad")
    assert "--spots" in run_smooth(run_cli, results, tmp_path / "actual", "--lambda", 1, exit_status=1).stderr
    run_smooth(run_cli, results, tmp_path / "actual", "--lambda", 1, "--spots", slide_path)
    assert read_indexed_table(tmp_path / "actual").equals(read_indexed_table(tmp_path / "expected"))


def test_smooth_warns_and_preserves_result_when_reference_is_changed(run_cli, moved_project, tmp_path):
    run_smooth(run_cli, moved_project / "out", tmp_path / "expected", "--lambda", 1)
    shutil.copy(SAMPLE_DIRECTORY / "reference.h5ad", moved_project / "data/atlas.h5ad")
    output = run_smooth(run_cli, moved_project / "out", tmp_path / "actual", "--lambda", 1)
    assert "atlas.h5ad: has changed" in output.stderr
    assert read_indexed_table(tmp_path / "actual").equals(read_indexed_table(tmp_path / "expected"))


def test_smooth_rejects_changed_counts(run_cli, moved_project, tmp_path):
    results, edited_path = moved_project / "out", tmp_path / "edited.h5ad"
    slide = anndata.read_h5ad(SPOTS_PATH)
    slide.X.data[0] += 1
    slide.write_h5ad(moved_project / "data/spots.h5ad")
    assert "has changed" in run_smooth(run_cli, results, tmp_path / "smooth", exit_status=1).stderr
    slide.write_h5ad(edited_path)
    output = run_smooth(run_cli, results, tmp_path / "smooth", "--spots", edited_path, exit_status=1)
    assert "counts differ" in output.stderr


@pytest.mark.parametrize(
    ("rows", "message"),
    [("a\tb\t-1", "weight -1"), ("a\tb\tinf", "finite"), ("a\tb\t1\nb\ta\t2", "twice"), ("x\ty\t1", "edges.tsv")],
)
def test_invalid_edge_list_is_rejected(run_cli, tmp_path, rows, message):
    (tmp_path / "p.tsv").write_text(TWO_SPOT_TABLE)
    (tmp_path / "edges.tsv").write_text(f"source\ttarget\tweight\n{rows}\n")
    command = ["smooth", tmp_path / "p.tsv", "-g", tmp_path / "edges.tsv", "--lambda", 1, "-o", tmp_path / "out"]
    assert message in run_cli(*command, exit_status=1).stderr


def test_smooth_deduplicates_reversed_edges_and_floors_zero_variances(run_cli, tmp_path):
    (tmp_path / "p.tsv").write_text(TWO_SPOT_TABLE)
    (tmp_path / "v.tsv").write_text("spot\tA\tB\na\t0\t0\nb\t1\t1\n")
    (tmp_path / "edges.tsv").write_text("source\ttarget\na\tb\nb\ta\na\ta\nb\tdropped\n")
    options = ["--variances", tmp_path / "v.tsv", "--lambda", 1, "-o", tmp_path / "out"]
    output = run_cli("smooth", tmp_path / "p.tsv", "-g", tmp_path / "edges.tsv", *options)
    assert "were raised" in output.stderr
    assert "'dropped'" in output.stderr
    np.testing.assert_allclose(read_indexed_table(tmp_path / "out")["A"], [1, 0.5], atol=1e-4)
