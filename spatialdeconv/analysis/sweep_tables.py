"""Comparison of the fitted variants of a sweep, and its tables."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis.sweep import SweepInputs, VariantResult
from spatialdeconv.datatypes import table_specs
from spatialdeconv.datatypes.names import build_type_columns
from spatialdeconv.runtime.events import emit_warning
from spatialdeconv.sweep.boundaries import Boundaries, compute_contrast, compute_dominant_domains, detect_boundaries
from spatialdeconv.sweep.sensitivity import SensitivityAccumulator, assign_verdicts
from spatialdeconv.sweep.variants import get_adjacent_lambdas

_FADE_THRESHOLD = 0.5  # fraction of a boundary's contrast in the independent fit


@dataclass(frozen=True)
class SweepResult:
    """The tables of `compare_variants`."""

    inputs: SweepInputs
    tables: dict[table_specs.TableSpec, Any]
    retained_results: Iterable[VariantResult]  # empty without `sweep.keep_proportions`
    metadata: dict[str, Any]

    def iter_tables(self) -> Iterator[table_specs.OutputTable]:
        """Yield the tables of `table_specs.SWEEP_TABLES`, loading one variant's proportions at a time."""
        yield from self.tables.items()
        spec, spots = table_specs.VARIANT_PROPORTIONS_TABLE, self.inputs.model_inputs.slide.spots
        for result in self.retained_results:
            types = [self.inputs.types[index] for index in np.sort(result.type_indices)]
            columns = build_type_columns(spots, types, result.proportions[:, np.argsort(result.type_indices)])
            yield replace(spec, name=spec.name.format(variant=result.variant.name)), columns

    def format_summary(self) -> str:
        """Return the variant count, the baseline λ and the type count by verdict."""
        n_variants, verdicts = len(self.tables[table_specs.VARIANTS_TABLE]), self.tables[table_specs.VERDICTS_TABLE]
        counts = (f"{count} {name.replace('_', ' ')}" for name, count in verdicts["verdict"].value_counts().items())
        caveat = "" if len(self.inputs.reference_names) > 1 else " (no other reference was tested)"
        return f"{n_variants} variants around λ = {self.metadata['lambda']:g}. Types: {', '.join(counts)}{caveat}."


def compare_variants(
    inputs: SweepInputs, results: Iterable[VariantResult], regions: pd.Categorical | None = None
) -> SweepResult:
    """Measure how far each variant is from the baseline, and classify the sensitivity of each type.

    Parameters
    ----------
    inputs
        The inputs that the variants were fitted with.
    results
        In the order of `inputs.list_variants()`. With `sweep.keep_proportions`, it must support a second iteration.
    regions
        Shape (n_spots,): the domains whose boundaries are tracked. By default, domains of one dominant type.
    """
    remaining_results = iter(results)
    first_result = next(remaining_results)
    baseline, n_types = first_result.variant, len(inputs.types)
    accumulator = SensitivityAccumulator(_expand_proportions(first_result, n_types), first_result.independent_residuals)
    boundaries = _detect_baseline_boundaries(inputs, regions)
    adjacent_lambdas = get_adjacent_lambdas(baseline.penalty_weight, inputs.lambda_settings.grid)
    n_genes = int(np.count_nonzero(inputs.baseline_fit.model.weights))
    rows, changes, contrasts = [], [], []
    for result in itertools.chain([first_result], remaining_results):
        variant, proportions = result.variant, _expand_proportions(result, n_types)
        type_mask = np.isin(np.arange(n_types), result.type_indices)
        statistics, type_statistics = accumulator.add_variant(proportions, result.independent_residuals, type_mask)
        key = {"variant": variant.name, "reference": variant.reference, "graph": variant.graph}
        row = key | {"lambda": variant.penalty_weight}
        factors = {"corrections": variant.corrections, "factor": variant.factor}
        rows.append(row | factors | {"n_genes": n_genes} | result.measures | statistics)
        varies_prior = variant.factor == "graph" or (
            variant.factor == "lambda" and variant.penalty_weight in adjacent_lambdas
        )
        type_columns = {"variant": variant.name, "type": inputs.types, **type_statistics}
        changes.append(pd.DataFrame(type_columns).assign(assumption="prior" if varies_prior else variant.factor))
        if (variant.reference, variant.corrections) == (baseline.reference, baseline.corrections):
            contrasts.append(row | {"contrast": compute_contrast(boundaries.difference_operator, proportions)})

    variants, composition = pd.DataFrame(rows), pd.concat(changes)
    tables = {
        table_specs.VARIANTS_TABLE: variants,
        table_specs.COMPOSITION_TABLE: composition.drop(columns="assumption"),
        **_build_boundary_tables(boundaries, contrasts, "dominant_type" if regions is None else "regions"),
        **_build_sensitivity_tables(inputs, accumulator, composition),
    }
    if failed_names := variants["variant"][~variants["converged"]].tolist():
        emit_warning(f"These variants did not converge: {', '.join(failed_names)}. Raise --max-iterations.")
    convergence = {"converged": not failed_names, "not_converged": failed_names}
    metadata = {"lambda": baseline.penalty_weight, "n_genes_used": n_genes, "convergence": convergence}
    return SweepResult(inputs, tables, results if inputs.settings.keep_proportions else (), metadata)


def _expand_proportions(result: VariantResult, n_types: int) -> np.ndarray:
    """Return the proportions over all types of the sweep: 0 for absent types, NaN for spots without an estimate."""
    if np.array_equal(result.type_indices, np.arange(n_types)):
        return result.proportions
    expanded = np.repeat(result.proportions[:, :1] * 0, n_types, axis=1)
    expanded[:, result.type_indices] = result.proportions
    return expanded


def _build_sensitivity_tables(inputs: SweepInputs, accumulator: SensitivityAccumulator, changes: pd.DataFrame) -> dict:
    """Build the tables `ranges`, `standard_errors`, `spots` and `types`."""
    types, estimate, ranges = list(inputs.types), inputs.baseline_fit.estimate, accumulator.compute_ranges()
    errors = np.full_like(ranges, np.nan)
    errors[:, : len(estimate.types)] = estimate.standard_errors
    rows, least_stable = np.arange(len(ranges)), np.nan_to_num(ranges).argmax(axis=1)
    has_estimate = accumulator.has_estimate
    return {
        table_specs.RANGES_TABLE: build_type_columns(estimate.spots, types, ranges),
        table_specs.BASELINE_ERRORS_TABLE: build_type_columns(estimate.spots, types, errors),
        table_specs.STABILITY_TABLE: {
            "spot": estimate.spots,
            "dominant_type": pd.Categorical.from_codes(np.where(has_estimate, accumulator.dominant_indices, -1), types),
            "dominant_stability": accumulator.compute_dominant_stability(),
            "least_stable_type": pd.Categorical.from_codes(np.where(has_estimate, least_stable, -1), types),
            "range": ranges[rows, least_stable],
            "standard_error": errors[rows, least_stable],
        },
        table_specs.VERDICTS_TABLE: assign_verdicts(changes, types).assign(
            mean_share=changes["mean_share"].iloc[: len(types)].to_numpy(),
            mean_range=pd.DataFrame(ranges).mean().to_numpy(),
            mean_standard_error=pd.DataFrame(errors).mean().to_numpy(),
        ),
    }


def _detect_baseline_boundaries(inputs: SweepInputs, regions: pd.Categorical | None) -> Boundaries:
    """Detect boundaries in the baseline's independent fit."""
    graph, proportions = inputs.baseline_prior.graph, inputs.baseline_fit.estimate.proportions
    if regions is None:
        return detect_boundaries(graph, proportions, compute_dominant_domains(graph, proportions), inputs.types)
    return detect_boundaries(graph, proportions, regions.codes.astype(np.int64), list(regions.categories))


def _build_boundary_tables(boundaries: Boundaries, contrasts: list[dict], basis: str) -> dict:
    """Build `boundary_paths` and `boundaries` from the contrasts of each variant, the baseline first."""
    sides = pd.DataFrame(boundaries.domain_pairs, columns=["side_a", "side_b"], dtype=str)
    paths = pd.concat(sides.assign(**row) for row in contrasts).sort_values("lambda", kind="stable")
    independent_contrast = next(row["contrast"] for row in contrasts if row["lambda"] == 0)
    paths["kept"] = paths["contrast"] / independent_contrast[paths.index]
    baseline_path = paths[paths["graph"] == contrasts[0]["graph"]]
    summary = sides.assign(n_edges=boundaries.n_edges, basis=basis, contrast=independent_contrast)
    summary["kept_by_baseline"] = baseline_path.loc[baseline_path["variant"] == contrasts[0]["variant"], "kept"]
    summary["fades_at"] = baseline_path[baseline_path["kept"] < _FADE_THRESHOLD].groupby(level=0)["lambda"].min()
    return {table_specs.BOUNDARY_PATHS_TABLE: paths.drop(columns="reference"), table_specs.BOUNDARIES_TABLE: summary}
