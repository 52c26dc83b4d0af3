"""The interface for running independent tasks, and its serial implementation."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

from spatialdeconv.errors import SpatialDeconvError, to_user_error

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskResult[T]:
    """The return value or the error of the task whose arguments are `argument_tuples[index]`."""

    index: int
    value: T | None = None
    error: SpatialDeconvError | None = None

    def get_value(self) -> T:
        """Return the task's value, or raise its error."""
        if self.error is not None:
            raise self.error
        return cast(T, self.value)


class Executor(Protocol):
    """Runs independent tasks. A failed task does not stop the others."""

    def run_tasks[T](self, function: Callable[..., T], argument_tuples: Sequence[tuple]) -> Iterator[TaskResult[T]]:
        """Call `function(*arguments)` for each tuple, and yield the results in order of completion.

        Parameters
        ----------
        function
            A module-level function. It must be idempotent, because a task is retried if its worker dies.
        argument_tuples
            Small picklable values and absolute paths.
        """


class SerialExecutor:
    """Runs tasks sequentially in this process."""

    def run_tasks[T](self, function: Callable[..., T], argument_tuples: Sequence[tuple]) -> Iterator[TaskResult[T]]:
        """See `Executor.run_tasks`."""
        return (run_task(function, index, arguments) for index, arguments in enumerate(argument_tuples))


def run_task[T](function: Callable[..., T], index: int, arguments: tuple) -> TaskResult[T]:
    """Call `function(*arguments)`, and convert any exception to a user-facing error in the result."""
    try:
        return TaskResult(index, function(*arguments))
    except Exception as error:
        logger.debug("Traceback:", exc_info=True)
        return TaskResult(index, error=to_user_error(error))
