"""The AnnData API, compared with the command line on the sample data."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from spatialdeconv import tools
from spatialdeconv.cli import invoke
from spatialdeconv.errors import DataError, UsageError
from spatialdeconv.runtime.events import collect_events
from support.projects import SAMPLE_DIRECTORY
from support.results import read_run_record
from support.vendor_writers import CELL_TYPES, simulate_reference_cells, simulate_small_slide, write_input_file

SLIDE = simulate_small_slide()


@pytest.fixture(scope="module")
def reference():
    return tools.summarize_reference(simulate_reference_cells())


@pytest.fixture(scope="module")
def fit(reference):
    return tools.fit_proportions(SLIDE.to_anndata(), reference)


@pytest.fixture
def adata():
    return SLIDE.to_anndata()


def assert_table_matches_file(table, path):
    """Compare exactly, after the conversion to the column types of the file."""
    expected = pd.read_parquet(path)
    assert list(table) == list(expected)
    pd.testing.assert_frame_equal(table.astype(expected.dtypes).reset_index(drop=True), expected, check_exact=True)


def assert_result_matches_directory(result, directory):
    assert set(result.tables) == set(read_run_record(directory)["tables"])
    for name, table in result.tables.items():
        assert_table_matches_file(table, directory / f"{name}.parquet")


def test_tools_and_cli_produce_identical_tables(tmp_path):
    adata = anndata.read_h5ad(SAMPLE_DIRECTORY / "spots.h5ad")
    reference_adata = anndata.read_h5ad(SAMPLE_DIRECTORY / "reference.h5ad")
    adata.layers["counts"], adata.X = adata.X, adata.X.astype(float).log1p()
    slide_path, output_directory = write_input_file(tmp_path / "spots.h5ad", adata), tmp_path / "out"
    arguments = ["run", slide_path, "-r", SAMPLE_DIRECTORY / "reference.h5ad", "--until", "residuals"]
    assert invoke(list(map(str, [*arguments, "-o", output_directory]))) == 0
    assert invoke(["export", str(output_directory), "--to", "h5ad", "-o", str(tmp_path / "export.h5ad")]) == 0

    reference = tools.summarize_reference(reference_adata, label="cell_type")
    graph = tools.build_graph(adata, spatial_key="spatial")
    fit = tools.fit_proportions(adata, reference, layer="counts")
    smoothed = tools.smooth_proportions(fit, graph, penalty_weight="auto")
    residuals = tools.compute_residuals(smoothed, graph=graph)
    tools.add_results(adata, smoothed)

    assert_table_matches_file(graph.edges, output_directory / "graph.parquet")
    for step_name, result in {"fit": fit, "smooth": smoothed, "residuals": residuals}.items():
        assert_result_matches_directory(result, output_directory / step_name)
    assert smoothed.metadata["lambda"] == read_run_record(output_directory / "smooth")["lambda"]
    assert smoothed.proportions.index.equals(adata.obs_names)
    exported = anndata.read_h5ad(tmp_path / "export.h5ad")
    options = {"check_dtype": False, "check_index_type": False, "check_categorical": False}
    pd.testing.assert_frame_equal(adata.obs, exported.obs, **options)
    for key in ("proportions", "proportions_se"):
        pd.testing.assert_frame_equal(adata.obsm[key], exported.obsm[key], **options)
    np.testing.assert_equal(adata.uns["spatialdeconv"], exported.uns["spatialdeconv"])


def test_weight_rules_and_regions_match_cli(adata, reference, tmp_path, run_cli):
    adata.obs["region"], adata.obs["stain"] = ["a"] * 18 + ["b"] * 18, np.arange(36.0) % 7
    write_input_file(tmp_path / "spots.h5ad", adata)
    write_input_file(tmp_path / "cells.h5ad", simulate_reference_cells())
    write_input_file(tmp_path / "obs.tsv", adata.obs.rename_axis("spot"))
    config_text = """
    spots: spots.h5ad
    references: {base: cells.h5ad}
    seed: 3
    residuals: {regions: obs.tsv, region_column: region}
    graphs:
      base:
        weights:
          - {rule: regions, table: obs.tsv, column: region}
          - {rule: features, table: obs.tsv, columns: stain}
          - {rule: expression}
    """
    run_cli(
        "run", "-c", write_input_file(tmp_path / "c.yaml", config_text), "--until", "residuals", "-o", tmp_path / "out"
    )
    rules = [{"rule": "regions", "column": "region"}, {"rule": "features", "columns": "stain"}, {"rule": "expression"}]
    graph = tools.build_graph(adata, weights=rules, seed=3)
    smoothed = tools.smooth_proportions(tools.fit_proportions(adata, reference, seed=3), graph, seed=3)
    residuals = tools.compute_residuals(smoothed, graph=graph, region_column="region", seed=3)
    assert_table_matches_file(graph.edges, tmp_path / "out/graph.parquet")
    assert_result_matches_directory(smoothed, tmp_path / "out/smooth")
    assert_result_matches_directory(residuals, tmp_path / "out/residuals")


def test_operations_preserve_their_arguments(adata, reference):
    original = adata.copy()
    fit = tools.fit_proportions(adata, reference)
    proportions = fit.proportions
    tools.compute_residuals(tools.smooth_proportions(fit, tools.build_graph(adata), penalty_weight=10))
    pd.testing.assert_frame_equal(fit.proportions, proportions, check_exact=True)
    assert repr(adata) == repr(original)
    np.testing.assert_array_equal(adata.X.toarray(), original.X.toarray())


@pytest.mark.parametrize("storage", ["csc", "dense", "view", "backed"])
def test_fit_is_independent_of_matrix_storage(storage, adata, fit, reference, tmp_path):
    if storage == "backed":
        adata = anndata.read_h5ad(write_input_file(tmp_path / "a.h5ad", adata), backed="r")
    else:
        adata = adata[:] if storage == "view" else SLIDE.to_anndata(sp.csc_array if storage == "csc" else np.asarray)
    pd.testing.assert_frame_equal(tools.fit_proportions(adata, reference).proportions, fit.proportions)
    adata.file.close()


def test_off_tissue_observations_have_nan_rows(adata, reference):
    adata.obs["in_tissue"] = [0, 0] + [1] * 34
    smoothed = tools.smooth_proportions(tools.fit_proportions(adata, reference), tools.build_graph(adata))
    tools.add_results(adata, smoothed)
    assert smoothed.proportions.isna().all(axis=1).tolist() == [True, True] + [False] * 34
    assert len(smoothed.tables["proportions"]) == 34
    assert adata.obs["spatialdeconv_status"].tolist() == ["off_tissue"] * 2 + ["ok"] * 34


@pytest.mark.filterwarnings("ignore:Observation names")
def test_duplicate_obs_names_are_preserved_across_samples(adata, reference):
    adata = anndata.concat({"a": adata, "b": adata}, label="sample")
    smoothed = tools.smooth_proportions(tools.fit_proportions(adata, reference), tools.build_graph(adata))
    tools.add_results(adata, smoothed)
    assert smoothed.tables["proportions"]["spot"].iloc[-1] == f"b:{SLIDE.spots[-1]}"
    np.testing.assert_array_equal(adata.obsm["proportions"], smoothed.proportions)


def test_existing_asymmetric_graph_matches_built_graph(adata, fit):
    built = tools.build_graph(adata)
    directed = sp.triu(built.graph.to_adjacency_matrix()) + sp.eye_array(36)
    adata.obsp["spatial_connectivities"] = sp.csr_matrix(directed.T)
    existing = tools.get_graph(adata[::-1])
    assert len(existing.edges) == len(built.edges)
    np.testing.assert_allclose(existing.edges["distance"], 50)
    actual, expected = (tools.smooth_proportions(fit, graph, penalty_weight=30) for graph in (existing, built))
    pd.testing.assert_frame_equal(actual.proportions, expected.proportions, atol=1e-6)


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_get_graph_rejects_invalid_weight(weight, adata):
    adata.obsp["spatial_connectivities"] = sp.csr_matrix(([weight], ([0], [1])), shape=(36, 36))
    with pytest.raises(DataError, match=f"has the weight {weight}"):
        tools.get_graph(adata)


def test_smoothing_rejects_graph_with_missing_spots(adata, fit):
    with pytest.raises(DataError, match=f"lacks the spots '{SLIDE.spots[0]}'"):
        tools.smooth_proportions(fit, tools.build_graph(adata[1:]))


def test_smoothing_rejects_smoothed_input(adata, fit):
    graph = tools.build_graph(adata)
    with pytest.raises(UsageError, match="already smoothed"):
        tools.smooth_proportions(tools.smooth_proportions(fit, graph, penalty_weight=1), graph)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"lyer": "X"}, "Did you mean 'layer'"), ({"path": "a"}, "Unknown option"), ({"model": "count"}, "'counts'")],
)
def test_invalid_option_raises_usage_error(options, message, adata, reference):
    with pytest.raises(UsageError, match=message):
        tools.fit_proportions(adata, reference, **options)


def test_reference_options_enable_class_and_cell_fraction_tables(adata):
    types = (*CELL_TYPES[1:3], "merged")
    reference = tools.summarize_reference(
        simulate_reference_cells(),
        merge={"merged": CELL_TYPES[3:]},
        drop=CELL_TYPES[0],
        classes=dict(zip(types, "aab", strict=True)),
        rna_per_cell=dict.fromkeys(types, 2),
    )
    fit = tools.fit_proportions(adata, reference)
    assert tuple(fit.proportions) == types
    assert list(fit.tables["class_proportions"]) == ["spot", "a", "b"]
    np.testing.assert_allclose(fit.tables["cell_fractions"][list(types)], fit.proportions, atol=1e-6)


def test_zero_gene_weight_equals_exclusion_for_least_squares(adata, reference):
    weights = pd.Series(np.arange(60) >= 10, adata.var_names, dtype=float)
    weighted = tools.fit_proportions(adata, reference, model="least-squares", gene_weights=weights)
    excluded = tools.fit_proportions(adata, reference, model="least-squares", exclude=adata.var_names[:10])
    pd.testing.assert_frame_equal(weighted.proportions, excluded.proportions, atol=1e-6)
    with pytest.raises(DataError, match="non-negative weights"):
        tools.fit_proportions(adata, reference, model="least-squares", gene_weights=-weights)


def test_add_results_aligns_subset_by_name(adata, fit):
    subset = adata[[5, 2]].copy()
    tools.add_results(subset, fit)
    np.testing.assert_array_equal(subset.obsm["proportions"], fit.proportions.iloc[[5, 2]])
    subset.obs_names = ["a", "b"]
    with pytest.raises(DataError, match="obs_names"):
        tools.add_results(subset, fit)


def test_add_results_removes_columns_of_previous_result(adata, fit, tmp_path):
    tools.add_results(adata, fit)
    adata = anndata.read_h5ad(write_input_file(tmp_path / "a.h5ad", adata))
    reference = tools.summarize_reference(simulate_reference_cells(), drop="L2/3 IT")
    assert "share_L2_3 IT" in adata.obs
    tools.add_results(adata, tools.fit_proportions(adata, reference))
    assert "share_L2_3 IT" not in adata.obs
    assert adata.obsm["proportions"].shape == (36, 4)


@pytest.mark.parametrize("has_previous_result", [False, True])
def test_add_results_replaces_user_column_only_with_force(has_previous_result, adata, fit):
    if has_previous_result:
        tools.add_results(adata, fit)
    adata.obs["dominant_type"] = "tumor"
    with pytest.raises(DataError, match="obs/dominant_type"):
        tools.add_results(adata, fit)
    assert (adata.obs["dominant_type"] == "tumor").all()
    with collect_events() as events:
        tools.add_results(adata, fit, force=True)
    assert "obs/dominant_type" in events.warnings[0]
    assert adata.obs["dominant_type"].tolist() == fit.proportions.idxmax(axis=1).tolist()
