"""Crash-safe replacement of a result directory: a mixture of two results never contains a `run.json`."""

import ctypes
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from spatialdeconv.storage.manifest import (
    MANIFEST_NAME,
    find_managed_files,
    list_relative_files,
    read_manifest,
    write_manifest,
)
from spatialdeconv.storage.run_record import RUN_RECORD_NAME

STAGED_NAME = "new"
_BACKUP_NAME = "old"
_JOURNAL_NAME = "moving.json"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def commit_directory(scratch: Path, directory: Path) -> None:
    """Move the files in `scratch / STAGED_NAME` to `directory`, and the files that they replace into `scratch`."""
    staged = scratch / STAGED_NAME
    if not directory.exists():
        os.rename(staged, directory)
    elif not (_is_exchangeable(directory, staged) and exchange_directories(staged, directory)):
        # Without an atomic exchange, the journal lets `roll_back_commit` restore the previous result.
        new_names = list_relative_files(staged)
        write_manifest(scratch / _JOURNAL_NAME, new_names)
        _move_files({*find_managed_files(directory), *new_names}, directory, scratch / _BACKUP_NAME, is_removal=True)
        _move_files(new_names, staged, directory)
        (scratch / _JOURNAL_NAME).unlink()


def roll_back_commit(scratch: Path, directory: Path) -> None:
    """Restore the previous result if `commit_directory` was interrupted. The rollback is idempotent."""
    new_names = set(read_manifest(scratch / _JOURNAL_NAME))
    pending_names = list_relative_files(scratch / STAGED_NAME)
    if new_names and pending_names:
        _move_files(new_names - pending_names, directory, scratch / STAGED_NAME, is_removal=True)
        backup = scratch / _BACKUP_NAME
        _move_files(
            {name for name in list_relative_files(backup) if not os.path.lexists(directory / name)}, backup, directory
        )
    (scratch / _JOURNAL_NAME).unlink(missing_ok=True)


def exchange_directories(first: Path, second: Path) -> bool:
    """Swap two directories atomically with renameat2. Return False where that is unsupported, as on NFS."""
    libc = ctypes.CDLL(None)
    arguments = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE)
    return hasattr(libc, "renameat2") and libc.renameat2(*arguments) == 0


def _is_exchangeable(directory: Path, staged: Path) -> bool:
    """Require equal mode, uid and gid, only managed files, and that `directory` is not the working directory."""
    old_access, new_access = ((stat.st_mode, stat.st_uid, stat.st_gid) for stat in (directory.stat(), staged.stat()))
    if old_access != new_access or directory.samefile(os.curdir):
        return False
    files = [Path(name) for name in find_managed_files(directory)]
    managed_paths = {directory / path for file in files for path in (file, *file.parents)}
    return all(path in managed_paths for path in directory.rglob("*"))


def _move_files(names: Iterable[str], source: Path, target: Path, is_removal: bool = False) -> None:
    """Move the existing files among `names`: the manifest first and run.json last, or the reverse for a removal."""
    for name in sorted(
        names, key=lambda name: (name == RUN_RECORD_NAME, name != MANIFEST_NAME, name), reverse=is_removal
    ):
        if os.path.lexists(source / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            os.rename(source / name, target / name)
            for subdirectory in Path(name).parents[:-1]:
                with suppress(OSError):
                    (source / subdirectory).rmdir()
