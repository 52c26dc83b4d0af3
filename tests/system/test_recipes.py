"""The Makefile, the Slurm array script and the Snakefile in configs/, unmodified."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from support.processes import start_cli_process, wait_for_exit
from support.projects import REPOSITORY_ROOT
from support.results import read_file_contents, read_result_table

pytestmark = pytest.mark.slow
requires_make = pytest.mark.skipif(shutil.which("make") is None, reason="requires make")

MAKE_COMMAND = ("make", "-f", "configs/Makefile")


@pytest.fixture
def run_command(tmp_path):
    """Return a function that runs a command in a copy of the project, with this installation on PATH."""
    for name in ("configs", "sample_data"):
        # Modification times are reset, because Make treats files with future timestamps as always changed.
        shutil.copytree(REPOSITORY_ROOT / name, tmp_path / name, copy_function=shutil.copy)
    environment = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "MAKEFLAGS": ""}

    def run_in_project(*command, exit_status=0, **variables):
        return wait_for_exit(start_cli_process(command=command, cwd=tmp_path, env=environment | variables), exit_status)

    return run_in_project


def assert_cohort_complete(output_directory):
    assert list(read_result_table(output_directory, "status")["status"]) == ["ok", "ok"]
    assert (output_directory / "section_2/report.html").exists()


@requires_make
def test_make_skips_steps_when_only_timestamps_change(run_command, tmp_path):
    assert run_command(*MAKE_COMMAND, "-j", 2).count("cells labeled by") == 1
    assert_cohort_complete(tmp_path / "out/cohort")
    run_command(*MAKE_COMMAND, "--question")
    expected_contents = read_file_contents(tmp_path / "out")
    (tmp_path / "sample_data/spots.h5ad").touch()
    run_command(*MAKE_COMMAND, "--question", exit_status=1)
    run_command(*MAKE_COMMAND, "-j", 2)
    assert read_file_contents(tmp_path / "out") == expected_contents
    run_command(*MAKE_COMMAND, "--question")


@requires_make
def test_make_continues_after_failed_sample(run_command, tmp_path):
    (tmp_path / "configs/samples.tsv").write_text("sample\tspots\nbad\tnone.h5ad\ngood\t../sample_data/spots.h5ad\n")
    assert "sample bad:" in run_command(*MAKE_COMMAND, exit_status=2)
    assert (tmp_path / "out/cohort/good/report.html").exists()
    assert not (tmp_path / "out/cohort/run.json").exists()


def test_slurm_array_runs_one_sample_per_task_and_final_job_completes_cohort(run_command, tmp_path):
    output_directory = tmp_path / "out/cohort"
    run_command("configs/slurm_array.sh", SLURM_ARRAY_TASK_ID=2, SLURM_CPUS_PER_TASK=1)
    assert not (output_directory / "section_1").exists()
    expected_contents = read_file_contents(output_directory / "section_2")
    run_command("configs/slurm_array.sh")
    assert read_file_contents(output_directory / "section_2") == expected_contents
    assert_cohort_complete(output_directory)


@pytest.mark.skipif(shutil.which("snakemake") is None, reason="requires snakemake; `make release-check` installs it")
def test_snakemake_runs_cohort_and_skips_finished_steps(run_command, tmp_path):
    snakemake_command = ("snakemake", "-s", "configs/Snakefile", "--keep-going", "--cores", 2)
    run_command(*snakemake_command)
    assert_cohort_complete(tmp_path / "out/cohort")
    assert "Nothing to be done" in run_command(*snakemake_command)
    assert "fit: skipped" in run_command(*snakemake_command, "--forceall")
    assert_cohort_complete(tmp_path / "out/cohort")
