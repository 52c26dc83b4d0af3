"""Reading a reference from labeled cells, a signature table or a summary, and applying its configured edits."""

from dataclasses import replace
from pathlib import Path

from spatialdeconv.config.inputs import MatrixSource, ReferenceSource
from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.datatypes.dataset import ReadOptions
from spatialdeconv.errors import UsageError
from spatialdeconv.preprocessing.reference import build_reference, get_values_by_type, log_reference, validate_reference
from spatialdeconv.preprocessing.reference_edits import add_types, merge_and_drop_types, replace_type
from spatialdeconv.readers.annotation_tables import read_label_table, read_type_labels, read_type_values
from spatialdeconv.readers.discovery import find_labels_file, resolve_matrix_path
from spatialdeconv.readers.formats.reference_summary import is_reference_summary, read_reference_summary
from spatialdeconv.readers.registry import is_table_file, read_dataset
from spatialdeconv.readers.tabular.table import read_header


def read_reference(source: ReferenceSource, require_counts: bool) -> Reference:
    """Read `source.path` and apply the edits of `source`. `require_counts` rejects scales unfit for the count model."""
    if source.path is None:
        raise UsageError("No reference was specified. Add -r REFERENCE, or set a `path` in `references` in the config.")
    reference = apply_reference_edits(_read_reference_file(source.path, source, require_counts), source, require_counts)
    log_reference(reference)
    return reference


def apply_reference_edits(reference: Reference, source: ReferenceSource, require_counts: bool) -> Reference:
    """Apply the edits of `source` in the order add, replace, merge, drop, classes, rna_per_cell, then validate."""
    for path in source.add:
        reference = add_types(reference, _read_reference_file(path, ReferenceSource(), require_counts), require_counts)
    for name, path in source.replace.items():
        profiles = _read_reference_file(path, ReferenceSource(), require_counts)
        reference = replace_type(reference, name, profiles, require_counts)
    reference = merge_and_drop_types(reference, source.merge, source.drop)
    if source.classes is not None:
        classes = get_values_by_type(read_type_labels(source.classes), reference, source.classes)
        reference = replace(reference, classes=tuple(classes), files=(*reference.files, source.classes))
    if source.rna_per_cell is not None:
        rna_per_cell = get_values_by_type(read_type_values(source.rna_per_cell), reference, source.rna_per_cell)
        reference = replace(reference, rna_per_cell=rna_per_cell, files=(*reference.files, source.rna_per_cell))
    validate_reference(reference, require_counts)
    return reference


def _read_reference_file(path: Path, source: ReferenceSource, require_counts: bool) -> Reference:
    """Read one file or directory with the read options of `source`, without applying edits."""
    matrix_path = resolve_matrix_path(path, ReadOptions(require_counts))
    if is_table_file(matrix_path) and is_reference_summary(read_header(matrix_path)):
        return read_reference_summary(matrix_path)
    labels_path = source.labels or (find_labels_file(matrix_path) if matrix_path != path else None)
    label_table = None if labels_path is None else read_label_table(labels_path)
    settings = source.model_dump(include=set(MatrixSource.model_fields))
    options = ReadOptions(require_counts, flag_prefix="--reference-", **settings)
    if label_table is None:
        column_names = source.label, source.donor, source.class_column
        options = replace(options, annotation_columns=tuple(filter(None, column_names)))
    else:
        options = replace(options, known_rows=label_table.row_names)
    return build_reference(read_dataset(matrix_path, options, default_genes_in="rows"), source, options, label_table)
