"""The `fit`, `lambda`, `smooth`, `residuals` and `sweep` sections."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from spatialdeconv.config.base import ConfigSection, FilePath, OneOrMore, define_setting
from spatialdeconv.config.choices import LikelihoodName, ModelName

MAX_LAMBDA = 1e12


class FitSettings(ConfigSection):
    """Settings of the per-spot fit."""

    model: ModelName = define_setting("counts", "Poisson count model, or simplex-constrained least squares.")
    gene_weights: FilePath | None = define_setting(None, "Table of gene and weight, for least squares.")
    platform_factors: bool = define_setting(True, "Estimate a platform factor per gene.")
    learn_profiles: bool = define_setting(True, "Re-estimate the reference profiles on the slide.")
    shared_model: FilePath | None = define_setting(None, "A cohort's shared/model/model.npz, to use as the model.")
    cell_fractions: bool = define_setting(False, "Also write cell fractions, from the reference's counts per cell.")


def _parse_lambda(raw_value: Any) -> Any:
    if str(raw_value).lower() == "auto":
        return "auto"
    with suppress(TypeError, ValueError):
        if 0 <= float(raw_value) <= MAX_LAMBDA:
            return float(raw_value)
    raise ValueError(f"λ must be 'auto' or a number from 0 to {MAX_LAMBDA:g}, not {raw_value!r}")


class LambdaSettings(ConfigSection):
    """The penalty weight λ of the spatial prior."""

    value: Annotated[Literal["auto"] | float, BeforeValidator(_parse_lambda)] = define_setting(
        "auto", "Penalty weight λ of the spatial prior; auto selects it from the grid."
    )
    grid: OneOrMore[Annotated[float, Field(ge=0, le=MAX_LAMBDA)]] = define_setting(
        (0, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000), "Candidate values of λ, for auto and for sweeps.", min_length=1
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_scalar(cls, raw_value: Any) -> Any:
        return {"value": raw_value} if isinstance(raw_value, str | int | float) else raw_value


class SmoothSettings(ConfigSection):
    """Settings of the smoothing model and its solver."""

    likelihood: LikelihoodName | None = define_setting(
        None, "Likelihood of the smoothing model. Default: counts after a count fit, otherwise gaussian."
    )
    adaptive_weights: bool | None = define_setting(
        None, "Weaken edges across differences far beyond the noise. Default: on with the count likelihood."
    )
    composition_prior: bool | None = define_setting(
        None, "Suppress types that the neighbors lack, if λ is positive. Default: on with the count likelihood."
    )
    tolerance: float = define_setting(1e-4, "Convergence tolerance on the KKT violation.", ge=1e-6, le=0.1)
    max_iterations: int = define_setting(2000, "Maximum number of iterations.", ge=1)


class ResidualSettings(ConfigSection):
    """Settings of the residual diagnostics."""

    regions: FilePath | None = define_setting(None, "Table of spot and region, for residuals by region.")
    region_column: str | None = define_setting(None, "Column of region labels, in `regions` or else in the slide.")
    atlas: FilePath | None = define_setting(None, "Broader atlas, or candidate profiles, to compare residuals with.")
    atlas_label: str | None = define_setting(None, "Column of cell-type labels in the atlas.")
    programs: int = define_setting(3, "Maximum number of residual programs.", ge=0, le=20)
    flag_rate: float = define_setting(0.01, "Nominal false-positive rate of the mismatch flag.", ge=0.001, le=0.5)
    genes: OneOrMore[str] = define_setting((), "Genes whose residuals are written in full.")
    spots: OneOrMore[str] = define_setting((), "Spots whose residuals are written in full.")


class SweepSettings(ConfigSection):
    """Variants of a sweep, in addition to those of `lambda.grid`, `graphs` and `references`."""

    product: bool = define_setting(False, "Fit the Cartesian product of the factors, not one factor at a time.")
    corrections: bool = define_setting(True, "Add variants without profile learning and without platform factors.")
    leave_one_out: bool = define_setting(False, "Add one variant per type, with that type removed.")
    bootstraps: int = define_setting(0, "Number of parametric bootstrap replicates of the reference.", ge=0, le=1000)
    perturbations: int = define_setting(0, "Number of references with log-normal noise.", ge=0, le=1000)
    perturbation_sd: float = define_setting(0.2, "Standard deviation of that noise, on the log scale.", gt=0, le=3)
    keep_proportions: bool = define_setting(False, "Write the proportions of every variant.")
