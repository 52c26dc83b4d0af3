"""Delimited tables of proportions for Seurat, Loupe Browser and Xenium Explorer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from spatialdeconv.analysis.anndata_fields import EXPORTED_SPOT_COLUMNS
from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.datatypes.names import to_arrow_strings, to_string_index
from spatialdeconv.datatypes.table_specs import CALL_NAMES, SpotStatus
from spatialdeconv.fit.intervals import compute_bounds

_NOT_ESTIMATED = "not estimated"
_NO_COUNTS = "no counts"
_LOUPE_BIN_EDGES = (0.05, 0.1, 0.25, 0.5, 0.75)
_LOUPE_BIN_LABELS = ("00-05%", "05-10%", "10-25%", "25-50%", "50-75%", "75-100%")
_TENX_BARCODE_PATTERN = r"(?:^|[^A-Za-z])(?P<barcode>[ACGT]{16}|s_\d+um_\d+_\d+|cellid_\d{9})(?:$|[^A-Za-z\d])"
_XENIUM_CELL_PATTERN = r"(?:^|[^A-Za-z])(?P<barcode>[a-p]{8})[-._]1(?:$|[^A-Za-z\d])"


def restore_vendor_barcodes(names: pd.Index, target: str) -> pd.Index:
    """Remove the affixes that R or a merge added to 10x barcodes. Return `names` if any is not such a barcode."""
    pattern = _XENIUM_CELL_PATTERN if target == "xenium" else _TENX_BARCODE_PATTERN
    matches = pc.extract_regex(to_arrow_strings(names), pattern)
    if matches.null_count:
        return names
    return to_string_index(pc.replace_substring_regex(pc.struct_field(matches, "barcode"), r"^(.+)$", r"\1-1"))


def build_viewer_columns(estimate: ProportionEstimate, target: str, annotations: Mapping[str, Any]) -> dict[str, Any]:
    """Build the table for `target`, which is `seurat`, `loupe` or `xenium`. `annotations` are a cohort's columns."""
    if target == "seurat":
        return _build_seurat_columns(estimate, annotations)
    # A spot without counts has only its neighbors' proportions, which a viewer would show as a measured cell.
    is_filled = np.asarray(estimate.status == SpotStatus.FILLED_FROM_NEIGHBORS)

    def build_labels(codes: np.ndarray, labels: Sequence[str]) -> pd.Categorical:
        codes = np.where(is_filled, len(labels) + 1, np.where(estimate.has_estimate & (codes >= 0), codes, len(labels)))
        return pd.Categorical([*labels, _NOT_ESTIMATED, _NO_COUNTS]).take(codes)

    types, spot_columns = estimate.types, estimate.spot_columns
    type_codes = estimate.proportions.argmax(axis=1)
    qualifiers, qualifier_codes = ["", " (ambiguous)"], np.asarray(spot_columns.get("ambiguous", 0), int)
    if "call" in spot_columns:
        type_codes = spot_columns["first_type"].set_categories(types).codes.astype(int)
        qualifiers = ["" if name == "singlet" else f" ({name})" for name in CALL_NAMES]
        qualifier_codes = spot_columns["call"].set_categories(CALL_NAMES).codes.astype(int)
    label_codes = np.where(type_codes < 0, -1, qualifier_codes * len(types) + type_codes)
    type_labels = build_labels(label_codes, [name + qualifier for qualifier in qualifiers for name in types])
    if target == "xenium":
        return {"cell_id": estimate.spots, "group": type_labels}
    columns = {"Barcode": estimate.spots, "Dominant type": type_labels}
    for name, values in zip(types, estimate.proportions.T, strict=True):  # Loupe displays only categorical columns
        _add_column(columns, name, build_labels(np.digitize(values, _LOUPE_BIN_EDGES), _LOUPE_BIN_LABELS))
    for name, heading in (("call", "Call"), ("niche", "Niche")):
        if (values := spot_columns.get(name)) is not None:
            _add_column(columns, heading, build_labels(values.codes.astype(int), list(values.categories)))
    return columns


def _build_seurat_columns(estimate: ProportionEstimate, annotations: Mapping[str, Any]) -> dict[str, Any]:
    """Build the numeric table. Optional columns follow the proportions, whose positions do not depend on them."""
    assert estimate.standard_errors is not None
    codes = np.where(estimate.has_estimate, estimate.proportions.argmax(axis=1), -1)
    dominant_types = pd.Categorical.from_codes(codes, list(estimate.types))
    columns = {"barcode": estimate.spots, "dominant_type": dominant_types, "status": estimate.status}
    for name, values in zip(estimate.types, estimate.proportions.T, strict=True):
        _add_column(columns, name, values)
    optional = {name: estimate.spot_columns[name] for name in EXPORTED_SPOT_COLUMNS if name in estimate.spot_columns}
    for name, values in (*optional.items(), *annotations.items()):
        _add_column(columns, name, values)
    bounds = compute_bounds(estimate.proportions, estimate.standard_errors)
    for suffix, matrix in zip(("lower", "upper"), bounds, strict=True):
        for name, values in zip(estimate.types, matrix.T, strict=True):
            _add_column(columns, f"{name}_{suffix}", values.astype(np.float32))
    return columns


def _add_column(columns: dict[str, Any], name: str, values: Any) -> None:
    """Add a column under `name`, with trailing underscores if that name is taken."""
    while name in columns:
        name += "_"
    columns[name] = values
