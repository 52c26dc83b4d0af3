import os

import pyarrow as pa
import pytest
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS before the pool sizes are recorded)
import threadpoolctl

from spatialdeconv import api
from spatialdeconv.pipeline import input_cache
from spatialdeconv.runtime import threads
from spatialdeconv.runtime.events import collect_events, emit_warning
from support.projects import write_config, write_slide


def get_pool_sizes():
    blas_sizes = {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}
    return threads.get_thread_count(), pa.cpu_count(), pa.io_thread_count(), blas_sizes


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 48),
        ({"SLURM_CPUS_PER_TASK": "8", "SLURM_CPUS_ON_NODE": "32"}, 8),
        ({"SLURM_CPUS_PER_TASK": "8", "OMP_NUM_THREADS": "2,1"}, 2),
        ({"NSLOTS": "3"}, 3),
        ({"LSB_DJOB_NUMPROC": "200"}, 48),
        ({"OMP_NUM_THREADS": "0", "NSLOTS": "", "NCPUS": "many"}, 48),
    ],
)
def test_cpu_allocation_is_minimum_of_cpu_count_and_variables(monkeypatch, variables, expected):
    monkeypatch.setattr("loky.cpu_count", lambda: 48)
    for name in threads.CPU_LIMIT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert threads.detect_cpu_allocation() == expected


def test_cpu_allocation_respects_affinity_mask(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process_id: {0})
    assert threads.detect_cpu_allocation() == 1


def test_api_limits_and_restores_all_thread_pools(tmp_path, monkeypatch):
    recorded_sizes, match_genes = [], input_cache.match_genes

    def record_pool_sizes(*arguments, **options):
        recorded_sizes.append(get_pool_sizes())
        return match_genes(*arguments, **options)

    monkeypatch.setattr(input_cache, "match_genes", record_pool_sizes)
    monkeypatch.setenv("MKL_NUM_THREADS", "7")
    slide, initial_state = write_slide(tmp_path / "slide.h5ad"), (get_pool_sizes(), dict(os.environ))
    api.fit(slide, config=write_config(tmp_path, threads=3), out=tmp_path / "fit")
    assert recorded_sizes == [(3, 3, 3, {1})]
    assert (get_pool_sizes(), dict(os.environ)) == initial_state


def test_map_in_order_bounds_pending_items():
    items = iter(range(100))
    with threads.limit_threads(2):
        assert next(threads.map_in_order(str, items)) == "0"
    assert next(items) <= 5


@pytest.mark.parametrize("thread_count", [1, 3])
def test_map_blocks_returns_blocks_in_order(thread_count):
    with threads.limit_threads(thread_count):
        assert threads.map_blocks(range, 10, 4) == [range(4), range(4, 8), range(8, 10)]


def test_warnings_from_pool_threads_reach_event_log():
    with threads.limit_threads(2), collect_events() as event_log:
        list(threads.map_in_order(emit_warning, "abc"))
    assert sorted(event_log.warnings) == ["a", "b", "c"]
