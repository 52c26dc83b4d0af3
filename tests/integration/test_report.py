"""Content of the report, exclusion of stale results, and replacement of the page."""

import html
import re
import shutil
from xml.etree import ElementTree

import anndata
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from spatialdeconv.cli import invoke
from support.projects import REPOSITORY_ROOT, SAMPLE_DIRECTORY
from support.results import read_run_record

ESTIMATE_SECTIONS = ["map", "composition", "types", "dominant", "uncertainty", "smoothing"]
RESIDUAL_SECTIONS = ["markers", "residuals", "programs", "reference"]


def read_page(directory):
    return (directory / "report.html").read_text(encoding="utf-8")


def list_sections(directory):
    """Return the anchors between the findings and the methods, which every page has."""
    return re.findall('<section id="(.*?)"', read_page(directory))[1:-1]


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    directory, config_path = tmp_path_factory.mktemp("demo"), str(REPOSITORY_ROOT / "configs/demo.yaml")
    assert invoke(["sweep", "-c", config_path, "-o", str(directory / "sweep"), "-q"]) == 0
    assert invoke(["run", "-c", config_path, "-o", str(directory), "-q"]) == 0
    return directory


@pytest.fixture
def demo_copy(demo_directory, tmp_path):
    return shutil.copytree(demo_directory, tmp_path / "out")


def test_demo_report_has_every_section(demo_directory):
    expected = [*ESTIMATE_SECTIONS[:2], "markers", *ESTIMATE_SECTIONS[2:], *RESIDUAL_SECTIONS[1:], "sweep"]
    assert list_sections(demo_directory) == expected
    assert "The reference appears to lack a cell type" in read_page(demo_directory)
    assert "most resembles Fibroblast" in read_page(demo_directory)
    assert "not cell fractions" in read_page(demo_directory)


def test_report_is_self_contained(demo_directory):
    assert all(url.startswith(("data:", "#")) for url in re.findall('(?:src|href)="(.*?)"', read_page(demo_directory)))


def test_sweep_section_counts_variants(demo_directory):
    expected = "Under 7 other λ values, 1 other graph, 2 other references and 2 disabled corrections"
    assert expected in read_page(demo_directory)


def test_sweep_section_shows_retained_contrast_per_graph(demo_directory):
    paths = pd.read_parquet(demo_directory / "sweep/boundary_paths.parquet").query("graph == 'uniform'")
    assert len(paths)
    assert all(f">{fraction:.0%}</td></tr>" in read_page(demo_directory) for fraction in paths["kept"])


def test_smoothed_maps_are_omitted_when_lambda_is_zero(run_cli, demo_copy):
    run_cli("smooth", demo_copy / "fit", "-g", demo_copy / "graph.parquet", "--lambda", 0, "-o", demo_copy / "smooth")
    run_cli("report", demo_copy)
    assert len(list(demo_copy.glob("figures/type_*.png"))) == 6
    assert [path.name for path in demo_copy.glob("figures/error_*.png")] == ["error_independent.png"]


def test_repeated_warnings_are_counted_once(run_cli, tmp_path):
    for name in ("spots", "reference"):
        adata = anndata.read_h5ad(SAMPLE_DIRECTORY / f"{name}.h5ad")
        adata.var_names = [*adata.var_names[:-3], "1-Mar", "2-Mar", "1-Dec"]
        adata.write_h5ad(tmp_path / f"{name}.h5ad")
    run_cli("run", tmp_path / "spots.h5ad", "-r", tmp_path / "reference.h5ad", "--lambda", 0, "-o", tmp_path)
    assert "The steps emitted 2 warnings" in read_page(tmp_path)


def test_maps_have_origin_at_top_left(demo_directory):
    is_dark = np.asarray(Image.open(demo_directory / "figures/mismatch.png").convert("L")) < 100
    assert np.argwhere(is_dark).mean(axis=0) / is_dark.shape == pytest.approx([0.3, 0.7], abs=0.05)


def test_markup_and_control_characters_in_names_are_escaped(run_cli, tmp_path):
    type_name, displayed_name = "<b>L2/3\x0b$x$ & co", r"<b>L2/3\x0b$x$ & co"
    cells = anndata.read_h5ad(SAMPLE_DIRECTORY / "reference.h5ad")
    cells.obs["cell_type"] = cells.obs["cell_type"].cat.rename_categories({"L2/3 neuron": type_name})
    cells.write_h5ad(tmp_path / "r.h5ad")
    slide = anndata.read_h5ad(SAMPLE_DIRECTORY / "spots.h5ad")[:400].copy()
    slide.obs["section"] = np.repeat(["le\x01ft", "<right>"], 200)
    slide.obsm["spatial"][200:] = slide.obsm["spatial"][:200]
    slide.write_h5ad(tmp_path / "s.h5ad")
    run_cli("run", tmp_path / "s.h5ad", "-r", tmp_path / "r.h5ad", "--sample-column", "section", "-o", tmp_path / "out")
    page = read_page(tmp_path / "out")
    assert not re.search("<b>|[\x01\x0b]", page)
    assert f"<h3>{html.escape(displayed_name)}</h3>" in page
    assert "&lt;right&gt;" in page
    roots = [ElementTree.parse(path).getroot() for path in tmp_path.glob("out/figures/*.svg")]
    assert sum(f"{displayed_name}, smoothed" in root.itertext() for root in roots) == 1


@pytest.mark.parametrize(
    ("step", "expected_sections"),
    [("fit", ESTIMATE_SECTIONS), ("smooth", ESTIMATE_SECTIONS), ("residuals", RESIDUAL_SECTIONS), ("sweep", ["sweep"])],
)
def test_report_renders_single_step(run_cli, demo_copy, step, expected_sections):
    for other_step in {"fit", "smooth", "residuals", "sweep"} - {step}:
        shutil.rmtree(demo_copy / other_step)
    run_cli("report", demo_copy)
    assert list_sections(demo_copy) == expected_sections


def test_report_excludes_residuals_when_smoothing_changed(run_cli, demo_copy):
    run_cli("smooth", demo_copy / "fit", "-g", demo_copy / "graph.parquet", "--lambda", 1, "-o", demo_copy / "smooth")
    assert "residuals/ is out of date" in run_cli("report", demo_copy).stderr
    assert "residuals/ is out of date" in read_page(demo_copy)
    assert list_sections(demo_copy) == [*ESTIMATE_SECTIONS, "sweep"]
    assert not (demo_copy / "figures/mismatch.png").exists()


def test_report_excludes_downstream_steps_when_fit_changed(run_cli, demo_copy):
    run_cli("fit", SAMPLE_DIRECTORY / "spots.h5ad", "-r", SAMPLE_DIRECTORY / "atlas.h5ad", "-o", demo_copy / "fit")
    run_cli("report", demo_copy)
    assert all(f"{step}/ is out of date" in read_page(demo_copy) for step in ("smooth", "residuals", "sweep"))


def test_report_renders_single_least_squares_spot(run_cli, tmp_path):
    (tmp_path / "y.tsv").write_text("spot\tg1\tg2\ns\t6.2\t5.6\n")
    (tmp_path / "b.tsv").write_text("gene\tA\tB\ng1\t8\t2\ng2\t2\t8\n")
    run_cli("fit", tmp_path / "y.tsv", "-r", tmp_path / "b.tsv", "--model", "least-squares", "-o", tmp_path / "fit")
    run_cli("residuals", tmp_path / "fit", "-o", tmp_path / "residuals")
    run_cli("report", tmp_path)
    assert "A (55%) and B (45%)" in read_page(tmp_path)
    assert "ordinary least squares" in read_page(tmp_path)


def test_report_is_skipped_when_up_to_date(run_cli, demo_copy):
    run_cli("report", demo_copy)
    run_record = read_run_record(demo_copy / "figures")
    run_cli("report", demo_copy, "--seed", 1)
    assert read_run_record(demo_copy / "figures") == run_record


def test_report_is_rewritten_when_page_is_missing(run_cli, demo_copy):
    run_cli("report", demo_copy)
    expected_page = read_page(demo_copy)
    (demo_copy / "report.html").unlink()
    run_cli("report", demo_copy)
    assert read_page(demo_copy) == expected_page


def test_report_overwrites_modified_page_only_with_force(run_cli, demo_copy):
    modified_page = read_page(demo_copy).replace("<h1>", "<h1>Annotated ")
    (demo_copy / "report.html").write_text(modified_page, encoding="utf-8")
    run_cli("report", demo_copy, exit_status=1)
    assert read_page(demo_copy) == modified_page
    run_cli("report", demo_copy, "--force")
    assert read_page(demo_copy) != modified_page


def test_report_preserves_unmanaged_file(run_cli, demo_directory, tmp_path):
    (tmp_path / "notes.html").write_text("notes")
    run_cli("report", demo_directory, "-o", tmp_path / "notes.html", exit_status=1)
    assert (tmp_path / "notes.html").read_text() == "notes"


def test_figures_directory_is_named_after_page(run_cli, demo_directory, tmp_path):
    run_cli("report", demo_directory, "-o", tmp_path / "other.html")
    assert (tmp_path / "other_figures/graph.svg").is_file()


def test_report_rejects_step_directory(run_cli, demo_directory):
    assert "parent directory" in run_cli("report", demo_directory / "fit", exit_status=1).stderr


def test_report_rejects_directory_without_results(run_cli, tmp_path):
    assert "no complete result" in run_cli("report", tmp_path, exit_status=1).stderr
