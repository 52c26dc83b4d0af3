"""Measure the false-positive rate and the power of `expression` on simulated studies.

Each study has a reference that differs from the slide, groups of different composition, overdispersed counts, and a
smooth random field on every gene of every type. In a cohort, each patient also has its own expression.

Usage: python benchmarks/expression_error_rates.py [--seeds N] [--power-seeds N] [--design NAME]...
"""

import argparse
import logging
from dataclasses import dataclass

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.ndimage import gaussian_filter

from spatialdeconv import tools

N_GENES = 600
N_CHANGED_GENES = 30
GROUP_PROPORTIONS = np.array([[0.35, 0.05, 0.2, 0.15, 0.15, 0.1], [0.35, 0.3, 0.05, 0.05, 0.15, 0.1]])
N_TYPES = GROUP_PROPORTIONS.shape[1]
FIELD_SD = 0.3
PATIENT_SD = 0.25


@dataclass(frozen=True)
class Design:
    """The layout of a study. A slide is a square grid, and its halves are the groups unless patients are."""

    side: int = 32
    depth: int = 3000
    cells_per_spot: int = 10
    field_sigma: float = 2  # of the Gaussian kernel, in spots
    n_patients: int = 1
    is_paired: bool = True


DESIGNS = {
    "slide": Design(),
    "slide_long_range": Design(field_sigma=6),
    "bins": Design(side=80, depth=200, cells_per_spot=2, field_sigma=5),
    "cohort_3_vs_3": Design(side=14, n_patients=6, is_paired=False),
    "cohort_6_vs_6": Design(side=14, n_patients=12, is_paired=False),
    "cohort_5_paired": Design(side=20, n_patients=5),
}


def normalize_rows(values: np.ndarray) -> np.ndarray:
    """Scale the last axis to a sum of 1."""
    return values / values.sum(axis=-1, keepdims=True)


def simulate_fields(rng: np.random.Generator, design: Design, n_fields: int) -> np.ndarray:
    """Return smooth fields of unit variance, shape (n_spots, n_fields)."""
    noise = rng.standard_normal((design.side, design.side, n_fields), np.float32)
    fields = gaussian_filter(noise, design.field_sigma, axes=(0, 1), mode="wrap")
    return fields.reshape(-1, n_fields) / fields.std()


def simulate_slide(rng: np.random.Generator, design: Design, profiles: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return counts of shape (n_spots, n_genes). `profiles` has the shape (n_groups, n_types, n_genes)."""
    means = normalize_rows(GROUP_PROPORTIONS[groups] * np.exp(0.5 * simulate_fields(rng, design, N_TYPES)))
    cells = rng.multinomial(design.cells_per_spot, normalize_rows(rng.gamma(5 * means) + 1e-9))
    rates = sum(
        cells[:, [k]] * profiles[groups, k] * np.exp(FIELD_SD * simulate_fields(rng, design, N_GENES))
        for k in range(N_TYPES)
    )
    rates = normalize_rows(rates) * design.depth * rng.lognormal(0, 0.3, (len(groups), 1))
    return rng.poisson(rates * rng.gamma(5, 0.2, rates.shape))


def run_study(design: Design, seed: int, fold_change: float) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the contrasts of one study, and whether each row is a gene that the type t0 changes."""
    rng = np.random.default_rng(seed)
    effects = rng.normal(0, 1.5, (2, N_TYPES, N_GENES)) * (rng.random((2, N_TYPES, N_GENES)) < [[[0.2]], [[0.06]]])
    profiles = normalize_rows(np.exp(rng.normal(0, 1.5, N_GENES) + effects[0, np.arange(N_TYPES) % 2] + effects[1]))
    labels = np.arange(N_TYPES).repeat(60)
    genes = pd.DataFrame(index=[f"g{index}" for index in range(N_GENES)])
    cells = pd.DataFrame({"cell_type": [f"t{label}" for label in labels]}, np.arange(len(labels)).astype(str))
    reference = tools.summarize_reference(anndata.AnnData(rng.poisson(3000 * profiles[labels]), cells, genes))
    profiles = normalize_rows(profiles * rng.lognormal(0, 0.8, N_GENES) * rng.lognormal(0, 0.3, profiles.shape))
    is_candidate = (profiles[0] > profiles.mean(axis=0) / 2) & (profiles[0] > 4e-4) & (profiles[0] < 2e-3)
    changed = rng.choice(np.flatnonzero(is_candidate), N_CHANGED_GENES, replace=False)
    group_profiles = np.stack([profiles, profiles])
    group_profiles[1, 0, changed] *= fold_change
    grid = np.column_stack(np.divmod(np.arange(design.side**2), design.side)).astype(float)
    slides = []
    for patient in range(design.n_patients):
        groups = (grid[:, 0] >= design.side / 2).astype(int) if design.is_paired else np.full(len(grid), patient % 2)
        factors = rng.lognormal(0, PATIENT_SD * (design.n_patients > 1), profiles.shape)
        counts = sp.csr_matrix(simulate_slide(rng, design, group_profiles * factors, groups))
        obs = pd.DataFrame(
            {"group": groups.astype(str), "sample": f"p{patient}"}, [f"p{patient}_{i}" for i in range(len(grid))]
        )
        slides.append(anndata.AnnData(counts, obs, genes, obsm={"spatial": grid}))
    fit = tools.fit_proportions(anndata.concat(slides), reference, sample_column="sample")
    unit = "sample" if design.n_patients > 1 else None
    contrasts = tools.estimate_expression(fit, by="group", unit=unit).tables["contrasts"]
    return contrasts, ((contrasts["cell_type"] == "t0") & contrasts["gene"].isin(genes.index[changed])).to_numpy()


def measure_design(design: Design, n_seeds: int, n_power_seeds: int) -> dict[str, float]:
    """Pool `n_seeds` null studies, and `n_power_seeds` in which N_CHANGED_GENES genes of one type change threefold."""
    nulls = [run_study(design, seed, 1)[0] for seed in range(n_seeds)]
    p_values = pd.concat(nulls)["p_value"]
    row = {"null_tests": len(p_values)} | {f"p<{level}": (p_values < level).mean() for level in (0.05, 0.01, 0.001)}
    row["null_studies_with_discovery"] = np.mean([(table["q_value"] < 0.05).any() for table in nulls])
    studies = [run_study(design, n_seeds + seed, 3) for seed in range(n_power_seeds)]
    discoveries = [is_changed[table["q_value"] < 0.05] for table, is_changed in studies]
    row["power"] = np.mean([is_true.sum() / N_CHANGED_GENES for is_true in discoveries])
    row["false_discovery_rate"] = np.mean([(~is_true).sum() / max(len(is_true), 1) for is_true in discoveries])
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--power-seeds", type=int, default=10)
    parser.add_argument("--design", action="append", choices=DESIGNS)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = {
        name: measure_design(DESIGNS[name], options.seeds, options.power_seeds) for name in options.design or DESIGNS
    }
    print(pd.DataFrame(rows).T.to_string(float_format="{:.4g}".format))
