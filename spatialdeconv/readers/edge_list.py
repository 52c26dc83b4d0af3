"""Edge lists, from `build-graph` or from other programs."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from spatialdeconv.datatypes.containers import Graph, encode_edges
from spatialdeconv.datatypes.names import to_arrow_strings, to_string_index
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.preprocessing.spot_matching import align_spots
from spatialdeconv.readers.tabular.columns import build_columns_error, get_row_names
from spatialdeconv.readers.tabular.table import read_table
from spatialdeconv.runtime.events import emit_warning

logger = logging.getLogger(__name__)

_COLUMN_ALIASES = {
    "source": ("from", "spot1", "spot_a"),
    "target": ("to", "spot2", "spot_b"),
    "weight": ("weights", "w"),
    "distance": ("dist",),
}


def read_edges(path: Path) -> pd.DataFrame:
    """Read the string columns `source` and `target`, and the float64 columns `weight` and `distance` if present."""
    table = read_table(path, has_header=None)
    matches = {name: table.find_column(name, *aliases) for name, aliases in _COLUMN_ALIASES.items()}
    columns = {name: index for name, index in matches.items() if index is not None}
    remaining = table.get_other_columns(*columns.values())
    if "source" not in columns and "target" not in columns and len(remaining) >= 2:
        columns["source"], columns["target"], *remaining = remaining
    if "source" not in columns or "target" not in columns:
        raise build_columns_error(table, "`source` and `target`")
    if "weight" not in columns and (numeric := [index for index in remaining if not table.is_text_column(index)]):
        if table.has_header or numeric != [2]:
            name = table.header[numeric[0]]
            raise DataError(f"{path}: unrecognized numeric column {name!r}. Rename it to `weight`, or remove it.")
        columns["weight"] = 2
    edges = {end: get_row_names(table, columns.pop(end), end, False).array for end in ("source", "target")}
    edges.update(zip(columns, table.parse_numbers(list(columns.values())).T, strict=True))
    return pd.DataFrame(edges, copy=False)


def read_graph(path: Path, spots: pd.Index) -> Graph:
    """Read an undirected graph on `spots`. Self-loops and edges of other spots are dropped, with a warning."""
    edges = read_edges(path)

    def format_edge(row: int) -> str:
        return f"{path}: the edge from {edges['source'].iloc[row]!r} to {edges['target'].iloc[row]!r}"

    weight = edges["weight"].to_numpy(float) if "weight" in edges else np.ones(len(edges))
    if len(invalid := np.flatnonzero(~np.isfinite(weight) | (weight < 0))):
        raise DataError(f"{format_edge(invalid[0])} has weight {weight[invalid[0]]:g}; expected a finite number >= 0.")
    distance = edges["distance"].to_numpy(float) if "distance" in edges else np.full(len(edges), np.nan)
    source, target = _resolve_endpoints(edges, spots, path)
    if (is_self_loop := (source == target) & (source >= 0)).any():
        emit_warning(f"{path}: ignored {is_self_loop.sum()} self-loops.")
    rows = np.flatnonzero((source >= 0) & (target >= 0) & ~is_self_loop)
    codes = encode_edges(source[rows], target[rows], len(spots))
    if not (np.diff(codes) > 0).all():
        order = np.argsort(codes, kind="stable")
        rows = rows[order]
        is_duplicate = np.diff(codes[order], prepend=-1) == 0
        conflicts = rows[is_duplicate & ~np.isclose(weight[rows], np.roll(weight[rows], 1), rtol=1e-6, atol=0)]
        if len(conflicts):
            raise DataError(f"{format_edge(conflicts[0])} is listed twice, with different weights. List it once.")
        if is_duplicate.any():
            logger.info("%s: merged %s duplicate or reversed edges.", path, f"{is_duplicate.sum():,}")
        rows = rows[~is_duplicate]
    return Graph(len(spots), source[rows], target[rows], distance[rows], weight[rows])


def _resolve_endpoints(edges: pd.DataFrame, spots: pd.Index, path: Path) -> np.ndarray:
    """Return the index in `spots` of each source and target, or -1, as int32 of shape (2, n_edges)."""
    endpoints = pa.chunked_array(to_arrow_strings(edges["source"]).chunks + to_arrow_strings(edges["target"]).chunks)
    exact_matches = pc.index_in(endpoints, to_arrow_strings(spots).combine_chunks())
    if exact_matches.null_count == 0:
        return exact_matches.to_numpy().reshape(2, -1)
    unique_endpoints = pc.unique(endpoints)
    names = to_string_index(unique_endpoints)
    name_indices = align_spots(names, spots, path)
    spot_indices = np.full(len(names), -1, np.int32)
    spot_indices[name_indices[name_indices >= 0]] = np.flatnonzero(name_indices >= 0)
    if len(unknown := names[spot_indices < 0]):
        emit_warning(f"{path}: ignored the edges of {len(unknown)} unknown spots ({format_name_list(unknown)}).")
    return spot_indices[pc.index_in(endpoints, unique_endpoints).to_numpy()].reshape(2, -1)
