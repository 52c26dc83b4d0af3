import ast

import numba
import pytest

from spatialdeconv.numerics.jit import kernel
from support.projects import REPOSITORY_ROOT

KERNEL_DECORATORS = {"kernel", "nonallocating_kernel", "inline_kernel"}


def test_compilation_preserves_host_cache_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "InTreeCacheLocator")
    assert kernel(lambda value: value + 1)(1) == 2
    assert (str(tmp_path), "InTreeCacheLocator") == (numba.config.CACHE_DIR, numba.config.CACHE_LOCATOR_CLASSES)
    assert len(list(tmp_path.glob("spatialdeconv-*/*/*/*.nbc"))) == 1


def test_compilation_error_propagates(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    with pytest.raises(numba.TypingError):
        kernel(lambda value: value.missing_attribute)(1)


def test_kernels_use_only_names_from_hashed_packages():
    """A name from any other package would be compiled into a cache entry that its changes do not invalidate."""
    n_kernels = 0
    for path in (REPOSITORY_ROOT / "spatialdeconv").rglob("*.py"):
        module = ast.parse(path.read_text())
        unhashed_names = {
            alias.asname or alias.name
            for node in module.body
            if isinstance(node, ast.ImportFrom) and node.module.startswith("spatialdeconv.")
            if node.module.split(".")[1] not in ("numerics", path.parent.name)
            for alias in node.names
        }
        for function in module.body:
            if KERNEL_DECORATORS & {ast.unparse(decorator) for decorator in getattr(function, "decorator_list", [])}:
                n_kernels += 1
                nodes = (node for statement in function.body for node in ast.walk(statement))
                assert not unhashed_names & {node.id for node in nodes if isinstance(node, ast.Name)}, (
                    path,
                    function.name,
                )
    assert n_kernels > 30
