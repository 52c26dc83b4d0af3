"""Assembles the report sections, and renders the page and its figure files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.datatypes.map_data import MapData
from spatialdeconv.report.components import Finding, ReportSection, format_count
from spatialdeconv.report.explorer import Explorer, build_explorer
from spatialdeconv.report.raster import Canvas, SpotLayout, compute_layout
from spatialdeconv.report.sections import methods, proportions, residuals, smoothing, summary, sweep
from spatialdeconv.report.sections.calls import build_calls_section
from spatialdeconv.report.sections.compare import build_compare_section
from spatialdeconv.report.sections.composition import build_composition_section
from spatialdeconv.report.sections.expression import build_expression_section
from spatialdeconv.report.sections.markers import build_marker_section
from spatialdeconv.report.sections.niches import build_niches_section
from spatialdeconv.report.templating import get_environment
from spatialdeconv.runtime.threads import map_in_order
from spatialdeconv.storage.result_directory import Result, ResultSet

_MAP_SIDE_PIXELS = 560
# Only these spans are rendered as code, because other backticks may be part of a type name.
_CODE_SPAN_PATTERN = re.compile("`(fit|smooth|residuals|classify|niches|compare|expression|sweep|add:|--lambda auto)`")


@dataclass(frozen=True)
class Page:
    """The content of a report."""

    title: str
    subtitle_items: list[str]
    findings: list[Finding]
    sections: list[ReportSection]
    explorer: Explorer | None

    def render_html(self, figures_name: str) -> str:
        """Return the self-contained page. `figures_name` is the name of the directory of figure files."""
        template = get_environment().get_template("page.html")
        return template.render(page=self, figures_name=figures_name, split_code_spans=_CODE_SPAN_PATTERN.split).lstrip()

    def iter_figure_files(self) -> Iterator[tuple[str, bytes]]:
        """Yield file names and contents: a bare PNG per map, and an SVG with title and legend per figure."""
        macros: Any = get_environment().get_template("figures.html").module
        for card in (card for section in self.sections for card in section.cards):
            for figure in card.maps:
                yield f"{figure.file_stem}.png", figure.png
                yield f"{figure.file_stem}.svg", macros.render_map(figure).encode()
            if card.chart is not None:
                yield f"{card.chart.file_stem}.svg", macros.render_chart(card.chart).encode()


def build_page(
    results: ResultSet, graph: Graph | None, graph_metadata: dict[str, Any], title: str, map_data: MapData | None
) -> Page:
    """Build every section that `results` supports.

    Parameters
    ----------
    results
        The mutually consistent results of one output directory.
    graph
        The neighbor graph on the spots of `results.estimate`, if available.
    graph_metadata
        The `graph` entry of the graph's run record; empty for a user's edge list.
    title
        The name of the sample.
    map_data
        The per-spot values and images of `results.estimate`, or None if there is no estimate.
    """
    canvas = type_canvas = explorer = None
    if map_data is not None and (layout := compute_layout(map_data.positions)):
        explorer = build_explorer(map_data, layout)
        canvas = Canvas(layout, _MAP_SIDE_PIXELS)
        type_canvas = proportions.build_type_canvas(layout, len(map_data.types))
    estimates = [result for result in (results.fit, results.smooth) if result is not None]
    if results.smooth is not None and results.smooth.run_record.metadata["lambda"] == 0:
        del estimates[1:]  # identical to the fit
    summarize_estimate = partial(proportions.summarize_estimate, type_canvas=type_canvas, canvas=canvas)
    summaries = list(map_in_order(summarize_estimate, estimates))
    sections: list[ReportSection | None] = []
    if map_data is not None:
        sections.append(build_composition_section(map_data, summaries[-1].mean_proportions, canvas))
    sections.append(build_marker_section(results.residuals))
    if type_canvas is not None and canvas is not None:
        sections += [
            proportions.build_type_section(summaries, type_canvas, sweep.read_verdicts(results.sweep)),
            proportions.build_dominant_section(summaries, canvas),
            proportions.build_uncertainty_section(summaries, canvas),
        ]
    elif summaries:
        sections.append(proportions.build_type_table_section(summaries[-1]))
    sections.append(smoothing.build_smoothing_section(results.smooth, graph, canvas))
    if results.residuals is not None:
        layout = None if canvas else _read_layout(results.residuals)
        residual_canvas = Canvas(layout, _MAP_SIDE_PIXELS) if layout else canvas
        sections += [
            residuals.build_residual_section(results.residuals, residual_canvas),
            residuals.build_program_section(results.residuals, residual_canvas),
            residuals.build_identifiability_section(results.residuals),
        ]
    sections.append(build_calls_section(results.classify, canvas))
    sections += [build_niches_section(results.niches, canvas), build_compare_section(results.compare)]
    sections.append(build_expression_section(results.expression))
    if results.sweep is not None:
        sections.append(sweep.build_sweep_section(results.sweep, canvas if results.fit else None))
    sections.append(methods.build_methods_section(results, graph, graph_metadata))
    sizes = {"spot": summaries[0].n_spots, "cell type": len(summaries[0].types)} if summaries else {}
    subtitle_items = [format_count(count, noun) for noun, count in sizes.items()]
    findings = summary.build_findings(results, summaries)
    return Page(title, subtitle_items, findings, [section for section in sections if section], explorer)


def _read_layout(result: Result) -> SpotLayout | None:
    """Return the layout of the result's spots, or None if they have no coordinates."""
    columns = [name for name in ("x", "y", "sample") if name in result.columns("spots")]
    if "x" not in columns:
        return None
    return compute_layout(result.arrow("spots", columns).to_pandas(strings_to_categorical=True))
