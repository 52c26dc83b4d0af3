"""Exclusive locks on outputs, each with a hidden staging directory that the next writer cleans up after a crash."""

import errno
import logging
import os
import shutil
import stat
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from spatialdeconv.errors import DataError
from spatialdeconv.runtime.signals import exit_callbacks
from spatialdeconv.storage.directory_swap import roll_back_commit

logger = logging.getLogger(__name__)

_MAX_LOCK_RETRIES = 100
# Without flock support, staging directories with an older mtime are treated as stale and removed.
_STALE_STAGING_TIMEOUT_SECONDS = 24 * 3600
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

commit_mutex = threading.RLock()  # held while staged files are committed or removed


class OutputLock:
    """The lock and the staging directory of the output `target`, a path with resolved symlinks."""

    def __init__(self, target: Path) -> None:
        name = f".{target.name[:50]}.{zlib.crc32(os.fsencode(target.name)):08x}.partial"
        self.target = target
        self._staging_root = (target if _needs_internal_staging(target) else target.parent) / name
        self._scratch = self._staging_root / os.urandom(6).hex()
        self._lock_path = self._staging_root / "lock"
        self._lock = filelock.FileLock(self._lock_path, thread_local=False, on_acquired=self._validate_lock_inode)
        self._created_directories: set[Path] = set()

    def acquire(self) -> None:
        """Wait for the lock, then roll back and remove the scratch directories of crashed writers."""
        for remaining_retries in reversed(range(_MAX_LOCK_RETRIES)):
            try:
                self._acquire_file_lock()
                break
            except FileNotFoundError, FileExistsError:  # concurrent writers create and remove the same directories
                if remaining_retries == 0:
                    raise
        for scratch in set(self._staging_root.iterdir()) - {self._lock_path}:
            with suppress(FileNotFoundError):
                if self._lock.is_locked or time.time() - scratch.stat().st_mtime > _STALE_STAGING_TIMEOUT_SECONDS:
                    self._discard_scratch(scratch)

    def _acquire_file_lock(self) -> None:
        self._created_directories.update(parent for parent in self._staging_root.parents if not parent.exists())
        self._staging_root.mkdir(parents=True, exist_ok=True)
        try:
            try:
                self._lock.acquire(blocking=False)
            except filelock.Timeout:
                logger.info("Waiting for another job, which is writing %s.", self.target)
                self._lock.acquire()
        except FileNotFoundError, FileExistsError, PermissionError:
            raise
        except OSError as error:
            logger.debug("%s: flock failed (%s). Continuing without a lock.", self._lock_path, error.strerror)

    def _validate_lock_inode(self, descriptor: int) -> None:
        """Detect that the previous holder unlinked the lock file, which the link count does not show on NFS."""
        if not os.path.samestat(os.fstat(descriptor), self._lock_path.stat()):
            raise FileNotFoundError(errno.ENOENT, "the lock file was replaced")

    @contextmanager
    def open_scratch(self) -> Iterator[Path]:
        """Yield an empty temporary directory on the output's file system."""
        self._scratch.mkdir(parents=True)
        try:
            yield self._scratch
        finally:
            with commit_mutex, suppress(OSError):
                self._discard_scratch(self._scratch)

    def _discard_scratch(self, scratch: Path) -> None:
        if scratch.is_dir():
            roll_back_commit(scratch, self.target)
            # Renaming first prevents a writer that is still alive, without a lock, from committing a partial result.
            shutil.rmtree(scratch.rename(scratch.with_name(os.urandom(6).hex())), ignore_errors=True)

    def release(self, was_acquired: bool = True) -> None:
        """Remove the scratch directory, the lock file and any empty directories that `acquire` created."""
        with commit_mutex:
            with suppress(OSError):  # the next writer removes what remains
                self._discard_scratch(self._scratch)
            if was_acquired:
                with suppress(OSError):
                    self._lock_path.unlink()
            self._lock.release()
            for directory in (self._staging_root, *sorted(self._created_directories, reverse=True)):
                with suppress(OSError):
                    directory.rmdir()


_held_locks: dict[tuple[Path, int], OutputLock] = {}  # by target and thread ID


@contextmanager
def lock_output(output_path: Path) -> Iterator[OutputLock]:
    """Hold the exclusive lock on an output file or directory. The lock is reentrant within a thread."""
    target = Path(os.path.realpath(output_path))
    key = (target, threading.get_ident())
    if key in _held_locks:
        yield _held_locks[key]
        return
    lock = OutputLock(target)
    try:
        lock.acquire()
        _held_locks[key] = lock
        yield lock
    except OSError as error:
        if error.errno in _NO_SPACE_ERRNOS:
            hint = "Any previous result is unchanged. Free some space, or pass another -o."
        elif key not in _held_locks:
            hint = "Check the path, its permissions and the free space."
        else:
            raise
        raise DataError(f"{output_path}: cannot be written ({os.strerror(error.errno or 0)}). {hint}") from error
    finally:
        lock.release(was_acquired=key in _held_locks)
        _held_locks.pop(key, None)


def _release_all_locks() -> None:
    """Clean up before the process exits without unwinding. `commit_mutex` stays held to block further commits."""
    commit_mutex.acquire()
    for lock in reversed(list(_held_locks.values())):
        lock.release()


exit_callbacks.append(_release_all_locks)


def _needs_internal_staging(target: Path) -> bool:
    """Return whether files staged in the parent of `target` could not be renamed into it, or would get another gid."""
    if not target.is_dir():
        return False
    if os.path.ismount(target) or not os.access(target.parent, os.W_OK):
        return True
    try:  # across a bind mount, Linux reports EXDEV before it looks up the file
        nonexistent_name = f".{os.urandom(6).hex()}"
        os.rename(target.parent / nonexistent_name, target / nonexistent_name)
    except OSError as error:
        if error.errno == errno.EXDEV:
            return True
    return bool(target.stat().st_mode & stat.S_ISGID) and target.stat().st_gid != target.parent.stat().st_gid
