"""Round trips of result tables."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spatialdeconv.storage import tables
from spatialdeconv.storage.run_record import TableRecord
from spatialdeconv.storage.tables import iter_table_batches, write_table

TEXT = st.text(max_size=6) | st.text("'\"=+-@\t\r\n, 1", max_size=4) | st.sampled_from(["NA", "nan", "null", "007"])
VALUES_BY_TYPE = {
    pa.string(): TEXT,
    pa.float64(): st.floats(allow_nan=False),
    pa.float32(): st.floats(allow_nan=False, width=32),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.bool_(): st.booleans(),
}


@st.composite
def generate_columns(draw):
    row_count = draw(st.integers(0, 5))
    columns = {}
    for name in draw(st.lists(TEXT.filter(lambda name: "\ufeff" not in name), min_size=1, max_size=4, unique=True)):
        dtype = draw(st.sampled_from(list(VALUES_BY_TYPE)))
        values = draw(st.lists(st.none() | VALUES_BY_TYPE[dtype], min_size=row_count, max_size=row_count))
        columns[name] = pa.array(values, dtype)
    return columns


def read_table(path, record):
    return pa.concat_tables(iter_table_batches(path, record, list(record.columns)))


@pytest.mark.parametrize("extension", ["parquet", "tsv"])
@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(columns=generate_columns())
def test_table_round_trips(tmp_path_factory, extension, columns):
    path = tmp_path_factory.getbasetemp() / f"round_trip.{extension}"
    assert read_table(path, write_table(path, columns)).equals(pa.table(columns))


@pytest.mark.parametrize("extension", ["parquet", "tsv"])
def test_table_round_trips_in_several_batches(tmp_path, monkeypatch, extension):
    monkeypatch.setattr(tables, "_CELLS_PER_BATCH", 4)
    path = tmp_path / f"table.{extension}"
    record = write_table(path, {"spot": list("abcde"), "value": np.array([0, 1, np.nan, 3, 4])})
    assert read_table(path, record).to_pydict() == {"spot": list("abcde"), "value": [0, 1, None, 3, 4]}


def test_tsv_escapes_formulas_and_quotes_only_where_needed(tmp_path):
    write_table(tmp_path / "table.tsv", {"spot": ["=1", "", None, "a\tb", "c"], "@x": np.full(5, -1.5)})
    expected = 'spot\t\'@x\n\'=1\t-1.5\n""\t-1.5\n\t-1.5\n"a\tb"\t-1.5\nc\t-1.5\n'
    assert (tmp_path / "table.tsv").read_text() == expected


def test_tsv_of_first_release_is_not_unescaped(tmp_path):
    (tmp_path / "table.tsv").write_text('spot\t=A\n"\'=1"\t1\n""\t2\n')
    record = TableRecord(file="table.tsv", rows=2, columns={"spot": "string", "=A": "int64"})
    assert read_table(tmp_path / "table.tsv", record).to_pydict() == {"spot": ["'=1", None], "=A": [1, 2]}
