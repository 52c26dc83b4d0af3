"""The `plot` command: draw one figure from stored results."""

import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from spatialdeconv.config.figures import PlotSettings
from spatialdeconv.config.loader import format_validation_error
from spatialdeconv.datatypes.map_data import to_sorted_labels
from spatialdeconv.errors import DataError, UsageError, format_name_list, format_suggestion
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.map_inputs import read_map_data, read_slide_images
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.upstream import InputStatus, check_input, collect_results
from spatialdeconv.readers.annotation_tables import read_regions
from spatialdeconv.report.cohort_index import WHOLE_SLIDE
from spatialdeconv.runtime.events import emit_warning
from spatialdeconv.storage.managed_file import stage_managed_file
from spatialdeconv.storage.result_directory import STEP_NAMES, Result, ResultSet
from spatialdeconv.storage.run_record import RUN_RECORD_NAME, find_run_record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

# Without a date, equal inputs give equal files.
_METADATA_BY_FORMAT: dict[str, dict[str, None]] = {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}
_DEFAULT_KINDS = {"combine": "composition", "residuals": "mismatch", "classify": "calls", "niches": "niches"}


def run_plot(
    context: RunContext,
    result_directory: Path,
    output_path: Path,
    regions: Path | str | None = None,
    region_column: str | None = None,
    **options: Any,
) -> None:
    """Draw a figure of `result_directory`, which is the output of `run`, of a cohort or of one step.

    Parameters
    ----------
    context
        Supplies `image`, `force` and, for a slide that has moved, `spots`.
    output_path
        Its extension selects the format.
    regions, region_column
        A table of regions, which replace those of `residuals`.
    **options
        The fields of `PlotSettings`.
    """
    if (file_format := output_path.suffix.lower()[1:]) not in _METADATA_BY_FORMAT:
        raise UsageError(f"{output_path}: expected the extension .png, .pdf or .svg.")
    if not result_directory.is_dir():
        raise DataError(f"{result_directory}: not a directory. Pass the output directory of `run` or of one step.")
    if region_column and not regions:
        raise UsageError("--region-column requires --regions.")
    record = find_run_record(result_directory / RUN_RECORD_NAME)
    step_name = record.step if record else ""
    if step_name == "combine" and (sample := options.pop("sample", None)):
        samples = Result.open(result_directory).table("status", ["sample"])["sample"].tolist()
        if sample not in samples:
            raise UsageError(f"{result_directory}: has no sample {sample!r}. {format_suggestion(sample, samples)}")
        result_directory, step_name = result_directory / sample, ""
    try:
        settings = PlotSettings.model_validate({"kind": _DEFAULT_KINDS.get(step_name, "types")} | options)
    except ValidationError as error:
        raise UsageError(format_validation_error(error)) from error
    provenance = Provenance(context, "plot", output_path.parent)
    if step_name == "combine":
        figure = _draw_cohort(Result.open(result_directory), settings)
    else:
        results = _open_results(context, result_directory, step_name)
        figure = _draw_slide(context, results, settings, provenance, Path(regions) if regions else None, region_column)
    with (
        stage_managed_file(output_path, provenance.input_files, context.config.force) as staged_path,
        warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught_warnings,
    ):
        figure.savefig(staged_path, format=file_format, dpi=settings.dpi, metadata=_METADATA_BY_FORMAT[file_format])
    for message in list(dict.fromkeys(str(warning.message) for warning in caught_warnings))[:3]:
        emit_warning(f"{output_path}: matplotlib reports: {message}")  # such as a missing glyph, or too small a figure
    logger.info("plot: Wrote %s", output_path)


def _open_results(context: RunContext, directory: Path, step_name: str) -> ResultSet:
    """Open the output directory of `run`; or one step, with its siblings or else with its recorded inputs."""
    if step_name not in STEP_NAMES:
        results = collect_results(context, directory)
        for notice in results.notices:
            emit_warning(f"{directory}: {notice}")
        return results
    results = collect_results(context, directory.parent) if directory.name == step_name else ResultSet(directory)
    if getattr(results, step_name) is None:
        results, result = ResultSet(directory), Result.open(directory)
        setattr(results, step_name, result)
        for name in ("fit", "smooth"):
            entry = result.run_record.inputs.get(name)
            if entry and entry.directory and (result.locate(entry.directory) / RUN_RECORD_NAME).is_file():
                upstream = Result.open(result.locate(entry.directory), name)
                if check_input(context, result, name, upstream.identifying_files) is not InputStatus.CURRENT:
                    raise DataError(f"{directory}: is out of date, as {upstream.folder} changed. Rerun `{step_name}`.")
                setattr(results, name, upstream)
    return replace(results, smooth=None) if step_name == "fit" else results


def _draw_slide(
    context: RunContext,
    results: ResultSet,
    settings: PlotSettings,
    provenance: Provenance,
    regions_path: Path | None,
    region_column: str | None,
) -> Figure:
    from spatialdeconv.report.plot_figure import draw_figure, select_sample

    data = select_sample(read_map_data(context, results, provenance), settings.sample)
    if regions_path is not None:
        regions = to_sorted_labels(read_regions(regions_path, region_column, data.spots))
        data = replace(data, labels={**data.labels, "regions": regions})
    if settings.kind != "composition":
        images = read_slide_images(context, results)
        provenance.input_files.extend(images.files)
        data = replace(data, background=images.to_background(data.positions))
    return draw_figure(data, settings)


def _draw_cohort(cohort: Result, settings: PlotSettings) -> Figure:
    """Draw a bar per sample, or per region or annotation value as the unweighted mean of the samples."""
    from spatialdeconv.report.plot_figure import draw_composition

    table = cohort.table("composition")
    if settings.kind != "composition" or settings.crop:
        samples = format_name_list(table["sample"].unique(), 8)
        raise UsageError(f"{cohort.folder}: is a cohort. For a map or a crop, pass --sample with one of {samples}.")
    choices = [*table.columns[: table.columns.get_loc("region")], "regions"]
    if (key := settings.by or "sample") not in choices:
        raise UsageError(f"{cohort.folder}: cannot be grouped by {key!r}. {format_suggestion(key, choices)}")
    table = table[(table["region"] == WHOLE_SLIDE) != (key == "regions")]
    if table.empty:
        raise DataError(f"{cohort.folder}: its samples have no regions. Add `regions` to them, and rerun `run`.")
    groups = table["region" if key == "regions" else key].fillna("").rename("group")
    means = table.pivot_table("mean_proportion", groups, "cell_type", sort=False)
    counts = table.groupby(groups)["sample"].nunique()
    names = [name if key == "sample" else f"{name} (n = {counts[name]})" for name in means.index]
    return draw_composition(names, list(means.columns), means.to_numpy(), settings)
