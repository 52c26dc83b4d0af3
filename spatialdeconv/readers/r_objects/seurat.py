"""Seurat objects of versions 3 to 5."""

import logging
import re

import numpy as np
import pandas as pd

from spatialdeconv.datatypes.dataset import InputFormat, ReadOptions, select_table
from spatialdeconv.datatypes.names import find_name
from spatialdeconv.preprocessing.anndata_adapter import SPATIAL_KEYS
from spatialdeconv.preprocessing.cell_labels import SEURAT_IDENTITY_COLUMN
from spatialdeconv.readers.r_objects.experiment import LayerPart, RExperiment, convert_frame, select_coordinates
from spatialdeconv.readers.r_objects.values import RValue, UnsupportedObjectError
from spatialdeconv.readers.visium_hd import select_bin_size
from spatialdeconv.runtime.events import emit_warning

logger = logging.getLogger(__name__)

# The names that Seurat's loaders and converters give to the assay of measured RNA.
_RNA_ASSAY_PATTERN = re.compile(r"(?i)RNA|Spatial|Xenium|Nanostring|Vizgen|originalexp")
_BINNED_ASSAY_PATTERN = re.compile(r"Spatial\.(\d+)um")
_SEGMENTED_ASSAY = "Spatial.Polygons"
_IMAGE_COLUMN = "seurat_image"


def convert_seurat(seurat: RValue, options: ReadOptions, source_name: str) -> RExperiment:
    """Extract one assay, with the cell metadata, the identities and the coordinates of all images."""
    assays = seurat["assays"].to_dict()
    name = _select_assay(assays, seurat["active.assay"].to_strings(), options, source_name)
    assay = assays[name]
    if assay.class_name == "SCTAssay":
        emit_warning(f"{source_name}: the counts of the assay {name!r} are corrected by SCTransform, not measured.")
    logger.info("%s: using the assay %r (%stable).", source_name, name, options.flag_prefix)
    layers = _list_layers(assay)
    cell_table = convert_frame(seurat["meta.data"])
    if (identities := seurat["active.ident"].to_series()) is not None and len(identities) == len(cell_table):
        names = seurat["active.ident"]["names"].to_names()
        cell_table[SEURAT_IDENTITY_COLUMN] = identities.set_axis(cell_table.index if names is None else names)
    gene_table = convert_frame(assay["meta.features"] or assay["meta.data"])
    if assay["features"] and gene_table.shape[1]:
        gene_table.index = assay["features"].get_dimension_names()[0]
    metadata: dict[str, object] = {"table": name}
    if match := _BINNED_ASSAY_PATTERN.fullmatch(name):
        metadata["bin_size"] = int(match[1])
    elif name == _SEGMENTED_ASSAY:
        metadata["segmented"] = True
    coordinates = _read_image_coordinates(seurat["images"].to_dict())
    if coordinates is not None:
        cell_table[_IMAGE_COLUMN] = coordinates.pop(_IMAGE_COLUMN)
    elif reduction := find_name(reductions := seurat["reductions"].to_dict(), *SPATIAL_KEYS):
        coordinates = select_coordinates(convert_frame(reductions[reduction]["cell.embeddings"]))
    # Each image has its own coordinate system. Cells without an image have no coordinates, and hence no edges.
    sample_columns = (_IMAGE_COLUMN,) if _IMAGE_COLUMN in cell_table and cell_table[_IMAGE_COLUMN].nunique() > 1 else ()
    if sample_columns:
        cell_table[_IMAGE_COLUMN] = cell_table[_IMAGE_COLUMN].fillna("none")
    else:
        cell_table = cell_table.drop(columns=_IMAGE_COLUMN, errors="ignore")
    return RExperiment(InputFormat.SEURAT, layers, cell_table, gene_table, coordinates, sample_columns, metadata)


def _select_assay(assays: dict[str, RValue], active: list[str | None], options: ReadOptions, source_name: str) -> str:
    """Select the requested assay, or else that of measured RNA. The active assay is often a derived one."""
    if not assays:
        raise UnsupportedObjectError("the Seurat object has no assay")
    if options.table is not None:
        return select_table(source_name, list(assays), options, "assays")
    if options.segmented and _SEGMENTED_ASSAY in assays:
        return _SEGMENTED_ASSAY
    if bins := {int(match[1]): name for name in assays if (match := _BINNED_ASSAY_PATTERN.fullmatch(name))}:
        return bins[select_bin_size(source_name, sorted(bins), options.bin_size)]
    names = list(filter(_RNA_ASSAY_PATTERN.fullmatch, assays))
    names = names or [name for name in assays if assays[name].class_name != "SCTAssay" and name != "integrated"]
    return select_table(
        source_name, [name for name in names if name in active] or names or list(assays), options, "assays"
    )


def _list_layers(assay: RValue) -> dict[str, list[LayerPart]]:
    """Return the layers of an assay, with the parts `counts.A`, `counts.B` of a split layer under `counts`."""
    if not assay["layers"]:  # Before version 5, the layers are slots, and an absent one has no rows.
        parts = {name: LayerPart(assay[name], *assay[name].get_dimension_names()) for name in ("counts", "data")}
        return {name: [part] for name, part in parts.items() if part.genes is not None and len(part.genes)}
    genes, cells = (_read_membership(assay[slot]) for slot in ("features", "cells"))
    layers: dict[str, list[LayerPart]] = {}
    for name, matrix in assay["layers"].to_dict().items():
        part = LayerPart(matrix, genes[name], cells[name])
        kind, _, suffix = name.partition(".")
        # Read10X returns one matrix per feature type, which CreateSeuratObject stores as layers of the same cells.
        is_split = kind in ("counts", "data") and not re.match("(Antibody|CRISPR Guide|Multiplexing) Capture", suffix)
        if is_split:
            layers.setdefault(kind, []).append(part)
        if not name.startswith("scale.data") and name != (kind if is_split else None):
            layers[name] = [part]
    return layers


def _read_membership(log_map: RValue) -> dict[str, pd.Index]:
    """Return the names that each layer contains, from a logical matrix of names × layers."""
    names, layer_names = log_map.get_dimension_names()
    if names is None or layer_names is None:
        return {}
    return {layer: names[mask == 1] for layer, mask in zip(layer_names, log_map.to_array().T, strict=True)}


def _read_image_coordinates(images: dict[str, RValue]) -> pd.DataFrame | None:
    """Return `x`, `y` and the image of each cell. A cell in several images, such as crops, gets the largest."""
    frames = {name: frame for name, image in images.items() if (frame := _read_image(image)) is not None}
    if not frames:
        return None
    names = sorted(frames, key=lambda name: -len(frames[name]))
    coordinates = pd.concat([frames[name].assign(**{_IMAGE_COLUMN: name}) for name in names])
    return coordinates[~coordinates.index.duplicated()]


def _read_image(image: RValue) -> pd.DataFrame | None:
    """Read the coordinates of a VisiumV1, SlideSeq or STARmap image, or the centroids of a FOV or VisiumV2."""
    if image["coordinates"]:
        frame = convert_frame(image["coordinates"])
        return select_coordinates(frame[["imagecol", "imagerow"]] if "imagecol" in frame else frame)
    boundaries = list(image["boundaries"].to_dict().values())
    if centroids := next((boundary for boundary in boundaries if boundary["cells"]), None):
        cells, points = centroids["cells"].to_names(), centroids["coords"].to_array()[:, :2]
    elif outlines := next((boundary["polygons"].to_dict() for boundary in boundaries), None):
        cells = pd.Index([polygons["ID"].to_strings()[0] for polygons in outlines.values()])
        points = np.array([polygons["labpt"].node.value for polygons in outlines.values()])
    else:
        return None
    # Before Seurat 5.4, which records the orientation, a VisiumV2 stores the image row first.
    is_row_first = image.class_name == "VisiumV2" and image["coords_x_orientation"].to_strings() != ["horizontal"]
    return pd.DataFrame(points[:, ::-1] if is_row_first else points, cells, ["x", "y"], np.float64)
