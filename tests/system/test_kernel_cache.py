"""The kernel cache with concurrent jobs, corrupt files, a read-only installation and a full disk."""

import sys
from functools import partial

import pytest

from support.processes import start_cli_process, start_cli_process_with_file_size_limit, wait_for_exit

pytestmark = pytest.mark.slow

SCRIPT = """
import ast
import sys

from constants import FACTOR
from spatialdeconv.numerics.jit import kernel

@kernel
def scale_value(value):
    return FACTOR * value

print(repr(scale_value(ast.literal_eval(sys.argv[1]))), "loaded" if scale_value.stats.cache_hits else "compiled")
"""


@pytest.fixture
def start_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "constants.py").write_text("FACTOR = 2")

    def start_process(value, start=start_cli_process, **variables):
        environment = {"NUMBA_CACHE_DIR": "", "PYTHONDONTWRITEBYTECODE": 1} | variables
        return start(value, command=[sys.executable, tmp_path / "script.py"], env=environment)

    return start_process


def test_concurrent_cold_starts_write_one_entry_per_signature(start_script, tmp_path):
    processes = [start_script(value) for value in ("2", "2.5", "2", "2j")]
    assert [wait_for_exit(process).split()[0] for process in processes] == ["4", "5.0", "4", "4j"]
    entries = list(tmp_path.glob("__pycache__/**/*.nbc"))
    assert len(entries) == len({path.parent for path in entries}) == 3
    assert wait_for_exit(start_script("2.5")) == "5.0 loaded\n"


def test_cpu_targets_have_separate_entries(start_script, tmp_path):
    processes = [start_script("2"), start_script("2", NUMBA_CPU_NAME="generic")]
    assert [wait_for_exit(process) for process in processes] == ["4 compiled\n"] * 2
    assert len({path.parent for path in tmp_path.glob("__pycache__/**/*.nbc")}) == 2


@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
def test_truncated_entry_is_replaced(start_script, tmp_path, suffix):
    wait_for_exit(start_script("2"))
    [path] = tmp_path.glob(f"__pycache__/**/*.{suffix}")
    path.write_bytes(path.read_bytes()[:-100])
    assert [wait_for_exit(start_script("2")) for _ in range(2)] == ["4 compiled\n", "4 loaded\n"]


def test_change_to_imported_module_invalidates_entry(start_script, tmp_path):
    assert wait_for_exit(start_script("2")) == "4 compiled\n"
    (tmp_path / "constants.py").write_text("FACTOR = 3")
    assert wait_for_exit(start_script("2")) == "6 compiled\n"


def test_read_only_installation_uses_user_cache(start_script, tmp_path):
    (tmp_path / "__pycache__").touch()  # a file in its place prevents even root from creating the directory
    assert wait_for_exit(start_script("2", XDG_CACHE_HOME=tmp_path / "user")) == "4 compiled\n"
    assert len(list(tmp_path.glob("user/**/*.nbc"))) == 1


def test_read_only_installation_and_home_use_temporary_directory_only_if_private(start_script, tmp_path):
    (regular_file := tmp_path / "__pycache__").touch()
    variables = {"HOME": regular_file, "XDG_CACHE_HOME": regular_file, "TMPDIR": tmp_path}
    assert [wait_for_exit(start_script("2", **variables)) for _ in range(2)] == ["4 compiled\n", "4 loaded\n"]
    next(tmp_path.glob("spatialdeconv-kernels-*")).chmod(0o777)
    output = wait_for_exit(start_script("2", **variables))
    assert "4 compiled" in output
    assert "NUMBA_CACHE_DIR" in output


@pytest.mark.parametrize("max_file_bytes", [100, 2000])  # fails on the index file, and on the code file
def test_kernel_runs_when_cache_write_fails(start_script, tmp_path, max_file_bytes):
    output = wait_for_exit(start_script("2", start=partial(start_cli_process_with_file_size_limit, max_file_bytes)))
    assert "4 compiled" in output
    assert "Cannot write the kernel cache" in output
    assert not list(tmp_path.glob("__pycache__/**/*.nbc*"))
    assert wait_for_exit(start_script("2")) == "4 compiled\n"
