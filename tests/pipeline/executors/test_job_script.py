"""Job scripts of each batch system, generated without a cluster."""

import shlex
import subprocess
import sys

import pytest

from spatialdeconv.config.cluster import JobQueueSettings, TlsSettings
from spatialdeconv.pipeline.executors.job_script import build_job_options, build_monitoring_commands
from spatialdeconv.pipeline.executors.jobqueue import BATCH_SYSTEMS

SPECIAL_TEXT = "a b $(touch marker) `touch marker` $HOME it's #1;"


def build_job(tls=None, host="127.0.0.1", **settings):
    options = build_job_options(JobQueueSettings(**settings), tls, host)
    return BATCH_SYSTEMS[settings["system"]][0].job_cls("tls://127.0.0.1:1", **options)


@pytest.mark.parametrize(
    ("system", "expected_texts"),
    [
        ("slurm", ["#SBATCH -p short", "#SBATCH -A lab", "--cpus-per-task=4", "-t 04:00:00"]),
        ("pbs", ["#PBS -q short", "#PBS -A lab", "ncpus=4", "walltime=04:00:00"]),
        ("lsf", ["#BSUB -q short", '#BSUB -P "lab"', "#BSUB -n 4", "#BSUB -W 04:00\n"]),
        ("sge", ["#$ -q short", "#$ -P lab", "h_rt=04:00:00", "#$ -S /bin/bash"]),
    ],
)
def test_job_script_contains_settings(system, expected_texts):
    script = build_job(system=system, queue="short", account="lab", interface="ib0").job_script()
    assert [text for text in (*expected_texts, "--interface ib0", "--nthreads 4") if text not in script] == []


@pytest.mark.parametrize("system", BATCH_SYSTEMS)
def test_header_values_are_quoted(system, tmp_path):
    log_directory = tmp_path / SPECIAL_TEXT
    job = build_job(system=system, queue=SPECIAL_TEXT, account=SPECIAL_TEXT, log_folder=log_directory)
    directives = [shlex.split(line)[1:] for line in job.job_header.splitlines()]
    assert max(map(len, directives)) == 2
    values = [directive[-1] for directive in directives]
    assert values.count(SPECIAL_TEXT) == 2
    assert sum(value.startswith(f"{log_directory}/") for value in values) == 2


def test_slurm_log_directory_escapes_percent_sign():
    assert "-o /logs/100%%j/spatialdeconv-%J.out" in build_job(system="slurm", log_folder="/logs/100%j").job_header


@pytest.mark.parametrize("address_option", ["host", "interface"])
def test_worker_receives_arguments_verbatim(tmp_path, monkeypatch, address_option):
    (directory := tmp_path / SPECIAL_TEXT).mkdir()
    (mock_python := directory / "python").write_text(
        '#!/bin/bash\nif [[ $1 == -c ]]; then echo "$3"; else printf "%s\\n" "$@"; fi\n'
    )
    mock_python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(mock_python))
    tls = TlsSettings(ca_file=directory / "ca", cert=directory / "cert", key=directory / "key")
    script = build_job(tls, system="slurm", **{address_option: SPECIAL_TEXT}).job_script()
    output = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert {SPECIAL_TEXT, str(tls.ca_file), str(tls.cert), str(tls.key)} <= set(output.splitlines())
    assert not (tmp_path / "marker").exists()


def test_monitoring_commands_record_output_and_preserve_exit_status(tmp_path):
    log_path, exit_marker_path = tmp_path / f"{SPECIAL_TEXT}.log", tmp_path / f"{SPECIAL_TEXT}.exited"
    script = "\n".join([*build_monitoring_commands(log_path, exit_marker_path), "echo failure >&2", "exit 7"])
    process = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (7, "failure\n")
    assert set(log_path.read_text().splitlines()) == {"failure", "exit status 7"}
    assert set(tmp_path.iterdir()) == {log_path, exit_marker_path}
