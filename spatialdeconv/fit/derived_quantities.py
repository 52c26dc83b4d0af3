"""Quantities derived from proportions and standard errors: dominant types, class sums and cell fractions."""

from dataclasses import dataclass

import numpy as np

from spatialdeconv.runtime.threads import map_blocks

Z_90 = 1.645  # half-width of a 90% normal interval, in standard errors
_SPOTS_PER_BLOCK = 8192


@dataclass(frozen=True)
class DominantTypes:
    """The type with the largest proportion in each spot. All arrays have the shape (n_spots,)."""

    type_index: np.ndarray  # int32; -1 for a spot without an estimate
    margin: np.ndarray  # the difference from the second-largest proportion
    ambiguous: np.ndarray  # whether the margin is at most Z_90 standard errors; True for a spot without an estimate


def compute_dominant_types(proportions: np.ndarray, standard_errors: np.ndarray) -> DominantTypes:
    """Find the dominant type of each spot. Both arrays have the shape (n_spots, n_types)."""
    n_spots = len(proportions)
    result = DominantTypes(np.empty(n_spots, np.int32), np.empty(n_spots), np.empty(n_spots, bool))

    def compute_block(start: int, stop: int) -> None:
        p, errors, rows = proportions[start:stop].copy(), standard_errors[start:stop], np.arange(stop - start)
        first_index = p.argmax(axis=1)
        max_proportion = p[rows, first_index]
        p[rows, first_index] = -1e-300  # less than every proportion, and gives a margin of 1 if n_types is 1
        second_index = p.argmax(axis=1)
        margin = result.margin[start:stop] = max_proportion - p[rows, second_index]
        margin_error = np.hypot(errors[rows, first_index], errors[rows, second_index])
        result.ambiguous[start:stop] = ~(margin > Z_90 * margin_error)
        result.type_index[start:stop] = np.where(np.isnan(max_proportion), -1, first_index)

    map_blocks(compute_block, n_spots, _SPOTS_PER_BLOCK)
    return result


def compute_class_sums(proportions: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
    """Sum (n_spots, n_types) to (n_spots, n_classes). `class_indices` numbers the class of each type from 0."""
    return proportions @ np.eye(class_indices.max() + 1)[class_indices]


def compute_cell_fractions(proportions: np.ndarray, rna_per_cell: np.ndarray) -> np.ndarray:
    """Convert RNA proportions to cell fractions.

    Parameters
    ----------
    proportions
        Shape (n_spots, n_types).
    rna_per_cell
        Shape (n_types,): the RNA content of one cell of each type, in any common unit.

    Returns
    -------
    Shape (n_spots, n_types), float32, in column-major order for writing.
    """
    fractions = np.empty(proportions.shape, np.float32, order="F")

    def convert_block(start: int, stop: int) -> None:
        relative_cell_counts = proportions[start:stop] / rna_per_cell
        fractions[start:stop] = relative_cell_counts / relative_cell_counts.sum(axis=1, keepdims=True)

    map_blocks(convert_block, len(proportions), _SPOTS_PER_BLOCK)
    return fractions
