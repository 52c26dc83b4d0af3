"""`residuals` through the command line: analytic examples, the demo, and the resolution of its inputs."""

import json
import shutil

import anndata
import numpy as np
import pandas as pd
import pytest

from spatialdeconv.analysis.residuals import RESIDUAL_TABLES
from spatialdeconv.cli import invoke
from support.projects import REPOSITORY_ROOT, SAMPLE_DIRECTORY
from support.results import read_result_table, read_run_record

SLIDE_PATH = SAMPLE_DIRECTORY / "spots.h5ad"
REFERENCE_PATH = SAMPLE_DIRECTORY / "reference.h5ad"
INPUT_OPTIONS = ("--spots", SLIDE_PATH, "-r", REFERENCE_PATH)
TWO_PROFILES = {"A": [8, 2], "B": [2, 8]}
TRUTH = pd.read_csv(SAMPLE_DIRECTORY / "truth.tsv", sep="\t", index_col=0)
FIBROBLASTS = TRUTH["Fibroblast"]  # absent from the demo's reference


def read_indexed_table(directory, name):
    table = read_result_table(directory, name)
    return table.set_index(table.columns[0])


def write_tsv(path, columns, key):
    pd.DataFrame(columns).rename(index=f"{key}{{}}".format).rename_axis(key).to_csv(path, sep="\t")
    return path


def write_spot_matrix(path, matrix):
    return write_tsv(path, {f"gene{index}": values for index, values in enumerate(np.transpose(matrix))}, "spot")


@pytest.fixture
def diagnose_least_squares(run_cli, tmp_path):
    """Return a function that runs `fit` with least squares and then `residuals`, and returns the output directory."""

    def run_steps(matrix, profiles, *options):
        inputs = write_spot_matrix(tmp_path / "y.tsv", matrix), "-r", write_tsv(tmp_path / "b.tsv", profiles, "gene")
        run_cli("fit", *inputs, "--model", "least-squares", "-o", tmp_path / "fit")
        run_cli("residuals", tmp_path / "fit", "-o", tmp_path / "out", *options)
        return tmp_path / "out"

    return run_steps


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    directory, config_path = tmp_path_factory.mktemp("demo"), REPOSITORY_ROOT / "configs/demo.yaml"
    assert invoke(["run", "-c", str(config_path), "-o", str(directory), "--until", "residuals", "-q"]) == 0
    return directory


@pytest.mark.parametrize(
    ("spot", "profiles", "residual", "rss"),
    [
        ((6.2, 5.6), TWO_PROFILES, 0.9, 1.62),
        ((6, 5), TWO_PROFILES, 0.5, 0.5),
        ((6.2, 5.6), TWO_PROFILES | {"C": [8, 8]}, 0, 0),
    ],
)
def test_least_squares_residuals_match_analytic_values(diagnose_least_squares, spot, profiles, residual, rss):
    directory = diagnose_least_squares([spot], profiles, "--for-spots", "spot0")
    np.testing.assert_allclose(read_result_table(directory, "genes")["residual"], [residual] * 2, atol=1e-9)
    np.testing.assert_allclose(read_result_table(directory, "matrix")["residual"], [residual] * 2, atol=1e-9)
    assert read_result_table(directory, "spots")["rss"].item() == pytest.approx(rss, abs=1e-9)


@pytest.fixture
def external_command(tmp_path):
    return (
        *("residuals", write_tsv(tmp_path / "p.tsv", {"B": [0.45], "A": [0.55]}, "spot")),
        *("--spots", write_spot_matrix(tmp_path / "y.tsv", [(6.2, 5.6)])),
        *("-r", write_tsv(tmp_path / "b.tsv", TWO_PROFILES, "gene"), "-o", tmp_path / "out"),
    )


def test_non_count_error_suggests_least_squares(run_cli, external_command):
    assert "--model least-squares" in run_cli(*external_command, exit_status=1).stderr


def test_gene_weights_apply_to_external_proportions(run_cli, external_command, tmp_path):
    weights_path = write_tsv(tmp_path / "w.tsv", {"weight": [4, 1]}, "gene")
    run_cli(*external_command, "--model", "least-squares", "--gene-weights", weights_path)
    spots, genes = (read_result_table(tmp_path / "out", name) for name in ("spots", "genes"))
    assert spots[["rss", "weighted_rss"]].iloc[0].tolist() == pytest.approx([1.62, 4.05])
    np.testing.assert_allclose(genes["weighted_residual"], [1.8, 0.9])


def test_profile_in_convex_hull_is_absorbable(diagnose_least_squares, tmp_path):
    atlas_path = write_tsv(tmp_path / "d.tsv", {"inside": [6.5, 3.5], "C": [8, 8], "outside": [11, -1]}, "gene")
    directory = diagnose_least_squares([np.mean([[2, 8], [6.5, 3.5]], axis=0)], TWO_PROFILES, "--atlas", atlas_path)
    assert read_result_table(directory, "spots")["rss"].item() == 0
    is_absorbable = read_indexed_table(directory, "absorbability")["absorbable"].to_dict()
    assert is_absorbable == {"A": False, "B": False, "inside": True, "C": False, "outside": False}
    absorption = read_indexed_table(directory, "absorption").query("absorbed_by == 'A'")
    coefficients = absorption.loc[["inside", "C", "outside"], ["unconstrained", "sum_to_one", "simplex"]]
    np.testing.assert_allclose(coefficients, [[0.75, 0.75, 0.75], [0.8, 0.5, 0.5], [1.5, 1.5, 1]], atol=1e-8)


def simulate_gaussian_mixtures():
    """Return 400 noisy mixtures of three profiles, those profiles by name, and a fourth profile."""
    rng = np.random.default_rng(0)
    profiles, proportions = rng.gamma(1, 5, (60, 4)), rng.dirichlet(np.ones(3), 400)
    matrix = proportions @ profiles[:, :3].T + rng.normal(0, 0.5, (400, 60))
    return matrix, dict(zip("ABC", profiles.T[:3], strict=True)), profiles[:, 3]


def test_least_squares_reports_no_program_for_noise(diagnose_least_squares):
    directory = diagnose_least_squares(*simulate_gaussian_mixtures()[:2])
    assert read_result_table(directory, "programs").empty
    assert read_result_table(directory, "spots")["flagged"].mean() <= 0.01


def test_least_squares_detects_missing_profile(diagnose_least_squares):
    matrix, profiles, missing_profile = simulate_gaussian_mixtures()
    matrix[:30] = (matrix[:30] + missing_profile) / 2
    spots = read_result_table(diagnose_least_squares(matrix, profiles), "spots")
    assert spots["flagged"][:30].all()
    assert spots["program_1"][:30].min() > 5 * spots["program_1"][30:].max()


def test_identical_types_are_confusable_and_absorbable(diagnose_least_squares):
    directory = diagnose_least_squares([(6, 5)], TWO_PROFILES | {"duplicate": [8, 2]})
    types = read_indexed_table(directory, "types")
    assert types["confusable"].tolist() == types["absorbable"].tolist() == [True, False, True]
    assert types.at["A", "nearest_type"] == "duplicate"
    assert read_run_record(directory)["condition_number"] is None


def test_demo_columns_are_declared_in_table_specs(demo_directory):
    specs, directory = {spec.name: spec for spec in RESIDUAL_TABLES}, demo_directory / "residuals"
    for name in read_run_record(directory)["tables"]:
        assert set(read_result_table(directory, name)) - {"program_1"} <= set(specs[name].columns), name


def test_demo_localizes_missing_type(demo_directory):
    directory = demo_directory / "residuals"
    spots = read_indexed_table(directory, "spots")
    assert spots.index.tolist() == FIBROBLASTS.index.tolist()
    assert spots["flagged"][FIBROBLASTS > 0.25].mean() > 0.95
    assert spots["flagged"][FIBROBLASTS == 0].mean() <= 0.01
    assert np.corrcoef(spots["unexplained_share"], FIBROBLASTS)[0, 1] > 0.95
    assert read_indexed_table(directory, "spatial").at["mismatch", "morans_i"] > 0.7
    assert read_indexed_table(directory, "regions")["flagged_share"].idxmax() == "upper layers"


def test_demo_reports_markers_of_missing_type(demo_directory):
    (gene_list,) = read_result_table(demo_directory / "residuals", "programs")["genes_in_excess"]
    assert all(gene.startswith("Fibro") for gene in gene_list.split(", "))
    assert read_indexed_table(demo_directory / "residuals", "genes")["morans_i"].idxmax().startswith("Fibro")


def test_demo_matches_missing_type_in_atlas(demo_directory):
    assert read_result_table(demo_directory / "residuals", "atlas_matches")["atlas_type"].iloc[0] == "Fibroblast"
    candidates = read_result_table(demo_directory / "residuals", "absorbability").query("kind == 'candidate'")
    assert candidates.query("~absorbable")["profile"].tolist() == ["Fibroblast"]


def test_program_is_attributed_to_overestimated_types(demo_directory):
    bias = (read_indexed_table(demo_directory / "smooth", "proportions") - TRUTH)[FIBROBLASTS > 0.25].mean()
    types = read_result_table(demo_directory / "residuals", "programs")["mostly_taken_for"].item().split(" + ")
    assert len(types) > 1
    assert set(types) <= set(bias.nlargest(3).index)


def test_background_counts_do_not_inflate_overdispersion(run_cli, tmp_path):
    rng = np.random.default_rng(0)
    profiles, proportions = rng.dirichlet(np.ones(100), 3), rng.dirichlet(np.ones(3), 200)
    counts = np.column_stack([rng.multinomial(rng.integers(200, 3000, 200), proportions @ profiles), np.ones(200, int)])
    counts[:20, 0] += 100
    signatures = {name: [*profile, 0] for name, profile in zip("ABC", profiles, strict=True)}
    run_cli(
        *("residuals", write_tsv(tmp_path / "p.tsv", dict(zip("ABC", proportions.T, strict=True)), "spot")),
        *("--spots", write_spot_matrix(tmp_path / "y.tsv", counts)),
        *("-r", write_tsv(tmp_path / "b.tsv", signatures, "gene"), "-o", tmp_path / "out"),
    )
    pearson = read_indexed_table(tmp_path / "out", "genes")["pearson"]
    assert read_run_record(tmp_path / "out")["overdispersion"] < 1e-4
    assert pearson.median() == pytest.approx(1, abs=0.1)
    assert pearson.nlargest(2).index.tolist() == ["gene0", "gene100"]


def test_adding_discrepancy_to_reference_removes_program(run_cli, demo_directory, tmp_path):
    reference = {"path": str(REFERENCE_PATH), "add": str(demo_directory / "residuals/discrepancy.parquet")}
    (tmp_path / "config.yaml").write_text(json.dumps({"references": {"extended": reference}}))
    run_cli("run", SLIDE_PATH, "-c", tmp_path / "config.yaml", "-o", tmp_path, "--until", "residuals")
    assert np.corrcoef(read_result_table(tmp_path / "fit", "proportions")["program_1"], FIBROBLASTS)[0, 1] > 0.9
    assert read_result_table(tmp_path / "residuals", "programs").empty


def test_sparse_sums_match_dense_residuals(run_cli, demo_directory, tmp_path):
    fit_directory = demo_directory / "fit"
    run_cli("residuals", fit_directory, "-o", tmp_path, "--for-genes", "Fibro1,Astro2", "--for-genes", "Deep3")
    profiles = read_indexed_table(fit_directory, "profiles")
    spots, genes = read_indexed_table(tmp_path, "spots"), read_indexed_table(tmp_path, "genes")
    counts = anndata.read_h5ad(SLIDE_PATH).to_df()[profiles.index].astype(float)
    expected = (read_indexed_table(fit_directory, "proportions") @ profiles.T).mul(counts.sum(axis=1), axis=0)
    inflation = 1 + read_run_record(tmp_path)["overdispersion"] * (counts.sum(axis=1) - 1)
    mean = expected.add(0.01 * counts.mean(axis=1), axis=0)
    pearson = ((counts - mean) / np.sqrt(mean)).div(np.sqrt(inflation), axis=0)
    deviance = 2 * (counts * np.log((counts + 1e-30) / expected)).sum(axis=1)
    np.testing.assert_allclose(spots["rss"], ((counts - expected) ** 2).sum(axis=1), rtol=1e-4)
    np.testing.assert_allclose(spots["deviance"], deviance, rtol=1e-4)
    np.testing.assert_allclose(spots["pearson"], (pearson**2).sum(axis=1) / 399, rtol=1e-4)
    np.testing.assert_allclose(genes["pearson"], (pearson**2).mean(), rtol=1e-3)
    np.testing.assert_allclose(genes["rss"], ((counts - expected) ** 2).sum(), rtol=1e-4)
    np.testing.assert_allclose(genes["residual"], (counts - expected).mean(), atol=1e-6)
    matrix = read_indexed_table(tmp_path, "matrix").pivot(columns="gene", values="pearson")
    np.testing.assert_allclose(matrix, pearson[["Astro2", "Deep3", "Fibro1"]], atol=1e-5)
    assert "spatial" not in read_run_record(tmp_path)["tables"]


def test_external_proportions_are_aligned_and_evaluated_without_refit(run_cli, demo_directory, tmp_path):
    table = read_indexed_table(demo_directory / "fit", "proportions")
    corrupted_spots = table.index[-100:]
    table.loc[corrupted_spots] = table.iloc[:100].to_numpy()
    table.iloc[:0:-1, ::-1].to_csv(tmp_path / "p.tsv", sep="\t")
    graph_path = demo_directory / "graph.parquet"
    run_cli("residuals", tmp_path / "p.tsv", *INPUT_OPTIONS, "-g", graph_path, "-o", tmp_path / "out")
    spots = read_indexed_table(tmp_path / "out", "spots")
    assert spots.index.tolist() == FIBROBLASTS.index.tolist()
    assert spots["status"].iloc[0] == "no_estimate"
    assert spots[["mismatch", "flagged", "rss"]].iloc[0].isna().all()
    assert spots["flagged"][corrupted_spots].mean() > 0.8
    assert spots["flagged"][FIBROBLASTS > 0.25].mean() > 0.9
    assert spots["flagged"].drop(corrupted_spots)[FIBROBLASTS == 0].mean() <= 0.01


def test_external_proportions_require_slide_and_reference(run_cli, demo_directory, tmp_path):
    path = demo_directory / "fit/proportions.parquet"
    assert "--spots and -r" in run_cli("residuals", path, "-o", tmp_path, exit_status=2).stderr


def test_unknown_type_in_external_proportions_is_rejected(run_cli, demo_directory, tmp_path):
    table = read_indexed_table(demo_directory / "fit", "proportions")
    table.rename(columns={"Microglia": "Other"}).to_csv(tmp_path / "p.tsv", sep="\t")
    output = run_cli("residuals", tmp_path / "p.tsv", *INPUT_OPTIONS, "-o", tmp_path / "out", exit_status=1)
    assert "'Other'" in output.stderr


@pytest.fixture
def fitted_reference_path(run_cli, tmp_path):
    path = shutil.copyfile(REFERENCE_PATH, tmp_path / "reference.h5ad")
    run_cli("fit", SLIDE_PATH, "-r", path, "-o", tmp_path / "fit")
    return path


def test_moved_reference_requires_option_and_keeps_fitted_model(run_cli, fitted_reference_path, tmp_path):
    command = ("residuals", tmp_path / "fit", "-o", tmp_path / "out")
    moved_path = fitted_reference_path.rename(tmp_path / "moved.h5ad")
    assert "pass it as -r" in run_cli(*command, exit_status=1).stderr
    run_cli(*command, "-r", moved_path)
    run_record = read_run_record(tmp_path / "out")
    assert run_record["warnings"] == []
    assert not run_record["as_given"]


def test_changed_reference_requires_option_and_is_used_uncorrected(run_cli, fitted_reference_path, tmp_path):
    command = ("residuals", tmp_path / "fit", "-o", tmp_path / "out")
    shutil.copyfile(SAMPLE_DIRECTORY / "atlas.h5ad", fitted_reference_path)
    assert "has changed" in run_cli(*command, exit_status=1).stderr
    assert "as given" in run_cli(*command, "-r", fitted_reference_path).stderr
    assert read_run_record(tmp_path / "out")["as_given"]
    assert read_indexed_table(tmp_path / "out", "types").at["Fibroblast", "mean_share"] == 0


@pytest.mark.parametrize("n_spots", [1, 45])
def test_small_slide_without_coordinates_is_scored(run_cli, tmp_path, n_spots):
    counts = anndata.read_h5ad(SLIDE_PATH).to_df().iloc[: n_spots + 1].astype(int)
    counts.iloc[-1] = 0
    counts.to_csv(tmp_path / "y.tsv", sep="\t")
    run_cli("fit", tmp_path / "y.tsv", "-r", REFERENCE_PATH, "-o", tmp_path / "fit")
    run_cli("residuals", tmp_path / "fit", "-o", tmp_path / "out")
    spots = read_result_table(tmp_path / "out", "spots")
    assert spots["status"].tolist() == ["ok"] * n_spots + ["no_counts"]
    assert spots["mismatch"].notna().sum() == n_spots
    assert not spots["flagged"].any()


def test_unknown_gene_error_includes_suggestion(run_cli, demo_directory, tmp_path):
    output = run_cli("residuals", demo_directory / "fit", "-o", tmp_path, "--for-genes", "astro1", exit_status=1)
    assert "Astro1" in output.stderr
