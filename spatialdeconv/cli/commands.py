"""The commands. Each imports its step on invocation, to keep `--help` fast."""

# ruff: noqa: D301 (click needs the backspace character \b in a docstring to keep the line breaks of a paragraph)

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spatialdeconv import __version__
from spatialdeconv.cli import option_groups as groups
from spatialdeconv.cli.context_command import ContextCommand
from spatialdeconv.cli.options import PATH_TYPE, build_choice_type, build_output_option
from spatialdeconv.config.choices import ExportTarget, LastStep, PlotKind
from spatialdeconv.errors import UsageError

if TYPE_CHECKING:
    from spatialdeconv.pipeline.context import RunContext


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="spatialdeconv", message="%(prog)s %(version)s")
def command_group() -> None:
    """Estimate the cell-type RNA proportions of each spot, with standard errors and diagnostics.

    \b
    Example:
      spatialdeconv run slide/outs -r atlas.h5ad -o out
    """


def _register_command(name: str, *parameters: click.Parameter, writes_files: bool = True) -> Any:
    """Return a decorator that adds a `ContextCommand` with shared `parameters` to the group."""
    return command_group.command(name, cls=ContextCommand, params=list(parameters), writes_files=writes_files)


_sample_option = click.option("--sample", metavar="NAME", help="Run only this sample of the config's cohort.")
_sample_index_option = click.option("--sample-index", type=int, metavar="N", help="Run only the Nth sample (1-based).")


def _get_sample_selector(context: RunContext, sample: str | None, sample_index: int | None) -> str | int | None:
    """Validate --sample and --sample-index, and return the value of the one that is set."""
    sample_selector = sample if sample_index is None else sample_index
    if sample is not None and sample_index is not None:
        raise UsageError("--sample and --sample-index are mutually exclusive. Remove one.")
    if sample_selector is not None and context.overrides & {"spots.path", "cluster.scheduler"}:
        raise UsageError("A single sample of the config runs in this process. Remove SPOTS and --scheduler.")
    return sample_selector


@_register_command(
    "run", *groups.PIPELINE_PARAMETERS, *groups.RESIDUAL_OPTIONS, *groups.CLASSIFY_OPTIONS, *groups.IMAGE_OPTIONS
)
@click.option("--until", type=build_choice_type(LastStep), default="report", show_default=True, help="Last step.")
@_sample_option
@_sample_index_option
def run_pipeline(
    context: RunContext, output_path: Path, until: LastStep, sample: str | None, sample_index: int | None
) -> None:
    """Run every step, from counts to the report.

    A config with `samples:` runs a cohort. Steps that are up to date are skipped.

    \b
    Example:
      spatialdeconv run slide/outs -r atlas.h5ad -o out
    """
    sample_selector = _get_sample_selector(context, sample, sample_index)
    if sample_selector is not None or context.is_cohort:
        from spatialdeconv.workflows.cohort.runner import run_cohort

        run_cohort(context, output_path, until, sample_selector)
    elif "cluster.scheduler" in context.overrides:
        raise UsageError("--scheduler is for cohorts and sweeps. One slide runs on one machine: use --threads.")
    else:
        from spatialdeconv.workflows.run import run_slide

        run_slide(context, output_path, until)


@_register_command(
    "build-graph", groups.SPOTS_ARGUMENT, groups.OUTPUT_TABLE_OPTION, *groups.SLIDE_OPTIONS, *groups.GRAPH_OPTIONS
)
def build_graph(context: RunContext, output_path: Path) -> None:
    """Build the weighted neighbor graph of the spots.

    SPOTS is a slide, or a table of spot, x and y. Weight rules are set in the config.

    \b
    Example:
      spatialdeconv build-graph slide/outs -o out/graph.parquet
    """
    from spatialdeconv.steps.build_graph import run_build_graph

    run_build_graph(context, output_path)


@_register_command(
    "fit", groups.SPOTS_ARGUMENT, groups.OUTPUT_DIRECTORY_OPTION, *groups.INPUT_OPTIONS, *groups.FIT_OPTIONS
)
def fit_proportions(context: RunContext, output_path: Path) -> None:
    """Estimate the RNA proportions of each spot independently.

    \b
    Example:
      spatialdeconv fit slide/outs -r atlas.h5ad -o out/fit
    """
    from spatialdeconv.steps.fit import run_fit

    run_fit(context, output_path)


@_register_command(
    "smooth", groups.OUTPUT_DIRECTORY_OPTION, *groups.SMOOTH_OPTIONS, groups.SPOTS_OPTION, groups.REFERENCE_OPTION
)
@click.argument("estimate", type=PATH_TYPE, metavar="FIT")
@click.option("-g", "--graph", type=PATH_TYPE, required=True, help="Edge list, as written by build-graph.")
@click.option("--variances", type=PATH_TYPE, help="Table of variances, if FIT is a table of proportions.")
def smooth_estimate(
    context: RunContext, estimate: Path, graph: Path, output_path: Path, variances: Path | None
) -> None:
    """Smooth proportions with a graph Laplacian prior.

    FIT is a directory written by `fit`, or a table of proportions from any tool. --spots and -r locate inputs that
    have moved since the fit.

    \b
    Examples:
      spatialdeconv smooth out/fit -g out/graph.parquet -o out/smooth
      spatialdeconv smooth rctd.tsv -g edges.tsv --lambda 1 -o out/smooth
    """
    from spatialdeconv.steps.smooth import run_smooth

    run_smooth(context, estimate, graph, output_path, variances)


@_register_command(
    "residuals",
    groups.OUTPUT_DIRECTORY_OPTION,
    *groups.RESIDUAL_OPTIONS,
    groups.SPOTS_OPTION,
    *groups.INPUT_OPTIONS,
    *groups.MODEL_OPTIONS,
)
@click.argument("estimate", type=PATH_TYPE, metavar="RESULT")
@click.option("-g", "--graph", type=PATH_TYPE, help="Edge list for Moran's I.  [default: the one that smooth used]")
def compute_residuals(context: RunContext, estimate: Path, output_path: Path, graph: Path | None) -> None:
    """Diagnose lack of fit and the identifiability of types.

    RESULT is a directory written by `fit` or `smooth`, or a table of proportions from any tool. --spots and -r are
    required for a table, and otherwise locate inputs that have moved.

    \b
    Examples:
      spatialdeconv residuals out/smooth -o out/residuals
      spatialdeconv residuals rctd.tsv --spots slide/outs -r atlas.h5ad -o rctd/residuals
    """
    from spatialdeconv.steps.residuals import run_residuals

    run_residuals(context, estimate, output_path, graph)


@_register_command("classify", groups.OUTPUT_DIRECTORY_OPTION, groups.MIN_PROBABILITY_OPTION, groups.SPOTS_OPTION)
@click.argument("source", type=PATH_TYPE, metavar="FIT")
@click.option("-g", "--graph", type=PATH_TYPE, help="Edge list, so that the neighbors inform each call.")
def classify_spots(context: RunContext, source: Path, output_path: Path, graph: Path | None) -> None:
    """Call cell-sized spots singlets or doublets.

    FIT is a directory written by `fit`. --spots locates a slide that has moved since the fit.

    \b
    Example:
      spatialdeconv classify out/fit -g out/graph.parquet -o out/classify
    """
    from spatialdeconv.steps.classify import run_classify

    run_classify(context, source, output_path, graph)


@_register_command("expression", groups.OUTPUT_DIRECTORY_OPTION, *groups.EXPRESSION_OPTIONS, groups.SPOTS_OPTION)
@click.argument("source", type=PATH_TYPE, metavar="FIT")
def estimate_expression(context: RunContext, source: Path, output_path: Path) -> None:
    """Find the genes that differ within a cell type.

    FIT is a directory written by `fit`, or the output directory of a cohort. --spots locates a slide that has moved.

    \b
    Examples:
      spatialdeconv expression out/fit --regions regions.tsv -o out/expression
      spatialdeconv expression cohort --by condition --unit patient -o genes
    """
    from spatialdeconv.steps.expression import run_expression

    run_expression(context, source, output_path)


@_register_command("compare", groups.OUTPUT_DIRECTORY_OPTION, *groups.COMPARE_OPTIONS)
@click.argument("source", type=PATH_TYPE, metavar="OUT")
def compare_composition(context: RunContext, source: Path, output_path: Path) -> None:
    """Test composition between conditions or regions.

    OUT is the output directory of a cohort or of one slide. The replicates are units such as patients, never spots.

    \b
    Examples:
      spatialdeconv compare cohort --by condition --unit patient -o cohort/compare
      spatialdeconv compare out --regions regions.tsv -o out/compare
    """
    from spatialdeconv.steps.compare import run_compare

    run_compare(context, source, output_path)


@_register_command("niches", groups.OUTPUT_DIRECTORY_OPTION, *groups.NICHE_OPTIONS)
@click.argument("source", type=PATH_TYPE, metavar="FIT")
@click.option("-g", "--graph", type=PATH_TYPE, help="Edge list.  [default: the graph beside the fit]")
def find_niches(context: RunContext, source: Path, output_path: Path, graph: Path | None) -> None:
    """Find recurring neighborhoods and co-located types.

    FIT is a directory written by `fit`, or the output directory of a cohort, whose samples then share their niches.

    \b
    Examples:
      spatialdeconv niches out/fit -g out/graph.parquet -o out/niches
      spatialdeconv niches cohort --niche-count 6 -o cohort/niches
    """
    from spatialdeconv.steps.niches import run_niches

    run_niches(context, source, output_path, graph)


@_register_command("sweep", *groups.PIPELINE_PARAMETERS, *groups.SWEEP_OPTIONS)
@_sample_option
@_sample_index_option
def sweep_variants(context: RunContext, output_path: Path, sample: str | None, sample_index: int | None) -> None:
    """Measure the sensitivity to λ, graph, reference and corrections.

    The λ grid and the other graphs and references come from the config. An interrupted sweep resumes.
    A config with `samples:` sweeps each sample of the cohort.

    \b
    Examples:
      spatialdeconv sweep -c study.yaml -o out/sweep
      spatialdeconv sweep slide/outs -r atlas.h5ad --bootstrap 5 -o out/sweep
    """
    sample_selector = _get_sample_selector(context, sample, sample_index)
    if sample_selector is not None or context.is_cohort:
        from spatialdeconv.workflows.cohort.sweep import run_cohort_sweep

        run_cohort_sweep(context, output_path, sample_selector)
    else:
        from spatialdeconv.steps.sweep import run_sweep

        run_sweep(context, output_path)


@_register_command("report", *groups.IMAGE_OPTIONS)
@click.argument("result_directory", type=PATH_TYPE, metavar="OUT")
@click.option("-o", "--out", "page_path", type=PATH_TYPE, help="Output page.  [default: OUT/report.html]")
def write_report(context: RunContext, result_directory: Path, page_path: Path | None) -> None:
    """Write a self-contained HTML report and its figures.

    OUT contains any of fit, smooth, residuals and sweep, in the layout of `run`.

    \b
    Example:
      spatialdeconv report out
    """
    from spatialdeconv.steps.report import run_report

    run_report(context, result_directory, page_path)


@_register_command(
    "plot", build_output_option("Output file: .png, .pdf or .svg."), *groups.IMAGE_OPTIONS, groups.SPOTS_OPTION
)
@click.argument("result", type=PATH_TYPE)
@click.option("--kind", type=build_choice_type(PlotKind), help="Content.  [default: types, or the step's own result]")
@click.option("--type", "types", metavar="NAME", multiple=True, help="Cell type to show. Repeatable.  [default: all]")
@click.option("--gene", "genes", metavar="NAME", multiple=True, help="Gene for --kind markers. Repeatable.")
@click.option("--by", metavar="GROUPS", help="For composition: regions, niches, calls, sample, or a cohort's column.")
@click.option("--regions", type=PATH_TYPE, help="Table of the region of each spot.  [default: that of residuals]")
@click.option("--region-column", metavar="COLUMN", help="Column of --regions.")
@click.option("--sample", metavar="NAME", help="Show one sample of a cohort or of a merged slide.")
@click.option("--crop", type=float, nargs=4, metavar="X_MIN Y_MIN X_MAX Y_MAX", help="Window, in slide coordinates.")
@click.option("--shared-scale", is_flag=True, help="Use one color scale for all types.")
@click.option("--opacity", type=float, help="Opacity of the spots, from 0 to 1.  [default: 1]")
@click.option("--image-opacity", type=float, help="Opacity of the tissue image, from 0 to 1.  [default: 0.6]")
@click.option("--columns", type=int, metavar="N", help="Panels per row.")
@click.option("--width", type=float, metavar="MM", help="Width in millimeters.  [default: 180]")
@click.option("--height", type=float, metavar="MM", help="Height in millimeters.  [default: fits the content]")
@click.option("--dpi", type=int, metavar="N", help="Pixels per inch.  [default: 300]")
@click.option("--title", metavar="TEXT", help="Title of the figure.")
def plot_result(context: RunContext, result: Path, output_path: Path, **options: Any) -> None:
    """Draw maps or compositions as PNG, PDF or SVG.

    RESULT is the output directory of `run`, of a cohort or of one step.

    \b
    Examples:
      spatialdeconv plot out --type Astrocyte --type Microglia -o glia.pdf
      spatialdeconv plot out --kind pies --crop 2000 400 3400 1500 -o pies.svg
    """
    from spatialdeconv.steps.plot import run_plot

    run_plot(context, result, output_path, **{key: value for key, value in options.items() if value is not None})


@_register_command("check", groups.SPOTS_ARGUMENT, *groups.INPUT_OPTIONS, groups.MODEL_OPTION, writes_files=False)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def describe_inputs(context: RunContext, as_json: bool) -> None:
    """Validate the inputs and estimate the memory of `run`.

    Describes the inputs and what `run` would do with them. With `samples:` in the config, checks each sample.

    \b
    Example:
      spatialdeconv check slide/outs -r atlas.h5ad
    """
    from spatialdeconv.workflows.check import check_inputs

    result = check_inputs(context)
    click.echo(result.to_json() if as_json else result.to_text())
    result.validate_runnable()


@_register_command(
    "build-reference", groups.ATLAS_ARGUMENT, groups.OUTPUT_TABLE_OPTION, *groups.REFERENCE_OPTIONS, groups.MODEL_OPTION
)
def build_reference(context: RunContext, output_path: Path) -> None:
    """Summarize an atlas into a small table that -r accepts.

    \b
    Example:
      spatialdeconv build-reference atlas.h5ad --label subclass -o atlas.parquet
    """
    from spatialdeconv.steps.build_reference import run_build_reference

    run_build_reference(context, output_path)


@_register_command(
    "export", build_output_option("Output file: .h5ad, or else .csv."), groups.SPOTS_OPTION, *groups.IMAGE_OPTIONS
)
@click.argument("result", type=PATH_TYPE)
@click.option("--to", "target", type=build_choice_type(ExportTarget), required=True, help="Target format.")
@click.option("--sample", metavar="NAME", help="Export one sample, with its original barcodes.")
def export_result(
    context: RunContext, result: Path, target: ExportTarget, output_path: Path, sample: str | None
) -> None:
    """Export to scanpy, Seurat, Loupe or Xenium Explorer.

    RESULT is a directory written by `smooth`, `fit` or `run`, also for a cohort. Calls and niches next to it are
    included. --spots locates a slide that has moved since the fit.

    \b
    Example:
      spatialdeconv export out/smooth --to loupe -o types.csv
    """
    from spatialdeconv.steps.export import run_export

    run_export(context, result, output_path, target, sample)


@command_group.command("init")
@click.argument("directory", type=PATH_TYPE)
@click.option("--force", is_flag=True, help="Overwrite existing files.")
def initialize_project(directory: Path, force: bool) -> None:
    """Write a simulated data set and a commented config.

    \b
    Example:
      spatialdeconv init tutorial
      spatialdeconv run -c tutorial/configs/demo.yaml -o tutorial/out
    """
    from spatialdeconv.steps.init import run_init

    data_directory, config_path = run_init(directory, force)
    click.echo(f"init: Wrote {data_directory} and {config_path}", err=True)
