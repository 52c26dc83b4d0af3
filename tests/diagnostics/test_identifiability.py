"""Absorption and pair information under the count model."""

import numpy as np
import pytest

from spatialdeconv.diagnostics.identifiability import PoissonIdentifiability
from spatialdeconv.fit.maximum_likelihood import fit_spots
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts


def test_only_mixtures_of_reference_types_are_absorbable():
    profiles = np.random.default_rng(0).dirichlet(np.ones(200), 4).T
    identifiability = PoissonIdentifiability(profiles[:, :3], np.ones(200))
    absorption = identifiability.compute_absorption(profiles[:, :3] @ [0.2, 0.8, 0])
    np.testing.assert_allclose(absorption.coefficients, [[0.2, 0.8, 0]] * 3, atol=1e-3)
    assert absorption.is_absorbable
    assert not identifiability.compute_absorption(profiles[:, 3]).is_absorbable


def test_pair_information_predicts_simulated_standard_error():
    rng = np.random.default_rng(0)
    profiles = rng.dirichlet(np.full(100, 5), 2).T
    counts = SparseCounts.from_matrix(rng.multinomial(1000, profiles.mean(axis=1), 2000))
    standard_error = fit_spots(counts, CountModel(profiles, np.ones(100))).proportions[:, 0].std()
    information = PoissonIdentifiability(profiles, np.ones(100)).compute_pair_information()[0, 1]
    assert standard_error == pytest.approx((1000 * information) ** -0.5, rel=0.06)
