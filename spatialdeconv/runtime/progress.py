"""Progress reporting: a bar on a terminal, and periodic log lines otherwise."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 15.0


@contextmanager
def report_progress(label: str | None, total: int | None, unit: str = "spots") -> Iterator[Callable[[int], object]]:
    """Yield a callback that advances the progress by a number of completed units.

    Parameters
    ----------
    label
        Description of the operation. Nothing is reported if it is None or if the log level is above INFO.
    total
        Total number of units, or None if unknown.
    unit
        Plural name of the unit.
    """
    if label is None or not logger.isEnabledFor(logging.INFO):
        yield lambda amount: None
    elif sys.stderr.isatty():
        from tqdm import tqdm

        unit_scale = total is not None and total > 1000
        with tqdm(desc=label, total=total, unit=f" {unit}", unit_scale=unit_scale, delay=0.5, leave=False) as bar:
            yield bar.update
    else:
        completed_count, last_log_time = 0, time.monotonic()

        def advance(amount: int) -> None:
            nonlocal completed_count, last_log_time
            completed_count += amount
            if time.monotonic() - last_log_time >= LOG_INTERVAL_SECONDS:
                logger.info("%s: %s%s %s", label, f"{completed_count:,}", f" of {total:,}" if total else "", unit)
                last_log_time = time.monotonic()

        yield advance
