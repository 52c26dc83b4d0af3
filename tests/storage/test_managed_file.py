"""Single-file outputs are recognized by their checksums."""

import os
import shutil

import pyarrow.parquet as pq
import pytest

from spatialdeconv.errors import DataError
from spatialdeconv.storage.managed_file import (
    is_unmodified_output,
    stage_managed_file,
    write_page,
    write_recorded_table,
)
from spatialdeconv.storage.run_record import RunRecord

RECORD = RunRecord(format_version=1, step="build-graph", directory="/")


def write_export(path, text):
    with stage_managed_file(path, [], force=False) as staged_path:
        staged_path.write_text(text)


def test_parquet_edit_is_detected_when_footer_metadata_is_preserved(tmp_path):
    path = tmp_path / "graph.parquet"
    write_recorded_table(path, {"weight": [1.0, 2.0]}, RECORD, [], force=False)
    assert is_unmodified_output(path)
    table = pq.read_table(path, page_checksum_verification=True)
    pq.write_table(table.slice(1).replace_schema_metadata(pq.read_metadata(path).metadata), path)
    assert not is_unmodified_output(path)


def test_page_is_recognized_without_other_files(tmp_path):
    write_page(tmp_path / "report.html", "<p>λ</p>\n", [], force=False)
    path = shutil.copy(tmp_path / "report.html", tmp_path / "copy.html")
    assert is_unmodified_output(path)
    path.write_bytes(path.read_bytes().replace(b"<p>", b"<b>"))
    assert not is_unmodified_output(path)


def test_previous_file_stays_replaceable_when_only_sidecar_was_committed(tmp_path, monkeypatch):
    path, replace = tmp_path / "types.csv", os.replace
    write_export(path, "first")

    def fail_after_sidecar(source, target):
        if target == path:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", fail_after_sidecar)
        write_export(path, "second")
    write_export(path, "third")
    assert path.read_text() == "third"


def test_unmanaged_sidecar_is_preserved(tmp_path):
    (tmp_path / "graph.tsv.json").write_text('{"notes": 1}')
    with pytest.raises(DataError, match=r"graph\.tsv\.json"):
        write_recorded_table(tmp_path / "graph.tsv", {"weight": [1.0]}, RECORD, [], force=False)
    assert os.listdir(tmp_path) == ["graph.tsv.json"]


def test_empty_file_is_replaced(tmp_path):
    (tmp_path / "types.csv").touch()
    write_export(tmp_path / "types.csv", "text")
    assert (tmp_path / "types.csv").read_text() == "text"
