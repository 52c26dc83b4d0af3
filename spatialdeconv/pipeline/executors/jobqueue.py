"""A Dask cluster of batch jobs that exists for the duration of one command."""

import logging
import re
import shlex
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from dask_jobqueue import LSFCluster, PBSCluster, SGECluster, SLURMCluster
from distributed.deploy.spec import ProcessInterface

from spatialdeconv.config.cluster import JobQueueSettings, TlsSettings
from spatialdeconv.errors import DataError
from spatialdeconv.pipeline.executors.job_script import HTTP_ADDRESS, build_job_options, build_monitoring_commands
from spatialdeconv.pipeline.executors.network import select_scheduler_host
from spatialdeconv.pipeline.executors.tls import build_security, write_temporary_certificate

logger = logging.getLogger(__name__)

MAX_STARTUP_FAILURES = 3  # consecutive jobs that end without connecting
_STATUS_QUERY_INTERVAL_SECONDS = 10
_MAX_LOG_LINES = 20
_SLURM_ENDED_PATTERN = "Invalid job id|COMPLETED|FAIL|CANCELLED|TIMEOUT|OUT_OF_MEMORY|DEADLINE|PREEMPTED"
# Cluster class, status command, and a pattern that the command's output matches if the job will not run again.
BATCH_SYSTEMS: dict[str, tuple[Any, str, str]] = {
    "slurm": (SLURMCluster, "squeue --noheader --states=all --format=%T --jobs", _SLURM_ENDED_PATTERN),
    "pbs": (PBSCluster, "qstat -f", "Unknown Job Id|Job has finished|job_state = [CF]"),
    "lsf": (LSFCluster, "bjobs -noheader -o stat", "DONE|EXIT|is not found"),
    "sge": (SGECluster, "qstat -j", "do not exist|error reason"),
}


def _build_job_class(base_class: Any, runtime_directory: Path, job_options: dict[str, Any]) -> type:
    """Extend a dask-jobqueue job class with quoted options, a copy of the job's log and an exit marker."""

    class MonitoredJob(base_class):
        def __init__(self, scheduler: str, name: str, protocol: str | None = None, **unquoted_options: Any) -> None:
            self.log_path = runtime_directory / f"{uuid4().hex}.log"
            self.exit_marker_path = self.log_path.with_suffix(".exited")
            self.has_connected, self.last_query_time = False, time.monotonic()
            commands = build_monitoring_commands(self.log_path, self.exit_marker_path)
            options = job_options | {"job_script_prologue": commands + job_options["job_script_prologue"]}
            # An empty `interface` overrides Dask's config files; `job_options` already selects the address.
            super().__init__(shlex.quote(scheduler), name, protocol=protocol, interface="", **options)

        async def close(self) -> None:
            await super().close()
            # dask-jobqueue leaves a canceled job in the running state, which fails an assertion on shutdown.
            await ProcessInterface.close(self)

    return MonitoredJob


class JobQueueCluster:
    """A scheduler in this process, initially without jobs. `exit_stack` cancels the jobs and removes their files."""

    def __init__(self, settings: JobQueueSettings, tls: TlsSettings | None, exit_stack: ExitStack) -> None:
        parent_directory = settings.key_folder or Path.cwd()
        if "\n" in str(parent_directory):  # Dask would parse the certificate paths as PEM text
            raise ValueError(f"{str(parent_directory)!r} contains a newline; set `key_folder` to another directory")
        temporary_directory = TemporaryDirectory("", ".spatialdeconv-keys-", parent_directory, True)
        runtime_directory = Path(exit_stack.enter_context(temporary_directory))
        if tls is None and settings.encrypt:  # any peer of a Dask scheduler can execute code as its owner
            tls = write_temporary_certificate(runtime_directory)
        if settings.log_folder:
            settings.log_folder.mkdir(parents=True, exist_ok=True)
        host = "" if settings.interface else settings.host or select_scheduler_host()
        scheduler_options = {"host": host} if host else {"interface": settings.interface}
        cluster_class, self._status_command, self._ended_pattern = BATCH_SYSTEMS[settings.system]
        self.dask_cluster = cluster_class(
            security=build_security(tls),
            job_cls=_build_job_class(cluster_class.job_cls, runtime_directory, build_job_options(settings, tls, host)),
            scheduler_options=scheduler_options | {"dashboard": False, "dashboard_address": HTTP_ADDRESS},
        )
        exit_stack.enter_context(self.dask_cluster)
        self._max_jobs, self._job_count, self._failure_count, self._next_query_time = settings.jobs, 0, 0, 0.0

    def maintain_jobs(self, n_tasks: int) -> None:
        """Submit one job per task up to `settings.jobs`, and replace jobs that have ended.

        Raises
        ------
        DataError
            If MAX_STARTUP_FAILURES consecutive jobs ended without connecting and no worker is connected.
        RuntimeError
            If the batch system rejects a submission.
        """
        jobs = self.dask_cluster.workers.copy()
        connected_names = {worker.name for worker in self.dask_cluster.scheduler.workers.copy().values()}
        for job in sorted(jobs.values(), key=lambda job: job.last_query_time):
            if not job.has_connected and job.name in connected_names:
                job.has_connected, self._failure_count = True, 0
            elif not job.has_connected and self._has_ended(job):
                self._remove_failed_job(job)
        if self._failure_count < MAX_STARTUP_FAILURES:
            self._job_count = max(self._job_count, min(self._max_jobs, n_tasks))
            self.dask_cluster.sync(self._submit_jobs)
        elif not connected_names:
            raise DataError(
                f"cluster.jobqueue: {self._failure_count} jobs ended before connecting to the scheduler at "
                f"{self.dask_cluster.scheduler_address}; their logs are above. Check `prologue`, `host` or "
                "`interface`, and that the nodes can access this Python environment and `key_folder`."
            )

    async def _submit_jobs(self) -> None:
        self.dask_cluster.scale(jobs=self._job_count)
        await self.dask_cluster

    def _has_ended(self, job: Any) -> bool:
        """Check the exit marker, then the batch system, since a job that was killed or never started has no marker."""
        if job.exit_marker_path.exists():
            return True
        if time.monotonic() >= self._next_query_time:
            job.last_query_time = time.monotonic()
            self._next_query_time = job.last_query_time + _STATUS_QUERY_INTERVAL_SECONDS
            with suppress(OSError, subprocess.TimeoutExpired):
                command = [*self._status_command.split(), job.job_id]
                response = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
                return re.search(self._ended_pattern, response.stdout + response.stderr) is not None
        return False

    def _remove_failed_job(self, job: Any) -> None:
        """Log the end of the job's output and cancel it, so that the next submission replaces it."""
        log_lines = ["(none: the job did not start, or cannot write to `key_folder`; see the batch system's log)"]
        with suppress(OSError):
            log_lines = job.log_path.read_text(errors="replace").splitlines()[-_MAX_LOG_LINES:]
        # Not emit_warning: the log can quote the prologue, which must not be stored in run.json.
        logger.error("job %s ended before connecting. Its log:\n  %s", job.job_id, "\n  ".join(log_lines))
        self.dask_cluster.workers.pop(job.name, None)
        self.dask_cluster.sync(job.close)
        self._failure_count += 1
