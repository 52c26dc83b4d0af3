"""Options that assign the spots of one file to sections."""

import numpy as np
import pandas as pd

from support.point_patterns import build_lattice, simulate_cells
from support.vendor_writers import read_slide_from, simulate_small_slide, write_input_file


def build_graph_command(directory, points, file_name="spots.csv", **columns):
    table = pd.DataFrame(points, columns=["x", "y"]).assign(**columns).rename(index="s{}".format)
    return "build-graph", write_input_file(directory / file_name, table), "-o", directory / "graph.parquet"


def test_overlap_error_suggests_options_that_resolve_it(tmp_path, run_cli):
    points = np.vstack([build_lattice("square", 12) + shift for shift in (0, 0.3)])
    command = build_graph_command(tmp_path, points, region=np.repeat(["p", "q"], 144))
    message = run_cli(*command, exit_status=1).stderr
    assert "add --sample-column 'region'" in message and "--one-slide" in message
    assert "528 edges" in run_cli(*command, "--sample-column", "region").stderr
    assert "components: 1;" in run_cli(*command, "--one-slide", "-k", 6).stderr


def test_sections_nested_in_samples_require_both_columns(tmp_path, run_cli):
    points = np.vstack([build_lattice("square", 12) + shift for shift in (0, 0.1, 0.4, 0.65)])
    columns = {"animal": np.repeat(["f", "m"], 288), "bregma": np.repeat(["front", "back"] * 2, 144)}
    command = build_graph_command(tmp_path, points, **columns)
    message = run_cli(*command, exit_status=1).stderr
    assert "--sample-column 'bregma'. This is within one sample of the column 'animal'" in message
    assert "1,056 edges" in run_cli(*command, "--sample-column", "animal", "--sample-column", "bregma").stderr


def test_cell_numbers_within_fields_of_view_are_not_sections(tmp_path, run_cli):
    table = pd.DataFrame(simulate_cells(0, 20_000), columns=["x", "y"])
    table["fov"] = table["x"] // 10 * 100 + table["y"] // 10
    table = table.sort_values("fov").assign(number=table.groupby("fov").cumcount()).rename(index="c{}".format)
    run_cli("build-graph", write_input_file(tmp_path / "spots.parquet", table), "-o", tmp_path / "graph.parquet")


def test_one_slide_disables_sample_column_detection(tmp_path):
    adata = simulate_small_slide().to_anndata()
    adata.obs["batch"] = np.arange(36) % 2
    path = write_input_file(tmp_path / "spots.h5ad", adata)
    assert list(read_slide_from(path).samples.categories) == ["0", "1"]
    assert read_slide_from(path, one_slide=True).samples is None


def test_z_coordinate_is_usable_as_sample_column(tmp_path):
    adata = simulate_small_slide().to_anndata()
    adata.obsm["spatial"] = np.column_stack([adata.obsm["spatial"], np.repeat([0, 0.5], 18)])
    slide = read_slide_from(write_input_file(tmp_path / "spots.h5ad", adata), sample_column="z")
    assert list(slide.samples) == ["0"] * 18 + ["0.5"] * 18
    np.testing.assert_array_equal(slide.coordinates, simulate_small_slide().coordinates)
