"""The data of the interactive map, quantized and compressed for `templates/explorer.js`."""

import base64
import io
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from spatialdeconv.datatypes.map_data import MapData
from spatialdeconv.report import aggregation, geometry, palettes
from spatialdeconv.report.raster import SpotLayout, compute_mismatch_limits, compute_proportion_limit
from spatialdeconv.report.templating import escape_control_characters
from spatialdeconv.runtime.threads import map_in_order

MISSING_CODE = 255
_MAX_COMPRESSED_BYTES = 4_500_000  # 6 MB as base64
_MAX_IMAGE_BYTES = 1_100_000
_MAX_IMAGE_PIXELS = 5_000_000
_MAX_MARKS = 200_000  # keeps a redraw interactive
_MAX_FULL_PRECISION_ENTRIES = 500_000  # marks × types; beyond it, values are coarser and fewer intervals are stored
_REDUCED_LEVELS = 100
_REDUCED_INTERVAL_COUNT = 4
_LAYER_TITLES = {
    "regions": "Regions",
    "niches": "Niches",
    "calls": "Calls",
    "singlets": "Singlets by type",
    "mismatch": "Mismatch score",
    "unexplained": "Unexplained RNA",
}


@dataclass(frozen=True)
class Explorer:
    """The content of the interactive map. A mark is one spot or, on a large slide, a square of several."""

    metadata: dict[str, Any]  # JSON; `arrays` has the byte offset and length of each array in `payload`
    payload: str  # the concatenated arrays, deflated, as base64
    images: list[str]  # data URIs, in the order of `metadata["imageBoxes"]`


def build_explorer(data: MapData, layout: SpotLayout) -> Explorer:
    """Encode `data` with as many marks as fit the size limit of the page."""
    bytes_per_mark = 4 + len(data.estimates) * (0.4 * len(data.types) + 6)  # typical, after compression
    max_marks = min(int(_MAX_COMPRESSED_BYTES / bytes_per_mark), _MAX_MARKS)
    while True:
        metadata, arrays = _encode_marks(data, layout, max_marks)
        compressed = zlib.compress(b"".join(arrays.values()), 1)
        if len(compressed) <= _MAX_COMPRESSED_BYTES:
            break
        max_marks = int(0.9 * metadata["markCount"] * _MAX_COMPRESSED_BYTES / len(compressed))
    lengths = [len(array) for array in arrays.values()]
    offsets = np.cumsum([0, *lengths[:-1]]).tolist()
    images = geometry.place_images(layout, data.positions, data.background)
    metadata |= {
        "arrays": dict(zip(arrays, zip(offsets, lengths, strict=True), strict=True)),
        "extent": layout.extent.tolist(),
        "samples": [(left, top, escape_control_characters(name)) for left, top, name in layout.sample_labels],
        "imageBoxes": [image.box for image in images],
        "micronsPerUnit": geometry.find_microns_per_unit(layout, data.background),
        "colormaps": {"proportion": palettes.PROPORTION_COLORMAP, "error": palettes.ERROR_COLORMAP},
        "missingColor": palettes.MISSING_COLOR,
    }
    image_uris = [_encode_image(image.pixels, 1 / len(images)) for image in images]
    return Explorer(metadata, base64.b64encode(compressed).decode(), image_uris)


def _encode_marks(data: MapData, layout: SpotLayout, max_marks: int) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the metadata and the arrays, in which the mark index varies fastest."""
    has_coordinates = ~np.isnan(layout.coordinates[0])
    is_aggregated = bool(has_coordinates.sum() > max_marks)
    if is_aggregated:
        membership, centers, size = aggregation.group_into_grid(layout.coordinates, layout.spacing, max_marks)
    else:
        centers = layout.coordinates[:, has_coordinates]
        codes = np.where(has_coordinates, np.cumsum(has_coordinates) - 1, -1)
        membership = aggregation.build_membership(codes, centers.shape[1])
        size = geometry.compute_spot_diameter(layout, bool(data.background.images))
    n_marks, n_types = centers.shape[1], len(data.types)
    is_reduced = n_marks * n_types > _MAX_FULL_PRECISION_ENTRIES
    levels = _REDUCED_LEVELS if is_reduced else MISSING_CODE - 1
    interval_count = min(n_types, _REDUCED_INTERVAL_COUNT) if is_reduced else n_types
    arrays = {"centers": centers.astype("<f4").tobytes()}  # first, because a typed array must be aligned
    if is_aggregated:
        arrays["spotCounts"] = membership.sum(axis=1).astype("<f4").tobytes()
    else:
        arrays["names"] = "\0".join(map(escape_control_characters, data.spots[has_coordinates])).encode()

    def encode_estimate(label: str) -> np.ndarray:
        proportions = data.load_proportions(label)
        means = aggregation.compute_means(membership, proportions)
        codes = _quantize_proportions(means, levels)
        arrays_by_label[label] = {label: codes.T.tobytes()}
        # explorer.js repeats this stable sort to find the type of each interval.
        ranks = np.argsort(MISSING_CODE - codes, axis=1, kind="stable")[:, :interval_count]
        for name, bounds in zip(("Lower", "Upper"), data.load_bounds(label, proportions), strict=True):
            ranked_bounds = np.take_along_axis(aggregation.compute_means(membership, bounds), ranks, axis=1)
            arrays_by_label[label][label + name] = _quantize_proportions(ranked_bounds, levels).T.tobytes()
        return means

    arrays_by_label: dict[str, dict[str, bytes]] = {}
    means = list(map_in_order(encode_estimate, data.estimates))
    for label in data.estimates:
        arrays |= arrays_by_label[label]
    layers: list[dict[str, Any]] = []
    for key, labels in data.labels.items():
        labels = aggregation.limit_categories(labels, MISSING_CODE)
        arrays[key] = aggregation.compute_modes(membership, labels.codes).astype(np.uint8).tobytes()  # -1 wraps to 255
        names = list(map(escape_control_characters, labels.categories))
        colors = palettes.build_label_colors(key, len(names))
        layers.append({"key": key, "title": _LAYER_TITLES[key], "names": names, "colors": colors})
    for key, scores in data.scores.items():
        values = aggregation.compute_means(membership, scores[:, None])[:, 0]
        low, high = min(float(np.nanmin(values, initial=0)), 0), float(np.nanmax(values, initial=0)) or 1.0
        arrays[key] = _quantize_fractions((values - low) / (high - low), MISSING_CODE - 1).tobytes()
        is_fraction = key == "unexplained"
        limits = (
            (0, compute_proportion_limit(values))
            if is_fraction
            else compute_mismatch_limits(values, data.is_count_model)
        )
        layers.append(
            {"key": key, "title": _LAYER_TITLES[key], "range": (low, high), "limits": limits, "isFraction": is_fraction}
        )
    weights = np.where(np.isnan(means[-1][:, 0]), 0, membership.sum(axis=1))
    type_means = weights @ np.nan_to_num(means[-1]) / max(weights.sum(), 1)
    types = [
        {
            "name": escape_control_characters(name),
            "color": color,
            "mean": round(float(type_means[index]), 5),
            "limits": (0, compute_proportion_limit(*(values[:, index] for values in means))),
        }
        for index, (name, color) in enumerate(zip(data.types, palettes.build_category_colors(n_types), strict=True))
    ]
    metadata = {
        "markCount": n_marks,
        "markSize": size,
        "isSquare": is_aggregated or layout.is_square_lattice,
        "isAggregated": is_aggregated,
        "levels": levels,
        "intervalCount": interval_count,
        "estimates": list(data.estimates),
        "types": types,
        "layers": layers,
    }
    return metadata, arrays


def _quantize_fractions(fractions: np.ndarray, levels: int) -> np.ndarray:
    """Round values in [0, 1] to the uint8 codes 0 to `levels`, and NaN to MISSING_CODE."""
    return np.fmin(np.clip(fractions, 0, 1) * levels + 0.5, MISSING_CODE).astype(np.uint8)


def _quantize_proportions(proportions: np.ndarray, levels: int) -> np.ndarray:
    """Quantize the square root, which resolves rare types. Values that display as 0.0% become 0, to compress."""
    return _quantize_fractions(np.sqrt(np.where(proportions < 5e-4, 0, proportions)), levels)


def _encode_image(pixels: np.ndarray, budget_fraction: float) -> str:
    """Return a JPEG data URI within `budget_fraction` of the limits on pixels and bytes."""
    original = Image.fromarray(pixels)
    scale = min(np.sqrt(budget_fraction * _MAX_IMAGE_PIXELS / (original.width * original.height)), 1)
    while True:
        buffer, size = io.BytesIO(), (max(round(original.width * scale), 1), max(round(original.height * scale), 1))
        original.resize(size, Image.Resampling.BILINEAR, reducing_gap=2).save(buffer, "JPEG", quality=80)
        if buffer.tell() <= budget_fraction * _MAX_IMAGE_BYTES or max(size) < 32:
            return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
        scale *= 0.9 * np.sqrt(budget_fraction * _MAX_IMAGE_BYTES / buffer.tell())
