"""The h5ad export preserves the user's data."""

import anndata
import h5py
import numpy as np
import pytest

from spatialdeconv.runtime.events import collect_events
from support.vendor_writers import (
    simulate_reference_cells,
    simulate_small_slide,
    write_input_file,
)

SLIDE = simulate_small_slide()


@pytest.fixture
def fit_slide(run_cli, tmp_path):
    """Return a function that fits a slide into `out`."""
    reference_path = write_input_file(tmp_path / "atlas.h5ad", simulate_reference_cells())
    return lambda slide_path: run_cli("fit", slide_path, "-r", reference_path, "-o", tmp_path / "out")


@pytest.fixture
def export_result(run_cli, tmp_path):
    """Return a function that exports `out` and reads the file back."""

    def export_and_read(*options):
        run_cli("export", tmp_path / "out", "--to", "h5ad", "-o", tmp_path / "copy.h5ad", *options)
        return anndata.read_h5ad(tmp_path / "copy.h5ad")

    return export_and_read


@pytest.mark.parametrize("key", ["obs/dominant_type", "obs/share_NA", "obsm/proportions", "uns/spatialdeconv"])
def test_h5ad_replaces_user_element_only_with_force(key, tmp_path, fit_slide, run_cli, export_result):
    slide, (attribute, name) = SLIDE.to_anndata(), key.split("/")
    getattr(slide, attribute)[name] = np.ones((36, 2) if attribute == "obsm" else 36)
    fit_slide(write_input_file(tmp_path / "slide.h5ad", slide))
    output = run_cli("export", tmp_path / "out", "--to", "h5ad", "-o", tmp_path / "copy.h5ad", exit_status=1)
    assert key in output.stderr
    assert not (tmp_path / "copy.h5ad").exists()
    assert export_result("--force").obsm["proportions"].shape == (36, 5)


def test_h5ad_copies_externally_linked_groups_without_modifying_them(tmp_path, fit_slide, export_result):
    slide_path, linked_path = (
        write_input_file(tmp_path / "in" / name, SLIDE.to_anndata()) for name in ("a.h5ad", "b.h5ad")
    )
    with h5py.File(slide_path, "r+") as file:
        for key in ("X", "obs", "obsm/spatial"):
            del file[key]
            file[key] = h5py.ExternalLink("b.h5ad", key)
    content = linked_path.read_bytes()
    fit_slide(slide_path)
    copy = export_result()
    np.testing.assert_array_equal(copy.X.toarray(), SLIDE.counts)
    np.testing.assert_array_equal(copy.obsm["spatial"], SLIDE.coordinates)
    assert linked_path.read_bytes() == content


def test_h5ad_warns_when_slide_encoding_cannot_be_extended(tmp_path, fit_slide, export_result):
    SLIDE.to_anndata().write_h5ad(tmp_path / "slide.h5ad", compat="0.14")
    fit_slide(tmp_path / "slide.h5ad")
    with collect_events() as event_log:
        copy = export_result()
    assert "cannot be copied whole" in event_log.warnings[0]
    np.testing.assert_array_equal(copy.X.toarray(), SLIDE.counts)
