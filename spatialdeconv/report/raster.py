"""Rasterizes spots to palette PNGs whose size is independent of the number of spots. The y axis points down."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from PIL import Image

from spatialdeconv.report import palettes
from spatialdeconv.report.aggregation import compute_modes, limit_categories
from spatialdeconv.report.components import Legend, MapFigure

FIRST_COLOR_INDEX = 2  # palette entries 0 and 1 are the background and MISSING_COLOR
_SPOT_RADIUS = 0.72  # in spot spacings: just above sqrt(1/2), which closes the gaps of a square lattice
_MIN_PROPORTION_LIMIT = 0.05
_MIN_MISMATCH_RANGE = 0.6
_MAX_CATEGORIES = 256 - FIRST_COLOR_INDEX
_SAMPLE_GAP_FRACTION = 0.08
_SPACING_SAMPLE_SIZE = 2000
_SPACING_QUERY_COUNT = 100
_MAX_ASPECT_RATIO = 2.5  # a more elongated map keeps its length and has fewer pixels


@dataclass(frozen=True)
class SpotLayout:
    """Spot coordinates relative to the top left corner, with the samples tiled in a grid."""

    coordinates: np.ndarray  # (2, n_spots) float32; NaN for missing coordinates
    extent: np.ndarray  # width and height
    spacing: float
    sample_labels: tuple[tuple[float, float, str], ...]
    is_square_lattice: bool = False


def compute_layout(spots: pd.DataFrame) -> SpotLayout | None:
    """Lay out a table with the columns x, y and optionally sample. Return None if no spot has coordinates."""
    if "x" not in spots or spots["x"].isna().all():
        return None
    coordinates = np.array([spots["x"].to_numpy(float), spots["y"].to_numpy(float)])
    codes, samples = pd.factorize(spots["sample"]) if "sample" in spots else (np.zeros(len(spots), np.int8), [""])
    if len(samples) == 1:
        coordinates -= np.nanmin(coordinates, axis=1, keepdims=True)
    else:
        coordinates -= pd.DataFrame(coordinates.T).groupby(codes).transform("min").to_numpy().T
    has_coordinates = ~np.isnan(coordinates[0])
    in_first_sample = has_coordinates & (codes == codes[np.argmax(has_coordinates)])
    spacing, is_square_lattice = _estimate_spacing(coordinates[:, in_first_sample])
    extent = np.nanmax(coordinates, axis=1) + 2 * spacing
    labels: tuple[tuple[float, float, str], ...] = ()
    coordinates += spacing
    if len(samples) > 1:
        gap = _SAMPLE_GAP_FRACTION * extent.max()
        n_columns = int(np.clip(np.ceil(np.sqrt(len(samples) * extent[1] / extent[0])), 1, len(samples)))
        corners = np.array(np.divmod(np.arange(len(samples)), n_columns)[::-1]) * (extent + gap)[:, None]
        coordinates += corners[:, codes] + [[0], [gap]]
        extent = corners.max(axis=1) + extent + [0, gap]
        labels = tuple((left, top, str(name)) for (left, top), name in zip(corners.T / extent, samples, strict=True))
    padded_extent = np.maximum(extent, extent.max() / 12)
    coordinates += (padded_extent - extent)[:, None] / 2
    return SpotLayout(coordinates.astype(np.float32), padded_extent, spacing, labels, is_square_lattice)


def _estimate_spacing(coordinates: np.ndarray) -> tuple[float, bool]:
    """Return the median distance to the third nearest neighbor in one patch, and whether that is a square lattice."""
    center_distances = np.abs(coordinates - coordinates[:, coordinates.shape[1] // 2, None]).max(axis=0)
    patch = np.argpartition(center_distances, min(_SPACING_SAMPLE_SIZE, len(center_distances) - 1))
    x, y = coordinates[:, patch[:_SPACING_SAMPLE_SIZE]]
    points = np.unique(x + 1j * y)
    if len(points) < 2:
        return 1.0, False
    distances = np.sort(np.abs(points[:: max(len(points) // _SPACING_QUERY_COUNT, 1), None] - points), axis=1)
    if len(points) <= 20:
        return float(np.median(distances[:, 1])), False
    first, third, fifth = np.median(distances[:, [1, 3, 5]], axis=0)
    return float(third), bool(first > 0.95 * third and fifth > 1.35 * third)


class Canvas:
    """A raster of about `side_length`² pixels. Spots in one pixel form a bin, and nearby pixels show the nearest bin.

    Attributes
    ----------
    pixel_size
        Side length of a pixel, in the units of the coordinates.
    pixel_bins
        Bin index of each pixel, or -1 for the background. Shape (height * width,).
    membership
        Sparse indicator matrix of shape (n_bins, n_spots).
    """

    def __init__(self, layout: SpotLayout, side_length: int) -> None:
        self.layout = layout
        pixel_size = max(np.sqrt(layout.extent.prod()), layout.extent.max() / np.sqrt(_MAX_ASPECT_RATIO)) / side_length
        if layout.spacing < 3 * pixel_size:  # an integer ratio between pixel size and spacing avoids moiré patterns
            ratio = pixel_size / layout.spacing
            pixel_size = layout.spacing * (np.ceil(ratio) if ratio > 0.5 else 0.5)
        self.pixel_size = float(pixel_size)
        self.width, self.height = (int(length / pixel_size + 0.25) + 1 for length in layout.extent)
        has_coordinates = ~np.isnan(layout.coordinates[0])
        columns, rows = (layout.coordinates[:, has_coordinates] / np.float32(pixel_size) + 0.25).astype(np.int32)
        spot_pixels = np.minimum(rows, self.height - 1) * self.width + np.minimum(columns, self.width - 1)
        bin_pixels = np.flatnonzero(np.bincount(spot_pixels))
        self.pixel_bins = np.full(self.width * self.height, -1, np.int32)
        self.pixel_bins[bin_pixels] = np.arange(len(bin_pixels))
        indptr = np.cumulative_sum(has_coordinates, dtype=np.int32, include_initial=True)
        entries = np.ones(len(spot_pixels), np.float32), self.pixel_bins[spot_pixels], indptr
        self.membership = sp.csc_array(entries, shape=(len(bin_pixels), len(has_coordinates)))
        self._dilate_bins(bin_pixels, _SPOT_RADIUS * layout.spacing / pixel_size)

    def _dilate_bins(self, bin_pixels: np.ndarray, radius: float) -> None:
        """Assign each pixel within `radius` pixels of a bin to the nearest bin."""
        bin_rows, bin_columns = np.divmod(bin_pixels, self.width)
        max_offset = int(radius)
        row_offsets, column_offsets = np.indices((2 * max_offset + 1,) * 2).reshape(2, -1) - max_offset
        distances = np.hypot(row_offsets, column_offsets)
        # Offsets are applied in order of decreasing distance, so that nearer bins overwrite farther ones.
        order = np.argsort(-distances, kind="stable")
        order = order[distances[order] <= radius]
        for batch in np.array_split(order, min(len(order), 64)):
            rows = np.clip(bin_rows + row_offsets[batch, None], 0, self.height - 1)
            columns = np.clip(bin_columns + column_offsets[batch, None], 0, self.width - 1)
            self.pixel_bins[rows * self.width + columns] = np.arange(len(bin_pixels))

    def compute_bin_means(self, values: np.ndarray | pd.Series, valid_mask: np.ndarray | None = None) -> np.ndarray:
        """Average per-spot values within each bin.

        Parameters
        ----------
        values
            Shape (n_spots,), or (n_spots, n_types) with `valid_mask`.
        valid_mask
            The spots to average; the other rows of `values` must be 0. By default, the spots that are not NaN.

        Returns
        -------
        Shape (n_bins,) or (n_types, n_bins), with NaN for bins without a valid spot.
        """
        if valid_mask is None:
            valid_mask = ~np.isnan(np.asarray(values))
            values = np.where(valid_mask, values, 0).astype(np.float32)
        spot_counts = self.membership @ valid_mask.astype(np.float32)
        return (self.membership @ values).T / np.where(spot_counts > 0, spot_counts, np.nan)

    def render_continuous_map(
        self,
        file_stem: str,
        title: str,
        values: np.ndarray,
        max_value: float,
        *,
        min_value: float = 0,
        colormap: tuple[str, ...] = palettes.ERROR_COLORMAP,
        max_label: str = "",
        caption: str = "",
    ) -> MapFigure:
        """Render one value per bin, clipped to the limits. `max_label` defaults to `max_value` as a percentage."""
        max_level = palettes.COLORMAP_LEVELS - 1
        levels = np.clip((values - min_value) * (max_level / ((max_value - min_value) or 1)) + 0.5, 0, max_level)
        pixels = self.rasterize_codes(np.nan_to_num(levels, nan=-1).astype(np.int16))
        color_bar = colormap, f"{min_value:g}", max_label or f"{100 * max_value:.3g}%"
        palette = palettes.interpolate_colormap(colormap)
        return self._encode_map(file_stem, title, pixels, palette, color_bar=color_bar, caption=caption)

    def render_categorical_map(self, file_stem: str, title: str, pixels: np.ndarray, legend: Legend) -> MapFigure:
        """Render palette indices of shape (height, width), where `legend[i]` has the index FIRST_COLOR_INDEX + i."""
        palette = palettes.parse_colors(tuple(color for color, _ in legend))
        return self._encode_map(file_stem, title, pixels, palette, legend=legend)

    def render_label_map(self, file_stem: str, title: str, labels: pd.Categorical) -> MapFigure:
        """Render the most frequent per-spot label in each bin, in the colors of the `MapData` labels `file_stem`."""
        labels = limit_categories(labels, _MAX_CATEGORIES)
        legend = tuple(
            zip(palettes.build_label_colors(file_stem, len(labels.categories)), labels.categories, strict=True)
        )
        pixels = self.rasterize_codes(compute_modes(self.membership, labels.codes))
        return self.render_categorical_map(file_stem, title, pixels, legend)

    def rasterize_codes(self, codes: np.ndarray) -> np.ndarray:
        """Convert one code per bin, -1 for a missing value, to uint8 palette indices of shape (height, width)."""
        bin_colors = np.append(codes + FIRST_COLOR_INDEX, 0).astype(np.uint8)
        return bin_colors[self.pixel_bins].reshape(self.height, self.width)

    def _encode_map(
        self, file_stem: str, title: str, pixels: np.ndarray, palette: np.ndarray, **fields: Any
    ) -> MapFigure:
        image, buffer = Image.fromarray(pixels), io.BytesIO()
        reserved_colors = palettes.parse_colors(("#ffffff", palettes.MISSING_COLOR))
        image.putpalette(np.vstack([reserved_colors, palette]).astype(np.uint8).tobytes())
        image.save(buffer, "PNG", compress_level=2)
        return MapFigure(file_stem, title, buffer.getvalue(), *image.size, self.layout.sample_labels, **fields)


def round_axis_limit(value: float) -> float:
    """Round `value` up to 1, 1.5, 2, 3, 4, 5, 6 or 8 times a power of ten. Return 1 unless positive and finite."""
    if not 0 < value < np.inf:
        return 1.0
    unit = 10.0 ** np.floor(np.log10(value))
    return float(next(step for step in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value * (1 - 1e-6)) * unit)


def compute_color_limit(*arrays: np.ndarray) -> float:
    """Return the rounded 99.5th percentile of a subsample of `arrays`, so that outliers do not compress the scale."""
    sample = np.concatenate([array[:: len(array) // 20_000 + 1] for array in arrays])
    sample = sample[~np.isnan(sample)]
    return round_axis_limit(float(np.quantile(sample, 0.995) or sample.max()) if len(sample) else 1.0)


def compute_proportion_limit(*arrays: np.ndarray) -> float:
    """Return `compute_color_limit` for proportions, with a minimum so that an absent type does not appear abundant."""
    return float(np.clip(compute_color_limit(*arrays), _MIN_PROPORTION_LIMIT, 1))


def compute_mismatch_limits(scores: np.ndarray, is_count_model: bool) -> tuple[float, float]:
    """Return a range that starts at the slide-wide level of `scores` and is wide enough not to amplify noise."""
    if not is_count_model:
        return 0, max(compute_color_limit(scores), round_axis_limit(3 * float(np.nanmedian(scores))))
    lower = float(np.floor(10 * np.nan_to_num(np.nanquantile(scores, 0.05))) / 10)
    return lower, lower + max(compute_color_limit(scores - lower), _MIN_MISMATCH_RANGE)
