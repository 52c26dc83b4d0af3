"""Content checksums (XXH3, 128 bits), which are invariant to copying or touching a file."""

import glob
import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

# Checksums of larger inputs are persisted, because every job of an array checks every slide of its cohort.
_MIN_PERSISTED_BYTES = 1 << 20
_TIMESTAMP_RESOLUTION_SECONDS = 2.0  # of the coarsest file systems
_HDF5_SUFFIXES = (".h5", ".h5ad", ".hdf5")
_HDF5_SIGNATURE = b"\x89HDF"


def compute_file_checksum(path: Path, n_bytes: int | None = None) -> str:
    """Return the checksum of a file, or of its first `n_bytes`."""
    with path.open("rb", buffering=0) as file:
        stream: Any = file if n_bytes is None else pa.PythonFile(file, "r").get_stream(0, n_bytes)
        return f"xxh3:{hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()}"


def compute_text_checksum(text: str) -> str:
    """Return the checksum of a string."""
    return f"xxh3:{xxhash.xxh3_128_hexdigest(os.fsencode(text))}"


@cache
def compute_code_checksum() -> str:
    """Return the checksum of the package's source, since commits with one version number can differ in results."""
    paths = sorted(path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".html", ".css"))
    return _combine_checksums(map(compute_file_checksum, paths))


def _combine_checksums(checksums: Iterable[str]) -> str:
    return compute_text_checksum(" ".join(checksums))


class ChecksumCache:
    """Checksums by stat signature (inode, size, mtime and ctime), so that an unmodified file is read only once."""

    def __init__(self) -> None:
        self._checksums: dict[str, str] = {}
        self._persistent_signatures: set[str] = set()

    def compute(self, paths: Sequence[Path]) -> str:
        """Return one checksum for files or Zarr stores, including the data that they link to."""
        checksums = [self._compute_for_path(path) for path in paths]
        return checksums[0] if len(checksums) == 1 else _combine_checksums(checksums)

    def _compute_for_path(self, path: Path) -> str:
        files = sorted(_iter_store_files(path)) if path.is_dir() else [path, *find_linked_files(path)]
        stats = [file.stat() for file in files]
        signature = _combine_checksums(
            f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}" for stat in stats
        )
        if signature not in self._checksums:
            # A second write within the timestamp resolution would not change the signature.
            is_stable = all(time.time() - stat.st_ctime > _TIMESTAMP_RESOLUTION_SECONDS for stat in stats)
            if is_stable and sum(stat.st_size for stat in stats) >= _MIN_PERSISTED_BYTES:
                self._persistent_signatures.add(signature)
            if files == [path]:
                self._checksums[signature] = compute_file_checksum(path)
            else:
                labels = [file.relative_to(path) if path.is_dir() else "linked" for file in files]
                entries = (f"{label} {compute_file_checksum(file)}" for label, file in zip(labels, files, strict=True))
                self._checksums[signature] = _combine_checksums(entries)
        return self._checksums[signature]

    def export_entries(self, checksums: set[str | None]) -> dict[str, str]:
        """Return the persistable entries among `checksums`, by stat signature."""
        signatures = sorted(self._persistent_signatures)
        return {key: self._checksums[key] for key in signatures if self._checksums.get(key) in checksums}

    def import_entries(self, entries: dict[str, str]) -> None:
        """Add the result of `export_entries` from a previous process."""
        self._checksums = entries | self._checksums
        self._persistent_signatures.update(entries)


def _iter_store_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the regular files below `directory`, following every symlink that does not form a cycle."""
    if (resolved := directory.resolve()) not in ancestors:
        for entry in directory.iterdir():
            if entry.is_dir():
                yield from _iter_store_files(entry, ancestors | {resolved})
            elif entry.is_file():
                yield entry


def find_linked_files(path: Path) -> list[Path]:
    """Return the files that an HDF5 file references, transitively. The list is empty for other formats.

    References are external links, the sources of virtual datasets, and external raw storage.
    """
    files = {path.resolve(): path}
    queue = [path]
    while queue:
        new_files = {target.resolve(): target for target in _read_hdf5_references(queue.pop())}
        queue += [target for resolved, target in new_files.items() if resolved not in files]
        files |= new_files
    return list(files.values())[1:]


def _read_hdf5_references(path: Path) -> list[Path]:
    """List the existing files that the links and dataset layouts of an HDF5 file name."""
    with path.open("rb") as stream:
        if stream.read(len(_HDF5_SIGNATURE)) != _HDF5_SIGNATURE and path.suffix.lower() not in _HDF5_SUFFIXES:
            return []
    import h5py

    targets: list[Path] = []

    def visit_link(key: str, link: Any) -> None:
        if isinstance(link, h5py.ExternalLink):
            targets.extend(_resolve_hdf5_reference(link.filename, path, "HDF5_EXT_PREFIX"))
        elif isinstance(link, h5py.HardLink) and isinstance(node := root[key], h5py.Dataset):
            for name, _, _ in node.external or ():
                targets.extend(_resolve_hdf5_reference(name, path, "HDF5_EXTFILE_PREFIX"))
            for source in node.virtual_sources() if node.is_virtual else ():
                targets.extend(_resolve_hdf5_reference(source.file_name, path, "HDF5_VDS_PREFIX"))

    # The reader reports a corrupt file.
    with suppress(OSError, KeyError, ValueError, RuntimeError), h5py.File(path, "r", locking=False) as root:
        root.visititems_links(visit_link)
    return targets


def _resolve_hdf5_reference(name: str, source: Path, prefix_variable: str) -> list[Path]:
    """Return the first match for `name` on HDF5's search path; `%b` is the block index of a virtual dataset."""
    prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", str(source.parent)).split(":")
    is_raw_storage = prefix_variable == "HDF5_EXTFILE_PREFIX"  # which is not looked up next to `source`
    directories = [*filter(None, prefixes), *([""] if is_raw_storage else [source.parent, "", source.resolve().parent])]
    relative_name = os.path.basename(name) if os.path.isabs(name) else name
    candidates = [name] * os.path.isabs(name) + [f"{directory or '.'}/{relative_name}" for directory in directories]
    for candidate in candidates:
        if matches := sorted(filter(os.path.isfile, glob.glob(glob.escape(candidate).replace("%b", "*")))):
            return [Path(match) for match in matches]
    return []
