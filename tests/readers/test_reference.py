"""Reading references from cells, signature tables and summaries, and applying edits."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from spatialdeconv.config.loader import load_config
from spatialdeconv.errors import DataError, NonCountDataError
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.runtime.events import collect_events
from support import vendor_writers
from support.results import read_run_record
from support.vendor_writers import (
    CELL_TYPES,
    GENE_IDS,
    GENE_SYMBOLS,
    read_reference_from,
    simulate_reference_cells,
    simulate_small_slide,
    write_input_file,
)

PARTIAL_PROFILE = pd.DataFrame({"new": 1e6 * np.arange(1.0, 41)}, pd.Index(GENE_IDS[:40], name="gene"))


@pytest.fixture
def cells():
    return simulate_reference_cells()


@pytest.fixture
def atlas_path(tmp_path):
    return write_input_file(tmp_path / "atlas.h5ad", simulate_reference_cells())


@pytest.fixture
def profile_path(tmp_path):
    return write_input_file(tmp_path / "new.tsv", PARTIAL_PROFILE[::-1])


def assert_references_equal(actual, expected):
    assert (actual.types, actual.classes) == (expected.types, expected.classes)
    assert list(actual.genes["name"]) == list(expected.genes["name"])
    for name in ("means", "variances", "n_cells", "size_cv"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-9)


def test_streamed_statistics_match_dense_computation(atlas_path, cells, monkeypatch):
    monkeypatch.setattr("spatialdeconv.datatypes.count_source.BLOCK_ENTRIES", 500)
    reference = read_reference_from(atlas_path)
    assert reference.types == CELL_TYPES
    for index, name in enumerate(CELL_TYPES):
        counts = cells.X.toarray()[cells.obs["cell_type"] == name].astype(float)
        totals = counts.sum(axis=1)
        residuals = counts - np.outer(totals, counts.sum(axis=0) / totals.sum())
        np.testing.assert_allclose(reference.means[:, index], counts.mean(axis=0))
        np.testing.assert_allclose(reference.variances[:, index], (residuals**2).mean(axis=0), atol=1e-9)
        assert reference.size_cv[index] == pytest.approx(totals.std() / totals.mean())


def test_reference_is_independent_of_cell_format(atlas_path, cells, tmp_path):
    table, labels_path = cells.to_df(), write_input_file(tmp_path / "labels.csv", cells.obs[::-1])
    tenx_cells = vendor_writers.SmallSlide(list(cells.obs_names), cells.X.toarray().astype(int), None)
    write_input_file(tmp_path / "rctd/cell_types.csv", cells.obs.set_axis(["x"], axis=1))
    inputs = [
        (vendor_writers.write_tenx_hdf5(tmp_path / "a.h5", tenx_cells), labels_path),
        (write_input_file(tmp_path / "b.csv", table.T), labels_path),
        (write_input_file(tmp_path / "c.tsv", table.join(cells.obs)), None),
        (write_input_file(tmp_path / "d.tsv", table.set_axis(list(cells.obs["cell_type"])).T), None),
        (write_input_file(tmp_path / "rctd/counts.csv", table.T).parent, None),
    ]
    cells.var = pd.DataFrame({"feature_name": GENE_SYMBOLS, "feature_type": "protein_coding"}, GENE_IDS)
    cells.raw, cells.X = cells.copy(), sp.csr_matrix(np.log1p(table))
    inputs.append((write_input_file(tmp_path / "cellxgene.h5ad", cells), None))
    for path, labels in inputs:
        assert_references_equal(read_reference_from(path, labels=labels), read_reference_from(atlas_path))


def test_unlabeled_cells_are_rejected_as_signatures(tmp_path):
    with pytest.raises(DataError, match="--labels"):
        read_reference_from(write_input_file(tmp_path / "a.csv", simulate_small_slide().to_frame().T))


def test_label_column_is_detected_only_when_unambiguous(cells, tmp_path):
    cells.obs = cells.obs.set_axis(["subclass"], axis=1).assign(donor=["a", "b"] * 75, n_counts=np.arange(150))
    cells.obs.iloc[::10, 0] = None
    with collect_events() as events:
        assert read_reference_from(write_input_file(tmp_path / "a.h5ad", cells)).metadata["label"] == "subclass"
    assert "15 of 150 cells have no label" in events.warnings[0]
    assert "'1' (15)" in events.warnings[-1]
    cells.obs["leiden"] = ["0", "1", "2"] * 50
    with pytest.raises(DataError, match=r"'subclass' \(5 labels\), 'leiden' \(3 labels\)"):
        read_reference_from(write_input_file(tmp_path / "b.h5ad", cells))


def test_donor_column_weights_donors_equally(tmp_path):
    rows = ["T,big,10,0"] * 5000 + ["T,small,0,10"] * 200
    lines = "".join(f"c{index},{row}\n" for index, row in enumerate(rows))
    path = write_input_file(tmp_path / "a.csv", "cell,cell_type,who,a,b\n" + lines)
    assert read_reference_from(path).means[0, 0] > 9.5
    assert read_reference_from(path, donor="who").means[0, 0] == pytest.approx(5, abs=0.15)


def test_invalid_value_after_probed_rows_is_rejected(cells, tmp_path, monkeypatch):
    monkeypatch.setattr("spatialdeconv.readers.formats.anndata_store._MAX_PROBE_VALUES", 100)
    cells.X.data[-1] = -1
    with pytest.raises(NonCountDataError, match="cell 'cell149'"):
        read_reference_from(write_input_file(tmp_path / "a.h5ad", cells))


def test_log_transformed_signatures_are_rejected_for_count_model(tmp_path):
    signatures = pd.DataFrame(np.log2(1e6 * vendor_writers.PROFILES.T + 1), GENE_SYMBOLS, list("abcde"))
    path = write_input_file(tmp_path / "a.tsv", signatures)
    with pytest.raises(DataError, match="log-transformed"):
        read_reference_from(path)
    assert len(read_reference_from(path, False).types) == 5


def test_merge_matches_relabeling(atlas_path, cells, tmp_path):
    cells.obs["cell_type"] = cells.obs["cell_type"].replace({"spot": "NA"})
    relabeled = read_reference_from(write_input_file(tmp_path / "a.h5ad", cells))
    merged = read_reference_from(atlas_path, merge={"NA": ["NA", "spot"]})
    assert_references_equal(replace(merged, variances=relabeled.variances), relabeled)
    np.testing.assert_allclose(merged.variances, relabeled.variances, rtol=0.2)


def test_added_signature_restricts_genes_and_has_unknown_statistics(atlas_path, profile_path):
    with collect_events() as events:
        reference = read_reference_from(atlas_path, add=profile_path, drop="1")
    assert reference.types == (*CELL_TYPES[1:], "new")
    assert any("covers 40 of" in warning for warning in events.warnings)
    np.testing.assert_allclose(reference.means[:, :-1], read_reference_from(atlas_path).means[:40, 1:])
    assert np.isnan(reference.variances[:, -1]).all()
    assert np.isnan(reference.n_cells[-1])


def test_replacement_signature_is_scaled_to_original_total(atlas_path, profile_path):
    reference = read_reference_from(atlas_path, replace={"NA": profile_path})
    original_total = read_reference_from(atlas_path).means[:40, 3].sum()
    assert reference.types == CELL_TYPES
    np.testing.assert_allclose(reference.means[:, 3], np.arange(1, 41) / 820 * original_total)


def test_added_signature_is_not_scaled_for_least_squares(atlas_path, profile_path):
    reference = read_reference_from(atlas_path, False, add=profile_path)
    np.testing.assert_array_equal(reference.means[:, -1], PARTIAL_PROFILE["new"])


def test_unknown_type_error_suggests_closest_name(atlas_path):
    with pytest.raises(DataError, match="Did you mean 'L2/3 IT'"):
        read_reference_from(atlas_path, drop="L2/3IT")


def test_derived_reference_overrides_label_column(cells, tmp_path):
    cells.obs["coarse"] = ["a", "b"] * 75
    write_input_file(tmp_path / "a.h5ad", cells)
    config_text = "references:\n  fine: a.h5ad\n  coarse: {base: fine, label: coarse}"
    config = load_config(write_input_file(tmp_path / "c.yaml", config_text))
    assert RunContext(config).input_cache.read_reference(config.get_reference("coarse")).types == ("a", "b")


@pytest.mark.parametrize("file_name", ["summary.parquet", "summary.tsv"])
def test_summary_reproduces_reference_and_fit(file_name, atlas_path, tmp_path, run_cli):
    types = pd.DataFrame({"cell_type": CELL_TYPES})
    classes_path = write_input_file(tmp_path / "classes.csv", types.assign(**{"class": ["x", "x", "NA", "y", "y"]}))
    rna_path = write_input_file(tmp_path / "rna.csv", types.assign(rna=[1, 2, 3, 4, 5.5]))
    summary_path = tmp_path / file_name
    run_cli("build-reference", atlas_path, "--classes", classes_path, "--rna-per-cell", rna_path, "-o", summary_path)
    summary = read_reference_from(summary_path)
    assert_references_equal(summary, read_reference_from(atlas_path, classes=classes_path))
    assert summary.rna_per_cell.tolist() == [1, 2, 3, 4, 5.5]
    slide_path = write_input_file(tmp_path / "slide.h5ad", simulate_small_slide().to_anndata())
    run_cli("fit", slide_path, "-r", atlas_path, "-o", tmp_path / "expected")
    run_cli("fit", slide_path, "-r", summary_path, "-o", tmp_path / "actual")
    actual, expected = (pd.read_parquet(tmp_path / name / "proportions.parquet") for name in ("actual", "expected"))
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_gene_list_files_filter_fit_and_are_recorded(atlas_path, tmp_path, run_cli):
    slide_path = write_input_file(tmp_path / "slide.h5ad", simulate_small_slide().to_anndata())
    include_path = write_input_file(tmp_path / "in.txt", "\n".join(["gene", *GENE_IDS[:20], *GENE_SYMBOLS[20:40]]))
    exclude_path = write_input_file(tmp_path / "out.txt", GENE_IDS[30])
    gene_options = ("--include-genes", include_path, "--exclude-genes", exclude_path)
    run_cli("fit", slide_path, "-r", atlas_path, *gene_options, "-o", tmp_path / "fit")
    run_record = read_run_record(tmp_path / "fit")
    assert [run_record["genes"][key] for key in ("n_shared", "n_not_included", "n_excluded")] == [39, 20, 1]
    assert len(run_record["inputs"]["genes"]["files"]) == 2
