"""Discovery, decoding and validation of tissue images."""

import gzip
import io
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from spatialdeconv.config.figures import ImageSettings
from spatialdeconv.datatypes.map_data import TissueImage
from spatialdeconv.errors import DataError
from spatialdeconv.preprocessing.images import build_background
from spatialdeconv.readers.images import derive_slide_name, read_image, read_libraries
from spatialdeconv.report.geometry import find_microns_per_unit
from spatialdeconv.report.raster import compute_layout
from spatialdeconv.runtime.events import collect_events
from support import vendor_writers as writers

PIXELS = np.random.default_rng(0).integers(0, 256, (120, 80, 3), np.uint8)
FACTORS = {"tissue_hires_scalef": 0.1, "tissue_lowres_scalef": 0.03}
POSITIONS = pd.DataFrame(100.0 * np.indices((7, 7)).reshape(2, -1).T + 50, columns=["x", "y"])


def write_bytes(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def encode_image(pixels, image_format="PNG"):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), image_format)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("write_slide", "factors_prefix", "image_prefix", "suffix"),
    [
        (writers.write_space_ranger_1, "outs/spatial/", "outs/spatial/", ""),
        (writers.write_space_ranger_2_mex, "spatial/", "spatial/", ""),
        (writers.write_geo, "GSM2_b_", "GSM2_b_", ".gz"),
        (writers.write_visium_hd, "binned_outputs/square_008um/spatial/", "spatial/", ""),
        (writers.write_segmented, "segmented_outputs/spatial/", "spatial/", ""),
    ],
)
def test_space_ranger_image_is_discovered(tmp_path, write_slide, factors_prefix, image_prefix, suffix):
    slide = writers.read_slide_from(write_slide(tmp_path, writers.simulate_small_slide()))
    write_bytes(tmp_path / f"{factors_prefix}scalefactors_json.json{suffix}", json.dumps(FACTORS).encode())
    write_bytes(tmp_path / f"{image_prefix}tissue_hires_image.png{suffix}", encode_image(PIXELS))
    write_bytes(tmp_path / "GSM1_a_tissue_hires_image.png", encode_image(255 - PIXELS))
    libraries, files = read_libraries(slide.files, "name")
    assert libraries["name"]["scalefactors"] == FACTORS
    np.testing.assert_array_equal(libraries["name"]["images"]["hires"], PIXELS)
    assert len(files) == 2


def test_anndata_float_image_is_converted(tmp_path):
    adata = writers.simulate_small_slide().to_anndata()
    library = {"images": {"lowres": PIXELS / 255}, "scalefactors": FACTORS, "metadata": {"version": "1"}}
    adata.uns["spatial"] = {"is_single": True, "library": library}
    adata.write_h5ad(tmp_path / "slide.h5ad")
    libraries, _ = read_libraries([tmp_path / "slide.h5ad"], "")
    image = build_background(libraries, POSITIONS, ImageSettings(), "slide").images[""]
    assert image.scale == FACTORS["tissue_lowres_scalef"]
    np.testing.assert_array_equal(image.pixels, PIXELS)


def test_samples_take_library_of_their_name():
    libraries = {name: {"images": {"hires": PIXELS[:, :, 0] * 0 + ord(name)}, "scalefactors": FACTORS} for name in "ba"}
    positions = pd.concat([POSITIONS.assign(sample=name) for name in "abc"], ignore_index=True)
    images = build_background(libraries, positions, ImageSettings(), "slide").images
    assert {name: chr(image.pixels[0, 0, 0]) for name, image in images.items()} == {"a": "a", "b": "b"}


def test_large_image_is_reduced_with_its_scale(tmp_path):
    image = read_image(write_bytes(tmp_path / "image.png", encode_image(PIXELS)), 3, max_side=60)
    assert (image.pixels.shape, image.scale) == ((60, 40, 3), 1.5)


def test_16_bit_image_is_rescaled(tmp_path):
    path = write_bytes(tmp_path / "image.tif", encode_image(np.array([[0, 1000, 4000]], np.uint16), "TIFF"))
    assert read_image(path, 1).pixels[0, :, 1].tolist() == [0, 64, 255]


@pytest.mark.parametrize("content", [b"text", encode_image(PIXELS)[:200]], ids=["text", "truncated"])
def test_invalid_image_is_rejected(tmp_path, content):
    with pytest.raises(DataError, match=r"image\.png: is not a readable"):
        read_image(write_bytes(tmp_path / "image.png", content), 1)


def test_user_image_is_rejected_when_spots_are_outside():
    with pytest.raises(DataError, match="--image-scale"):
        build_background({}, POSITIONS, ImageSettings(), "slide", TissueImage(PIXELS, 1))


def test_slide_image_is_omitted_when_spots_are_outside():
    libraries = {"name": {"images": {"hires": PIXELS}, "scalefactors": FACTORS}}
    with collect_events() as events:
        assert not build_background(libraries, 10 * POSITIONS, ImageSettings(), "slide").images
    assert len(events.warnings) == 1


@pytest.mark.parametrize(
    ("factors", "expected_microns"),
    [
        ({"spot_diameter_fullres": 130, "fiducial_diameter_fullres": 210}, 0.5),
        ({"spot_diameter_fullres": 13, "fiducial_diameter_fullres": 21}, None),  # the coordinates were rescaled
        ({"spot_diameter_fullres": 200, "microns_per_pixel": 0.04, "bin_size_um": 8}, 0.04),
        ({"spot_diameter_fullres": 130}, None),
    ],
)
def test_unit_is_derived_from_scale_factors(factors, expected_microns):
    background = build_background({"name": {"scalefactors": factors}}, 2 * POSITIONS, ImageSettings(), "slide")
    assert find_microns_per_unit(compute_layout(2 * POSITIONS), background) == expected_microns


@pytest.mark.parametrize(
    "path", ["S1.2/outs", "S1.2.h5ad", "S1.2/spots.h5ad", "S1.2/binned_outputs/square_008um/raw_feature_bc_matrix.h5"]
)
def test_slide_name_skips_generic_components(tmp_path, path):
    assert derive_slide_name(tmp_path / path) == "S1.2"
