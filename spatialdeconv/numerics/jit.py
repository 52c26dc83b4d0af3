"""Compilation options and the on-disk cache of all numba kernels.

Kernels use numba's own cache (`cache=True`), with a separate cache directory for each kernel, signature, CPU and
version of the sources. This avoids two limitations of that cache:

- It checks only the file that defines a function, although callees and constants are compiled into it. The directory
  name hashes all of `numerics/` and of the kernel's own package, so a kernel may use names from those two only.
- It numbers the entries of a function consecutively. Concurrent processes that compile different signatures, or for
  different CPUs, can claim the same number and load each other's code. Here a directory has only one entry.
"""

import hashlib
import logging
import os
import pickle
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core.runtime import rtsys

from spatialdeconv.runtime.events import emit_warning

# Indexing with an unsigned integer omits numba's check for negative indices.
to_unsigned_index = numba.uint64

# These fast-math flags allow vectorization and preserve the semantics of NaN and infinity.
_FAST_MATH_FLAGS = {"reassoc", "contract", "arcp", "nsz"}
_jit = partial(numba.njit, nogil=True, fastmath=_FAST_MATH_FLAGS, error_model="numpy", no_cfunc_wrapper=True)
_compile_lock = threading.RLock()
_log_once = cache(logging.getLogger(__name__).info)


def kernel[F: Callable[..., Any]](function: F, **options: bool) -> F:
    """Compile `function` on its first call, release the GIL while it runs, and cache it on disk if possible."""
    dispatcher = _jit(**options)(function)
    dispatcher.compile = partial(_compile_with_cache, dispatcher)  # numba calls this once per new signature
    return dispatcher


def nonallocating_kernel[F: Callable[..., Any]](function: F) -> F:
    """Define a `kernel` that creates no arrays, without the atomic reference counts that threads contend for."""
    return kernel(function, _nrt=False)


def inline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Define a nonallocating function that only kernels can call. It is inlined and cached as part of them."""
    return _jit(_nrt=False, forceinline=True, no_cpython_wrapper=True)(function)


def _compile_with_cache(dispatcher: Any, signature: tuple[Any, ...]) -> Any:
    """Load or compile one signature, recovering from a corrupt cache entry and from a failed cache write."""
    with _compile_lock:
        entry_directory = _enable_cache(dispatcher, signature)
        if entry_directory is None or not any(entry_directory.rglob("*.nbc")):
            _log_once("Compiling kernels. This happens once after installation and can take half a minute.")
        for _ in range(2):
            try:
                return type(dispatcher).compile(dispatcher, signature)
            except EOFError, pickle.UnpicklingError:
                shutil.rmtree(entry_directory or "", ignore_errors=True)
            except OSError as error:  # numba registers the compiled code before it writes, so the retry succeeds
                _warn_once(f"Cannot write the kernel cache ({error.strerror}), so the next run compiles again.")
        return type(dispatcher).compile(dispatcher, signature)


def _enable_cache(dispatcher: Any, signature: tuple[Any, ...]) -> Path | None:
    """Enable caching under the first writable root and return the entry's directory, or None if there is none."""
    config, source_directory = numba.config, Path(dispatcher.py_func.__code__.co_filename).parent
    entry_hash = hashlib.sha256(repr((dispatcher.py_func.__qualname__, signature)).encode()).hexdigest()[:16]
    host_settings = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
    for root in _iter_cache_roots(source_directory):
        entry_directory = root / f"spatialdeconv-{_compute_build_hash(source_directory)}" / entry_hash
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = str(entry_directory), "UserProvidedCacheLocator"
        try:
            with suppress(RuntimeError):  # the directory is not writable
                dispatcher.enable_caching()  # `cache=True`, deferred until the signature is known
                dispatcher._cache.load_overload = partial(_load_without_compiler, dispatcher._cache)
                return entry_directory
        finally:
            config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = host_settings
    _warn_once("No kernel cache directory is writable, so every run compiles the kernels.")
    return None


def _load_without_compiler(function_cache: Any, signature: Any, target_context: Any) -> Any:
    """Load a cached kernel. numba's own method first imports the whole compiler, which adds 0.3 s to every command."""
    rtsys.initialize(target_context)
    return function_cache._load_overload(signature, target_context)


def _iter_cache_roots(source_directory: Path) -> Iterator[Path]:
    """Yield NUMBA_CACHE_DIR, the package's `__pycache__`, the user's cache and a private temporary directory."""
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR)
    yield source_directory / "__pycache__"
    yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "numba")
    with suppress(OSError):
        directory = Path(tempfile.gettempdir(), f"spatialdeconv-kernels-{os.getuid()}")
        directory.mkdir(0o700, exist_ok=True)
        # Cached code is executed, so no other user may have access to the directory.
        status = directory.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            _log_once(f"Caching kernels in {directory}. Set NUMBA_CACHE_DIR to share them between nodes.")
            yield directory


@cache
def _compute_build_hash(source_directory: Path) -> str:
    """Hash the compiler version, the target CPU, and the sources in `numerics/` and `source_directory`."""
    settings = [getattr(numba.config, name) for name in ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "BOUNDSCHECK")]
    host_cpu = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    digest = hashlib.sha256(repr((numba.__version__, settings, host_cpu)).encode())
    for directory in (Path(__file__).parent, source_directory):
        for path in sorted(directory.glob("[!.]*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@cache
def _warn_once(problem: str) -> None:
    """Emit a cache warning once per process."""
    emit_warning(f"{problem} Set NUMBA_CACHE_DIR to a writable directory with free space.")
