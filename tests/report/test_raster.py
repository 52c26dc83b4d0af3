"""Rasterization of spots."""

import numpy as np
import pandas as pd
import pytest

from spatialdeconv.report.raster import Canvas, compute_layout
from spatialdeconv.report.sections.proportions import build_type_canvas


@pytest.mark.parametrize("side_length", [30, 250, 700])
def test_lattice_is_rasterized_without_gaps(side_length):
    x, y = np.divmod(np.arange(side_length**2), side_length)
    canvas = Canvas(compute_layout(pd.DataFrame({"x": 8.0 * x, "y": 8.0 * y})), 400)
    pixel_bins = canvas.pixel_bins.reshape(canvas.height, canvas.width)
    assert (pixel_bins[15:-15, 15:-15] >= 0).all()
    assert pixel_bins.size < 2 * 400**2


def test_layout_separates_samples_with_equal_coordinates():
    x, y = np.divmod(np.tile(np.arange(200.0), 2), 20)
    layout = compute_layout(pd.DataFrame({"x": x, "y": y, "sample": np.repeat(["left", "right"], 200)}))
    assert np.unique(layout.coordinates, axis=1).shape == (2, 400)


def test_type_map_size_is_bounded_when_values_are_incompressible():
    rng, n_types = np.random.default_rng(0), 100
    canvas = build_type_canvas(compute_layout(pd.DataFrame(rng.random((1_000_000, 2)), columns=["x", "y"])), n_types)
    figure = canvas.render_continuous_map("", "", rng.random(canvas.membership.shape[0]), 1)
    assert 2 * n_types * len(figure.data_uri) < 9e6
