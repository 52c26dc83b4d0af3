"""10x Genomics count matrices in HDF5, and the feature filter that MEX shares."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.datatypes import dataset
from spatialdeconv.datatypes.count_source import CountSource, SubsetCountSource
from spatialdeconv.datatypes.dataset import InputFormat, RawDataset, ReadOptions
from spatialdeconv.errors import CorruptFileError, DataError, format_name_list
from spatialdeconv.preprocessing.anndata_adapter import is_deprecated_probe, is_gene_expression
from spatialdeconv.readers.array_store import is_array, open_store, read_array, read_names
from spatialdeconv.readers.chunked_matrices import StoredSparseSource

logger = logging.getLogger(__name__)

# Cell Ranger 3 and later write the first three; Cell Ranger 2 writes the last two.
_FEATURE_KEYS = ("features/id", "features/name", "features/feature_type", "genes", "gene_names")


def read_tenx_hdf5(path: Path, options: ReadOptions) -> RawDataset:
    """Read the barcodes and genes of a 10x HDF5 file. The counts stay on disk."""
    with open_store(path) as root:
        groups = [name for name, node in root.items() if not is_array(node) and "barcodes" in node and "indptr" in node]
        if not groups:
            raise DataError(
                f"{path}: is HDF5 with the keys [{format_name_list(root, 6)}], but neither AnnData nor a 10x matrix. "
                "Pass filtered_feature_bc_matrix.h5, or an .h5ad file."
            )
        key = dataset.select_table(path, groups, options, "genomes")
        group = root[key]
        if "features/filtered_probes" in group or "features/gene_id" in group:
            raise DataError(f"{path}: counts probes, not genes. Pass filtered_feature_bc_matrix.h5 from the same run.")
        n_features, n_barcodes = map(int, read_array(group["shape"], (2, 1)))
        dataset.validate_matrix_size(path, n_barcodes, n_features)
        features = [read_names(group[name], dataset.MAX_FEATURES) for name in _FEATURE_KEYS if name in group]
        barcodes = read_names(group["barcodes"])
        target_indices = _read_target_indices(group.get("features/target_sets", {}))
        is_integer = group["data"].dtype.kind in "iu"
    if {len(column) for column in features} != {n_features} or len(barcodes) != n_barcodes:
        raise CorruptFileError.from_cause(path, f"expected {n_barcodes:,} barcodes and {n_features:,} features")
    # A raw matrix also lists the genes without probes, whose zeros are not measurements. Indices beyond the features
    # are left by programs that subset the matrix, and no longer refer to its rows.
    has_targets = target_indices and max(target_indices) < n_features
    is_targeted = np.isin(np.arange(n_features), target_indices) if has_targets else None
    counts = StoredSparseSource(path, partial(open_store, path), key, (n_barcodes, n_features))
    raw_dataset = build_gene_expression_dataset((path,), InputFormat.TENX_HDF5, barcodes, features, counts, is_targeted)
    return replace(raw_dataset, scale_validated=is_integer)


def _read_target_indices(node: Any) -> list[int]:
    """Return the feature indices of every probe set or panel. A `/` in the name of a set creates a subgroup."""
    if is_array(node):
        return np.ravel(read_array(node, (dataset.MAX_FEATURES,))).astype(np.int64).tolist() if node.shape else []
    return [index for child in node.values() for index in _read_target_indices(child)]


def build_gene_expression_dataset(
    files: tuple[Path, ...],
    layout: InputFormat,
    barcodes: pd.Index,
    features: list[pd.Index],
    counts: CountSource,
    is_targeted: np.ndarray | None = None,
) -> RawDataset:
    """Build a dataset without controls, antibodies and deprecated probes.

    `files` starts with the matrix. `features` contains the IDs and, if available, the symbols and the feature types.
    `is_targeted`, of shape (n_features,), restricts the genes to those of a probe set.
    """
    keep_mask = ~is_deprecated_probe(features[0]) & (True if is_targeted is None else is_targeted)
    if len(features) > 2:
        is_gene = is_gene_expression(features[2])
        if len(is_gene) and not is_gene.any():
            feature_types = format_name_list(features[2].unique())
            raise DataError(f"{files[0]}: has no Gene Expression features, only {feature_types}.")
        keep_mask &= is_gene
    metadata: dict[str, object] = {"layout": layout}
    if n_excluded := int((~keep_mask).sum()):
        counts = SubsetCountSource(counts, column_mask=keep_mask)
        metadata["n_other_features"] = n_excluded
        logger.info("%s: excluded %d features that are not genes, such as controls.", files[0], n_excluded)
    genes = dataset.build_gene_table(*(column[keep_mask] for column in features[:2]))
    return RawDataset(str(files[0]), barcodes, genes, counts, files=files, metadata=metadata)
