"""What run.json records, and what it omits."""

import logging
import shutil
import sys

import pytest

from spatialdeconv.config.schema import Config
from spatialdeconv.errors import DataError
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.runner import run_step
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.runtime.events import collect_events, emit_warning
from support.projects import write_config, write_slide
from support.results import read_file_contents, read_run_record

STEP = StepSpec("example", ())


def test_warnings_are_recorded_and_replayed_when_logger_level_is_error(tmp_path, caplog):
    caplog.set_level(logging.ERROR, "spatialdeconv")
    for _ in range(2):
        with collect_events() as event_log:
            run_step(STEP, RunContext(Config()), tmp_path / "out", lambda _: emit_warning("example warning"))
        assert read_run_record(tmp_path / "out")["warnings"] == event_log.warnings == ["example warning"]


def test_command_comes_from_context_instead_of_argv(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["host.py", "--token", "dummy"])
    run_step(STEP, RunContext(Config(), command=("spatialdeconv.api.fit",)), tmp_path / "out", lambda _: None)
    assert read_run_record(tmp_path / "out")["command"] == ["spatialdeconv.api.fit"]


def test_url_credentials_are_redacted(tmp_path):
    address = "tls://user:dummy@127.0.0.1:1"
    context = RunContext(Config.model_validate({"cluster": {"scheduler": address}}), command=("--scheduler", address))
    run_step(STEP, context, tmp_path / "out", lambda _: None)
    record = read_run_record(tmp_path / "out")
    assert record["command"][1] == record["config"]["cluster"]["scheduler"] == "tls://<redacted>@127.0.0.1:1"


@pytest.mark.parametrize("table_format", ["parquet", "tsv"])
def test_no_output_file_contains_job_script_lines(run_cli, tmp_path, table_format):
    jobqueue = {"system": "slurm", "prologue": ["export TOKEN=dummy123"], "directives": ["--export=KEY=dummy123"]}
    write_slide(tmp_path / "slide.h5ad")
    config_path = write_config(tmp_path, spots="slide.h5ad", format=table_format, cluster={"jobqueue": jobqueue})
    run_cli("run", "-c", config_path, "-o", tmp_path / "out")
    run_cli("build-reference", "-c", config_path, "-o", tmp_path / f"out/summary.{table_format}")
    contents = read_file_contents(tmp_path / "out")
    assert b'"system": "slurm"' in contents["fit/run.json"]
    assert [name for name, content in contents.items() if b"dummy123" in content] == []


def test_step_fails_when_input_changes_during_computation(tmp_path):
    (tmp_path / "input").write_text("before")

    def modify_input(provenance):
        provenance.add_input("spots", [tmp_path / "input"])
        shutil.copy(__file__, tmp_path / "input")

    with pytest.raises(DataError, match="changed while `example` was running"):
        run_step(STEP, RunContext(Config()), tmp_path / "out", modify_input)
    assert not (tmp_path / "out").exists()
