"""The `classify` and `expression` sections."""

from typing import Literal

from spatialdeconv.config.base import ConfigSection, FilePath, define_setting


class ClassifySettings(ConfigSection):
    """Settings of the singlet and doublet calls."""

    in_run: Literal["auto"] | bool = define_setting("auto", "Whether `run` classifies; auto does for cell-sized spots.")
    min_probability: float = define_setting(0.5, "A call with a lower probability is `uncertain`.", ge=0, le=1)


class ExpressionSettings(ConfigSection):
    """Settings of the expression within types."""

    regions: FilePath | None = define_setting(None, "Table of spot and region: the groups within one fit.")
    region_column: str | None = define_setting(None, "Column of region labels in the regions table.")
    by: str | None = define_setting(None, "Sample annotation that defines the groups of a cohort, or `region`.")
    unit: str | None = define_setting(
        None, "Sample annotation that identifies a replicate. Default: one such as `patient`, or else the sample."
    )
    min_spots: float = define_setting(
        0.25, "Skip a type unless a group, or a unit, has the information of this many pure spots.", gt=0
    )
