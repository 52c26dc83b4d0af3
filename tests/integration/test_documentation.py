"""The documented examples run, links resolve, and the generated reference is current."""

import re
import runpy
import shlex
import shutil

import pytest

from spatialdeconv.cli import invoke
from spatialdeconv.cli.commands import command_group
from support.projects import REPOSITORY_ROOT

PAGES = {path.name: path for path in (REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md")))}


def read_code_blocks(page_name, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page_name].read_text())


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """Copy the sample files and run the demo into out/, as the pages other than the tutorial assume."""
    directory = tmp_path_factory.mktemp("project")
    for name in ("sample_data", "configs"):
        shutil.copytree(REPOSITORY_ROOT / name, directory / name)
    assert invoke(["run", "-c", str(directory / "configs/demo.yaml"), "-o", str(directory / "out"), "-q"]) == 0
    return directory


@pytest.fixture
def project_working_directory(project_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project_directory, tmp_path, dirs_exist_ok=True))


@pytest.mark.usefixtures("project_working_directory")
@pytest.mark.parametrize("page_name", [name for name, path in PAGES.items() if "\nspatialdeconv " in path.read_text()])
def test_documented_commands_succeed(run_cli, page_name):
    lines = re.findall(r"(?m)^spatialdeconv .*", "".join(read_code_blocks(page_name, "sh")).replace("\\\n", ""))
    assert lines
    for line in lines:
        _, name, *arguments = shlex.split(line, comments=True)
        if "--scheduler" in arguments or any(argument.startswith("path/to/") for argument in arguments):
            command_group.commands[name].make_context(name, arguments)  # parse only: needs a cluster or user files
        else:
            run_cli(name, *arguments)


@pytest.mark.usefixtures("project_working_directory")
def test_api_page_examples_succeed():
    code_blocks = read_code_blocks("api.md", "python")
    assert code_blocks
    exec("".join(code_blocks), {})


@pytest.mark.parametrize("page_name", PAGES)
def test_relative_links_resolve(page_name):
    page_path = PAGES[page_name]
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page_path.read_text()):
        target_path = page_path.parent / target if target else page_path
        assert target_path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target_path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


def test_reference_page_matches_generated_tables():
    render_page = runpy.run_path(str(REPOSITORY_ROOT / "scripts/generate_reference.py"))["render_page"]
    text = PAGES["reference.md"].read_text(encoding="utf-8")
    assert text == render_page(text), "Run `python scripts/generate_reference.py`."
