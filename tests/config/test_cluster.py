"""The `cluster` section."""

import json

import pytest

from spatialdeconv.config.loader import apply_overrides, load_config
from spatialdeconv.errors import UsageError


def load_jobqueue_config(**settings):
    return load_config(overrides={"cluster.jobqueue": {"system": "slurm"} | settings})


@pytest.mark.parametrize("key", ["prologue", "directives"])
def test_script_lines_are_redacted_in_json(key):
    config = load_jobqueue_config(**{key: "TOKEN=secret123"})
    assert "secret123" not in json.dumps(config.to_json()) + config.model_dump_json()


def test_overrides_preserve_prologue():
    config = apply_overrides(load_jobqueue_config(prologue="module load python"), {"seed": 1})
    assert config.cluster.jobqueue.prologue == ("module load python",)


@pytest.mark.parametrize("key", ["walltime", "queue", "account", "log_folder"])
@pytest.mark.parametrize("value", ["a\ntouch marker", "a\\b", 'a"b'])
def test_unquotable_header_value_is_rejected(key, value):
    with pytest.raises(UsageError, match=f"jobqueue.{key}: .* cannot be quoted"):
        load_jobqueue_config(**{key: value})


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"host": "head", "interface": "ib0"}, "mutually exclusive"), ({"resource_spec": "mem=1G"}, "not slurm")],
)
def test_conflicting_settings_are_rejected(settings, message):
    with pytest.raises(UsageError, match=message):
        load_jobqueue_config(**settings)
