"""The entry point, and the error boundary that converts exceptions to a message and an exit status."""

import gc
import logging
import sys
from collections.abc import Sequence

import click

from spatialdeconv.cli.allocator import configure_allocators
from spatialdeconv.cli.commands import command_group
from spatialdeconv.errors import to_user_error
from spatialdeconv.runtime.signals import is_stop_requested, run_with_signal_handlers

logger = logging.getLogger(__name__)


def invoke(arguments: Sequence[str]) -> int:
    """Run one command in this process and return its exit status. `arguments` excludes the program name."""
    try:
        return command_group.main(arguments, "spatialdeconv", standalone_mode=False, obj=tuple(arguments)) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return _report_failure("interrupted", 130)
    except Exception as error:
        user_error = to_user_error(error)
        return _report_failure(str(user_error), user_error.exit_status)


def _report_failure(message: str, exit_status: int) -> int:
    """Print `message` to stderr and return `exit_status`."""
    logger.debug("Traceback:", exc_info=True)
    if not is_stop_requested():  # after a signal, a library may have converted StopRequested to any exception
        click.echo(f"error: {message}", err=True)
    return exit_status


def main() -> None:
    """Run the command in `sys.argv` with signal handlers installed, and exit."""
    configure_allocators()
    exit_status = run_with_signal_handlers(lambda: invoke(sys.argv[1:]))
    gc.freeze()  # skips the full collection at interpreter shutdown
    sys.exit(exit_status)
