"""Run spatialdeconv with its defaults on a directory of cases, and print its errors. See docs/benchmark.md."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.optimize import nnls
from scipy.special import rel_entr

from spatialdeconv import api
from spatialdeconv.errors import DataError

MISS_PENALTY = 20  # 2 / α in the interval score of a 90% interval
MIN_SCORED_PROPORTION = 0.05  # for coverage; an absent type is covered trivially
BOUND_TOLERANCE = 1e-6  # the bounds are float32


def read_aligned_table(path: Path, truth: pd.DataFrame) -> np.ndarray:
    """Read a Parquet table with a `spot` column, in the shape and order of `truth`. Missing spots are NaN."""
    table = pd.read_parquet(path)
    if missing_columns := [name for name in ("spot", *truth) if name not in table]:
        raise ValueError(f"{path}: lacks the columns {missing_columns}. Write `spot` and one column per type.")
    if not table["spot"].isin(truth.index).any():
        raise ValueError(f"{path}: has no spot of the truth. Write the obs_names of spots.h5ad in `spot`.")
    return table.set_index("spot").reindex_like(truth).to_numpy(float)


def score_proportions(estimate: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Return the RMSE and the mean Jensen-Shannon divergence in bits. Both arrays have shape (n_spots, n_types).

    Rows are scaled to a sum of 1, and a row without an estimate counts as uniform.
    """
    estimate = np.maximum(np.nan_to_num(estimate), 0) + 1e-300
    estimate /= estimate.sum(axis=1, keepdims=True)
    mixture = (estimate + truth) / 2
    divergence = np.sum(rel_entr(estimate, mixture) + rel_entr(truth, mixture)) / np.log(4) / len(truth)
    return {"rmse": np.sqrt(np.mean((estimate - truth) ** 2)), "jsd": divergence}


def score_intervals(estimate: np.ndarray, lower: np.ndarray, upper: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Return the coverage and the interval score per spot. A spot without an estimate has the interval [0, 1]."""
    lower, upper = np.nan_to_num(lower, nan=0), np.nan_to_num(upper, nan=1)
    miss = np.abs(truth - np.clip(truth, lower, upper))
    coverage = np.mean(miss[np.fmax(estimate, truth) >= MIN_SCORED_PROPORTION] <= BOUND_TOLERANCE)
    return {"coverage": coverage, "interval_score": np.sum(upper - lower + MISS_PENALTY * miss) / len(truth)}


def fit_nnls(case_directory: Path, truth: pd.DataFrame) -> np.ndarray:
    """Regress each spot of `truth` on the types' mean profiles by non-negative least squares, as a baseline."""
    slide, cells = (anndata.read_h5ad(case_directory / name) for name in ("spots.h5ad", "reference.h5ad"))
    genes = slide.var_names.intersection(cells.var_names)
    cell_counts, labels = sp.csr_array(cells[:, genes].X), cells.obs["cell_type"].to_numpy()
    totals = np.column_stack([cell_counts[np.flatnonzero(labels == name)].sum(axis=0) for name in truth])
    orthogonal, triangular = np.linalg.qr(totals / totals.sum(axis=0, dtype=float))
    return np.array([nnls(triangular, row)[0] for row in sp.csr_array(slide[truth.index, genes].X) @ orthogonal])


def score_case(case_directory: Path) -> pd.DataFrame:
    """Return one row of scores per method: `fit`, `smooth`, `nnls` and each table in the subdirectory `estimates`."""
    truth = pd.read_parquet(case_directory / "truth.parquet").set_index("spot")
    expected, scores = truth.to_numpy(float), {}
    with TemporaryDirectory() as directory:
        api.run(case_directory / "spots.h5ad", case_directory / "reference.h5ad", out=directory, until="smooth")
        for step in ("fit", "smooth"):
            estimate, lower, upper = (
                read_aligned_table(Path(directory, step, f"{name}.parquet"), truth)
                for name in ("proportions", "lower_bounds", "upper_bounds")
            )
            scores[step] = score_proportions(estimate, expected) | score_intervals(estimate, lower, upper, expected)
    scores["nnls"] = score_proportions(fit_nnls(case_directory, truth), expected)
    for path in sorted(case_directory.glob("estimates/*.parquet")):
        scores[f"estimates/{path.stem}"] = score_proportions(read_aligned_table(path, truth), expected)
    return pd.DataFrame.from_dict(scores, orient="index")


def main(arguments: Sequence[str] | None = None) -> None:
    """Print a TSV with one row per case and method."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="has one subdirectory per case, as build_case.py writes it")
    directory = parser.parse_args(arguments).directory
    if not (cases := sorted(path.parent for path in directory.glob("*/truth.parquet"))):
        parser.error(f"{directory}: no subdirectory has a truth.parquet. Create a case with build_case.py.")
    try:
        scores = pd.concat({case.name: score_case(case) for case in cases}, names=["case", "method"])
    except (DataError, OSError, ValueError) as error:
        parser.error(str(error))
    print(scores.to_csv(sep="\t", float_format="%.4f"), end="")


if __name__ == "__main__":
    main()
