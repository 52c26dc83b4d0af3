"""Simulated slides on a square lattice, fitted with their true profiles, for tests of smoothing."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from spatialdeconv.analysis.results import LikelihoodInputs, ProportionEstimate
from spatialdeconv.analysis.smooth import smooth_proportions
from spatialdeconv.config.analysis import LambdaSettings, SmoothSettings
from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.fit.maximum_likelihood import fit_spots
from spatialdeconv.numerics.hashing import hash_names
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts
from support.simulation import N_TYPES, simulate_counts, simulate_profiles

SIDE_LENGTH = 24
N_SPOTS = SIDE_LENGTH**2
ROWS, COLUMNS = np.divmod(np.arange(N_SPOTS), SIDE_LENGTH)


def build_lattice_graph():
    indices = np.arange(N_SPOTS, dtype=np.int32).reshape(SIDE_LENGTH, SIDE_LENGTH)
    source = np.concatenate([indices[:, :-1].ravel(), indices[:-1].ravel()])
    target = np.concatenate([indices[:, 1:].ravel(), indices[1:].ravel()])
    return Graph(N_SPOTS, source, target, np.ones(len(source)), np.ones(len(source)))


def build_gradient_truth(structure_mask=None):
    """Return a smooth gradient of the types 0 and 2, in which the masked spots are 80% the type 4."""
    truth = np.zeros((N_SPOTS, N_TYPES))
    truth[:, 0] = 0.2 + 0.5 * ROWS / SIDE_LENGTH
    truth[:, 2] = 1 - truth[:, 0]
    if structure_mask is not None:
        truth[structure_mask] = 0.2 * truth[structure_mask] + 0.8 * np.eye(N_TYPES)[4]
    return truth


@dataclass
class LatticeSlide:
    matrix: np.ndarray
    estimate: ProportionEstimate
    inputs: LikelihoodInputs

    @classmethod
    def from_matrix(cls, matrix, model):
        counts = SparseCounts.from_matrix(matrix)
        fit, spots = fit_spots(counts, model), pd.Index(np.arange(len(matrix)).astype(str))
        errors = (0.1 + 0 * fit.proportions).astype(np.float32)
        estimate = ProportionEstimate("fit", spots, tuple(map(str, range(model.n_types))), fit.proportions, errors)
        gene_hashes = hash_names(pd.Index(np.arange(counts.n_genes).astype(str)))
        return cls(matrix, estimate, LikelihoodInputs(counts, model, fit.depth, gene_hashes))

    @classmethod
    def from_truth(cls, truth, depth, seed=0, variation=0):
        rng = np.random.default_rng(seed)
        profiles = simulate_profiles(rng)
        model = CountModel(profiles, rng.uniform(0.6, 1, len(profiles)))
        return cls.from_matrix(simulate_counts(rng, truth, profiles, depth, variation), model)

    @property
    def fit_arguments(self):
        return self.inputs.counts, self.inputs.model, self.estimate.proportions

    def smooth(self, penalty_weight="auto", graph=None, grid=None, **settings):
        lambda_settings = LambdaSettings(value=penalty_weight, **({} if grid is None else {"grid": grid}))
        arguments = self.estimate, graph or build_lattice_graph(), SmoothSettings(**settings), lambda_settings
        return smooth_proportions(*arguments, likelihood_inputs=self.inputs, seed=0)
