"""A step is skipped if and only if it is up to date."""

import json
import os
import shutil
from contextlib import contextmanager

import anndata
import h5py
import pandas as pd
import pytest
import scipy.io

from spatialdeconv.config.schema import Config
from spatialdeconv.pipeline import cache_key, input_cache, provenance
from spatialdeconv.pipeline.step_spec import ALL_SECTIONS
from spatialdeconv.steps.fit import FIT_STEP
from spatialdeconv.steps.residuals import RESIDUALS_STEP
from spatialdeconv.steps.smooth import SMOOTH_STEP
from spatialdeconv.storage import checksums
from spatialdeconv.storage.atomic import stage_directory
from spatialdeconv.storage.managed_file import is_unmodified_output
from support.projects import SAMPLE_DIRECTORY, write_config, write_slide
from support.results import read_run_record

ALL_STEPS = {"graph", "fit", "smooth"}
GRAPHS = {"layered": {"weights": [{"rule": "regions", "table": "regions.tsv", "column": "layer"}]}}


class Project:
    def __init__(self, run_cli, directory):
        self.run_cli = run_cli
        self.directory = directory
        self.config_path = directory / "study.yaml"
        self.output = directory / "out"

    def write_config(self, **settings):
        defaults = {"spots": "slide.h5ad", "graphs": GRAPHS, "genes": {"exclude": "exclude.txt"}}
        write_config(self.directory, **defaults | settings)

    def list_output_inodes(self):
        paths = [*self.output.glob("*/run.json"), *self.output.glob("graph.parquet"), *self.output.glob("graph.tsv")]
        return {(path.stem if path.stem == "graph" else path.parent.name, path.stat().st_ino) for path in paths}

    def run_command(self, *arguments):
        """Return the names of the outputs that were rewritten."""
        previous_inodes = self.list_output_inodes()
        self.run_cli(*arguments)
        return {name for name, _ in self.list_output_inodes() - previous_inodes}

    def run_pipeline(self, *options, until="smooth"):
        return self.run_command("run", "-c", self.config_path, "-o", self.output, "--until", until, *options)

    def extend_gene_list(self):
        with (self.directory / "exclude.txt").open("a") as file:
            file.write("another\n")


@pytest.fixture
def project(run_cli, tmp_path):
    (directory := tmp_path / "project").mkdir()
    genes = anndata.read_h5ad(write_slide(directory / "slide.h5ad")).var_names
    (directory / "exclude.txt").write_text(f"{genes[0]}\n{genes[1]}\n")
    shutil.copy(SAMPLE_DIRECTORY / "regions.tsv", directory)
    project = Project(run_cli, directory)
    project.write_config()
    assert project.run_pipeline() == ALL_STEPS
    return project


def test_skipped_steps_read_no_inputs(project, monkeypatch):
    monkeypatch.setattr(input_cache, "read_slide", None)
    monkeypatch.setattr(input_cache, "read_reference", None)
    assert project.run_pipeline("--threads", 1) == set()


def test_skipped_steps_update_mtime_of_make_targets(project):
    for path in project.directory.rglob("*"):
        os.utime(path, (1, 1))
    assert project.run_pipeline() == set()
    touched_paths = {path for path in project.output.rglob("*.*") if path.stat().st_mtime > 1}
    assert touched_paths == {project.output / name for name in ("graph.parquet", "fit/run.json", "smooth/run.json")}


def test_force_reruns_all_steps(project):
    assert project.run_pipeline("--force") == ALL_STEPS


def test_single_commands_share_cache_keys_with_run(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    for step, arguments in {
        "graph": ("build-graph", "-c", "study.yaml", "-o", "out/graph.parquet"),
        "fit": ("fit", "slide.h5ad", "-r", "atlas.h5ad", "--exclude-genes", "exclude.txt", "-o", "out/fit"),
        "smooth": ("smooth", "out/fit", "-g", "out/graph.parquet", "--lambda", 3, "-o", "out/smooth"),
    }.items():
        assert project.run_command(*arguments) == set()
        assert project.run_command(*arguments, "--force") == {step}
        project.run_pipeline()


def test_changed_setting_reruns_only_dependent_steps(project):
    assert project.run_pipeline("--lambda", 5) == {"smooth"}
    assert project.run_pipeline("--lambda", 5, "--neighbors", "knn") == {"graph", "smooth"}
    project.run_pipeline()
    assert project.run_pipeline("--no-platform-factors") == {"fit", "smooth"}
    assert project.run_pipeline("--seed", 1) == ALL_STEPS
    assert project.run_pipeline("--seed", 1, "--format", "tsv") == ALL_STEPS
    assert project.run_pipeline("--seed", 1, "--format", "tsv") == set()


def test_cache_key_includes_only_first_reference(project):
    variant = {"base": "atlas", "drop": ["Microglia"]}
    project.write_config(references={"atlas": "atlas.h5ad", "variant": variant})
    assert project.run_pipeline() == set()
    project.write_config(references={"variant": variant, "atlas": "atlas.h5ad"})
    assert project.run_pipeline() == {"fit", "smooth"}


def test_changed_input_reruns_only_dependent_steps(project):
    regions_path = project.directory / "regions.tsv"
    stat = regions_path.stat()
    regions_path.write_text(regions_path.read_text().replace("\t", "\tX", 5).replace("\tX", "\t", 1)[: stat.st_size])
    os.utime(regions_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert project.run_pipeline() == {"graph", "smooth"}
    project.extend_gene_list()
    assert project.run_pipeline() == {"fit", "smooth"}
    shutil.copy(SAMPLE_DIRECTORY / "reference.h5ad", project.directory / "atlas.h5ad")
    assert project.run_pipeline() == {"fit", "smooth"}
    write_slide(project.directory / "slide.h5ad", slice(0, 150))
    assert project.run_pipeline() == ALL_STEPS


def test_changed_external_link_target_reruns_all_steps(project):
    write_slide(project.directory / "counts.h5ad")
    with h5py.File(project.directory / "slide.h5ad", "r+") as file:
        del file["X"]
        file["X"] = h5py.ExternalLink("counts.h5ad", "X")
    project.run_pipeline()
    assert project.run_pipeline() == set()
    write_slide(project.directory / "counts.h5ad", slice(160, 320))
    assert project.run_pipeline() == ALL_STEPS


@pytest.mark.parametrize("extension", ["parquet", "tsv"])
@pytest.mark.parametrize(("name", "step"), [("smooth/lambda", "smooth"), ("fit/genes", "fit"), ("graph", "graph")])
def test_missing_output_is_recomputed(project, extension, name, step):
    project.run_pipeline("--format", extension)
    path = project.output / f"{name}.{extension}"
    content = path.read_bytes()
    path.unlink()
    steps = project.run_pipeline("--format", extension)
    if path.name == "graph.parquet":  # it embeds its timings, so its checksum may differ for `smooth`
        assert steps - {"smooth"} == {step}
        assert is_unmodified_output(path)
    else:
        assert steps == {step}
        assert path.read_bytes() == content


@pytest.mark.parametrize("extension", ["parquet", "tsv"])
def test_corrupt_output_is_not_accepted_as_up_to_date(project, run_cli, extension):
    project.run_pipeline("--format", extension)
    arguments = ("run", "-c", project.config_path, "-o", project.output, "--until", "smooth", "--format", extension)
    for name in ("smooth/lambda", "fit/genes", "graph"):
        path = project.output / f"{name}.{extension}"
        content = path.read_bytes()
        for corrupt_content in (content[: len(content) // 2], content[:30] + bytes([content[30] ^ 1]) + content[31:]):
            path.write_bytes(corrupt_content)
            assert f"{path}: " in run_cli(*arguments, exit_status=1).stderr
        path.write_bytes(content)


def test_only_nonvolatile_record_keys_invalidate_later_steps(project):
    path, record = project.output / "fit/run.json", read_run_record(project.output / "fit")
    path.write_text(json.dumps(record | {"started": "2020-01-01T00:00:00+00:00", "timings": {"total": 9}}))
    assert project.run_pipeline() == set()
    path.write_text(json.dumps(record | {"mismatch": record["mismatch"] | {"other": 1}}))
    assert project.run_pipeline() == {"smooth"}


def test_identical_refit_keeps_smoothing_up_to_date(project, run_cli):
    run_cli("fit", "-c", project.config_path, "-o", project.output / "fit", "--force", "--threads", 1)
    assert project.run_pipeline() == set()


def test_new_file_with_higher_discovery_priority_causes_rerun(project):
    slide, vendor_directory = anndata.read_h5ad(project.directory / "slide.h5ad"), project.directory / "outs"
    vendor_directory.mkdir()
    scipy.io.mmwrite(vendor_directory / "matrix.mtx", slide.X.T.astype(int))
    (vendor_directory / "barcodes.tsv").write_text("\n".join(slide.obs_names))
    (vendor_directory / "genes.tsv").write_text("\n".join(f"{gene}\t{gene}" for gene in slide.var_names))
    coordinates = pd.DataFrame(slide.obsm["spatial"], slide.obs_names.rename("spot"), ["x", "y"])
    coordinates.to_csv(vendor_directory / "coords.csv")
    project.write_config(spots="outs")
    project.run_pipeline()
    (vendor_directory / "slurm-1.out").write_text("job log")
    assert project.run_pipeline() == set()
    (2 * coordinates).to_csv(vendor_directory / "tissue_positions.csv")
    assert project.run_pipeline() == ALL_STEPS
    shutil.copy(vendor_directory / "genes.tsv", vendor_directory / "features.tsv")
    assert project.run_pipeline() == ALL_STEPS


@pytest.mark.parametrize(("name", "value"), [("__version__", "99"), ("compute_code_checksum", lambda: "edited")])
def test_changed_package_reruns_all_steps(project, monkeypatch, name, value):
    monkeypatch.setattr(cache_key, name, value)
    assert project.run_pipeline() == ALL_STEPS


def test_copied_project_is_up_to_date_and_tracks_copied_inputs(project, run_cli, tmp_path):
    copy = Project(run_cli, shutil.copytree(project.directory, tmp_path / "nested/copy"))
    assert copy.run_pipeline() == set()
    copy.extend_gene_list()
    assert copy.run_pipeline() == {"fit", "smooth"}


def test_skipped_step_repeats_recorded_warnings(project, run_cli):
    output = project.output
    shutil.copy(SAMPLE_DIRECTORY / "reference.h5ad", project.directory / "atlas.h5ad")
    for is_skipped in (False, True):
        inodes = project.list_output_inodes()
        log = run_cli("smooth", output / "fit", "-g", output / "graph.parquet", "--lambda", 3, "-o", output / "smooth")
        assert "atlas.h5ad: has changed" in log.stderr
        assert (project.list_output_inodes() == inodes) == is_skipped


def test_large_input_is_rehashed_only_when_stat_signature_changes(project, monkeypatch):
    monkeypatch.setattr(checksums, "_MIN_PERSISTED_BYTES", 100_000)
    monkeypatch.setattr(checksums, "_TIMESTAMP_RESOLUTION_SECONDS", 0)
    project.run_pipeline("--force")
    assert read_run_record(project.output / "fit")["depends_on"]["stamps"]
    hashed_names, compute_checksum = [], checksums.compute_file_checksum
    monkeypatch.setattr(
        checksums, "compute_file_checksum", lambda path: hashed_names.append(path.name) or compute_checksum(path)
    )
    assert project.run_pipeline() == set()
    assert "atlas.h5ad" not in hashed_names
    os.utime(project.directory / "atlas.h5ad", (1, 1))
    assert project.run_pipeline() == set()
    assert "atlas.h5ad" in hashed_names


def test_residuals_and_report_are_skipped_when_up_to_date(project):
    assert project.run_pipeline(until="report") == {"residuals", "figures"}
    assert project.run_pipeline(until="report") == set()
    project.write_config(residuals={"regions": "regions.tsv", "region_column": "layer"})
    assert project.run_pipeline(until="report") == {"residuals", "figures"}


def test_sweep_is_skipped_when_up_to_date(project):
    project.write_config(**{"lambda": {"value": 3, "grid": [0, 3]}})
    arguments = ("sweep", "-c", project.config_path, "-o", project.output / "sweep")
    assert project.run_command(*arguments) == {"sweep"}
    assert project.run_command(*arguments) == set()
    project.extend_gene_list()
    assert project.run_command(*arguments) == {"sweep"}


def test_steps_read_only_declared_config_sections(project, monkeypatch):
    accesses, running_steps = set(), []

    @contextmanager
    def track_running_step(directory, *arguments):
        running_steps.append(directory.name)
        with stage_directory(directory, *arguments) as staged:
            yield staged
        running_steps.pop()

    def record_access(config, name):
        accesses.update((step, name.rstrip("_")) for step in running_steps)
        return object.__getattribute__(config, name)

    monkeypatch.setattr(provenance, "stage_directory", track_running_step)
    # The early validation of later steps' inputs runs inside `fit`, but cannot affect its output.
    monkeypatch.setattr("spatialdeconv.workflows.run.validate_late_inputs", lambda *arguments: None)
    monkeypatch.setattr(Config, "__getattribute__", record_access)
    project.run_pipeline("--force", "--lambda", "auto", until="residuals")
    assert {("fit", "genes"), ("smooth", "lambda"), ("residuals", "residuals")} <= accesses
    declared = {(spec.name, key) for spec in (FIT_STEP, SMOOTH_STEP, RESIDUALS_STEP) for key in spec.config_sections}
    # `smooth` replaces `fit.model` with the value that the fit recorded.
    assert {(step, key) for step, key in accesses - declared if key in ALL_SECTIONS} <= {("smooth", "fit")}
