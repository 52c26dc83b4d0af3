"""A simulated cortex: three layers with sharp boundaries, and a scar of a type that the reference lacks."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

CELL_TYPES = ("L2/3 neuron", "L5 neuron", "Interneuron", "Astrocyte", "Oligodendrocyte", "Microglia", "Fibroblast")
MISSING_TYPE = CELL_TYPES[-1]
_MARKER_PREFIXES = ("Upper", "Deep", "Inter", "Astro", "Oligo", "Micro", "Fibro")
_LAYER_PROPORTIONS = {
    "upper layers": (0.62, 0.02, 0.14, 0.15, 0.02, 0.05, 0),
    "deep layers": (0.03, 0.58, 0.10, 0.14, 0.10, 0.05, 0),
    "white matter": (0, 0.01, 0, 0.17, 0.74, 0.08, 0),
}
_LATTICE_SHAPE = (36, 40)
_LATTICE_PITCH = 100.0
_MARKERS_PER_TYPE = 25
_COMMON_GENE_COUNT = 225
_CELLS_PER_TYPE = 80
_MEDIAN_CELL_DEPTH = 1500
_MEDIAN_SPOT_DEPTH = 300


@dataclass(frozen=True)
class SimulatedTissue:
    """A slide, its ground truth, and labeled cells of every type."""

    spot_counts: pd.DataFrame  # (n_spots, n_genes)
    coordinates: np.ndarray  # (n_spots, 2)
    regions: pd.Series
    true_proportions: pd.DataFrame  # (n_spots, n_types)
    cell_counts: pd.DataFrame  # (n_cells, n_genes)
    cell_labels: pd.Series


def simulate_tissue(seed: int = 0) -> SimulatedTissue:
    """Simulate Poisson counts on a hexagonal lattice, with log-normal depths and platform factors."""
    rng = np.random.default_rng(seed)
    profiles = simulate_profiles(rng)
    spots, coordinates = build_lattice(_LATTICE_SHAPE)
    regions, proportions = _simulate_proportions(rng, coordinates / coordinates.max(axis=0))

    slide_profiles = profiles.to_numpy() * rng.lognormal(0, 0.4, (len(profiles), 1))  # platform factors
    rates = proportions @ (slide_profiles / slide_profiles.sum(axis=0)).T
    spot_counts = rng.poisson(rates * rng.lognormal(np.log(_MEDIAN_SPOT_DEPTH), 0.4, (len(spots), 1)))

    labels = pd.Series(np.repeat(CELL_TYPES, _CELLS_PER_TYPE), name="cell_type").rename("cell_{:03d}".format)
    cell_depths = rng.lognormal(np.log(_MEDIAN_CELL_DEPTH), 0.3, (len(labels), 1))
    return SimulatedTissue(
        pd.DataFrame(spot_counts, spots, profiles.index),
        coordinates,
        pd.Series(regions, spots, name="layer"),
        pd.DataFrame(proportions, spots, pd.Index(CELL_TYPES)),
        pd.DataFrame(rng.poisson(profiles[labels].to_numpy().T * cell_depths), labels.index, profiles.index),
        labels,
    )


def build_lattice(shape: tuple[int, int]) -> tuple[pd.Index, np.ndarray]:
    """Return the names and the coordinates, shape (n_spots, 2), of a hexagonal lattice of `shape` rows and columns."""
    rows, columns = np.indices(shape).reshape(2, -1)
    coordinates = _LATTICE_PITCH * np.column_stack([columns + rows % 2 / 2, rows * np.sqrt(3) / 2])
    spots = pd.Index([f"spot_{row:02d}_{column:02d}" for row, column in zip(rows, columns, strict=True)], name="spot")
    return spots, coordinates


def simulate_profiles(rng: np.random.Generator) -> pd.DataFrame:
    """Return profiles of shape (n_genes, n_types) whose columns sum to 1."""
    genes = [f"{prefix}{number}" for prefix in _MARKER_PREFIXES for number in range(1, _MARKERS_PER_TYPE + 1)]
    genes += [f"Common{number}" for number in range(1, _COMMON_GENE_COUNT + 1)]
    log_means = rng.normal(0, 0.9, (len(genes), 1)) + rng.normal(0, 0.25, (len(genes), len(CELL_TYPES)))
    log_means[: _MARKERS_PER_TYPE * len(CELL_TYPES)] -= 1.5
    for type_index in range(len(CELL_TYPES)):
        markers = slice(type_index * _MARKERS_PER_TYPE, (type_index + 1) * _MARKERS_PER_TYPE)
        log_fold_changes = rng.uniform(2, 3.5, _MARKERS_PER_TYPE)
        log_means[markers, type_index] += log_fold_changes
        if type_index < 2:  # the two excitatory types express each other's markers
            log_means[markers, 1 - type_index] += 0.6 * log_fold_changes
    means = np.exp(log_means)
    return pd.DataFrame(means / means.sum(axis=0), pd.Index(genes, name="gene"), pd.Index(CELL_TYPES))


def get_layer_abundances(unit_coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each spot's layer and that layer's proportions, shape (n_spots, n_types), from coordinates in [0, 1]."""
    x, y = unit_coordinates.T
    indices = np.digitize(y + 0.06 * np.sin(5 * x), [0.36, 0.72])
    return np.array(list(_LAYER_PROPORTIONS))[indices], np.array(list(_LAYER_PROPORTIONS.values()))[indices]


def _simulate_proportions(rng: np.random.Generator, unit_coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the layer name and the proportions of each spot, from coordinates in [0, 1]."""
    x, y = unit_coordinates.T
    layers, abundances = get_layer_abundances(unit_coordinates)
    abundances[:, CELL_TYPES.index("Astrocyte")] *= 0.4 + 1.2 * x
    abundances *= rng.lognormal(0, 0.15, abundances.shape)
    scar_proportions = 0.6 * np.clip(3 * (1 - np.hypot(x - 0.7, y - 0.3) / 0.16), 0, 1)
    proportions = abundances / abundances.sum(axis=1, keepdims=True) * (1 - scar_proportions[:, None])
    proportions[:, -1] = scar_proportions
    return layers, proportions
