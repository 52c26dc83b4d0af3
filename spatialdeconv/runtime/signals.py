"""Signal handling: termination signal n runs the exit callbacks and ends the process with status 128 + n."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

# SGE and LSF send the last three before they enforce a time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
GRACE_PERIOD_SECONDS = 2.0
_CLEANUP_TIMEOUT_SECONDS = 20.0  # Slurm sends SIGKILL 30 seconds after SIGTERM

# Called in reverse order after a signal. Each callback must be safe to call from any thread at any time.
exit_callbacks: list[Callable[[], object]] = []
_received_signals: list[int] = []
_exit_lock = threading.Lock()


class StopRequested(BaseException):
    """Raised in the main thread on a signal. It is not an `Exception`, so per-sample error handlers ignore it."""


def is_stop_requested() -> bool:
    """Return whether one of `STOP_SIGNALS` has been received."""
    return bool(_received_signals)


@contextmanager
def shield_cleanup() -> Iterator[ExitStack]:
    """Yield an `ExitStack` whose callbacks a signal cannot interrupt, for resources that outlive the process."""
    stack, executor = ExitStack(), ThreadPoolExecutor(1)  # `StopRequested` is raised only in the main thread

    def close_before_exit() -> None:
        executor.submit(stack.close).result(_CLEANUP_TIMEOUT_SECONDS)

    exit_callbacks.append(close_before_exit)
    try:
        yield stack
    finally:
        executor.submit(stack.close).result()
        exit_callbacks.remove(close_before_exit)


def run_with_signal_handlers(main: Callable[[], int]) -> int:
    """Call `main` from the main thread and return its exit status. After a signal, exit instead of returning."""
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    signal.set_wakeup_fd(write_descriptor, warn_on_full_buffer=False)
    threading.Thread(target=_run_watchdog, args=(read_descriptor,), name="spatialdeconv-signals", daemon=True).start()
    # An ignored signal stays ignored, as nohup requires.
    handled_signals = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    with suppress(StopRequested):
        for signal_number in handled_signals:
            signal.signal(signal_number, _handle_signal)
        exit_status = main()
        if not _received_signals:
            for signal_number in handled_signals:
                signal.signal(signal_number, signal.SIG_DFL)
            return exit_status
    _exit_on_signal(_received_signals[0])


def _handle_signal(signal_number: int, frame: object) -> None:
    """Raise `StopRequested` on the first signal only, so that later signals do not interrupt the cleanup."""
    _received_signals.append(signal_number)
    if len(_received_signals) == 1:
        raise StopRequested


def _run_watchdog(wakeup_descriptor: int) -> None:
    """Exit after the grace period, in case the main thread is in a kernel or a library suppressed `StopRequested`."""
    while (signal_number := os.read(wakeup_descriptor, 1)[0]) not in STOP_SIGNALS:
        pass
    time.sleep(GRACE_PERIOD_SECONDS)
    _exit_on_signal(signal_number)


def _exit_on_signal(signal_number: int) -> NoReturn:
    """Run the exit callbacks and terminate without joining the pool threads."""
    _exit_lock.acquire()
    for callback in reversed(exit_callbacks):
        with suppress(Exception):
            callback()
    cause = "interrupted" if signal_number == signal.SIGINT else f"stopped by {signal.Signals(signal_number).name}"
    with suppress(OSError):
        os.write(sys.stderr.fileno(), f"error: {cause}. Completed steps are saved; rerun to resume.\n".encode())
    os._exit(128 + signal_number)
