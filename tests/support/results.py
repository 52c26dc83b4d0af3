"""Reading result directories without the package's own readers."""

import json

import pandas as pd


def read_run_record(directory):
    return json.loads((directory / "run.json").read_text())


def read_result_table(directory, name):
    return pd.read_parquet(directory / f"{name}.parquet")


def list_files(directory):
    """Return the sorted relative paths of all files and directories under `directory`."""
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*"))


def read_file_contents(directory):
    """Return the bytes of each file under `directory`, by relative path."""
    return {name: (directory / name).read_bytes() for name in list_files(directory) if (directory / name).is_file()}
