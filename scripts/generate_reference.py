"""Regenerate the tables of docs/reference.md from the CLI, the config schema and the table specs.

Usage: python scripts/generate_reference.py
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import get_args

import click

from spatialdeconv.cli.commands import command_group
from spatialdeconv.cli.options import ConfigOption
from spatialdeconv.config.base import get_choices
from spatialdeconv.config.introspection import describe_setting, iter_settings
from spatialdeconv.datatypes.table_specs import FIT_TABLES, SMOOTH_TABLES, SWEEP_TABLES
from spatialdeconv.steps.classify import CLASSIFY_STEP
from spatialdeconv.steps.compare import COMPARE_STEP
from spatialdeconv.steps.expression import EXPRESSION_STEP
from spatialdeconv.steps.niches import NICHES_STEP
from spatialdeconv.steps.residuals import RESIDUALS_STEP
from spatialdeconv.workflows.cohort.aggregation import COHORT_TABLES
from spatialdeconv.workflows.cohort.sweep import COHORT_SWEEP_TABLES

PAGE_PATH = Path(__file__).parents[1] / "docs" / "reference.md"
TABLES_BY_DIRECTORY = {
    "fit": FIT_TABLES,
    "smooth": SMOOTH_TABLES,
    "residuals": RESIDUALS_STEP.tables,
    "classify": CLASSIFY_STEP.tables,
    "expression": EXPRESSION_STEP.tables,
    "compare": COMPARE_STEP.tables,
    "niches": NICHES_STEP.tables,
    "sweep": SWEEP_TABLES,
    "cohort": COHORT_TABLES,
    "cohort sweep": COHORT_SWEEP_TABLES,
}


def format_code_list(names: Iterable[str]) -> str:
    """Return `names` as comma-separated code spans."""
    return ", ".join(f"`{name}`" for name in names)


def iter_command_rows() -> Iterator[tuple[str, ...]]:
    """Yield the header, then the synopsis and summary of each command."""
    yield "Command", "Summary"
    for name, command in command_group.commands.items():
        context = click.Context(command)
        words = [name, *(param.make_metavar(context) for param in command.params if isinstance(param, click.Argument))]
        for option in command.params:
            if isinstance(option, click.Option) and option.required:
                words += [option.opts[0], option.make_metavar(context)]
        yield f"`{' '.join(words)}`", command.get_short_help_str(limit=120)


def iter_setting_rows() -> Iterator[tuple[str, ...]]:
    """Yield the header, then the key, flag, default and description of each setting."""
    yield "Key", "Flag", "Default", "Description"
    parameters = (parameter for command in command_group.commands.values() for parameter in command.params)
    flags = {option.config_key: option.opts[-1] for option in parameters if isinstance(option, ConfigOption)}
    for key, section, field in iter_settings():
        description, default = describe_setting(field)
        if rule_field := section.model_fields.get("rule"):
            description = f"Rule `{get_args(rule_field.annotation)[0]}`: {description or section.__doc__}"
        if len(choices := get_choices(field.annotation)) > 1:
            description += f" One of {format_code_list(choices)}."
        flag = f"`{flags[key]}`" if key in flags else ""
        yield f"`{key}`", flag, default or ("required" if field.is_required() else ""), description


def iter_table_rows() -> Iterator[tuple[str, ...]]:
    """Yield the header, then the name, directories, description and columns of each output table."""
    yield "Table", "In", "Content", "Columns"
    for spec in dict.fromkeys(spec for specs in TABLES_BY_DIRECTORY.values() for spec in specs):
        directories = ", ".join(name for name, specs in TABLES_BY_DIRECTORY.items() if spec in specs)
        columns = format_code_list(spec.columns) + (", then one per type or class" if spec.has_type_columns else "")
        yield f"`{spec.name}`" + (" (optional)" if spec.is_optional else ""), directories, spec.description, columns


def render_page(text: str) -> str:
    """Return `text` with a current table between each pair of `<!-- begin NAME -->` and `<!-- end NAME -->`."""
    tables = {"commands": iter_command_rows(), "settings": iter_setting_rows(), "tables": iter_table_rows()}
    for name, (header, *rows) in tables.items():
        cells = ([cell.replace("|", r"\|") for cell in row] for row in (header, ["---"] * len(header), *rows))
        markdown = "".join(f"| {' | '.join(row)} |\n" for row in cells)
        before, after = re.split(rf"(?s)(?<=<!-- begin {name} -->\n).*(?=<!-- end {name} -->)", text)
        text = f"{before}\n{markdown}\n{after}"
    return text


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(PAGE_PATH.read_text(encoding="utf-8")), encoding="utf-8")
