"""The per-spot, class and cell-fraction tables of `fit` and `smooth`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.datatypes import table_specs
from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.datatypes.names import build_type_columns
from spatialdeconv.datatypes.table_specs import OutputTable, SpotStatus
from spatialdeconv.fit.derived_quantities import compute_cell_fractions, compute_class_sums, compute_dominant_types
from spatialdeconv.fit.intervals import compute_bound


def build_status_column(n_spots: int, masks: Mapping[SpotStatus, np.ndarray]) -> pd.Categorical:
    """Label each spot with the last status in `masks` whose mask is true for it, or with `ok`."""
    codes = np.zeros(n_spots, np.int8)
    for code, mask in enumerate(masks.values(), 1):
        codes[mask] = code
    return pd.Categorical.from_codes(codes, [str(status) for status in (SpotStatus.OK, *masks)])


def build_coordinate_columns(slide: Slide) -> dict[str, Any]:
    """Return those of the columns `x`, `y` and `sample` that the slide defines."""
    columns: dict[str, Any] = {} if slide.coordinates is None else dict(zip("xy", slide.coordinates.T, strict=True))
    return columns if slide.samples is None else columns | {"sample": slide.samples}


def build_estimate_metadata(estimate: ProportionEstimate) -> dict[str, Any]:
    """Return the run.json entries `status`, the spot count by status, and `cell_fractions`, if they are computed."""
    status_counts = pd.Categorical(estimate.status).value_counts()
    metadata: dict[str, Any] = {"status": status_counts[status_counts > 0].to_dict()}
    if estimate.type_metadata.rna_per_cell is not None:
        metadata["cell_fractions"] = table_specs.CELL_FRACTIONS_TABLE.description
    return metadata


def format_estimate_summary(estimate: ProportionEstimate) -> str:
    """Return a sentence with the spot count by status and the type count."""
    status_counts = ", ".join(
        f"{count:,} {name}" for name, count in build_estimate_metadata(estimate)["status"].items()
    )
    return f"{len(estimate.spots):,} spots ({status_counts}), {len(estimate.types)} types."


def iter_estimate_tables(estimate: ProportionEstimate) -> Iterator[OutputTable]:
    """Yield `proportions`, their errors and `spots`, then the tables that `estimate.type_metadata` enables."""
    spots, types, proportions, errors = estimate.spots, estimate.types, estimate.proportions, estimate.standard_errors
    assert errors is not None
    yield table_specs.PROPORTIONS_TABLE, build_type_columns(spots, types, proportions)
    yield table_specs.STANDARD_ERRORS_TABLE, build_type_columns(spots, types, errors)
    for spec, is_upper in ((table_specs.LOWER_BOUNDS_TABLE, False), (table_specs.UPPER_BOUNDS_TABLE, True)):
        yield spec, build_type_columns(spots, types, compute_bound(proportions, errors, is_upper=is_upper))
    if estimate.shared_errors is not None:
        yield table_specs.SHARED_ERRORS_TABLE, build_type_columns(spots, types, estimate.shared_errors)
    dominant = compute_dominant_types(proportions, errors)
    spot_columns = {"spot": spots, "status": estimate.status, **estimate.spot_columns}
    spot_columns["dominant_type"] = pd.Categorical.from_codes(dominant.type_index, list(types))
    yield table_specs.SPOTS_TABLE, spot_columns | {"margin": dominant.margin, "ambiguous": dominant.ambiguous}

    if (rna_per_cell := estimate.type_metadata.rna_per_cell) is not None:
        cell_fractions = compute_cell_fractions(proportions, rna_per_cell)
        yield table_specs.CELL_FRACTIONS_TABLE, build_type_columns(spots, types, cell_fractions)
    if estimate.type_metadata.classes is not None:
        class_indices, class_names = pd.factorize(np.array(estimate.type_metadata.classes))
        class_sums = compute_class_sums(proportions, class_indices)
        yield table_specs.CLASS_PROPORTIONS_TABLE, build_type_columns(spots, class_names, class_sums)
        if estimate.load_class_errors is not None:
            errors, shared_errors = estimate.load_class_errors()
            yield table_specs.CLASS_ERRORS_TABLE, build_type_columns(spots, class_names, errors)
            if shared_errors is not None:
                yield table_specs.CLASS_SHARED_ERRORS_TABLE, build_type_columns(spots, class_names, shared_errors)
