"""The model that the samples of a cohort share, and `sweep` on a cohort."""

import anndata
import numpy as np
import pandas as pd
import pytest

from spatialdeconv import api
from spatialdeconv.errors import DataError, UsageError
from spatialdeconv.fit import subsample
from support.projects import SAMPLE_DIRECTORY, write_cohort, write_config, write_slide
from support.results import read_file_contents, read_result_table, read_run_record

SWEEP_SETTINGS = {"lambda": {"value": 0, "grid": [0]}, "sweep": {"keep_proportions": True}}


def fit_cohort(config_path, name="out", **settings):
    return api.run_cohort(config_path, out=config_path.parent / name, until="fit", settings=settings).folder


def read_proportions(directory, table="proportions"):
    return read_result_table(directory, table).set_index("spot")


def test_samples_share_profiles_on_union_of_genes(run_cli, tmp_path):
    log = run_cli("run", "-c", write_cohort(tmp_path), "-o", tmp_path / "out", "--until", "residuals").stderr
    assert log.count("cells labeled by") == log.count("estimated the shared model") == 1
    genes = read_result_table(tmp_path / "out/shared/genes", "genes")
    assert genes["n_slides"].value_counts().to_dict() == {3: 370, 2: 30}
    profiles = [read_result_table(tmp_path / f"out/s{number}/fit", "profiles") for number in (1, 2, 3)]
    assert [len(table) for table in profiles] == [390] * 3
    distinct_rows = pd.concat(profiles).drop_duplicates().set_index("gene")
    assert len(distinct_rows) == 400
    np.testing.assert_allclose(distinct_rows.sum(), 1, rtol=1e-5)


def test_cohort_of_one_sample_equals_single_slide(tmp_path):
    config_path = write_cohort(tmp_path, 1)
    expected = api.fit(tmp_path / "s1.h5ad", out=tmp_path / "single", config=config_path).folder
    pd.testing.assert_frame_equal(read_proportions(fit_cohort(config_path) / "s1/fit"), read_proportions(expected))


def test_cohort_matches_samples_merged_in_one_file(tmp_path):
    rows = {"s1": slice(0, 160), "s2": slice(900, 1100)}
    slides = {name: anndata.read_h5ad(write_slide(tmp_path / f"{name}.h5ad", rows[name])) for name in rows}
    output_directory = fit_cohort(write_config(tmp_path, samples=["s1.h5ad", "s2.h5ad"]))
    anndata.concat(slides, label="sample").write_h5ad(tmp_path / "merged.h5ad")
    settings = {"spots.sample_column": "sample"}
    merged = api.fit(tmp_path / "merged.h5ad", tmp_path / "atlas.h5ad", out=tmp_path / "merged", settings=settings)
    actual = pd.concat(read_proportions(output_directory / name / "fit") for name in slides)
    np.testing.assert_allclose(actual, merged.matrix("proportions"), atol=1e-3)


def test_proportions_refer_to_all_genes_when_sample_lacks_markers(tmp_path):
    slide = anndata.read_h5ad(write_slide(tmp_path / "full.h5ad", slice(None)))
    single = api.fit(tmp_path / "full.h5ad", SAMPLE_DIRECTORY / "atlas.h5ad", out=tmp_path / "single")
    expected, profiles = read_proportions(single.folder).mean(), single.table("profiles").set_index("gene")
    omitted_genes = profiles[expected.idxmax()].nlargest(60).index
    slide[:, ~slide.var_names.isin(omitted_genes)].copy().write_h5ad(tmp_path / "partial.h5ad")
    output_directory = fit_cohort(write_config(tmp_path, samples=["full.h5ad", "partial.h5ad"]))
    assert profiles.loc[omitted_genes, expected.idxmax()].sum() > 0.4
    for name in ("full", "partial"):
        np.testing.assert_allclose(read_proportions(output_directory / name / "fit").mean(), expected, atol=0.02)


def test_samples_without_common_gene_are_fitted(tmp_path):
    for name, genes in (("even", slice(0, None, 2)), ("odd", slice(1, None, 2))):
        write_slide(tmp_path / f"{name}.h5ad", slice(None), genes)
    output_directory = fit_cohort(write_config(tmp_path, samples=["even.h5ad", "odd.h5ad"]))
    means = [read_proportions(output_directory / name / "fit").mean() for name in ("even", "odd")]
    np.testing.assert_allclose(*means, atol=0.05)


def test_model_is_independent_of_sample_order_and_invalid_samples(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(subsample, "_MAX_ENTRIES", 40_000)
    expected = fit_cohort(write_cohort(tmp_path, 2), "expected") / "shared/model"
    assert all(20 < count < 160 for count in read_run_record(expected)["n_training_spots"].values())
    empty_slide = anndata.read_h5ad(tmp_path / "s1.h5ad")
    empty_slide.X = empty_slide.X * 0
    empty_slide.write_h5ad(tmp_path / "empty.h5ad")
    config_path = write_config(tmp_path, samples=["s2.h5ad", "missing.h5ad", "empty.h5ad", "s1.h5ad"])
    run_cli("run", "-c", config_path, "-o", tmp_path / "out", "--until", "fit", exit_status=1)
    assert list(read_result_table(tmp_path / "out", "status")["status"]) == ["ok", "failed", "failed", "ok"]
    assert (tmp_path / "out/shared/model/model.npz").read_bytes() == (expected / "model.npz").read_bytes()


def test_changed_slide_refits_other_samples(tmp_path):
    config_path = write_cohort(tmp_path, 2)
    previous_proportions = read_proportions(fit_cohort(config_path) / "s1/fit")
    write_slide(tmp_path / "s2.h5ad", slice(900, 1100))
    assert not read_proportions(fit_cohort(config_path) / "s1/fit").equals(previous_proportions)


def test_least_squares_cohort_has_no_shared_model(tmp_path):
    output_directory = fit_cohort(write_cohort(tmp_path, 2, fit={"model": "least-squares"}))
    assert not (output_directory / "shared/model").exists()
    assert len(read_result_table(output_directory / "s1/fit", "profiles")) == 390


def test_existing_model_reproduces_fit_of_sample(tmp_path):
    config_path = write_cohort(tmp_path, 2)
    output_directory = fit_cohort(config_path)
    settings = {"fit.shared_model": output_directory / "shared/model/model.npz"}
    single = api.fit(tmp_path / "s2.h5ad", out=tmp_path / "single", config=config_path, settings=settings).folder
    extended = fit_cohort(write_cohort(tmp_path, 3), "extended", **settings) / "s2/fit"
    for directory in (single, extended):
        pd.testing.assert_frame_equal(read_proportions(directory), read_proportions(output_directory / "s2/fit"))


@pytest.mark.parametrize(
    ("slide_name", "settings", "error_class", "message"),
    [
        ("full.h5ad", {}, DataError, "lacks 10 of the slide's genes"),
        ("s1.h5ad", {"references.*.drop": ["Astrocyte"]}, DataError, "has the cell types"),
        ("s1.h5ad", {"fit.learn_profiles": False}, UsageError, "fit.learn_profiles = true"),
        ("s1.h5ad", {"fit.shared_model": SAMPLE_DIRECTORY / "truth.tsv"}, DataError, "is not a shared model"),
    ],
)
def test_incompatible_shared_model_is_rejected(tmp_path, slide_name, settings, error_class, message):
    config_path = write_cohort(tmp_path, 1)
    write_slide(tmp_path / "full.h5ad")
    settings = {"fit.shared_model": fit_cohort(config_path) / "shared/model/model.npz"} | settings
    with pytest.raises(error_class, match=message):
        api.fit(tmp_path / slide_name, out=tmp_path / "single", config=config_path, settings=settings)
    assert not (tmp_path / "single").exists()


def test_cohort_sweep_variants_equal_separate_cohort_runs(tmp_path):
    references = {"atlas": "atlas.h5ad", "reduced": {"base": "atlas", "drop": "Microglia"}}
    config_path = write_cohort(tmp_path, 2, references=references, **SWEEP_SETTINGS)
    result = api.sweep(config=config_path, out=tmp_path / "sweep")
    variants = result.table("composition").query("sample == 's2'").drop_duplicates("variant").set_index("variant")
    assert list(variants["corrections"]) == ["configured", "configured", "no_profile_learning", "no_platform_factors"]
    for name, settings in (
        ("v000", {}),
        ("v002", {"fit.learn_profiles": False}),
        ("v003", {"fit.platform_factors": False}),
    ):
        expected = read_proportions(fit_cohort(config_path, name, **settings) / "s2/fit")
        actual = read_proportions(tmp_path / "sweep/s2/sweep", f"proportions_{name}")
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert "Microglia" not in read_proportions(tmp_path / "sweep/s2/sweep", "proportions_v001")
    verdicts = result.table("types").query("sample == 's2'")["verdict"]
    assert list(verdicts) == list(read_result_table(tmp_path / "sweep/s2/sweep", "types")["verdict"])


def test_cohort_sweep_combines_array_tasks_and_lists_failed_sample(run_cli, tmp_path):
    samples = [{"spots": "s1.h5ad", "annotations": {"type": "tumor"}}, "s2.h5ad", "missing.h5ad"]
    command = ("sweep", "-c", write_cohort(tmp_path, 2, samples=samples, **SWEEP_SETTINGS), "-o", tmp_path / "sweep")
    run_cli(*command, "--bootstrap", 1, "--sample-index", 1)
    expected_contents = read_file_contents(tmp_path / "sweep")
    assert not (tmp_path / "sweep/s2").exists()
    run_cli(*command, "--bootstrap", 1, exit_status=1)
    assert read_file_contents(tmp_path / "sweep").items() > expected_contents.items()
    status = read_result_table(tmp_path / "sweep", "status")
    assert (list(status["status"]), status.at[0, "type"]) == (["ok", "ok", "failed"], "tumor")
    assert set(read_result_table(tmp_path / "sweep", "types")["sample"]) == {"s1", "s2"}
    assert not (tmp_path / "sweep/run.json").exists()
    assert "no platform factors" in api.report(tmp_path / "sweep/s1").read_text()
