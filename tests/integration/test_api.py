"""The file-based Python API."""

import sys

from spatialdeconv import api
from support.projects import REPOSITORY_ROOT, SAMPLE_DIRECTORY
from support.results import read_run_record

INPUT_PATHS = (SAMPLE_DIRECTORY / "spots.h5ad", SAMPLE_DIRECTORY / "reference.h5ad")


def test_separate_api_steps_match_cli_run(run_cli, tmp_path):
    config_path = REPOSITORY_ROOT / "configs/demo.yaml"
    run_cli("run", "-c", config_path, "--until", "smooth", "-o", tmp_path / "out")
    config = api.load_config(config_path)
    summary_path = api.build_reference(config=config, out=tmp_path / "summary.parquet")
    fit = api.fit(config.spots.path, summary_path, out=tmp_path / "fit")
    graph_path = api.build_graph(config=config, out=tmp_path / "graph.parquet")
    smoothed = api.smooth(fit, graph_path, config=config, out=tmp_path / "smooth")
    assert smoothed.table("proportions").equals(api.open_result(tmp_path / "out/smooth").table("proportions"))


def test_run_result_is_accepted_by_downstream_functions(tmp_path):
    result = api.run(*INPUT_PATHS, out=tmp_path, until="smooth", settings={"lambda.value": 10})
    assert result.record["lambda"] == 10
    spots = api.residuals(result, out=tmp_path / "residuals").table("spots")
    assert list(spots["spot"]) == list(result.table("proportions")["spot"])
    assert api.report(tmp_path).is_file()
    assert api.export(result, "loupe", out=tmp_path / "loupe.csv").is_file()


def test_check_returns_input_metadata():
    assert api.check(*INPUT_PATHS)["n_spots"] == 1440


def test_api_records_function_name_as_command(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["host.py", "--token", "secret"])
    assert api.fit(*INPUT_PATHS, out=tmp_path).record["command"] == ["spatialdeconv.api.fit"]


def test_cli_records_invoked_arguments_as_command(run_cli, tmp_path):
    arguments = ["fit", str(INPUT_PATHS[0]), "-r", str(INPUT_PATHS[1]), "-o", str(tmp_path)]
    run_cli(*arguments)
    assert read_run_record(tmp_path)["command"] == ["spatialdeconv", *arguments]
