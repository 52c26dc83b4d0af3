"""Reads the `MapData` of a set of results: their per-spot tables, and the images of their slide."""

import logging
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.config.cohort import SHARED_DIRECTORY_NAME
from spatialdeconv.config.figures import ImageSettings
from spatialdeconv.datatypes.map_data import (
    GeneCounts,
    MapData,
    SlideBackground,
    SpatialLibraries,
    TissueImage,
    build_call_labels,
    select_scores,
    to_sorted_labels,
)
from spatialdeconv.errors import DataError
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.upstream import InputStatus, build_fit_context, check_input, read_fitted_counts
from spatialdeconv.preprocessing.images import build_background
from spatialdeconv.preprocessing.spot_matching import match_names
from spatialdeconv.readers.images import GENERIC_NAME_PATTERN, derive_slide_name, read_image, read_libraries
from spatialdeconv.runtime.events import emit_warning
from spatialdeconv.storage.result_directory import Result, ResultSet
from spatialdeconv.storage.run_record import RUN_RECORD_NAME

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlideImages:
    """The images of a slide before they are matched to its samples."""

    name: str  # of the slide, for titles
    settings: ImageSettings
    libraries: SpatialLibraries = field(default_factory=dict)
    user_image: TissueImage | None = None
    files: tuple[Path, ...] = ()
    microns_per_unit: float | None = None  # as implied by the slide's format

    def to_background(self, positions: pd.DataFrame) -> SlideBackground:
        """Select and validate the images of the spots at `positions`."""
        arguments = self.name, self.user_image, self.microns_per_unit
        return build_background(self.libraries, positions, self.settings, *arguments)


def get_image_settings(context: RunContext, result: Result) -> ImageSettings:
    """Return the `image` section of `context` or, if that has no path, combine it with the one that `result` had."""
    given = context.config.image.model_dump(exclude_defaults=True)
    recorded = ImageSettings.model_validate(result.run_record.config.get("image", {}) | {"hide": False})
    if recorded.path is not None:
        path = result.locate(recorded.path)
        recorded = recorded.model_copy(update={"path": path} if path.is_file() else {"path": None, "scale": None})
    return recorded.model_copy(update=given)


def read_slide_images(context: RunContext, results: ResultSet) -> SlideImages:
    """Read the configured image, and the slide's own images if the slide is unchanged since it was fitted."""
    result = next((step for step in results.steps if "spots" in step.run_record.inputs), None)
    settings = get_image_settings(context, result or results.steps[0])
    user_image, files = None, []
    if settings.path and settings.scale and not settings.hide:
        user_image, files = read_image(settings.path, settings.scale), [settings.path]
    directory = results.directory.resolve()
    if result is None:
        return SlideImages(directory.name, settings, {}, user_image, tuple(files))
    record = result.run_record.inputs["spots"]
    name = derive_slide_name(Path(record.source["path"]))
    libraries: SpatialLibraries = {}
    if check_input(context, result, "spots") is not InputStatus.CURRENT:
        logger.info("%s: has moved or changed since the fit, so its image is not read.", record.source["path"])
    else:
        try:
            libraries, library_files = read_libraries(result.locate_input_files("spots"), name)
            files += library_files
        except DataError as error:
            emit_warning(f"{error} The slide's image is omitted.")
    if any((directory.parent / SHARED_DIRECTORY_NAME).glob(f"*/{RUN_RECORD_NAME}")):  # a sample of a cohort
        name = directory.name
    elif len(libraries) == 1 and not GENERIC_NAME_PATTERN.fullmatch(library_id := next(iter(libraries))):
        name = library_id
    microns_per_unit = 1.0 if record.metadata.get("units") == "µm" else None
    return SlideImages(name, settings, libraries, user_image, tuple(files), microns_per_unit)


def read_positions(result: Result) -> pd.DataFrame:
    """Read those of the columns `x`, `y` and `sample` that the `spots` table of `result` has."""
    columns = [name for name in ("x", "y", "sample") if name in result.columns("spots")]
    return result.arrow("spots", columns or ["status"]).to_pandas(strings_to_categorical=True)[columns]


def read_map_data(context: RunContext, results: ResultSet, provenance: Provenance) -> MapData:
    """Read the per-spot columns of `results`, without images. Matrices and counts are read on demand."""
    if (estimate := results.estimate) is None:
        raise DataError(f"{results.directory}: has no proportions. Pass the output of `run`, `fit` or `smooth`.")
    spots, types = estimate.spots(), estimate.types()

    def read_columns(result: Result | None, table: str, *columns: str) -> pd.DataFrame:
        """Read those `columns` that exist, in the order of `spots`."""
        if result is None or not (names := [name for name in columns if name in result.columns(table)]):
            return pd.DataFrame()
        frame = result.arrow(table, names).to_pandas(strings_to_categorical=True)
        if result.run_record.tables[table].rows == len(spots):
            return frame
        return frame.reindex(match_names(pd.Index(result.table(table, ["spot"])["spot"]), spots)[0])

    columns = {
        **read_columns(results.fit, "spots", "unexplained"),
        **read_columns(results.residuals, "spots", "mismatch", "region"),
        **read_columns(results.niches, "spots", "niche"),
    }
    scores = select_scores(columns)
    labels = {f"{name}s": to_sorted_labels(columns[name]) for name in ("region", "niche") if name in columns}
    if len(calls := read_columns(results.classify, "calls", "call", "first_type")):
        labels |= build_call_labels(calls, types)
    estimates = {"independent": results.fit, "smoothed": results.smooth}
    if results.fit and results.smooth and results.smooth.run_record.metadata["lambda"] == 0:
        del estimates["smoothed"]  # identical to the fit
    loaders = {label: partial(_read_matrix, result) for label, result in estimates.items() if result}
    load_counts = None
    if results.fit and results.fit.run_record.fit_model == "counts":
        load_counts = partial(_read_gene_counts, context, results.fit, provenance)
    positions, name = read_positions(estimate), str(results.directory)
    is_count_model = not results.residuals or results.residuals.run_record.metadata["model"] == "counts"
    return MapData(name, spots, types, positions, loaders, scores, labels, is_count_model, load_counts=load_counts)


def _read_matrix(result: Result, table: str) -> np.ndarray | None:
    return result.matrix(table, np.float32) if result.has(table) else None


def _read_gene_counts(context: RunContext, fit: Result, provenance: Provenance) -> GeneCounts:
    fitted = read_fitted_counts(build_fit_context(context, fit), fit, provenance)
    genes = fit.table("genes", ["gene", "shared", "marker_of"])
    counts = fitted.counts
    matrix = sp.csr_array((counts.values, counts.genes, counts.indptr), shape=(counts.n_spots, counts.n_genes))
    return GeneCounts.from_gene_table(matrix, fitted.genes, fitted.model.profiles, genes)
