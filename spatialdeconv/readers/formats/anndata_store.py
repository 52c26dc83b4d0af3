"""AnnData in .h5ad files and Zarr stores.

Importing anndata takes about 0.6 s, so the common element encodings are decoded here and the others by anndata.
"""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.datatypes.dataset import MAX_FEATURES, RawDataset, ReadOptions, validate_matrix_size
from spatialdeconv.datatypes.names import find_name, to_string_index
from spatialdeconv.errors import CorruptFileError
from spatialdeconv.preprocessing import anndata_adapter
from spatialdeconv.preprocessing.anndata_adapter import SPATIAL_KEYS, LazyFrame, MatrixSlot
from spatialdeconv.preprocessing.scale_detection import Scale, detect_scale
from spatialdeconv.readers import array_store
from spatialdeconv.readers.array_store import is_array, open_store, read_names, validate_declared_size
from spatialdeconv.readers.chunked_matrices import StoredDenseSource, StoredSparseSource, StoreOpener, transpose_source

_MAX_PROBE_ROWS = 10_000
_MAX_PROBE_VALUES = 100_000
# The encodings that anndata writes with compat="0.14" list their names separately and number their children.
# (encoding-type, encoding-version) -> (attribute with the names, else array with the names, prefix of the children)
_INDEXED_ENCODINGS = {
    ("dataframe", "0.3.0"): ("df:columns", "columns", "column"),
    ("dict", "0.2.0"): ("dict:keys", "keys", "item"),
}


def read_anndata(path: Path, options: ReadOptions, group: str = "") -> RawDataset:
    """Read the AnnData at `group` of a store. The counts and the `obs` columns stay on disk until they are used."""
    open_root = partial(open_store, path, group)
    files = (path / group if path.is_dir() else path,)
    with open_root() as root:
        if not is_array(root["obs"]):
            return replace(_read_elements(path, open_root, root, options), files=files)
        validate_declared_size(root, (array_store.MAX_ARRAY_BYTES,))
    # Before anndata 0.7, `obs` was a record array. Such files are small, and are loaded completely.
    import anndata

    with warnings.catch_warnings(action="ignore"):
        adata = anndata.read_zarr(path) if path.is_dir() else anndata.read_h5ad(path)
    return replace(anndata_adapter.convert_anndata(adata, options, str(path)), files=files)


def _read_elements(path: Path, open_root: StoreOpener, root: Any, options: ReadOptions) -> RawDataset:
    """Select the count slot, and read the indexes and coordinates that belong to it."""
    keys = {"X": "X", "raw.X": "raw/X"} | {f"layers/{name}": key for name, key in _list_mapping(root, "layers").items()}
    keys = {name: key for name, key in keys.items() if key in root and root[key].attrs.get("encoding-type") != "null"}
    keys = {name: key for name, key in keys.items() if is_array(root[key]) or root[key]["data"].shape[0]} or keys
    slots = {name: _open_slot(path, open_root, root[key], key) for name, key in keys.items()}
    slot_name = anndata_adapter.select_slot(str(path), slots, options)
    n_rows, n_columns = slots[slot_name].shape
    obs = _open_frame(path, open_root, root, "obs", n_rows)
    var = _open_frame(path, open_root, root, "raw/var" if slot_name == "raw.X" else "var", n_columns)
    obsm_keys = _list_mapping(root, "obsm")
    spatial_name = find_name(obsm_keys, *SPATIAL_KEYS)
    spatial = None if spatial_name is None else _read_element(root[obsm_keys[spatial_name]], n_rows)
    is_cellxgene = "schema_version" in _list_mapping(root, "uns")
    return anndata_adapter.build_dataset(str(path), slot_name, slots[slot_name], obs, var, spatial, is_cellxgene)


def _open_slot(path: Path, open_root: StoreOpener, node: Any, key: str) -> MatrixSlot:
    """Wrap the dense, CSR or CSC matrix `node` in a count source."""
    shape = node.shape if is_array(node) else node.attrs.get("shape", node.attrs.get("h5sparse_shape", ()))
    if len(shape) != 2:
        raise CorruptFileError.from_cause(path, f"{key} is not a matrix")
    n_rows, n_columns = shape = int(shape[0]), int(shape[1])
    validate_matrix_size(path, n_rows, n_columns)
    if is_array(node):
        return MatrixSlot(shape, StoredDenseSource(open_root, key))
    if "csc" not in str(node.attrs.get("encoding-type", node.attrs.get("h5sparse_format"))):
        return MatrixSlot(shape, StoredSparseSource(path, open_root, key, shape), partial(_probe_scale, node))
    counts = transpose_source(StoredSparseSource(path, open_root, key, (n_columns, n_rows)), shape)
    # Only complete rows distinguish log-transformed from linear values.
    return MatrixSlot(shape, counts, lambda: None if (scale := _probe_scale(node)) is Scale.LINEAR else scale)


def _probe_scale(node: Any) -> Scale:
    """Classify the values of the first rows (CSR) or columns (CSC) without reading their indices."""
    max_offset = min(node["data"].shape[0], MAX_FEATURES)
    offsets = np.unique(np.clip([0, *node["indptr"][:_MAX_PROBE_ROWS]], 0, max_offset)).astype(np.int64)
    indptr = offsets[: max(2, np.searchsorted(offsets, _MAX_PROBE_VALUES))]
    values = node["data"][: int(indptr[-1])].astype(np.float64)
    return detect_scale(sp.csr_array((values, np.zeros(len(values), np.int64), indptr), shape=(len(indptr) - 1, 1)))


def _open_frame(path: Path, open_root: StoreOpener, root: Any, key: str, n_rows: int) -> LazyFrame:
    """Read the index of the data frame at `key`, and defer reading its columns."""
    group = root[key]
    if (children := _find_indexed_children(group)) is not None:
        index_key = children.pop(int(group.attrs["df:index"]))[1] if "df:index" in group.attrs else None
    elif "_index" in group.attrs:
        index_key = _to_strings(group.attrs["_index"])[0]
        children = [(name, name) for name in _to_strings(group.attrs.get("column-order", []))]
    else:
        raise CorruptFileError.from_cause(path, f"{key} is not a data frame")

    def read_column(child_key: str) -> pd.Series:
        with open_root() as root:
            values = _read_element(root[key][child_key], n_rows)
            # Categoricals before anndata 0.8. SeuratDisk omits the attribute through which anndata finds them.
            if (categories := root[key].get(f"__categories/{child_key}")) is not None:
                values = pd.Categorical.from_codes(np.maximum(values, -1), pd.Index(_read_element(categories, n_rows)))
            return pd.Series(values)

    index = np.arange(n_rows) if index_key is None else _read_element(group[index_key], n_rows)
    index = index if isinstance(index, pd.Index) else to_string_index(pd.Index(index).astype(str))
    return LazyFrame(index, {name: partial(read_column, child_key) for name, child_key in children})


def _list_mapping(root: Any, key: str) -> dict[str, str]:
    """Return the path of each entry of the mapping at `key`, by name."""
    children = _find_indexed_children(root[key]) if key in root else []
    if children is None:
        children = [(name, name) for name in root[key]]
    return {name: f"{key}/{child_key}" for name, child_key in children}


def _find_indexed_children(group: Any) -> list[tuple[str, str]] | None:
    """Return the name and key of each child if `group` has one of _INDEXED_ENCODINGS."""
    encoding = (str(group.attrs.get("encoding-type")), str(group.attrs.get("encoding-version")))
    if encoding not in _INDEXED_ENCODINGS:
        return None
    attribute, array_key, prefix = _INDEXED_ENCODINGS[encoding]
    names = _to_strings(group.attrs[attribute]) if attribute in group.attrs else _read_element(group[array_key], 0)
    return [(name, f"{prefix}_{index}") for index, name in enumerate(names)]


def _to_strings(attribute: Any) -> list[str]:
    """Convert an attribute to a list; R writes a list of one string as a scalar."""
    return np.atleast_1d(attribute).astype(str).tolist()


def _read_element(node: Any, n_rows: int) -> Any:
    """Decode an element that belongs to an axis of length `n_rows`, after validating its declared size."""
    # Lists of categories and of column names can be longer than the axis.
    max_rows = n_rows if is_array(node) and node.ndim > 1 else max(n_rows, MAX_FEATURES)
    validate_declared_size(node, (max_rows, array_store.MAX_COORDINATE_COLUMNS))
    if is_array(node):
        return read_names(node) if node.dtype.kind in "OSUT" and node.ndim == 1 else node[...]
    match node.attrs.get("encoding-type"):
        case "categorical":
            return pd.Categorical.from_codes(node["codes"][...], pd.Index(_read_element(node["categories"], n_rows)))
        case "nullable-string-array":
            return read_names(node["values"]).where(~node["mask"][...], "")
    import anndata.io

    with warnings.catch_warnings(action="ignore"):  # about legacy encodings, on which a user cannot act
        return anndata.io.read_elem(node)
