"""The `samples` section: the slides of a cohort."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Discriminator, Field, Tag, field_validator, model_validator

from spatialdeconv.config.base import FilePath, define_setting
from spatialdeconv.config.inputs import SpotsSource

SHARED_DIRECTORY_NAME = "shared"
KEY_ALIASES = {"sample": "name", "spots": "path"}
COMPOSITION_COLUMNS = (
    "sample",
    "region",
    "cell_type",
    "n_spots",
    "mean_proportion",
    "share_of_counts",
    "lower",
    "upper",
)
MISMATCH_COLUMNS = ("flagged_share", "unexplained_share")
RESERVED_COLUMNS = {*COMPOSITION_COLUMNS, *MISMATCH_COLUMNS, "status", "error", "lambda"}


class SampleSettings(SpotsSource):
    """One slide of a cohort. Unset reading options are inherited from the `spots` section."""

    name: str = define_setting(..., "Name of the sample's output directory. Default: derived from `path`.")
    path: FilePath = define_setting(..., "Slide file or vendor directory.")
    segmented: bool | None = define_setting(None, "Overrides `spots.segmented`.")  # type: ignore[assignment]
    fractional_counts: bool | None = define_setting(None, "Overrides the key in `spots`.")  # type: ignore[assignment]
    regions: FilePath | None = define_setting(None, "Table of the region of each spot.")
    annotations: dict[str, str] = define_setting(dict, "Values to copy to the combined tables, such as the condition.")

    @model_validator(mode="before")
    @classmethod
    def _derive_default_name(cls, raw_value: Any) -> Any:
        raw_value = {"path": raw_value} if isinstance(raw_value, str | os.PathLike) else raw_value
        if not isinstance(raw_value, dict):
            return raw_value
        settings = {KEY_ALIASES.get(key, key): value for key, value in raw_value.items()}
        if settings.get("path") is None:
            raise ValueError("the sample has no slide. Set `spots` to its path")
        if settings.get("name") is None and isinstance(settings["path"], str | os.PathLike):
            path = Path(settings["path"])
            settings["name"] = (path.parent if path.name == "outs" else path).name.partition(".")[0]
        return settings

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
            raise ValueError(f"{name!r} is not a valid directory name. Set `name` to 1-100 letters, digits and _ . + -")
        if re.fullmatch(rf"(?i){SHARED_DIRECTORY_NAME}|.*\.(json|html|parquet|tsv)", name):
            raise ValueError(f"{name!r} is reserved for the cohort's outputs. Set another `name`")
        return name

    @field_validator("annotations")
    @classmethod
    def _validate_annotation_names(cls, annotations: dict[str, str]) -> dict[str, str]:
        if conflicts := annotations.keys() & RESERVED_COLUMNS:
            raise ValueError(f"{min(conflicts)!r} is a column of the combined tables. Rename the annotation")
        return annotations


def validate_unique_names(samples: Sequence[SampleSettings]) -> Sequence[SampleSettings]:
    """Return `samples`, or raise ValueError if two names are equal on a case-insensitive file system."""
    lowercase_names: set[str] = set()
    for sample in samples:
        if sample.name.lower() in lowercase_names:
            raise ValueError(f"duplicate sample name {sample.name!r}. Set a unique `name` for each sample")
        lowercase_names.add(sample.name.lower())
    return samples


Samples = Annotated[
    Annotated[FilePath, Tag("<sheet>")]
    | Annotated[tuple[SampleSettings, ...], Field(min_length=1), AfterValidator(validate_unique_names), Tag("<list>")],
    Discriminator(lambda raw_value: "<sheet>" if isinstance(raw_value, str | os.PathLike) else "<list>"),
]
