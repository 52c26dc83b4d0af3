"""The combinations of corrections, reference, graph and λ that a sweep fits, and its resampled references."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from spatialdeconv.config.analysis import FitSettings, SweepSettings
from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.errors import UsageError
from spatialdeconv.preprocessing.reference_edits import drop_types

CONFIGURED_CORRECTIONS = "configured"
# The other values of `Variant.corrections`, each with the key of `FitSettings` that it disables.
_DISABLED_SETTINGS = {"no_profile_learning": "learn_profiles", "no_platform_factors": "platform_factors"}


@dataclass(frozen=True)
class ModelVariant:
    """The factors that determine an independent fit. The default is the baseline."""

    reference: str | None = None  # None for the baseline reference, whatever its name
    corrections: str = CONFIGURED_CORRECTIONS

    def apply_to(self, settings: FitSettings) -> FitSettings:
        """Return `settings` without the correction that this variant disables."""
        key = _DISABLED_SETTINGS.get(self.corrections)
        return settings if key is None else settings.model_copy(update={key: False})


@dataclass(frozen=True)
class Variant:
    """One combination of a named reference, a named graph, λ and the corrections."""

    name: str
    factor: str  # what differs: "baseline", "lambda", "graph", "reference", "corrections" or "several"
    reference: str
    graph: str
    penalty_weight: float
    corrections: str = CONFIGURED_CORRECTIONS

    def to_model_variant(self, baseline_reference: str) -> ModelVariant:
        """Return the factors that the independent fit depends on."""
        return ModelVariant(None if self.reference == baseline_reference else self.reference, self.corrections)


def list_corrections(fit_settings: FitSettings, settings: SweepSettings) -> list[str]:
    """Return the values of `Variant.corrections`: the baseline's, then one for each correction that is enabled."""
    is_varied = settings.corrections and fit_settings.model == "counts"
    names = [name for name, key in _DISABLED_SETTINGS.items() if is_varied and getattr(fit_settings, key)]
    return [CONFIGURED_CORRECTIONS, *names]


def plan_variants(
    references: Iterable[str],
    graphs: Iterable[str],
    baseline_lambda: float,
    grid: Sequence[float],
    product: bool,
    corrections: Sequence[str] = (CONFIGURED_CORRECTIONS,),
) -> list[Variant]:
    """List the variants, starting with the baseline: the first reference, graph and corrections at `baseline_lambda`.

    With `product`, every combination is listed. Otherwise each variant differs from the baseline in one factor.
    """
    penalty_weights = map(float, [baseline_lambda, *sorted({0.0, *grid} - {baseline_lambda})])
    combinations = list(itertools.product(corrections, references, graphs, penalty_weights))
    variants: list[Variant] = []
    for combination in combinations:
        comparisons = zip(("corrections", "reference", "graph", "lambda"), combination, combinations[0], strict=True)
        changed_factors = [factor for factor, value, baseline_value in comparisons if value != baseline_value]
        if product or len(changed_factors) <= 1:
            factor = "several" if len(changed_factors) > 1 else next(iter(changed_factors), "baseline")
            variants.append(Variant(f"v{len(variants):03d}", factor, *combination[1:], combination[0]))
    return variants


def plan_model_variants(
    references: Sequence[str], fit_settings: FitSettings, settings: SweepSettings
) -> list[ModelVariant]:
    """List the distinct independent fits of a sweep over the named and derived `references`, the baseline first."""
    variants = plan_variants(references, [""], 0, (), settings.product, list_corrections(fit_settings, settings))
    return [variant.to_model_variant(references[0]) for variant in variants]


def get_adjacent_lambdas(baseline_lambda: float, grid: Sequence[float]) -> set[float]:
    """Return the grid values on either side of `baseline_lambda`. Any map changes under a distant enough λ."""
    lower_value = max((value for value in grid if value < baseline_lambda), default=baseline_lambda)
    upper_value = min((value for value in grid if value > baseline_lambda), default=baseline_lambda)
    return {lower_value, upper_value}


def bootstrap_reference(reference: Reference, seed: Sequence[int]) -> Reference:
    """Redraw each mean from a gamma distribution with its standard error. Types without cells are unchanged."""
    assert reference.variances is not None and reference.n_cells is not None
    variance = np.nan_to_num(reference.variances / reference.n_cells)
    mask = (variance > 0) & (reference.means > 0)
    means = reference.means.copy()
    means[mask] = np.random.default_rng(seed).gamma(means[mask] ** 2 / variance[mask], variance[mask] / means[mask])
    return replace(reference, means=means)


def perturb_reference(reference: Reference, seed: Sequence[int], log_sd: float) -> Reference:
    """Multiply each mean by an independent log-normal factor with mean 1 and log standard deviation `log_sd`."""
    factors = np.random.default_rng(seed).lognormal(-(log_sd**2) / 2, log_sd, reference.means.shape)
    variances = None if reference.variances is None else reference.variances * factors
    return replace(reference, means=reference.means * factors, variances=variances)


def build_reference_factories(
    references: dict[str, Reference], settings: SweepSettings, seed: int
) -> dict[str, Callable[[], Reference]]:
    """Return a factory, by name, for each reference that `settings` derives from the first of `references`.

    Derived references are built on demand, because a thousand of them would not fit in memory.
    """
    baseline = next(iter(references.values()))
    if settings.bootstraps and baseline.variances is None:
        raise UsageError(
            f"{baseline.source_name}: sweep.bootstraps (--bootstrap) requires cells, but the reference is a "
            "signature table. Use --perturb instead."
        )
    factories: dict[str, Callable[[], Reference]] = {}
    if settings.leave_one_out and len(baseline.types) > 1:
        factories |= {f"without {name}": partial(drop_types, baseline, [name]) for name in baseline.types}
    for draw in range(1, settings.bootstraps + 1):
        factories[f"bootstrap {draw}"] = partial(bootstrap_reference, baseline, [seed, 0, draw])
    for draw in range(1, settings.perturbations + 1):
        factories[f"perturbed {draw}"] = partial(perturb_reference, baseline, [seed, 1, draw], settings.perturbation_sd)
    if conflicts := references.keys() & factories.keys():
        raise UsageError(f"references: the name {conflicts.pop()!r} is reserved for a variant of `sweep`. Rename it.")
    return factories
