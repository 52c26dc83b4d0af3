"""Reading slides: every vendor format, bin selection, samples, and invalid files."""

import json
from dataclasses import replace

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from spatialdeconv.cli import invoke
from spatialdeconv.errors import DataError, NonCountDataError
from spatialdeconv.runtime.events import collect_events
from support import vendor_writers
from support.vendor_writers import (
    GENE_SYMBOLS,
    SLIDE_WRITERS,
    read_dense_counts,
    read_slide_from,
    simulate_reference_cells,
    simulate_small_slide,
    write_input_file,
)

SLIDE = simulate_small_slide()
NORMALIZED_COUNTS = SLIDE.counts / SLIDE.counts.sum(axis=1, keepdims=True) * 1e4
FLOAT_FORMATS = ["h5ad", "h5ad_csc", "h5ad_dense", "slide_seq", "curio"]


def fit_slide(directory, slide_path):
    reference_path = write_input_file(directory / "reference/cells.h5ad", simulate_reference_cells())
    assert invoke(["fit", str(slide_path), "-r", str(reference_path), "-o", str(directory / "fit")]) == 0
    return pd.read_parquet(directory / "fit/proportions.parquet").drop(columns="spot")


def concatenate_samples(sample_column, **options):
    return anndata.concat({"a": SLIDE.to_anndata(), "b": SLIDE.to_anndata()}, label=sample_column, **options)


@pytest.fixture(scope="module")
def expected_proportions(tmp_path_factory):
    directory = tmp_path_factory.mktemp("expected")
    return fit_slide(directory, SLIDE_WRITERS["h5ad"](directory, SLIDE))


@pytest.mark.parametrize("format_name", SLIDE_WRITERS)
def test_slide_and_proportions_are_independent_of_format(format_name, tmp_path, expected_proportions):
    path = SLIDE_WRITERS[format_name](tmp_path / "slide", SLIDE)
    slide = read_slide_from(path)
    assert list(slide.genes["name"]) == GENE_SYMBOLS
    np.testing.assert_array_equal(read_dense_counts(slide), SLIDE.counts)
    np.testing.assert_allclose(slide.coordinates, SLIDE.coordinates)
    assert slide.samples is None
    pd.testing.assert_frame_equal(fit_slide(tmp_path, path), expected_proportions, atol=1e-6)


@pytest.mark.parametrize("format_name", SLIDE_WRITERS)
def test_counts_are_independent_of_block_and_buffer_sizes(format_name, tmp_path, monkeypatch):
    monkeypatch.setattr("spatialdeconv.datatypes.count_source.BLOCK_ENTRIES", 100)
    monkeypatch.setattr("spatialdeconv.readers.chunked_matrices.BLOCK_ENTRIES", 100)
    monkeypatch.setattr("spatialdeconv.readers.chunked_matrices._MAX_BUFFER_BYTES", 1000)
    monkeypatch.setattr("spatialdeconv.readers.tabular.parser._BATCH_BYTES", 1)
    monkeypatch.setattr("spatialdeconv.readers.tabular.parser._WIDE_TABLE_THRESHOLD", 10)
    slide = read_slide_from(SLIDE_WRITERS[format_name](tmp_path, SLIDE))
    for _ in range(2):
        np.testing.assert_array_equal(read_dense_counts(slide), SLIDE.counts)


def test_visium_hd_options_select_bins_or_cells(tmp_path):
    vendor_writers.write_segmented(vendor_writers.write_visium_hd(tmp_path / "outs", SLIDE), simulate_small_slide(3))
    assert read_slide_from(tmp_path).metadata["bin_size"] == 8
    for options, seed in (({"bin_size": 16}, 9), ({"segmented": True}, 3)):
        counts = read_dense_counts(read_slide_from(tmp_path, **options))
        np.testing.assert_array_equal(counts, simulate_small_slide(seed).counts)


def test_unavailable_spatial_unit_is_rejected(tmp_path):
    vendor_writers.write_visium_hd(tmp_path, SLIDE)
    with pytest.raises(DataError, match=r"2, 8, 16 µm.* 4"):
        read_slide_from(tmp_path, bin_size=4)
    with pytest.raises(DataError, match="bins of size 2"):
        read_slide_from(tmp_path / "binned_outputs/square_002um", bin_size=8)
    with pytest.raises(DataError, match="is not segmented"):
        read_slide_from(write_input_file(tmp_path / "a.h5ad", SLIDE.to_anndata()), segmented=True)


def test_gem_records_are_aggregated_by_cell_or_bin(tmp_path):
    records = "geneID\tx\ty\tUMICount\tCellID\na\t0\t0\t1\t7\na\t2\t4\t2\t7\nb\t10\t0\t4\t9\n"
    path = write_input_file(tmp_path / "a.gem", records)
    cells, bins = read_slide_from(path), read_slide_from(path, bin_size=20)
    assert list(cells.spots) == ["7", "9"]
    assert cells.coordinates.tolist() == [[1, 2], [10, 0]]
    assert read_dense_counts(cells).tolist() == [[3, 0], [0, 4]]
    assert read_dense_counts(bins).tolist() == [[3, 4]]


def test_discovery_ignores_positions_with_other_prefix(tmp_path):
    matrix_path = vendor_writers.write_geo(tmp_path, SLIDE)
    (tmp_path / "GSM2_b_tissue_positions_list.csv.gz").unlink()
    assert read_slide_from(matrix_path).coordinates is None
    with pytest.raises(DataError, match="count matrices"):
        read_slide_from(tmp_path)


def test_spot_without_coordinates_is_retained(tmp_path):
    coordinates_path = write_input_file(tmp_path / "where.csv", SLIDE.to_tissue_positions()[:-1])
    with collect_events() as events:
        slide = read_slide_from(write_input_file(tmp_path / "a.csv", SLIDE.to_frame()), coordinates=coordinates_path)
    assert list(slide.spots) == SLIDE.spots
    assert "1 of 36 spots have no coordinates" in events.warnings[0]
    np.testing.assert_array_equal(slide.coordinates, [[np.nan] * 2, *SLIDE.coordinates[1:]])


@pytest.mark.parametrize("format_name", FLOAT_FORMATS)
@pytest.mark.parametrize(
    ("values", "scale"),
    [
        (np.log1p(NORMALIZED_COUNTS), "log"),
        (np.log2(SLIDE.counts + 1), "log"),
        (NORMALIZED_COUNTS - NORMALIZED_COUNTS.mean(), "negative"),
    ],
)
def test_nonlinear_scale_is_rejected_despite_fractional_counts(format_name, values, scale, tmp_path):
    with pytest.raises(NonCountDataError, match=f"contains {scale}"):
        read_slide_from(SLIDE_WRITERS[format_name](tmp_path, replace(SLIDE, counts=values)), fractional_counts=True)


@pytest.mark.parametrize("format_name", FLOAT_FORMATS)
def test_linear_scale_requires_fractional_counts(format_name, tmp_path):
    values = NORMALIZED_COUNTS / 1e4
    path = SLIDE_WRITERS[format_name](tmp_path, replace(SLIDE, counts=values))
    with pytest.raises(NonCountDataError, match="--fractional-counts"):
        read_slide_from(path)
    np.testing.assert_allclose(read_dense_counts(read_slide_from(path, fractional_counts=True)), values, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:Observation names")
def test_graph_has_no_edges_between_samples(tmp_path, run_cli):
    path = write_input_file(tmp_path / "a.h5ad", concatenate_samples("library_id"))
    run_cli("build-graph", path, "-o", tmp_path / "graph.parquet")
    edges = pd.read_parquet(tmp_path / "graph.parquet")
    assert len(edges) == 120
    assert (edges["source"].str[:2] == edges["target"].str[:2]).all()


@pytest.mark.filterwarnings("ignore:Observation names")
def test_duplicate_barcodes_require_sample_column(tmp_path, run_cli):
    path = write_input_file(tmp_path / "a.h5ad", concatenate_samples("which"))
    assert "--sample-column" in run_cli("check", path, exit_status=1).stderr
    assert read_slide_from(path, sample_column="which").spots[-1] == f"b:{SLIDE.spots[-1]}"


def test_barcode_affixes_identify_samples(tmp_path):
    path = write_input_file(tmp_path / "a.h5ad", concatenate_samples("which", index_unique="_"))
    assert read_slide_from(path).metadata["samples"] == ["a", "b"]


def test_check_reports_overlapping_sections_when_spots_are_renamed(tmp_path, run_cli):
    adata = concatenate_samples("which", index_unique="_")
    adata.obs_names = [f"s{index}" for index in range(adata.n_obs)]
    output = run_cli("check", write_input_file(tmp_path / "a.h5ad", adata), "--json").stdout
    assert "--sample-column" in json.loads(output)["problems"][0]


def test_aggr_library_suffixes_identify_samples(tmp_path):
    spots = SLIDE.spots + [name.replace("-1", "-2") for name in SLIDE.spots]
    aggregate = vendor_writers.SmallSlide(spots, np.vstack([SLIDE.counts] * 2), np.vstack([SLIDE.coordinates] * 2))
    vendor_writers.write_tenx_hdf5(tmp_path / "filtered_feature_bc_matrix.h5", aggregate)
    write_input_file(tmp_path / "aggr_tissue_positions.csv", aggregate.to_tissue_positions())
    slide = read_slide_from(tmp_path)
    assert list(slide.spots) == spots
    assert list(slide.samples) == ["1"] * 36 + ["2"] * 36


def test_nested_sample_columns_are_combined(tmp_path):
    rows = "".join(f"s,0,0,{sample},{section}\n" for sample in "ab" for section in "12")
    slide = read_slide_from(write_input_file(tmp_path / "a.csv", "spot,x,y,sample,section\n" + rows))
    assert list(slide.spots) == ["a/1:s", "a/2:s", "b/1:s", "b/2:s"]


@pytest.mark.parametrize("format_name", ["h5ad", "space_ranger_1", "geo", "segmented", "xenium", "curio", "stereo_seq"])
@pytest.mark.parametrize("remaining_fraction", [0, 0.5])
def test_truncated_file_error_includes_path(format_name, remaining_fraction, tmp_path, run_cli):
    path = SLIDE_WRITERS[format_name](tmp_path, SLIDE)
    for file_path in read_slide_from(path).files:
        if remaining_fraction and file_path.suffix == ".csv":  # a truncated CSV can be a valid table of fewer spots
            continue
        contents = file_path.read_bytes()
        file_path.write_bytes(contents[: int(len(contents) * remaining_fraction)])
        assert file_path.name in run_cli("check", path, exit_status=1).stderr.splitlines()[-1]
        file_path.write_bytes(contents)


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.rds", b"RDX3", "R object"),
        ("a.xlsx", b"PK", "workbook"),
        ("a.h5ad", b"<html>", "no HDF5 signature"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0", "not UTF-8"),
        ("a.csv", "spot,a\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", "spot,a,b\n", "no rows"),
        ("a.txt", "Just a note\nof two lines\n", "not a number"),
        ("a.mtx", "%%MatrixMarket matrix coordinate integer general\n1 1 0\n", "no barcodes.tsv"),
        ("a.h5ad", anndata.AnnData(sp.csr_matrix((0, 3), dtype=np.float32)), "is empty"),
        ("a.h5ad", anndata.AnnData(obs=pd.DataFrame(index=["a"])), "no matrix"),
    ],
)
def test_unsupported_file_error_states_cause(file_name, content, message, tmp_path, run_cli):
    assert message in run_cli("check", write_input_file(tmp_path / file_name, content), exit_status=1).stderr


def test_matrix_market_accepts_transposed_matrix_and_indexed_name_files(tmp_path):
    matrix_path = vendor_writers.write_matrix_market(tmp_path / "counts.mtx", SLIDE.counts)
    write_input_file(tmp_path / "barcodes.csv", pd.DataFrame({"x": SLIDE.spots}).to_csv())
    gene_lines = "".join(f"{entrez_id}\t{name}\n" for entrez_id, name in enumerate(GENE_SYMBOLS, 1))
    write_input_file(tmp_path / "genes.tsv", gene_lines)
    slide = read_slide_from(matrix_path)
    assert list(slide.spots) == SLIDE.spots
    assert list(slide.genes["name"]) == GENE_SYMBOLS
    np.testing.assert_array_equal(read_dense_counts(slide), SLIDE.counts)
    write_input_file(tmp_path / "barcodes.csv", "\n".join(["T" * 16, *SLIDE.spots]))
    with pytest.raises(DataError, match=r"barcodes\.csv.* 37"):
        read_slide_from(matrix_path)
