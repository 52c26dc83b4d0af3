"""Helpers for the tests that run on Dask workers."""

import os
from pathlib import Path

import pandas as pd

from support.processes import start_cli_process
from support.results import list_files

_PYTHON_PATH = [str(Path(__file__).with_name("loopback")), os.environ.get("PYTHONPATH")]
LOOPBACK_ONLY_ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(filter(None, _PYTHON_PATH))}


def start_cohort(config_path, output_directory, *options, env=None, **popen_options):
    """Start `run --until smooth` in a subprocess that can use only loopback sockets."""
    arguments = ("run", "-c", config_path, "-o", output_directory, "--until", "smooth", *options)
    return start_cli_process(*arguments, env=LOOPBACK_ONLY_ENVIRONMENT | (env or {}), **popen_options)


def assert_tables_equal(actual_directory, expected_directory):
    assert list_files(actual_directory) == list_files(expected_directory)
    for name in list_files(expected_directory):
        if name.endswith(".parquet"):
            actual, expected = pd.read_parquet(actual_directory / name), pd.read_parquet(expected_directory / name)
            pd.testing.assert_frame_equal(actual, expected, check_exact=True)
