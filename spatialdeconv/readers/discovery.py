"""Discovery of the count matrix and its companion files, from any level of a vendor's output directory."""

import re
from contextlib import suppress
from pathlib import Path

from spatialdeconv.config.inputs import SpotsSource
from spatialdeconv.datatypes.dataset import ReadOptions
from spatialdeconv.datatypes.names import find_coordinate_columns
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.readers.array_store import is_zarr_store
from spatialdeconv.readers.formats.flat_files import find_cell_metadata
from spatialdeconv.readers.registry import FILTERED_PATTERN, FORMATS, RAW_PATTERN, InputFile
from spatialdeconv.readers.sidecars import TEXT_SUFFIX_PATTERN, find_sidecar_file, match_entries, parse_prefix
from spatialdeconv.readers.tabular.table import read_header
from spatialdeconv.readers.visium_hd import BIN_NAME_PATTERN, select_bin_size

_MAX_SEARCH_DEPTH = 3
_MAX_SUBDIRECTORIES = 100
_PATTERN_RANKS = {pattern: rank for spec in FORMATS for pattern, rank in spec.patterns.items()}
_MATRIX_PATTERNS = sorted(_PATTERN_RANKS, key=_PATTERN_RANKS.__getitem__)
_SELF_CONTAINED_PATTERNS = {pattern for spec in FORMATS if spec.is_self_contained for pattern in spec.patterns}
_NEVER_MATCHING_PATTERN = "(?!)"
# In order of priority.
_COORDINATE_PATTERNS = (
    r"(aggr_)?tissue_positions\.parquet(\.gz)?",
    r"(aggr_)?tissue_positions" + TEXT_SUFFIX_PATTERN,
    r"(aggr_)?tissue_positions_list" + TEXT_SUFFIX_PATTERN,
    r"cell_segmentations\.geojson(\.gz)?",
    r"(?<![a-z])cells\.parquet(\.gz)?",
    r"(?<![a-z])cells\.csv(\.gz)?",
    r"(BeadLocationsForR|MatchedBeadLocation|bead_locations)" + TEXT_SUFFIX_PATTERN,
    rf"(coords|coordinates)({TEXT_SUFFIX_PATTERN}|\.parquet)",
)


def resolve_matrix_path(path: Path, options: ReadOptions, verbose: bool = True) -> Path:
    """Return the file or Zarr store of the counts, which is `path` or the only count matrix below it."""
    if not path.exists():
        raise DataError(f"{path}: no such file or directory. Check the path.")
    if not path.is_dir() or is_zarr_store(path):
        return path
    root = path.parent if path.name == "spatial" and not _list_matrices(path) else path
    matrices = _search_directory(root, options, _MAX_SEARCH_DEPTH, verbose)
    if len(matrices) > 1:
        names = format_name_list((matrix.relative_to(path.parent) for matrix in matrices), 6)
        raise DataError(f"{path}: contains several count matrices ({names}). Pass one of them.")
    if not matrices:
        names = format_name_list(sorted(entry.name for entry in path.iterdir()), 6) or "0 entries"
        raise DataError(f"{path}: no count matrix found among {names}. Pass a vendor's output directory, or the file.")
    return matrices[0]


def _list_matrices(directory: Path) -> list[Path]:
    """List the entries that match the lowest-ranked pattern with any match."""
    return next((list(entries) for pattern in _MATRIX_PATTERNS if (entries := match_entries(directory, pattern))), [])


def _search_directory(path: Path, options: ReadOptions, max_depth: int, verbose: bool) -> list[Path]:
    """Search recursively for matrices. Only directories outside a known layout count toward `max_depth`."""
    if not path.is_dir() or is_zarr_store(path):
        return [path]
    bin_directories = {
        int(match[1]): entry
        for parent in (path, path / "binned_outputs")
        for entry in match_entries(parent, BIN_NAME_PATTERN.pattern)
        if (match := BIN_NAME_PATTERN.search(entry.name)) and entry.is_dir()
    }
    if (path / "outs").is_dir():
        children = [path / "outs"]
    elif (path / "segmented_outputs").is_dir() and (options.segmented or not bin_directories):
        children = [path / "segmented_outputs"]
    elif bin_directories:
        children = [bin_directories[select_bin_size(path, sorted(bin_directories), options.bin_size, verbose)]]
    elif not (children := _list_matrices(path)) and max_depth:
        children = [entry for entry in match_entries(path, "") if entry.is_dir()][:_MAX_SUBDIRECTORIES]
        max_depth -= 1
    return [matrix for child in children for matrix in _search_directory(child, options, max_depth, verbose)]


def _get_matrix_pattern(path: Path) -> str:
    matches = (pattern for pattern in _MATRIX_PATTERNS if parse_prefix(path, pattern) is not None)
    return next(matches, _NEVER_MATCHING_PATTERN)


def find_coordinates_file(matrix_path: Path) -> Path | None:
    """Find the vendor's coordinate file. A matrix without a recognized name is never joined to adjacent files."""
    if _get_matrix_pattern(matrix_path) in (_NEVER_MATCHING_PATTERN, *_SELF_CONTAINED_PATTERNS):
        return None
    if (path := find_cell_metadata(matrix_path)) is not None:
        return path
    path = _find_vendor_coordinates(matrix_path)
    # Xenium's `cells` is also a common name for annotations, embeddings and references.
    if path is not None and parse_prefix(path, r"cells\.(csv|parquet)(\.gz)?") is not None:
        return path if "cell_feature_matrix" in str(matrix_path) or _has_coordinate_columns(path) else None
    return path


def _has_coordinate_columns(path: Path) -> bool:
    with suppress(DataError):
        return find_coordinate_columns(read_header(path)) is not None
    return False


def _find_vendor_coordinates(matrix_path: Path) -> Path | None:
    is_in_mex_directory = re.search(f"{FILTERED_PATTERN}|{RAW_PATTERN}", matrix_path.parent.name)
    for anchor in (matrix_path, matrix_path.parent) if is_in_mex_directory else (matrix_path,):
        pattern = _get_matrix_pattern(anchor)
        spatial_directories = match_entries(anchor.parent, "spatial")
        directories = [anchor.parent, *(directory for directory, prefix in spatial_directories.items() if not prefix)]
        if path := find_sidecar_file(anchor, pattern, directories, _COORDINATE_PATTERNS):
            return path
        for directory, prefix in spatial_directories.items():
            files = (file for file_pattern in _COORDINATE_PATTERNS for file in match_entries(directory, file_pattern))
            if prefix and prefix == parse_prefix(anchor, pattern) and (path := next(files, None)):
                return path
    return None


def find_labels_file(matrix_path: Path) -> Path | None:
    """Find the table of cell labels in a reference directory such as RCTD's."""
    if (pattern := _get_matrix_pattern(matrix_path)) in _SELF_CONTAINED_PATTERNS:
        return None
    labels_pattern = "(cell_types|meta_?data)" + TEXT_SUFFIX_PATTERN
    return find_sidecar_file(matrix_path, pattern, [matrix_path.parent], [labels_pattern])


def find_type_dictionary(labels_path: Path) -> Path | None:
    """Find the table that names the cluster numbers in RCTD's `meta_data.csv`."""
    path = labels_path.with_name(labels_path.name.replace("meta_data", "cell_type_dict"))
    return path if path != labels_path and path.is_file() else None


def list_input_files(path: Path, spots: SpotsSource | None = None) -> list[Path]:
    """List the files and Zarr stores that reading `path` would open, without reading data or logging.

    Parameters
    ----------
    path
        Any input. If discovery fails, the result is the files found so far; the reader reports the error.
    spots
        The slide's settings, if `path` is the slide.
    """
    options = ReadOptions(True, bin_size=spots.bin_size, segmented=spots.segmented) if spots else ReadOptions(True)
    files: list[Path | None] = [path]
    with suppress(DataError, OSError):
        files = [matrix_path := resolve_matrix_path(path, options, verbose=False)]
        if spots:
            files.append(spots.coordinates or find_coordinates_file(matrix_path))
        elif matrix_path != path:
            files.append(find_labels_file(matrix_path))
        files += [find_type_dictionary(file) for file in files if file is not None]
        for spec in FORMATS:
            if spec.find_companion_files and spec.detect(InputFile(matrix_path, options)):
                files += spec.find_companion_files(matrix_path)
    return [file for file in files if file is not None]
