"""Assignment of spots to samples in a multi-sample file, and unique keys for repeated barcodes."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from spatialdeconv.datatypes.containers import Annotations
from spatialdeconv.datatypes.dataset import RawDataset, to_labels
from spatialdeconv.datatypes.names import has_duplicates, normalize_header, resolve_name, to_arrow_strings
from spatialdeconv.errors import DataError, format_name_list

_SAMPLE_COLUMN_PATTERN = re.compile(
    "(sample|library|slide|section|slice|puck|batch|capturearea|origident|donor|patient|subject|animal|mouse|"
    "specimen|replicate|dataset)(id|name|key|label)?"
)
_LIBRARY_SUFFIX_PATTERN = r"^[ACGT]{16}-(?P<library>\d+)$"
_BARCODE_PATTERN = r"(?:[ACGTN]{12,}|s_\d+um_\d+_\d+)(?:[-.]1(?:[-_.:#]|$))?"
_AFFIX_PATTERN = rf"^(?P<prefix>.*?)[-_.:#]*{_BARCODE_PATTERN}[-_.:#]*(?P<suffix>.*)$"
_PROBE_SIZE = 2000  # rows inspected before a full pass
_MIN_SPOTS_PER_AFFIX = 10
# With a higher collision probability there are few groups, which can alternate in a file sorted by barcode.
_MAX_COUNTER_COLLISION_PROBABILITY = 0.05
_SAMPLE_COLUMN_HINT = "spots.sample_column (--sample-column)"


def detect_samples(dataset: RawDataset, sample_columns: Sequence[str]) -> tuple[pd.Categorical | None, str]:
    """Assign each row to a sample, using `sample_columns`, recognized column names, or barcode affixes.

    Returns
    -------
    samples
        Sample of each row, or None if the dataset contains one sample.
    origin
        Description of the columns or affixes used, for run.json.
    """
    columns = [resolve_name(dataset.annotations, name, dataset.source_name) for name in sample_columns]
    labels = {name: to_labels(dataset.annotations[name]()) for name in columns or _find_sample_columns(dataset)}
    if not sample_columns:
        columns = [name for name in labels if 1 < len(labels[name].categories) < max(len(dataset.row_names), 3)]
        columns.sort(key=lambda name: -len(labels[name].categories))
    if not columns:
        if (libraries := _detect_library_suffixes(dataset.row_names)) is not None:
            return libraries, "the barcodes' suffixes"
        return _detect_merge_affixes(dataset), "the barcodes' affixes"
    samples, used_columns = labels[columns[0]], [repr(columns[0])]
    if samples.isna().any():
        raise DataError(
            f"{dataset.source_name}: the sample column {columns[0]!r} is blank for "
            f"{format_name_list(dataset.row_names[samples.isna()])}. Complete it, or set {_SAMPLE_COLUMN_HINT}."
        )
    # Columns can be nested, such as sections within donors, so a sample is a combination of their values.
    for name in columns[1:]:
        pair_codes = samples.codes * np.int64(len(labels[name].categories) + 1) + labels[name].codes
        if len(pd.unique(pair_codes)) > len(samples.categories):
            samples = to_labels(pd.Series(samples).astype(str) + "/" + pd.Series(labels[name]).astype(str))
            used_columns.append(repr(name))
    return samples, f"the {'columns' if len(used_columns) > 1 else 'column'} {' and '.join(used_columns)}"


def _find_sample_columns(dataset: RawDataset) -> list[str]:
    """List the annotations that identify samples by their name or by the file format."""
    columns = [name for name in dataset.annotations if _SAMPLE_COLUMN_PATTERN.fullmatch(normalize_header(name))]
    if re.fullmatch(r"\d+_\d+", dataset.row_names[0]):
        # Seurat derives orig.ident from the prefix of each name, which for a bin is its x coordinate.
        columns = [name for name in columns if normalize_header(name) != "origident"]
    return [name for name in dataset.annotations if name in columns or name in dataset.sample_columns]


def _detect_library_suffixes(names: pd.Index) -> pd.Categorical | None:
    """Extract the library numbers that `spaceranger aggr` appends to barcodes."""
    strings = to_arrow_strings(names)
    if not pc.match_substring_regex(strings[:1], _LIBRARY_SUFFIX_PATTERN)[0].as_py():
        return None
    suffixes = pc.struct_field(pc.extract_regex(strings, _LIBRARY_SUFFIX_PATTERN), "library")
    if suffixes.null_count or len(pc.unique(suffixes)) < 2:
        return None
    return to_labels(suffixes.to_pandas())


def _detect_merge_affixes(dataset: RawDataset) -> pd.Categorical | None:
    """Extract the sample names that Seurat's `merge` and anndata's `concat` add to barcodes."""
    strings = to_arrow_strings(dataset.row_names)
    probe_affixes = _extract_affixes(strings.take(np.arange(0, len(strings), 1 + len(strings) // _PROBE_SIZE)))
    if probe_affixes.null_count or len(pc.unique(probe_affixes)) < 2:
        return None
    affixes = _extract_affixes(strings)
    unique_affixes = pc.unique(affixes)
    # Affixes that are nearly unique per spot, or are nucleotide sequences, do not identify samples.
    is_sequence = pc.any(pc.match_substring_regex(unique_affixes, "[ACGTN]{8}")).as_py()
    if affixes.null_count or _MIN_SPOTS_PER_AFFIX * len(unique_affixes) > len(strings) or is_sequence:
        return None
    if "" in unique_affixes.to_pylist():  # only duplicates were renamed, so the sample of the others is unknown
        renamed = format_name_list(dataset.row_names[np.asarray(pc.not_equal(affixes, ""))])
        raise DataError(
            f"{dataset.source_name}: some barcodes were renamed ({renamed}), which indicates merged slides. "
            f"Set {_SAMPLE_COLUMN_HINT} to the column that identifies them, or provide each slide separately."
        )
    return to_labels(affixes.to_pandas())


def _extract_affixes(names: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return each name without its barcode, or null if it contains no barcode."""
    groups = pc.extract_regex(names, _AFFIX_PATTERN)
    prefix, suffix = pc.struct_field(groups, "prefix"), pc.struct_field(groups, "suffix")
    return pc.utf8_trim(pc.binary_join_element_wise(prefix, suffix, pa.scalar("_", pa.large_string())), "_")


def find_section_candidates(annotations: Annotations) -> dict[str, np.ndarray]:
    """Return group codes of shape (n_spots,) for each column with 2 to sqrt(n_spots) values, whatever its name."""
    candidates = {}
    for name, read_column in annotations.items():
        with suppress(DataError):  # the user did not request this column, so a read error is not fatal
            values = read_column()
            if values.iloc[:_PROBE_SIZE].nunique() <= _PROBE_SIZE // 2:
                codes, levels = pd.factorize(values, use_na_sentinel=False)
                if 1 < len(levels) <= np.sqrt(len(values)) and not _is_counter(codes):
                    candidates[name] = codes.astype(np.min_scalar_type(len(levels)))
    return candidates


def _is_counter(codes: np.ndarray) -> bool:
    """Return whether consecutive rows agree less often than by chance, as cell numbers within a field of view do."""
    collision_probability = np.sum((np.bincount(codes) / len(codes)) ** 2)
    repeat_fraction = np.mean(codes[1:] == codes[:-1])
    return bool(2 * repeat_fraction < collision_probability < _MAX_COUNTER_COLLISION_PROBABILITY)


def build_spot_keys(dataset: RawDataset, samples: pd.Categorical | None) -> pd.Index:
    """Return `dataset.row_names` itself if the names are unique, and `sample:barcode` keys otherwise."""
    keys = dataset.row_names
    if not has_duplicates(keys):
        return keys
    if samples is not None:
        keys = (samples.categories + ":").astype(keys.dtype).take(samples.codes) + keys
    if samples is None or has_duplicates(keys):
        raise DataError(
            f"{dataset.source_name}: has duplicate spot names ({format_name_list(keys[keys.duplicated()].unique())}). "
            f"Make them unique or, if the file contains several slides, set {_SAMPLE_COLUMN_HINT}."
        )
    return keys


def extract_barcodes(keys: pd.Index, samples: pd.Categorical) -> pd.Index:
    """Invert `build_spot_keys`. Return `keys` itself if they have no sample prefix."""
    prefixes = np.array([f"{sample}:" for sample in samples.categories], object)[samples.codes]
    pairs = list(zip(keys.tolist(), prefixes, strict=True))
    if not all(key.startswith(prefix) for key, prefix in pairs):
        return keys
    barcodes = pd.Index([key.removeprefix(prefix) for key, prefix in pairs], dtype=keys.dtype)
    return barcodes if has_duplicates(barcodes) else keys
