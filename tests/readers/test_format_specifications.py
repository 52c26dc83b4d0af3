"""Flat files, workbooks, named columns, and the rules of vendors' and libraries' specifications."""

import shutil

import anndata.io
import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
import zarr

from spatialdeconv.config.yaml_loader import read_yaml
from spatialdeconv.errors import CorruptFileError, DataError
from spatialdeconv.readers.annotation_tables import read_regions
from spatialdeconv.readers.discovery import list_input_files
from spatialdeconv.readers.tabular.table import read_table
from support import vendor_writers
from support.vendor_writers import (
    CELL_TYPES,
    GENE_IDS,
    GENE_SYMBOLS,
    N_GENES,
    read_dense_counts,
    read_reference_from,
    read_slide_from,
    simulate_reference_cells,
    simulate_small_slide,
    write_input_file,
)

SLIDE = simulate_small_slide()
X, Y = SLIDE.coordinates.T
COUNTS = SLIDE.to_frame().rename_axis("spot")


def assert_equals_slide(slide):
    assert (list(slide.genes["name"]), slide.samples) == (GENE_SYMBOLS, None)
    np.testing.assert_array_equal(read_dense_counts(slide), SLIDE.counts)
    np.testing.assert_array_equal(slide.coordinates, SLIDE.coordinates)


@pytest.mark.parametrize("n_controls", [2, 1100])
def test_cosmx_directory_is_one_slide_without_controls(tmp_path, n_controls):
    keys = pd.DataFrame({"fov": np.repeat([1, 2], 18), "cell_ID": np.tile(np.arange(1, 19), 2)})
    controls = pd.DataFrame(1, keys.index, ["Negative1", *(f"SystemControl{i}" for i in range(1, n_controls))])
    cells = pd.concat([keys, COUNTS.reset_index(drop=True), controls], axis=1)
    write_input_file(tmp_path / "S1_exprMat_file.csv.gz", pd.concat([cells[:1].assign(cell_ID=0), cells]))
    metadata = keys.assign(cell_id="c", CenterX_local_px=1, CenterX_global_px=X, CenterY_global_px=Y)
    write_input_file(tmp_path / "S1_metadata_file.csv", metadata[::-1])
    slide = read_slide_from(tmp_path)
    assert_equals_slide(slide)
    assert (slide.spots[19], slide.metadata["n_other_features"]) == ("2_2", n_controls)


def test_merscope_directory_keeps_long_cell_ids(tmp_path):
    ids = [str(3913247500007100001 + index) for index in range(36)]
    write_input_file(
        tmp_path / "a_cell_by_gene_S1R1.csv", COUNTS.set_axis(pd.Index(ids, name="cell")).assign(**{"Blank-1": 1})
    )
    metadata = pd.DataFrame({"EntityID": ids, "fov": 1, "center_x": X, "center_y": Y})
    write_input_file(tmp_path / "a_cell_metadata_S1R1.csv", metadata[::-1])
    slide = read_slide_from(tmp_path)
    assert_equals_slide(slide)
    assert list(slide.spots) == ids


def write_workbook(path, *sheets):
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_workbook_with_title_matches_slide(tmp_path):
    table = COUNTS.assign(x=X, y=Y).reset_index()
    rows = [["Table S1, counts"], [], list(table), *table.to_numpy().tolist()]
    assert_equals_slide(read_slide_from(write_workbook(tmp_path / "a.xlsx", rows)))


def test_workbook_preserves_text_and_whole_numbers(tmp_path):
    rows = [["spot", "region\nname"], [1, 'a "b", c'], [2.0, "d\te"], [3, None]]
    regions = read_regions(write_workbook(tmp_path / "a.xlsx", rows), "region name", pd.Index(["2", "1", "3"]))
    assert (list(regions[:2]), regions.codes[2]) == (["d\te", 'a "b", c'], -1)


def test_unusable_workbook_is_rejected(tmp_path):
    with pytest.raises(DataError, match="'Sheet1', 'Sheet2'"):
        read_table(write_workbook(tmp_path / "a.xlsx", [["a"], [1]], [["b"], [2]]))
    with pytest.raises(DataError, match="extends to cell XFD5000"):
        read_table(write_workbook(tmp_path / "b.xlsx", [["a"], *[[]] * 4998, {"XFD": 1}]))
    with pytest.raises(CorruptFileError):
        read_table(write_input_file(tmp_path / "c.xlsx", (tmp_path / "a.xlsx").read_bytes()[:500]))


@pytest.mark.parametrize("name", ["cells.csv", "coords.csv"])
def test_adjacent_file_does_not_override_coordinates_of_table(tmp_path, name):
    write_input_file(tmp_path / name, pd.DataFrame({"x": 1, "y": 2}, COUNTS.index))
    assert_equals_slide(read_slide_from(write_input_file(tmp_path / "counts.csv", COUNTS.assign(x=X, y=Y))))


def test_adjacent_embedding_is_not_read_as_coordinates(tmp_path):
    write_input_file(tmp_path / "cells.csv", pd.DataFrame({"UMAP_1": X, "UMAP_2": Y}, COUNTS.index))
    assert read_slide_from(write_input_file(tmp_path / "counts.csv", COUNTS)).coordinates is None


def test_coordinate_columns_apply_to_tables_and_obs(tmp_path):
    columns = pd.DataFrame({"down": Y, "across": X, "x": 0, "y": 0}, COUNTS.index)
    adata = SLIDE.to_anndata()
    adata.obs, adata.obsm["spatial"] = columns, 0 * SLIDE.coordinates
    options = {"coordinate_columns": "across,down"}
    assert_equals_slide(read_slide_from(write_input_file(tmp_path / "a.h5ad", adata), **options))
    assert_equals_slide(read_slide_from(write_input_file(tmp_path / "b.csv", COUNTS.join(columns)), **options))
    options["coordinates"] = write_input_file(tmp_path / "c.csv", columns)
    assert_equals_slide(read_slide_from(write_input_file(tmp_path / "d.csv", COUNTS), **options))


def test_array_positions_in_names_are_coordinates(tmp_path):
    path = write_input_file(tmp_path / "a.tsv", "\tActb\tGfap\n10x12\t1\t2\n9x13\t3\t4\n")
    assert read_slide_from(path).coordinates.tolist() == [[10, 12], [9, 13]]
    selection = write_input_file(tmp_path / "b.tsv", "x\ty\tpixel_x\tpixel_y\n9\t13\t5\t6\n10\t12\t7\t8\n")
    slide = read_slide_from(path, coordinates=selection, coordinate_columns="pixel_x,pixel_y")
    assert slide.coordinates.tolist() == [[7, 8], [5, 6]]


def test_class_column_must_be_constant_within_type(tmp_path):
    with pytest.raises(DataError, match="have 2 values in 'half'"):
        cells = simulate_reference_cells()
        cells.obs["half"] = np.repeat(["a", "b"], 75)
        read_reference_from(write_input_file(tmp_path / "a.h5ad", cells), class_column="half")


def test_rctd_dictionary_names_clusters(tmp_path):
    write_input_file(tmp_path / "dge.csv", ",a,b,c\nActb,1,2,6\nGfap,3,4,0\n")
    write_input_file(tmp_path / "meta_data.csv", "barcode,cluster,nUMI\na,2,4\nb,1,6\nc,1,6\n")
    path = write_input_file(tmp_path / "cell_type_dict.csv", "Cluster,Name\n1,Purkinje\n2,Bergmann\n")
    reference = read_reference_from(tmp_path)
    assert (reference.types, reference.means.tolist()) == (("Bergmann", "Purkinje"), [[1, 4], [3, 2]])
    assert path in list_input_files(tmp_path)


@pytest.mark.parametrize("is_cellxgene", [True, False])
def test_unknown_is_missing_label_only_in_cellxgene(tmp_path, is_cellxgene):
    cells = simulate_reference_cells()
    cells.obs.loc[cells.obs_names[:7], "cell_type"] = "unknown"
    cells.uns.update({"schema_version": "7.1.0"} if is_cellxgene else {})
    types = read_reference_from(write_input_file(tmp_path / "a.h5ad", cells)).types
    assert types == (CELL_TYPES if is_cellxgene else (*CELL_TYPES, "unknown"))


def test_target_sets_restrict_genes(tmp_path):
    vendor_writers.write_tenx_hdf5(path := tmp_path / "raw_feature_bc_matrix.h5", SLIDE)
    names = read_slide_from(path).genes["name"]
    with h5py.File(path, "r+") as file:
        file["matrix/features/target_sets/Probes v1"] = [3, 4]
        file["matrix/features/target_sets/Custom a/b"] = [9]
    slide = read_slide_from(path)
    assert len(slide.genes) == 3 < len(names)
    np.testing.assert_array_equal(read_dense_counts(slide), COUNTS[slide.genes["name"]])


def test_anndata_drops_deprecated_probes_and_keeps_null_feature_types(tmp_path):
    adata = SLIDE.to_anndata()
    adata.var["gene_ids"] = [f"DEPRECATED_{GENE_IDS[0]}", *GENE_IDS[1:]]
    adata.var["feature_types"] = pd.array([None] * 5 + ["Gene Expression"] * (N_GENES - 6) + ["Custom"], "string")
    adata.write_zarr(tmp_path / "a.zarr", convert_strings_to_categoricals=False)
    assert list(read_slide_from(tmp_path / "a.zarr").genes["name"]) == GENE_SYMBOLS[1:-1]


@pytest.mark.parametrize("step", [1, 20])
def test_gem_uses_declared_bin_size(tmp_path, step):
    records = "".join(f"Actb\t{step * index}\t0\t1\n" for index in range(4))
    path = write_input_file(tmp_path / "a.gem", f"#BinSize=20\ngeneID\tx\ty\tMIDCount\n{records}")
    slide = read_slide_from(path)
    assert (slide.metadata["bin_size"], slide.coordinates[:, 0].tolist()) == (20, [9.5, 29.5, 49.5, 69.5])
    assert read_dense_counts(read_slide_from(path, bin_size=40)).tolist() == [[2], [2]]
    with pytest.raises(DataError, match="multiple"):
        read_slide_from(path, bin_size=50)


def test_segmented_selects_cell_table_of_spatialdata(tmp_path):
    tables = zarr.open_group(tmp_path / "a.zarr", mode="w").create_group("tables")
    for name in ("square_008um", "cell_segmentations"):
        anndata.io.write_elem(tables, name, SLIDE.to_anndata())
    assert read_slide_from(tmp_path / "a.zarr", segmented=True).metadata["table"] == "cell_segmentations"


def test_zipped_store_can_have_top_level_directory(tmp_path):
    write_input_file(tmp_path / "a.zarr", SLIDE.to_anndata())
    shutil.make_archive(tmp_path / "b.zarr", "zip", tmp_path, "a.zarr")
    assert_equals_slide(read_slide_from(tmp_path / "b.zarr.zip"))


def test_file_that_is_open_with_default_locking_is_readable(tmp_path):
    with h5py.File(path := write_input_file(tmp_path / "a.h5ad", SLIDE.to_anndata())):
        assert_equals_slide(read_slide_from(path))


def test_config_accepts_no_break_space_as_separator(tmp_path):
    path = write_input_file(tmp_path / "a.yaml", "spots:\n\u00a0 path:\u00a0a\u00a0b.csv\n  layer: X\n")
    assert read_yaml(path)[0] == {"spots": {"path": "a\u00a0b.csv", "layer": "X"}}
