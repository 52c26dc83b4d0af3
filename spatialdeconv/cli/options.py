"""Parameters that override config keys. Their help text and defaults come from the config fields."""

from pathlib import Path
from typing import Any, get_args

import click

PATH_TYPE = click.Path(path_type=Path)


def build_choice_type(literal: Any) -> click.Choice[str]:
    """Return a case-insensitive parameter type with the values of a `Literal`."""
    return click.Choice(get_args(literal), case_sensitive=False)


def build_output_option(description: str) -> click.Option:
    """Return the required option -o, which is passed to the command as `output_path`."""
    return click.Option(["-o", "--out", "output_path"], type=PATH_TYPE, required=True, help=description)


class _ConfigParameter(click.Parameter):
    """Stores a command-line value in `context.meta["overrides"]`, under the dotted `config_key`."""

    def __init__(self, config_key: str, *declarations: str, **attributes: Any) -> None:
        super().__init__(declarations, callback=self._store_override, expose_value=False, required=False, **attributes)
        self.config_key = config_key

    def _store_override(self, context: click.Context, parameter: click.Parameter, value: Any) -> None:
        if context.get_parameter_source(str(parameter.name)) is click.ParameterSource.COMMANDLINE:
            context.meta.setdefault("overrides", {})[self.config_key] = value


class ConfigArgument(_ConfigParameter, click.Argument):
    """An optional positional argument that overrides a config key."""


class ConfigOption(_ConfigParameter, click.Option):
    """An option that overrides a config key. `*` in the key stands for the first entry of a mapping."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        """Return the help row. pydantic is imported only here, when the help of a command is rendered."""
        from spatialdeconv.config.introspection import describe_setting, iter_settings

        if self.help is None:
            field = next(field for key, _, field in iter_settings() if key == self.config_key)
            description, default = describe_setting(field)
            is_default_informative = default and (not self.is_flag or self.secondary_opts)
            description += " Repeatable." if self.multiple else ""
            self.help = f"{description}  [default: {default}]" if is_default_informative else description
        return super().get_help_record(ctx)
