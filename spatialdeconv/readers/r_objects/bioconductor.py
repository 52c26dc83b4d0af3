"""SummarizedExperiment and its subclasses, such as SingleCellExperiment and SpatialExperiment."""

from spatialdeconv.datatypes.dataset import InputFormat
from spatialdeconv.datatypes.names import find_name, to_string_index
from spatialdeconv.preprocessing.anndata_adapter import SPATIAL_KEYS
from spatialdeconv.readers.r_objects.experiment import LayerPart, RExperiment, convert_frame, select_coordinates
from spatialdeconv.readers.r_objects.values import RValue, UnsupportedObjectError


def convert_summarized_experiment(experiment: RValue) -> RExperiment:
    """Extract the assays, `colData`, `rowData`, and `spatialCoords` or else a reduced dimension named `spatial`."""
    assays = experiment["assays"]["data"].to_dict()
    if not assays:
        raise UnsupportedObjectError("it has no assay, or predates Bioconductor 3.10. Save updateObject(object)")
    ranges = experiment["rowRanges"]
    genes = (ranges["partitioning"]["NAMES"] or ranges["ranges"]["NAMES"] or experiment["NAMES"]).to_names()
    gene_table = convert_frame(ranges["elementMetadata"] or experiment["elementMetadata"])
    cell_table = convert_frame(experiment["colData"])
    cells = experiment["colData"]["rownames"].to_names()
    if cells is None and (column := find_name(cell_table, "barcode", "cell_id")):  # as read10xCounts leaves them
        cells = to_string_index(cell_table[column].astype(str))
    internal_columns = experiment["int_colData"].to_dict()
    reductions = internal_columns.get("reducedDims", RValue()).to_dict()
    candidates = internal_columns.get("spatialCoords"), reductions.get(find_name(reductions, *SPATIAL_KEYS) or "")
    frames = (convert_frame(candidate) for candidate in candidates if candidate)
    # Names repeat between samples, so every table is aligned by position.
    coordinates = next((select_coordinates(frame.reset_index(drop=True)) for frame in frames if frame.size), None)
    layers = {name: [LayerPart(matrix, genes, cells)] for name, matrix in assays.items()}
    tables = cell_table.reset_index(drop=True), gene_table.reset_index(drop=True)
    return RExperiment(InputFormat.SUMMARIZED_EXPERIMENT, layers, *tables, coordinates)
