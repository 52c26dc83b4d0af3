"""The flat files of CosMx and MERSCOPE: a table of cells × genes, and a table of cell metadata with coordinates."""

import re
from pathlib import Path

from spatialdeconv.datatypes.dataset import InputFormat, RawDataset, ReadOptions
from spatialdeconv.readers.formats.count_table import read_count_table
from spatialdeconv.readers.sidecars import match_entries, parse_prefix

_SUFFIX_PATTERN = r"\.(csv(\.gz)?|parquet)"
COSMX_PATTERN = "exprMat_file" + _SUFFIX_PATTERN
MERSCOPE_PATTERN = r"cell_by_gene[^.]*" + _SUFFIX_PATTERN
# (pattern of the count table, the part of its name that differs in the metadata table, the replacement)
_METADATA_NAMES = (
    (COSMX_PATTERN, "exprMat_file", "metadata_file"),
    (MERSCOPE_PATTERN, "cell_by_gene", "cell_metadata"),
)


def read_flat_file(path: Path, options: ReadOptions, layout: InputFormat) -> RawDataset:
    """Read the count table. Its fields of view share one coordinate system, so they are one sample."""
    dataset = read_count_table(path, options, default_genes_in="columns")
    dataset.metadata["layout"] = layout
    return dataset


def find_cell_metadata(matrix_path: Path) -> Path | None:
    """Find the metadata table that has the prefix and the suffix of a CosMx or MERSCOPE count table."""
    for pattern, matrix_name, metadata_name in _METADATA_NAMES:
        if parse_prefix(matrix_path, pattern) is not None:
            stem = re.sub(f"(?i){_SUFFIX_PATTERN}$", "", re.sub(f"(?i){matrix_name}", metadata_name, matrix_path.name))
            entries = match_entries(matrix_path.parent, re.escape(stem) + _SUFFIX_PATTERN)
            return next((path for path, prefix in entries.items() if not prefix), None)
    return None
