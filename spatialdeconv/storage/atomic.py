"""Atomic writes: an output is staged in a temporary directory and committed only on success."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from spatialdeconv.errors import DataError
from spatialdeconv.storage.checksums import ChecksumCache
from spatialdeconv.storage.directory_swap import STAGED_NAME, commit_directory
from spatialdeconv.storage.locking import commit_mutex, lock_output
from spatialdeconv.storage.manifest import (
    MANIFEST_NAME,
    METADATA_FILE_NAMES,
    list_relative_files,
    validate_output_directory,
    write_manifest,
)


def validate_regular_file(path: Path) -> None:
    """Raise `DataError` if `path` exists and is not a regular file."""
    if path.exists() and not path.is_file():
        raise DataError(
            f"{path}: is {'a directory' if path.is_dir() else 'not a regular file'}. Pass a file name as -o."
        )


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same extension, and rename it to `path` on success.

    Any regular file is overwritten. For a path that the user chose, use `managed_file.stage_managed_file`.
    """
    validate_regular_file(path)
    with lock_output(path) as lock, lock.open_scratch() as scratch:
        staged_path = scratch / f"staged{''.join(path.suffixes)}"
        yield staged_path
        with commit_mutex:
            os.replace(staged_path, lock.target)


@contextmanager
def stage_directory(
    directory: Path, input_files: Sequence[Path] = (), force: bool = False, checksums: ChecksumCache | None = None
) -> Iterator[Path]:
    """Yield an empty directory whose files replace the result in `directory` on success.

    The overwrite checks run immediately before the commit, so the caller may append to `input_files` meanwhile.
    """
    checksums = checksums or ChecksumCache()
    with lock_output(directory) as lock, lock.open_scratch() as scratch:
        staged = scratch / STAGED_NAME
        staged.mkdir()
        yield staged
        names = list_relative_files(staged) | {MANIFEST_NAME}
        file_checksums = {name: checksums.compute([staged / name]) for name in sorted(names - METADATA_FILE_NAMES)}
        write_manifest(staged / MANIFEST_NAME, names, file_checksums)
        validate_output_directory(directory, names, input_files, force, checksums)
        with commit_mutex:
            commit_directory(scratch, lock.target)
