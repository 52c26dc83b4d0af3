"""Singlet, doublet and mixed calls for cell-sized spots."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.classify.posterior import SetPosterior, compute_set_posterior
from spatialdeconv.config.downstream import ClassifySettings
from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.datatypes.dataset import InputFormat
from spatialdeconv.datatypes.names import build_type_columns
from spatialdeconv.datatypes.table_specs import CALL_NAMES, OutputTable, TableSpec, define_table
from spatialdeconv.fit.gene_weights import compute_variance_inflation
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.runtime.events import emit_warning, time_phase

_MIXED = CALL_NAMES.index("mixed")
_UNCERTAIN = CALL_NAMES.index("uncertain")
# Cells differ from their type's profile, and more counts do not average that out. See `_compute_temperatures`.
_BASE_TEMPERATURE_EXCESS = 1.3
_COUNTS_PER_TEMPERATURE = 500
_HALF_SATURATION_VARIATION = 0.15
_MAX_UNEXPLAINED_RATIO = 1
_MIXED_WARNING_THRESHOLD = 0.5
_MAX_CELL_BIN_MICROMETERS = 16
_STEREOSEQ_POSITION_MICROMETERS = 0.5
_MAX_CELL_MEDIAN_COUNTS = 500
_PURE_MARGIN_THRESHOLD = 0.7
_MIN_PURE_FRACTION = 0.1
_MAX_VISIUM_SPOTS = 15_000

CALLS_TABLE = define_table(
    "calls", "The call of each spot, its probability and its types", "spot call probability first_type second_type"
)
PROBABILITIES_TABLE = TableSpec(
    "probabilities", "Probability that the type contributes at least 20% of the spot's RNA", ("spot",), True
)
CLASSIFY_TABLES = (CALLS_TABLE, PROBABILITIES_TABLE)


@dataclass(frozen=True)
class ClassifyInputs:
    """A fit of the count model, with its measures of noise."""

    estimate: ProportionEstimate
    counts: SparseCounts
    model: CountModel
    dispersion: np.ndarray  # (n_genes,): `overdispersion` of the fit's genes, NaN where it was not estimated
    variation: float  # `mismatch.variation` of the fit


@dataclass(frozen=True)
class ClassifyResult:
    """The calls of `classify_spots`."""

    estimate: ProportionEstimate
    posterior: SetPosterior
    calls: dict[str, Any]  # the columns of CALLS_TABLE
    metadata: dict[str, Any]

    def iter_tables(self) -> Iterator[OutputTable]:
        """Yield the tables of `CLASSIFY_TABLES`."""
        yield CALLS_TABLE, self.calls
        estimate, posterior = self.estimate, self.posterior
        presence = np.zeros(estimate.proportions.shape, np.float32, order="F")
        values = np.minimum(posterior.probabilities @ posterior.sets.astype(np.float32), 1)
        np.put_along_axis(presence, posterior.candidates, values, axis=1)
        presence[~estimate.has_estimate] = np.nan
        yield PROBABILITIES_TABLE, build_type_columns(estimate.spots, estimate.types, presence)

    def format_summary(self) -> str:
        """Return the number of spots by call."""
        return ", ".join(f"{count:,} {name}" for name, count in self.metadata["calls"].items()) + "."


def classify_spots(inputs: ClassifyInputs, graph: Graph | None, settings: ClassifySettings) -> ClassifyResult:
    """Call each spot a singlet, a doublet, mixed or uncertain. With `graph`, the neighbors inform the prior."""
    estimate, counts, model = inputs.estimate, inputs.counts, inputs.model
    amounts = np.sum(estimate.proportions, axis=0, where=estimate.has_estimate[:, None]) + 1e-6
    is_used = model.weights > 0
    dispersion = np.nan_to_num(inputs.dispersion[is_used], nan=1)
    per_type = compute_variance_inflation(model.profiles[is_used] + 1e-12, model.weights[is_used], dispersion, amounts)
    inflation = float(np.average(per_type.inflation, weights=amounts))
    adjacency = None if graph is None else graph.to_adjacency_matrix()
    with time_phase("posterior"):
        temperatures = _compute_temperatures(counts.spot_totals, inputs.variation)
        posterior = compute_set_posterior(counts, model, estimate.proportions, adjacency, inflation, temperatures)
    calls = _build_calls(estimate, posterior, counts.unexplained_ratios, settings.min_probability)
    call_counts = calls["call"].value_counts().to_dict()
    if call_counts["mixed"] > _MIXED_WARNING_THRESHOLD * estimate.has_estimate.sum():
        emit_warning(
            "Most spots are called mixed: they are not cell-sized, or have too few counts to separate the types. "
            "Use the proportions instead, or pass a graph and merge similar types."
        )
    prior = {"neighbor_weight": posterior.neighbor_weight, "size_weights": posterior.size_weights.tolist()}
    return ClassifyResult(estimate, posterior, calls, {"calls": call_counts, "prior": prior})


def is_cell_sized(
    slide_metadata: Mapping[str, Any], total_counts: np.ndarray, margins: np.ndarray, n_samples: int
) -> bool:
    """Return whether spots hold about one cell: from the reader's metadata, or else from their number and purity.

    `total_counts` and `margins`, of shape (n_spots,), are columns of the fit's `spots` table.
    """
    if slide_metadata.get("segmented"):
        return True
    if bin_size := slide_metadata.get("bin_size"):
        is_stereoseq = slide_metadata.get("layout") == InputFormat.STEREOSEQ_GEM
        return bin_size * (_STEREOSEQ_POSITION_MICROMETERS if is_stereoseq else 1) <= _MAX_CELL_BIN_MICROMETERS
    has_counts = total_counts > 0
    is_shallow = np.median(total_counts[has_counts]) <= _MAX_CELL_MEDIAN_COUNTS
    has_pure_spots = np.mean(margins[has_counts] >= _PURE_MARGIN_THRESHOLD) >= _MIN_PURE_FRACTION
    return bool((is_shallow and has_pure_spots) or len(total_counts) > _MAX_VISIUM_SPOTS * n_samples)


def _compute_temperatures(total_counts: np.ndarray, variation: float) -> np.ndarray:
    """Return the divisor of each spot's log-likelihood. It is 1 if the counts vary only by Poisson noise."""
    activation = variation**2 / (variation**2 + _HALF_SATURATION_VARIATION**2)
    return (1 + activation * (_BASE_TEMPERATURE_EXCESS + total_counts / _COUNTS_PER_TEMPERATURE)).astype(np.float32)


def _build_calls(
    estimate: ProportionEstimate, posterior: SetPosterior, unexplained_ratios: np.ndarray | None, min_probability: float
) -> dict[str, Any]:
    """Select the most probable of: each single type, each pair, and three or more types of any identity."""
    sizes, rows = posterior.sets.sum(axis=1), np.arange(len(estimate.spots))
    n_small_sets = int(np.sum(sizes <= 2))  # the sets are ordered by size
    best_sets = posterior.probabilities[:, :n_small_sets].argmax(axis=1)
    set_probabilities = posterior.probabilities[rows, best_sets]
    mixed_probabilities = posterior.probabilities[:, n_small_sets:].sum(axis=1)
    probabilities = np.minimum(np.maximum(set_probabilities, mixed_probabilities), 1)
    codes = np.where(mixed_probabilities > set_probabilities, _MIXED, sizes[best_sets] - 1)
    codes[(probabilities < min_probability) | ~estimate.has_estimate] = _UNCERTAIN
    if unexplained_ratios is not None:  # the cell is probably of a type that the reference lacks
        codes[unexplained_ratios > _MAX_UNEXPLAINED_RATIO] = _UNCERTAIN
    # The types of a mixed spot are its two largest; otherwise they are those of the best set, the larger one first.
    is_member = posterior.sets[best_sets] | (codes == _MIXED)[:, None]
    order = np.argsort(np.where(is_member, -posterior.shares, 1), axis=1, kind="stable")
    first_types, second_types = (posterior.candidates[rows, order[:, rank]] for rank in (0, min(1, order.shape[1] - 1)))
    first_types[~estimate.has_estimate] = -1
    second_types[~estimate.has_estimate | (is_member.sum(axis=1) < 2)] = -1
    return {
        "spot": estimate.spots,
        "call": pd.Categorical.from_codes(codes, CALL_NAMES),
        "probability": np.where(estimate.has_estimate, probabilities, np.float32(np.nan)),
        "first_type": pd.Categorical.from_codes(first_types, list(estimate.types)),
        "second_type": pd.Categorical.from_codes(second_types, list(estimate.types)),
    }
