"""The immutable context of one command."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from spatialdeconv.config.schema import Config
from spatialdeconv.pipeline.input_cache import InputCache
from spatialdeconv.storage.checksums import ChecksumCache


@dataclass(frozen=True)
class RunContext:
    """The resolved config of a command, and the caches that its steps share."""

    config: Config
    config_path: Path | None = None
    overrides: frozenset[str] = frozenset()  # the config keys that were set by flags or keyword arguments
    command: tuple[str, ...] = ()  # recorded in run.json
    checksums: ChecksumCache = field(default_factory=ChecksumCache, repr=False)
    cached_inputs: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @property
    def input_cache(self) -> InputCache:
        """Cached access to the inputs of `config`."""
        return InputCache(self.config, self.checksums, self.cached_inputs)

    @property
    def is_cohort(self) -> bool:
        """Whether the config has `samples`, and no slide was passed in their place."""
        return self.config.samples is not None and "spots.path" not in self.overrides

    def with_config(self, config: Config) -> Self:
        """Return a context with another config and the same caches."""
        return replace(self, config=config)
