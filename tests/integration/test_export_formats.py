"""`export` of results computed from several input layouts."""

import warnings

import anndata
import numpy as np
import pandas as pd
import pytest

from support.vendor_writers import (
    CELL_TYPES,
    SLIDE_WRITERS,
    simulate_reference_cells,
    simulate_small_slide,
    write_input_file,
)

SLIDE = simulate_small_slide()
CSV_TARGETS = ("seurat", "loupe", "xenium")


@pytest.fixture
def run_until_smooth(tmp_path, run_cli):
    """Return a function that runs the pipeline into `out` and returns the smoothed proportions."""

    def run_pipeline(slide_path, reference_cells=None):
        cells = simulate_reference_cells() if reference_cells is None else reference_cells
        reference_path = write_input_file(tmp_path / "atlas.h5ad", cells)
        run_cli("run", slide_path, "-r", reference_path, "--until", "smooth", "--lambda", 1, "-o", tmp_path / "out")
        return pd.read_parquet(tmp_path / "out/smooth/proportions.parquet").set_index("spot")

    return run_pipeline


def read_csv_as_text(path):
    return pd.read_csv(path, keep_default_na=False, dtype=str)


def get_dominant_types(proportions):
    return [CELL_TYPES[index] for index in proportions.to_numpy().argmax(axis=1)]


@pytest.mark.parametrize("layout", ["h5ad", "space_ranger_raw", "zarr"])
def test_h5ad_export_contains_slide_and_result(layout, tmp_path, run_until_smooth, run_cli):
    proportions = run_until_smooth(SLIDE_WRITERS[layout](tmp_path / "slide", SLIDE))
    run_cli("export", tmp_path / "out", "--to", "h5ad", "-o", tmp_path / "copy.h5ad")
    exported = anndata.read_h5ad(tmp_path / "copy.h5ad")
    assert list(exported.obs_names) == SLIDE.spots
    assert tuple(exported.uns["spatialdeconv"]["types"]) == CELL_TYPES
    np.testing.assert_array_equal(exported.X.toarray(), SLIDE.counts)
    np.testing.assert_array_equal(exported.obsm["spatial"], SLIDE.coordinates)
    np.testing.assert_array_equal(exported.obsm["proportions"], proportions)
    np.testing.assert_array_equal(exported.obs["share_L2_3 IT"], proportions["L2/3 IT"])
    assert list(exported.obs["dominant_type"]) == get_dominant_types(proportions)


def test_h5ad_export_preserves_annotations_and_off_tissue_rows(tmp_path, run_until_smooth, run_cli):
    adata = SLIDE.to_anndata()
    adata.obs["in_tissue"] = np.arange(36) > 1
    adata.uns["note"] = "user data"
    proportions = run_until_smooth(write_input_file(tmp_path / "slide.h5ad", adata))
    run_cli("export", tmp_path / "out/smooth", "--to", "h5ad", "-o", tmp_path / "copy.h5ad")
    exported = anndata.read_h5ad(tmp_path / "copy.h5ad")
    assert exported.uns["note"] == "user data"
    assert list(exported.obs["spatialdeconv_status"][:3]) == ["off_tissue", "off_tissue", "ok"]
    np.testing.assert_array_equal(exported.obsm["proportions"], np.vstack([np.full((2, 5), np.nan), proportions]))


def test_h5ad_export_rejects_input_as_output(tmp_path, run_until_smooth, run_cli):
    slide_path = SLIDE_WRITERS["h5ad"](tmp_path, SLIDE)
    run_until_smooth(slide_path)
    original_bytes = slide_path.read_bytes()
    assert "input" in run_cli("export", tmp_path / "out/smooth", "--to", "h5ad", "-o", slide_path, exit_status=2).stderr
    assert slide_path.read_bytes() == original_bytes


def test_csv_exports_match_proportions(tmp_path, run_until_smooth, run_cli):
    proportions = run_until_smooth(SLIDE_WRITERS["h5ad"](tmp_path, SLIDE))
    for target in CSV_TARGETS:
        run_cli("export", tmp_path / "out/smooth", "--to", target, "-o", tmp_path / f"{target}.csv")
    seurat, loupe, xenium = (read_csv_as_text(tmp_path / f"{target}.csv") for target in CSV_TARGETS)
    expected_types = get_dominant_types(proportions)
    assert list(seurat["barcode"]) == list(loupe["Barcode"]) == list(xenium["cell_id"]) == SLIDE.spots
    assert list(seurat["dominant_type"]) == expected_types
    is_ambiguous = pd.read_parquet(tmp_path / "out/smooth/spots.parquet")["ambiguous"]
    expected_labels = [name + " (ambiguous)" * flag for name, flag in zip(expected_types, is_ambiguous, strict=True)]
    assert list(loupe["Dominant type"]) == list(xenium["group"]) == expected_labels
    np.testing.assert_allclose(seurat[list(CELL_TYPES)].astype(float), proportions, rtol=1e-6)
    assert list(loupe["NA"] == "10-25%") == list(proportions["NA"].between(0.1, 0.25))


@pytest.mark.parametrize("target", CSV_TARGETS)
def test_csv_export_escapes_formulas(target, tmp_path, run_until_smooth, run_cli):
    cells = simulate_reference_cells()
    cells.obs["cell_type"] = ["=SUM(1,2)", "+a", "-2+3", "@b", "status"] * 30
    run_until_smooth(SLIDE_WRITERS["h5ad"](tmp_path, SLIDE), cells)
    run_cli("export", tmp_path / "out", "--to", target, "-o", tmp_path / "a.csv")
    table = read_csv_as_text(tmp_path / "a.csv")
    fields = {*table.columns, *table.to_numpy().ravel()}
    assert "'=SUM(1,2)" in fields
    assert not any(field.startswith(tuple("=+-@")) for field in fields)


def test_viewer_export_requires_sample_when_barcodes_repeat(tmp_path, run_until_smooth, run_cli):
    with warnings.catch_warnings(action="ignore"):  # anndata warns about the duplicate obs_names.
        merged = anndata.concat({"a": SLIDE.to_anndata(), "b": SLIDE.to_anndata()}, label="sample")
    run_until_smooth(write_input_file(tmp_path / "merged.h5ad", merged))
    arguments = ("export", tmp_path / "out", "--to", "loupe", "-o", tmp_path / "a.csv")
    assert "--sample" in run_cli(*arguments, exit_status=2).stderr
    run_cli(*arguments, "--sample", "b")
    assert list(read_csv_as_text(tmp_path / "a.csv")["Barcode"]) == SLIDE.spots
    run_cli("export", tmp_path / "out", "--to", "h5ad", "-o", tmp_path / "copy.h5ad")
    with warnings.catch_warnings(action="ignore"):
        assert anndata.read_h5ad(tmp_path / "copy.h5ad").obsm["proportions"].shape == (72, 5)


@pytest.mark.parametrize("template", ["{sample}_{barcode}-1", "{barcode}.1_{sample}", "{barcode}-{sample}"])
def test_viewer_export_restores_vendor_barcodes(template, tmp_path, run_until_smooth, run_cli):
    merged = anndata.concat({"1": SLIDE.to_anndata(), "2": SLIDE.to_anndata()}, index_unique=":")
    merged.obs_names = [template.format(sample=name[-1], barcode=name[:16]) for name in merged.obs_names]
    run_until_smooth(write_input_file(tmp_path / "merged.h5ad", merged))
    arguments = ("export", tmp_path / "out", "-o", tmp_path / "a.csv", "--to")
    run_cli(*arguments, "loupe", exit_status=0 if template == "{barcode}-{sample}" else 2)
    run_cli(*arguments, "loupe", "--sample", "2")
    assert list(read_csv_as_text(tmp_path / "a.csv")["Barcode"]) == SLIDE.spots
    run_cli(*arguments, "seurat")
    assert list(read_csv_as_text(tmp_path / "a.csv")["barcode"]) == list(merged.obs_names)
