"""The kernels under NUMBA_BOUNDSCHECK=1, which also checks the vector loads and stores."""

import sys

import pytest

from support.processes import start_cli_process, wait_for_exit
from support.projects import REPOSITORY_ROOT, SAMPLE_DIRECTORY

pytestmark = pytest.mark.slow

OVERRUN_SCRIPT = """
import numpy as np
import pytest

from spatialdeconv.numerics.jit import nonallocating_kernel
from spatialdeconv.numerics.simd import load_vector, reduce_sum

@nonallocating_kernel
def sum_elements(values, offset, index):
    return reduce_sum(load_vector(values, offset)) + values[index]

values = np.ones(64, np.float32)[:20]
assert sum_elements(values, 4, 19) == 17
pytest.raises(IndexError, sum_elements, values, 5, 19)
pytest.raises(IndexError, sum_elements, values, 4, 20)
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return {"NUMBA_BOUNDSCHECK": 1, "NUMBA_CACHE_DIR": tmp_path_factory.mktemp("kernel_cache")}


def test_bounds_checking_detects_vector_and_scalar_overruns(environment, tmp_path):
    (tmp_path / "script.py").write_text(OVERRUN_SCRIPT)
    wait_for_exit(start_cli_process(tmp_path / "script.py", command=[sys.executable], env=environment))


def test_numerical_tests_pass_with_bounds_checking(environment, tmp_path):
    directories = [REPOSITORY_ROOT / "tests" / package for package in ("numerics", "fit", "smooth")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "pytest"]
    wait_for_exit(start_cli_process(*directories, command=command, env=environment))


def test_pipeline_passes_with_bounds_checking(environment, tmp_path):
    inputs = SAMPLE_DIRECTORY / "spots.h5ad", "-r", SAMPLE_DIRECTORY / "reference.h5ad"
    wait_for_exit(start_cli_process("run", *inputs, "--until", "residuals", "-o", tmp_path / "out", env=environment))
