"""The commands as Python functions. Each writes the same files as its command.

The functions share these parameters:

spots, reference
    Paths of the slide and the reference. They override the config.
out
    The output directory, or the output file where a function returns a path.
config
    A `Config`, or the path of a YAML file.
settings
    Overrides by dotted key, such as `{"lambda.value": 3}`. `*` stands for the first reference or graph, and
    `{"force": True}` is `--force`.

Invalid input raises `DataError` or `UsageError`. Progress is logged to the logger named "spatialdeconv".
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spatialdeconv.config.choices import ExportTarget, LastStep
from spatialdeconv.config.loader import apply_overrides, load_config
from spatialdeconv.config.schema import Config
from spatialdeconv.errors import DataError, UsageError
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.runtime.threads import limit_threads
from spatialdeconv.storage.managed_file import PAGE_NAME
from spatialdeconv.storage.result_directory import Result

__all__ = [
    "Config",
    "DataError",
    "Result",
    "UsageError",
    "build_graph",
    "build_reference",
    "check",
    "classify",
    "compare",
    "export",
    "expression",
    "fit",
    "load_config",
    "niches",
    "open_result",
    "plot",
    "report",
    "residuals",
    "run",
    "run_cohort",
    "smooth",
    "sweep",
]  # fmt: skip

type PathLike = str | os.PathLike[str]
type InputPath = PathLike | None
type ConfigLike = Config | PathLike | None
type Settings = Mapping[str, Any] | None


def open_result(folder: PathLike) -> Result:
    """Open the directory of a finished step. `.table("proportions")` is a DataFrame, and `.record` is run.json."""
    return Result.open(Path(folder))


def run(
    spots: InputPath = None,
    reference: InputPath = None,
    *,
    out: PathLike,
    until: LastStep = "report",
    config: ConfigLike = None,
    settings: Settings = None,
) -> Result:
    """Run every step up to `until`. Return the smoothed result, or the fit if `until` is "fit"."""
    from spatialdeconv.workflows.run import run_slide

    with _open_context("run", config, settings, spots, reference) as context:
        run_slide(context, Path(out), until)
    return open_result(Path(out, "fit" if until == "fit" else "smooth"))


def run_cohort(
    config: Config | PathLike, *, out: PathLike, until: LastStep = "report", settings: Settings = None
) -> Result:
    """Run every sample under `samples:`. Return the combined result, with the tables `composition` and `status`."""
    from spatialdeconv.workflows.cohort import runner

    with _open_context("run_cohort", config, settings) as context:
        runner.run_cohort(context, Path(out), until)
    return open_result(out)


def build_graph(
    spots: InputPath = None, *, out: PathLike, config: ConfigLike = None, settings: Settings = None
) -> Path:
    """Write the neighbor graph as an edge list, and return its path."""
    from spatialdeconv.steps.build_graph import run_build_graph

    with _open_context("build_graph", config, settings, spots) as context:
        run_build_graph(context, Path(out))
    return Path(out)


def fit(
    spots: InputPath = None,
    reference: InputPath = None,
    *,
    out: PathLike,
    config: ConfigLike = None,
    settings: Settings = None,
) -> Result:
    """Estimate the RNA proportions of each spot independently."""
    from spatialdeconv.steps.fit import run_fit

    with _open_context("fit", config, settings, spots, reference) as context:
        run_fit(context, Path(out))
    return open_result(out)


def smooth(
    estimate: Result | PathLike,
    graph: PathLike,
    *,
    out: PathLike,
    variances: InputPath = None,
    config: ConfigLike = None,
    settings: Settings = None,
) -> Result:
    """Smooth `estimate` over the edge list `graph`. `estimate` is a fit, or a table with optional `variances`."""
    from spatialdeconv.steps.smooth import run_smooth

    with _open_context("smooth", config, settings) as context:
        run_smooth(context, _to_path(estimate), Path(graph), Path(out), _to_optional_path(variances))
    return open_result(out)


def residuals(
    estimate: Result | PathLike,
    *,
    out: PathLike,
    graph: InputPath = None,
    spots: InputPath = None,
    reference: InputPath = None,
    config: ConfigLike = None,
    settings: Settings = None,
) -> Result:
    """Compute the diagnostics of a fit, a smoothed result, or a table, which requires `spots` and `reference`."""
    from spatialdeconv.steps.residuals import run_residuals

    with _open_context("residuals", config, settings, spots, reference) as context:
        run_residuals(context, _to_path(estimate), Path(out), _to_optional_path(graph))
    return open_result(out)


def classify(
    source: Result | PathLike,
    graph: InputPath = None,
    *,
    out: PathLike,
    config: ConfigLike = None,
    settings: Settings = None,
) -> Result:
    """Call each spot of a fit a singlet, a doublet, mixed or uncertain, optionally using the edge list `graph`."""
    from spatialdeconv.steps.classify import run_classify

    with _open_context("classify", config, settings) as context:
        run_classify(context, _to_path(source), Path(out), _to_optional_path(graph))
    return open_result(out)


def expression(
    source: Result | PathLike, *, out: PathLike, config: ConfigLike = None, settings: Settings = None
) -> Result:
    """Estimate expression within types in a fit or a cohort. `expression.regions` or `.by` defines the groups."""
    from spatialdeconv.steps.expression import run_expression

    with _open_context("expression", config, settings) as context:
        run_expression(context, _to_path(source), Path(out))
    return open_result(out)


def compare(
    source: Result | PathLike, *, out: PathLike, config: ConfigLike = None, settings: Settings = None
) -> Result:
    """Compare composition between the groups of a result or a cohort. `compare.regions` or `.by` defines them."""
    from spatialdeconv.steps.compare import run_compare

    with _open_context("compare", config, settings) as context:
        run_compare(context, _to_path(source), Path(out))
    return open_result(out)


def niches(
    source: Result | PathLike,
    graph: PathLike | None = None,
    *,
    out: PathLike,
    config: ConfigLike = None,
    settings: Settings = None,
) -> Result:
    """Find the niches and co-located types of a fit or a cohort. `graph` defaults to the one beside each fit."""
    from spatialdeconv.steps.niches import run_niches

    with _open_context("niches", config, settings) as context:
        run_niches(context, _to_path(source), Path(out), None if graph is None else Path(graph))
    return open_result(out)


def sweep(
    spots: InputPath = None,
    reference: InputPath = None,
    *,
    out: PathLike,
    config: ConfigLike = None,
    settings: Settings = None,
) -> Result:
    """Measure the sensitivity of the proportions to λ, the graph, the reference and the corrections.

    If the config has `samples` and no slide is passed, each sample is swept, and the result has the combined tables.
    """
    from spatialdeconv.steps.sweep import run_sweep
    from spatialdeconv.workflows.cohort.sweep import run_cohort_sweep

    with _open_context("sweep", config, settings, spots, reference) as context:
        (run_cohort_sweep if context.is_cohort else run_sweep)(context, Path(out))
    return open_result(out)


def report(folder: PathLike, *, settings: Settings = None) -> Path:
    """Write the HTML report of a directory in the layout of `run`, and return its path."""
    from spatialdeconv.steps.report import run_report

    with _open_context("report", None, settings) as context:
        run_report(context, Path(folder))
    return Path(folder, PAGE_NAME)


def plot(result: Result | PathLike, *, out: PathLike, settings: Settings = None, **options: Any) -> Path:
    """Draw one figure as PNG, PDF or SVG, and return its path. `options` are the flags of `plot`, such as `types`."""
    from spatialdeconv.steps.plot import run_plot

    with _open_context("plot", None, settings) as context:
        run_plot(context, _to_path(result), Path(out), **options)
    return Path(out)


def export(
    result: Result | PathLike, to: ExportTarget, *, out: PathLike, sample: str | None = None, settings: Settings = None
) -> Path:
    """Write `result`, or one `sample` of it, in the format `to`, and return the path."""
    from spatialdeconv.steps.export import run_export

    with _open_context("export", None, settings) as context:
        run_export(context, _to_path(result), Path(out), to, sample)
    return Path(out)


def build_reference(
    reference: InputPath = None, *, out: PathLike, config: ConfigLike = None, settings: Settings = None
) -> Path:
    """Write the per-type summary of a reference, and return its path."""
    from spatialdeconv.steps.build_reference import run_build_reference

    with _open_context("build_reference", config, settings, reference=reference) as context:
        run_build_reference(context, Path(out))
    return Path(out)


def check(
    spots: InputPath = None, reference: InputPath = None, *, config: ConfigLike = None, settings: Settings = None
) -> dict[str, Any]:
    """Return the description of the inputs that `check --json` prints."""
    from spatialdeconv.workflows.check import check_inputs

    with _open_context("check", config, settings, spots, reference) as context:
        return check_inputs(context).metadata


def _to_path(source: Result | PathLike) -> Path:
    return source.folder if isinstance(source, Result) else Path(source)


def _to_optional_path(path: InputPath) -> Path | None:
    return None if path is None else Path(path)


@contextmanager
def _open_context(
    function_name: str, config: ConfigLike, settings: Settings, spots: InputPath = None, reference: InputPath = None
) -> Iterator[RunContext]:
    """Yield the context of one API call, under its thread limit."""
    input_paths = {"spots.path": spots, "references.*.path": reference}
    overrides = {key: path for key, path in input_paths.items() if path is not None} | dict(settings or {})
    config_path = None if isinstance(config, Config) else _to_optional_path(config)
    resolved_config = apply_overrides(config if isinstance(config, Config) else load_config(config_path), overrides)
    # The command omits the arguments: `settings` can hold secrets, and run.json records the redacted config.
    with limit_threads(resolved_config.threads):
        yield RunContext(resolved_config, config_path, frozenset(overrides), (f"{__name__}.{function_name}",))
