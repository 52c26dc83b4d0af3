"""The position of tissue images, the size of spots and the unit of length in a `SpotLayout`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from spatialdeconv.datatypes.map_data import SlideBackground
from spatialdeconv.report.raster import SpotLayout

_IMAGE_MARGIN_FRACTION = 0.03  # of a sample's extent; less than half of the gap between samples
_VISIUM_PITCH_MICRONS = 100
_VISIUM_DIAMETER_RANGE = (0.5, 0.72)  # of `spot_diameter_fullres`, relative to the pitch


@dataclass(frozen=True)
class PlacedImage:
    """The part of a tissue image around one sample's spots."""

    pixels: np.ndarray  # (height, width, 3) uint8
    box: tuple[float, float, float, float]  # left, top, right and bottom, in layout coordinates


def place_images(
    layout: SpotLayout, positions: pd.DataFrame, background: SlideBackground, window: tuple[float, ...] | None = None
) -> list[PlacedImage]:
    """Crop each sample's image to its spots or to `window`, and translate it as `compute_layout` did `positions`."""
    placed_images = []
    for sample, image in background.images.items():
        mask = positions["x"].notna().to_numpy()
        if sample:
            mask = mask & (positions["sample"] == sample).to_numpy()
        if not mask.any():
            continue
        points = positions[["x", "y"]].to_numpy(float)[mask]
        offset = layout.coordinates[:, mask.argmax()] - points[0]
        margin = max(_IMAGE_MARGIN_FRACTION * np.ptp(points, axis=0).max(), layout.spacing)
        size = image.pixels.shape[1::-1]
        corners = np.reshape(window or [points.min(axis=0) - margin, points.max(axis=0) + margin], (2, 2))
        start = np.clip(np.floor(corners[0] * image.scale), 0, size).astype(int)
        stop = np.clip(np.ceil(corners[1] * image.scale), 0, size).astype(int)
        if (stop > start).all():
            left, top, right, bottom = (np.array([start, stop]) / image.scale + offset).ravel().tolist()
            pixels = image.pixels[start[1] : stop[1], start[0] : stop[0]]
            placed_images.append(PlacedImage(pixels, (left, top, right, bottom)))
    return placed_images


def find_microns_per_unit(layout: SpotLayout, background: SlideBackground) -> float | None:
    """Return the unit of length, if it is known. Visium's comes from its pitch, since its spot diameter is nominal."""
    if background.microns_per_unit or background.visium_spot_diameter is None:
        return background.microns_per_unit
    min_ratio, max_ratio = _VISIUM_DIAMETER_RANGE
    is_consistent = min_ratio < background.visium_spot_diameter / layout.spacing < max_ratio
    return _VISIUM_PITCH_MICRONS / layout.spacing if is_consistent else None


def compute_spot_diameter(layout: SpotLayout, has_image: bool) -> float:
    """Return the side of a square bin, or the diameter of a spot, which is smaller so that an image stays visible."""
    return layout.spacing * (1.0 if layout.is_square_lattice else 0.76 if has_image else 0.98)
