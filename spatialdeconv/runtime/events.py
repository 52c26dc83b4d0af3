"""Warnings and phase timings of the current operation, recorded independently of logger levels."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

logger = logging.getLogger(__name__)


@dataclass
class EventLog:
    """Warning messages in order of emission, and elapsed seconds by phase name."""

    warnings: list[str] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)


_active_logs: ContextVar[tuple[EventLog, ...]] = ContextVar("active_logs", default=())
_is_suppressed: ContextVar[bool] = ContextVar("is_suppressed", default=False)


@contextmanager
def collect_events() -> Iterator[EventLog]:
    """Yield a log that receives the events of the current context. Enclosing logs receive the warnings too."""
    event_log = EventLog()
    with _active_logs.set((*_active_logs.get(), event_log)):
        yield event_log


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Discard the warnings of the block, for work that is repeated later."""
    with _is_suppressed.set(True):
        yield


def emit_warning(message: str) -> None:
    """Log `message` at level WARNING and append it to every active `EventLog`."""
    if _is_suppressed.get():
        return
    logger.warning("%s", message)
    for event_log in _active_logs.get():
        event_log.warnings.append(message)


@contextmanager
def time_phase(name: str) -> Iterator[None]:
    """Add the elapsed seconds of the block to the innermost active `EventLog`, under `name`."""
    start_time = time.perf_counter()
    yield
    elapsed_seconds = time.perf_counter() - start_time
    logger.debug("%s took %.2f s", name, elapsed_seconds)
    if active_logs := _active_logs.get():
        timings = active_logs[-1].timings
        timings[name] = round(timings.get(name, 0) + elapsed_seconds, 3)
