"""Signals, SIGKILL at every mutation, and failed writes."""

import json
import os
import signal
import sys

import anndata
import pytest

from spatialdeconv.storage.directory_swap import exchange_directories
from support.processes import start_cli_process, start_cli_process_with_file_size_limit, wait_for_exit, wait_until
from support.projects import REPOSITORY_ROOT, write_config, write_slide
from support.results import list_files, read_file_contents

pytestmark = pytest.mark.slow

# The CLI with a fit that blocks, either in Python or in native code.
BLOCKING_CLI_SCRIPT = """
import ctypes, pathlib, signal, sys, time
from spatialdeconv.cli import main
from spatialdeconv.steps import fit

def block_forever(*_, is_native=sys.argv.pop(1) == "native", **__):
    if is_native:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    pathlib.Path("blocked").touch()
    ctypes.CDLL(None).sleep(600) if is_native else time.sleep(600)

fit.fit_proportions = block_forever
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


@pytest.fixture
def config_path(tmp_path):
    write_slide(tmp_path / "slide.h5ad", slice(0, 50), slice(0, 400, 5))
    return write_config(tmp_path, spots="slide.h5ad", fit={"model": "least-squares"})


@pytest.mark.parametrize("mode", ["run", "no exchange", "user files"])
def test_sigkill_at_any_mutation_leaves_consistent_result(config_path, tmp_path, mode):
    for name in "ab":
        (tmp_path / name).mkdir()
    if mode == "run" and not exchange_directories(tmp_path / "a", tmp_path / "b"):
        pytest.skip("the file system does not support RENAME_EXCHANGE")
    command = [sys.executable, REPOSITORY_ROOT / "tests/support/fault_injection.py"]
    output = wait_for_exit(start_cli_process(mode, tmp_path / "out", config_path, command=command))
    summary = json.loads(output.splitlines()[-1])
    assert summary["mutation_count"] > 15
    assert summary["observed_states"] == ["incomplete"] * (mode != "run") + ["new", "old"]


@pytest.mark.parametrize(
    ("signal_number", "blocking_mode"),
    [(signal.SIGINT, "python"), (signal.SIGTERM, "python"), (signal.SIGTERM, "native")],
)
def test_signal_stops_command_and_removes_staging_files(run_cli, config_path, tmp_path, signal_number, blocking_mode):
    arguments = ("run", "-c", config_path, "-o", tmp_path / "out", "--until", "fit", "--force")
    run_cli(*arguments)
    expected = list_files(tmp_path / "out"), read_file_contents(tmp_path / "out")
    process = start_cli_process(
        blocking_mode, *arguments, command=[sys.executable, "-c", BLOCKING_CLI_SCRIPT], cwd=tmp_path
    )
    wait_until((tmp_path / "blocked").exists, process)
    process.send_signal(signal_number)
    assert wait_for_exit(process, 128 + signal_number).count("error:") == 1
    assert (list_files(tmp_path / "out"), read_file_contents(tmp_path / "out")) == expected


def test_failed_table_write_preserves_previous_result(run_cli, config_path, tmp_path):
    arguments = ("fit", "-c", config_path, "-o", tmp_path / "out/fit", "--force")
    run_cli(*arguments)
    contents = read_file_contents(tmp_path / "out")
    output = wait_for_exit(start_cli_process_with_file_size_limit(2000, *arguments), 1)
    assert "out/fit: cannot be written (File too large)" in output
    assert read_file_contents(tmp_path / "out") == contents
    assert os.listdir(tmp_path / "out") == ["fit"]


@pytest.mark.parametrize("slide_format", ["h5ad", "tsv"])
@pytest.mark.parametrize("size_fraction", [0.05, 0.7, 0.999])
def test_failed_hdf5_write_preserves_previous_export(run_cli, config_path, tmp_path, slide_format, size_fraction):
    anndata.read_h5ad(tmp_path / "slide.h5ad").to_df().to_csv(tmp_path / "slide.tsv", sep="\t", index_label="spot")
    run_cli("fit", tmp_path / f"slide.{slide_format}", "-c", config_path, "-o", tmp_path / "fit")
    path = tmp_path / "exports/copy.h5ad"
    arguments = ("export", tmp_path / "fit", "--to", "h5ad", "-o", path)
    run_cli(*arguments)
    expected = list_files(path.parent), read_file_contents(path.parent)
    process = start_cli_process_with_file_size_limit(int(size_fraction * path.stat().st_size), *arguments)
    assert f"{path}: cannot be written (File too large)" in wait_for_exit(process, 1)
    assert (list_files(path.parent), read_file_contents(path.parent)) == expected
