"""A command class that converts the common options to a RunContext."""

import logging
import sys
from typing import Any

import click

from spatialdeconv.cli.option_groups import COMMON_OPTIONS, FORCE_OPTION


class ContextCommand(click.Command):
    """A command whose callback receives a `RunContext` as `context`, and runs under the thread limit.

    It takes `COMMON_OPTIONS`, and --force unless `writes_files` is false.
    """

    def __init__(self, *arguments: Any, writes_files: bool = True, **attributes: Any) -> None:
        super().__init__(*arguments, **attributes)
        self.params += [FORCE_OPTION, *COMMON_OPTIONS] if writes_files else COMMON_OPTIONS

    def invoke(self, ctx: click.Context) -> None:
        """Configure logging, load the config and call the callback."""
        from spatialdeconv.config.loader import load_config

        config_path, quiet, verbose = (ctx.params.pop(name) for name in ("config_path", "quiet", "verbose"))
        _configure_logging(logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO)
        overrides = ctx.meta.get("overrides", {})
        config = load_config(config_path, overrides)

        from spatialdeconv.runtime.threads import limit_threads

        with limit_threads(config.threads):  # before NumPy is imported, so that BLAS starts no thread pool
            from spatialdeconv.pipeline.context import RunContext

            ctx.params["context"] = RunContext(config, config_path, frozenset(overrides), ("spatialdeconv", *ctx.obj))
            super().invoke(ctx)


class _LevelPrefixFormatter(logging.Formatter):
    """Prefixes warnings and errors with their level."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return prefix + super().format(record)


def _configure_logging(level: int) -> None:
    """Send the package's messages of at least `level` to stderr."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_LevelPrefixFormatter())
    logger = logging.getLogger("spatialdeconv")
    logger.handlers = [handler]
    logger.setLevel(level)
