"""Validation of the inputs that `run` first uses after the fit."""

from dataclasses import replace

import pandas as pd

from spatialdeconv.analysis.identifiability_tables import match_atlas_genes
from spatialdeconv.analysis.residual_tables import resolve_matrix_indices
from spatialdeconv.analysis.residuals import validate_region_count
from spatialdeconv.config.choices import LastStep
from spatialdeconv.config.figures import ImageSettings
from spatialdeconv.config.inputs import ReferenceSource
from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.preprocessing.gene_matching import GeneMatch
from spatialdeconv.preprocessing.images import build_background
from spatialdeconv.readers.annotation_tables import read_regions
from spatialdeconv.readers.images import read_image
from spatialdeconv.runtime.events import suppress_warnings


def validate_late_inputs(context: RunContext, until: LastStep, slide: Slide, match: GeneMatch) -> None:
    """Validate the inputs of the steps after the fit, up to and including `until`."""
    if until in ("residuals", "report"):
        _validate_residual_inputs(context, slide, match)
    if until == "report":
        _validate_image(context.config.image, slide)


def _validate_image(settings: ImageSettings, slide: Slide) -> None:
    """Raise the errors of the configured image. A defect of the slide's own image is only a warning in the report."""
    if settings.path is None or settings.scale is None or settings.hide:
        return
    image = read_image(settings.path, settings.scale)
    if slide.coordinates is not None:
        positions = pd.DataFrame(slide.coordinates, columns=["x", "y"])
        positions = positions if slide.samples is None else positions.assign(sample=slide.samples)
        with suppress_warnings():
            build_background({}, positions, settings, slide.source_name, image, None)


def _validate_residual_inputs(context: RunContext, slide: Slide, match: GeneMatch) -> None:
    """Raise the errors that the regions, the atlas and the selected genes and spots would raise in `residuals`."""
    config, settings = context.config, context.config.residuals
    resolve_matrix_indices(slide, match, settings)
    with suppress_warnings():  # They belong in the record of the step that uses the input.
        if (path := settings.regions or (config.spots.path if settings.region_column else None)) is not None:
            validate_region_count(read_regions(path, settings.region_column, slide.spots, slide), path)
        if settings.atlas is not None:  # A cached atlas would not emit its warnings again.
            cache = replace(context, cached_inputs=dict(context.cached_inputs)).input_cache
            atlas = cache.read_reference(ReferenceSource(path=settings.atlas, label=settings.atlas_label))
            match_atlas_genes(atlas, match.reference.genes, config.genes.ignore_case)
