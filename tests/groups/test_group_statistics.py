"""The statistics of `compare` and `niches`, against SciPy and simulated nulls."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage, stats

from spatialdeconv.analysis.compare import CompareSample, compare_composition
from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.groups.agreement import compute_agreement
from spatialdeconv.groups.clustering import fit_niche_model
from spatialdeconv.groups.colocation import ENRICHMENT_MARGIN, estimate_enrichment
from spatialdeconv.groups.inference import StudentEstimate
from spatialdeconv.groups.spatial_errors import SpatialBlocks, estimate_spatial_errors

SIDE = 30
GRID = np.indices((SIDE, SIDE)).reshape(2, -1).T.astype(float)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compare_units(first, second, is_paired=False):
    """Compare two arrays of shape (n_units, n_types), each unit being a slide of one spot."""
    samples = []
    for group, values in (("a", first), ("b", second)):
        for index, row in enumerate(values):
            estimate = ProportionEstimate("slide", pd.Index(["spot"]), tuple("vwxyz"), row[None])
            unit = str(index) if is_paired else f"{group}{index}"
            samples.append(CompareSample(estimate, pd.Categorical([group]), pd.Categorical([unit])))
    return compare_composition(samples).contrasts


@pytest.mark.parametrize("is_paired", [False, True])
def test_unit_contrast_matches_scipy(rng, is_paired):
    first, second = rng.dirichlet(np.full(5, 3), (2, 5))
    actual = compare_units(first, second, is_paired)
    expected = stats.ttest_rel(second, first) if is_paired else stats.ttest_ind(second, first, equal_var=False)
    np.testing.assert_allclose(actual["p_value"], expected.pvalue)
    np.testing.assert_allclose(actual[["lower", "upper"]].T, expected.confidence_interval())
    assert set(actual["n_units"]) == {5 if is_paired else 10}


def test_contrast_has_no_p_value_when_group_has_one_unit(rng, caplog):
    actual = compare_units(rng.dirichlet(np.ones(5), 1), rng.dirichlet(np.ones(5), 4))
    assert actual[["lower", "p_value", "q_value"]].isna().all(axis=None)
    assert actual["difference"].notna().all()
    assert "Too few units" in caplog.text


def test_relative_ratio_ignores_dilution(rng):
    first = rng.dirichlet(np.full(5, 400), 6)
    second = first * [4, 1, 1, 1, 1]
    actual = compare_units(first, second / second.sum(axis=1, keepdims=True))
    assert (actual["q_value"] < 0.05).all()
    assert list(actual["ratio_q_value"] < 0.05) == [True, False, False, False, False]


@pytest.mark.parametrize(("sigma", "min_rate"), [(0, 0.005), (3, 0.001)])
def test_spatial_test_holds_level_on_null_fields(rng, sigma, min_rate):
    fields = ndimage.gaussian_filter(rng.normal(size=(SIDE, SIDE, 1000)), sigma, axes=(0, 1)).reshape(SIDE**2, -1)
    halves = np.split(np.arange(SIDE**2), 2)
    regions = [SpatialBlocks.from_rows(GRID, rows) for rows in halves]
    errors = estimate_spatial_errors(regions, [blocks.compute_means(fields) for blocks in regions])
    p_values = StudentEstimate(
        fields[halves[1]].mean(axis=0) - fields[halves[0]].mean(axis=0), *errors
    ).compute_p_values()
    assert min_rate <= np.mean(p_values < 0.05) <= 0.075


@pytest.mark.parametrize("is_coupled", [False, True])
def test_enrichment_separates_coupling_from_closure(rng, is_coupled):
    abundances = rng.gamma([6, 3, 1, 1, 1, 1], size=(SIDE**2, 6))
    if is_coupled:
        abundances[:, 5] = abundances[:, 4]
    proportions = abundances / abundances.sum(axis=1, keepdims=True)
    blocks = SpatialBlocks.from_rows(GRID, np.arange(SIDE**2))
    enrichment, correlations = estimate_enrichment(proportions, proportions, blocks)
    np.testing.assert_allclose(correlations, np.corrcoef(proportions.T)[np.triu_indices(6, 1)])
    assert list(enrichment.compute_p_values(ENRICHMENT_MARGIN) < 0.05) == [False] * 14 + [is_coupled]


def test_niche_count_matches_number_of_clusters(rng):
    neighborhoods = np.concatenate([rng.dirichlet(10 + 100 * row, 60) for row in np.eye(4)])
    labels = fit_niche_model([neighborhoods], None, False, 0).assign_niches(neighborhoods).reshape(4, -1)
    assert sorted(labels[:, 0]) == [0, 1, 2, 3]
    assert (labels == labels[:, :1]).all()


def test_niche_count_is_capped_when_neighborhoods_are_identical():
    assert len(fit_niche_model([np.full((20, 4), 0.25)], 3, False, 0).centers) == 1


def test_agreement_reports_only_repeated_annotations():
    compositions = pd.DataFrame({"x": [0.1, 0.2, 0.6, 0.9], "y": [0.9, 0.8, 0.4, 0.1]}, list("abcd"))
    annotations = pd.DataFrame({"patient": list("ppqq"), "slide": ["1", "2", "", ""]}, list("abcd"))
    [actual] = compute_agreement(compositions, annotations).itertuples(index=False)
    assert tuple(actual) == pytest.approx(("patient", 2, 0.2, 0.6, 1, "c", "d", 0.3))
