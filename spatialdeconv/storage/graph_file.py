"""The edge list that `build-graph` writes, and its run record."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.datatypes.names import to_arrow_strings
from spatialdeconv.errors import DataError, UsageError
from spatialdeconv.storage.managed_file import find_current_record, get_sidecar_path, read_file_record
from spatialdeconv.storage.run_record import RunRecord, find_run_record
from spatialdeconv.storage.tables import is_parquet


def validate_graph_path(path: Path) -> None:
    """Raise `UsageError` unless `path` has the extension of a supported format."""
    if path.suffix.lower() not in (".parquet", ".tsv"):
        raise UsageError(f"{path}: the graph is a single file. Use the extension .parquet or .tsv.")


def build_edge_columns(spots: pd.Index, graph: Graph) -> dict[str, Any]:
    """Return the columns `source`, `target`, `distance` and `weight`, with endpoints named by `spots`."""
    names = to_arrow_strings(spots).combine_chunks()
    source, target = (pa.DictionaryArray.from_arrays(rows, names) for rows in (graph.source, graph.target))
    return {"source": source, "target": target, "distance": graph.distance, "weight": graph.weight}


def read_graph_record(path: Path) -> RunRecord | None:
    """Return the run record of a graph, or None for an edge list from another program."""
    try:
        return read_file_record(path)
    except (ValueError, TypeError, pa.ArrowException) as error:
        raise DataError(f"{path}: its run record is corrupt ({error}). Rerun `build-graph` with --force.") from error


def remove_other_format(path: Path, input_files: Sequence[Path]) -> None:
    """Remove a previous run's graph in the other table format, if it is unmodified and not an input."""
    other_path = path.with_suffix(".tsv" if is_parquet(path) else ".parquet")
    if find_current_record(other_path) and not any(file.exists() and other_path.samefile(file) for file in input_files):
        other_path.unlink()
    if not other_path.exists() and find_run_record(get_sidecar_path(other_path)):
        get_sidecar_path(other_path).unlink()
