"""`classify` and `expression` through the CLI and both APIs, and their export."""

import anndata
import numpy as np
import pandas as pd
import pytest

from spatialdeconv import api, tools
from support.projects import SAMPLE_DIRECTORY, write_cohort

ATLAS_PATH = SAMPLE_DIRECTORY / "atlas.h5ad"


@pytest.fixture
def slide(tmp_path, monkeypatch):
    """Write a slide of thinned cells whose first spot is empty, with a table of its halves."""
    monkeypatch.chdir(tmp_path)
    rng, cells = np.random.default_rng(0), anndata.read_h5ad(ATLAS_PATH)
    first, second = cells.X.toarray().astype(int)[rng.integers(cells.n_obs, size=(2, 400))]
    counts = first + second * (rng.random((400, 1)) < 0.3)
    counts = rng.binomial(counts, 60 * 400 / counts.sum())
    counts[0] = 0
    adata = anndata.AnnData(counts, var=cells.var, obsm={"spatial": np.column_stack(np.divmod(np.arange(400.0), 20))})
    adata.obs_names = [f"cell{index}" for index in range(400)]
    adata.obs["half"] = np.repeat(["a", "b"], 200)
    adata.write_h5ad("slide.h5ad")
    adata.obs[["half"]].to_csv("regions.tsv", sep="\t", index_label="spot")
    return adata


@pytest.fixture
def cohort_directory(tmp_path):
    samples = [
        {
            "path": f"s{index + 1}.h5ad",
            "regions": f"r{index}.tsv",
            "annotations": {"arm": "xy"[index % 2], "patient": f"p{index % 4}"},
        }
        for index in range(5)
    ]
    config_path = write_cohort(tmp_path, 5, samples=samples)
    for sample in samples:
        spots = anndata.read_h5ad(tmp_path / sample["path"]).obs_names
        pd.DataFrame({"spot": spots, "region": np.repeat(["a", "b"], 80)}).to_csv(
            tmp_path / sample["regions"], sep="\t", index=False
        )
    return api.run_cohort(config_path, out=tmp_path / "out", until="fit").folder


def test_run_classifies_cell_sized_spots_and_reports_both_steps(slide, tmp_path, run_cli):
    run_cli("run", "slide.h5ad", "-r", ATLAS_PATH, "-o", "out", "--lambda", 1)
    assert "skipped" in run_cli("classify", "out/fit", "-g", "out/graph.parquet", "-o", "out/classify").stderr
    arguments = "expression", "out/fit", "--regions", "regions.tsv", "-o", "out/expression", "--format", "tsv"
    run_cli(*arguments)
    assert "skipped, since" in run_cli(*arguments).stderr
    run_cli("report", "out")
    page = (tmp_path / "out/report.html").read_text()
    assert "Singlets and doublets" in page
    assert "Expression within types" in page


def test_tools_match_api(slide):
    fit, graph_path = api.fit("slide.h5ad", ATLAS_PATH, out="fit"), api.build_graph("slide.h5ad", out="graph.parquet")
    fitted = tools.fit_proportions(slide, tools.summarize_reference(anndata.read_h5ad(ATLAS_PATH)))
    calls = tools.classify_spots(fitted, graph=tools.build_graph(slide))
    expected = api.classify(fit, graph_path, out="classify").table("calls")
    np.testing.assert_allclose(calls.tables["calls"]["probability"], expected["probability"], atol=1e-4)
    expected_means = api.expression(fit, out="genes", settings={"expression.regions": "regions.tsv"}).table("means")
    actual_means = tools.estimate_expression(fitted, by="half").tables["means"]
    np.testing.assert_allclose(actual_means["mean"], expected_means["mean"], atol=1e-2)
    tools.add_results(slide, fitted, calls=calls)
    assert list(slide.obs["spatialdeconv_call"]) == list(expected["call"])
    tools.add_results(slide, fitted)
    assert "spatialdeconv_call" not in slide.obs


@pytest.mark.parametrize("command", ["classify", "expression"])
def test_least_squares_fit_is_rejected(command, slide, run_cli):
    run_cli("fit", "slide.h5ad", "-r", ATLAS_PATH, "--model", "least-squares", "-o", "fit")
    assert "--model counts" in run_cli(command, "fit", "-o", "result", exit_status=2).stderr


def test_export_gives_plain_label_only_to_singlets(slide, run_cli):
    run_cli("run", "slide.h5ad", "-r", ATLAS_PATH, "-o", "out", "--lambda", 1, "--until", "smooth")
    calls = api.classify("out/fit", out="out/classify").table("calls")
    labels = pd.read_csv(api.export("out", "xenium", out="groups.csv"))["group"]
    assert labels[0] == "no counts"
    assert {"singlet", "uncertain"} <= set(calls["call"][1:])
    assert list(labels.isin(calls["first_type"].dropna())) == list(calls["call"] == "singlet")
    exported = anndata.read_h5ad(api.export("out", "h5ad", out="copy.h5ad"))
    assert list(exported.obs["spatialdeconv_call"]) == list(calls["call"])
    smoothed = api.open_result("out/smooth")
    np.testing.assert_allclose(exported.obsm["proportions_lower"], smoothed.matrix("lower_bounds"), atol=1e-6)
    assert list(exported.obs["spatialdeconv_ambiguous"]) == list(smoothed.table("spots")["ambiguous"])


def test_export_omits_calls_of_another_fit(slide, run_cli):
    api.classify(api.fit("slide.h5ad", ATLAS_PATH, out="out/fit"), out="out/classify")
    api.fit(
        "slide.h5ad", ATLAS_PATH, out="out/fit", settings={"fit.learn_profiles": False, "fit.platform_factors": False}
    )
    assert "not exported" in run_cli("export", "out", "--to", "seurat", "-o", "a.csv").stderr
    assert "call" not in pd.read_csv("a.csv")


def test_cohort_expression_uses_units_as_replicates(cohort_directory, tmp_path, run_cli):
    arguments = "expression", cohort_directory, "-o", tmp_path / "genes", "--unit", "patient", "--by"
    for column, expected in (("arm", {"x": 2, "y": 2}), ("region", {"a": 4, "b": 4})):
        run_cli(*arguments, column)
        assert api.open_result(tmp_path / "genes").record["expression"]["n_replicates"] == expected
    assert "arm" in run_cli(*arguments, "arn", exit_status=2).stderr


def test_cohort_export_joins_samples(cohort_directory, tmp_path, run_cli):
    exported = anndata.read_h5ad(api.export(cohort_directory, "h5ad", out=tmp_path / "all.h5ad"))
    original, selected = anndata.read_h5ad(tmp_path / "s2.h5ad"), exported[exported.obs["sample"] == "s2"]
    assert (list(selected.obs["barcode"]), set(selected.obs["arm"])) == (list(original.obs_names), {"y"})
    np.testing.assert_array_equal(selected[:, original.var_names].X.toarray(), original.X.toarray())
    np.testing.assert_array_equal(
        selected.obsm["proportions"], api.open_result(cohort_directory / "s2/fit").matrix("proportions")
    )
    assert list(pd.read_csv(api.export(cohort_directory, "seurat", out=tmp_path / "all.csv"))["barcode"]) == list(
        exported.obs_names
    )
    arguments = "export", cohort_directory, "--to", "loupe", "-o", tmp_path / "one.csv"
    assert "--sample" in run_cli(*arguments, exit_status=2).stderr
    run_cli(*arguments, "--sample", "s2")
    assert list(pd.read_csv(tmp_path / "one.csv")["Barcode"]) == list(original.obs_names)
