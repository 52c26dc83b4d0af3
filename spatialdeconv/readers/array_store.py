"""Read-only access to HDF5 files and Zarr stores, with limits on the declared size of arrays."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa

from spatialdeconv.datatypes.dataset import MAX_ROWS
from spatialdeconv.datatypes.names import to_string_index
from spatialdeconv.errors import CorruptFileError, DataError

MAX_COORDINATE_COLUMNS = 64
MAX_ARRAY_BYTES = 8 << 30


class _SizeLimitError(DataError):
    """An array exceeds a size limit. `open_store` prepends the path of the store to the message."""


def is_zarr_store(path: Path) -> bool:
    """Return whether `path` is a Zarr directory of format 2 or 3, or is named like a zipped store."""
    return any((path / name).is_file() for name in (".zgroup", "zarr.json")) or path.name.lower().endswith(".zarr.zip")


@contextmanager
def open_store(path: Path, group: str = "") -> Iterator[Any]:
    """Yield the root, or `group`, of an HDF5 file or Zarr store. Library errors become `CorruptFileError`.

    HDF5 file locking is disabled, because many network file systems do not support it.
    """
    try:
        with ExitStack() as stack:
            if is_zarr_store(path):
                import zarr

                # Called first, because ZipStore masks BadZipFile with an AttributeError on close.
                prefix = "" if path.is_dir() else find_zip_root(path)
                store = path if path.is_dir() else stack.enter_context(zarr.storage.ZipStore(path, mode="r"))
                root = zarr.open_group(store, mode="r", path=prefix)
            else:
                root = stack.enter_context(_open_hdf5(path))
            yield root[group] if group else root
    except _SizeLimitError as error:
        raise DataError(f"{path}: {error}") from None
    except PermissionError, FileNotFoundError:
        raise
    except (OSError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile) as error:
        raise CorruptFileError.from_cause(path, error) from error


def _open_hdf5(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r", locking=False)
    except OSError:
        # If this process already has the file open, as a backed AnnData does, HDF5 requires the same locking mode.
        with suppress(OSError):
            return h5py.File(path, "r")
        raise


def find_zip_root(path: Path) -> str:
    """Return the directory of the root group in a zipped store: "", or a name with a final `/`."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.rpartition("/")[2] in (".zgroup", "zarr.json")]
    name = min(names, key=lambda name: name.count("/"), default="")
    return name[: name.rfind("/") + 1]


def is_array(node: Any) -> bool:
    """Return whether an HDF5 or Zarr node is an array, as opposed to a group."""
    return hasattr(node, "dtype")


def validate_declared_size(node: Any, max_shape: tuple[int, ...] | None = None) -> None:
    """Raise `DataError` if an array, or any array in a group, is too large to read whole. Only metadata is read.

    Parameters
    ----------
    node
        HDF5 or Zarr array or group.
    max_shape
        Maximum length of each leading axis; (MAX_ROWS,) by default. MAX_ARRAY_BYTES applies in addition.
    """
    if not is_array(node):
        for name in node:
            validate_declared_size(node[name], max_shape)
        return
    shape, max_shape = node.shape or (), max_shape or (MAX_ROWS,)
    n_bytes = math.prod(shape) * node.dtype.itemsize
    if n_bytes > MAX_ARRAY_BYTES or any(size > max_size for size, max_size in zip(shape, max_shape, strict=False)):
        raise _SizeLimitError(
            f"array {node.name.lstrip('/')!r} declares shape {shape} and {n_bytes:,} bytes, which exceeds the limit of "
            f"shape {max_shape} and {MAX_ARRAY_BYTES >> 30} GiB. Correct the array, or export the file again."
        )


def read_array(array: Any, max_shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Read a whole array, subject to `validate_declared_size`."""
    validate_declared_size(array, max_shape)
    return array[...]


def read_names(array: Any, max_count: int = MAX_ROWS) -> pd.Index:
    """Read at most `max_count` byte strings, strings or numbers, stored as a row or a column, as a string index."""
    is_row_vector = array.ndim > 1 and array.shape[0] == 1
    values = np.ravel(read_array(array, (1, max_count) if is_row_vector else (max_count, 1)[: array.ndim]))
    return to_string_index(pa.array(values.astype(object) if values.dtype.kind == "T" else values))
