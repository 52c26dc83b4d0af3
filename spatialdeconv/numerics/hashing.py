"""Hashes of spot and gene names. Random choices are derived from them, so they do not depend on the input order."""

import numpy as np
import pandas as pd
import pyarrow as pa

from spatialdeconv.numerics.jit import inline_kernel, kernel

GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15
_FNV_OFFSET_BASIS = 0xCBF29CE484222325
_FNV_PRIME = 0x100000001B3


def hash_names(names: pd.Index | pd.Series) -> np.ndarray:
    """Return a uint64 hash per name: FNV-1a of its UTF-8 bytes, followed by SplitMix64.

    Unlike pandas' hash function, this reads the Arrow buffer and creates no Python strings.
    """
    strings = pa.table({"name": names})[0].cast(pa.large_string()).combine_chunks()
    _, offset_buffer, data_buffer = strings.buffers()
    offsets, hashes = np.frombuffer(offset_buffer, np.int64)[strings.offset :].copy(), np.empty(len(strings), np.uint64)
    _hash_strings(offsets, np.frombuffer(data_buffer, np.uint8).copy(), hashes)
    return hashes


def compute_seeded_ranks(hashes: np.ndarray, seed: int, multiplier: int = GOLDEN_RATIO_64) -> np.ndarray:
    """Return uint64 sort keys that define a seeded shuffle of `hashes`. Each odd `multiplier` gives another shuffle."""
    return (hashes ^ np.uint64(seed)) * np.uint64(multiplier)


def select_seeded_sample(ranks: np.ndarray, size: int) -> np.ndarray:
    """Return the indices of the `size` smallest `ranks`, or of all if there are fewer, in ascending order of rank."""
    indices = np.argpartition(ranks, size)[:size] if size < len(ranks) else np.arange(len(ranks))
    return indices[np.argsort(ranks[indices])]


@inline_kernel
def apply_splitmix64(state: np.uint64) -> np.uint64:
    """Return the output of one step of SplitMix64 (Steele, Lea and Flood, 2014)."""
    state += np.uint64(GOLDEN_RATIO_64)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@kernel
def _hash_strings(offsets: np.ndarray, data: np.ndarray, hashes: np.ndarray) -> None:
    """Hash each byte string `data[offsets[row] : offsets[row + 1]]`."""
    for row in range(len(hashes)):
        state = np.uint64(_FNV_OFFSET_BASIS)
        for index in range(offsets[row], offsets[row + 1]):
            state = (state ^ data[index]) * np.uint64(_FNV_PRIME)
        hashes[row] = apply_splitmix64(state)
