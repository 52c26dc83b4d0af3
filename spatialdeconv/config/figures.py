"""The `image` section, and the options of `plot`."""

from typing import Self

from pydantic import model_validator

from spatialdeconv.config.base import ConfigSection, FilePath, OneOrMore, Positive, define_setting
from spatialdeconv.config.choices import PlotKind


class ImageSettings(ConfigSection):
    """The tissue image and the unit of the coordinates, for `report`, `plot` and `export`."""

    path: FilePath | None = define_setting(None, "Tissue image: PNG, JPEG or TIFF. Default: the slide's own image.")
    scale: Positive | None = define_setting(None, "Pixels of the image per unit of the coordinates.")
    microns_per_unit: Positive | None = define_setting(None, "Micrometers per unit of the coordinates, for scale bars.")
    hide: bool = define_setting(False, "Omit the tissue image.")

    @model_validator(mode="after")
    def _validate_path_and_scale(self) -> Self:
        if (self.path is None) != (self.scale is None):
            raise ValueError("`path` (--image) and `scale` (--image-scale) are required together. Set both")
        return self


class PlotSettings(ConfigSection):
    """The content and size of one figure. These are options of `plot`, not config keys."""

    kind: PlotKind = "types"
    types: OneOrMore[str] = ()
    genes: OneOrMore[str] = ()
    by: str | None = None
    sample: str | None = None
    crop: tuple[float, float, float, float] | None = None
    shared_scale: bool = False
    opacity: float = define_setting(1, "Opacity of the spots.", ge=0, le=1)
    image_opacity: float = define_setting(0.6, "Opacity of the tissue image.", ge=0, le=1)
    columns: int | None = define_setting(None, "Panels per row.", ge=1)
    width: float = define_setting(180, "In millimeters.", ge=30, le=2000)
    height: float | None = define_setting(None, "In millimeters.", ge=20, le=2000)
    dpi: int = define_setting(300, "Pixels per inch.", ge=30, le=2400)
    title: str = ""

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.crop and not (self.crop[0] < self.crop[2] and self.crop[1] < self.crop[3]):
            raise ValueError(f"`crop` is {self.crop}; expected X_MIN Y_MIN X_MAX Y_MAX, each minimum below its maximum")
        if self.genes and self.kind != "markers":
            raise ValueError("`genes` (--gene) requires the kind `markers`")
        if self.by and self.kind != "composition":
            raise ValueError("`by` (--by) requires the kind `composition`")
        if self.types and self.kind in ("mismatch", "niches", "regions"):
            raise ValueError(f"the kind `{self.kind}` does not show cell types. Remove `types` (--type)")
        return self
