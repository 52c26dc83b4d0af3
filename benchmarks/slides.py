"""Write a simulated whole-transcriptome slide, its reference and its truth, for timing.

Cells fill square domains, each with its own mix of a few types, and the slide has a platform factor per gene.
"""

import argparse
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

N_GENES, CELLS_PER_TYPE, CELL_DEPTH = 18_000, 200, 3000
CELL_UM, CELLS_PER_DOMAIN, POINTS_PER_SPOT = 14, 30, 8
MOLECULES_PER_BLOCK, QUANTILES = 10_000_000, 2**19


def build_gene_quantiles(levels: np.ndarray) -> np.ndarray:
    """Return gene indices of shape (n_types, QUANTILES), each repeated in proportion to its level."""
    cumulative = np.cumsum(levels / levels.sum(axis=1, keepdims=True), axis=1)
    return np.array([np.searchsorted(row, (np.arange(QUANTILES) + 0.5) / QUANTILES) for row in cumulative], np.uint16)


def simulate_counts(
    rng: np.random.Generator, sources: np.ndarray, depth: float, gene_quantiles: np.ndarray
) -> sp.csr_matrix:
    """Draw counts for rows whose molecules come uniformly from the types listed in `sources`."""
    blocks, step = [], max(1, int(MOLECULES_PER_BLOCK / depth))
    for start in range(0, len(sources), step):
        block = sources[start : start + step]
        rows = np.repeat(np.arange(len(block)), rng.poisson(depth * rng.lognormal(0, 0.5, len(block))))
        types = block[rows, rng.integers(block.shape[1], size=len(rows))]
        genes = gene_quantiles[types, rng.integers(QUANTILES, size=len(rows))]
        blocks.append(sp.csr_matrix((np.ones(len(rows), np.float32), (rows, genes)), (len(block), N_GENES)))
    return sp.vstack(blocks, "csr")


def sample_spot_types(rng: np.random.Generator, xy: np.ndarray, pitch: float, n_types: int) -> np.ndarray:
    """Return the cell type at random points in each spot, shape (n_spots, POINTS_PER_SPOT)."""
    n_domains = int((xy.max() + pitch) / CELL_UM) // CELLS_PER_DOMAIN + 1
    compositions = rng.dirichlet(np.full(n_types, 0.15), n_domains**2)
    domains = [rng.choice(n_types, (CELLS_PER_DOMAIN, CELLS_PER_DOMAIN), p=mix) for mix in compositions]
    cells = np.block([domains[row : row + n_domains] for row in range(0, len(domains), n_domains)])
    points = (((xy + pitch * rng.random(xy.shape)) / CELL_UM).astype(int) for _ in range(POINTS_PER_SPOT))
    return np.column_stack([cells[point[:, 0], point[:, 1]] for point in points])


def write_slide(directory: Path, n_spots: int, n_types: int, depth: float, pitch: float, seed: int) -> None:
    rng = np.random.default_rng(seed)
    effects = rng.normal(0, 1.5, (2, n_types, N_GENES)) * (rng.random((2, n_types, N_GENES)) < [[[0.2]], [[0.06]]])
    levels = np.exp(rng.normal(0, 1.8, N_GENES) + effects[0, np.arange(n_types) // 3] + effects[1])  # families of three
    names, genes = np.array([f"type{k:03d}" for k in range(n_types)]), pd.DataFrame(index=build_names("gene", N_GENES))
    directory.mkdir(parents=True, exist_ok=True)

    labels = np.repeat(np.arange(n_types), CELLS_PER_TYPE)
    cells = pd.DataFrame({"cell_type": pd.Categorical(names[labels])}, build_names("cell", len(labels)))
    counts = simulate_counts(rng, labels[:, None], CELL_DEPTH, build_gene_quantiles(levels))
    anndata.AnnData(counts, cells, genes).write_h5ad(directory / "reference.h5ad")

    xy = pitch * np.column_stack(np.divmod(np.arange(n_spots), int(np.ceil(n_spots**0.5))))
    sources, spots = sample_spot_types(rng, xy, pitch, n_types), build_names("spot", n_spots)
    counts = simulate_counts(rng, sources, depth, build_gene_quantiles(levels * rng.lognormal(0, 0.6, N_GENES)))
    anndata.AnnData(counts, pd.DataFrame(index=spots), genes, obsm={"spatial": xy}).write_h5ad(directory / "spots.h5ad")
    truth = {name: (sources == k).mean(axis=1) for k, name in enumerate(names)}
    pd.DataFrame({"spot": spots} | truth).to_parquet(directory / "truth.parquet")


def build_names(prefix: str, count: int) -> pd.Index:
    return pd.Index([f"{prefix}{number}" for number in range(count)], dtype=object)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    for option, default in {"spots": 100_000, "types": 20, "depth": 250.0, "pitch": 8.0, "seed": 0}.items():
        parser.add_argument(f"--{option}", type=type(default), default=default)
    options = parser.parse_args()
    write_slide(options.directory, options.spots, options.types, options.depth, options.pitch, options.seed)
