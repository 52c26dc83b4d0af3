"""Results and configs written by earlier releases remain readable and usable as inputs."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from spatialdeconv import api
from spatialdeconv.storage.run_record import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def project_directory(request, tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / f"stored/format-{request.param}", tmp_path / "study")


@pytest.mark.parametrize("step", ["fit", "smooth", "residuals", "sweep"])
def test_stored_tables_match_run_record(project_directory, step):
    result = api.open_result(project_directory / "out" / step)
    for name, entry in result.record["tables"].items():
        table = result.table(name)
        assert (len(table), list(table)) == (entry["rows"], list(entry["columns"]))


def test_smooth_reproduces_stored_result_from_stored_fit(project_directory):
    results, config_path = project_directory / "out", project_directory / "study.yaml"
    plain_map_settings = {"smooth.adaptive_weights": False, "smooth.composition_prior": False}
    options = {"config": config_path, "settings": plain_map_settings, "out": project_directory / "new"}
    actual = api.smooth(results / "fit", results / "graph.parquet", **options)
    expected = api.open_result(results / "smooth")
    np.testing.assert_allclose(actual.matrix("proportions"), expected.matrix("proportions"), atol=1e-3)


def test_residuals_accepts_stored_result(project_directory):
    stored = api.open_result(project_directory / "out/smooth")
    assert len(api.residuals(stored, out=project_directory / "residuals").table("spots")) == 20


def test_report_accepts_stored_results(project_directory):
    assert "L2/3 neuron" in api.report(project_directory / "out").read_text()


def test_export_accepts_stored_result(project_directory):
    stored = api.open_result(project_directory / "out/smooth")
    assert api.export(stored, "seurat", out=project_directory / "seurat.csv").read_text().count("\n") == 21
