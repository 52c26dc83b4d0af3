"""The `compare` and `niches` sections."""

from spatialdeconv.config.base import ConfigSection, FilePath, define_setting


class CompareSettings(ConfigSection):
    """Settings of the comparison of compositions."""

    by: str | None = define_setting(None, "Sample annotation that defines the groups of a cohort, or `region`.")
    unit: str | None = define_setting(
        None, "Column that identifies a replicate. Default: an annotation such as `patient`, or else the sample."
    )
    within: str | None = define_setting(None, "Compare the samples of a cohort on the spots of this region only.")
    regions: FilePath | None = define_setting(None, "Table of spot and region; for a cohort, also of sample.")
    region_column: str | None = define_setting(None, "Column of region labels in the regions table.")


class NicheSettings(ConfigSection):
    """Settings of the niches and the co-location of types."""

    count: int | None = define_setting(None, "Number of niches. Default: 2 to 10, by the silhouette.", ge=2, le=50)
    hops: int | None = define_setting(
        None, "Radius of a neighborhood, in edges. Default: 1 to 8, more for spots with fewer counts.", ge=0, le=100
    )
    center_samples: bool = define_setting(False, "Remove each sample's mean composition before clustering.")
    unit: str | None = define_setting(
        None, "Sample annotation that identifies a replicate. Default: one such as `patient`, or else the sample."
    )
