"""Staging, locking and committing of files and directories."""

import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from spatialdeconv.errors import DataError
from spatialdeconv.storage.atomic import stage_directory, stage_file
from support.results import list_files, read_file_contents

FILE_NAMES = ("a.tsv", "deep/b.tsv", "run.json")


def write_result(directory, text, names=FILE_NAMES, force=False):
    with stage_directory(directory, force=force) as staged:
        for name in names:
            (staged / name).parent.mkdir(exist_ok=True)
            (staged / name).write_text(text)


def write_file(path, text):
    with stage_file(path) as staged_path:
        staged_path.write_text(text)


def test_commit_preserves_directory_mode(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o2770)
    write_result(tmp_path / "shared", "new")
    assert (tmp_path / "shared").stat().st_mode & 0o7777 == 0o2770


def test_commit_preserves_working_directory(tmp_path, monkeypatch):
    write_result(tmp_path / "out", "old")
    monkeypatch.chdir(tmp_path / "out")
    write_result(tmp_path / "out", "new", ["c.tsv", "run.json"])
    assert sorted(os.listdir()) == ["c.tsv", "files.json", "run.json"]


def test_manifest_cannot_remove_files_outside_its_directory(tmp_path):
    write_result(tmp_path / "out", "old")
    (tmp_path / "out/deep").rename(tmp_path / "moved")
    (tmp_path / "out/deep").symlink_to(tmp_path / "moved")
    (tmp_path / "user_file").write_text("user data")
    manifest_path = tmp_path / "out/files.json"
    manifest_path.write_text(manifest_path.read_text().replace('"a.tsv",', '"a.tsv", "../user_file",'))
    write_result(tmp_path / "out", "new", ["run.json"], force=True)
    assert (tmp_path / "user_file").exists()
    assert (tmp_path / "moved/b.tsv").exists()


def test_commit_rejects_file_edited_during_staging(tmp_path):
    write_result(tmp_path / "out", "old")
    with pytest.raises(DataError, match="--force"), stage_directory(tmp_path / "out"):
        (tmp_path / "out/a.tsv").write_text("edited")
    assert (tmp_path / "out/a.tsv").read_text() == "edited"


def test_stage_file_rejects_special_file(tmp_path):
    os.mkfifo(tmp_path / "pipe.tsv")
    with pytest.raises(DataError, match="not a regular file"):
        write_file(tmp_path / "pipe.tsv", "text")


@pytest.mark.parametrize("has_user_file", [False, True])
def test_concurrent_writers_are_serialized(tmp_path, has_user_file):
    directory = tmp_path / "deep/out"
    if has_user_file:
        directory.mkdir(parents=True)
        (directory / "notes").write_text("user data")
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda text: write_result(directory, text), "abcd" * 20))
    assert len({(directory / name).read_text() for name in FILE_NAMES}) == 1
    assert os.listdir(directory.parent) == ["out"]


def test_concurrent_writers_succeed_when_flock_is_unavailable(tmp_path, monkeypatch):
    def raise_no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", raise_no_locks)
    with stage_file(tmp_path / "a.tsv") as staged_path, ThreadPoolExecutor(1) as executor:
        staged_path.write_text("slow")
        executor.submit(write_file, tmp_path / "a.tsv", "fast").result()
    assert read_file_contents(tmp_path) == {"a.tsv": b"slow"}
    assert list_files(tmp_path) == ["a.tsv"]
