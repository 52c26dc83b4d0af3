"""Time spatialdeconv and FlashDeconv alternately, as whole processes from files to files, at default settings."""

import argparse
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from processes import BENCHMARK_DIRECTORY, CLI_COMMAND, ResourceUsage, get_or_simulate_slide, measure_process


@dataclass(frozen=True)
class Case:
    slide: str  # options of the simulator
    until: str = "smooth"
    with_peer: bool = True


CASES = {
    "visium": Case("--spots 5000 --depth 15000 --pitch 100"),
    "100k": Case("--spots 100000"),
    "150k-report": Case("--spots 150000 --types 35", "report"),
    "400k": Case("--spots 400000"),
    "1m": Case("--spots 1000000"),
    "1m-report": Case("--spots 1000000", "report", with_peer=False),
    "6m-report": Case("--spots 6000000 --depth 15 --pitch 2", "report", with_peer=False),
}


def compute_rmse(estimate: Path, slide: Path) -> str:
    command = [sys.executable, BENCHMARK_DIRECTORY / "error.py", estimate, slide / "truth.parquet"]
    return f"{float(subprocess.check_output(command)):.4f}"


def compare_tools(case: Case, slide: Path, peer: Path, output_directory: Path, repeats: int) -> list[str]:
    spots, reference = slide / "spots.h5ad", slide / "reference.h5ad"
    own_usages: list[ResourceUsage] = []
    peer_usages: list[ResourceUsage] = []
    for _ in range(repeats):
        shutil.rmtree(output_directory, ignore_errors=True)
        own_usages.append(
            measure_process(
                [*CLI_COMMAND, "run", spots, "-r", reference, "-o", output_directory, "--until", case.until]
            )
        )
        if case.with_peer:
            peer_usages.append(
                measure_process(
                    [
                        peer,
                        BENCHMARK_DIRECTORY / "flashdeconv_peer.py",
                        spots,
                        reference,
                        output_directory / "peer.parquet",
                    ]
                )
            )
    cells = []
    for field, pattern in (("seconds", "{:.1f}"), ("megabytes", "{:,.0f}")):
        own, other = ([getattr(usage, field) for usage in side] for side in (own_usages, peer_usages))
        ratios = [a / b for a, b in zip(own, other, strict=False)]
        cells += [
            pattern.format(median(own)),
            *((pattern.format(median(other)), f"{median(ratios):.2f}") if other else "--"),
        ]
    return [
        *cells,
        compute_rmse(output_directory / "smooth/proportions.parquet", slide),
        compute_rmse(output_directory / "peer.parquet", slide) if peer_usages else "-",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--peer", type=Path, required=True, help="a Python that has flashdeconv")
    parser.add_argument(
        "--simulator", type=Path, default=BENCHMARK_DIRECTORY / "slides.py", help="a script with the same options"
    )
    parser.add_argument("--work", type=Path, default=BENCHMARK_DIRECTORY / "work")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    warm_up = Case("--spots 40000 --depth 50", "report")  # fills both kernel caches
    compare_tools(
        warm_up,
        get_or_simulate_slide(options.work, options.simulator, warm_up.slide),
        options.peer,
        options.work / "out",
        1,
    )
    print("| Case | Seconds | Peer | Ratio | Peak MB | Peer | Ratio | RMSE | Peer |\n|---" + "|---:" * 8 + "|")
    for name in options.cases:
        slide = get_or_simulate_slide(options.work, options.simulator, f"{CASES[name].slide} --seed {options.seed}")
        cells = compare_tools(CASES[name], slide, options.peer, options.work / "out", options.repeats)
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
