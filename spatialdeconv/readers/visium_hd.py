"""Bin sizes of Visium HD output."""

import logging
import re
from pathlib import Path

from spatialdeconv.errors import DataError

logger = logging.getLogger(__name__)

BIN_NAME_PATTERN = re.compile(r"square_(\d+)um")
DEFAULT_BIN_MICRONS = 8


def select_bin_size(path: Path | str, sizes: list[int], requested_size: float | None, verbose: bool = True) -> int:
    """Return `requested_size`, else the only entry of `sizes`, else DEFAULT_BIN_MICRONS. Sizes are in µm."""
    size = requested_size or (sizes[0] if len(sizes) == 1 else DEFAULT_BIN_MICRONS)
    size_list = ", ".join(map(str, sizes))
    if size not in sizes:
        raise DataError(f"{path}: has bins of {size_list} µm, not {size:g}. Set spots.bin_size (--bin-size).")
    if verbose:
        logger.info("Visium HD: using %g µm bins; available sizes are %s (--bin-size).", size, size_list)
    return int(size)


def parse_bin_size(path: Path) -> int | None:
    """Return the bin size in µm named by one of the last three components of `path`."""
    return next((int(match[1]) for part in path.parts[:-4:-1] if (match := BIN_NAME_PATTERN.search(part))), None)
