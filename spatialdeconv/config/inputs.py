"""The `spots`, `references` and `genes` sections: input paths and read options."""

from typing import Self

from pydantic import field_validator, model_validator

from spatialdeconv.config.base import ConfigSection, FilePath, OneOrMore, Positive, define_setting
from spatialdeconv.config.choices import GeneAxis

DEFAULT_LABEL_COLUMN = "cell_type"
DEFAULT_VISIUM_HD_BIN_SIZE = 8
DEFAULT_STEREOSEQ_BIN_SIZE = 50


class MatrixSource(ConfigSection):
    """Read options that apply to both slides and references."""

    layer: str | None = define_setting(None, "Matrix that holds the counts: X, raw or a layer name.")
    table: str | None = define_setting(None, "Table of a SpatialData store, or object or assay of an R file.")
    genes_in: GeneAxis | None = define_setting(None, "Axis of a count table that holds the genes.")
    fractional_counts: bool = define_setting(False, "Accept non-integer values as counts.")


class SpotsSource(MatrixSource):
    """Path and read options of a slide."""

    path: FilePath | None = define_setting(None, "Slide file or vendor directory.")
    coordinates: FilePath | None = define_setting(None, "Table with the columns spot, x and y.")
    coordinate_columns: OneOrMore[str] = define_setting((), "Columns of x and y, in `coordinates` or in the slide.")
    bin_size: Positive | None = define_setting(
        None,
        "Bin size, in µm for Visium HD and in chip positions for Stereo-seq. "
        f"Default: {DEFAULT_VISIUM_HD_BIN_SIZE} and {DEFAULT_STEREOSEQ_BIN_SIZE}.",
    )
    segmented: bool = define_setting(False, "Read the segmented cells of Visium HD instead of bins.")
    sample_column: OneOrMore[str] = define_setting((), "Columns that identify the slides in one file.")
    one_slide: bool = define_setting(False, "Disable the detection of multiple slides in one file.")

    @field_validator("coordinate_columns")
    @classmethod
    def _split_coordinate_columns(cls, values: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(name.strip() for name in values[0].split(",")) if len(values) == 1 else values
        if names and (len(names) != 2 or names[0] == names[1]):
            raise ValueError(f"expected two different columns, as in `x_um,y_um`, but got {', '.join(names)!r}")
        return names


class ReferenceSource(MatrixSource):
    """A reference file, or another reference (`base`), with edits applied."""

    path: FilePath | None = define_setting(None, "Labeled cells, or a genes × types table.")
    # `Config.get_reference` replaces the name with the source that it refers to.
    base: str | ReferenceSource | None = define_setting(None, "Name of the reference to edit, instead of a path.")
    label: str | None = define_setting(None, f"Column of cell-type labels. Default: {DEFAULT_LABEL_COLUMN}.")
    labels: FilePath | None = define_setting(None, "Table of the reference's cells and their types.")
    donor: str | None = define_setting(None, "Column of donors, which are weighted equally in each profile.")
    add: OneOrMore[FilePath] = define_setting((), "Files of profiles to add.")
    replace: dict[str, FilePath] = define_setting(dict, "File of the replacement profile, by type.")
    merge: dict[str, OneOrMore[str]] = define_setting(dict, "Types to merge, by the name of the merged type.")
    drop: OneOrMore[str] = define_setting((), "Types to remove.")
    classes: FilePath | None = define_setting(None, "Table of type and class, for proportions by class.")
    class_column: str | None = define_setting(None, "Column of each cell's class, instead of `classes`.")
    rna_per_cell: FilePath | None = define_setting(None, "Table of type and RNA per cell, for cell fractions.")

    @model_validator(mode="after")
    def _validate_single_origin(self) -> Self:
        if self.path is not None and self.base is not None:
            raise ValueError("`path` and `base` are mutually exclusive. Remove one")
        return self

    def inherit_read_options(self, derived: ReferenceSource) -> ReferenceSource:
        """Return a copy of this base reference with the non-default read options of `derived`, such as `label`."""
        option_names = {"label", "labels", "donor", "class_column", *MatrixSource.model_fields}
        base = self.base.inherit_read_options(derived) if isinstance(self.base, ReferenceSource) else self.base
        return self.model_copy(update=derived.model_dump(include=option_names, exclude_defaults=True) | {"base": base})


class GeneSettings(ConfigSection):
    """Gene filters and identifier matching."""

    include: FilePath | None = define_setting(None, "File that lists the only genes to use.")
    exclude: FilePath | None = define_setting(None, "File that lists genes to exclude.")
    orthologs: FilePath | None = define_setting(None, "Table of gene pairs, for a reference from another species.")
    ignore_case: bool = define_setting(False, "Match gene names case-insensitively, as in Actb and ACTB.")
