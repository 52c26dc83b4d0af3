"""Decoding of AnnData stores, compared with the installed anndata in every write profile."""

import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr

from spatialdeconv.datatypes.dataset import ReadOptions, to_labels
from spatialdeconv.errors import DataError
from spatialdeconv.preprocessing.anndata_adapter import convert_anndata
from spatialdeconv.readers.formats.anndata_store import read_anndata
from support.vendor_writers import (
    GENE_IDS,
    GENE_SYMBOLS,
    read_dense_counts,
    read_slide_from,
    simulate_small_slide,
    write_input_file,
)

SLIDE = simulate_small_slide()
LOG_VALUES = np.log1p(SLIDE.counts / SLIDE.counts.sum(axis=1, keepdims=True) * 1e4)


def build_anndata_with_counts_in(slot, matrix_type=sp.csr_matrix):
    adata = SLIDE.to_anndata(matrix_type)
    if slot == "raw.X":
        adata.raw = adata.copy()
    elif slot != "X":
        adata.layers[slot.removeprefix("layers/")] = adata.X.copy()
    if slot != "X":
        adata.X = LOG_VALUES
    return adata


def write_anndata(directory, adata, store_type, compat):
    with warnings.catch_warnings(action="ignore"):
        if store_type == "h5ad":
            adata.write_h5ad(directory / "a.h5ad", compat=compat, convert_strings_to_categoricals=False)
            return directory / "a.h5ad"
        group = zarr.open_group(directory / "a.zarr", mode="w", zarr_format=int(store_type[-1]))
        anndata.io.write_elem(group, "/", adata, compat=compat)
        return directory / "a.zarr"


@pytest.mark.parametrize("compat", anndata.WriteCompat, ids=str)
@pytest.mark.parametrize("store_type", ["h5ad", "zarr2", "zarr3"])
@pytest.mark.parametrize(
    ("slot", "matrix_type"), [("X", sp.csr_matrix), ("raw.X", sp.csc_matrix), ("layers/counts", np.asarray)]
)
def test_stored_elements_match_in_memory_anndata(compat, store_type, slot, matrix_type, tmp_path):
    adata = build_anndata_with_counts_in(slot, matrix_type)
    columns = {
        "categorical": pd.Categorical(["a", None, "NA"]),
        "integer_categorical": pd.Categorical([3, 1, 2]),
        "string": np.array(["α", "b", "c"], object),
        "nullable_string": pd.array(["a", None, "c"], "string"),
        "nullable_integer": pd.array([1, None, 3], "Int32"),
        "nullable_boolean": pd.array([True, None, False], "boolean"),
        "float": np.array([0.5, np.nan, 2]),
        "boolean": np.array([True, False, True]),
    }
    for name, values in columns.items():
        adata.obs[name] = values.take(np.arange(adata.n_obs) % 3)
    adata.obs_names.name = "barcode"
    adata.obsm = {"X_pca": np.zeros((adata.n_obs, 5)), "spatial": SLIDE.coordinates}
    if slot == "raw.X":
        adata.obsm["spatial"] = pd.DataFrame(SLIDE.coordinates[:, ::-1], adata.obs_names, ["y", "x"])
    stored = read_anndata(write_anndata(tmp_path, adata, store_type, compat), ReadOptions(True))
    for dataset in (stored, convert_anndata(adata, ReadOptions(True), "adata")):
        assert dataset.metadata["slot"] == slot
        assert list(dataset.row_names) == SLIDE.spots
        assert dataset.genes.to_dict("list") == {"id": GENE_IDS, "name": GENE_SYMBOLS}
        np.testing.assert_array_equal(read_dense_counts(dataset), SLIDE.counts)
        np.testing.assert_array_equal(dataset.coordinates, SLIDE.coordinates)
        assert list(dataset.annotations) == list(columns)
        for name, read_column in dataset.annotations.items():
            pd.testing.assert_extension_array_equal(to_labels(read_column()), to_labels(adata.obs[name]))


@pytest.mark.parametrize("store_type", ["h5ad", "zarr3"])
def test_indexed_encoding_supports_slash_in_names(store_type, tmp_path):
    adata = build_anndata_with_counts_in("layers/umi/raw")
    adata.obs["slide/section"] = ["a", "b"] * 18
    path = write_anndata(tmp_path, adata, store_type, "0.14")
    slide = read_slide_from(path, layer="umi/raw", sample_column="slide/section")
    np.testing.assert_array_equal(read_dense_counts(slide), SLIDE.counts)
    assert slide.metadata["samples"] == ["a", "b"]


@pytest.mark.parametrize("slot", ["raw.X", "layers/counts", "layers/molecules"])
def test_count_slot_is_selected_when_x_is_log_transformed(slot, tmp_path):
    path = write_input_file(tmp_path / "a.h5ad", build_anndata_with_counts_in(slot))
    assert read_slide_from(path).metadata["slot"] == slot
    assert read_slide_from(path, False).metadata["slot"] == "X"
    np.testing.assert_array_equal(read_dense_counts(read_slide_from(path)), SLIDE.counts)
    with pytest.raises(DataError, match=f"X contains log-transformed.*{slot}"):
        read_slide_from(path, layer="X")


def test_velocity_layer_is_not_selected_automatically(tmp_path):
    with pytest.raises(DataError, match=r"layers/spliced.*--layer"):
        read_slide_from(write_input_file(tmp_path / "a.h5ad", build_anndata_with_counts_in("layers/spliced")))


def test_format_before_anndata_0_7_is_readable(tmp_path):
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        file["X"] = SLIDE.counts
        file["obs"] = np.array([(name,) for name in SLIDE.spots], [("index", "S20")])
        file["var"] = np.array([(name,) for name in GENE_SYMBOLS], [("index", "S20")])
    slide = read_slide_from(tmp_path / "a.h5ad")
    assert list(slide.spots) == SLIDE.spots
    np.testing.assert_array_equal(read_dense_counts(slide), SLIDE.counts)


def test_oversized_matrix_shape_is_rejected(tmp_path):
    path = write_input_file(tmp_path / "a.h5ad", SLIDE.to_anndata())
    with h5py.File(path, "r+") as file:
        file["X"].attrs["shape"] = (10**12, 60)
    with pytest.raises(DataError, match="exceeds the limit"):
        read_slide_from(path)


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        ("obsm/spatial", (36, 10**11)),
        ("obsm/spatial", (10**12, 2)),
        ("obs/_index", (10**12,)),
        ("obs/in_tissue", (10**12,)),
        ("obs/sample/codes", (10**12,)),
        ("obs/sample/categories", (10**12,)),
        ("var/gene_ids", (10**12,)),
    ],
)
def test_oversized_element_is_rejected_before_allocation(key, shape, tmp_path):
    adata = SLIDE.to_anndata()
    adata.obs = adata.obs.assign(in_tissue=1, sample=pd.Categorical(["a", "b"] * 18))
    path = write_input_file(tmp_path / "a.h5ad", adata)
    with h5py.File(path, "r+") as file:
        del file[key]
        file.create_dataset(key, shape, "float64", chunks=True)
    with pytest.raises(DataError, match=f"{key}.*limit"):
        read_slide_from(path)
