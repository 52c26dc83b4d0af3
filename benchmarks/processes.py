"""Wall time and peak memory of whole processes."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

CLI_COMMAND = [sys.executable, "-m", "spatialdeconv"]
BENCHMARK_DIRECTORY = Path(__file__).parent

# Set on some machines to work around old OpenBLAS builds; they would slow the two tools unequally.
_BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


@dataclass(frozen=True)
class ResourceUsage:
    """The wall time and the peak resident memory of a process."""

    seconds: float
    megabytes: float


def measure_process(command: list[str | Path]) -> ResourceUsage:
    """Run `command` to completion. A child inherits its parent's peak memory, so callers import nothing large."""
    environment = {name: value for name, value in os.environ.items() if name not in _BLAS_OVERRIDES}
    with tempfile.TemporaryFile() as log:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start_time, os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read().decode()}")
    return ResourceUsage(seconds, usage.ru_maxrss / 1024)


def get_or_simulate_slide(work_directory: Path, simulator: Path, options: str) -> Path:
    """Return the directory of the slide that `simulator` writes with `options`, running it on first use."""
    directory = work_directory / "_".join([simulator.stem, *options.replace("--", "").split()])
    if not (directory / "truth.parquet").exists():
        subprocess.run([sys.executable, simulator, directory, *options.split()], check=True)
    return directory
