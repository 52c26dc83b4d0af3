"""The serial executor."""

import pytest

from spatialdeconv.errors import DataError
from spatialdeconv.pipeline.executors.base import SerialExecutor


def test_failed_task_does_not_stop_later_tasks(tmp_path):
    (tmp_path / "present").write_text("text")
    argument_tuples = [(tmp_path / "missing",), (tmp_path / "present",)]
    failure, success = SerialExecutor().run_tasks(lambda path: path.read_text(), argument_tuples)
    assert (success.index, success.get_value()) == (1, "text")
    with pytest.raises(DataError, match="missing"):
        failure.get_value()
