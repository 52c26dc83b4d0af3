"""Cohorts and sweeps on a real Dask scheduler and workers, on loopback, with mock Slurm commands."""

import json
import os
import signal
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from spatialdeconv.pipeline.executors.jobqueue import MAX_STARTUP_FAILURES
from spatialdeconv.runtime.signals import GRACE_PERIOD_SECONDS
from spatialdeconv.storage.locking import lock_output
from support.clusters import LOOPBACK_ONLY_ENVIRONMENT, assert_tables_equal, start_cohort
from support.processes import start_cli_process, wait_for_exit, wait_until
from support.projects import write_cohort, write_config
from support.results import read_file_contents, read_run_record

pytestmark = pytest.mark.slow

DASK_COMMAND = [sys.executable, "-m", "dask"]
LOOPBACK_OPTIONS = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")

# Each job script is saved and run locally. The job ID is its process group ID.
MOCK_SBATCH = """#!/bin/bash
script=$(mktemp "$QUEUE/job-XXXXXX.sh") && cp "$1" "$script"
set -m
bash "$script" </dev/null >"$script.log" 2>&1 &
echo $! >>"$QUEUE/submitted"
echo "Submitted batch job $!"
"""
MOCK_SCANCEL = """#!/bin/bash
kill -KILL -- "-$1"
echo "$1" >>"$QUEUE/canceled"
"""
MOCK_SQUEUE = "#!/bin/bash\necho 'error: Unable to contact slurm controller' >&2; exit 1\n"


@pytest.fixture
def dask_cluster(tmp_path):
    """Yield the address of a scheduler and the processes of its two workers."""
    with ExitStack() as exit_stack:
        processes = []

        def start_dask_process(*arguments):
            log_file = exit_stack.enter_context((tmp_path / f"dask-{len(processes)}.log").open("w"))
            arguments = (*arguments, "--scheduler-file", tmp_path / "scheduler.json", *LOOPBACK_OPTIONS)
            process = start_cli_process(
                *arguments, command=DASK_COMMAND, env=LOOPBACK_ONLY_ENVIRONMENT, stdout=log_file
            )
            processes.append(exit_stack.enter_context(process))
            exit_stack.callback(process.kill)

        def read_address():
            with suppress(OSError, ValueError):
                return json.loads((tmp_path / "scheduler.json").read_text())["address"]

        start_dask_process("scheduler", "--port", 0)
        address = wait_until(read_address, processes[0])
        for threads in (1, 2):
            start_dask_process("worker", "--no-nanny", "--nthreads", threads, "--local-directory", tmp_path / "dask")
        wait_until(lambda: (tmp_path / "dask-0.log").read_text().count("Register worker") >= 2)
        yield address, processes[1:]


class MockSlurm:
    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        for name, script in {"sbatch": MOCK_SBATCH, "scancel": MOCK_SCANCEL, "squeue": MOCK_SQUEUE}.items():
            (directory / name).write_text(script)
            (directory / name).chmod(0o755)
        path = f"{directory}{os.pathsep}{os.environ['PATH']}"
        self.environment = {"QUEUE": directory, "PATH": path, "DASK_TEMPORARY_DIRECTORY": directory}

    def read_job_ids(self, state):
        path = self.directory / state
        return set(path.read_text().split()) if path.exists() else set()

    def start_cohort(self, wait_minutes=5, n_samples=1, **jobqueue_settings):
        """Start a cohort in the parent directory, with its output in `out`."""
        jobqueue = {"system": "slurm", "host": "127.0.0.1", "cores": 1} | jobqueue_settings
        cluster = {"jobqueue": jobqueue, "wait_minutes": wait_minutes}
        config_path = write_cohort(self.directory.parent, n_samples, cluster=cluster)
        return start_cohort(config_path, "out", env=self.environment, cwd=self.directory.parent)

    def assert_cleaned_up(self):
        assert self.read_job_ids("canceled") == self.read_job_ids("submitted")
        assert not list(self.directory.parent.rglob(".spatialdeconv-keys*"))


@pytest.fixture
def slurm(tmp_path):
    yield (mock := MockSlurm(tmp_path / "queue"))
    for job_id in mock.read_job_ids("submitted") - mock.read_job_ids("canceled"):
        with suppress(ProcessLookupError):
            os.killpg(int(job_id), signal.SIGKILL)


def test_remote_sweep_matches_local_sweep(run_cli, dask_cluster, tmp_path):
    references = {"atlas": "atlas.h5ad", "fewer": {"base": "atlas", "drop": ["Microglia"]}}
    config_path = write_cohort(tmp_path, 1, references=references, **{"lambda": {"value": 3, "grid": [0, 3]}})
    arguments = ("sweep", tmp_path / "s1.h5ad", "-c", config_path, "-o")
    run_cli(*arguments, tmp_path / "local")
    options = (tmp_path / "remote", "--scheduler", dask_cluster[0])
    assert "sweep: fitted" in wait_for_exit(start_cli_process(*arguments, *options, env=LOOPBACK_ONLY_ENVIRONMENT))
    assert_tables_equal(tmp_path / "remote", tmp_path / "local")


def test_remote_cohort_sweep_matches_local_cohort_sweep(run_cli, dask_cluster, tmp_path):
    arguments = ("sweep", "-c", write_cohort(tmp_path, 2, **{"lambda": {"value": 3, "grid": [3]}}), "-o")
    run_cli(*arguments, tmp_path / "local")
    options = (tmp_path / "remote", "--scheduler", dask_cluster[0])
    assert "sample s2: done" in wait_for_exit(start_cli_process(*arguments, *options, env=LOOPBACK_ONLY_ENVIRONMENT))
    assert_tables_equal(tmp_path / "remote", tmp_path / "local")


def test_remote_cohort_matches_local_cohort_when_worker_is_killed(run_cli, dask_cluster, tmp_path):
    address, workers = dask_cluster
    config_path, remote_directory = write_cohort(tmp_path), tmp_path / "remote"
    run_cli("run", "-c", config_path, "-o", tmp_path / "local", "--until", "smooth")

    def find_blocked_worker():
        for worker in workers:
            if any("/s2/.graph" in file.path for file in psutil.Process(worker.pid).open_files()):
                return worker

    with lock_output(remote_directory / "s2/smooth"):  # blocks the worker of s2 between `fit` and `smooth`
        with lock_output(remote_directory / "s2/fit"):  # meanwhile, that worker holds the lock of its graph
            process = start_cohort(config_path, remote_directory, "--scheduler", address)
            blocked_worker = wait_until(find_blocked_worker, process)
        wait_until((remote_directory / "s2/graph.parquet").exists, process)
        blocked_worker.kill()
        blocked_worker.wait()
    assert "sample s2: done" in wait_for_exit(process)
    assert_tables_equal(remote_directory, tmp_path / "local")
    assert read_run_record(remote_directory / "s1/fit")["command"][:2] == ["spatialdeconv", "run"]

    (tmp_path / "s3.h5ad").write_text("corrupt")
    process = start_cohort(config_path, remote_directory, "--scheduler", address)
    assert "1 of 3 samples failed: 's3'" in wait_for_exit(process, 1)


def test_jobqueue_cohort_matches_local_cohort_with_tls(run_cli, slurm, tmp_path):
    run_cli("run", "-c", write_cohort(tmp_path), "-o", tmp_path / "local", "--until", "smooth")
    (key_directory := tmp_path / "My Project $(touch marker) $HOME it's").mkdir()
    settings = {"jobs": 2, "memory": "3GiB", "walltime": "00:10:00", "queue": "short", "account": "lab"}
    settings |= {"directives": "--qos=low", "prologue": "export TOKEN=secret123", "key_folder": str(key_directory)}
    wait_for_exit(slurm.start_cohort(n_samples=3, **settings))
    assert_tables_equal(tmp_path / "out", tmp_path / "local")
    assert len(slurm.read_job_ids("submitted")) == 2
    slurm.assert_cleaned_up()
    assert not list(tmp_path.rglob("marker"))
    assert not any(b"secret123" in content for content in read_file_contents(tmp_path / "out").values())
    script = next(slurm.directory.glob("job-*.sh")).read_text()
    for directive in ("-p short", "-A lab", "--cpus-per-task=1", "--mem=3G", "-t 00:10:00", "--qos=low"):
        assert f"#SBATCH {directive}\n" in script
    for text in ("=secret123\n", " tls://127.0.0.1:", "--tls-key", "--no-dashboard --dashboard-address 127.0.0.1:0"):
        assert text in script


def test_failed_job_is_resubmitted_when_encryption_is_disabled(slurm):
    fail_once_command = "mkdir first_attempt && { echo 'bad node'; exit 1; }"
    assert "bad node" in wait_for_exit(slurm.start_cohort(prologue=fail_once_command, encrypt=False))
    assert len(slurm.read_job_ids("submitted")) == 2
    slurm.assert_cleaned_up()


def test_command_fails_with_job_log_when_jobs_exit_before_connecting(slurm):
    output = wait_for_exit(slurm.start_cohort(prologue=["echo 'no such module' >&2", "exit 7"]), 1)
    assert "no such module" in output and "exit status 7" in output
    assert len(slurm.read_job_ids("submitted")) == MAX_STARTUP_FAILURES
    slurm.assert_cleaned_up()


def test_command_fails_when_batch_system_reports_killed_jobs(slurm):
    (slurm.directory / "squeue").write_text("#!/bin/sh\necho OUT_OF_MEMORY\n")
    output = wait_for_exit(slurm.start_cohort(prologue=["echo loading", "kill -KILL $$"]), 1)
    assert "loading" in output and f"{MAX_STARTUP_FAILURES} jobs ended before connecting" in output
    slurm.assert_cleaned_up()


def test_sigterm_cancels_jobs_when_scancel_is_slow(slurm):
    (slurm.directory / "scancel").write_text(MOCK_SCANCEL.replace("kill", f"sleep {GRACE_PERIOD_SECONDS + 1}; kill"))
    process = slurm.start_cohort(prologue="exec sleep 600")
    wait_until(lambda: slurm.read_job_ids("submitted"), process)
    process.terminate()
    assert "SIGTERM" in wait_for_exit(process, 143)
    slurm.assert_cleaned_up()


def test_command_times_out_when_no_worker_connects(slurm):
    assert "No worker connected" in wait_for_exit(slurm.start_cohort(wait_minutes=0.01, prologue="exec sleep 600"), 1)
    slurm.assert_cleaned_up()


def test_command_fails_when_submission_is_rejected(slurm):
    (slurm.directory / "sbatch").write_text("#!/bin/sh\necho 'invalid partition' >&2; exit 1\n")
    assert "invalid partition" in wait_for_exit(slurm.start_cohort(), 1)
    slurm.assert_cleaned_up()


def test_error_names_cluster_extra_when_dask_is_missing(run_cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "spatialdeconv.pipeline.executors.dask_executor", raising=False)
    config_path = write_config(tmp_path, samples=["a.h5ad"], cluster={"scheduler": "tcp://127.0.0.1:1"})
    assert "[cluster]" in run_cli("run", "-c", config_path, "-o", tmp_path / "out", exit_status=2).stderr
