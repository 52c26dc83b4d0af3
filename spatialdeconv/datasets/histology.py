"""A simulated H&E image of the simulated cortex, drawn from its true proportions."""

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree

from spatialdeconv.datasets.simulation import SimulatedTissue

IMAGE_SCALE = 0.25  # pixels per µm
_MARGIN_MICRONS = 50
_SUPERSAMPLING = 3
_COLOR_STEP = 6  # quantization, which keeps the compressed image small
_NUCLEUS_COLOR = (84, 48, 130)
# In the order of CELL_TYPES: eosin color, nuclei per spot of that type alone, and the semi-axes of a nucleus in µm.
_STAINS = (
    ((228, 168, 204), 9, (6, 7)),
    ((238, 184, 208), 4, (9, 12)),
    ((230, 175, 205), 6, (5, 6)),
    ((240, 195, 215), 4, (5, 5)),
    ((250, 218, 228), 9, (4, 4)),
    ((235, 185, 210), 4, (3, 5)),
    ((205, 80, 140), 16, (11, 3)),
)


def simulate_image(tissue: SimulatedTissue, seed: int = 0) -> np.ndarray:
    """Return a uint8 image of shape (height, width, 3), with IMAGE_SCALE pixels per coordinate unit."""
    rng, proportions = np.random.default_rng(seed), tissue.true_proportions.to_numpy()
    colors, nucleus_counts, semi_axes = (np.array(values, float) for values in zip(*_STAINS, strict=True))
    width, height = np.ceil((tissue.coordinates.max(axis=0) + _MARGIN_MICRONS) * IMAGE_SCALE).astype(int).tolist()
    pixel_centers = (np.indices((height, width)).reshape(2, -1)[::-1].T + 0.5) / IMAGE_SCALE
    nearest_spots = KDTree(tissue.coordinates).query(pixel_centers)[1].reshape(height, width)
    stroma = gaussian_filter((proportions @ colors)[nearest_spots], (9, 9, 0))
    stroma += 35 * gaussian_filter(rng.normal(size=(height, width, 1)), (1.5, 4, 0))
    image = Image.fromarray(np.clip(stroma, 0, 255).astype(np.uint8))
    image = image.resize((width * _SUPERSAMPLING, height * _SUPERSAMPLING))
    drawing = ImageDraw.Draw(image)
    counts = rng.poisson(proportions * nucleus_counts)
    spots, types = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), len(_STAINS))
    centers = tissue.coordinates[spots] + rng.uniform(-50, 50, (len(spots), 2))
    radii = semi_axes[types] * rng.uniform(0.8, 1.2, (len(spots), 2))
    for box in (np.hstack([centers - radii, centers + radii]) * IMAGE_SCALE * _SUPERSAMPLING).tolist():
        drawing.ellipse(box, _NUCLEUS_COLOR)
    return np.asarray(image.reduce(_SUPERSAMPLING)) // _COLOR_STEP * _COLOR_STEP
