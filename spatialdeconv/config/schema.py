"""The root of the config."""

from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from spatialdeconv.config.analysis import FitSettings, LambdaSettings, ResidualSettings, SmoothSettings, SweepSettings
from spatialdeconv.config.base import ConfigSection, define_setting
from spatialdeconv.config.choices import TableFormat
from spatialdeconv.config.cluster import ClusterSettings
from spatialdeconv.config.cohort import Samples
from spatialdeconv.config.downstream import ClassifySettings, ExpressionSettings
from spatialdeconv.config.figures import ImageSettings
from spatialdeconv.config.graph import GraphSettings, RegionsRule
from spatialdeconv.config.groups import CompareSettings, NicheSettings
from spatialdeconv.config.inputs import GeneSettings, ReferenceSource, SpotsSource
from spatialdeconv.errors import UsageError, format_suggestion


class Config(ConfigSection):
    """All settings of a study."""

    spots: SpotsSource = define_setting(SpotsSource, "The slide: a path, or a mapping with read options.")
    samples: Samples | None = define_setting(
        None, "A cohort, for `run` and `sweep`: a list of slides, or a sample sheet."
    )
    references: dict[str, ReferenceSource] = define_setting(dict, "References by name. The first is the baseline.")
    genes: GeneSettings = define_setting(GeneSettings, "Gene filters and identifier matching.")
    graphs: dict[str, GraphSettings] = define_setting(dict, "Neighbor graphs by name. The first is the default.")
    fit: FitSettings = define_setting(FitSettings, "The per-spot fit.")
    lambda_: LambdaSettings = define_setting(LambdaSettings, "λ: a number, auto, or a mapping.", alias="lambda")
    smooth: SmoothSettings = define_setting(SmoothSettings, "The smoothing model and its solver.")
    residuals: ResidualSettings = define_setting(ResidualSettings, "Residual diagnostics.")
    classify: ClassifySettings = define_setting(ClassifySettings, "Singlet and doublet calls.")
    expression: ExpressionSettings = define_setting(ExpressionSettings, "Expression within types.")
    compare: CompareSettings = define_setting(CompareSettings, "Composition between groups.")
    niches: NicheSettings = define_setting(NicheSettings, "Niches and co-location.")
    sweep: SweepSettings = define_setting(SweepSettings, "Sensitivity analysis.")
    image: ImageSettings = define_setting(ImageSettings, "The tissue image of the report, figures and exports.")
    cluster: ClusterSettings = define_setting(ClusterSettings, "Distributed execution of cohorts and sweeps.")
    format: TableFormat = define_setting("parquet", "Format of the output tables.")
    threads: int | None = define_setting(None, "Number of threads. Default: the allocated CPUs.", ge=1, le=1024)
    force: bool = define_setting(False, "Rerun steps that are up to date, and overwrite modified outputs.")
    seed: int = define_setting(0, "Seed of all random number generators.", ge=0, lt=2**32)

    @model_validator(mode="after")
    def _validate_base_references(self) -> Self:
        """Reject a `base` that is undefined or part of a cycle."""
        for name, source in self.references.items():
            chain = [name]
            while isinstance(source.base, str):
                if source.base not in self.references:
                    hint = format_suggestion(source.base, self.references)
                    raise ValueError(f"references.{chain[-1]}.base: no reference is named {source.base!r}. {hint}")
                if source.base in chain:
                    raise ValueError(f"references {' → '.join([*chain, source.base])} form a cycle. Set `path` in one")
                chain.append(source.base)
                source = self.references[source.base]
        return self

    def get_slide(self) -> SpotsSource:
        """Return `spots`, or raise UsageError if it has no path."""
        if self.spots.path is None and self.samples is not None:
            raise UsageError("Only `run` and `sweep` accept `samples:`. Pass one slide on the command line.")
        if self.spots.path is None:
            raise UsageError("No slide was given. Pass it on the command line, or set `spots:` in the config.")
        return self.spots

    def has_reference(self) -> bool:
        """Return whether any reference has a path."""
        return any(source.path is not None for source in self.references.values())

    def get_reference(self, name: str | None = None) -> ReferenceSource:
        """Return the named reference, by default the baseline, with each `base` name replaced by its source."""
        source = _find_entry(self.references, name, "reference") or ReferenceSource()
        if isinstance(source.base, str):
            return source.model_copy(update={"base": self.get_reference(source.base).inherit_read_options(source)})
        if source.path is None and source.base is None:
            raise UsageError("No reference was given. Add -r REFERENCE, or a `path` under `references:` in the config.")
        return source

    def get_graph(self, name: str | None = None) -> GraphSettings:
        """Return the settings of the named graph, by default the first."""
        return _find_entry(self.graphs, name, "graph") or GraphSettings()

    def find_region_table(self) -> tuple[Path, str | None] | None:
        """Return the path and column of the regions: those of `residuals`, or else of the first `regions` rule.

        Without either, `residuals.region_column` names a column of the slide, whose path is returned.
        """
        rules = [rule for graph in self.graphs.values() for rule in graph.weights if isinstance(rule, RegionsRule)]
        if (path := self.residuals.regions) is None:
            if rules:
                return rules[0].table, rules[0].column
            column = self.residuals.region_column
            return (self.spots.path, column) if self.spots.path and column else None
        columns = [self.residuals.region_column, *(rule.column for rule in rules if rule.table == path)]
        return path, next(filter(None, columns), None)

    def to_json(self) -> dict[str, Any]:
        """Return the JSON-compatible dictionary that is stored in run.json."""
        return self.model_dump(mode="json", by_alias=True)


def _find_entry[T](entries: dict[str, T], name: str | None, kind: str) -> T | None:
    """Return the entry `name`, or the first entry, if any, when `name` is None."""
    if name is None:
        return next(iter(entries.values()), None)
    if name not in entries:
        raise UsageError(f"The config has no {kind} named {name!r}. {format_suggestion(name, entries)}")
    return entries[name]
