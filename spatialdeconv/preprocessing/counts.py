"""Validation of a slide's counts, and their restriction to the shared genes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.datatypes.count_source import CountSource
from spatialdeconv.errors import CorruptFileError, DataError, NonCountDataError
from spatialdeconv.numerics import sparse_counts
from spatialdeconv.numerics.sparse_counts import MAX_GENES, SparseCounts, compact_block
from spatialdeconv.runtime.progress import report_progress
from spatialdeconv.runtime.threads import map_in_order

_MAX_PREALLOCATED_ENTRIES = 2**30


def get_count_source(slide: Slide) -> CountSource:
    """Return `slide.counts`, or raise `DataError` if the slide is only a coordinate table."""
    if slide.counts is None:
        raise DataError(
            f"{slide.source_name}: contains coordinates but no counts. "
            "Provide the count matrix as the slide, and this file as spots.coordinates (--coordinates)."
        )
    return slide.counts


def load_counts(slide: Slide, columns: np.ndarray, allow_fractions: bool = False) -> SparseCounts:
    """Stream, validate and compact the counts of a slide.

    Parameters
    ----------
    slide
        The slide whose count source is read.
    columns
        Output column of each slide gene, or -1 to omit it; shape (n_slide_genes,). Genes with one column are summed.
    allow_fractions
        Accept non-integer values.

    Returns
    -------
    Counts of shape (n_spots, columns.max() + 1).
    """
    blocks = get_count_source(slide).iter_blocks()
    columns, n_genes, n_spots = columns.astype(np.int32), int(columns.max()) + 1, len(slide.spots)
    if n_genes > MAX_GENES:
        raise DataError(f"{slide.source_name}: has {n_genes:,} genes; the limit is {MAX_GENES:,}. Use --include-genes.")
    indptr = np.zeros(n_spots + 1, np.int64)
    genes, values = np.empty(0, np.uint16), np.empty(0, np.uint16)
    start_row, unfiltered_total = 0, 0.0
    with report_progress("Reading counts", n_spots) as advance:
        compacted_blocks = map_in_order(lambda block: (block, *compact_block(block, columns, n_genes)), blocks)
        for block, row_lengths, block_genes, block_values, flags in compacted_blocks:
            if flags & sparse_counts.FLAG_OUT_OF_RANGE:
                raise CorruptFileError.from_cause(slide.source_name, "a sparse column index exceeds the gene count")
            if flags & sparse_counts.FLAG_INVALID or (flags & sparse_counts.FLAG_FRACTIONAL and not allow_fractions):
                # The flags refer to float32, in which a large float64 value is infinite.
                validate_count_block(slide, block.astype(np.float32), start_row, allow_fractions)
            stop_row = start_row + len(row_lengths)
            start, stop = indptr[start_row], indptr[start_row] + len(block_genes)
            if stop > len(genes) or block_values.dtype.itemsize > values.dtype.itemsize:
                # Unwritten pages use no physical memory, so twice the extrapolated size is cheap and avoids copies.
                capacity = max(min(2 * stop * n_spots // stop_row, _MAX_PREALLOCATED_ENTRIES), 2 * stop)
                genes = _grow_buffer(genes[:start], capacity, genes.dtype)
                values = _grow_buffer(values[:start], capacity, np.result_type(values, block_values))
            genes[start:stop], values[start:stop] = block_genes, block_values
            indptr[start_row + 1 : stop_row + 1] = start + np.cumsum(row_lengths)
            start_row, unfiltered_total = stop_row, unfiltered_total + float(block.data.sum())
            advance(len(row_lengths))
    return SparseCounts(indptr, genes[: indptr[-1]], values[: indptr[-1]], n_genes, unfiltered_total)


def _grow_buffer(contents: np.ndarray, capacity: int, dtype: np.dtype) -> np.ndarray:
    """Copy `contents` to the start of a new uninitialized array."""
    buffer = np.empty(capacity, dtype)
    buffer[: len(contents)] = contents
    return buffer


def validate_count_block(slide: Slide, block: sp.csr_array, start_row: int, allow_fractions: bool) -> None:
    """Raise `NonCountDataError` for the first invalid value in `block`, the rows of `slide` from `start_row`."""
    values = block.data
    if not (values.min(initial=0) >= 0 and values.max(initial=0) < np.inf):
        is_invalid = ~np.isfinite(values) | (values < 0)
        hint = "expected a finite non-negative count. Provide raw counts."
    elif not allow_fractions and values.dtype.kind == "f" and (is_invalid := values != np.floor(values)).any():
        hint = "expected an integer. Provide raw counts, or add --fractional-counts if the scale is linear."
    else:
        return
    entry = int(is_invalid.argmax())
    spot = slide.spots[start_row + int(np.searchsorted(block.indptr, entry, side="right")) - 1]
    gene = slide.genes["name"].iloc[block.indices[entry]]
    raise NonCountDataError(f"{slide.source_name}: spot {spot!r}, gene {gene!r} is {values[entry]:g}; {hint}")


def project_to_shared_genes(block: sp.csr_array, columns: np.ndarray) -> sp.csr_array:
    """Apply `columns` to `block` as `load_counts` does, without validation. The result is float64."""
    genes = np.flatnonzero(columns >= 0)
    selector = sp.csr_array((np.ones(len(genes)), (genes, columns[genes])), shape=(len(columns), columns.max() + 1))
    projected = sp.csr_array(block.astype(np.float64) @ selector)
    projected.sort_indices()
    return projected


def assign_samples(counts: SparseCounts, slide: Slide) -> SparseCounts:
    """Return `counts` with each spot's index into `list_samples(slide)`, if the slide holds several samples."""
    if len(sample_names := list_samples(slide)) < 2:
        return counts
    return replace(
        counts, sample_indices=pd.Categorical(slide.samples).set_categories(sample_names).codes.astype(np.int32)
    )


def list_samples(slide: Slide) -> list[str]:
    """Return the sorted names of the slide's samples, or an empty list if it has no sample column."""
    return [] if slide.samples is None else sorted(slide.samples.remove_unused_categories().categories)
