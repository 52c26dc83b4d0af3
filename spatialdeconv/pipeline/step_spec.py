"""The declaration of a step: its name, the settings that it reads and the tables that it writes."""

from collections.abc import Sequence
from dataclasses import dataclass

from spatialdeconv.config.schema import Config
from spatialdeconv.datatypes.table_specs import TableSpec

EXECUTION_ONLY_SETTINGS = frozenset({"threads", "force", "cluster", "samples"})
ALL_SECTIONS = tuple(
    field.alias or name for name, field in Config.model_fields.items() if name not in EXECUTION_ONLY_SETTINGS
)


@dataclass(frozen=True)
class StepSpec:
    """What the pipeline needs to decide whether a step is up to date and whether its output can be written.

    Attributes
    ----------
    name
        The value of `step` in `run.json`.
    config_sections
        The top-level config keys that affect the output. A change to any other key does not cause a rerun.
    tables
        The file names of the non-optional tables are checked for conflicts before the computation starts.
    uses_all_variants
        Whether the step reads every named reference and graph, not only the first.
    writes_single_file
        Whether the output is one table with an embedded run record, not a directory.
    """

    name: str
    config_sections: tuple[str, ...]
    tables: Sequence[TableSpec] = ()
    uses_all_variants: bool = False
    writes_single_file: bool = False
