"""The `graphs` section: neighbor search and edge weight rules."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from spatialdeconv.config.base import ConfigSection, FilePath, OneOrMore, Positive, define_setting
from spatialdeconv.config.choices import NeighborMethod

DEFAULT_NEIGHBOR_COUNT = 6
MAX_NEIGHBORS = 200
MAX_WEIGHT = 1e6


class UniformRule(ConfigSection):
    """Multiplies every edge weight by a constant."""

    rule: Literal["uniform"]
    weight: float = define_setting(1.0, "Factor applied to every edge.", ge=0, le=MAX_WEIGHT)


class DistanceRule(ConfigSection):
    """Weights edges by a kernel of their length."""

    rule: Literal["distance"]
    kernel: Literal["gaussian", "exponential", "inverse"] = define_setting("gaussian", "Kernel of the edge length.")
    scale: Positive = define_setting(1.5, "Kernel bandwidth, in median neighbor distances.")


class RegionsRule(ConfigSection):
    """Reweights edges between annotated regions."""

    rule: Literal["regions"]
    table: FilePath = define_setting(..., "Table of spot and region.")
    column: str | None = define_setting(None, "Column of region labels.")
    across: float = define_setting(0.05, "Factor applied to edges between regions.", ge=0, le=MAX_WEIGHT)


class FeaturesRule(ConfigSection):
    """Weights edges by the similarity of per-spot features."""

    rule: Literal["features"]
    table: FilePath = define_setting(..., "Table of spot and numeric features.")
    columns: OneOrMore[str] = define_setting((), "Feature columns to use.")
    scale: Positive = define_setting(1.5, "Kernel bandwidth, in median differences between neighbors.")


class ExpressionRule(ConfigSection):
    """Weights edges by the similarity of expression."""

    rule: Literal["expression"]
    scale: Positive = define_setting(1.0, "Kernel bandwidth, in median differences between neighbors.")


class OverridesRule(ConfigSection):
    """Sets the weights of listed edges, after all other rules."""

    rule: Literal["overrides"]
    table: FilePath = define_setting(..., "Edge list with the weights to set.")


def _lowercase_discriminator(raw_value: Any) -> Any:
    """Lowercase the `rule` entry, which pydantic reads before `ConfigSection` normalizes the keys."""
    if not isinstance(raw_value, dict):
        return raw_value
    entries = raw_value.items()
    return dict(("rule", str(value).lower()) if key.lower() == "rule" else (key, value) for key, value in entries)


WeightRule = Annotated[
    UniformRule | DistanceRule | RegionsRule | FeaturesRule | ExpressionRule | OverridesRule,
    Field(discriminator="rule"),
    BeforeValidator(_lowercase_discriminator),
]


class GraphSettings(ConfigSection):
    """Settings of one neighbor graph."""

    neighbors: NeighborMethod = define_setting("auto", "Neighbor search method.")
    k: int | None = define_setting(
        None, f"Neighbors per spot for knn. Default: {DEFAULT_NEIGHBOR_COUNT}.", ge=1, le=MAX_NEIGHBORS
    )
    radius: Positive | None = define_setting(None, "Maximum edge length, in the units of the coordinates.")
    weights: OneOrMore[WeightRule] = define_setting((), "Edge weight rules, each selected by its `rule` key.")

    @model_validator(mode="after")
    def _validate_k_requires_knn(self) -> Self:
        if self.k is not None and self.neighbors not in ("auto", "knn"):
            raise ValueError(f"`k` requires `neighbors: knn`, not `{self.neighbors}`. Remove `k`")
        return self
