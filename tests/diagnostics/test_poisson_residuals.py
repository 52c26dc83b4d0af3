"""The mismatch score, its flag and the residual programs, on simulated slides."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

from spatialdeconv.config.analysis import ResidualSettings
from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.diagnostics.poisson_residuals import PoissonResidualModel
from spatialdeconv.fit.maximum_likelihood import fit_spots
from spatialdeconv.fit.reference_profiles import ReferenceProfiles, normalize_columns
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts

N_SPOTS = 1500
N_TYPES = 6
SETTINGS = ResidualSettings(flag_rate=0.01, programs=3)


def diagnose_simulated_slide(depth=300, depth_sd=0.5, overdispersion=0, n_genes=400, n_affected=0, contaminate=False):
    """Return the diagnostics of a slide with a platform effect, and the profile of a type that the reference lacks.

    That type makes up half of the first `n_affected` spots and, with `contaminate`, half of the last fitted profile.
    """
    rng, shape = np.random.default_rng(1), (n_genes, N_TYPES + 1)
    markers = (rng.random(shape) < 0.08) * rng.uniform(1.5, 3.5, shape)
    profiles = normalize_columns(np.exp(rng.normal(0, 1.2, (n_genes, 1)) + rng.normal(0, 0.3, shape) + markers))
    slide_profiles = normalize_columns(profiles * rng.lognormal(0, 0.4, (n_genes, 1)))
    amounts = np.column_stack([rng.dirichlet(np.full(N_TYPES, 0.4), N_SPOTS), np.arange(N_SPOTS) < n_affected])
    rates = normalize_columns(amounts.T).T @ slide_profiles.T * rng.lognormal(np.log(depth), depth_sd, (N_SPOTS, 1))
    noise = rng.gamma(1 / overdispersion, overdispersion, rates.shape) if overdispersion else 1
    counts = SparseCounts.from_matrix(rng.poisson(rates * noise))
    means = rng.poisson(profiles[:, :-1] * 250 * n_genes) / 100
    reference = ReferenceProfiles.from_reference(
        Reference("reference", pd.DataFrame(), tuple("abcdef"), means, means, np.full(N_TYPES, 100))
    )
    contaminated_profiles = np.column_stack([slide_profiles[:, :-2], slide_profiles[:, -2:].mean(axis=1)])
    model = CountModel(contaminated_profiles if contaminate else reference.proportions, np.ones(n_genes))
    rows, proportions = rng.permutation(np.flatnonzero(counts.spot_totals > 0)), fit_spots(counts, model).proportions
    residual_model = PoissonResidualModel(counts, model, proportions, reference, rows, SETTINGS, seed=0)
    return residual_model.compute_diagnostics(), profiles[:, -1]


@pytest.mark.parametrize(
    "parameters",
    [{"depth": 10}, {"depth": 100}, {"depth": 10_000}, {"depth_sd": 2}, {"overdispersion": 0.5}, {"n_genes": 3000}],
    ids=str,
)
def test_false_positives_are_controlled_when_reference_is_complete(parameters):
    diagnostics, _ = diagnose_simulated_slide(**parameters)
    spots = pd.DataFrame(diagnostics.spot_columns).dropna().sort_values("total_counts")
    assert diagnostics.programs.names == []
    assert max(tercile.mean() for tercile in np.array_split(spots["flagged"].to_numpy(), 3)) <= SETTINGS.flag_rate
    assert abs(spearmanr(spots["mismatch"], spots["total_counts"]).statistic) < 0.25


@pytest.mark.parametrize(
    "parameters",
    [{"n_affected": 20}, {"n_affected": 600}, {"n_affected": 100, "n_genes": 3000, "depth": 1000}],
    ids=str,
)
def test_program_recovers_missing_type(parameters):
    diagnostics, true_profile = diagnose_simulated_slide(**parameters)
    programs, n_affected = diagnostics.programs, parameters["n_affected"]
    assert diagnostics.spot_columns["flagged"][:n_affected].mean() > 0.9
    assert programs.names == ["program_1"]
    assert programs.proportions[:n_affected].mean() == pytest.approx(0.5, abs=0.2)
    assert np.abs(programs.reference_scale_profiles[:, 0] - true_profile).sum() / 2 < 0.3


def test_missing_type_is_detected_when_fitted_profile_absorbs_it():
    diagnostics, _ = diagnose_simulated_slide(n_affected=200, contaminate=True)
    assert diagnostics.spot_columns["flagged"][:200].mean() > 0.9
    assert diagnostics.programs.names == ["program_1"]
