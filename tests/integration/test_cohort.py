"""`run` on several slides with one reference."""

import logging
import shutil

import numpy as np
import pandas as pd
import pytest

from spatialdeconv import api
from spatialdeconv.runtime.events import collect_events
from support.processes import start_cli_process, wait_for_exit
from support.projects import SAMPLE_DIRECTORY, write_cohort, write_config, write_slide
from support.results import list_files, read_file_contents, read_result_table, read_run_record

REGIONS = pd.read_csv(SAMPLE_DIRECTORY / "regions.tsv", sep="\t", index_col="spot")[["layer"]]
ATLAS_READ_MESSAGE = "cells labeled by"


@pytest.fixture
def run_cohort(run_cli):
    """Return a function that runs a config into `out` in its directory, and returns the log."""

    def run_config(config_path, *options, exit_status=0, until="smooth"):
        arguments = ("run", "-c", config_path, "-o", config_path.parent / "out", "--until", until, *options)
        return run_cli(*arguments, exit_status=exit_status).stderr

    return run_config


def test_finished_cohort_is_skipped_unless_forced(run_cohort, tmp_path):
    config_path, output_directory = write_cohort(tmp_path, 2), tmp_path / "out"
    run_cohort(config_path)
    expected_contents = read_file_contents(output_directory)
    run_cohort(config_path)
    assert read_file_contents(output_directory) == expected_contents
    assert run_cohort(config_path, "--force").count(ATLAS_READ_MESSAGE) == 1
    for name in (".", "shared/reference", "shared/genes", "shared/model", "s1/fit"):
        assert "--force" in read_run_record(output_directory / name)["command"]


def test_forced_sample_preserves_shared_inputs(run_cohort, tmp_path):
    config_path = write_cohort(tmp_path, 1)
    run_cohort(config_path, until="fit")
    expected_contents = read_file_contents(tmp_path / "out/shared")
    run_cohort(config_path, "--sample", "s1", "--force", until="fit")
    assert read_file_contents(tmp_path / "out/shared") == expected_contents
    assert "--force" in read_run_record(tmp_path / "out/s1/fit")["command"]


def test_api_returns_combined_result(tmp_path, caplog):
    caplog.set_level(logging.ERROR, "spatialdeconv")
    result = api.run_cohort(write_cohort(tmp_path), out=tmp_path / "out", until="smooth")
    assert list(result.table("status")["status"]) == ["ok"] * 3


def test_sample_sheet_yields_composition_by_sample_and_region(run_cohort, tmp_path):
    write_cohort(tmp_path, 2)
    REGIONS.to_csv(tmp_path / "layers.tsv", sep="\t")
    sheet_text = "sample,spots,regions,Condition\n01,../s1.h5ad,../layers.tsv,<b>ill\n02,../s2.h5ad,NA,well\n"
    (tmp_path / "sheets").mkdir()
    (tmp_path / "sheets/samples.csv").write_text(sheet_text)
    run_cohort(write_config(tmp_path, samples="sheets/samples.csv"), until="report")
    composition = read_result_table(tmp_path / "out", "composition")
    indexed_composition = composition.set_index(["sample", "region", "cell_type"]).sort_index()
    proportions = read_result_table(tmp_path / "out/01/smooth", "proportions").set_index("spot")
    for region, expected in [("all", proportions), *proportions.groupby(REGIONS["layer"])]:
        rows = indexed_composition.loc["01", region].loc[expected.columns]
        np.testing.assert_allclose(rows["mean_proportion"], expected.mean())
        assert set(rows["n_spots"]) == {len(expected)}
        assert rows["share_of_counts"].sum() == pytest.approx(1)
    second_sample_rows = composition.query("sample == '02'")[["region", "Condition"]]
    assert set(second_sample_rows.itertuples(index=False)) == {("all", "well")}
    page = (tmp_path / "out/index.html").read_text()
    assert 'href="01/report.html"' in page and "&lt;b&gt;ill" in page
    assert (tmp_path / "out/01/report.html").exists()


def write_cohort_with_region_rule(directory, table_path):
    for name in ("s1", "s2"):
        (name + REGIONS).to_csv(directory / f"{name}.tsv", sep="\t")
    return write_cohort(directory, 2, graphs={"layered": {"weights": [{"rule": "regions", "table": table_path}]}})


def test_placeholder_selects_table_per_sample(run_cohort, tmp_path):
    with collect_events() as event_log:
        run_cohort(write_cohort_with_region_rule(tmp_path, "{sample}.tsv"))
    assert not [warning for warning in event_log.warnings if "{sample}" in warning]
    rows = read_result_table(tmp_path / "out", "composition").query("region != 'all'")
    assert set(rows["sample"]) == {"s1", "s2"}
    assert (rows["region"].str[:2] == rows["sample"]).all()


def test_shared_rule_table_emits_warning(run_cohort, tmp_path):
    log = run_cohort(write_cohort_with_region_rule(tmp_path, "s1.tsv"))
    assert "s1.tsv: is used for more than one sample" in log and "{sample}" in log


def test_shared_region_table_emits_warning_when_other_sample_is_selected(run_cohort, tmp_path):
    samples = ["s1.h5ad", *({"name": name, "spots": "s2.h5ad", "regions": "s2.tsv"} for name in "bc")]
    log = run_cohort(write_cohort(tmp_path, 2, samples=samples), "--sample", "s1")
    assert "s2.tsv: is used for more than one sample" in log


def test_failed_samples_do_not_stop_other_samples(run_cohort, tmp_path):
    samples = ["missing.h5ad", "s1.h5ad", {"spots": "s2.h5ad", "regions": "layers.tsv"}]
    config_path, output_directory = write_cohort(tmp_path, 2, samples=samples), tmp_path / "out"
    for _ in range(2):
        log = run_cohort(config_path, exit_status=1)
        assert "2 of 3 samples failed: 'missing', 's2'" in log and "missing.h5ad: no such file" in log
        assert list(read_result_table(output_directory, "status")["status"]) == ["failed", "ok", "failed"]
        assert set(read_result_table(output_directory, "composition")["sample"]) == {"s1"}
        assert "missing.h5ad" in (output_directory / "index.html").read_text()
        assert not (output_directory / "run.json").exists()
    assert "sample missing:" in run_cohort(config_path, "--sample", "missing", exit_status=1)
    shutil.copy(tmp_path / "s1.h5ad", tmp_path / "missing.h5ad")
    REGIONS.to_csv(tmp_path / "layers.tsv", sep="\t")
    run_cohort(config_path)
    assert read_run_record(output_directory)["step"] == "combine"


def test_cohort_fails_when_no_slide_is_readable(run_cohort, tmp_path):
    assert "No sample can be used" in run_cohort(write_config(tmp_path, samples=["a.h5ad", "b.h5ad"]), exit_status=1)


def test_cohort_fails_when_every_task_fails(run_cohort, tmp_path):
    config_path = write_cohort(tmp_path, 1, samples=[{"path": "s1.h5ad", "regions": "none.tsv"}])
    assert "1 of 1 samples failed" in run_cohort(config_path, exit_status=1)


def test_warning_names_sample_with_fewest_genes(run_cohort, tmp_path):
    config_path = write_cohort(tmp_path)
    write_slide(tmp_path / "s2.h5ad", genes=slice(0, 400, 4))
    assert "s2 has the fewest, 100" in run_cohort(config_path, until="fit")
    assert "s2 has the fewest, 100" in (tmp_path / "out/index.html").read_text()


def test_status_reports_reference_mismatch_per_sample(run_cohort, tmp_path):
    write_slide(tmp_path / "scarred.h5ad", slice(200, 700))
    write_slide(tmp_path / "healthy.h5ad", slice(900, 1400))
    references = {"cortex": str(SAMPLE_DIRECTORY / "reference.h5ad")}
    config_path = write_config(tmp_path, samples=["scarred.h5ad", "healthy.h5ad"], references=references)
    run_cohort(config_path, until="residuals")
    scarred, healthy = read_result_table(tmp_path / "out", "status")[["flagged_share", "unexplained_share"]].to_numpy()
    true_proportions = pd.read_csv(SAMPLE_DIRECTORY / "truth.tsv", sep="\t")["Fibroblast"][200:700]
    assert scarred == pytest.approx([(true_proportions > 0.2).mean(), true_proportions.mean()], abs=0.03)
    assert healthy.max() <= 0.01
    assert f">{scarred[1]:.1%}<" in (tmp_path / "out/index.html").read_text()


@pytest.mark.slow
def test_concurrent_array_jobs_run_each_step_once(run_cohort, tmp_path):
    config_path, output_directory = write_cohort(tmp_path), tmp_path / "out"
    arguments = ("run", "-c", config_path, "-o", output_directory, "--until", "smooth", "--sample-index")
    processes = [start_cli_process(*arguments, index) for index in (1, 2, 3, 3)]
    logs = "".join(map(wait_for_exit, processes))
    assert logs.count("estimated the shared model") == 1
    assert logs.count(ATLAS_READ_MESSAGE) == 1 and logs.count("smooth: λ") == 3
    expected_contents = read_file_contents(output_directory)
    run_cohort(config_path, "--sample", "s2")
    assert read_file_contents(output_directory) == expected_contents
    run_cohort(config_path)
    assert read_file_contents(output_directory).items() > expected_contents.items()
    assert not [name for name in list_files(tmp_path) if "partial" in name]


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (["a.h5ad", "b/A.h5ad"], (), "duplicate sample name 'A'"),
        ([{"name": "../up", "spots": "a.h5ad"}], (), "line 5: samples.0.name: '../up' is not a valid directory name"),
        ([{"name": "shared", "spots": "a.h5ad"}], (), "reserved for the cohort's outputs"),
        ([{"name": "a"}], (), "has no slide. Set `spots`"),
        ([{"spots": "a.h5ad", "regoins": "r.tsv"}], (), "Did you mean 'regions'?"),
        ([{"spots": "a.h5ad", "annotations": {"status": "ill"}}], (), "'status' is a column of the combined tables"),
        ([], (), "at least 1"),
        ("sheet.tsv", (), "the columns `sample` and `spots`"),
        (["a/outs"], ("--sample", "b"), "Choose from 'a'"),
        (["a.h5ad"], ("--sample-index", 0), "from 1 to 1"),
        (["a.h5ad"], ("--sample-index", 1, "--sample", "a"), "mutually exclusive"),
        (None, ("--sample", "a"), "has no `samples:`"),
        (None, ("--scheduler", "tcp://127.0.0.1:1"), "is for cohorts and sweeps"),
    ],
)
def test_invalid_cohort_is_usage_error(run_cohort, tmp_path, samples, options, message):
    (tmp_path / "sheet.tsv").write_text("sample\tnotes\na\ta.h5ad\n")
    assert message in run_cohort(write_config(tmp_path, samples=samples), *options, exit_status=2)
    assert not (tmp_path / "out").exists()
