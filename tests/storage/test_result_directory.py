"""Opening a result, and its errors."""

import json
import shutil

import pytest

from spatialdeconv.errors import DataError, UsageError
from spatialdeconv.storage.result_directory import Result
from support.projects import REPOSITORY_ROOT


@pytest.fixture
def fit_directory(tmp_path):
    return shutil.copytree(REPOSITORY_ROOT / "tests/stored/format-1/out/fit", tmp_path / "fit")


@pytest.mark.parametrize("method", ["table", "arrow", "matrix", "path", "columns", "types"])
def test_unknown_table_error_suggests_closest_name(fit_directory, method):
    with pytest.raises(UsageError, match="Did you mean 'proportions'"):
        getattr(Result.open(fit_directory), method)("proportion")


def test_unknown_column_error_suggests_closest_name(fit_directory):
    with pytest.raises(UsageError, match="Did you mean 'status'"):
        Result.open(fit_directory).table("spots", ["staus"])


def test_modified_table_is_rejected(fit_directory):
    shutil.copy(fit_directory / "standard_errors.parquet", fit_directory / "proportions.parquet")
    with pytest.raises(DataError, match="was changed after `fit`"):
        Result.open(fit_directory).matrix("proportions")


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "corrupt"), ("[]", "corrupt"), ('{"format_version": 1}', "corrupt"), ('{"format_version": 99}', "Upgrade")],
)
def test_invalid_run_record_is_rejected(fit_directory, content, message):
    (fit_directory / "run.json").write_text(content)
    with pytest.raises(DataError, match=message):
        Result.open(fit_directory)


def test_run_record_schema_preserves_stored_content(fit_directory):
    result = Result.open(fit_directory)
    assert json.loads(result.run_record.to_json()) == result.record
