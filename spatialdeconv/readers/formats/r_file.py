"""Slides and references in .rds and .RData files. The file is loaded whole, and only the selected layer is kept."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.datatypes.count_source import CountSource
from spatialdeconv.datatypes.dataset import InputFormat, RawDataset, ReadOptions, select_table, validate_matrix_size
from spatialdeconv.datatypes.names import to_string_index
from spatialdeconv.errors import CorruptFileError, DataError, format_name_list
from spatialdeconv.preprocessing import anndata_adapter
from spatialdeconv.preprocessing.anndata_adapter import ArrayCountSource, LazyFrame, MatrixSlot
from spatialdeconv.readers.r_objects.bioconductor import convert_summarized_experiment
from spatialdeconv.readers.r_objects.experiment import LayerPart, RExperiment, convert_frame, select_coordinates
from spatialdeconv.readers.r_objects.seurat import convert_seurat
from spatialdeconv.readers.r_objects.values import RValue, UnsupportedObjectError

SUFFIXES = (".rds", ".rda", ".rdata", ".robj", ".rds.gz", ".rda.gz", ".rdata.gz", ".robj.gz")


@dataclass(frozen=True)
class _Layer:
    """The parts of a layer, joined as by Seurat's `JoinLayers`: a gene that a part lacks is 0 in its cells."""

    parts: list[LayerPart]

    @cached_property
    def genes(self) -> pd.Index:
        names = [part.genes for part in self.parts if part.genes is not None]
        if len(names) < len(self.parts):
            raise UnsupportedObjectError("its matrix has no gene names. Set rownames(), and save it again")
        return names[0] if len(names) == 1 else names[0].append(names[1:]).unique()

    @cached_property
    def matrix(self) -> np.ndarray | sp.csr_array:
        """The values, of shape (n_cells, n_genes)."""
        matrices = [part.matrix.to_transposed_matrix() for part in self.parts]
        if len(matrices) == 1:
            return matrices[0]
        if self.get_cells().has_duplicates:
            raise UnsupportedObjectError("several layers of counts contain the same cells. Select one as the layer")
        blocks = []
        for part, matrix in zip(self.parts, map(sp.csr_array, matrices), strict=True):
            columns = self.genes.get_indexer(part.genes).astype(np.int32)[matrix.indices]
            blocks.append(sp.csr_array((matrix.data, columns, matrix.indptr), (matrix.shape[0], len(self.genes))))
        return sp.vstack(blocks, "csr")

    def get_cells(self) -> pd.Index:
        """Return the cell names, or the numbers from 1 if the matrix has none."""
        if (names := self.parts[0].cells) is None:
            return to_string_index(np.arange(1, self.matrix.shape[0] + 1))
        return names.append([part.cells for part in self.parts[1:]])

    def iter_blocks(self) -> Iterator[sp.csr_array]:
        """Yield consecutive row blocks."""
        return ArrayCountSource(self.matrix).iter_blocks()


def is_r_file(path: Path) -> bool:
    """Return whether `path` is named like a file of `saveRDS` or `save`."""
    return path.name.lower().endswith(SUFFIXES)


def read_r_file(path: Path, options: ReadOptions) -> RawDataset:
    """Read a Seurat object, a SummarizedExperiment, an RCTD input or a matrix of genes × cells."""
    from spatialdeconv.readers.r_objects.parser import parse_r_file

    value, options = _select_object(path, RValue(parse_r_file(path)), options)
    try:
        return _build_dataset(path, _convert_object(value, options, str(path)), options)
    except UnsupportedObjectError as error:
        raise DataError(f"{path}: {error}.") from error
    except (KeyError, ValueError, AttributeError) as error:  # The slots contradict each other or their class.
        raise CorruptFileError.from_cause(path, f"invalid {value.class_name} object: {error}") from error


def _is_experiment(value: RValue) -> bool:
    return value.class_name in ("Seurat", "Reference", "SpatialRNA") or bool(value["assays"] and value["colData"])


def _select_object(path: Path, root: RValue, options: ReadOptions) -> tuple[RValue, ReadOptions]:
    """Return the only supported object of a file, workspace or list, and the options that remain to be applied."""
    if _is_experiment(root) or root.is_matrix:
        return root, options
    objects = (not root.class_name and root.to_dict()) or {"": root}
    if options.table in objects:
        return _select_object(path, objects[options.table], replace(options, table=None))
    for is_supported in (_is_experiment, attrgetter("is_matrix")):
        if names := [name for name, value in objects.items() if is_supported(value)]:
            if len(names) == 1:
                return objects[names[0]], options
            return objects[select_table(path, names, options, "objects")], replace(options, table=None)
    if len(objects) == 1 and (only_object := next(iter(objects.values()))) is not root and only_object.to_dict():
        return _select_object(path, only_object, options)
    classes = format_name_list(value.class_name or value.type_name.lower() for value in objects.values())
    raise DataError(
        f"{path}: contains {classes}; expected a Seurat object (version 3 or later), a SingleCellExperiment, a "
        "SpatialExperiment or a matrix. Convert it with UpdateSeuratObject or as.matrix, and save it again."
    )


def _convert_object(value: RValue, options: ReadOptions, source_name: str) -> RExperiment:
    if value.class_name == "Seurat":
        return convert_seurat(value, options, source_name)
    if options.table is not None:
        raise UnsupportedObjectError(
            f"has no object {options.table!r}. To select an assay, set {options.flag_prefix}layer"
        )
    if value["colData"]:
        return convert_summarized_experiment(value)
    matrix = value["counts"] or value  # RCTD's Reference and SpatialRNA wrap a matrix.
    cell_table, coordinates = pd.DataFrame(), None
    if (types := value["cell_types"].to_series()) is not None:
        cell_table = types.set_axis(value["cell_types"]["names"].to_names()).to_frame("cell_type")
    if value["coords"]:
        coordinates = select_coordinates(convert_frame(value["coords"]))
    if options.genes_in == "columns":
        raise UnsupportedObjectError("an R matrix must have its genes in rows. Save t(matrix)")
    layers = {"counts": [LayerPart(matrix, *matrix.get_dimension_names())]}
    return RExperiment(InputFormat.R_MATRIX, layers, cell_table, coordinates=coordinates)


def _build_dataset(path: Path, experiment: RExperiment, options: ReadOptions) -> RawDataset:
    """Select a layer as for AnnData, and align the annotations with its cells and genes."""
    names = sorted(experiment.layers, key=lambda name: name != "counts")
    layers = {f"layers/{name}": _Layer(experiment.layers[name]) for name in names}
    # A bare matrix can be a signature table, so its scale is validated when its use is known.
    is_bare_matrix = experiment.layout is InputFormat.R_MATRIX
    slot_options = replace(options, require_counts=options.require_counts and not is_bare_matrix)
    slots = {name: MatrixSlot((0, 0), layer) for name, layer in layers.items()}  # Selection ignores the shape.
    slot_name = anndata_adapter.select_slot(str(path), slots, slot_options)
    layer = layers[slot_name]
    cells, counts = layer.get_cells(), _compact_matrix(layer.matrix)
    validate_matrix_size(path, *layer.matrix.shape)
    obs, var = _align_frame(experiment.cell_table, cells), _align_frame(experiment.gene_table, layer.genes)
    spatial = None if experiment.coordinates is None else _align_frame(experiment.coordinates, cells)
    slot, frames = MatrixSlot(layer.matrix.shape, counts), map(LazyFrame.from_frame, (obs, var))
    dataset = anndata_adapter.build_dataset(str(path), slot_name, slot, next(frames), next(frames), spatial)
    metadata = dataset.metadata | experiment.metadata | {"layout": experiment.layout}
    dataset = replace(dataset, files=(path,), metadata=metadata, sample_columns=experiment.sample_columns)
    return replace(dataset, scale_validated=not is_bare_matrix)


def _align_frame(frame: pd.DataFrame, names: pd.Index) -> pd.DataFrame:
    """Index `frame` by `names`: by position if it has no row names, and by name otherwise."""
    if frame.shape[1] and (isinstance(frame.index, pd.RangeIndex) or frame.index.equals(names)):
        return frame.set_axis(names)
    return frame.reindex(names) if frame.shape[1] else pd.DataFrame(index=names)


def _compact_matrix(matrix: np.ndarray | sp.csr_array) -> CountSource:
    """Store R's doubles as float32 if that is lossless, because the matrix stays in memory."""
    if isinstance(matrix, sp.csr_array) and np.array_equal(values := matrix.data.astype(np.float32), matrix.data):
        matrix = sp.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)
    return ArrayCountSource(matrix)
