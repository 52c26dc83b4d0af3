"""The `init` step: writes the simulated tissue and an example config."""

from importlib.resources import files
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.datasets.cohort_simulation import ANIMAL_CONDITIONS, SECTION_NAMES, iter_cohort_sections
from spatialdeconv.datasets.histology import IMAGE_SCALE, simulate_image
from spatialdeconv.datasets.simulation import MISSING_TYPE, simulate_tissue
from spatialdeconv.errors import DataError
from spatialdeconv.storage.atomic import stage_file

_FILE_NAMES = ("spots.h5ad", "reference.h5ad", "atlas.h5ad", "fibroblast.tsv", "regions.tsv", "truth.tsv")
_COHORT_DIRECTORY_NAME = "injury"
_COHORT_FILE_NAMES = ("samples.tsv", *(f"{name}.h5ad" for name in SECTION_NAMES))


def run_init(directory: Path, force: bool = False) -> tuple[Path, Path]:
    """Write the example project, and return its data directory and config path. Only `force` overwrites files."""
    data_directory, config_path = directory / "sample_data", directory / "configs" / "demo.yaml"
    config_paths = {"study.yaml": config_path, "injury.yaml": config_path.with_name("injury.yaml")}
    data_paths = [data_directory / name for name in _FILE_NAMES]
    data_paths += [data_directory / _COHORT_DIRECTORY_NAME / name for name in _COHORT_FILE_NAMES]
    for path in (*config_paths.values(), *data_paths):
        if path.exists(follow_symlinks=False) and not force:
            raise DataError(f"{path}: already exists. Pass a new directory, or --force to overwrite it.")
    write_sample_data(data_directory)
    for name, path in config_paths.items():
        with stage_file(path) as staged_path:
            staged_path.write_bytes(files("spatialdeconv.datasets").joinpath(name).read_bytes())
    return data_directory, config_path


def write_sample_data(directory: Path) -> None:
    """Write the simulated slide, references, regions, true proportions and cohort, replacing existing files."""
    tissue = simulate_tissue()
    in_reference = tissue.cell_labels != MISSING_TYPE
    slide = _build_anndata(tissue.spot_counts, pd.DataFrame(index=tissue.spot_counts.index))
    slide.obsm["spatial"] = tissue.coordinates
    scale_factors = {"tissue_hires_scalef": IMAGE_SCALE, "spot_diameter_fullres": 65.0, "microns_per_pixel": 1.0}
    library = {"images": {"hires": simulate_image(tissue)}, "scalefactors": scale_factors}
    slide.uns["spatial"] = {"simulated_cortex": library}
    contents = (
        slide,
        _build_anndata(tissue.cell_counts[in_reference], tissue.cell_labels[in_reference].to_frame()),
        _build_anndata(tissue.cell_counts, tissue.cell_labels.to_frame()),
        tissue.cell_counts[~in_reference].mean().rename(MISSING_TYPE),
        tissue.regions,
        tissue.true_proportions,
    )
    for name, content in zip(_FILE_NAMES, contents, strict=True):
        with stage_file(directory / name) as staged_path:
            if isinstance(content, anndata.AnnData):
                content.write_h5ad(staged_path, compression="gzip")
            else:
                content.to_csv(staged_path, sep="\t", float_format="%.4f")
    write_cohort_data(directory / _COHORT_DIRECTORY_NAME)


def write_cohort_data(directory: Path) -> None:
    """Write the sections of the simulated cohort and its sample sheet."""
    rows = []
    for section in iter_cohort_sections():
        slide = _build_anndata(section.spot_counts, pd.DataFrame(index=section.spot_counts.index))
        slide.obsm["spatial"] = section.coordinates
        with stage_file(directory / f"{section.name}.h5ad") as staged_path:
            slide.write_h5ad(staged_path, compression="gzip")
        rows.append((section.name, f"{section.name}.h5ad", section.animal, ANIMAL_CONDITIONS[section.animal]))
    with stage_file(directory / "samples.tsv") as staged_path:
        pd.DataFrame(rows, columns=["sample", "spots", "animal", "condition"]).to_csv(
            staged_path, sep="\t", index=False
        )


def _build_anndata(counts: pd.DataFrame, obs: pd.DataFrame) -> anndata.AnnData:
    var = pd.DataFrame(index=counts.columns)
    return anndata.AnnData(sp.csr_matrix(counts.to_numpy(np.float32)), obs.astype("category"), var)
