"""The options from which dask-jobqueue builds a job script. It inserts them verbatim, so they are quoted here."""

import shlex
import sys
from pathlib import Path
from typing import Any

import dask.config

from spatialdeconv.config.cluster import JobQueueSettings, TlsSettings

TASK_RESOURCE = "spatialdeconv"  # each worker has one unit of this Dask resource, and each task requires one
# Dask serves health checks over plain HTTP even without a dashboard, by default on all interfaces.
HTTP_ADDRESS = "127.0.0.1:0"
_PRINT_LOCAL_ADDRESS_CODE = "import sys; from distributed.utils import get_ip; print(get_ip(sys.argv[1]))"


def build_job_options(settings: JobQueueSettings, tls: TlsSettings | None, scheduler_host: str) -> dict[str, Any]:
    """Return the keyword arguments of the dask-jobqueue job class of `settings.system`.

    Workers listen on `settings.interface` if it is set, otherwise on the address that routes to `scheduler_host`.
    """
    python_command = dask.config.get(f"jobqueue.{settings.system}.python", None) or shlex.quote(sys.executable)
    arguments = ["--resources", f"{TASK_RESOURCE}=1", "--no-dashboard", "--dashboard-address", HTTP_ADDRESS]
    if tls is not None:
        arguments += ["--tls-ca-file", str(tls.ca_file), "--tls-cert", str(tls.cert), "--tls-key", str(tls.key)]
        arguments += [f"--{flag}=spatialdeconv.pipeline.executors.tls" for flag in ("preload", "preload-nanny")]
    address_argument = f'--host "$({python_command} {shlex.join(["-c", _PRINT_LOCAL_ADDRESS_CODE, scheduler_host])})"'
    if settings.interface:
        address_argument = f"--interface {shlex.quote(settings.interface)}"
    header_values = {
        "walltime": settings.walltime or ("04:00" if settings.system == "lsf" else "04:00:00"),
        "queue": settings.queue,
        "account" if settings.system in ("slurm", "pbs") else "project": settings.account,
        "resource_spec": settings.resource_spec,
    }
    options: dict[str, Any] = {name: shlex.quote(value) for name, value in header_values.items() if value}
    if settings.system == "lsf":
        options["project"] = settings.account  # the only value that dask-jobqueue quotes itself
    site_directives = dask.config.get(f"jobqueue.{settings.system}.job-extra-directives", None) or []
    return options | {
        "job_name": "spatialdeconv",
        "cores": settings.cores,
        "processes": 1,
        "memory": settings.memory,
        "python": python_command,
        "job_extra_directives": [*_build_directives(settings), *(settings.directives or site_directives)],
        # A paused worker waits for Dask to release memory, but Dask does not manage the memory of these tasks.
        "job_script_prologue": [*settings.prologue, "export DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE=False"],
        "worker_extra_args": [shlex.join(arguments), address_argument],
    }


def _build_directives(settings: JobQueueSettings) -> list[str]:
    """Select the shell and the log files; dask-jobqueue's `log_directory` option cannot be quoted."""
    directives = ["-S /bin/bash"] if settings.system == "sge" else []  # SGE ignores the shebang by default
    for flag, extension in [("-o", "out"), ("-e", "err")] if settings.log_folder else []:
        directory = str(settings.log_folder).replace("%", "%%" if settings.system == "slurm" else "%")
        file_name = f"spatialdeconv-%J.{extension}" if settings.system in ("slurm", "lsf") else ""
        directives.append(f"{flag} {shlex.quote(f'{directory}/{file_name}')}")
    return directives


def build_monitoring_commands(log_path: Path, exit_marker_path: Path) -> list[str]:
    """Return Bash commands that copy a job's output to `log_path` and create `exit_marker_path` when it exits."""
    tee_command = f"tee -a {shlex.quote(str(log_path))}"
    # The delay lets tee flush before the batch system kills the job's remaining processes.
    exit_command = f'echo "exit status $?"; sleep 1; touch {shlex.quote(str(exit_marker_path))}'
    return [f"exec > >({tee_command}) 2> >({tee_command} >&2)", f"trap {shlex.quote(exit_command)} EXIT"]
