"""Time every command as a whole process, on slides of several sizes and numbers of types."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from processes import BENCHMARK_DIRECTORY, CLI_COMMAND, get_or_simulate_slide, measure_process

_TABLES_FOR_RULES = """
import sys, pandas as pd
truth = pd.read_parquet(sys.argv[1]).set_index("spot")
truth.idxmax(axis=1).rename("region").to_csv(sys.argv[2] + "/regions.tsv", sep="\\t")
truth.iloc[:, :5].to_csv(sys.argv[2] + "/features.tsv", sep="\\t")
edges = pd.DataFrame({"source": truth.index[:-1:10], "target": truth.index[1::10], "weight": 0.5})
edges.to_csv(sys.argv[2] + "/overrides.tsv", sep="\\t", index=False)
"""
_RULES = ("distance", "regions", "features", "expression", "overrides")
_SMOOTH = "smooth {out}/fit -g {out}/graph.parquet"

# In order: later jobs read what earlier ones wrote.
JOBS = {
    "check": "check {spots} -r {reference}",
    "build-reference": "build-reference {reference} -o {out}/summary.parquet",
    "build-graph": "build-graph {spots} -o {out}/graph.parquet",
    "fit": "fit {spots} -r {reference} -o {out}/fit",
    "smooth": _SMOOTH + " -o {out}/smooth",
    "residuals": "residuals {out}/smooth -o {out}/residuals",
    "report": "report {out}",
    "run": "run {spots} -r {reference} -o {out}/other",
    "run, one thread": "run {spots} -r {reference} --threads 1 -o {out}/other",
    "run, TSV": "run {spots} -r {reference} --format tsv -o {out}/other",
    "run, from Python": "{spots} {reference} {out}/other",
    "fit, least squares": "fit {spots} -r {reference} --model least-squares -o {out}/other",
    **{
        f"smooth, {kind}, λ = {value}": f"{_SMOOTH} --likelihood {kind} --lambda {value} -o {{out}}/other"
        for kind in ("counts", "gaussian")
        for value in ("1", "1e5")
    },
    "sweep, 10 λ": "sweep {spots} -r {reference} --no-vary-corrections -o {out}/other",
    "export, h5ad": "export {out}/smooth --to h5ad -o {out}/other/slide.h5ad",
    "export, loupe": "export {out}/smooth --to loupe -o {out}/other/loupe.csv",
    "export, seurat": "export {out}/smooth --to seurat -o {out}/other/seurat.csv",
    **{
        f"graph, {kind}": f"build-graph {{spots}} --neighbors {kind} -o {{out}}/other/graph.parquet"
        for kind in ("knn", "radius", "delaunay")
    },
    **{
        f"graph, {rule}": f"build-graph {{spots}} -c {{out}}/rules.yaml --graph-name {rule} -o {{out}}/other/g.parquet"
        for rule in _RULES
    },
}
_FROM_PYTHON = "import sys; from spatialdeconv import api; api.run(*sys.argv[1:3], out=sys.argv[3])"


def time_jobs(slide: Path, out: Path, names: list[str]) -> dict[str, str]:
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    if any(name.startswith("graph") for name in names):
        subprocess.run([sys.executable, "-c", _TABLES_FOR_RULES, slide / "truth.parquet", out], check=True)
        tables = {rule: {"table": f"{rule}.tsv"} if (out / f"{rule}.tsv").exists() else {} for rule in _RULES}
        graphs = {rule: {"weights": [{"rule": rule, **table}]} for rule, table in tables.items()}
        (out / "rules.yaml").write_text(json.dumps({"graphs": graphs}))
    paths, cells = {"spots": slide / "spots.h5ad", "reference": slide / "reference.h5ad", "out": out}, {}
    for name in names:
        shutil.rmtree(out / "other", ignore_errors=True)
        program = [sys.executable, "-c", _FROM_PYTHON] if name.endswith("Python") else CLI_COMMAND
        usage = measure_process([*program, *(word.format(**paths) for word in JOBS[name].split())])
        cells[name] = f"{usage.seconds:.1f} s, {usage.megabytes / 1024:.1f} GB"
        print(slide.name, name, cells[name], sep="\t", file=sys.stderr, flush=True)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spots", type=int, nargs="+", default=[5000, 100_000, 1_000_000])
    parser.add_argument("--types", type=int, nargs="+", default=[10, 40, 100])
    parser.add_argument("--skip", nargs="+", default=[], metavar="TEXT", help="skip jobs whose name contains TEXT")
    parser.add_argument("--simulator", type=Path, default=BENCHMARK_DIRECTORY / "slides.py")
    parser.add_argument("--work", type=Path, default=BENCHMARK_DIRECTORY / "work")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    names, columns = [name for name in JOBS if not any(text in name for text in options.skip)], {}
    for n_spots in options.spots:
        for n_types in options.types:
            slide = get_or_simulate_slide(
                options.work, options.simulator, f"--spots {n_spots} --types {n_types} --seed {options.seed}"
            )
            columns[f"{n_spots:,} × {n_types}"] = time_jobs(slide, options.work / "out", names)
    print("| Spots × types |", " | ".join(columns), "|\n|---" + "|---:" * len(columns) + "|")
    for name in names:
        print(f"| {name} |", " | ".join(cells[name] for cells in columns.values()), "|")


if __name__ == "__main__":
    main()
