"""Conversion of the arguments of the AnnData API to settings and containers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, ValidationError

from spatialdeconv.config.analysis import FitSettings, ResidualSettings
from spatialdeconv.config.downstream import ClassifySettings, ExpressionSettings
from spatialdeconv.config.graph import FeaturesRule, GraphSettings, OverridesRule, RegionsRule
from spatialdeconv.config.inputs import GeneSettings, ReferenceSource, SpotsSource
from spatialdeconv.config.loader import format_validation_error
from spatialdeconv.config.schema import Config
from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.datatypes.dataset import ReadOptions, to_labels
from spatialdeconv.datatypes.names import resolve_name
from spatialdeconv.errors import UsageError, format_suggestion
from spatialdeconv.preprocessing.anndata_adapter import convert_anndata
from spatialdeconv.preprocessing.name_matching import merge_label_spellings
from spatialdeconv.preprocessing.slide import build_slide, find_in_tissue_mask

# The keys of these sections that apply to in-memory data. Other sections accept all of their keys.
_IN_MEMORY_KEYS: dict[type[BaseModel], tuple[str, ...]] = {
    Config: ("seed",),
    SpotsSource: ("layer", "fractional_counts", "sample_column", "one_slide", "coordinate_columns"),
    ReferenceSource: ("label", "donor", "class_column", "layer", "fractional_counts", "merge", "drop"),
    ClassifySettings: ("min_probability",),
    ExpressionSettings: ("unit", "min_spots"),
    FitSettings: tuple(key for key in FitSettings.model_fields if key != "shared_model"),
    GeneSettings: ("ignore_case",),
    ResidualSettings: ("region_column", "programs", "flag_rate", "genes", "spots"),
}


def parse_options(options: Mapping[str, Any], *sections: type[BaseModel]) -> list[Any]:
    """Return one validated instance per config section, each built from the `options` that it defines."""
    keys = {section: _IN_MEMORY_KEYS.get(section, tuple(section.model_fields)) for section in sections}
    valid_keys = [key for section in sections for key in keys[section]]
    if unknown_keys := [key for key in options if key not in valid_keys]:
        raise UsageError(f"Unknown option {unknown_keys[0]!r}. {format_suggestion(unknown_keys[0], valid_keys)}")
    try:
        return [section(**{key: options[key] for key in keys[section] if key in options}) for section in sections]
    except ValidationError as error:
        raise UsageError(format_validation_error(error)) from error


@dataclass(frozen=True)
class AnnDataSlide:
    """A slide, and the correspondence between its spots and the observations of its AnnData."""

    slide: Slide
    obs_names: pd.Index
    spot_indices: np.ndarray  # (n_obs,): index into `slide.spots`, or -1 if the observation is off tissue

    @classmethod
    def from_anndata(cls, adata: Any, source: SpotsSource, require_counts: bool, spatial_key: str | None) -> Self:
        """Convert `adata` with the validation and sample detection that apply to an .h5ad file."""
        options = ReadOptions(require_counts, source.fractional_counts, layer=source.layer)
        dataset = convert_anndata(adata, options, "adata", spatial_key)
        mask = find_in_tissue_mask(dataset)
        spot_indices = np.arange(adata.n_obs) if mask is None else np.where(mask, np.cumsum(mask) - 1, -1)
        return cls(build_slide(dataset, source, options), adata.obs_names.copy(), spot_indices)


def read_obs_column(slide: Slide, name: str) -> pd.Series:
    """Return the values of the `obs` column `name` for the spots of `slide`."""
    return slide.annotations[resolve_name(slide.annotations, name, "adata.obs")]()


def read_obs_regions(slide: Slide, name: str) -> pd.Categorical:
    """Return the `obs` column `name` as regions, with labels that differ only in spelling merged."""
    return merge_label_spellings(to_labels(read_obs_column(slide, name)), "adata.obs")


def read_rule_columns(slide: Slide, settings: GraphSettings) -> dict[int, np.ndarray]:
    """Return `WeightRuleInputs.rule_data` from the `obs` columns that the weight rules name."""
    rule_data = {}
    for index, rule in enumerate(settings.weights):
        match rule:
            case RegionsRule(column=str(column)):
                rule_data[index] = read_obs_regions(slide, column).codes
            case FeaturesRule(columns=[_, *_]):
                columns = [pd.to_numeric(read_obs_column(slide, name), errors="coerce") for name in rule.columns]
                rule_data[index] = np.column_stack([column.astype(float) for column in columns])
            case RegionsRule() | FeaturesRule() | OverridesRule():
                raise UsageError(
                    f"weights.{index}: `regions` requires `column` and `features` requires `columns`, from adata.obs. "
                    "For `overrides`, edit a matrix in adata.obsp and call `get_graph`."
                )
    return rule_data
