"""Compare one sweep over the default grid of λ with ten separate runs. The argument is a slide directory."""

import sys
import tempfile
from pathlib import Path

from processes import CLI_COMMAND, measure_process

GRID = ("0", "0.1", "0.3", "1", "3", "10", "30", "100", "300", "1000")

inputs = [Path(sys.argv[1], "spots.h5ad"), "-r", Path(sys.argv[1], "reference.h5ad")]
with tempfile.TemporaryDirectory() as output_directory:
    measure_process([*CLI_COMMAND, "run", *inputs, "--until", "fit", "-o", output_directory])
    smooth = [
        *CLI_COMMAND,
        "smooth",
        f"{output_directory}/fit",
        "-g",
        f"{output_directory}/graph.parquet",
        "-o",
        f"{output_directory}/smooth",
        "--lambda",
    ]
    separate_seconds = [measure_process([*smooth, penalty_weight]).seconds for penalty_weight in GRID]
    sweep_seconds = measure_process(
        [*CLI_COMMAND, "sweep", *inputs, "--no-vary-corrections", "-o", f"{output_directory}/sweep"]
    ).seconds
print("separate runs:", *(f"{seconds:.1f}" for seconds in separate_seconds))
print(
    f"sum {sum(separate_seconds):.1f} s, sweep {sweep_seconds:.1f} s, ratio {sweep_seconds / sum(separate_seconds):.2f}"
)
