"""Allocator and garbage collector settings of the CLI process. The Python API does not apply them."""

import ctypes
import gc
import os
import platform

# Parameter numbers from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def configure_allocators() -> None:
    """Configure Arrow, glibc malloc and the garbage collector. Must be called before pyarrow is imported."""
    # Arrow's default memory pool retains freed memory, which NumPy then cannot reuse.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # Imports allocate about half this many objects and little garbage, so a short run triggers no collection.
    gc.set_threshold(500_000)
    if platform.libc_ver()[0] == "glibc":
        # All threads reuse count blocks in one arena, and larger allocations are unmapped when freed.
        for parameter, value in ((_M_ARENA_MAX, 1), (_M_MMAP_THRESHOLD, 5 << 20), (_M_TRIM_THRESHOLD, 16 << 20)):
            ctypes.CDLL(None).mallopt(parameter, value)
