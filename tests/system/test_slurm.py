"""`cluster.jobqueue` on a real single-node Slurm cluster."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.clusters import assert_tables_equal, start_cohort
from support.processes import wait_for_exit, wait_until
from support.projects import write_cohort, write_config
from support.slurm import SlurmCluster

pytestmark = [
    pytest.mark.slow,
    pytest.mark.slurm,
    pytest.mark.skipif("SLURM_PREFIX" not in os.environ, reason="requires SLURM_PREFIX; `make release-check` sets it"),
]

JOBQUEUE_SETTINGS = {"system": "slurm", "jobs": 2, "cores": 1, "memory": "4GB", "walltime": "00:20:00"}


@pytest.fixture(scope="module")
def slurm():
    with ExitStack() as exit_stack:
        yield SlurmCluster(Path(os.environ["SLURM_PREFIX"]), exit_stack)


@pytest.fixture(scope="module")
def local_output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("local")
    wait_for_exit(start_cohort(write_cohort(directory, 2), directory / "out"))
    return directory / "out"


@pytest.mark.parametrize("repetition", range(10))
def test_cohort_succeeds_with_tls_when_directory_has_space(slurm, local_output_directory, tmp_path, repetition):
    (directory := tmp_path / "My Project $(touch marker) $HOME it's 100%j #1").mkdir()
    config_path = write_cohort(directory, 2, cluster={"jobqueue": JOBQUEUE_SETTINGS | {"log_folder": "job logs"}})
    output = wait_for_exit(start_cohort(config_path, "out", env=slurm.environment, cwd=directory))
    assert "tls://127.0.0.1:" in output
    assert_tables_equal(directory / "out", local_output_directory)
    assert any("Registered to" in path.read_text() for path in (directory / "job logs").glob("spatialdeconv-*.err"))
    assert not [*tmp_path.rglob("marker"), *directory.glob(".spatialdeconv-keys*")]
    assert slurm.list_jobs("pending,running") == []


def test_command_fails_with_job_log_when_prologue_fails(slurm, tmp_path):
    jobqueue = JOBQUEUE_SETTINGS | {"prologue": ["echo 'no such module' >&2", "exit 7"]}
    config_path = write_config(tmp_path, samples=["a.h5ad"], cluster={"jobqueue": jobqueue, "wait_minutes": 5})
    output = wait_for_exit(start_cohort(config_path, "out", env=slurm.environment, cwd=tmp_path), 1)
    assert "no such module" in output and "exit status 7" in output
    assert "jobs ended before connecting" in output


def test_command_fails_when_pending_jobs_are_canceled(slurm, tmp_path):
    cluster = {"jobqueue": JOBQUEUE_SETTINGS | {"queue": "stopped"}, "wait_minutes": 5}
    config_path = write_config(tmp_path, samples=["a.h5ad"], cluster=cluster)
    process = start_cohort(config_path, "out", env=slurm.environment, cwd=tmp_path)

    def cancel_jobs_and_poll():
        time.sleep(1)
        slurm.run_command("scancel", "--partition=stopped")
        return process.poll() is not None

    wait_until(cancel_jobs_and_poll)
    assert "jobs ended before connecting" in wait_for_exit(process, 1)
