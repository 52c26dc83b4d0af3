import sys

import h5py
import pytest

from support.processes import start_cli_process, wait_for_exit
from support.projects import write_config, write_slide
from support.results import read_run_record

pytestmark = pytest.mark.slow

PROGRAM = """
import sys
from spatialdeconv.cli import invoke

exit_status = invoke(sys.argv[1:])
print(*sys.modules)
sys.exit(exit_status)
"""


def test_run_succeeds_with_one_cpu_no_home_and_locked_symlinked_input(tmp_path):
    (tmp_path / "staged").mkdir()
    (tmp_path / "staged/slide.h5ad").symlink_to(write_slide(tmp_path / "slide.h5ad"))
    config = write_config(tmp_path, spots="staged/slide.h5ad")
    environment = {"SLURM_CPUS_PER_TASK": 1, "HOME": config, "XDG_CACHE_HOME": config, "XDG_CONFIG_HOME": config}
    arguments = "run", "-c", config, "-o", tmp_path / "out"
    with h5py.File(tmp_path / "slide.h5ad", "r+"):
        output = wait_for_exit(start_cli_process(*arguments, command=[sys.executable, "-c", PROGRAM], env=environment))
    assert read_run_record(tmp_path / "out/smooth")["threads"] == 1, output
    imported_modules = set(output.splitlines()[-1].split())
    assert "numba" in imported_modules
    assert not {"dask", "distributed"} & imported_modules
