"""`compare` and `niches` through the CLI, `api` and `tools`, on the simulated sample data."""

import anndata
import pandas as pd
import pytest

from spatialdeconv import api, tools
from support.projects import SAMPLE_DIRECTORY, write_config

REGIONS_PATH = SAMPLE_DIRECTORY / "regions.tsv"
REFERENCE_PATH = SAMPLE_DIRECTORY / "reference.h5ad"


@pytest.fixture(scope="module")
def slide_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slide")
    api.run(SAMPLE_DIRECTORY / "spots.h5ad", REFERENCE_PATH, out=directory, until="fit")
    return directory


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    sheet = pd.read_csv(SAMPLE_DIRECTORY / "injury/samples.tsv", sep="\t").iloc[[0, 1, 2, 4, 8, 10, 12]]
    sheet["spots"] = [SAMPLE_DIRECTORY / "injury" / name for name in sheet["spots"]]
    sheet.to_csv(directory / "samples.tsv", sep="\t", index=False)
    config_path = write_config(directory, samples="samples.tsv", references={"cortex": str(REFERENCE_PATH)})
    return api.run_cohort(config_path, out=directory / "out", until="fit").folder


def test_cohort_comparison_defaults_to_animals_as_units(cohort_directory, tmp_path):
    contrasts = api.compare(cohort_directory, out=tmp_path, settings={"compare.by": "condition"}).table("contrasts")
    assert set(contrasts["n_units"]) == {6}
    assert list(contrasts.query("ratio_q_value < 0.05")["cell_type"]) == ["Microglia"]


def test_cohort_has_intervals_and_agreement(cohort_directory):
    result = api.open_result(cohort_directory)
    assert result.table("composition").eval("0 <= lower <= mean_proportion < upper <= 1").all()
    assert result.table("agreement").eval("distance_within < distance_between").all()
    assert "Agreement between replicates" in (cohort_directory / "index.html").read_text()


def test_cohort_niches_serve_as_regions(run_cli, cohort_directory):
    niches = api.niches(cohort_directory, out=cohort_directory / "niches", settings={"niches.count": 3})
    assert niches.table("spots").groupby("sample")["niche"].nunique().eq(3).all()
    assert len(niches.table("spots_m1a")) == 144
    arguments = "compare", cohort_directory, "--regions", niches.path("spots"), "-o", cohort_directory / "compare"
    assert "by construction" in run_cli(*arguments).stderr
    assert set(api.open_result(cohort_directory / "compare").table("contrasts")["design"]) == {"paired"}
    run_cli(*arguments, "--by", "condition", "--within", "niche_1")
    assert set(api.open_result(cohort_directory / "compare").table("contrasts")["design"]) == {"unpaired"}
    run_cli("report", cohort_directory)
    assert all(f'id="{name}"' in (cohort_directory / "report.html").read_text() for name in ("compare", "niches"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((), "Pass --by"), (("--by", "conditon"), "condition"), (("--by", "region"), "has no `regions`")],
)
def test_compare_rejects_invalid_groups(run_cli, cohort_directory, tmp_path, arguments, message):
    assert message in run_cli("compare", cohort_directory, *arguments, "-o", tmp_path / "out", exit_status=2).stderr
    assert not (tmp_path / "out").exists()


def test_slide_niches_serve_as_graph_rule(slide_directory, tmp_path):
    niches = api.niches(slide_directory, out=tmp_path / "niches", settings={"niches.count": 3})
    graphs = {"by_niche": {"weights": [{"rule": "regions", "table": str(niches.path("spots")), "across": 0}]}}
    config_path = write_config(tmp_path, graphs=graphs)
    api.build_graph(SAMPLE_DIRECTORY / "spots.h5ad", out=tmp_path / "graph.parquet", config=config_path)
    edges, labels = pd.read_parquet(tmp_path / "graph.parquet"), niches.table("spots").set_index("spot")["niche"]
    is_within = labels[edges["source"]].to_numpy() == labels[edges["target"]].to_numpy()
    assert list(edges["weight"] > 0) == list(is_within)


def test_steps_are_skipped_when_up_to_date(run_cli, slide_directory, tmp_path):
    for step, *options in (("compare", "--regions", REGIONS_PATH), ("niches", "--niche-count", 2)):
        assert "is up to date" not in run_cli(step, slide_directory, *options, "-o", tmp_path / step).stderr
        assert "is up to date" in run_cli(step, slide_directory, *options, "-o", tmp_path / step).stderr


def test_tools_match_commands(slide_directory, tmp_path):
    adata = anndata.read_h5ad(SAMPLE_DIRECTORY / "spots.h5ad")
    adata.obs["layer"] = pd.read_csv(REGIONS_PATH, sep="\t", index_col=0)["layer"]
    fit = tools.fit_proportions(adata, tools.summarize_reference(anndata.read_h5ad(REFERENCE_PATH)))
    expected = api.compare(slide_directory, out=tmp_path, settings={"compare.regions": REGIONS_PATH}).table("contrasts")
    actual = tools.compare_composition(fit, by="layer").tables["contrasts"]
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-3)
    table = pd.crosstab(tools.find_niches(fit, tools.build_graph(adata), count=3).niches, adata.obs["layer"])
    assert table.max(axis=1).sum() > 0.9 * adata.n_obs
