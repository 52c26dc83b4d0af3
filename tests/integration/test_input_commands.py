"""`check`, `fit` and `build-graph` on vendor layouts and unusual inputs."""

import json

import anndata
import numpy as np
import pytest

from support.results import read_run_record
from support.vendor_writers import (
    CELL_TYPES,
    SLIDE_WRITERS,
    simulate_reference_cells,
    simulate_small_slide,
    write_input_file,
)

SLIDE = simulate_small_slide()


@pytest.fixture
def atlas_path(tmp_path):
    return write_input_file(tmp_path / "atlas.h5ad", simulate_reference_cells())


@pytest.fixture
def signatures_path(tmp_path):
    return write_input_file(tmp_path / "signatures.csv", "gene,A,B\na,8,2\nb,2,8\n")


@pytest.fixture
def cohort_config_path(tmp_path):
    write_input_file(tmp_path / "a.h5ad", SLIDE.to_anndata())
    write_input_file(tmp_path / "b.h5ad", SLIDE.to_anndata()[:30, :50].copy())
    return write_input_file(tmp_path / "cohort.yaml", "samples: [a.h5ad, b.h5ad]")


def write_merged_slides(path, templates):
    """Write one slightly offset 4 × 4 grid per barcode template, without a sample column."""
    barcodes = ["".join(bases) for bases in np.random.default_rng(0).choice(list("ACGT"), (16, 16))]
    rows = (
        f"{template.format(barcode, index)},{index % 4 + 0.3 * slide_index},{index // 4}\n"
        for slide_index, template in enumerate(templates)
        for index, barcode in enumerate(barcodes)
    )
    return write_input_file(path, "spot,x,y\n" + "".join(rows))


def test_check_reports_slide_graph_and_reference(tmp_path, atlas_path, run_cli):
    slide_path = SLIDE_WRITERS["space_ranger_raw"](tmp_path / "slide", SLIDE)
    summary = json.loads(run_cli("check", slide_path, "-r", atlas_path, "--json").stdout)
    assert (summary["n_spots"], summary["n_genes"], summary["total_counts"]) == (36, 60, SLIDE.counts.sum())
    assert (summary["n_off_tissue"], summary["graph"]["n_edges"], summary["genes"]["share_of_counts"]) == (1, 60, 1)
    assert summary["reference"]["types"] == dict.fromkeys(CELL_TYPES, 30)
    assert summary["plan"]["memory_gb"] > 0
    assert "1 off tissue" in run_cli("check", slide_path, "-r", atlas_path).stdout


def test_check_rejects_zero_counts_only_with_reference(tmp_path, atlas_path, run_cli):
    slide_path = write_input_file(tmp_path / "a.csv", SLIDE.to_frame() * 0)
    assert "no coordinates" in run_cli("check", slide_path).stdout
    assert "used genes are zero" in run_cli("check", slide_path, "-r", atlas_path, exit_status=1).stderr


def test_check_fit_and_export_accept_one_spot_and_one_type(tmp_path, run_cli):
    slide_path = write_input_file(tmp_path / "a.csv", "spot,a,b\ns,6,4\n")
    reference_path = write_input_file(tmp_path / "b.csv", "gene,T\na,1\nb,2\n")
    run_cli("check", slide_path, "-r", reference_path)
    run_cli("fit", slide_path, "-r", reference_path, "-o", tmp_path / "fit")
    run_cli("export", tmp_path / "fit", "--to", "h5ad", "-o", tmp_path / "copy.h5ad")
    assert anndata.read_h5ad(tmp_path / "copy.h5ad").obs["share_T"].tolist() == [1]


def test_least_squares_warns_only_when_scales_differ(tmp_path, signatures_path, run_cli):
    def collect_fit_warnings(values):
        slide_path = write_input_file(tmp_path / "a.csv", f"spot,a,b\ns,{values}\n")
        run_cli("fit", slide_path, "-r", signatures_path, "--model", "least-squares", "-o", tmp_path / "fit")
        return set(read_run_record(tmp_path / "fit")["warnings"])

    mismatched_warnings, matched_warnings = collect_fit_warnings("620,560"), collect_fit_warnings("6.2,5.6")
    (scale_warning,) = mismatched_warnings - matched_warnings
    assert "scale" in scale_warning
    assert matched_warnings < mismatched_warnings


def test_run_accepts_blank_and_rejects_extreme_coordinates(tmp_path, signatures_path, run_cli):
    slide_path = write_input_file(tmp_path / "s.csv", "spot,a,b\ns,6,5\nt,1,9\n")
    arguments = ("run", slide_path, "-r", signatures_path, "-o", tmp_path / "out", "--until", "fit", "--coordinates")
    run_cli(*arguments, write_input_file(tmp_path / "blank.csv", "spot,x,y\ns,,\nt,,\n"))
    extreme_path = write_input_file(tmp_path / "extreme.csv", "spot,x,y\ns,0,0\nt,1e200,0\n")
    assert "1e+15" in run_cli(*arguments, extreme_path, exit_status=1).stderr


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("scaled.h5ad", anndata.AnnData(np.array([[-0.5, 1.2], [0.3, 0.1]]), obsm={"spatial": np.eye(2)})),
        ("coordinates.csv", "spot,x,y,area\na,0,0,1.5\nb,1,0,2.25\n"),
    ],
    ids=["scaled values", "coordinates"],
)
def test_build_graph_does_not_require_counts(file_name, content, tmp_path, run_cli):
    run_cli("build-graph", write_input_file(tmp_path / file_name, content), "-o", tmp_path / "graph.tsv")
    assert len((tmp_path / "graph.tsv").read_text().splitlines()) == 2


def test_check_aggregates_cohort_samples(cohort_config_path, atlas_path, run_cli):
    output = run_cli("check", "-c", cohort_config_path, "-r", atlas_path, "--json")
    summary = json.loads(output.stdout)
    assert (summary["n_spots"], summary["genes"]["n_shared"]) == (66, 50)
    assert summary["cohort"]["b"]["graph"]["n_edges"] == 49
    assert summary["total_counts"] == SLIDE.counts.sum() + SLIDE.counts[:30, :50].sum()
    assert output.stderr.count("Reference:") == 1


def test_check_slide_argument_overrides_cohort(cohort_config_path, tmp_path, run_cli):
    assert json.loads(run_cli("check", tmp_path / "b.h5ad", "-c", cohort_config_path, "--json").stdout)["n_spots"] == 30


def test_check_reports_every_invalid_cohort_sample(tmp_path, run_cli):
    write_input_file(tmp_path / "a.h5ad", SLIDE.to_anndata())
    write_input_file(tmp_path / "layers.csv", "spot,layer\nunknown,L1\n")
    sample_sheet = "sample,spots,regions\nmissing,b.h5ad,\nmismatched,a.h5ad,layers.csv\nvalid,a.h5ad,\n"
    write_input_file(tmp_path / "sheet.csv", sample_sheet)
    stdout = run_cli("check", "-c", write_input_file(tmp_path / "c.yaml", "samples: sheet.csv"), exit_status=1).stdout
    assert "sample missing: " in stdout
    assert "layers.csv: no name matches" in stdout
    assert "valid: 36 spots" in stdout


@pytest.mark.parametrize(
    ("templates", "expected_samples"),
    [
        (("{}-1_1", "{}-1_2"), ["1", "2"]),
        (("{}-1-0", "{}-1-1"), ["0", "1"]),
        (("A_{}-1", "B_{}-1"), ["A", "B"]),
        (("s_008um_00001_{1:05}-1_a", "s_008um_00001_{1:05}-1_b"), ["a", "b"]),
        (("slice_{}-1",), None),
        (("{}_{}",), None),
    ],
)
def test_samples_are_detected_from_barcode_affixes(templates, expected_samples, tmp_path, run_cli):
    summary = json.loads(run_cli("check", write_merged_slides(tmp_path / "a.csv", templates), "--json").stdout)
    assert summary["samples"] == expected_samples
    assert summary["graph"]["n_components"] == len(templates)


def test_deduplicated_barcodes_are_rejected(tmp_path, run_cli):
    path = write_merged_slides(tmp_path / "a.csv", ("{}-1", "{}-1-1"))
    assert "--sample-column" in run_cli("build-graph", path, "-o", tmp_path / "graph.tsv", exit_status=1).stderr
