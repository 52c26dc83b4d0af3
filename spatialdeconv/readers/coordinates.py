"""Tables of spot coordinates."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from spatialdeconv.datatypes import names
from spatialdeconv.datatypes.dataset import InputFormat, RawDataset, ReadOptions, build_gene_table
from spatialdeconv.datatypes.names import VISIUM_COLUMNS, find_coordinate_columns, normalize_header
from spatialdeconv.readers.centroids import PIXEL_UNITS, read_cell_outlines
from spatialdeconv.readers.tabular import columns
from spatialdeconv.readers.tabular.dialect import is_number
from spatialdeconv.readers.tabular.table import InputTable, read_table

_UNITS_BY_X_COLUMN = {"pxl_col_in_fullres": PIXEL_UNITS, "x_centroid": "µm", "x_um": "µm"}
_UNITS_BY_X_COLUMN |= {"CenterX_global_px": PIXEL_UNITS}


def is_coordinate_header(header: list[str], options: ReadOptions) -> bool:
    """Return whether a table has only coordinates and metadata. Unrecognized columns make it a count table."""
    if options.genes_in is not None or normalize_header(header[0]) in names.GENE_KEYS:
        return False
    xy_names = options.coordinate_columns or find_coordinate_columns(header)
    if xy_names is None:  # Space Ranger 1 writes no header.
        return len(header) == len(VISIUM_COLUMNS) and header[0].endswith("-1") and all(map(is_number, header[1:]))
    known_headers = columns.METADATA_HEADERS.union(map(normalize_header, (*xy_names, *options.annotation_columns)))
    is_visium_or_xenium = xy_names in names.COORDINATE_COLUMN_PAIRS[:2]
    return is_visium_or_xenium or known_headers.issuperset(map(normalize_header, header[1:]))


def read_coordinates(path: Path, column_names: Sequence[str] = ()) -> RawDataset:
    """Read coordinates from a table or from GeoJSON. Other columns, such as `in_tissue`, become annotations.

    `column_names` selects the columns of x and y, which are otherwise recognized by their headers.
    """
    if ".geojson" in path.name.lower():
        return read_cell_outlines(path)
    table = read_table(path, has_header=True if column_names else None)
    if not table.has_header and len(table.header) == len(VISIUM_COLUMNS):
        table = replace(table, header=VISIUM_COLUMNS)
    table = _add_array_position_key(table)
    key_column = table.detect_key_column(names.SPOT_KEYS)
    xy_names = [table.header[table.require_column(name)] for name in column_names] or find_coordinate_columns(
        table.header
    )
    xy_columns = [table.header.index(name) for name in xy_names] if xy_names else table.get_other_columns(key_column)
    if key_column in xy_columns or len(xy_columns) != 2:
        raise columns.build_columns_error(table, "`spot`, `x` and `y`, or two columns named by --coordinate-columns")
    if xy_names is None and normalize_header(table.header[xy_columns[0]]).startswith("y"):
        xy_columns.reverse()
    spots = columns.get_row_names(table, key_column, "spot", require_unique=False)
    annotations = columns.build_annotations(table, table.get_other_columns(key_column, *xy_columns))
    coordinates = np.ascontiguousarray(table.parse_numbers(xy_columns))
    units = _UNITS_BY_X_COLUMN.get(table.header[xy_columns[0]], "the file's units")
    metadata = {"layout": InputFormat.COORDINATES, "units": units}
    return RawDataset(str(path), spots, build_gene_table([]), None, annotations, coordinates, (path,), metadata)


def _add_array_position_key(table: InputTable) -> InputTable:
    """Name the rows of an ST spot selection file, which starts with the array position and has no key, as `10x12`."""
    if list(map(normalize_header, table.header[:2])) != ["x", "y"] or table.find_column("new_x", "pixel_x") is None:
        return table
    keys = names.to_arrow_strings(table.get_text(0) + "x" + table.get_text(1))
    cells = table.cells.select(range(len(table.header))).add_column(0, "spot", keys)
    return replace(table, header=["spot", *table.header], cells=cells)
