"""Help, usage errors and start-up imports of the CLI."""

import subprocess
import sys

import pytest

from spatialdeconv import __version__
from spatialdeconv.cli.commands import command_group
from spatialdeconv.config.analysis import SmoothSettings


@pytest.mark.parametrize("name", command_group.commands)
def test_command_help_includes_example(run_cli, name):
    assert f"  spatialdeconv {name} " in run_cli(name, "--help").stdout.split("Example")[1]


def test_option_help_comes_from_config_field(run_cli):
    field = SmoothSettings.model_fields["max_iterations"]
    help_text = " ".join(run_cli("smooth", "--help").stdout.split())
    assert f"--max-iterations N {field.description} [default: {field.default}]" in help_text


@pytest.mark.parametrize("name", sorted(command_group.commands.keys() - {"check"}))
def test_writing_command_accepts_force(name):
    assert ["--force"] in [parameter.opts for parameter in command_group.commands[name].params]


def test_version_option_prints_version(run_cli):
    assert run_cli("--version").stdout == f"spatialdeconv {__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "-r", "r.tsv"], "No slide was given"),
        (["run", "--lambda", "large"], "'auto' or a number"),
        (["run", "--threads", "0"], "threads: should be greater than or equal to 1"),
        (["run", "--sample", "a", "--sample-index", "1"], "mutually exclusive"),
    ],
)
def test_usage_error_exits_with_status_2(run_cli, tmp_path, arguments, message):
    assert message in run_cli(*arguments, "-o", tmp_path / "out", exit_status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "exit_status", "expected_modules"),
    [
        (["--help"], 0, []),
        (["run", "--help"], 0, ["pydantic"]),
        (["run", "-c", "c.yaml", "-o", "out"], 2, ["pydantic"]),
    ],
)
def test_help_and_config_errors_import_no_numerical_library(tmp_path, arguments, exit_status, expected_modules):
    (tmp_path / "c.yaml").write_text("lamda: 1")
    script = (
        f"import sys; from spatialdeconv.cli import invoke; assert invoke({arguments}) == {exit_status};"
        "print(sorted({'numpy', 'numba', 'pandas', 'pydantic'} & set(sys.modules)))"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stdout.endswith(f"{expected_modules}\n")
