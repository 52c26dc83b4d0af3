"""Output of other tools that is easy to misinterpret."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from spatialdeconv.errors import DataError
from support.vendor_writers import (
    CELL_TYPES,
    GENE_SYMBOLS,
    PROFILES,
    read_dense_counts,
    read_reference_from,
    read_slide_from,
    simulate_reference_cells,
    simulate_small_slide,
    write_input_file,
)

SLIDE = simulate_small_slide()
SIGNATURES = pd.DataFrame(1e4 * PROFILES.T, GENE_SYMBOLS, ["B", "T", "NK", "Mono", "DC"])


def test_seuratdisk_factor_levels_and_raw_genes_are_read(tmp_path):
    adata = simulate_reference_cells()
    expected = read_reference_from(write_input_file(tmp_path / "plain.h5ad", adata))
    adata.raw = adata.copy()
    adata.X = adata.X.log1p()
    with h5py.File(write_input_file(tmp_path / "converted.h5ad", adata), "r+") as file:
        del file["obs/cell_type"], file["raw/var"]
        file["obs/cell_type"] = np.arange(150) % 5
        file["obs/__categories/cell_type"] = list(CELL_TYPES)
        file["obs"].attrs.update({"encoding-version": "0.1.0", "column-order": "cell_type"})
        file["raw/var/_index"] = GENE_SYMBOLS
        file["raw/var"].attrs["_index"] = "_index"
    reference = read_reference_from(tmp_path / "converted.h5ad")
    assert reference.types == CELL_TYPES
    assert list(reference.genes["name"]) == GENE_SYMBOLS
    np.testing.assert_array_equal(reference.means, expected.means)


def test_raw_slot_is_used_when_x_is_empty(tmp_path):
    adata = SLIDE.to_anndata()
    adata.raw = adata.copy()
    adata.X = sp.csr_matrix(adata.shape, dtype=np.float32)
    slide = read_slide_from(write_input_file(tmp_path / "a.h5ad", adata))
    np.testing.assert_array_equal(read_dense_counts(slide), SLIDE.counts)


def test_feature_filter_keeps_untyped_genes_and_drops_antibodies(tmp_path):
    adata = SLIDE.to_anndata()
    adata.var["feature_types"] = pd.Categorical(["GEX"] * 40 + [None] * 15 + ["ADT"] * 5)
    assert list(read_slide_from(write_input_file(tmp_path / "a.h5ad", adata)).genes["name"]) == GENE_SYMBOLS[:55]


def test_unrecognized_obsm_columns_are_rejected(tmp_path):
    adata = SLIDE.to_anndata()
    x, y = SLIDE.coordinates.T
    adata.obsm["spatial"] = pd.DataFrame({"area": 1.0, "across": x, "down": y}, SLIDE.spots)
    with pytest.raises(DataError, match="'area', 'across', 'down'"):
        read_slide_from(write_input_file(tmp_path / "a.h5ad", adata))


def test_array_indices_are_coordinates_when_obsm_is_absent(tmp_path):
    adata = SLIDE.to_anndata()
    del adata.obsm["spatial"]
    adata.obs[["array_col", "array_row"]] = SLIDE.coordinates // 50
    slide = read_slide_from(write_input_file(tmp_path / "a.h5ad", adata))
    np.testing.assert_array_equal(slide.coordinates, SLIDE.coordinates // 50)


def test_seurat_default_identity_of_bins_is_not_sample_column(tmp_path):
    adata = SLIDE.to_anndata()
    adata.obs_names = [f"{x:.0f}_{y:.0f}" for x, y in SLIDE.coordinates]
    adata.obs["orig.ident"] = [name.partition("_")[0] for name in adata.obs_names]
    assert read_slide_from(write_input_file(tmp_path / "a.h5ad", adata)).samples is None


def test_ambiguous_label_columns_are_rejected(tmp_path):
    adata = simulate_reference_cells()
    adata.obs = pd.DataFrame({"CellType": adata.obs["cell_type"], "celltype": ["a", "b"] * 75})
    with pytest.raises(DataError, match=r"'CellType' \(5 labels\), 'celltype' \(2 labels\)"):
        read_reference_from(write_input_file(tmp_path / "a.h5ad", adata))


@pytest.mark.parametrize("extra_column", [{"Entrez": np.arange(60)}, {"length": 1500}, {"Description": "na"}])
def test_gene_metadata_is_excluded_from_types(extra_column, tmp_path):
    path = write_input_file(tmp_path / "a.csv", SIGNATURES.assign(**extra_column))
    assert read_reference_from(path).types == tuple(SIGNATURES)


@pytest.fixture(params=[["gene", "cell_type"], ["cell_type", "gene"]])
def long_table(request):
    return SIGNATURES.stack().rename_axis(["gene", "cell_type"]).reset_index(name="mean")[[*request.param, "mean"]]


def test_long_table_is_rejected(long_table, tmp_path):
    with pytest.raises(DataError, match="long form"):
        read_reference_from(write_input_file(tmp_path / "a.csv", long_table))


def test_marker_list_is_rejected(long_table, tmp_path):
    with pytest.raises(DataError, match="marker genes"):
        read_reference_from(write_input_file(tmp_path / "a.csv", long_table[::7].assign(p_val_adj=0.01)))


def test_r_duplicate_suffixes_are_removed_from_cell_labels(tmp_path):
    header = [name + (f".{index}" if index else "") for index in range(30) for name in SIGNATURES]
    table = pd.DataFrame(simulate_reference_cells().X.toarray().T, GENE_SYMBOLS, header)
    reference = read_reference_from(write_input_file(tmp_path / "a.csv", table))
    assert dict(zip(reference.types, reference.n_cells, strict=True)) == dict.fromkeys(SIGNATURES, 30)


def test_numbered_subtypes_keep_suffixes(tmp_path):
    subtypes = ("B", "B.1", "B.2", "B.3", "T")
    path = write_input_file(tmp_path / "a.csv", SIGNATURES.set_axis(subtypes, axis=1))
    assert read_reference_from(path).types == subtypes


def test_class_column_can_precede_numeric_type_column(tmp_path):
    classes_path = write_input_file(tmp_path / "a.csv", pd.DataFrame({"class": list("aabbb"), "cell_type": CELL_TYPES}))
    reference_path = write_input_file(tmp_path / "a.h5ad", simulate_reference_cells())
    assert read_reference_from(reference_path, classes=classes_path).classes == tuple("aabbb")
