"""Small problems with closed-form solutions, through the command line."""

import json

import numpy as np
import pandas as pd
import pytest


def write_tsv(path, *rows):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return path


def smooth_chain(run_cli, directory, estimates, penalty_weight, weight=1, variances=None):
    """Smooth two types on a path graph, and return the first type's proportions and the contents of run.json."""
    spots = [f"s{index}" for index in range(len(estimates))]
    table = write_tsv(
        directory / "p.tsv", ("spot", "A", "B"), *((s, p, 1 - p) for s, p in zip(spots, estimates, strict=True))
    )
    edges = [(spots[index - 1], spots[index], weight) for index in range(1, len(spots))]
    options = [
        "-g",
        write_tsv(directory / "edges.tsv", ("source", "target", "weight"), *edges),
        "--lambda",
        penalty_weight,
    ]
    if variances:
        rows = [(spot, variance, variance) for spot, variance in zip(spots, variances, strict=True)]
        options += ["--variances", write_tsv(directory / "v.tsv", ("spot", "B", "A"), *rows[::-1])]
    run_cli("smooth", table, *options, "-o", directory / "out")
    run_record = json.loads((directory / "out/run.json").read_text())
    return pd.read_parquet(directory / "out/proportions.parquet")["A"], run_record


def test_two_spot_solution_matches_closed_form_when_variances_differ(run_cli, tmp_path):
    p, run_record = smooth_chain(run_cli, tmp_path, [0.7, 0.1], 1, variances=[0.25, 1])
    np.testing.assert_allclose(p, [0.6333, 0.3667], atol=1e-4)
    solution = run_record["objective"]["solution"]
    assert solution["data_term"] == pytest.approx(2 * (2 * (0.7 - 19 / 30) ** 2 + (11 / 30 - 0.1) ** 2 / 2), abs=1e-4)
    assert solution["penalty_per_type"]["A"] == pytest.approx((8 / 30) ** 2 / 2, abs=1e-4)
    errors = pd.read_parquet(tmp_path / "out/standard_errors.parquet")["A"]
    assert errors[0] == pytest.approx(np.sqrt(np.linalg.inv([[5, -1], [-1, 2]])[0, 0]), rel=1e-4)


def test_three_spot_chain_matches_closed_form(run_cli, tmp_path):
    p, _ = smooth_chain(run_cli, tmp_path, [0.8, 0.75, 0.15], 0.5)
    np.testing.assert_allclose(p, [0.7467, 0.6400, 0.3133], atol=1e-4)


@pytest.mark.parametrize(
    ("difference", "penalty_weight", "weight", "penalty"),
    [(0.6, 1, 1, 0.18), (0.6, 1, 0.05, 0.009), (0.4, 2, 0.5, 0.08)],
)
def test_single_edge_penalty_matches_closed_form(run_cli, tmp_path, difference, penalty_weight, weight, penalty):
    _, run_record = smooth_chain(run_cli, tmp_path, [0.1 + difference, 0.1], penalty_weight, weight)
    assert run_record["objective"]["input"]["penalty_per_type"] == pytest.approx({"A": penalty, "B": penalty})
    assert run_record["objective"]["input"]["data_term"] == 0


@pytest.mark.parametrize(
    ("observed", "profiles", "expected"),
    [
        ((6.2, 5.6), {"A": (8, 2), "B": (2, 8)}, [0.55, 0.45]),
        ((6, 5), {"A": (8, 2), "B": (2, 8)}, [0.5833, 0.4167]),
        ((6, 5), {"A": (10, 2), "B": (2, 8)}, [0.5, 0.5]),
        ((6.2, 5.6), {"A": (8, 2), "B": (2, 8), "C": (8, 8)}, [0.4, 0.3, 0.3]),
    ],
)
def test_two_gene_least_squares_matches_closed_form(run_cli, tmp_path, observed, profiles, expected):
    spots = write_tsv(tmp_path / "y.tsv", ("spot", "g1", "g2"), ("s", *observed))
    rows = [(f"g{gene + 1}", *(profile[gene] for profile in profiles.values())) for gene in (1, 0)]
    reference = write_tsv(tmp_path / "b.tsv", ("gene", *profiles), *rows)
    run_cli("fit", spots, "-r", reference, "--model", "least-squares", "-o", tmp_path / "fit")
    fitted = pd.read_parquet(tmp_path / "fit/proportions.parquet")
    np.testing.assert_allclose(fitted[list(profiles)].iloc[0], expected, atol=1e-4)


def test_weighted_least_squares_matches_closed_form(run_cli, tmp_path):
    spots = write_tsv(tmp_path / "y.tsv", ("spot", "g1", "g2"), ("s", 6.2, 5.6))
    reference = write_tsv(tmp_path / "b.tsv", ("gene", "A", "B"), ("g1", 8, 2), ("g2", 2, 8))
    weights = write_tsv(tmp_path / "w.tsv", ("gene", "weight"), ("g2", 1), ("g1", 3))
    run_cli(
        "fit", spots, "-r", reference, "--model", "least-squares", "--gene-weights", weights, "-o", tmp_path / "fit"
    )
    assert pd.read_parquet(tmp_path / "fit/proportions.parquet")["A"][0] == pytest.approx((3 * 0.7 + 0.4) / 4)
