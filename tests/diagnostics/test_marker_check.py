"""A type is supported only where its own markers are expressed."""

import numpy as np
import pytest

from spatialdeconv.diagnostics.marker_check import MarkerSupport, check_markers
from spatialdeconv.fit.reference_profiles import ReferenceProfiles
from spatialdeconv.numerics.sparse_counts import SparseCounts
from support.simulation import build_signature_reference, normalize_columns, simulate_counts, simulate_proportions


@pytest.fixture
def run_check():
    """Type k has the markers 10 k to 10 k + 9, and the slide has a platform effect but no type 0."""
    rng = np.random.default_rng(0)
    profiles = normalize_columns(np.where(np.arange(200)[:, None] // 10 == np.arange(6), 30.0, 1))
    truth = normalize_columns(((simulate_proportions(rng) + 1e-9) * (np.arange(6) > 0)).T).T
    counts = simulate_counts(rng, truth, normalize_columns(profiles * rng.lognormal(0, 0.6, (200, 1))))
    reference = ReferenceProfiles.from_reference(build_signature_reference(profiles))

    def check_estimate(column_order, first_measured_gene=0):
        is_measured = np.arange(200) >= first_measured_gene
        return check_markers(SparseCounts.from_matrix(counts), truth[:, column_order], reference, is_measured)

    return check_estimate


def test_true_proportions_are_supported(run_check):
    checks = run_check(range(6))
    assert [check.support for check in checks] == [MarkerSupport.TOO_RARE] + [MarkerSupport.SUPPORTED] * 5
    assert sorted(checks[2].gene_indices) == list(range(20, 30))


def test_type_is_unsupported_when_estimated_in_place_of_another(run_check):
    assert run_check([1, 0, 2, 3, 4, 5])[0].support == MarkerSupport.UNSUPPORTED


def test_unmeasured_genes_are_not_markers(run_check):
    assert run_check(range(6), first_measured_gene=20)[1].support == MarkerSupport.NO_MARKERS
