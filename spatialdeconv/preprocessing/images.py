"""Selection and validation of tissue images and scale factors, in the conventions of Space Ranger and scanpy."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.config.figures import ImageSettings
from spatialdeconv.datatypes.map_data import SlideBackground, SpatialLibraries, TissueImage
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.runtime.events import emit_warning

logger = logging.getLogger(__name__)

IMAGE_KEYS = ("hires", "lowres")  # in order of preference
_MIN_COVERED_FRACTION = 0.5
_MIN_SPAN_PIXELS = 8
_UNIT_TOLERANCE = 0.02  # relative, between the samples that share one scale bar


def to_rgb(pixels: np.ndarray, source_name: str) -> np.ndarray:
    """Convert a gray, RGB or RGBA array to uint8 of shape (height, width, 3). Floats up to 1 are fractions."""
    pixels = np.atleast_3d(pixels) if np.ndim(pixels) == 2 else np.asarray(pixels)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size or pixels.dtype.kind not in "buif":
        raise DataError(f"{source_name}: the image has shape {pixels.shape}; expected (height, width, 1, 3 or 4).")
    if pixels.dtype != np.uint8:
        values = np.nan_to_num(pixels[..., :3].astype(np.float32), posinf=0)
        maximum = float(values.max())
        values *= 255 / (1 if maximum <= 1 else max(maximum, 255))
        pixels = np.clip(values + 0.5, 0, 255).astype(np.uint8)
    return np.repeat(pixels, 3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]


def build_background(
    libraries: SpatialLibraries,
    positions: pd.DataFrame,
    settings: ImageSettings,
    source_name: str,
    user_image: TissueImage | None = None,
    default_microns_per_unit: float | None = None,
) -> SlideBackground:
    """Match `libraries` to the samples of a slide, and select the image and the unit of each.

    Parameters
    ----------
    libraries
        The slide's own images. One that does not cover its spots is omitted with a warning.
    positions
        The columns `x`, `y` and optionally `sample`.
    settings
        Only `microns_per_unit` and `hide` are used.
    user_image
        Replaces the slide's image. It raises `DataError` if it does not cover the spots.
    default_microns_per_unit
        The unit that the slide's format implies.
    """
    if "x" not in positions:
        return SlideBackground()
    groups = dict(iter(positions.groupby("sample", observed=True))) if "sample" in positions else {"": positions}
    groups = {str(name): group for name, group in groups.items()} if len(groups) > 1 else {"": positions}
    if "" not in groups:
        matched = {name: libraries[name] for name in groups if name in libraries}
    elif "sample" in positions and (name := str(positions["sample"].iloc[0])) in libraries:
        matched = {"": libraries[name]}
    else:
        matched = {"": next(iter(libraries.values()))} if len(libraries) == 1 else {}
    if libraries and not matched:
        logger.info("%s: no sample is named like the images %s.", source_name, format_name_list(libraries))
    images = {}
    if user_image is not None and not settings.hide:
        if len(groups) > 1:
            raise DataError(f"{source_name}: has {len(groups)} samples, but one image was given. Plot one --sample.")
        if problem := _find_coverage_problem(user_image, positions):
            raise DataError(f"{settings.path or 'image'}: {problem} Correct the image scale (--image-scale).")
        images[""] = user_image
    elif not settings.hide:
        for name, library in matched.items():
            if (image := _select_image(library, source_name)) and (
                problem := _find_coverage_problem(image, groups[name])
            ):
                emit_warning(f"{source_name}: its image is omitted, because {problem} Pass --image and --image-scale.")
            elif image:
                images[name] = image
    factors = [matched.get(name, {}).get("scalefactors", {}) for name in groups]
    microns = _find_common_value([_get_factor(entry, "microns_per_pixel") for entry in factors])
    # Only slides with fiducial frames and no bins have the 100 µm lattice.
    is_visium = all("fiducial_diameter_fullres" in entry and "bin_size_um" not in entry for entry in factors)
    diameter = _find_common_value([_get_factor(entry, "spot_diameter_fullres") for entry in factors])
    microns_per_unit = settings.microns_per_unit or microns or default_microns_per_unit
    return SlideBackground(images, microns_per_unit, diameter if is_visium else None)


def _get_factor(scale_factors: Mapping[str, Any], key: str) -> float | None:
    """Return a positive finite entry of `scale_factors`, or None."""
    try:
        value = float(np.asarray(scale_factors[key]).item())
    except KeyError, TypeError, ValueError:
        return None
    return value if 0 < value < math.inf else None


def _find_common_value(values: list[float | None]) -> float | None:
    known_values = [value for value in values if value is not None]
    is_common = len(known_values) == len(values) and max(known_values) <= min(known_values) * (1 + _UNIT_TOLERANCE)
    return float(np.mean(known_values)) if is_common else None


def _select_image(library: Mapping[str, Any], source_name: str) -> TissueImage | None:
    """Return the image with the highest resolution among those that have a scale factor."""
    for key in IMAGE_KEYS:
        pixels = library.get("images", {}).get(key)
        if pixels is not None and (scale := _get_factor(library.get("scalefactors", {}), f"tissue_{key}_scalef")):
            try:
                return TissueImage(to_rgb(pixels, source_name), scale)
            except DataError as error:
                emit_warning(f"{error} It is omitted.")
    return None


def _find_coverage_problem(image: TissueImage, positions: pd.DataFrame) -> str | None:
    """Return a sentence on why the scale of `image` cannot be that of `positions`, or None if it is plausible."""
    pixels = positions[["x", "y"]].dropna().to_numpy(float) * image.scale
    if not len(pixels):
        return None
    height, width = image.pixels.shape[:2]
    fraction = ((pixels >= 0) & (pixels <= [width, height])).all(axis=1).mean()
    subject = f"at {image.scale:g} pixels per unit, "
    if fraction < _MIN_COVERED_FRACTION:
        return f"{subject}only {fraction:.0%} of the spots lie inside the {width} × {height} pixels."
    if len(pixels) > 100 and (span := np.ptp(pixels, axis=0).max()) < min(_MIN_SPAN_PIXELS, width / 4):
        return f"{subject}all spots lie within {span:.2g} pixels."
    return None
