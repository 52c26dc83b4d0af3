"""Grouped means and modes against pandas, and the colors of categories."""

import numpy as np
import pandas as pd

from spatialdeconv.report import aggregation
from spatialdeconv.report.palettes import build_category_colors, build_label_colors


def test_means_match_pandas():
    rng = np.random.default_rng(0)
    groups, values = rng.integers(-1, 5, 200), rng.random((200, 3))
    values[::7] = np.nan
    expected = pd.DataFrame(values).groupby(groups).mean().reindex(range(6))
    np.testing.assert_allclose(aggregation.compute_means(aggregation.build_membership(groups, 6), values), expected)


def test_modes_match_pandas():
    rng = np.random.default_rng(0)
    groups, codes = rng.integers(0, 40, 200), rng.integers(-1, 4, 200)
    modes = pd.Series(codes[codes >= 0]).groupby(groups[codes >= 0]).agg(lambda values: values.mode().min())
    actual = aggregation.compute_modes(aggregation.build_membership(groups, 41), codes)
    np.testing.assert_array_equal(actual, modes.reindex(range(41), fill_value=-1))


def test_grid_cells_are_centered_on_their_spots():
    coordinates = 8.0 * np.indices((30, 30)).reshape(2, -1) + 3
    membership, centers, side = aggregation.group_into_grid(coordinates, 8, 150)
    assert side == 24
    np.testing.assert_allclose(aggregation.compute_means(membership, coordinates.T), centers.T)


def test_rare_categories_are_merged():
    labels = aggregation.limit_categories(pd.Categorical(["c", "c", "a", "b", None]), 2)
    assert labels.codes.tolist() == [0, 0, 1, 1, -1]


def test_category_colors_are_unique_and_independent_of_count():
    assert len(set(build_category_colors(300))) == len(set(build_label_colors("regions", 300))) == 300
    assert build_category_colors(300)[:50] == build_category_colors(50)
