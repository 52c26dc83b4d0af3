"""The `sweep` command."""

import json

import numpy as np
import pandas as pd
import pytest

from spatialdeconv.analysis.sweep import SweepInputs
from spatialdeconv.cli import invoke
from spatialdeconv.datatypes.table_specs import SWEEP_TABLES
from spatialdeconv.errors import DataError
from support.projects import REPOSITORY_ROOT, SAMPLE_DIRECTORY
from support.results import read_result_table, read_run_record

DEMO_CONFIG = REPOSITORY_ROOT / "configs/demo.yaml"


def read_indexed_table(directory, name):
    table = read_result_table(directory, name)
    return table.set_index(table.columns[0])


def run_least_squares_sweep(run_cli, directory, spot_values, added_profile):
    """Sweep one spot of two genes over a two-type reference and that reference with a third type."""
    (directory / "y.tsv").write_text("spot\tg1\tg2\ns\t{}\t{}\n".format(*spot_values))
    (directory / "b.tsv").write_text("gene\tA\tB\ng1\t8\t2\ng2\t2\t8\n")
    (directory / "c.tsv").write_text("gene\tC\ng1\t{}\ng2\t{}\n".format(*added_profile))
    references = {"two": "b.tsv", "three": {"base": "two", "add": "c.tsv"}}
    config = {"spots": "y.tsv", "references": references, "fit": {"model": "least-squares"}}
    (directory / "study.yaml").write_text(json.dumps(config))
    run_cli("sweep", "-c", directory / "study.yaml", "-o", directory / "sweep", "--keep-proportions")
    return directory / "sweep"


@pytest.fixture(scope="module")
def demo_sweep(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("demo") / "sweep"
    assert invoke(["sweep", "-c", str(DEMO_CONFIG), "-o", str(output_directory), "--keep-proportions", "-q"]) == 0
    return output_directory


def test_added_type_shifts_estimates_as_in_worked_example(run_cli, tmp_path):
    sweep = run_least_squares_sweep(run_cli, tmp_path, (6.2, 5.6), (8, 8))
    np.testing.assert_allclose(read_indexed_table(sweep, "proportions_v000").iloc[0], [0.55, 0.45], atol=1e-4)
    np.testing.assert_allclose(read_indexed_table(sweep, "proportions_v001").iloc[0], [0.4, 0.3, 0.3], atol=1e-4)
    measures = read_indexed_table(sweep, "variants")[["residual", "distance"]]
    np.testing.assert_allclose(measures, [[1.62, 0], [0, 0.3]], atol=1e-4)
    np.testing.assert_allclose(read_indexed_table(sweep, "ranges").iloc[0], [0.15, 0.15, 0.3], atol=1e-4)
    assert set(read_indexed_table(sweep, "types")["verdict"]) == {"dependent_on_reference"}


def test_verdict_is_weakly_identified_when_estimate_shifts_without_residual_change(run_cli, tmp_path):
    sweep = run_least_squares_sweep(run_cli, tmp_path, (6.2, 3.8), (5, 5))
    assert read_indexed_table(sweep, "types").at["C", "verdict"] == "weakly_identified"


def test_variants_change_one_factor_on_one_gene_set(demo_sweep):
    variants = read_indexed_table(demo_sweep, "variants")
    expected_counts = {"lambda": 7, "reference": 2, "corrections": 2, "baseline": 1, "graph": 1}
    assert variants["factor"].value_counts().to_dict() == expected_counts
    assert variants["n_genes"].nunique() == 1
    assert variants["converged"].all()


def test_lambda_path_is_monotonic_with_best_score_near_baseline(demo_sweep):
    path = read_indexed_table(demo_sweep, "variants").query("factor in ['baseline', 'lambda']").sort_values("lambda")
    assert path["roughness"].is_monotonic_decreasing
    assert path["residual"].is_monotonic_increasing
    assert path["held_out_score"].idxmax() in path.index[path["lambda"] >= path.at["v000", "lambda"]][:2]


def test_omitted_type_improves_score_and_depends_on_reference(demo_sweep):
    scores = read_indexed_table(demo_sweep, "variants").set_index("reference")["held_out_score"]
    verdicts = read_indexed_table(demo_sweep, "types")["verdict"]
    assert scores.idxmax() == "with_fibroblasts"
    assert verdicts["Fibroblast"] == "dependent_on_reference"
    assert "robust" in set(verdicts)


def test_sweep_tables_match_specs(demo_sweep):
    tables = read_run_record(demo_sweep)["tables"]
    for spec in SWEEP_TABLES:
        columns = tuple(tables[spec.name.format(variant="v000")]["columns"])
        assert (columns[:1] if spec.has_type_columns else columns) == spec.columns


def test_ranges_and_stability_match_retained_proportions(demo_sweep):
    names = read_indexed_table(demo_sweep, "variants").index
    estimates = [read_indexed_table(demo_sweep, f"proportions_{name}") for name in names]
    expected_ranges = np.ptp([proportions["Astrocyte"] for proportions in estimates], axis=0)
    np.testing.assert_allclose(read_indexed_table(demo_sweep, "ranges")["Astrocyte"], expected_ranges, atol=1e-6)
    dominant_types = np.array([proportions.idxmax(axis=1) for proportions in estimates])
    is_in_every_reference = dominant_types[0] != "Microglia"
    actual = read_indexed_table(demo_sweep, "spots")["dominant_stability"]
    expected = (dominant_types == dominant_types[0]).mean(axis=0)
    np.testing.assert_allclose(actual[is_in_every_reference], expected[is_in_every_reference])


@pytest.fixture
def lambda_sweep_arguments(run_cli, tmp_path):
    (tmp_path / "c.yaml").write_text("lambda: {value: 10, grid: [100, 1e4]}")
    arguments = [SAMPLE_DIRECTORY / "spots.h5ad", "-r", SAMPLE_DIRECTORY / "atlas.h5ad", "-c", tmp_path / "c.yaml"]
    run_cli("sweep", *arguments, "-o", tmp_path / "sweep", "--keep-proportions")
    return arguments


def test_variant_equals_separate_run(run_cli, lambda_sweep_arguments, tmp_path):
    run_cli("run", *lambda_sweep_arguments, "-o", tmp_path, "--until", "smooth", "--lambda", 100)
    [name] = read_indexed_table(tmp_path / "sweep", "variants").query("`lambda` == 100").index
    actual = read_indexed_table(tmp_path / "sweep", f"proportions_{name}")
    np.testing.assert_allclose(actual, read_indexed_table(tmp_path / "smooth", "proportions"), atol=3e-4)


def test_large_lambda_halves_boundary_contrast_only_without_adaptive_weights(run_cli, lambda_sweep_arguments, tmp_path):
    run_cli("sweep", *lambda_sweep_arguments, "-o", tmp_path / "plain", "--no-adaptive-weights")
    adaptive, plain = (
        read_indexed_table(tmp_path / name, "boundaries").query("side_b == 'Oligodendrocyte'").loc["L5 neuron"]
        for name in ("sweep", "plain")
    )
    assert plain["contrast"] > 0.4
    assert plain["fades_at"] in (100, 1e4)
    assert np.isnan(adaptive["fades_at"])


def test_interrupted_sweep_resumes_from_checkpoints(run_cli, demo_sweep, tmp_path, monkeypatch):
    fit_model, requested_names = SweepInputs.fit_model, []

    def fail_on_last_reference(inputs, variant):
        requested_names.append(variant.reference)
        if requested_names == [None, "with_fibroblasts", "no_microglia"]:
            raise DataError("injected failure")
        return fit_model(inputs, variant)

    monkeypatch.setattr(SweepInputs, "fit_model", fail_on_last_reference)
    command = ["sweep", "-c", DEMO_CONFIG, "-o", tmp_path / "sweep"]
    run_cli(*command, exit_status=1)
    assert not (tmp_path / "sweep/run.json").exists()
    assert "10 of 13 variants already" in run_cli(*command).stderr
    assert requested_names[3:] == ["no_microglia", None, None]
    pd.testing.assert_frame_equal(*(read_result_table(path, "variants") for path in (tmp_path / "sweep", demo_sweep)))
    assert [path.name for path in tmp_path.iterdir()] == ["sweep"]


def test_distance_increases_from_bootstrap_to_perturbation_to_leave_one_out(run_cli, tmp_path):
    (tmp_path / "c.yaml").write_text("lambda: {value: 0, grid: [0]}\nsweep: {corrections: false}")
    options = ["-c", tmp_path / "c.yaml", "--leave-one-out", "--bootstrap", 2, "--perturb", 1, "-o", tmp_path / "sweep"]
    run_cli("sweep", SAMPLE_DIRECTORY / "spots.h5ad", "-r", SAMPLE_DIRECTORY / "reference.h5ad", *options)
    distance = read_indexed_table(tmp_path / "sweep", "variants").set_index("reference")["distance"]
    assert len(distance) == 1 + 6 + 2 + 1
    assert 0 < distance["bootstrap 1"] != distance["bootstrap 2"]
    assert distance["bootstrap 2"] < distance["perturbed 1"] < distance["without Astrocyte"]
