"""Sensitivity and specificity of the detection of overlapping sections."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from spatialdeconv.graph.section_overlap import SectionOverlapError, validate_single_section
from support.point_patterns import build_lattice, rotate_points, simulate_cells


def detect_overlap(points, **columns):
    try:
        return validate_single_section(KDTree(points), lambda: columns)
    except SectionOverlapError as error:
        return error


@pytest.mark.parametrize("kind", ["square", "hex"])
@pytest.mark.parametrize(("shift", "angle"), [((0.01, 0), 0), ((0.31, 0.17), 0), ((0, 0), 0.4), ((19.3, 0.4), 0)])
@pytest.mark.parametrize("n_sections", [2, 5])
def test_shuffled_lattices_are_detected_without_annotations(kind, shift, angle, n_sections):
    lattice = build_lattice(kind)
    points = np.vstack([rotate_points(lattice, angle * i) + np.multiply(shift, 2**i) for i in range(n_sections)])
    assert "overlapping lattices" in str(detect_overlap(np.random.default_rng(0).permutation(np.round(138 * points))))


def test_equally_shifted_lattices_are_detected_by_column():
    points = np.vstack([build_lattice("hex") + 0.02 * index for index in range(5)])
    assert detect_overlap(points, section=np.repeat(np.arange(5), 24**2)).columns == ("section",)


@pytest.mark.parametrize("n_sections", [2, 8])
def test_irregular_sections_are_detected_by_row_order(n_sections):
    error = detect_overlap(np.vstack([simulate_cells(seed) for seed in range(n_sections)]))
    assert "different row ranges" in str(error)
    assert error.columns == ()


@pytest.mark.parametrize("n_sections", [2, 8])
def test_shuffled_irregular_sections_are_detected_by_column(n_sections):
    rng, sections = np.random.default_rng(0), [simulate_cells(seed) for seed in range(n_sections)]
    points, codes = np.vstack(sections), np.repeat(np.arange(n_sections), list(map(len, sections)))
    order = rng.permutation(len(points))
    error = detect_overlap(points[order], cluster=rng.integers(0, 4, len(points)), bregma=codes[order])
    assert error.columns == ("bregma",)


@pytest.mark.parametrize("kind", ["square", "rectangular", "hex"])
@pytest.mark.parametrize("occupancy", [1, 0.5, 0.1])
@pytest.mark.parametrize("jitter", [0, 0.02, 0.1])
def test_single_lattice_is_accepted(kind, occupancy, jitter):
    rng, lattice = np.random.default_rng(0), build_lattice(kind, 40)
    lattice = lattice[rng.random(len(lattice)) < occupancy]
    column, row = (np.unique(axis, return_inverse=True)[1] for axis in lattice.T)
    points = np.round(rotate_points(lattice + rng.normal(0, jitter, lattice.shape), 0.01) * 20)
    assert detect_overlap(points, cluster=rng.integers(0, 5, len(points)), row=row, column=column) is None


@pytest.mark.parametrize("pitch", [2.9, 4.4, 7.3, 13.7])
def test_rotated_lattice_with_integer_coordinates_is_accepted(pitch):
    for angle in np.linspace(0, np.pi / 4, 12):
        assert detect_overlap(np.round(pitch * rotate_points(build_lattice("square", 40), angle))) is None


def test_lattice_with_placeholder_coordinates_is_accepted():
    assert detect_overlap(np.vstack([build_lattice("hex", 30) + 5, np.zeros((90, 2))])) is None


def test_lattice_with_adjacent_irregular_spots_is_accepted():
    irregular_points = -20 * np.random.default_rng(0).random((900, 2))
    assert detect_overlap(np.vstack([build_lattice("hex", 30) + 5, irregular_points])) is None


def test_collinear_spots_are_accepted():
    assert detect_overlap(np.outer(np.random.default_rng(0).random(900), [1, 0.7])) is None


def test_rectangular_lattice_with_alternating_labels_is_accepted():
    parity = np.add(*np.divmod(np.arange(1600), 40)) % 2
    assert detect_overlap(build_lattice("rectangular", 40)[:, ::-1], parity=parity) is None


def test_rows_sorted_by_intermixed_types_are_accepted():
    points = simulate_cells(0)
    assert detect_overlap(points, cell_type=np.arange(len(points)) * 6 // len(points)) is None


def test_duplicate_cells_at_field_of_view_border_are_accepted():
    points = simulate_cells(0)
    border_points = points[np.abs(points[:, 0] - 22) < 0.3]
    field = np.append(points[:, 0] > 22, border_points[:, 0] <= 22).astype(int)
    assert detect_overlap(np.vstack([points, border_points + 0.01]), field=field) is None


def test_disjoint_sections_are_accepted():
    points = simulate_cells(0)
    assert detect_overlap(np.vstack([points, points + 50]), section=np.repeat([0, 1], len(points))) is None
