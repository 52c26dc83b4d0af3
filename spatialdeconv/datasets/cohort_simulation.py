"""A simulated injury study in the cortex of `simulation.py`: two sections from each of eight animals."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from spatialdeconv.datasets import simulation
from spatialdeconv.datasets.simulation import CELL_TYPES

ANIMAL_CONDITIONS = {f"m{number}": "control" if number <= 4 else "injured" for number in range(1, 9)}
SECTION_NAMES = tuple(f"{animal}{letter}" for animal in ANIMAL_CONDITIONS for letter in "ab")
_LATTICE_SHAPE = (12, 12)
_MEDIAN_SPOT_DEPTH = 600
_MICROGLIA_FOLD_CHANGE = 3
_INDUCED_GENES = [f"Common{number}" for number in range(1, 11)]  # in the astrocytes of injured animals
_INDUCED_FOLD_CHANGE = 5
_FOCUS_COUNT = 3
_FOCUS_RADIUS = 0.1  # of the side of the section
_FOCUS_FOLD_CHANGE = 5


@dataclass(frozen=True)
class SimulatedSection:
    """One sample of the cohort. All sections have the same spots, coordinates and layers."""

    name: str
    animal: str
    spot_counts: pd.DataFrame  # (n_spots, n_genes)
    coordinates: np.ndarray  # (n_spots, 2)


def iter_cohort_sections() -> Iterator[SimulatedSection]:
    """Yield the sections. Astrocytes and microglia gather in foci in both conditions, and injury triples microglia."""
    profiles = simulation.simulate_profiles(np.random.default_rng(0))  # those of the reference of `simulate_tissue`
    rng = np.random.default_rng(1)
    profiles *= rng.lognormal(0, 0.4, (len(profiles), 1))  # platform factors
    spots, coordinates = simulation.build_lattice(_LATTICE_SHAPE)
    unit_coordinates = coordinates / coordinates.max(axis=0)
    _, layer_abundances = simulation.get_layer_abundances(unit_coordinates)
    glia = [CELL_TYPES.index("Astrocyte"), CELL_TYPES.index("Microglia")]
    for animal, condition in ANIMAL_CONDITIONS.items():
        type_factors = rng.lognormal(0, 0.1, len(CELL_TYPES))
        animal_profiles = profiles * rng.lognormal(0, 0.05, profiles.shape)
        if condition == "injured":
            type_factors[CELL_TYPES.index("Microglia")] *= _MICROGLIA_FOLD_CHANGE
            animal_profiles.loc[_INDUCED_GENES, "Astrocyte"] *= _INDUCED_FOLD_CHANGE
        for name in (name for name in SECTION_NAMES if name[:-1] == animal):
            abundances = layer_abundances * type_factors * rng.lognormal(0, 0.3, layer_abundances.shape)
            distances = np.linalg.norm(unit_coordinates[:, None] - rng.random((_FOCUS_COUNT, 2)), axis=2).min(axis=1)
            abundances[:, glia] *= _FOCUS_FOLD_CHANGE ** np.exp(-0.5 * (distances[:, None] / _FOCUS_RADIUS) ** 2)
            rates = abundances @ (animal_profiles / animal_profiles.sum()).to_numpy().T
            depths = rng.lognormal(np.log(_MEDIAN_SPOT_DEPTH), 0.3, (len(spots), 1))
            counts = pd.DataFrame(rng.poisson(rates / rates.sum(axis=1, keepdims=True) * depths), spots, profiles.index)
            yield SimulatedSection(name, animal, counts, coordinates)
