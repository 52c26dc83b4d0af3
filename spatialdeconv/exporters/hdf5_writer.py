"""Writes an HDF5 file without exposing the HDF5 library to a failed write, after which it can segfault on close."""

import contextvars
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


class _DeferredErrorFile(io.FileIO):
    """A file that saves the first write error, and from then on keeps written data in memory for later reads."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "r+")
        self._error: OSError | None = None
        self._buffered_writes: list[tuple[int, bytes]] = []

    def write(self, data: Any) -> int:
        """Write all of `data` at the current offset."""
        view, offset, written = memoryview(data).cast("B"), self.tell(), 0
        try:
            while self._error is None and written < len(view):
                written += super().write(view[written:])
        except OSError as error:
            self._error = error
        if self._error:
            self._buffered_writes.append((offset, bytes(view)))
        return len(view)

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` from the file and the buffered writes, with zeros beyond the end of both."""
        view, offset = memoryview(buffer).cast("B"), self.tell()
        n_read = super().readinto(view) or 0
        view[n_read:] = bytes(len(view) - n_read)
        for write_offset, data in self._buffered_writes:
            start, stop = max(offset, write_offset), min(offset + len(view), write_offset + len(data))
            if start < stop:
                view[start - offset : stop - offset] = data[start - write_offset : stop - write_offset]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        """Resize the file."""
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = self._error or error
            return size or 0

    def raise_deferred_error(self) -> None:
        """Raise the first write error, if there was one."""
        if self._error:
            raise self._error


def write_hdf5(path: Path, write_content: Callable[[Any, Callable[[], None]], None]) -> None:
    """Create or update an HDF5 file, and raise `OSError` if a write fails.

    Parameters
    ----------
    path
        The file is updated if it exists. It is invalid after an error.
    write_content
        Receives the open file and a function that raises any deferred error. Calling that function between large
        writes bounds the memory that is used after a failure.
    """
    import h5py

    def write_file() -> None:
        mode = "r+" if path.exists() else "w"
        path.touch()
        with _DeferredErrorFile(path) as stream:
            with h5py.File(stream, mode) as file:
                write_content(file, stream.raise_deferred_error)
            stream.raise_deferred_error()

    # Signal handlers run in the main thread, where their exceptions would propagate into HDF5's I/O callbacks.
    with ThreadPoolExecutor(1) as executor:
        executor.submit(contextvars.copy_context().run, write_file).result()
