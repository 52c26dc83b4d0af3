"""Regions, orthologs, sample sheets and cell IDs through the commands, and validation before the fit."""

import numpy as np
import pandas as pd
import pytest

from spatialdeconv.config.schema import Config
from spatialdeconv.workflows.cohort.sample_sheet import read_sample_configs
from support.vendor_writers import GENE_SYMBOLS, simulate_reference_cells, simulate_small_slide, write_input_file

INPUTS = ("slide.h5ad", "-r", "cells.h5ad")


@pytest.fixture(autouse=True)
def slide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adata = simulate_small_slide().to_anndata()
    adata.obs["zone"] = np.repeat(["inner", "Inner", "outer"], [14, 4, 18])
    write_input_file(tmp_path / "slide.h5ad", adata)
    write_input_file(tmp_path / "cells.h5ad", simulate_reference_cells())
    return adata


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--regions", "absent.csv", "absent.csv"),
        ("--regions", "other.csv", "no name matches"),
        ("--region-column", "zones", "Did you mean 'zone'"),
        ("--atlas", "profiles.csv", "none of the genes"),
        ("--for-genes", "Absent1", "'Absent1' is not a gene"),
    ],
)
def test_run_validates_late_input_before_fit(run_cli, tmp_path, monkeypatch, option, value, message):
    monkeypatch.setattr("spatialdeconv.steps.fit.fit_proportions", lambda *_, **__: pytest.fail("the fit started"))
    write_input_file(tmp_path / "other.csv", "spot,region\na,b\n")
    write_input_file(tmp_path / "profiles.csv", "gene,T\na,2\nb,3\n")
    assert message in run_cli("run", *INPUTS, option, value, "-o", "out", exit_status=1).stderr
    assert not list(tmp_path.glob("out/**/*.parquet"))


def test_run_validates_image_before_fit(run_cli, tmp_path):
    write_input_file(tmp_path / "tissue.png", "not an image")
    output = run_cli("run", *INPUTS, "--image", "tissue.png", "--image-scale", 1, "-o", "out", exit_status=1)
    assert "tissue.png: is not a readable" in output.stderr
    assert not list(tmp_path.glob("out/**/*.parquet"))


@pytest.mark.parametrize("options", [(), ("--regions", "slide.h5ad")])
def test_residuals_read_regions_from_obs(run_cli, options):
    run_cli("fit", *INPUTS, "-o", "fit")
    run_cli("residuals", "fit", "--region-column", "zone", *options, "-o", "residuals")
    assert sorted(pd.read_parquet("residuals/regions.parquet")["region"]) == ["inner", "outer"]


def test_orthologs_reproduce_fit_of_same_species(run_cli, tmp_path):
    cells = simulate_reference_cells()
    cells.var = pd.DataFrame(index=[f"OTHER{index}" for index in range(cells.n_vars)])
    write_input_file(tmp_path / "other.h5ad", cells)
    write_input_file(tmp_path / "pairs.csv", pd.DataFrame({"Gene name": GENE_SYMBOLS, "Human": cells.var_names})[::-1])
    run_cli("fit", *INPUTS, "-o", "same")
    run_cli("fit", "slide.h5ad", "-r", "other.h5ad", "--orthologs", "pairs.csv", "-o", "fit")
    pd.testing.assert_frame_equal(*(pd.read_parquet(f"{name}/proportions.parquet") for name in ("fit", "same")))
    run_cli("residuals", "fit", "-o", "residuals")


def test_xenium_export_replaces_row_numbers_with_cell_ids(run_cli, tmp_path, slide):
    slide.obs = pd.DataFrame({"cell_id": np.arange(1, 37)}, np.arange(36).astype(str))
    write_input_file(tmp_path / "slide.h5ad", slide)
    run_cli("fit", *INPUTS, "-o", "fit")
    run_cli("export", "fit", "--to", "xenium", "-o", "groups.csv")
    assert list(pd.read_csv("groups.csv")["cell_id"]) == list(range(1, 37))


def test_sample_sheet_accepts_header_variants(tmp_path):
    path = write_input_file(tmp_path / "sheet.csv", "Sample ID,File,Bin size,status\nS1,slide.h5ad,8,tumor\n")
    (sample,), _ = read_sample_configs(Config(samples=path))
    assert (sample.name, sample.path.name, sample.bin_size) == ("S1", "slide.h5ad", 8)
    assert sample.annotations == {"status_": "tumor"}
