"""The manifest `files.json` of a result directory, and the checks that precede overwriting a file.

A managed file is one that spatialdeconv wrote. It is replaced only while it is unmodified, unless `force` is set.
An input is never replaced.
"""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from spatialdeconv.errors import DataError, UsageError
from spatialdeconv.storage.checksums import ChecksumCache
from spatialdeconv.storage.run_record import RUN_RECORD_NAME, find_run_record, read_json_object

# Separate from run.json, because Snakemake deletes a rule's target before it reruns the rule.
MANIFEST_NAME = "files.json"
METADATA_FILE_NAMES = frozenset({RUN_RECORD_NAME, MANIFEST_NAME})
_NAMES_KEY = "written_by_spatialdeconv"


def list_relative_files(directory: Path) -> set[str]:
    """Return the relative POSIX paths of all files below `directory`."""
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if not path.is_dir()}


def write_manifest(path: Path, names: Iterable[str], checksums: Mapping[str, str] | None = None) -> None:
    """Write a list of relative file names and, optionally, their checksums."""
    content = {_NAMES_KEY: sorted(names), "checksums": checksums or {}}
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def read_manifest(path: Path) -> dict[str, str | None]:
    """Return the checksum, or None, of each listed file. A missing or invalid manifest lists nothing."""
    content = read_json_object(path)
    names, checksums = content.get(_NAMES_KEY), content.get("checksums", {})
    if not isinstance(names, list) or not isinstance(checksums, dict):
        return {}
    return {name: checksums.get(name) for name in names if _is_contained(name)}


def _is_contained(name: object) -> bool:
    """Return whether `name` is a relative path that cannot leave its directory."""
    return isinstance(name, str) and not {"", ".", ".."} & set(name.split("/"))


def find_managed_files(directory: Path) -> dict[str, str | None]:
    """Return the existing files of the result in `directory`, each with its recorded checksum or None."""
    checksums = read_manifest(directory / MANIFEST_NAME)
    if record := find_run_record(directory / RUN_RECORD_NAME):
        checksums |= dict.fromkeys(METADATA_FILE_NAMES) | record.outputs
    paths = {name: directory.resolve() / name for name in checksums if _is_contained(name)}
    # A subdirectory that was replaced by a symlink contains unmanaged files.
    return {
        name: checksums[name]
        for name, path in paths.items()
        if os.path.lexists(path) and not path.is_dir() and path.parent == path.parent.resolve()
    }


def validate_no_input_overwrite(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise `UsageError` if an output is an input under any name, or is inside an input Zarr store."""
    inputs = [path for path in inputs if path.exists()]
    stores = [path.resolve() for path in inputs if (path / ".zgroup").exists() or (path / "zarr.json").exists()]
    for output in outputs:
        if matches := [path for path in inputs if output.exists() and output.samefile(path)]:
            alias = "" if os.path.abspath(matches[0]) == os.path.abspath(output) else f" (as {matches[0]})"
            raise UsageError(f"{output}: is an input{alias}, and the output would overwrite it. Pass another -o.")
        if matches := [store for store in stores if output.resolve().is_relative_to(store)]:
            raise UsageError(f"{output}: is inside the input {matches[0]}. Pass another -o.")


def build_overwrite_error(path: Path) -> DataError:
    """Build the error for an output file that is unmanaged, modified, or has no recorded checksum."""
    return DataError(
        f"{path}: was not written by spatialdeconv, or no recorded checksum matches its current content. "
        "Move it, pass another -o, or pass --force to overwrite it."
    )


def validate_output_directory(
    directory: Path, new_names: Iterable[str], input_files: Iterable[Path], force: bool, checksums: ChecksumCache
) -> None:
    """Raise unless a result with the files `new_names` can replace the one in `directory` without data loss."""
    if directory.exists() and not directory.is_dir():
        validate_no_input_overwrite([directory], input_files)
        raise DataError(f"{directory}: is a file, but the output is a directory. Pass another -o.")
    managed_files = find_managed_files(directory)
    names = sorted({*managed_files, *new_names, *METADATA_FILE_NAMES})
    validate_no_input_overwrite([directory / name for name in names], input_files)
    for name in names:
        path = directory / name
        parents = [directory / parent for parent in Path(name).parents[:-1]]
        if path.is_dir() or any(parent.is_symlink() or parent.is_file() for parent in parents):
            raise DataError(f"{path}: is a directory, or its parent is a file or a symlink. Pass another -o.")
        if name in managed_files:
            is_replaceable = (
                name in METADATA_FILE_NAMES or not path.is_file() or checksums.compute([path]) == managed_files[name]
            )
        else:
            is_replaceable = not os.path.lexists(path)
        if not (is_replaceable or force):
            raise build_overwrite_error(path)
