"""The `obs`, `obsm` and `uns` elements that `export --to h5ad` and `tools.add_results` add to an AnnData."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv import __version__
from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.fit.intervals import compute_bounds
from spatialdeconv.runtime.events import emit_warning

METADATA_KEY = "uns/spatialdeconv"
# The exported name of each column of the `calls` table.
CALL_COLUMNS = {
    "call": "call",
    "probability": "call_probability",
    "first_type": "first_type",
    "second_type": "second_type",
}
EXPORTED_SPOT_COLUMNS = ("ambiguous", *CALL_COLUMNS.values(), "niche")
_OBS_PREFIX = "obs/spatialdeconv_"
_STATUS_KEY = f"{_OBS_PREFIX}status"
_BOUND_KEYS = ("obsm/proportions_lower", "obsm/proportions_upper")


def build_anndata_fields(
    estimate: ProportionEstimate, obs_names: pd.Index, rows: np.ndarray, step_name: str
) -> dict[str, Any]:
    """Build the AnnData elements for an estimate.

    Parameters
    ----------
    estimate
        Proportions, standard errors and status per spot, and any of EXPORTED_SPOT_COLUMNS in `spot_columns`.
    obs_names
        Index of the target AnnData, shape (n_obs,).
    rows
        Row of `estimate` for each observation, shape (n_obs,). The index -1 gives NaN and the status `off_tissue`.
    step_name
        The step that produced `estimate`.

    Returns
    -------
    Values by element path, such as `obs/dominant_type`, `obsm/proportions` and `uns/spatialdeconv`.
    """
    types = list(estimate.types)
    columns = build_hdf5_keys(types)
    assert estimate.status is not None and estimate.standard_errors is not None
    proportions = align_to_observations(estimate.proportions, rows, obs_names, columns)
    status = estimate.status.add_categories("off_tissue").take(rows, allow_fill=True, fill_value="off_tissue")
    metadata = {"version": __version__, "step": step_name, "meaning": "RNA proportions over the shared genes"}
    derived_columns = _build_derived_columns(proportions, types)
    spot_columns = {
        _OBS_PREFIX + name: _take_column(estimate.spot_columns[name], rows)
        for name in EXPORTED_SPOT_COLUMNS
        if name in estimate.spot_columns
    }
    bounds = zip(_BOUND_KEYS, compute_bounds(estimate.proportions, estimate.standard_errors), strict=True)
    bound_fields = {key: align_to_observations(values, rows, obs_names, columns) for key, values in bounds}
    return {
        "obs/dominant_type": derived_columns.pop("obs/dominant_type"),
        _STATUS_KEY: status.remove_unused_categories(),
        **spot_columns,
        **derived_columns,
        "obsm/proportions": proportions,
        "obsm/proportions_se": align_to_observations(estimate.standard_errors, rows, obs_names, columns),
        **bound_fields,
        METADATA_KEY: metadata
        | {"types": types, "columns": columns, "optional_fields": [*spot_columns, *bound_fields]},
    }


def _take_column(values: Any, rows: np.ndarray) -> Any:
    """Return the `rows` of a column in a type that every AnnData version reads. A missing boolean is True."""
    if isinstance(values, pd.Categorical):
        selected = values.take(rows, allow_fill=True)
        return selected.set_categories(selected.categories.astype(object))
    selected = pd.array(values).take(rows, allow_fill=True)
    return (
        selected.to_numpy(bool, na_value=True)
        if selected.dtype.kind == "b"
        else selected.to_numpy(float, na_value=np.nan)
    )


def align_to_observations(values: Any, rows: np.ndarray, obs_names: pd.Index, columns: Sequence[str]) -> pd.DataFrame:
    """Return the `rows` of `values`, shape (n_spots, n_types), as a frame on `obs_names`. The index -1 gives NaN."""
    aligned_values = values[rows]
    aligned_values[rows < 0] = np.nan
    return pd.DataFrame(aligned_values, obs_names, list(columns), copy=False)


def find_replaced_fields(
    fields: dict[str, Any], read_element: Callable[[str], Any], source_name: object, force: bool
) -> list[str]:
    """Return the paths of the elements to delete before `fields` are written.

    These are the unmodified elements of a previous result, including columns of types that `fields` lacks.

    Parameters
    ----------
    fields
        Output of `build_anndata_fields`.
    read_element
        Returns the element of the target AnnData at a path, or None if it does not exist.
    source_name
        Name of the target AnnData in messages.
    force
        Replace elements that the user created or edited, with a warning, instead of raising `DataError`.
    """
    managed_paths = _find_managed_paths(read_element)
    user_paths = [path for path in fields if path not in managed_paths and read_element(path) is not None]
    if user_paths:
        conflict = f"{source_name}: {format_name_list(user_paths, 8)} did not come from spatialdeconv, or was edited"
        if not force:
            raise DataError(f"{conflict}. Rename it, or set force (--force) to replace it.")
        emit_warning(f"{conflict}. It is replaced because force is set.")
    return managed_paths + user_paths


def _find_managed_paths(read_element: Callable[[str], Any]) -> list[str]:
    """List the elements of a previous result, omitting `obs` columns that no longer agree with its proportions."""
    metadata = read_element(METADATA_KEY)
    if not isinstance(metadata, dict) or "types" not in metadata:
        return []
    paths = [METADATA_KEY, _STATUS_KEY, "obsm/proportions_se"]
    known_paths = {*_BOUND_KEYS, *(_OBS_PREFIX + name for name in EXPORTED_SPOT_COLUMNS)}
    paths += [path for path in metadata.get("optional_fields", ()) if path in known_paths]
    proportions = read_element("obsm/proportions")
    if isinstance(proportions, pd.DataFrame) and list(proportions) == list(metadata.get("columns", ())):
        paths.append("obsm/proportions")
        for path, expected in _build_derived_columns(proportions, list(metadata["types"])).items():
            actual = read_element(path)
            if actual is not None and pd.Index(np.asarray(actual)).equals(pd.Index(np.asarray(expected))):
                paths.append(path)
    return [path for path in paths if read_element(path) is not None]


def _build_derived_columns(proportions: pd.DataFrame, types: list[str]) -> dict[str, Any]:
    """Build the `obs` columns that depend only on `obsm["proportions"]`."""
    values = proportions.to_numpy()
    dominant_types = pd.Categorical.from_codes(np.where(np.isnan(values[:, 0]), -1, values.argmax(axis=1)), types)
    type_columns = {f"obs/share_{column}": proportions[column].to_numpy() for column in proportions}
    return {"obs/dominant_type": dominant_types} | type_columns


def build_hdf5_keys(types: Sequence[str]) -> list[str]:
    """Convert type names to unique HDF5 dataset names; a slash would create a group and an unreadable file."""
    keys: list[str] = []
    for name in types:
        key = name.replace("/", "_")
        while key in keys or key in (".", "_index") or (key != name and key in types):
            key += "_"
        keys.append(key)
    return keys
