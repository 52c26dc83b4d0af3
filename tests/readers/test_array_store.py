"""Oversized declared shapes are rejected before allocation. The arrays have no stored chunks, so files are small."""

import anndata
import h5py
import numpy as np
import pytest
import zarr

from spatialdeconv.errors import DataError
from support import vendor_writers
from support.vendor_writers import read_dense_counts, read_slide_from, simulate_small_slide, write_input_file

SLIDE = simulate_small_slide()
OVERSIZED_LENGTH = 10**12


def replace_hdf5_array(path, key, shape, dtype):
    with h5py.File(path, "r+") as file:
        del file[key]
        file.create_dataset(key, shape, dtype, chunks=(1,) * len(shape))


@pytest.mark.parametrize(
    ("key", "shape", "dtype"),
    [
        ("barcodes", (OVERSIZED_LENGTH,), "S18"),
        ("barcodes", (36, OVERSIZED_LENGTH), "S18"),
        ("barcodes", (10**7,), "S1000000"),
        ("features/name", (10**7,), "S18"),
        ("indptr", (OVERSIZED_LENGTH,), "int64"),
        ("shape", (OVERSIZED_LENGTH,), "int64"),
    ],
)
def test_oversized_tenx_array_is_rejected(key, shape, dtype, tmp_path):
    path = vendor_writers.write_tenx_hdf5(tmp_path / "a.h5", SLIDE)
    replace_hdf5_array(path, f"matrix/{key}", shape, dtype)
    with pytest.raises(DataError, match=f"a.h5: array 'matrix/{key}' declares shape .* exceeds the limit of"):
        read_dense_counts(read_slide_from(path))


def test_oversized_sparse_row_is_rejected(tmp_path):
    path = vendor_writers.write_tenx_hdf5(tmp_path / "a.h5", SLIDE)
    for key in ("data", "indices"):
        replace_hdf5_array(path, f"matrix/{key}", (OVERSIZED_LENGTH,), "int32")
    with h5py.File(path, "r+") as file:
        del file["matrix/indptr"]
        file["matrix/indptr"] = np.append(np.arange(36), OVERSIZED_LENGTH)
    with pytest.raises(DataError, match="entries exceeds the limit of 1,000,000"):
        read_dense_counts(read_slide_from(path))


@pytest.mark.parametrize("key", ["obsm/spatial", "X/indptr"])
def test_oversized_zarr_array_is_rejected(key, tmp_path):
    root = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    anndata.io.write_elem(root, "/", SLIDE.to_anndata())
    root[key].resize((*root[key].shape[:-1], 10**7))
    with pytest.raises(DataError, match=f"a.zarr: array '{key}' declares shape .* exceeds the limit of"):
        read_dense_counts(read_slide_from(tmp_path / "a.zarr"))


def test_oversized_matrix_market_shape_is_rejected(tmp_path):
    path = vendor_writers.write_tenx_mex(tmp_path, SLIDE)
    write_input_file(path, f"%%MatrixMarket matrix coordinate integer general\n62 {OVERSIZED_LENGTH} 1\n1 1 1\n")
    with pytest.raises(DataError, match="exceeds the limit of 100,000,000"):
        read_slide_from(path)


def test_truncated_zarr_archive_error_includes_path(tmp_path, run_cli):
    path = write_input_file(tmp_path / "slide.zarr.zip", b"PK\x03\x04")
    assert "slide.zarr.zip" in run_cli("check", path, exit_status=1).stderr
