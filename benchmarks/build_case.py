"""Build an accuracy case from two labeled single-cell files. See docs/benchmark.md.

The cells of one file are summed into spots on a simulated layout, and the other file is the reference. No expression
value is simulated, so the mismatch between slide and reference is that between the two data sets.
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.spatial import KDTree

SPOT_SPACING_UM = 100
SPOTS_PER_DOMAIN = 40
DOMAIN_CONCENTRATION = 2.0  # the sum of the Dirichlet parameters of a domain's composition
N_NEIGHBORS = 6


@dataclass(frozen=True)
class CaseSettings:
    """Parameters of the layout. Each is also a command-line flag."""

    n_spots: int = 900
    min_cells: int = 3  # per spot
    max_cells: int = 15
    depth: float = 3000.0  # the median count of a spot, if its cells have that many
    spillover: float = 0.1  # the probability that a molecule is counted in a neighboring spot
    reference_cells: int = 60  # per type, at most
    seed: int = 0

    def __post_init__(self) -> None:
        if self.n_spots <= N_NEIGHBORS or not 1 <= self.min_cells <= self.max_cells:
            raise ValueError(f"expected --n-spots above {N_NEIGHBORS} and 1 <= --min-cells <= --max-cells.")
        if not (self.depth > 0 and self.reference_cells > 0 and 0 <= self.spillover <= 1):
            raise ValueError("expected a positive --depth and --reference-cells, and --spillover in [0, 1].")


def read_cells(path: Path, label_column: str, label_names: Mapping[str, str]) -> anndata.AnnData:
    """Read the labeled cells of an h5ad file with counts in X. The labels, renamed, become `obs["cell_type"]`."""
    cells = anndata.read_h5ad(path)
    if label_column not in cells.obs:
        raise ValueError(f"{path}: obs has no column {label_column!r}. Choose one of {list(cells.obs)}.")
    counts = sp.csr_array(cells.X)
    if not ((counts.data >= 0) & (counts.data == np.floor(counts.data))).all():
        raise ValueError(f"{path}: X has negative or fractional values. Store the raw counts in X.")
    rows, columns = np.flatnonzero(cells.obs[label_column].notna()), np.flatnonzero(~cells.var_names.duplicated())
    labels = [label_names.get(label, label) for label in cells.obs[label_column].iloc[rows].astype(str)]
    obs = pd.DataFrame({"cell_type": labels}, [f"cell{row}" for row in rows])
    return anndata.AnnData(counts[rows][:, columns].astype(np.int32), obs, pd.DataFrame(index=cells.var_names[columns]))


def build_hexagonal_lattice(n_spots: int) -> np.ndarray:
    """Return coordinates in µm, shape (n_spots, 2)."""
    rows, columns = np.divmod(np.arange(n_spots), int(np.ceil(np.sqrt(n_spots))))
    return SPOT_SPACING_UM * np.column_stack([columns + rows % 2 / 2, rows * np.sqrt(3) / 2])


def sample_compositions(rng: np.random.Generator, coordinates: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Return type probabilities of shape (n_spots, n_types), constant within each of several Voronoi domains."""
    centers = rng.choice(coordinates, max(len(coordinates) // SPOTS_PER_DOMAIN, 2), replace=False)
    weights = np.sqrt(frequencies)  # the root keeps rare types on the slide
    compositions = rng.dirichlet(DOMAIN_CONCENTRATION * weights / weights.sum(), len(centers))
    return compositions[KDTree(centers).query(coordinates)[1]]


def simulate_slide(
    rng: np.random.Generator, cells: anndata.AnnData, settings: CaseSettings
) -> tuple[anndata.AnnData, pd.DataFrame]:
    """Sum `cells` into spots, and return the slide and each type's fraction of each spot's molecules."""
    codes, types = pd.factorize(cells.obs["cell_type"], sort=True)
    n_spots, coordinates = settings.n_spots, build_hexagonal_lattice(settings.n_spots)
    neighbors = KDTree(coordinates).query(coordinates, N_NEIGHBORS + 1)[1][:, 1:]
    cells_per_spot = rng.integers(settings.min_cells, settings.max_cells + 1, n_spots)
    cell_counts = rng.multinomial(cells_per_spot, sample_compositions(rng, coordinates, np.bincount(codes)))
    type_matrices = []
    for code in range(len(types)):
        spots = np.repeat(np.arange(n_spots), cell_counts[:, code])
        members = rng.choice(np.flatnonzero(codes == code), len(spots))
        membership = sp.csr_array((np.ones(len(spots), np.int32), (spots, members)), (n_spots, cells.n_obs))
        type_matrices.append((membership @ cells.X).tocoo())
    median_total = np.median(np.sum([matrix.sum(axis=1) for matrix in type_matrices], axis=0))
    capture_rate = settings.depth / max(median_total, settings.depth)

    counts, molecules = sp.csr_array((n_spots, cells.n_vars), dtype=np.int32), np.zeros((n_spots, len(types)))
    for code, matrix in enumerate(type_matrices):
        captured = rng.binomial(matrix.data, capture_rate)
        moved = rng.binomial(captured, settings.spillover)
        destinations = neighbors[matrix.row, rng.integers(N_NEIGHBORS, size=matrix.nnz)]
        indices = np.concatenate([matrix.row, destinations]), np.tile(matrix.col, 2)
        type_counts = sp.csr_array((np.concatenate([captured - moved, moved]), indices), counts.shape, np.int32)
        counts, molecules[:, code] = counts + type_counts, type_counts.sum(axis=1)
    names = pd.Index([f"spot{index}" for index in range(n_spots)])
    slide = anndata.AnnData(counts, pd.DataFrame(index=names), cells.var.copy(), obsm={"spatial": coordinates})
    truth = pd.DataFrame(molecules, names, list(types))
    return slide, truth.div(truth.sum(axis=1), axis=0).dropna()


def write_case(
    cells: anndata.AnnData, reference: anndata.AnnData, output_directory: Path, settings: CaseSettings
) -> None:
    """Write spots.h5ad, reference.h5ad and truth.parquet, on the genes that both outputs of `read_cells` have.

    Cells of a type that the reference lacks are dropped. Types that only the reference has get a truth of 0.
    """
    if output_directory.exists():
        raise ValueError(f"{output_directory}: already exists. Remove it or choose another --output.")
    genes, types = cells.var_names.intersection(reference.var_names), sorted(set(reference.obs["cell_type"]))
    if genes.empty:
        raise ValueError("the two files share no gene. Use the same kind of identifier in both var_names.")
    cells = cells[cells.obs["cell_type"].isin(types), genes].copy()
    if cells.obs["cell_type"].nunique() < 2:
        raise ValueError(f"the two files share fewer than 2 types. Map the labels to {types} with --rename.")
    rng = np.random.default_rng(settings.seed)
    slide, truth = simulate_slide(rng, cells, settings)
    shuffled = reference.obs.iloc[rng.permutation(reference.n_obs)]
    selected_cells = shuffled.groupby("cell_type", observed=True).head(settings.reference_cells).index
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=output_directory.parent) as staging_directory:
        (directory := Path(staging_directory, "case")).mkdir()
        slide.write_h5ad(directory / "spots.h5ad")
        reference[selected_cells, genes].copy().write_h5ad(directory / "reference.h5ad")
        truth = truth.reindex(columns=types, fill_value=0.0).reset_index(names="spot")
        truth.to_parquet(directory / "truth.parquet")
        directory.rename(output_directory)


def read_label_names(path: Path) -> dict[str, str]:
    """Read a TSV that maps the column `label` to the column `name`."""
    table = pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False)
    if not {"label", "name"} <= set(table):
        raise ValueError(f"{path}: has the columns {list(table)}; expected `label` and `name`, separated by a tab.")
    return dict(zip(table["label"], table["name"], strict=True))


def main(arguments: Sequence[str] | None = None) -> None:
    """Build one case from the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("cells", type=Path, help="h5ad file of the cells that are summed into spots")
    parser.add_argument("reference", type=Path, help="h5ad file of the reference cells")
    parser.add_argument("-o", "--output", type=Path, required=True, help="directory to create")
    parser.add_argument("--label", default="cell_type", help="obs column of the cells' types")
    parser.add_argument("--reference-label", default="cell_type", help="obs column of the reference's types")
    parser.add_argument("--rename", type=Path, help="TSV with the columns `label` and `name`, applied to both files")
    for field in fields(CaseSettings):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=type(field.default), default=field.default, help="see docs/benchmark.md")
    options = parser.parse_args(arguments)
    try:
        settings = CaseSettings(**{field.name: getattr(options, field.name) for field in fields(CaseSettings)})
        label_names = read_label_names(options.rename) if options.rename else {}
        cells = read_cells(options.cells, options.label, label_names)
        write_case(cells, read_cells(options.reference, options.reference_label, label_names), options.output, settings)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
