"""Results that a later run has made obsolete are not presented as current."""

import anndata
import pandas as pd
import pytest

from spatialdeconv.runtime.events import collect_events
from support.projects import SAMPLE_DIRECTORY, write_slide
from support.results import read_run_record

ATLAS_PATH = SAMPLE_DIRECTORY / "atlas.h5ad"


@pytest.fixture
def collect_warnings(run_cli):
    def run_command(*arguments):
        with collect_events() as event_log:
            run_cli(*arguments)
        return event_log.warnings

    return run_command


@pytest.fixture
def refit_after(collect_warnings, tmp_path):
    """Return a function that runs up to a step with fibroblasts in the reference, then refits without them."""

    def run_and_refit(until):
        command = ("run", write_slide(tmp_path / "slide.h5ad"), "-o", tmp_path / "out", "--lambda", 3)
        assert collect_warnings(*command, "-r", ATLAS_PATH, "--until", until) == []
        assert collect_warnings(*command, "-r", ATLAS_PATH, "--until", "fit") == []
        return collect_warnings(*command, "-r", SAMPLE_DIRECTORY / "reference.h5ad", "--until", "fit")

    return run_and_refit


def test_partial_rerun_warns_of_stale_later_steps(refit_after, tmp_path):
    warnings = "\n".join(refit_after("residuals"))
    assert "smooth/ is out of date" in warnings
    assert "residuals/ is out of date" in warnings
    assert not (tmp_path / "out/report.html").exists()


def test_partial_rerun_updates_existing_report(refit_after, tmp_path):
    refit_after("report")
    html = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "smooth/ is out of date" in html
    assert "Fibroblast" not in html


def test_export_rejects_stale_smoothing_unless_selected_explicitly(run_cli, collect_warnings, refit_after, tmp_path):
    refit_after("smooth")
    options = ("--to", "seurat", "-o", tmp_path / "types.csv")
    assert "out of date" in run_cli("export", tmp_path / "out", *options, exit_status=1).stderr
    assert "out of date" in collect_warnings("export", tmp_path / "out/smooth", *options)[0]
    assert collect_warnings("export", tmp_path / "out/fit", *options) == []


@pytest.mark.parametrize("change", ["units", "fewer spots", "permuted coordinates"])
def test_smooth_warns_when_graph_is_from_another_slide_with_same_barcodes(run_cli, tmp_path, change):
    slide = anndata.read_h5ad(write_slide(tmp_path / "slide.h5ad"))
    coordinates = pd.DataFrame(slide.obsm["spatial"] * 3.5, slide.obs_names.rename("spot"), ["x", "y"])
    if change == "permuted coordinates":
        coordinates[:] = coordinates.sample(frac=1, random_state=0).to_numpy()
    coordinates[: 100 if change == "fewer spots" else None].to_csv(tmp_path / "coordinates.csv")
    run_cli("build-graph", tmp_path / "coordinates.csv", "-o", tmp_path / "graph.tsv")
    run_cli("fit", tmp_path / "slide.h5ad", "-r", ATLAS_PATH, "-o", tmp_path / "fit")
    run_cli("smooth", tmp_path / "fit", "-g", tmp_path / "graph.tsv", "--lambda", 1, "-o", tmp_path / "smooth")
    warnings = read_run_record(tmp_path / "smooth")["warnings"]
    assert warnings == [] if change == "units" else any("another slide" in warning for warning in warnings)


def test_export_of_exported_slide_drops_previous_types(run_cli, tmp_path):
    slide_path = write_slide(tmp_path / "slide.h5ad")
    for name, has_fibroblasts in (("atlas", True), ("reference", False)):
        run_cli("fit", slide_path, "-r", SAMPLE_DIRECTORY / f"{name}.h5ad", "-o", tmp_path / name)
        slide_path = tmp_path / f"{name}.h5ad"
        run_cli("export", tmp_path / name / "run.json", "--to", "h5ad", "-o", slide_path)
        assert ("share_Fibroblast" in anndata.read_h5ad(slide_path).obs) == has_fibroblasts


def test_residuals_rejects_only_overrides_that_contradict_fit(run_cli, tmp_path):
    slide_path, genes_path = write_slide(tmp_path / "slide.h5ad"), tmp_path / "genes.txt"
    genes_path.write_text("\n".join(anndata.read_h5ad(slide_path).var_names[:5]))
    run_cli("fit", slide_path, "-r", ATLAS_PATH, "-o", tmp_path / "fit")
    command = ("residuals", tmp_path / "fit", "-o", tmp_path / "residuals")
    overrides = {"--label": "other", "--layer": "other", "--exclude-genes": genes_path, "--gene-weights": genes_path}
    for flag, value in overrides.items():
        assert "proportions table" in run_cli(*command, flag, value, exit_status=2).stderr
    run_cli(*command, "--label", "cell_type", "--layer", "X")
    options = ("--exclude-genes", genes_path, "--label", "cell_type", "--layer", "X", "--until", "residuals")
    run_cli("run", slide_path, "-r", ATLAS_PATH, "-o", tmp_path / "out", *options)
