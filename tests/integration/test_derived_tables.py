"""The tables that `fit` and `smooth` derive from the proportions and the model."""

import numpy as np
import pandas as pd
import pytest

from support.projects import SAMPLE_DIRECTORY
from support.results import read_run_record

SPOTS_PATH = SAMPLE_DIRECTORY / "spots.h5ad"
ATLAS_PATH = SAMPLE_DIRECTORY / "atlas.h5ad"
TRUE_PROPORTIONS = pd.read_csv(SAMPLE_DIRECTORY / "truth.tsv", sep="\t", index_col="spot")


def read_indexed_table(directory, name="proportions"):
    if (directory / f"{name}.tsv").exists():
        return pd.read_csv(directory / f"{name}.tsv", sep="\t", index_col=0)
    table = pd.read_parquet(directory / f"{name}.parquet")
    return table.set_index(table.columns[0])


@pytest.mark.parametrize("table_format", ["parquet", "tsv"])
def test_fit_and_smooth_write_class_sums_and_cell_fractions(run_cli, tmp_path, table_format):
    types = pd.Index(TRUE_PROPORTIONS.columns, name="type")
    classes = pd.Series(["neuron" if "neuron" in name else "other" for name in types], types, name="class")
    rna = pd.Series(np.arange(1.0, len(types) + 1), types, name="rna_per_cell")
    classes.to_csv(tmp_path / "classes.csv")
    rna.to_csv(tmp_path / "rna.csv")
    options = "--classes", tmp_path / "classes.csv", "--rna-per-cell", tmp_path / "rna.csv", "--format", table_format
    run_cli("run", SPOTS_PATH, "-r", ATLAS_PATH, "-o", tmp_path / "out", "--until", "smooth", "--lambda", 10, *options)
    for directory in tmp_path / "out" / "fit", tmp_path / "out" / "smooth":
        proportions = read_indexed_table(directory)
        cells = proportions / rna[proportions.columns]
        np.testing.assert_allclose(
            read_indexed_table(directory, "cell_fractions"), cells.div(cells.sum(axis=1), axis=0), atol=1e-6
        )
        assert "rna_per_cell" in read_run_record(directory)["cell_fractions"]
        sums = read_indexed_table(directory, "class_proportions")
        np.testing.assert_allclose(sums, proportions.T.groupby(classes).sum().T[sums.columns], atol=1e-9)
        assert (read_indexed_table(directory, "class_standard_errors") > 0).all(axis=None)
        spots = read_indexed_table(directory, "spots").query("not ambiguous")
        assert (spots["dominant_type"] == TRUE_PROPORTIONS.idxmax(axis=1)[spots.index]).mean() > 0.98


def test_cell_fractions_from_reference_require_flag(run_cli, tmp_path):
    run_cli("fit", SPOTS_PATH, "-r", ATLAS_PATH, "-o", tmp_path / "plain")
    assert "cell_fractions" not in read_run_record(tmp_path / "plain")["tables"]
    assert "assume" in run_cli("fit", SPOTS_PATH, "-r", ATLAS_PATH, "-o", tmp_path / "cells", "--cell-fractions").stderr
    np.testing.assert_allclose(read_indexed_table(tmp_path / "cells", "types")["rna_per_cell"], 1570, rtol=0.1)


def test_cell_fractions_require_rna_per_cell_when_reference_has_no_cells(run_cli, tmp_path):
    output = run_cli(
        "fit",
        SPOTS_PATH,
        "-r",
        SAMPLE_DIRECTORY / "fibroblast.tsv",
        "-o",
        tmp_path / "fit",
        "--cell-fractions",
        exit_status=1,
    )
    assert "--rna-per-cell" in output.stderr


def test_fit_reports_markers_corrections_and_present_types(run_cli, tmp_path):
    run_cli("fit", SPOTS_PATH, "-r", ATLAS_PATH, "-o", tmp_path / "fit")
    genes, types = read_indexed_table(tmp_path / "fit", "genes"), read_indexed_table(tmp_path / "fit", "types")
    assert set(genes.filter(like="Oligo", axis=0)["marker_of"]) == {"Oligodendrocyte"}
    assert np.log(genes["platform_factor"]).std() == pytest.approx(0.4, abs=0.12)
    assert (types["moved_by_learning"] < 0.3 * types["moved_by_platform"]).all()
    present = read_indexed_table(tmp_path / "fit", "present")[TRUE_PROPORTIONS.columns].to_numpy()
    assert present[TRUE_PROPORTIONS > 0.4].all()
    assert present[TRUE_PROPORTIONS == 0].mean() < 0.05
