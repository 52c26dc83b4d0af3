"""Selects the executor from the `cluster` section."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from spatialdeconv.config.schema import Config
from spatialdeconv.errors import UsageError
from spatialdeconv.pipeline.executors.base import Executor, SerialExecutor, TaskResult


def open_executor(config: Config) -> AbstractContextManager[Executor]:
    """Return a context manager for the configured executor. A cluster is kept until the context exits."""
    if not config.cluster.is_remote():
        return nullcontext(SerialExecutor())
    try:
        from spatialdeconv.pipeline.executors.dask_executor import open_dask_executor
    except ModuleNotFoundError as error:
        raise UsageError(f'`cluster` requires {error.name}. Install spatialdeconv with ".[cluster]".') from error
    return open_dask_executor(config)


def run_tasks[T](function: Callable[..., T], argument_tuples: Sequence, config: Config) -> Iterator[TaskResult[T]]:
    """Call `Executor.run_tasks` on a new executor. No cluster is started if `argument_tuples` is empty."""
    if argument_tuples:
        with open_executor(config) as executor:
            yield from executor.run_tasks(function, argument_tuples)
