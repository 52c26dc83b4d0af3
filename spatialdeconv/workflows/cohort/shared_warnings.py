"""Recognizes the warnings that several samples share, so that the log and the index page state each one once."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from spatialdeconv.runtime import events

logger = logging.getLogger(__name__)


def remove_slide_path(message: str, slide_path: Path | str) -> str:
    """Return `message` without the path of its slide, which is all that differs in a shared warning."""
    return message.removeprefix(f"{slide_path}: ").replace(str(slide_path), "SLIDE")


@contextmanager
def suppress_repeated_warnings(slide_paths: Iterable[Path | None]) -> Iterator[None]:
    """Log only the first occurrence of each warning in this process. Run records still receive every warning."""
    paths = sorted({str(path) for path in slide_paths if path}, key=len, reverse=True)  # one may be a prefix of another
    counts: Counter[str] = Counter()

    def is_first_occurrence(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        message = record.getMessage()
        key = next((remove_slide_path(message, path) for path in paths if path in message), message)
        counts[key] += 1
        return counts[key] == 1

    events.logger.addFilter(is_first_occurrence)
    try:
        yield
    finally:
        events.logger.removeFilter(is_first_occurrence)
    if n_repeated := sum(count > 1 for count in counts.values()):
        logger.info("cohort: %d of the warnings above recurred. Each sample's run.json lists its own.", n_repeated)
