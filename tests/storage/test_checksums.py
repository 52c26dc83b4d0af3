"""Checksums cover the data that a file or a store links to."""

import shutil

import h5py
import numpy as np
import pytest

from spatialdeconv.storage.checksums import ChecksumCache, compute_file_checksum, find_linked_files


def compute_checksum(path):
    return ChecksumCache().compute([path])


def write_values(path, value):
    with h5py.File(path, "w") as file:
        file["values"] = np.full(4, value, np.int64)


def test_prefix_checksum_equals_checksum_of_truncated_file(tmp_path):
    (tmp_path / "whole").write_bytes(b"abcdef")
    (tmp_path / "prefix").write_bytes(b"abc")
    assert compute_file_checksum(tmp_path / "whole", 3) == compute_file_checksum(tmp_path / "prefix")


def test_hdf5_without_links_has_plain_file_checksum(tmp_path):
    write_values(tmp_path / "slide.h5", 1)
    assert compute_checksum(tmp_path / "slide.h5") == compute_file_checksum(tmp_path / "slide.h5")


@pytest.mark.parametrize("reference", ["link", "absolute link", "link chain", "virtual dataset", "external storage"])
def test_checksum_changes_with_referenced_hdf5_data(tmp_path, reference):
    slide, target = tmp_path / "slide.h5", tmp_path / "target.h5"
    write_values(target, 1)
    with h5py.File(slide, "w") as file, h5py.File(tmp_path / "middle.h5", "w") as middle:
        middle["values"] = h5py.ExternalLink("target.h5", "values")
        if reference == "virtual dataset":
            layout = h5py.VirtualLayout((4,), np.int64)
            layout[:] = h5py.VirtualSource("target.h5", "values", (4,))
            file.create_virtual_dataset("group/X", layout)
        elif reference == "external storage":
            file.create_dataset("group/X", (4,), np.int64, external=[(str(target), 0, 32)])
        else:
            name = {"link": "target.h5", "absolute link": str(target), "link chain": "middle.h5"}[reference]
            file["group/X"] = h5py.ExternalLink(name, "values")
    cache = ChecksumCache()
    original_checksum = cache.compute([slide])
    write_values(tmp_path / "replacement.h5", 2)
    (tmp_path / "replacement.h5").replace(target)
    assert cache.compute([slide]) != original_checksum


def test_hdf5_link_search_terminates_on_cycles_and_dangling_links(tmp_path):
    for name, other_name in (("a.h5", "b.h5"), ("b.h5", "a.h5")):
        with h5py.File(tmp_path / name, "w") as file:
            file["other"] = h5py.ExternalLink(other_name, "/")
            file["dangling"] = h5py.ExternalLink("missing.h5", "/")
            file["root"] = file["/"]
    assert find_linked_files(tmp_path / "a.h5") == [tmp_path / "b.h5"]


def test_store_checksum_follows_symlinks_and_ignores_cycles(tmp_path):
    store = tmp_path / "slide.zarr"
    (store / "X").mkdir(parents=True)
    (store / "X/0").write_text("counts")
    original_checksum = compute_checksum(store)
    shutil.move(store / "X", tmp_path / "counts")
    (store / "X").symlink_to("../counts")
    (store / "X/cycle").symlink_to(store)
    (store / "loop").symlink_to("loop")
    assert compute_checksum(store) == original_checksum
    (tmp_path / "counts/0").write_text("edited")
    assert compute_checksum(store) != original_checksum
