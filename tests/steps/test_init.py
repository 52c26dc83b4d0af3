"""The example project that `init` writes."""

import pytest

from spatialdeconv.config.loader import load_config
from support.projects import REPOSITORY_ROOT


@pytest.fixture
def config_path(run_cli, tmp_path):
    run_cli("init", tmp_path)
    return tmp_path / "configs/demo.yaml"


def test_init_reproduces_repository_example(config_path, tmp_path):
    assert load_config(config_path).spots.path.is_file()
    tables = ("regions", "truth", "fibroblast", "injury/samples")
    for name in ("configs/demo.yaml", "configs/injury.yaml", *(f"sample_data/{table}.tsv" for table in tables)):
        assert (tmp_path / name).read_bytes() == (REPOSITORY_ROOT / name).read_bytes()


def test_init_overwrites_files_only_with_force(run_cli, config_path, tmp_path):
    config_path.write_text("seed: 1")
    assert "already exists" in run_cli("init", tmp_path, exit_status=1).stderr
    assert load_config(config_path).seed == 1
    run_cli("init", tmp_path, "--force")
    assert load_config(config_path).seed == 0
