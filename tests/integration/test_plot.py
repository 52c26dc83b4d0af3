"""The `plot` command and `tools.plot_result`, and images in exports and cohorts."""

import io
import json
import shutil
from typing import get_args
from xml.etree import ElementTree

import anndata
import numpy as np
import pytest
from PIL import Image

from spatialdeconv import api, tools
from spatialdeconv.config.choices import PlotKind
from spatialdeconv.report import plot_maps
from spatialdeconv.report.palettes import PROPORTION_COLORMAP, parse_colors
from support import vendor_writers as writers
from support.projects import SAMPLE_DIRECTORY, write_cohort

TYPE_NAME = "<b>L2/3 $x$ & co"


def read_svg_texts(source):
    return [element.text for element in ElementTree.parse(source).iterfind(".//{*}text")]


@pytest.fixture(scope="module")
def cells():
    cells = anndata.read_h5ad(SAMPLE_DIRECTORY / "atlas.h5ad")
    cells.obs["cell_type"] = cells.obs["cell_type"].cat.rename_categories({"L2/3 neuron": TYPE_NAME})
    return cells


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory, cells):
    directory = tmp_path_factory.mktemp("plot")
    cells.write_h5ad(directory / "atlas.h5ad")
    settings = {"lambda.value": 30, "residuals.regions": SAMPLE_DIRECTORY / "regions.tsv"}
    api.run(SAMPLE_DIRECTORY / "spots.h5ad", directory / "atlas.h5ad", out=directory, settings=settings)
    api.niches(directory / "fit", directory / "graph.parquet", out=directory / "niches")
    api.classify(directory / "fit", out=directory / "classify")
    return directory


@pytest.fixture(scope="module")
def slide():
    return anndata.read_h5ad(SAMPLE_DIRECTORY / "spots.h5ad")


@pytest.fixture(scope="module")
def fit(slide, cells):
    return tools.fit_proportions(slide, tools.summarize_reference(cells))


def read_color_at(figure, x, y):
    figure.savefig(buffer := io.BytesIO(), format="png")
    column, row = figure.axes[0].transData.transform((x, y))
    return np.asarray(Image.open(buffer))[-int(row) - 1, int(column), :3].astype(int)


@pytest.mark.parametrize("kind", get_args(PlotKind))
def test_svg_contains_labels_as_text(run_cli, output_directory, tmp_path, kind):
    expected_texts = {
        "smoothing": f"{TYPE_NAME}, independent", "mismatch": "Mismatch score", "calls": "doublet", "niches": "Niches",
        "regions": "white matter",
    }  # fmt: skip
    type_flags = [] if kind in ("mismatch", "niches", "regions") else ["--type", TYPE_NAME]
    path = tmp_path / "figure.svg"
    assert not run_cli("plot", output_directory, "--kind", kind, *type_flags, "--dpi", 40, "-o", path, "-q").stderr
    assert expected_texts.get(kind, TYPE_NAME) in read_svg_texts(path)
    assert kind == "composition" or {"500 µm", "1 mm"} & set(read_svg_texts(path))


def test_png_has_requested_size(output_directory, tmp_path):
    path = api.plot(output_directory, out=tmp_path / "f.png", kind="dominant", width=127, height=101.6, dpi=50)
    with Image.open(path) as image:
        assert image.size == (250, 200)


def test_pdf_embeds_truetype_text_and_is_reproducible(output_directory, tmp_path):
    contents = [
        api.plot(output_directory, out=tmp_path / "f.pdf", types="Microglia", dpi=40).read_bytes() for _ in "12"
    ]
    assert b"/FontFile2" in contents[0]
    assert contents[0] == contents[1]


def test_step_directory_selects_its_estimate(output_directory, tmp_path):
    shutil.copytree(output_directory / "fit", tmp_path / "renamed")
    directories = output_directory / "fit", tmp_path / "renamed", output_directory
    options = {"out": tmp_path / "f.png", "kind": "dominant", "dpi": 40, "settings": {"image.hide": True}}
    fit_image, renamed_image, smoothed_image = (api.plot(path, **options).read_bytes() for path in directories)
    assert fit_image == renamed_image != smoothed_image


@pytest.mark.parametrize(
    ("arguments", "exit_status", "expected_text"),
    [
        ("--type Astrocyt", 2, "Astrocyte"),
        ("--crop 9000 0 9500 500", 2, "x = 0 to 3950"),
        ("--crop 5 0 1 500", 2, "X_MIN"),
        ("--kind markers --type Astrocyte --gene Astr1", 2, "Astro1"),
        ("--kind composition --by condition", 2, "regions"),
        ("--sample a", 2, "single sample"),
        ("--image he.png", 2, "--image-scale"),
        ("--image missing.png --image-scale 1", 1, "missing.png"),
        ("--width 2000 --dpi 2400", 2, "--dpi"),
    ],
)
def test_invalid_options_write_nothing(run_cli, output_directory, tmp_path, arguments, exit_status, expected_text):
    output = run_cli("plot", output_directory, *arguments.split(), "-o", tmp_path / "f.png", exit_status=exit_status)
    assert expected_text in output.stderr
    assert not list(tmp_path.iterdir())


def test_plot_preserves_unmanaged_file(run_cli, output_directory, tmp_path):
    (path := tmp_path / "f.png").write_text("user data")
    run_cli("plot", output_directory, "--kind", "composition", "-o", path, exit_status=1)
    assert path.read_text() == "user data"


@pytest.mark.parametrize("crop", [None, (1800, 500, 3300, 1300)])
@pytest.mark.parametrize("max_drawn_spots", [0, 10_000], ids=["raster", "vector"])
def test_spots_and_image_share_slide_coordinates(slide, fit, monkeypatch, crop, max_drawn_spots):
    monkeypatch.setattr(plot_maps, "_MAX_DRAWN_SPOTS", max_drawn_spots)
    image = np.zeros((320, 400, 3), np.uint8)
    image[84:90, 277:283] = (255, 0, 0)  # at the center of the scar, which is x = 2800, y = 866
    options = {"types": "Fibroblast", "image": image, "image_scale": 0.1, "image_opacity": 1, "crop": crop, "dpi": 60}
    figure = tools.plot_result(slide, fit, opacity=0, **options)
    assert read_color_at(figure, 2800, 866).tolist() == [255, 0, 0]
    assert figure.axes[0].yaxis_inverted()
    figure = tools.plot_result(slide, fit, **options)
    assert read_color_at(figure, 2800, 866)[1] > 150
    assert np.abs(read_color_at(figure, 1950, 606) - parse_colors(PROPORTION_COLORMAP)[0]).max() < 70


def test_markers_belong_to_selected_type(slide, fit):
    titles = [axes.get_title() for axes in tools.plot_result(slide, fit, kind="markers", types="Microglia").axes]
    assert [title[:5] for title in titles] == ["Micro"] * 4


def test_shared_scale_draws_one_color_bar(slide, fit):
    figure = tools.plot_result(slide, fit, types=["Microglia", "Oligodendrocyte"], shared_scale=True)
    assert len(figure.axes) == 3
    assert figure.axes[-1].get_xlim()[1] >= 80


def test_composition_bars_match_group_means(slide, cells):
    slide = slide.copy()
    slide.obs["half"] = np.where(slide.obsm["spatial"][:, 1] < 1500, "top", "bottom")
    estimate = tools.fit_proportions(slide, tools.summarize_reference(cells))
    figure = tools.plot_result(slide, estimate, kind="composition", region_column="half", types="Oligodendrocyte")
    expected = 100 * estimate.proportions["Oligodendrocyte"].groupby(slide.obs["half"]).mean()
    assert [bar.get_width() for bar in figure.axes[0].containers[0]] == pytest.approx(expected.tolist(), abs=1e-3)


def test_tools_figure_shows_downstream_results_as_text(slide, fit):
    results = tools.compute_residuals(fit), tools.classify_spots(fit), tools.find_niches(fit, tools.build_graph(slide))
    for kind, expected_text in (("mismatch", "Mismatch"), ("calls", "doublet"), ("niches", "Niches")):
        tools.plot_result(slide, fit, *results, kind=kind, dpi=40).savefig(buffer := io.BytesIO(), format="svg")
        assert expected_text in read_svg_texts(io.BytesIO(buffer.getvalue()))


def test_export_carries_space_ranger_image(run_cli, tmp_path):
    writers.write_space_ranger_2_mex(directory := tmp_path / "S1", writers.simulate_small_slide())
    writers.simulate_reference_cells().write_h5ad(tmp_path / "cells.h5ad")
    Image.new("RGB", (100, 120), "red").save(directory / "spatial/tissue_lowres_image.png")
    (directory / "spatial/scalefactors_json.json").write_text(json.dumps({"tissue_lowres_scalef": 0.1}))
    run_cli("fit", directory, "-r", tmp_path / "cells.h5ad", "-o", tmp_path / "fit")
    run_cli("export", tmp_path / "fit", "--to", "h5ad", "-o", tmp_path / "export.h5ad")
    library = anndata.read_h5ad(tmp_path / "export.h5ad").uns["spatial"]["S1"]
    assert library["images"]["hires"].shape == (120, 100, 3)
    assert library["scalefactors"] == {
        "tissue_lowres_scalef": 0.1, "tissue_hires_scalef": 0.1, "spot_diameter_fullres": 50
    }  # fmt: skip


def test_user_image_is_remembered_and_tracked(run_cli, tmp_path):
    Image.new("RGB", (400, 320), "red").save(tmp_path / "he.png")
    inputs = SAMPLE_DIRECTORY / "spots.h5ad", "-r", SAMPLE_DIRECTORY / "atlas.h5ad", "--until", "fit"
    run_cli("run", *inputs, "--image", tmp_path / "he.png", "--image-scale", 0.1, "-o", tmp_path / "out")
    first_page = api.report(tmp_path / "out").read_text()
    Image.new("RGB", (400, 320), "blue").save(tmp_path / "he.png")
    assert api.report(tmp_path / "out").read_text() != first_page
    assert "<h1>simulated_cortex</h1>" in first_page
    assert "image/jpeg" not in api.report(tmp_path / "out", settings={"image.hide": True}).read_text()
    library = anndata.read_h5ad(api.export(tmp_path / "out", "h5ad", out=tmp_path / "export.h5ad")).uns["spatial"]
    assert library["simulated_cortex"]["images"]["hires"][0, 0].tolist() == [0, 0, 255]
    assert library["simulated_cortex"]["scalefactors"]["tissue_hires_scalef"] == 0.1


def test_cohort_has_shared_warnings_titles_figures_and_images(run_cli, tmp_path):
    config_path, directory = write_cohort(tmp_path, 2), tmp_path / "out"
    for name in ("s1", "s2"):
        adata = anndata.read_h5ad(tmp_path / f"{name}.h5ad")
        adata.var_names = [*adata.var_names[:-3], "1-Mar", "2-Mar", "1-Dec"]
        adata.write_h5ad(tmp_path / f"{name}.h5ad")
    assert run_cli("run", "-c", config_path, "-o", directory).stderr.count("1-Mar") == 1
    assert (directory / "index.html").read_text().count("1-Mar") == 1
    assert "1-Mar" in (directory / "s2/fit/run.json").read_text()
    assert "<h1>s2</h1>" in (directory / "s2/report.html").read_text()
    assert {"s1", "s2"} <= set(read_svg_texts(api.plot(directory, out=tmp_path / "bars.svg")))
    api.plot(directory, out=tmp_path / "map.png", sample="s2", kind="dominant", dpi=40)
    assert set(anndata.read_h5ad(api.export(directory, "h5ad", out=tmp_path / "all.h5ad")).uns["spatial"]) == {
        "s1",
        "s2",
    }
