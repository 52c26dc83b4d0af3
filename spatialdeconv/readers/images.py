"""Tissue images and scale factors, from a Space Ranger directory, AnnData's uns["spatial"], or an image file."""

import gzip
import io
import json
import re
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from spatialdeconv.datatypes.map_data import SpatialLibraries, TissueImage
from spatialdeconv.errors import DataError
from spatialdeconv.preprocessing.images import IMAGE_KEYS, to_rgb
from spatialdeconv.readers.array_store import is_array, is_zarr_store, open_store, read_array
from spatialdeconv.readers.sidecars import match_entries, parse_prefix

_MAX_SIDE_PIXELS = 8192  # larger image files are reduced when they are read
_IMAGE_FORMATS = ("PNG", "JPEG", "TIFF")
_POSITIONS_PATTERN = r"(aggr_)?tissue_positions.*|cell_segmentations\.geojson.*"
_SCALE_FACTORS_PATTERN = r"scalefactors_json\.json(\.gz)?"
# Vendors and tutorials use these names for every slide.
GENERIC_NAME_PATTERN = re.compile(
    r"outs|spatial|(binned|segmented)_outputs|square_\d+um|((filtered|raw|cell)_feature_\w*)?matrix|spots|counts|"
    r"a?data|slide|library(_id)?|",
    re.IGNORECASE,
)
_FILE_SUFFIX_PATTERN = re.compile(r"(\.(h5ad|h5|zarr|zip|gz|csv|tsv|txt|mtx|gem|gef|parquet|rds))+$", re.IGNORECASE)


def derive_slide_name(path: Path) -> str:
    """Return the last component of `path`, without its extension, that is not a generic name such as `outs`."""
    names = [_FILE_SUFFIX_PATTERN.sub("", part) for part in reversed(path.parts[1:] or path.parts)]
    return next((name for name in names if not GENERIC_NAME_PATTERN.fullmatch(name)), path.name)


def read_image(path: Path, scale: float, max_side: int | None = _MAX_SIDE_PIXELS) -> TissueImage:
    """Read an image with `scale` pixels per coordinate unit. EXIF orientation is ignored, as in Space Ranger."""
    from PIL import Image

    if not path.is_file():
        raise DataError(f"{path}: no such image file. Check the path.")
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # Pillow warns at half of its size limit
            Image.open(
                io.BytesIO(_read_bytes(path)) if path.suffix == ".gz" else path, formats=_IMAGE_FORMATS
            ) as image,
        ):
            is_high_depth = image.mode.startswith(("I", "F"))
            rgb = Image.fromarray(to_rgb(np.asarray(image), str(path))) if is_high_depth else image.convert("RGB")
    except Image.DecompressionBombError as error:
        raise DataError(f"{path}: is too large ({error}) Downsample it, and reduce --image-scale to match.") from error
    except (OSError, ValueError, EOFError, SyntaxError, zlib.error) as error:
        raise DataError(f"{path}: is not a readable PNG, JPEG or TIFF image. Convert or export it again.") from error
    factor = -(-max(rgb.size) // max_side) if max_side else 1
    return TissueImage(np.asarray(rgb.reduce(factor)), scale / factor)


def read_libraries(slide_files: Sequence[Path], library_id: str) -> tuple[SpatialLibraries, list[Path]]:
    """Read the images and scale factors that belong to a slide.

    Parameters
    ----------
    slide_files
        The files from which the slide was read, starting with the matrix.
    library_id
        The key for a Space Ranger directory, which does not name its library.

    Returns
    -------
    The content of uns["spatial"], and the files that were read in addition to `slide_files`.
    """
    matrix_path = slide_files[0]
    if matrix_path.suffix.lower() == ".h5ad" or is_zarr_store(matrix_path):
        return _read_anndata_libraries(matrix_path), []
    libraries, files = {}, list[Path]()
    for path in slide_files[1:]:
        if (prefix := parse_prefix(path, _POSITIONS_PATTERN)) is None:
            continue
        directories = {library_id: [path.parent, path.parent / "spatial"]}
        if "aggr_" in path.name:  # the barcode suffix -N is the Nth row of aggregation.csv
            entries = match_entries(path.parent / "spatial", "")
            directories = {entry.name: [entry] for entry in entries if entry.is_dir()}
        for name, candidates in directories.items():
            if library := _read_space_ranger_library(candidates, prefix, files):
                libraries[name] = library
    return libraries, files


def _read_bytes(path: Path) -> bytes:
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def _read_space_ranger_library(directories: list[Path], prefix: str, files: list[Path]) -> dict[str, Any] | None:
    """Read the files that have the `prefix` of the positions file, and append their paths to `files`."""

    def find_file(pattern: str, roots: list[Path]) -> Path | None:
        entries = (item for root in roots for item in match_entries(root, pattern).items())
        return next((path for path, file_prefix in entries if file_prefix == prefix and path.is_file()), None)

    if (factors_path := find_file(_SCALE_FACTORS_PATTERN, directories)) is None:
        return None
    try:
        factors = json.loads(_read_bytes(factors_path))
        factors = {key: value for key, value in factors.items() if isinstance(value, int | float)}
    except (OSError, ValueError, EOFError, AttributeError, zlib.error) as error:
        raise DataError(f"{factors_path}: is not a JSON object of scale factors. Download it again.") from error
    files.append(factors_path)
    # Visium HD stores its images in outs/spatial; the links to them in each bin's directory are often lost.
    parents = factors_path.parents[1:3]
    roots = [path.parent / "spatial" for path in parents if path.name in ("binned_outputs", "segmented_outputs")]
    images = {}
    for key in IMAGE_KEYS:
        if path := find_file(rf"tissue_{key}_image\.(png|jpe?g)(\.gz)?", directories + roots):
            images[key] = read_image(path, 1, max_side=None).pixels
            files.append(path)
    return {"images": images, "scalefactors": factors}


def _read_anndata_libraries(path: Path) -> SpatialLibraries:
    """Read the best image and the numeric scale factors of each library. Other content of uns is ignored."""

    def list_children(group: Any, *keys: str) -> dict[str, Any]:
        for key in keys:
            if is_array(group) or key not in group:
                return {}
            group = group[key]
        return {} if is_array(group) else {name: group[name] for name in group}

    libraries = {}
    with open_store(path) as root:
        for name, library in list_children(root, "uns", "spatial").items():
            factors = {
                key: read_array(node).item()
                for key, node in list_children(library, "scalefactors").items()
                if is_array(node) and node.size == 1 and node.dtype.kind in "iuf"
            }
            nodes = list_children(library, "images")
            keys = [key for key in IMAGE_KEYS if is_array(nodes.get(key)) and f"tissue_{key}_scalef" in factors]
            if factors:
                libraries[name] = {"images": {key: read_array(nodes[key]) for key in keys[:1]}, "scalefactors": factors}
    return libraries
