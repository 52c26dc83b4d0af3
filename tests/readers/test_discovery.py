import logging

import pytest

from spatialdeconv.config.inputs import SpotsSource
from spatialdeconv.readers.discovery import list_input_files
from spatialdeconv.readers.registry import FORMATS
from support.vendor_writers import (
    SLIDE_WRITERS,
    read_slide_from,
    simulate_small_slide,
    write_input_file,
    write_tenx_mex,
)

SLIDE = simulate_small_slide()


@pytest.mark.parametrize("layout", SLIDE_WRITERS)
def test_listed_input_files_cover_files_read(layout, tmp_path):
    path = SLIDE_WRITERS[layout](tmp_path, SLIDE)
    listed_files = list_input_files(path, SpotsSource(path=path))
    assert all(any(map(file.is_relative_to, listed_files)) for file in read_slide_from(path).files)


def test_input_listing_emits_no_log_records(tmp_path, caplog):
    path = SLIDE_WRITERS["visium_hd"](tmp_path, SLIDE)
    with caplog.at_level(logging.INFO, "spatialdeconv"):
        files = list_input_files(path, SpotsSource(path=path, bin_size=16))
    assert files[0].parent.name == "square_016um"
    assert caplog.records == []


def test_input_listing_returns_path_when_file_is_missing(tmp_path):
    assert list_input_files(tmp_path / "missing.h5ad") == [tmp_path / "missing.h5ad"]


def test_format_patterns_have_unique_ranks():
    ranks = [rank for spec in FORMATS for rank in spec.patterns.values()]
    assert len(set(ranks)) == len(ranks)


@pytest.mark.parametrize(
    ("matrix_prefixes", "coordinate_prefixes", "is_match"),
    [
        (["S1_", "S2_"], ["S1_spatial_", "S2_spatial_"], True),
        (["S1_filtered_feature_bc_matrix_", "S2_filtered_feature_bc_matrix_"], ["S1_", "S2_"], True),
        (["S1_"], ["S10_"], False),
        (["S1_", "S1_again_"], ["S1_again_"], False),
        (["S1_", "S2_"], [""], False),
    ],
)
def test_coordinates_match_only_when_prefix_is_unambiguous(matrix_prefixes, coordinate_prefixes, is_match, tmp_path):
    matrix_paths = [write_tenx_mex(tmp_path, SLIDE, prefix) for prefix in matrix_prefixes]
    coordinate_paths = [tmp_path / f"{prefix}tissue_positions.csv" for prefix in coordinate_prefixes]
    for path in coordinate_paths:
        write_input_file(path, SLIDE.to_tissue_positions())
    assert read_slide_from(matrix_paths[0]).files[3:] == ((coordinate_paths[0],) if is_match else ())
