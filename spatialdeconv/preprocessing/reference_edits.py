"""Adding, replacing, merging and dropping the cell types of a `Reference`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.errors import DataError, format_name_list, format_suggestion
from spatialdeconv.preprocessing.gene_matching import build_gene_keys, sum_rows
from spatialdeconv.runtime.events import emit_warning


def get_type_indices(reference: Reference, names: Sequence[str]) -> list[int]:
    """Return the index of each name in `reference.types`, or raise `DataError` with a suggestion."""
    for name in names:
        if name not in reference.types:
            hint = format_suggestion(name, reference.types)
            raise DataError(f"{reference.source_name}: has no type {name!r}. {hint}")
    return [reference.types.index(name) for name in names]


def take_types(reference: Reference, indices: Sequence[int]) -> Reference:
    """Return the reference restricted to the types at `indices`, in that order."""
    arrays: dict[str, Any] = {name: np.take(array, indices, -1) for name, array in _get_type_arrays(reference).items()}
    classes = reference.classes and tuple(reference.classes[index] for index in indices)
    return replace(reference, types=tuple(reference.types[index] for index in indices), classes=classes, **arrays)


def drop_types(reference: Reference, names: Sequence[str]) -> Reference:
    """Return the reference without the types `names`. At least one type must remain."""
    remaining_indices = sorted(set(range(len(reference.types))) - set(get_type_indices(reference, names)))
    if not remaining_indices:
        raise DataError(f"{reference.source_name}: `drop` removes all types ({format_name_list(names)}). Keep one.")
    return take_types(reference, remaining_indices)


def add_types(reference: Reference, profiles: Reference, rescale: bool) -> Reference:
    """Append the types of `profiles`, on the shared genes. `rescale` scales signatures to the median type total."""
    if conflicts := format_name_list(name for name in profiles.types if name in reference.types):
        raise DataError(f"{profiles.source_name}: the reference already has {conflicts}. Use `replace`, or rename it.")
    reference, profiles = _restrict_to_shared_genes(reference, profiles)
    if rescale:
        profiles = _rescale_signatures(profiles, float(np.median(reference.means.sum(axis=0))))
    return _concatenate_types(reference, profiles)


def replace_type(reference: Reference, name: str, profiles: Reference, rescale: bool) -> Reference:
    """Replace the type `name` with the only type of `profiles`, or the one of that name. `rescale` keeps its total."""
    indices = get_type_indices(reference, [name])
    profile = profiles if len(profiles.types) == 1 else take_types(profiles, get_type_indices(profiles, [name]))
    reference, profile = _restrict_to_shared_genes(reference, profile)
    original = take_types(reference, indices)
    if rescale:
        profile = _rescale_signatures(profile, float(original.means.sum()))
    profile = replace(profile, types=(name,), classes=original.classes, rna_per_cell=original.rna_per_cell)
    return _substitute_types(reference, indices, profile)


def merge_types(reference: Reference, name: str, members: Sequence[str]) -> Reference:
    """Pool the types `members` into the type `name`, weighted by cell count if it is known and equally otherwise."""
    indices = sorted(set(get_type_indices(reference, members)))
    if not indices or (name in reference.types and name not in members):
        raise DataError(f"{reference.source_name}: `merge` must list the members of {name!r}, and itself if it exists.")
    parts = take_types(reference, indices)
    has_cells = parts.n_cells is not None and bool(np.isfinite(parts.n_cells).all())
    n_cells = parts.n_cells if has_cells and parts.n_cells is not None else np.ones(len(indices))
    weights = n_cells / n_cells.sum()
    merged = Reference(reference.source_name, reference.genes, (name,), parts.means @ weights[:, None])
    if has_cells and parts.variances is not None and parts.size_cv is not None:
        mean_sizes = parts.means.sum(axis=0)
        mean_squared_sizes = mean_sizes**2 * (1 + parts.size_cv**2)
        with np.errstate(invalid="ignore", divide="ignore"):
            deviations = np.nan_to_num(parts.means / mean_sizes - merged.means / merged.means.sum())
            size_cv = np.sqrt(np.maximum([mean_squared_sizes @ weights / (mean_sizes @ weights) ** 2 - 1], 0))
        # Law of total variance, without the covariance of residual and cell size, which a summary does not store.
        variances = (parts.variances + deviations**2 * mean_squared_sizes) @ weights[:, None]
        merged = replace(merged, variances=variances, n_cells=n_cells.sum(keepdims=True), size_cv=size_cv)
    if parts.classes is not None and len(set(parts.classes)) == 1:
        merged = replace(merged, classes=parts.classes[:1])
    if parts.design_effects is not None:
        merged = replace(merged, design_effects=np.array([np.fmax(parts.design_effects, 1) @ weights]))
    if parts.rna_per_cell is not None:
        merged = replace(merged, rna_per_cell=np.array([parts.rna_per_cell @ weights]))
    return _substitute_types(reference, indices, merged)


def merge_and_drop_types(reference: Reference, merge: Mapping[str, Sequence[str]], drop: Sequence[str]) -> Reference:
    """Apply the config keys `merge` and `drop`, in that order."""
    for name, members in merge.items():
        reference = merge_types(reference, name, members)
    return drop_types(reference, drop) if drop else reference


def _get_type_arrays(reference: Reference) -> dict[str, np.ndarray]:
    """Return the fields of `reference` that are arrays with one entry per type along the last axis."""
    return {name: value for name, value in vars(reference).items() if isinstance(value, np.ndarray)}


def _substitute_types(reference: Reference, indices: Sequence[int], replacement: Reference) -> Reference:
    """Remove the types at `indices`, and insert the single type of `replacement` at the first of them."""
    n_types = len(reference.types)
    order = [n_types if index == indices[0] else index for index in range(n_types) if index not in indices[1:]]
    return take_types(_concatenate_types(reference, replacement), order)


def _concatenate_types(first: Reference, second: Reference) -> Reference:
    """Append the types of `second` to `first`, with NaN for the statistics that only `first` has."""
    arrays: dict[str, Any] = {}
    for name, array in _get_type_arrays(first).items():
        missing_values = np.full((*array.shape[:-1], len(second.types)), np.nan)
        arrays[name] = np.concatenate([array, _get_type_arrays(second).get(name, missing_values)], axis=-1)
    classes = first.classes and first.classes + (second.classes or second.types)
    files = tuple(dict.fromkeys(first.files + second.files))
    return replace(first, types=first.types + second.types, classes=classes, files=files, **arrays)


def _rescale_signatures(profiles: Reference, total: float) -> Reference:
    """Scale each signature, whose unit is arbitrary, to the sum `total`; profiles from cells are unchanged."""
    if profiles.n_cells is not None:
        return profiles
    sums = profiles.means.sum(axis=0)
    return replace(profiles, means=profiles.means * (total / np.where(sums > 0, sums, np.inf)))


def _restrict_to_shared_genes(reference: Reference, profiles: Reference) -> tuple[Reference, Reference]:
    """Align both inputs on their shared genes, since a gene absent from `profiles` is unknown rather than zero."""
    reference_keys, profile_keys, _ = build_gene_keys(reference.genes, profiles.genes)
    is_shared = reference_keys.isin(profile_keys)
    if not is_shared.any():
        raise DataError(
            f"{profiles.source_name}: shares no gene with the reference. It has {format_name_list(profile_keys)}, "
            f"and the reference has {format_name_list(reference_keys)}. Use the same identifier type."
        )
    if not is_shared.all():
        emit_warning(
            f"{profiles.source_name}: covers {is_shared.sum():,} of the reference's {len(is_shared):,} genes, so only "
            "those are used. List unexpressed genes with the value 0."
        )
    genes, keys = reference.genes[is_shared].reset_index(drop=True), reference_keys[is_shared].unique()
    rows = keys.get_indexer(reference_keys[is_shared])
    multiplicity = np.bincount(rows)[rows, None]  # duplicate symbols split their value; `match_genes` sums them again

    def align_rows(values: np.ndarray) -> np.ndarray:
        return sum_rows(values, keys.get_indexer(profile_keys), len(keys))[rows] / multiplicity

    reference_variances = None if reference.variances is None else reference.variances[is_shared]
    profile_variances = None if profiles.variances is None else align_rows(profiles.variances)
    reference = replace(reference, genes=genes, means=reference.means[is_shared], variances=reference_variances)
    return reference, replace(profiles, genes=genes, means=align_rows(profiles.means), variances=profile_variances)
