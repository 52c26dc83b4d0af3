"""Runs tasks on a Dask cluster. This module is imported only if the config has one."""

import logging
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler

from distributed import Client, Future, KilledWorker, get_worker

from spatialdeconv import __version__
from spatialdeconv.config.schema import Config
from spatialdeconv.errors import DataError
from spatialdeconv.pipeline.executors.base import TaskResult, run_task
from spatialdeconv.pipeline.executors.job_script import TASK_RESOURCE
from spatialdeconv.pipeline.executors.jobqueue import JobQueueCluster
from spatialdeconv.pipeline.executors.tls import build_security, dask_setup
from spatialdeconv.runtime.events import emit_warning
from spatialdeconv.runtime.signals import shield_cleanup
from spatialdeconv.runtime.threads import limit_threads

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 5
# These print tracebacks for failures that are also raised as exceptions.
_SILENCED_LOGGERS = ("distributed", "distributed.client", "tornado.application", "asyncio")
_task_lock = threading.Lock()  # the thread limit and the log handler are process-wide, so tasks must not overlap


@contextmanager
def open_dask_executor(config: Config) -> Iterator[DaskExecutor]:
    """Connect to `cluster.scheduler`, or start the cluster of `cluster.jobqueue` and shut it down on exit."""
    settings = config.cluster
    dask_setup()
    with shield_cleanup() as exit_stack:
        for dask_logger in () if logger.isEnabledFor(logging.DEBUG) else map(logging.getLogger, _SILENCED_LOGGERS):
            exit_stack.callback(dask_logger.setLevel, dask_logger.level)
            dask_logger.setLevel(logging.CRITICAL)
        with _translate_cluster_errors(config):
            cluster = None
            if settings.scheduler is None and settings.jobqueue is not None:
                cluster = JobQueueCluster(settings.jobqueue, settings.tls, exit_stack)
            address = cluster.dask_cluster if cluster else settings.scheduler
            client = Client(address, security=build_security(settings.tls), set_as_default=False)
            exit_stack.callback(client.close)
        yield DaskExecutor(client, cluster, config)


@contextmanager
def _translate_cluster_errors(config: Config) -> Iterator[None]:
    """Convert the exceptions of Dask and of the batch system's commands to DataError."""
    try:
        yield
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())
        cause = cause if len(cause) < 400 else f"{cause[:150]} ... {cause[-250:]}"
        name = config.cluster.scheduler or "cluster.jobqueue"
        raise DataError(f"{name}: cannot use the cluster ({cause}). Check `cluster:` and --scheduler.") from error


@dataclass(frozen=True)
class DaskExecutor:
    """Submits tasks through `client`. `cluster` is None if the workers are managed externally."""

    client: Client
    cluster: JobQueueCluster | None
    config: Config

    def run_tasks[T](self, function: Callable[..., T], argument_tuples: Sequence[tuple]) -> Iterator[TaskResult[T]]:
        """See `Executor.run_tasks`."""
        log_level = min(logger.getEffectiveLevel(), logging.WARNING)  # warnings are recorded at every level
        resources = {TASK_RESOURCE: 1} if self.cluster else None
        index_by_future: dict[Future, int] = {}
        finished_futures: queue.SimpleQueue[Future] = queue.SimpleQueue()
        with _translate_cluster_errors(self.config):
            self._wait_for_worker(len(argument_tuples))
            for index, arguments in enumerate(argument_tuples):
                # Dask searches a task's arguments for its own keys and tasks, but not those of a nested partial.
                task = partial(run_task, function, index, arguments)
                remote_task = partial(_run_on_worker, task, __version__, self.config.threads, log_level)
                future = self.client.submit(remote_task, pure=False, resources=resources)
                index_by_future[future] = index
                future.add_done_callback(finished_futures.put)
            while index_by_future:
                if finished_futures.empty():
                    self._wait_for_worker(len(argument_tuples))
                with suppress(queue.Empty):
                    future = finished_futures.get(timeout=_POLL_INTERVAL_SECONDS)
                    yield _collect_result(future, index_by_future.pop(future))

    def _wait_for_worker(self, n_tasks: int) -> None:
        """Maintain the batch jobs, and return once at least one worker is connected."""
        timeout_minutes, start_time, has_logged = self.config.cluster.wait_minutes, time.monotonic(), False
        while True:
            if self.cluster:
                self.cluster.maintain_jobs(n_tasks)
            if self.client.nthreads():
                return
            if time.monotonic() - start_time > 60 * timeout_minutes:
                hint = "Check the queue and the workers' logs, or increase `cluster.wait_minutes`."
                raise DataError(f"No worker connected to the cluster within {timeout_minutes:g} minutes. {hint}")
            if not has_logged:
                logger.info("Waiting for a worker to connect to %s.", self.client.scheduler.address)
            has_logged = True
            time.sleep(0.25)


def _collect_result(future: Future, index: int) -> TaskResult:
    """Return the result of a finished future, and replay its log in this process."""
    try:
        result, log_messages = future.result()
    except CancelledError as error:
        raise ConnectionError("lost the connection to the scheduler") from error
    except KilledWorker:
        return TaskResult(index, error=DataError("every worker that ran this task died. Increase the workers' memory."))
    except Exception as error:  # errors of the task itself are returned in a TaskResult
        hint = f"Check that the cluster is running and has spatialdeconv {__version__}."
        return TaskResult(index, error=DataError(f"the cluster could not run this task ({error!r}). {hint}"))
    for level, message in log_messages:
        (emit_warning if level == logging.WARNING else partial(logger.log, level))(message)
    return result


def _run_on_worker(task: Callable[[], TaskResult], client_version: str, threads: int | None, log_level: int) -> tuple:
    """Return the result of `task` and the (level, message) pairs that it logged."""
    if client_version != __version__:
        raise RuntimeError(f"a worker has spatialdeconv {__version__}")
    package_logger, handler = logging.getLogger("spatialdeconv"), BufferingHandler(sys.maxsize)
    with _task_lock, limit_threads(threads or get_worker().state.nthreads):
        package_logger.setLevel(log_level)
        package_logger.addHandler(handler)
        try:
            return task(), [(record.levelno, handler.format(record)) for record in handler.buffer]
        finally:
            package_logger.removeHandler(handler)
