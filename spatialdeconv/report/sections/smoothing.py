"""The section on the spatial prior: the neighbor graph and the selection of λ."""

import numpy as np
from PIL import Image, ImageDraw

from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.report.components import Card, LineChart, ReportSection, format_count
from spatialdeconv.report.raster import FIRST_COLOR_INDEX, Canvas, round_axis_limit
from spatialdeconv.storage.result_directory import Result

_DOWNWEIGHTED_THRESHOLD = 0.5  # relative to the median positive weight
_MAX_DRAWN_EDGES = 30_000
_LEGEND = (("#b8c2cc", "edge"), ("#e69f00", "downweighted"), ("#222222", "zero weight"), ("#0072b2", "isolated spot"))
_REGULAR, _DOWNWEIGHTED, _ZERO_WEIGHT, _ISOLATED = range(len(_LEGEND))


def build_smoothing_section(smooth: Result | None, graph: Graph | None, canvas: Canvas | None) -> ReportSection | None:
    """Describe the graph and λ. Return None if there is neither an edge nor a smoothed result."""
    section = ReportSection("smoothing", "Graph and smoothing", [])
    if graph is not None and len(graph.weight):
        is_positive = graph.weight > 0
        median_weight = np.median(graph.weight[is_positive]) if is_positive.any() else 1.0
        edge_codes = (graph.weight < _DOWNWEIGHTED_THRESHOLD * median_weight).astype(np.int8) + ~is_positive
        is_isolated = np.ones(graph.n_spots, bool)
        is_isolated[graph.source[is_positive]] = is_isolated[graph.target[is_positive]] = False
        section.sentences += [
            f"The graph has {format_count(len(edge_codes), 'edge')}: {np.sum(edge_codes == _DOWNWEIGHTED):,} "
            f"downweighted to less than half the median weight, and {np.sum(~is_positive):,} with zero weight.",
            f"The independent fit is retained in {format_count(int(is_isolated.sum()), 'isolated spot')}."
            if is_isolated.any()
            else "No spot is isolated.",
        ]
        if canvas is not None:
            pixels = _rasterize_graph(graph, edge_codes, is_isolated, canvas)
            section.cards.append(Card([canvas.render_categorical_map("graph", "Graph", pixels, _LEGEND)]))
    if smooth is not None:
        detail = "as specified. `--lambda auto` selects it from the data"
        if smooth.run_record.metadata["lambda_method"] != "given":
            detail = "the smallest within one standard error of the best score. On a flat curve it has little effect"
            section.cards.append(Card(chart=_build_lambda_chart(smooth)))
        section.sentences.append(f"The penalty weight is λ = {smooth.run_record.metadata['lambda']:g}, {detail}.")
        if weights := smooth.run_record.metadata.get("adaptive_weights"):
            edges = format_count(weights["n_weakened"], "edge")
            section.sentences.append(f"Adaptive weights weakened {edges} across differences far beyond the noise.")
        if smooth.run_record.metadata.get("composition_prior"):
            section.sentences.append(
                "The composition prior suppressed types that a spot's neighbors lack and its counts support weakly. "
                "It requires a positive λ, so `--lambda auto` does not select 0."
            )
    return section if section.sentences else None


def _rasterize_graph(graph: Graph, edge_codes: np.ndarray, is_isolated: np.ndarray, canvas: Canvas) -> np.ndarray:
    """Return palette indices of shape (height, width) for `_LEGEND`."""
    if len(edge_codes) > _MAX_DRAWN_EDGES:  # edges span at most about two pixels, so color their endpoints instead
        bin_codes = np.zeros(canvas.membership.shape[0], np.int8)
        for code in (_DOWNWEIGHTED, _ZERO_WEIGHT, _ISOLATED):
            indicator = (is_isolated * (code == _ISOLATED)).astype(np.float32)
            indicator[graph.source[edge_codes == code]] = indicator[graph.target[edge_codes == code]] = 1
            bin_codes[canvas.membership @ indicator > 0] = code
        return canvas.rasterize_codes(bin_codes)
    image = Image.new("L", (canvas.width, canvas.height))
    drawing = ImageDraw.Draw(image)
    points = canvas.layout.coordinates.T / canvas.pixel_size
    segments = np.column_stack([points[graph.source], points[graph.target]])
    for code in (_REGULAR, _DOWNWEIGHTED, _ZERO_WEIGHT):
        for segment in segments[(edge_codes == code) & ~np.isnan(segments).any(axis=1)].tolist():
            drawing.line(segment, FIRST_COLOR_INDEX + code, width=1 if code == _REGULAR else 2)
    for x, y in points[is_isolated & ~np.isnan(points[:, 0])].tolist():
        drawing.ellipse((x - 3, y - 3, x + 3, y + 3), FIRST_COLOR_INDEX + _ISOLATED)
    return np.asarray(image)


def _build_lambda_chart(smooth: Result) -> LineChart:
    """Plot the score of each λ relative to that of the smallest λ."""
    scores = smooth.table("lambda").sort_values("lambda")
    scores = scores[np.isfinite(scores["score"])]
    gains = scores["score"].to_numpy() - scores["score"].to_numpy()[:1]
    step = round_axis_limit((gains.max(initial=0) - gains.min(initial=0)) / 4)
    ticks = np.arange(np.floor(gains.min(initial=0) / step), np.floor(gains.max(initial=0) / step) + 2) * step
    heights = (gains - ticks[0]) / (ticks[-1] - ticks[0])
    points = list(zip(map("{:g}".format, scores["lambda"]), heights, scores["chosen"], strict=True))
    y_ticks = [(f"{tick:z.3g}", index / (len(ticks) - 1)) for index, tick in enumerate(ticks)]
    is_sure = smooth.run_record.metadata["lambda_method"] == "sure"
    y_label = "Gain in negative SURE" if is_sure else "Gain in held-out score"
    return LineChart("lambda", "Selection of λ (higher is better)", "λ", y_label, points, y_ticks)
