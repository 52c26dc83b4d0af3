"""Which files an output may replace, and what remains after a failure."""

import os
import shutil

import anndata
import pandas as pd
import pytest

from spatialdeconv import api
from spatialdeconv.steps import fit as fit_step
from spatialdeconv.storage import manifest
from support.projects import REPOSITORY_ROOT, SAMPLE_DIRECTORY, write_cohort, write_config, write_slide
from support.results import list_files, read_file_contents, read_run_record


@pytest.fixture
def config_path(tmp_path):
    write_slide(tmp_path / "slide.h5ad")
    return write_config(tmp_path, spots="slide.h5ad")


@pytest.fixture
def forbid_fit(monkeypatch):
    """Return a function after which any fit fails the test, to show that validation comes first."""
    return lambda: monkeypatch.setattr(fit_step, "fit_proportions", lambda *_, **__: pytest.fail("the fit started"))


def assert_edit_requires_force(run_cli, path, arguments):
    edited_content = path.read_bytes() + b"edit\n"
    path.write_bytes(edited_content)
    assert f"{path}: " in run_cli(*arguments, exit_status=1).stderr
    assert path.read_bytes() == edited_content
    run_cli(*arguments, "--force")
    assert path.read_bytes() != edited_content


@pytest.mark.parametrize("has_user_files", [False, True])
def test_rerun_removes_only_obsolete_managed_files(run_cli, config_path, tmp_path, has_user_files):
    output = tmp_path / "out"
    run_cli("run", "-c", config_path, "-o", output, "--until", "fit")
    if has_user_files:
        (output / "fit/notes.parquet").write_text("user data")
        (output / "fit/plots").mkdir()
    run_cli("run", "-c", config_path, "-o", output, "--until", "fit", "--format", "tsv")
    assert [name for name in list_files(output) if name.endswith(".parquet")] == ["fit/notes.parquet"] * has_user_files
    assert (output / "fit/plots").is_dir() == has_user_files
    assert (output / "fit/proportions.tsv").exists()


@pytest.mark.parametrize("name", ["fit/spots.parquet", "smooth/run.json", "graph.parquet", "report.html"])
def test_unmanaged_file_is_rejected_before_fit(run_cli, config_path, tmp_path, forbid_fit, name):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text('{"notes": 1}')
    forbid_fit()
    stderr = run_cli("run", "-c", config_path, "-o", tmp_path / "out", exit_status=1).stderr
    assert f"{path}: was not written by" in stderr
    assert read_file_contents(tmp_path / "out") == {name: b'{"notes": 1}'}


@pytest.mark.parametrize("table_format", ["parquet", "tsv"])
def test_edited_run_output_requires_force(run_cli, config_path, tmp_path, table_format):
    output = tmp_path / "out"
    arguments = ("run", "-c", config_path, "-o", output, "--format", table_format)
    run_cli(*arguments)
    tables = [output / f"{name}.{table_format}" for name in ("graph", "fit/genes", "smooth/proportions")]
    for path in (*tables, output / "report.html", min(output.glob("figures/*.svg"))):
        assert_edit_requires_force(run_cli, path, arguments)


def test_edited_cohort_table_requires_force(run_cli, tmp_path):
    arguments = ("run", "-c", write_cohort(tmp_path, 2), "-o", tmp_path / "out", "--until", "fit", "--format", "tsv")
    run_cli(*arguments)
    assert_edit_requires_force(run_cli, tmp_path / "out/composition.tsv", arguments)


def test_edited_table_requires_force_when_run_record_is_missing(run_cli, config_path, tmp_path):
    arguments = ("fit", "-c", config_path, "-o", tmp_path / "fit")
    run_cli(*arguments)
    (tmp_path / "fit/run.json").unlink()
    assert_edit_requires_force(run_cli, tmp_path / "fit/spots.parquet", arguments)


def test_format_change_preserves_edited_graph(run_cli, config_path, tmp_path):
    arguments = ("run", "-c", config_path, "-o", tmp_path / "out", "--until", "fit", "--format")
    run_cli(*arguments, "tsv")
    pd.read_csv(tmp_path / "out/graph.tsv", sep="\t")[:50].to_csv(tmp_path / "out/graph.tsv", sep="\t", index=False)
    run_cli(*arguments, "parquet")
    assert len(pd.read_csv(tmp_path / "out/graph.tsv", sep="\t")) == 50


@pytest.mark.parametrize(
    "name", ["summary.tsv", "summary.parquet", "h5ad.h5ad", "loupe.csv", "xenium.csv", "seurat.tsv"]
)
def test_single_file_is_replaced_only_when_unmodified(run_cli, config_path, tmp_path, name):
    path = tmp_path / name
    if path.stem == "summary":
        arguments = ("build-reference", "-c", config_path, "-o", path)
    else:
        run_cli("fit", "-c", config_path, "-o", tmp_path / "fit")
        arguments = ("export", tmp_path / "fit", "--to", path.stem, "-o", path)
    run_cli(*arguments)
    run_cli(*arguments)
    shutil.copy(path, tmp_path / "original")
    shutil.copy(SAMPLE_DIRECTORY / "regions.tsv", path)
    assert "was not written by" in run_cli(*arguments, exit_status=1).stderr
    shutil.copy(tmp_path / "original", path)
    assert_edit_requires_force(run_cli, path, arguments)


def test_output_of_another_step_is_rejected_despite_force(run_cli, config_path, tmp_path):
    output = tmp_path / "out"
    run_cli("run", "-c", config_path, "-o", output, "--until", "smooth")
    contents = read_file_contents(output)
    for command, name, step in (("fit", "smooth", "smooth"), ("build-reference", "graph.parquet", "build-graph")):
        stderr = run_cli(command, "-c", config_path, "-o", output / name, "--force", exit_status=1).stderr
        assert f"contains the result of `{step}`" in stderr
    assert read_file_contents(output) == contents


def test_result_of_first_release_is_replaced_by_rerun(run_cli, tmp_path):
    study = shutil.copytree(REPOSITORY_ROOT / "tests/stored/format-1", tmp_path / "study")
    run_cli("run", "-c", study / "study.yaml", "-o", study / "out", "--until", "residuals")
    run_cli("sweep", "-c", study / "study.yaml", "-o", study / "out/sweep")
    for step in ("fit", "smooth", "residuals", "sweep"):
        assert read_run_record(study / "out" / step)["folder"] == str(study / "out" / step)


def test_concurrently_committed_result_is_accepted(run_cli, config_path, tmp_path, monkeypatch):
    run_cli("fit", "-c", config_path, "-o", tmp_path / "fit")
    (tmp_path / "out").mkdir()
    find_managed_files = manifest.find_managed_files

    def commit_after_listing(directory):
        managed_files = find_managed_files(directory)
        if (tmp_path / "fit").exists():
            (tmp_path / "fit").rename(tmp_path / "out/fit")
        return managed_files

    monkeypatch.setattr(manifest, "find_managed_files", commit_after_listing)
    run_cli("run", "-c", config_path, "-o", tmp_path / "out", "--until", "fit")
    assert not (tmp_path / "fit").exists()


@pytest.mark.parametrize("content", [None, "{"])
def test_result_is_replaced_when_run_record_is_missing_or_corrupt(run_cli, config_path, tmp_path, content):
    run_cli("fit", "-c", config_path, "-o", tmp_path / "fit")
    (tmp_path / "fit/run.json").unlink()
    if content:
        (tmp_path / "fit/run.json").write_text(content)
    run_cli("fit", "-c", config_path, "-o", tmp_path / "fit")
    assert read_run_record(tmp_path / "fit")["step"] == "fit"


@pytest.mark.parametrize("options", [(), ("--force",)])
def test_input_is_never_overwritten(run_cli, config_path, tmp_path, forbid_fit, options):
    output, coordinates = tmp_path / "out", tmp_path / "xy.tsv"
    run_cli("run", "-c", config_path, "-o", output, "--until", "smooth", "--format", "tsv")
    (tmp_path / "link").symlink_to(output / "fit")
    coordinates.write_text("spot\tx\ty\na\t0\t0\nb\t1\t0\n")
    (tmp_path / "soft.tsv").symlink_to(coordinates)
    os.link(coordinates, tmp_path / "hard.tsv")
    contents = read_file_contents(tmp_path)
    forbid_fit()
    graph = ("-g", output / "graph.tsv")
    for arguments in (
        ("smooth", output / "fit", *graph, "-o", output / "fit"),
        ("smooth", output / "fit", *graph, "-o", tmp_path / "link"),
        ("smooth", output / "smooth/proportions.tsv", *graph, "--lambda", 1, "-o", output / "smooth"),
        ("fit", "-c", config_path, "-r", tmp_path / "link/profiles.tsv", "-o", output / "fit"),
        ("fit", "-c", config_path, "-o", tmp_path / "slide.h5ad"),
        ("run", "-c", config_path, "-r", output / "smooth/spots.tsv", "-o", output),
        *(("build-graph", coordinates, "-o", tmp_path / name) for name in ("xy.tsv", "soft.tsv", "hard.tsv")),
    ):
        assert "is an input" in run_cli(*arguments, *options, exit_status=2).stderr
    assert read_file_contents(tmp_path) == contents


def test_failed_first_run_leaves_no_files(run_cli, config_path, tmp_path):
    files = list_files(tmp_path)
    run_cli("run", "-c", config_path, "--label", "absent", "-o", tmp_path / "new/out", exit_status=1)
    assert list_files(tmp_path) == files


def test_output_below_regular_file_is_rejected(run_cli, config_path):
    assert "cannot be written" in run_cli("fit", "-c", config_path, "-o", config_path / "fit", exit_status=1).stderr


def test_outputs_respect_umask_and_symlinks(run_cli, config_path, tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "out").symlink_to("scratch")
    previous_umask = os.umask(0o007)
    try:
        for _ in range(2):
            run_cli("run", "-c", config_path, "-o", tmp_path / "out", "--until", "smooth", "--force")
    finally:
        os.umask(previous_umask)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in (tmp_path / "scratch").rglob("*")}
    assert modes == {(True, 0o770), (False, 0o660)}


def test_formula_names_are_escaped_in_tsv_and_restored_by_later_steps(run_cli, config_path, tmp_path):
    slide, atlas = (anndata.read_h5ad(tmp_path / name) for name in ("slide.h5ad", "atlas.h5ad"))
    slide.obs_names = [f"@{name}" for name in slide.obs_names]
    atlas.obs["cell_type"] = atlas.obs["cell_type"].cat.rename_categories({"Microglia": "=1+1"})
    slide.write_h5ad(tmp_path / "slide.h5ad")
    atlas.write_h5ad(tmp_path / "atlas.h5ad")
    output = tmp_path / "out"
    run_cli("run", "-c", config_path, "-o", output, "--format", "tsv", "--until", "residuals")
    cells = {
        cell.lstrip('"') for path in output.rglob("*.tsv") for cell in path.read_text().replace("\n", "\t").split("\t")
    }
    assert "'=1+1" in cells
    assert [cell for cell in cells if cell.startswith(("=", "@"))] == []
    table = output / "fit/proportions.tsv"
    run_cli("smooth", table, "-g", output / "graph.tsv", "--lambda", 1, "-o", tmp_path / "smooth")
    for result in map(api.open_result, (output / "smooth", tmp_path / "smooth")):
        assert "=1+1" in result.types()
        assert list(result.spots()) == list(slide.obs_names)
