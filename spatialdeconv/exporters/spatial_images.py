"""The element uns["spatial"] of an exported slide, in the form that scanpy's and squidpy's plots read."""

from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.config.figures import ImageSettings
from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.datatypes.map_data import SpatialLibraries
from spatialdeconv.errors import DataError
from spatialdeconv.preprocessing.images import build_background
from spatialdeconv.readers.images import derive_slide_name, read_image, read_libraries
from spatialdeconv.runtime.events import emit_warning

_MAX_SPACING_QUERIES = 1000


def collect_libraries(slide: Slide, settings: ImageSettings, sample_name: str = "") -> dict[str, dict[str, Any]]:
    """Read the images of `slide`, and complete their keys. `sample_name` becomes the ID of a single library."""
    if settings.hide or slide.coordinates is None:
        return {}
    name = derive_slide_name(slide.files[0])
    try:
        libraries = {key: dict(library) for key, library in read_libraries(slide.files, name)[0].items()}
    except DataError as error:
        emit_warning(f"{error} The slide's image is omitted.")
        libraries = {}
    if settings.path and settings.scale:
        image = read_image(settings.path, settings.scale)
        positions = pd.DataFrame(slide.coordinates, columns=["x", "y"])
        positions = positions if slide.samples is None else positions.assign(sample=slide.samples)
        build_background({}, positions, settings, slide.source_name, image)  # validates the scale and the sample count
        name = next(iter(libraries), name)
        factors = libraries.get(name, {}).get("scalefactors", {}) | {"tissue_hires_scalef": image.scale}
        libraries = {name: {"images": {"hires": image.pixels}, "scalefactors": factors}}
    for library in libraries.values():
        images, factors = library["images"], library["scalefactors"]
        if "hires" not in images and "lowres" in images and "tissue_lowres_scalef" in factors:  # squidpy's default key
            images["hires"], factors["tissue_hires_scalef"] = images["lowres"], factors["tissue_lowres_scalef"]
        if "spot_diameter_fullres" not in factors:
            factors["spot_diameter_fullres"] = _estimate_spot_diameter(slide.coordinates)
        if settings.microns_per_unit:
            factors["microns_per_pixel"] = settings.microns_per_unit
    return {sample_name: library} if sample_name and len(libraries) == 1 else libraries


def write_libraries(file: Any, libraries: SpatialLibraries) -> None:
    """Add `libraries` to the open AnnData `file`. Other images and metadata of a copied slide are preserved."""
    import anndata.io

    for name, library in libraries.items():
        for section, entries in library.items():
            group = file
            for key in ("uns", "spatial", name.replace("/", "_"), section):
                if key not in group:
                    anndata.io.write_elem(group, key, {})
                group = group[key]
            for key, value in entries.items():
                if key not in group or not np.array_equal(group[key][()], value):
                    anndata.io.write_elem(group, key, value)


def _estimate_spot_diameter(coordinates: np.ndarray) -> float:
    """Return the median distance to the nearest neighbor, at which spots touch."""
    from scipy.spatial import KDTree

    points = coordinates[~np.isnan(coordinates[:, 0])]
    distances = KDTree(points).query(points[:: len(points) // _MAX_SPACING_QUERIES + 1], k=2)[0][:, 1]
    distances = distances[np.isfinite(distances) & (distances > 0)]
    return float(np.median(distances)) if len(distances) else 1.0
