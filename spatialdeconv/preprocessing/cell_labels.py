"""Selection and validation of the cell type column of a reference."""

import re

import numpy as np
import pandas as pd

from spatialdeconv.config.inputs import DEFAULT_LABEL_COLUMN
from spatialdeconv.datatypes.containers import Annotations
from spatialdeconv.datatypes.dataset import RawDataset, to_labels
from spatialdeconv.datatypes.names import normalize_header, resolve_name
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.preprocessing.name_matching import normalize_spelling
from spatialdeconv.runtime.events import emit_warning

MAX_TYPES = 2000
SEURAT_IDENTITY_COLUMN = "active.ident"

_LABEL_COLUMN_PATTERN = re.compile("type|label|annot|cluster|class|ident|leiden|louvain")
_NON_LABEL_COLUMN_PATTERN = re.compile(
    "donor|sample|batch|patient|subject|library|origident|sex|phase|tissue|disease|assay|organism|suspension|"
    "condition|genotype|ontology|ncount|nfeature|numi|ngene|total|percent|pct|score"
)


def select_labels(dataset: RawDataset, column: str | None, source_name: str) -> tuple[pd.Categorical, str]:
    """Return each cell's type, with categories in natural sort order, and the name of the column used.

    The column is detected if `column` is None. `source_name` names the origin of the annotations in messages.
    """
    if column is None:
        column = _detect_label_column(dataset.annotations, source_name)
    column = resolve_name(dataset.annotations, column, source_name)
    labels = to_labels(dataset.annotations[column]())
    if not 0 < len(labels.categories) <= MAX_TYPES:
        raise DataError(
            f"{source_name}: column {column!r} has {len(labels.categories):,} distinct labels; "
            f"expected 1 to {MAX_TYPES:,}. Select the cell type column with --label."
        )
    if (is_unlabeled := labels.isna()).any():
        emit_warning(
            f"{source_name}: {is_unlabeled.sum():,} of {len(labels):,} cells have no label in {column!r} "
            f"and are excluded ({format_name_list(dataset.row_names[is_unlabeled])})."
        )
    _warn_on_suspicious_labels(source_name, labels.categories)
    return labels.reorder_categories(sorted(labels.categories, key=_build_natural_sort_key)), column


def _warn_on_suspicious_labels(source_name: str, names: pd.Index) -> None:
    """Warn about labels that differ only in case, whitespace or Unicode form, and about labels such as NA."""
    normalized = names.map(normalize_spelling)
    if similar := format_name_list(names[normalized.duplicated(keep=False)], 8):
        emit_warning(f"{source_name}: the near-duplicate labels {similar} are separate types. `merge` pools them.")
    if null_like := format_name_list(names[normalized.isin(["na", "nan", "unknown", "unassigned"])]):
        emit_warning(f"{source_name}: {null_like} is treated as a cell type. If it means unlabeled, list it in `drop`.")


def _build_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Split `name` so that its digit sequences compare as integers."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def _detect_label_column(annotations: Annotations, source_name: str) -> str:
    """Return `cell_type` or its only variant spelling, or else the only column that can contain labels."""
    spellings = [name for name in annotations if normalize_header(name) == "celltype"]
    if DEFAULT_LABEL_COLUMN in spellings or len(spellings) == 1:
        return DEFAULT_LABEL_COLUMN
    if not annotations:
        raise DataError(f"{source_name}: has no cell labels. Add --labels with a table of cell and cell_type.")
    label_counts = {}
    for name, read_column in annotations.items():
        if _NON_LABEL_COLUMN_PATTERN.search(normalize_header(name)):
            continue
        values = read_column().dropna()
        levels = pd.Series(np.asarray(values.unique()[: MAX_TYPES + 1], object))
        has_label_name = _LABEL_COLUMN_PATTERN.search(normalize_header(name)) is not None
        is_categorical_text = pd.to_numeric(levels, errors="coerce").isna().any() and 1 < len(levels) < len(values)
        if (has_label_name or is_categorical_text or len(annotations) == 1) and len(levels) <= MAX_TYPES:
            label_counts[name] = len(levels)
    # Seurat's identities usually repeat a column, or are constant.
    identity_count = label_counts.pop(SEURAT_IDENTITY_COLUMN, 1)
    if identity_count not in (1, *label_counts.values()):
        label_counts[SEURAT_IDENTITY_COLUMN] = identity_count
    if len(label_counts) == 1:
        return next(iter(label_counts))
    candidates = ", ".join(f"{name!r} ({count} labels)" for name, count in label_counts.items())
    raise DataError(
        f"{source_name}: has no column `cell_type`. Select the cell type column with --label, or add a table with "
        f"--labels. {'Candidates: ' + candidates if candidates else 'Columns: ' + format_name_list(annotations, 20)}."
    )
