"""The table of `build-reference`: one column per cell type, and one row per statistic and gene."""

from pathlib import Path

import numpy as np

from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.datatypes.dataset import InputFormat, build_gene_table
from spatialdeconv.datatypes.names import escape_type_name, unescape_type_name
from spatialdeconv.errors import DataError
from spatialdeconv.readers.tabular.table import read_table

_KEY_COLUMNS = ["statistic", "gene_id", "gene"]
_KEY_PATTERN = f"(?:{'|'.join(_KEY_COLUMNS)})"


def is_reference_summary(header: list[str]) -> bool:
    """Return whether `header` starts with the key columns of a reference summary."""
    return [name.lower() for name in header[: len(_KEY_COLUMNS)]] == _KEY_COLUMNS


def build_summary_columns(reference: Reference) -> dict[str, object]:
    """Return the columns of the summary table. Statistics per type have no gene."""
    gene_statistics = {"mean": reference.means, "variance": reference.variances}
    statistics = gene_statistics | {"n_cells": reference.n_cells, "size_cv": reference.size_cv}
    statistics |= {"rna_per_cell": reference.rna_per_cell, "design_effect": reference.design_effects}
    for name in dict.fromkeys(reference.classes or ()):
        statistics[f"class:{name}"] = np.array(reference.classes) == name
    blocks = {name: block for name, block in statistics.items() if block is not None}
    genes = list(zip(reference.genes["id"], reference.genes["name"], strict=True))
    keys = [(name, *gene) for name in blocks for gene in (genes if name in gene_statistics else [(None, None)])]
    values = np.vstack(list(blocks.values())).astype(np.float64)
    header = [*_KEY_COLUMNS, *(escape_type_name(name, _KEY_PATTERN) for name in reference.types)]
    return dict(zip(header, [*map(list, zip(*keys, strict=True)), *values.T], strict=True))


def read_reference_summary(path: Path) -> Reference:
    """Read a table with the columns of `build_summary_columns`."""
    table = read_table(path)
    statistics, gene_ids, gene_names = map(table.get_text, range(len(_KEY_COLUMNS)))
    values = table.parse_numbers(range(len(_KEY_COLUMNS), len(table.header)))
    masks = {name: np.asarray(statistics == name, bool) for name in statistics.unique()}
    blocks = {name: np.ascontiguousarray(values[mask]) for name, mask in masks.items()}
    has_means = "mean" in blocks and blocks["mean"].size and np.isfinite(blocks["mean"]).all()
    is_complete = has_means and ("variance" in blocks) == ("n_cells" in blocks)
    if not is_complete or not gene_ids[masks["mean"]].equals(gene_ids[masks.get("variance", masks["mean"])]):
        raise DataError(f"{path}: the reference summary was edited or truncated. Rerun `build-reference`.")
    genes = build_gene_table(gene_ids[masks["mean"]], gene_names[masks["mean"]])
    types = tuple(unescape_type_name(name, _KEY_PATTERN) for name in table.header[len(_KEY_COLUMNS) :])
    n_cells, size_cv, rna_per_cell = (blocks.get(name, [None])[0] for name in ("n_cells", "size_cv", "rna_per_cell"))
    classes = None
    if class_keys := [name for name in blocks if name.startswith("class:")]:
        class_indices = np.argmax([blocks[key][0] for key in class_keys], axis=0)
        classes = tuple(class_keys[index].removeprefix("class:") for index in class_indices)
    fields = (blocks["mean"], blocks.get("variance"), n_cells, size_cv, classes, rna_per_cell)
    design_effects, metadata = blocks.get("design_effect", [None])[0], {"layout": InputFormat.SUMMARY}
    return Reference(str(path), genes, types, *fields, files=(path,), metadata=metadata, design_effects=design_effects)
