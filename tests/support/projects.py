"""Small projects on disk, built from the sample data."""

import shutil
from pathlib import Path

import anndata
import yaml

REPOSITORY_ROOT = Path(__file__).parents[2]
SAMPLE_DIRECTORY = REPOSITORY_ROOT / "sample_data"


def write_slide(path, rows=slice(0, 160), genes=slice(None)):
    """Write a subset of the sample slide and return `path`."""
    anndata.read_h5ad(SAMPLE_DIRECTORY / "spots.h5ad")[rows, genes].copy().write_h5ad(path)
    return path


def write_config(directory, **settings):
    """Write study.yaml, with a fixed λ and a private copy of the reference, and return its path."""
    if not (directory / "atlas.h5ad").exists():
        shutil.copyfile(SAMPLE_DIRECTORY / "atlas.h5ad", directory / "atlas.h5ad")
    defaults = {"references": {"atlas": "atlas.h5ad"}, "lambda": 3}
    (directory / "study.yaml").write_text(yaml.safe_dump(defaults | settings, sort_keys=False))
    return directory / "study.yaml"


def write_cohort(directory, n_samples=3, **settings):
    """Write a cohort config and its slides, each with distinct spots and without ten genes that the others have."""
    file_names = [f"s{index + 1}.h5ad" for index in range(n_samples)]
    for index, file_name in enumerate(file_names):
        genes = [gene for gene in range(400) if gene // 10 != index]
        write_slide(directory / file_name, slice(200 * index, 200 * index + 160), genes)
    return write_config(directory, **({"samples": file_names} | settings))
