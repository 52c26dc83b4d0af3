"""The table of matrix formats. Adding a reader takes one module in `formats/` and one entry in `FORMATS`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

import h5py

from spatialdeconv.config.choices import GeneAxis
from spatialdeconv.datatypes.dataset import InputFormat, RawDataset, ReadOptions
from spatialdeconv.errors import DataError
from spatialdeconv.readers import coordinates
from spatialdeconv.readers.array_store import is_zarr_store, open_store
from spatialdeconv.readers.formats import (
    count_table,
    flat_files,
    matrix_market,
    r_file,
    spatialdata_store,
    stereoseq_gem,
    tenx_hdf5,
)
from spatialdeconv.readers.formats.anndata_store import read_anndata
from spatialdeconv.readers.sidecars import TEXT_SUFFIX_PATTERN, parse_prefix
from spatialdeconv.readers.tabular.dialect import open_binary
from spatialdeconv.readers.tabular.table import read_header

FILTERED_PATTERN = r"(filtered_(feature_bc|feature_cell|gene_bc)|cell_feature)_matri(x|ces)"
RAW_PATTERN = r"raw_(feature_bc|feature_cell|gene_bc)_matri(x|ces)"

_UNSUPPORTED_SUFFIXES = {
    (".qs", ".qs2", ".h5seurat"): "is an unsupported R format. Load it in R, and write it with saveRDS.",
    (".gef",): "is a Stereo-seq GEF. Convert it to GEM with SAW or geftools.",
    (".loom",): "is a Loom file. Convert it to .h5ad with anndata.",
    (".cloupe",): "is a Loupe project. Pass the `outs` directory that contains it.",
    (".tar", ".tar.gz", ".tgz", ".zip", ".h5.gz", ".h5ad.gz"): "is a compressed archive. Extract it first.",
}


class Container(Enum):
    """The storage format of a file, which several `InputFormat`s can share."""

    ZARR = auto()
    HDF5 = auto()
    MATRIX_MARKET = auto()
    R_DATA = auto()
    TABLE = auto()


@dataclass(frozen=True)
class InputFile:
    """A file to read, with its options and the cached properties by which its format is detected."""

    path: Path
    options: ReadOptions
    default_genes_in: GeneAxis | None = None

    @cached_property
    def container(self) -> Container:
        """The storage format, detected from the content."""
        return _detect_container(self.path)

    @cached_property
    def header(self) -> list[str]:
        """The column names of a table; empty for other containers."""
        return read_header(self.path) if self.container is Container.TABLE else []

    @property
    def needs_coordinates(self) -> bool:
        """Whether the file is a slide without a separate coordinate table."""
        return self.default_genes_in is None and self.options.known_rows is None

    def has_node(self, name: str) -> bool:
        """Return whether the file is an HDF5 or Zarr store that contains the array or group `name`."""
        if self.container not in (Container.ZARR, Container.HDF5):
            return False
        with open_store(self.path) as root:
            return name in root


@dataclass(frozen=True)
class FormatSpec:
    """How to discover, detect and read one format."""

    name: InputFormat
    # Regular expressions for the end of a file or directory name, with their ranks. In a directory, the lowest wins.
    patterns: Mapping[str, int]
    detect: Callable[[InputFile], bool]
    read: Callable[[InputFile], RawDataset]
    find_companion_files: Callable[[Path], Sequence[Path]] | None = None  # other files that `read` opens
    is_self_contained: bool = False  # if True, adjacent coordinate and label tables are ignored


# In order of detection.
FORMATS = (
    FormatSpec(
        InputFormat.ANNDATA,
        {r"\.h5ad": 70},
        detect=lambda file: file.has_node("obs"),
        read=lambda file: read_anndata(file.path, file.options),
        is_self_contained=True,
    ),
    FormatSpec(
        InputFormat.SPATIALDATA,
        {r"\.zarr(\.zip)?": 90},
        detect=lambda file: file.container is Container.ZARR,
        read=lambda file: spatialdata_store.read_spatialdata(file.path, file.options, file.needs_coordinates),
        is_self_contained=True,
    ),
    FormatSpec(
        InputFormat.TENX_HDF5,
        {FILTERED_PATTERN + r"(_h5)?\.h5": 10, RAW_PATTERN + r"(_h5)?\.h5": 40, r"\.h5": 100},
        detect=lambda file: file.container is Container.HDF5,
        read=lambda file: tenx_hdf5.read_tenx_hdf5(file.path, file.options),
    ),
    FormatSpec(
        InputFormat.MATRIX_MARKET,
        {FILTERED_PATTERN: 20, matrix_market.FILE_PATTERN: 30, RAW_PATTERN: 50},
        detect=lambda file: file.container is Container.MATRIX_MARKET,
        read=lambda file: matrix_market.read_matrix_market(file.path),
        find_companion_files=matrix_market.find_name_files,
    ),
    FormatSpec(
        InputFormat.SEURAT,  # and the other R objects, which are distinguished after parsing
        {r"\.(rds|rda|rdata)(\.gz)?": 120},
        detect=lambda file: file.container is Container.R_DATA,
        read=lambda file: r_file.read_r_file(file.path, file.options),
        is_self_contained=True,
    ),
    FormatSpec(
        InputFormat.STEREOSEQ_GEM,
        {r"\.gem(\.gz)?": 80},
        detect=lambda file: stereoseq_gem.is_gem_header(file.header),
        read=lambda file: stereoseq_gem.read_gem(file.path, file.header, file.options.bin_size),
        is_self_contained=True,
    ),
    FormatSpec(
        InputFormat.COSMX,
        {flat_files.COSMX_PATTERN: 55},
        detect=lambda file: parse_prefix(file.path, flat_files.COSMX_PATTERN) is not None,
        read=lambda file: flat_files.read_flat_file(file.path, file.options, InputFormat.COSMX),
    ),
    FormatSpec(
        InputFormat.MERSCOPE,
        {flat_files.MERSCOPE_PATTERN: 56},
        detect=lambda file: parse_prefix(file.path, flat_files.MERSCOPE_PATTERN) is not None,
        read=lambda file: flat_files.read_flat_file(file.path, file.options, InputFormat.MERSCOPE),
    ),
    FormatSpec(
        InputFormat.COORDINATES,
        {},
        detect=lambda file: file.needs_coordinates and coordinates.is_coordinate_header(file.header, file.options),
        read=lambda file: coordinates.read_coordinates(file.path, file.options.coordinate_columns),
    ),
    FormatSpec(
        InputFormat.TABLE,
        {
            f"(MappedDGEForR|digital_expression){TEXT_SUFFIX_PATTERN}": 60,
            rf"(counts|dge)({TEXT_SUFFIX_PATTERN}|\.parquet)": 110,
        },
        detect=lambda file: file.container is Container.TABLE,
        read=lambda file: count_table.read_count_table(file.path, file.options, file.default_genes_in),
    ),
)


def read_dataset(path: Path, options: ReadOptions, default_genes_in: GeneAxis | None = None) -> RawDataset:
    """Read a matrix with the first entry of `FORMATS` that detects it.

    Parameters
    ----------
    path
        File or Zarr store, as returned by `resolve_matrix_path`.
    options
        Settings and context of this input.
    default_genes_in
        Orientation of an ambiguous table. None, for a slide, makes an ambiguous table an error.
    """
    file = InputFile(path, options, default_genes_in)
    dataset = next(spec for spec in FORMATS if spec.detect(file)).read(file)
    if options.layer is not None and "slot" not in dataset.metadata:
        raise DataError(f"{path}: is not AnnData and has no slot {options.layer!r}. Omit {options.flag_prefix}layer.")
    return dataset


def is_table_file(path: Path) -> bool:
    """Return whether `path` is delimited text, Parquet or a workbook. Known unsupported formats raise `DataError`."""
    return _detect_container(path) is Container.TABLE


def _detect_container(path: Path) -> Container:
    if is_zarr_store(path):
        return Container.ZARR
    if r_file.is_r_file(path):
        return Container.R_DATA
    for suffixes, message in _UNSUPPORTED_SUFFIXES.items():
        if path.name.lower().endswith(suffixes):
            raise DataError(f"{path}: {message}")
    if h5py.is_hdf5(path):
        return Container.HDF5
    if path.suffix.lower() in (".h5", ".h5ad"):
        defect = "has no HDF5 signature" if path.stat().st_size else "is empty"
        raise DataError(f"{path}: {defect}. Copy or download it again.")
    with open_binary(path) as stream:
        return Container.MATRIX_MARKET if stream.read(14).lower() == b"%%matrixmarket" else Container.TABLE
