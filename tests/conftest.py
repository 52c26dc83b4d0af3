"""Fixtures shared by all tests."""

from dataclasses import dataclass

import pytest

from spatialdeconv.errors import to_user_error

pytest.register_assert_rewrite("support")

# Derived from the message itself, so that rewording it cannot disable the check in `run_cli`.
UNEXPECTED_ERROR_HINT = str(to_user_error(Exception())).partition(repr(Exception()))[2]


@dataclass
class CapturedOutput:
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs a command in this process, checks its exit status and returns its output."""
    from spatialdeconv.cli import invoke

    def run_command(*arguments, exit_status=0):
        capsys.readouterr()
        actual_exit_status = invoke([str(argument) for argument in arguments])
        output = CapturedOutput(*capsys.readouterr())
        assert actual_exit_status == exit_status, output.stderr
        assert UNEXPECTED_ERROR_HINT not in output.stderr
        return output

    return run_command
