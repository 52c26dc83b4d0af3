"""Objects written by R, compared with the same simulated data as CSV. `write_fixtures.R` writes both."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from spatialdeconv.errors import CorruptFileError, DataError, NonCountDataError
from support.vendor_writers import read_dense_counts, read_reference_from, read_slide_from

FIXTURES = Path(__file__).parent
SLIDE_TABLE = pd.read_csv(FIXTURES / "slide.csv", index_col=0)
CELL_TABLE = pd.read_csv(FIXTURES / "reference.csv", index_col=0)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("slide_seurat5.rds", None),
        ("slide_seurat5_row_first.rds", None),
        ("slide_spe.rds", None),
        ("workspace_seurat4.RData", "slide"),
    ],
)
def test_slide_matches_csv(name, table):
    slide = read_slide_from(FIXTURES / name, table=table)
    assert list(slide.spots) == list(SLIDE_TABLE.index)
    assert slide.samples is None
    np.testing.assert_array_equal(read_dense_counts(slide), SLIDE_TABLE[slide.genes["name"]])
    np.testing.assert_array_equal(slide.coordinates, SLIDE_TABLE[["x", "y"]])
    assert list(slide.annotations["layer"]()) == list(SLIDE_TABLE["layer"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("reference_seurat5_split.rds", {}),
        ("reference_seurat5_split.rds", {"label": "active.ident"}),
        ("reference_sce.rds", {}),
        ("workspace_seurat4.RData", {"table": "reference"}),
    ],
)
def test_reference_matches_csv(name, options):
    reference = read_reference_from(FIXTURES / name, class_column="lineage", **options)
    expected = CELL_TABLE.drop(columns="lineage").groupby("cell_type").mean().T
    assert (reference.types, reference.classes) == (tuple(expected), ("immune", "neural", "immune"))
    np.testing.assert_allclose(reference.means, expected.loc[reference.genes["name"]])


def test_fit_gives_equal_proportions_for_r_objects_and_csv(run_cli, tmp_path):
    pairs = [("slide.csv", "reference.csv"), ("slide_seurat5.rds", "reference_sce.rds")]
    pairs.append(("slide_spe.rds", "reference_seurat5_split.rds"))
    for slide, reference in pairs:
        run_cli("fit", FIXTURES / slide, "-r", FIXTURES / reference, "-o", tmp_path / slide)
    expected, *tables = (pd.read_parquet(tmp_path / slide / "proportions.parquet") for slide, _ in pairs)
    for table in tables:
        pd.testing.assert_frame_equal(table, expected, atol=1e-6)


def test_split_layers_are_joined_by_gene_name():
    slide = read_slide_from(FIXTURES / "merged_panels.rds")
    expected = CELL_TABLE.iloc[:, :30].copy()
    expected.iloc[:45, 20:] = expected.iloc[45:, :10] = 0
    np.testing.assert_array_equal(read_dense_counts(slide), expected.loc[slide.spots, slide.genes["name"]])


def test_images_define_samples_except_for_crops():
    slide = read_slide_from(FIXTURES / "slide_two_images.rds")
    assert list(slide.samples) == ["left"] * 18 + ["right"] * 18


def test_table_option_selects_assay():
    assert len(read_reference_from(FIXTURES / "reference_seurat5_split.rds", table="ADT").genes) == 3


def test_matrix_is_read_as_signatures():
    reference = read_reference_from(FIXTURES / "signatures.rds")
    assert (reference.types, reference.means.shape) == (("B cell", "L2/3 IT", "Tγδ"), (30, 3))


@pytest.mark.parametrize(
    ("name", "error_type", "message"),
    [
        ("workspace_seurat4.RData", DataError, "'slide', 'reference'.*--reference-table"),
        ("reference_without_counts.rds", NonCountDataError, "log-transformed"),
        ("reference_delayed.rds", DataError, "DelayedMatrix.*dgCMatrix"),
    ],
)
def test_unusable_object_is_rejected(name, error_type, message):
    with pytest.raises(error_type, match=message):
        read_reference_from(FIXTURES / name)


@pytest.mark.parametrize("is_compressed", [True, False])
@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.999])
def test_truncated_file_is_rejected(tmp_path, is_compressed, fraction):
    content = (FIXTURES / "slide_seurat5.rds").read_bytes()
    content = content if is_compressed else gzip.decompress(content)
    (tmp_path / "a.rds").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(CorruptFileError):
        read_slide_from(tmp_path / "a.rds")
