"""Reading a slide in any supported format: file discovery, decoding and preprocessing."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from spatialdeconv.config.inputs import MatrixSource, SpotsSource
from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.datatypes.dataset import InputFormat, RawDataset, ReadOptions
from spatialdeconv.datatypes.names import find_coordinate_columns, find_name
from spatialdeconv.errors import DataError, UsageError
from spatialdeconv.preprocessing.slide import build_slide
from spatialdeconv.readers.coordinates import read_coordinates
from spatialdeconv.readers.discovery import find_coordinates_file, resolve_matrix_path
from spatialdeconv.readers.registry import InputFile, read_dataset
from spatialdeconv.readers.visium_hd import parse_bin_size
from spatialdeconv.runtime.events import emit_warning

_TABLE_FORMATS = (InputFormat.TABLE, InputFormat.COSMX, InputFormat.MERSCOPE)


def read_slide(
    source: SpotsSource, require_counts: bool, get_known_genes: Callable[[], Iterable[str]] = tuple
) -> Slide:
    """Read the names and coordinates of a slide. Its counts stay on disk until they are streamed.

    Parameters
    ----------
    source
        Path and read options.
    require_counts
        Select a matrix of raw counts, and reject other scales.
    get_known_genes
        Returns gene names that determine the orientation of an ambiguous count table.
    """
    if source.path is None:
        raise UsageError("No slide was specified. Pass it as an argument, or set `spots` in the config.")
    settings = source.model_dump(include={"bin_size", "segmented", "coordinate_columns", *MatrixSource.model_fields})
    settings |= {"annotation_columns": source.sample_column, "get_known_genes": get_known_genes}
    options = ReadOptions(require_counts, **settings)
    matrix_path = resolve_matrix_path(source.path, options)
    coordinates_path = source.coordinates
    if coordinates_path is None and not _has_own_coordinates(matrix_path, options):
        coordinates_path = find_coordinates_file(matrix_path)
    coordinate_table = (
        None if coordinates_path is None else read_coordinates(coordinates_path, options.coordinate_columns)
    )
    dataset = read_dataset(matrix_path, replace(options, known_rows=coordinate_table and coordinate_table.row_names))
    _validate_spatial_unit(dataset, source)
    column_names = [*dataset.annotations, *(coordinate_table or dataset).annotations]
    if "raw_feature" in "/".join(matrix_path.parts[-2:]) and find_name(column_names, "in_tissue") is None:
        emit_warning(f"{matrix_path}: is a raw matrix without an `in_tissue` column, so all barcodes are included.")
    slide = replace(build_slide(dataset, source, options, coordinate_table), source_name=str(source.path))
    # A vendor's coordinate table describes a single section, so its columns are released to save memory.
    is_vendor_output = (
        coordinate_table and source.coordinates is None and slide.metadata["layout"] not in _TABLE_FORMATS
    )
    return replace(slide, annotations={}) if is_vendor_output else slide


def _has_own_coordinates(matrix_path: Path, options: ReadOptions) -> bool:
    """Return whether the matrix is a table with columns of coordinates, which no adjacent file overrides."""
    header = InputFile(matrix_path, options).header
    if options.coordinate_columns:
        return all(find_name(header, name) for name in options.coordinate_columns)
    return find_coordinate_columns(header) is not None


def _validate_spatial_unit(dataset: RawDataset, source: SpotsSource) -> None:
    """Record the bin size of `dataset`, and reject `bin_size` or `segmented` if the file does not satisfy it."""
    name = dataset.source_name
    if bin_size := dataset.metadata.get("bin_size") or parse_bin_size(Path(name)):
        dataset.metadata["bin_size"] = bin_size
    if source.bin_size is not None and source.bin_size != bin_size:
        actual = f"bins of size {bin_size}" if bin_size else "no selectable bin size"
        raise DataError(f"{name}: has {actual}. --bin-size requires a Visium HD `outs` directory or a GEM file.")
    if source.segmented and "feature_cell_matrix" not in name and not dataset.metadata.get("segmented"):
        raise DataError(f"{name}: is not segmented. --segmented requires Space Ranger 4 output with cells.")
