"""Exceptions for failures that a user can correct, and helpers that format their messages."""

import difflib
from collections.abc import Iterable
from itertools import islice


class SpatialDeconvError(Exception):
    """Base class of all errors with a message for the user."""

    exit_status = 1


class DataError(SpatialDeconvError):
    """An input cannot be used, or an output cannot be written."""


class NonCountDataError(DataError):
    """The count model received values that are not raw counts."""


class CorruptFileError(DataError):
    """A file is truncated or violates its format."""

    @classmethod
    def from_cause(cls, path: object, cause: object) -> CorruptFileError:
        """Build the error for `path` from a library's exception or a description of the defect."""
        return cls(f"{path}: the file is corrupt or truncated ({cause}). Download or export it again.")


class UsageError(SpatialDeconvError):
    """The command line or the config is invalid."""

    exit_status = 2


def to_user_error(error: Exception) -> SpatialDeconvError:
    """Convert any exception to one with a user-facing message and an exit status."""
    if isinstance(error, SpatialDeconvError):
        return error
    if isinstance(error, OSError):
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return DataError(f"{cause}. Check the path, its permissions and the free space.")
    if isinstance(error, MemoryError):
        return DataError("out of memory. `spatialdeconv check` estimates how much this job needs.")
    return SpatialDeconvError(f"unexpected {error!r}. This is a bug: please report it with the output of --verbose.")


def format_name_list(names: Iterable[object], max_count: int = 3) -> str:
    """Return the first `max_count` names, quoted and comma-separated, with an ellipsis if there are more."""
    quoted_names = [repr(str(name)) for name in islice(names, max_count + 1)]
    return ", ".join(quoted_names[:max_count]) + (", ..." if len(quoted_names) > max_count else "")


def format_suggestion(value: object, choices: Iterable[object]) -> str:
    """Return a sentence that names the choice closest to `value`, or lists `choices` if none is close."""
    choices_by_lowercase = {str(choice).lower(): str(choice) for choice in choices}
    if not choices_by_lowercase:
        return "None is defined."
    if matches := difflib.get_close_matches(str(value).lower(), choices_by_lowercase, n=1, cutoff=0.5):
        return f"Did you mean {choices_by_lowercase[matches[0]]!r}?"
    return f"Choose from {format_name_list(choices_by_lowercase.values(), 20)}."
