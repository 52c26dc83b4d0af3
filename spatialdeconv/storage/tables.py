"""Result tables in Parquet, TSV or CSV: plain columns without an index, which round-trip exactly."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from spatialdeconv.datatypes.table_specs import Columns
from spatialdeconv.datatypes.tsv_escape import escape_formula, escape_formulas, unescape_formulas
from spatialdeconv.storage.checksums import compute_file_checksum
from spatialdeconv.storage.run_record import TableRecord

CHECKSUM_KEY = "spatialdeconv_checksum"
_CELLS_PER_BATCH = 1_000_000


def is_parquet(path: Path) -> bool:
    """Return whether `path` has the extension `.parquet`."""
    return path.suffix.lower() == ".parquet"


def write_table(
    path: Path, columns: Columns, metadata: Mapping[str, str] | None = None, *, embed_checksum: bool = False
) -> TableRecord:
    """Write a table in batches of rows, so that a wide matrix is never copied whole.

    Parameters
    ----------
    path
        The extension selects the format: `.parquet`, `.csv`, or else TSV. Text formats escape formulas.
    columns
        Arrays of equal length. NaN is written as null.
    metadata
        Key-value pairs for the Parquet footer.
    embed_checksum
        Add page checksums, and store the checksum of all bytes before the Parquet footer under CHECKSUM_KEY.

    Returns
    -------
    The entry for `run.json`, which `iter_table_batches` needs because a TSV stores no column types.
    """
    arrays = {str(name): values if _is_numeric(values) else _to_arrow(values) for name, values in columns.items()}
    row_count = len(next(iter(arrays.values())))
    batch_size = max(1, _CELLS_PER_BATCH // len(arrays))
    remaining_batches = (
        pa.table({name: _to_plain_array(values[start : start + batch_size]) for name, values in arrays.items()})
        for start in range(0, max(row_count, 1), batch_size)
    )
    first_batch = next(remaining_batches)
    batches = itertools.chain([first_batch], remaining_batches)
    column_types = {field.name: str(field.type) for field in first_batch.schema}
    record = TableRecord(file=path.name, rows=row_count, columns=column_types)
    if is_parquet(path):
        schema = first_batch.schema.with_metadata(metadata or {})
        options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": embed_checksum}
        with pq.ParquetWriter(path, schema, **options) as writer:
            for batch in batches:
                writer.write_table(batch)
            if embed_checksum:
                writer.add_key_value_metadata({CHECKSUM_KEY: compute_file_checksum(path)})
        return record
    header = pa.table({name: [name] for name in arrays})
    with path.open("wb") as file:
        for batch in itertools.chain([header], batches):
            file.write(_format_rows(batch, "," if path.suffix.lower() == ".csv" else "\t"))
    record.escaped = True
    return record


def _is_numeric(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "biuf"


def _to_arrow(values: Any) -> Any:
    return values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)


def _to_plain_array(values: Any) -> Any:
    """Convert to Arrow, decoding dictionaries and using the type `string` for all text."""
    array = _to_arrow(values)
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    return array.cast(pa.string()) if array.type in (pa.large_string(), pa.null()) else array


def _format_rows(batch: pa.Table, delimiter: str) -> pa.Buffer:
    """Serialize rows, quoting only the cells that need it; Arrow's CSV writer quotes either all text or none."""
    cells = []
    for column in batch.columns:
        if column.type == pa.string():
            column = escape_formulas(column)
            needs_quotes = pc.match_substring_regex(column, f'^$|[{delimiter}"\r\n]')
            if pc.any(needs_quotes).as_py():
                quoted = pc.binary_join_element_wise('"', pc.replace_substring(column, '"', '""'), '"', "")
                column = pc.if_else(needs_quotes, quoted, column)
        cells.append(column.cast(pa.string()))
    cells[-1] = pc.binary_join_element_wise(cells[-1], "\n", "", null_handling="replace")
    lines = pc.binary_join_element_wise(*cells, delimiter, null_handling="replace").combine_chunks()
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()


def iter_table_batches(path: Path, record: TableRecord, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Yield `columns` of a table in one or more batches of rows. `record` is the result of `write_table`."""
    if is_parquet(path):
        with pq.ParquetFile(path) as file:
            for row_group in range(file.num_row_groups):
                yield file.read_row_group(row_group, list(columns)).select(columns)
        return
    headers = {name: escape_formula(name) if record.escaped else name for name in record.columns}
    convert_options = pyarrow.csv.ConvertOptions(
        column_types={headers[name]: pa.type_for_alias(alias) for name, alias in record.columns.items()},
        include_columns=[headers[name] for name in columns],
        null_values=[""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=not record.escaped,
    )
    parse_options = pyarrow.csv.ParseOptions(delimiter="\t", newlines_in_values=True, ignore_empty_lines=False)
    table = pyarrow.csv.read_csv(path, parse_options=parse_options, convert_options=convert_options)
    arrays = [
        unescape_formulas(array) if record.escaped and array.type == pa.string() else array for array in table.columns
    ]
    yield pa.table(arrays, list(columns)) if columns else table.select([])
