"""Matching of cell types and regions whose names differ only in spelling."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np
import pandas as pd

from spatialdeconv.errors import format_name_list
from spatialdeconv.runtime.events import emit_warning


def normalize_spelling(name: str) -> str:
    """Return `name` in Unicode form NFKC, case-folded, without invisible characters and with single spaces."""
    return " ".join(re.sub("[\u00ad\u200b-\u200d\ufeff]", "", unicodedata.normalize("NFKC", name)).casefold().split())


def to_r_name(name: str) -> str:
    """Return a key that is equal for `name` and for its rewrites by R's `make.names`, Seurat and SpatialData."""
    return re.sub(r"^X(?=\d)", "", re.sub(r"[\W_]", ".", name))


def find_common_prefix(names: Sequence[str]) -> str:
    """Return the longest string with which all of `names` start."""
    first, last = min(names), max(names)
    return first[: next((index for index, letter in enumerate(first) if letter != last[index]), len(first))]


# In increasing order of tolerance.
_NORMALIZATIONS: tuple[Callable[[str], str], ...] = (
    str,
    normalize_spelling,
    lambda name: normalize_spelling(to_r_name(name)),
    lambda name: normalize_spelling(to_r_name(name)).replace(".", ""),
)


def match_type_names(available: Sequence[str], requested: Sequence[str], source_name: object) -> np.ndarray:
    """Match cell type names one to one, and warn if any matched only after normalization.

    Case, whitespace and punctuation are ignored where that is unambiguous. A prefix or suffix that all names of one
    side share is ignored if every name of the shorter side then matches.

    Returns
    -------
    Index into `available` for each name of `requested`, or -1; shape (len(requested),).
    """
    for left, right in product(_iter_without_affixes(available), _iter_without_affixes(requested)):
        indices = _match_normalized(left, right)
        if (indices >= 0).sum() == min(len(left), len(right)):
            break
    else:
        indices = _match_normalized(available, requested)
    pairs = ((available[index], name) for index, name in zip(indices, requested, strict=True) if index >= 0)
    if example := next((f"{left!r} = {right!r}" for left, right in pairs if left != right), None):
        emit_warning(f"{source_name}: cell types were matched one to one after normalization, as in {example}.")
    return indices


def _match_normalized(available: Sequence[str], requested: Sequence[str]) -> np.ndarray:
    """Apply each normalization to the names that are still unmatched, skipping keys that several of them share."""
    indices = np.full(len(requested), -1)
    for normalize in _NORMALIZATIONS:
        left = _index_unique_keys(available, np.setdiff1d(np.arange(len(available)), indices), normalize)
        right = _index_unique_keys(requested, np.flatnonzero(indices < 0), normalize)
        for key in left.keys() & right.keys():
            if not _has_opposite_signs(available[left[key]], requested[right[key]]):
                indices[right[key]] = left[key]
    return indices


def _index_unique_keys(names: Sequence[str], indices: np.ndarray, normalize: Callable[[str], str]) -> dict[str, int]:
    keys = [normalize(names[index]) for index in indices]
    key_counts = Counter(keys)
    return {key: index for key, index in zip(keys, indices, strict=True) if key and key_counts[key] == 1}


def _has_opposite_signs(left: str, right: str) -> bool:
    """Return whether one name has `+` where the other has `-`, as in `CD16+ NK` and `CD16- NK`."""
    left_signs, right_signs = (
        dict(re.findall(r"([^\W_]+)([-+])", normalize_spelling(name).replace("−", "-"))) for name in (left, right)
    )
    return any(right_signs.get(marker, sign) != sign for marker, sign in left_signs.items())


def _iter_without_affixes(names: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield `names`, and then the names without each common prefix or suffix that is delimited by punctuation."""
    yield names
    if len(names) > 1:
        for separator in re.finditer(r"[\W_]+", find_common_prefix(names)):
            yield [name[separator.end() :] for name in names]
        for separator in re.finditer(r"[\W_]+", find_common_prefix([name[::-1] for name in names])):
            yield [name[: -separator.end()] for name in names]


def merge_label_spellings(labels: pd.Categorical, source_name: object) -> pd.Categorical:
    """Merge labels that are equal after `normalize_spelling` into their most frequent spelling, with a warning."""
    keys = labels.categories.map(normalize_spelling)
    if keys.is_unique:
        return labels
    variants = format_name_list(labels.categories[keys.duplicated(keep=False)], 8)
    emit_warning(f"{source_name}: merged labels that differ only in case or whitespace ({variants}).")
    frequencies = pd.Series(np.bincount(labels.codes[labels.codes >= 0], minlength=len(keys)), labels.categories)
    codes, categories = pd.factorize(frequencies.groupby(keys.to_numpy()).transform("idxmax"), sort=True)
    return pd.Categorical.from_codes(np.append(codes, -1)[labels.codes], categories)
