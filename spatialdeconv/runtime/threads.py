"""The process-wide thread limit, and the pool that runs serial kernels on blocks of rows.

Block boundaries do not depend on the thread count and results are returned in order, so outputs are identical for
any number of threads.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import cache, partial

from spatialdeconv.runtime.progress import report_progress

# Set by Slurm (two), SGE, LSF, PBS Pro and Torque. Snakemake and HTCondor set OMP_NUM_THREADS.
_SCHEDULER_VARIABLES = "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS", "LSB_DJOB_NUMPROC", "NCPUS", "PBS_NUM_PPN"
CPU_LIMIT_VARIABLES = (*_SCHEDULER_VARIABLES, "OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "NUMBA_NUM_THREADS")
_BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

_thread_limits: list[int] = []  # one per active `limit_threads` block, innermost last
_get_thread_pool = cache(partial(ThreadPoolExecutor, thread_name_prefix="spatialdeconv"))  # one pool per size


def detect_cpu_allocation() -> int:
    """Return the minimum CPU count over `CPU_LIMIT_VARIABLES`, the affinity mask and the container's cgroup quota."""
    from loky import cpu_count

    # OpenMP accepts a list, whose first number applies to the outermost level.
    matches = (re.match(r"\s*([1-9][0-9]*)", os.environ.get(name, "")) for name in CPU_LIMIT_VARIABLES)
    return min([cpu_count(), *(int(match[1]) for match in matches if match)])


def get_thread_count() -> int:
    """Return the active thread limit, or the CPU allocation outside `limit_threads`."""
    return _thread_limits[-1] if _thread_limits else detect_cpu_allocation()


@contextmanager
def limit_threads(thread_count: int | None) -> Iterator[None]:
    """Limit the kernel pool, Arrow and Zarr to `thread_count` threads, and restore their settings on exit.

    BLAS is called from pool threads, so it is limited to one thread. This prevents oversubscription and fixes its
    summation order.

    Parameters
    ----------
    thread_count
        `None` selects `get_thread_count()`.
    """
    thread_count = thread_count or get_thread_count()
    with ExitStack() as cleanup:
        _thread_limits.append(thread_count)
        cleanup.callback(_thread_limits.pop)
        if "numpy" in sys.modules:
            # SciPy bundles its own BLAS, which would keep the limit permanently if it were first loaded under it.
            import scipy.linalg  # noqa: F401
            from threadpoolctl import threadpool_limits

            cleanup.enter_context(threadpool_limits(1, "blas"))
        # Environment variables configure the libraries that are not loaded yet, which in the CLI is all of them.
        variables = dict.fromkeys(_BLAS_VARIABLES, "1") | {"ZARR_THREADING__MAX_WORKERS": str(thread_count)}
        cleanup.callback(os.environ.update, {name: os.environ[name] for name in variables if name in os.environ})
        for name, value in variables.items():
            cleanup.callback(os.environ.pop, name, None)
            os.environ[name] = value

        import pyarrow as pa

        for get_size, set_size in ((pa.cpu_count, pa.set_cpu_count), (pa.io_thread_count, pa.set_io_thread_count)):
            cleanup.callback(set_size, get_size())
            set_size(thread_count)
        yield


def map_in_order[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Apply `function` to `items` on the pool, lazily and in order, with at most two pending items per thread.

    `function` runs in a copy of the caller's context, so its warnings reach the active event logs. It must not submit
    work to the pool, which could deadlock.
    """
    if (thread_count := get_thread_count()) == 1:
        return map(function, items)
    pool, context = _get_thread_pool(thread_count), copy_context()
    return pool.map(lambda item: context.copy().run(function, item), items, buffersize=2 * thread_count)


def map_blocks[R](
    function: Callable[[int, int], R], n_items: int, block_size: int, label: str | None = None
) -> list[R]:
    """Call `function(start, stop)` on consecutive blocks of `range(n_items)` and return the results in order.

    Progress is reported under `label` unless it is None.
    """
    if n_items <= block_size:
        return [function(0, n_items)]
    starts = range(0, n_items, block_size)
    results: list[R] = []
    with report_progress(label, n_items) as advance:
        for result in map_in_order(lambda start: function(start, min(start + block_size, n_items)), starts):
            advance(min(block_size, n_items - block_size * len(results)))
            results.append(result)
    return results
