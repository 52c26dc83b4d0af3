import numpy as np
import pandas as pd
import pytest

from spatialdeconv.config.analysis import FitSettings, SweepSettings
from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.errors import UsageError
from spatialdeconv.sweep.sensitivity import assign_verdicts
from spatialdeconv.sweep.variants import (
    ModelVariant,
    bootstrap_reference,
    build_reference_factories,
    list_corrections,
    plan_model_variants,
    plan_variants,
)

SIGNATURES = Reference("signatures.tsv", pd.DataFrame(), ("A", "B"), np.ones((3, 2)))


def test_product_lists_each_combination_once():
    variants = plan_variants(["r", "s"], ["g", "h", "i"], 3, [1, 3, 10], product=True)
    combinations = {(variant.reference, variant.graph, variant.penalty_weight) for variant in variants}
    assert len(combinations) == len(variants) == 2 * 3 * 4
    assert (variants[0].factor, variants[0].penalty_weight, variants[-1].factor) == ("baseline", 3, "several")


@pytest.mark.parametrize(
    ("fit_settings", "expected"),
    [
        (FitSettings(), ["configured", "no_profile_learning", "no_platform_factors"]),
        (FitSettings(learn_profiles=False), ["configured", "no_platform_factors"]),
        (FitSettings(model="least-squares"), ["configured"]),
    ],
)
def test_only_enabled_corrections_are_varied(fit_settings, expected):
    assert list_corrections(fit_settings, SweepSettings()) == expected


@pytest.mark.parametrize(("product", "n_models"), [(False, 4), (True, 6)])
def test_model_variants_cover_every_variant(product, n_models):
    settings = SweepSettings(product=product)
    variants = plan_variants(["r", "s"], ["g", "h"], 3, [1], product, list_corrections(FitSettings(), settings))
    model_variants = plan_model_variants(["r", "s"], FitSettings(), settings)
    assert (model_variants[0], len(model_variants)) == (ModelVariant(), n_models)
    assert set(model_variants) == {variant.to_model_variant("r") for variant in variants}


def test_type_is_not_robust_when_disabled_correction_shifts_it():
    changes = pd.DataFrame({"variant": "v001", "type": ["A", "B"], "shift": [0.3, 0.1], "residual_change": 0.0})
    verdicts = assign_verdicts(changes.assign(assumption="corrections"), ["A", "B"])
    expected = [["dependent_on_corrections", "v001", 0.3], ["robust", "", 0.1]]
    assert verdicts[["verdict", "evidence", "corrections_shift"]].to_numpy().tolist() == expected


def test_bootstrap_standard_deviation_equals_standard_error_of_mean():
    means, variances = np.full((20_000, 2), 3.0), np.full((20_000, 2), [8, np.nan])
    reference = Reference("cells", pd.DataFrame(), ("A", "B"), means, variances, np.array([50, np.nan]))
    resampled = bootstrap_reference(reference, [0]).means
    np.testing.assert_allclose([resampled.mean(axis=0), resampled.std(axis=0)], [[3, 3], [0.4, 0]], atol=0.01)


def test_bootstrap_rejects_signature_table():
    with pytest.raises(UsageError, match="--perturb"):
        build_reference_factories({"baseline": SIGNATURES}, SweepSettings(bootstraps=1), seed=0)


def test_reference_name_is_rejected_when_reserved_for_variant():
    with pytest.raises(UsageError, match="'perturbed 1'"):
        build_reference_factories({"perturbed 1": SIGNATURES}, SweepSettings(perturbations=1), seed=0)
