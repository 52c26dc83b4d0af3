"""Running the CLI in subprocesses."""

import os
import resource
import subprocess
import sys
import time
from functools import partial

CLI_COMMAND = [sys.executable, "-m", "spatialdeconv"]
_SUBPROCESS_TIMEOUT_SECONDS = 500  # allows a loaded machine to compile every kernel


def start_cli_process(*arguments, command=CLI_COMMAND, env=None, stdout=subprocess.PIPE, **popen_options):
    """Start `command` with `env` added to the environment and stderr merged into stdout."""
    command_line = [str(argument) for argument in (*command, *arguments)]
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    return subprocess.Popen(
        command_line, env=environment, stdout=stdout, stderr=subprocess.STDOUT, text=True, **popen_options
    )


def start_cli_process_with_file_size_limit(n_bytes, *arguments, env=None, **popen_options):
    """Simulate a full disk by setting RLIMIT_FSIZE to `n_bytes`."""
    set_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (n_bytes, n_bytes))
    env = {"PYTHONDONTWRITEBYTECODE": 1} | (env or {})  # truncated bytecode files would break later tests
    return start_cli_process(*arguments, env=env, preexec_fn=set_limit, **popen_options)


def wait_for_exit(process, exit_status=0):
    """Check that `process` ends with `exit_status` and no traceback, and return its output."""
    with process:
        try:
            output, _ = process.communicate(timeout=_SUBPROCESS_TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert process.returncode == exit_status, output
    assert "Traceback" not in output, output
    return output


def wait_until(condition, process=None):
    """Poll `condition` and return its first truthy value. Fail on timeout, or if `process` exits first."""
    deadline = time.monotonic() + _SUBPROCESS_TIMEOUT_SECONDS
    while not (value := condition()):
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value
