"""A small simulated slide and reference, and writers for the output format of each vendor and library."""

import gzip
import json
import warnings
from dataclasses import dataclass, replace

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp
import zarr

from spatialdeconv.config.inputs import ReferenceSource, SpotsSource
from spatialdeconv.readers.reference import read_reference
from spatialdeconv.readers.slide import read_slide

CELL_TYPES = ("1", "CD4⁺ T", "L2/3 IT", "NA", "spot")
N_GENES = 60
GRID_SIZE = 6
GENE_SYMBOLS = [f"Sym{index}a" for index in range(N_GENES)]
GENE_IDS = [f"ENSMUSG{index:011d}" for index in range(N_GENES)]
PROFILES = np.random.default_rng(0).dirichlet(np.full(N_GENES, 0.4), len(CELL_TYPES))


@dataclass(frozen=True)
class SmallSlide:
    spots: list[str]
    counts: np.ndarray
    coordinates: np.ndarray

    def rename_spots(self, template):
        return replace(self, spots=[template.format(index + 1) for index in range(len(self.spots))])

    def to_frame(self):
        return pd.DataFrame(self.counts, self.spots, GENE_SYMBOLS)

    def to_anndata(self, matrix_type=sp.csr_matrix):
        obs = pd.DataFrame(index=self.spots)
        var = pd.DataFrame({"gene_ids": GENE_IDS}, GENE_SYMBOLS)
        matrix = matrix_type(self.counts.astype(np.float32))
        return anndata.AnnData(matrix, obs, var, obsm={"spatial": self.coordinates})

    def to_tissue_positions(self, n_off_tissue=0):
        """Return Space Ranger's table of tissue positions, in the reverse order of the matrix."""
        x, y = self.coordinates.T
        columns = {"barcode": self.spots, "in_tissue": (np.arange(len(x)) >= n_off_tissue).astype(np.uint8)}
        columns |= {"array_row": y.astype(np.uint32), "array_col": x.astype(np.uint32)}
        return pd.DataFrame(columns | {"pxl_row_in_fullres": y, "pxl_col_in_fullres": x})[::-1]


def simulate_small_slide(seed=1):
    rng = np.random.default_rng(seed)
    proportions = rng.dirichlet(np.ones(len(CELL_TYPES)), GRID_SIZE**2)
    spots = ["".join(rng.choice(list("ACGT"), 16)) + "-1" for _ in proportions]
    coordinates = 50.0 * np.column_stack(np.divmod(np.arange(GRID_SIZE**2), GRID_SIZE)) + [124.5, 524.5]
    return SmallSlide(spots, rng.poisson(400 * proportions @ PROFILES), coordinates)


def simulate_reference_cells(n_cells_per_type=30):
    rng = np.random.default_rng(2)
    labels = np.tile(np.arange(len(CELL_TYPES)), n_cells_per_type)
    counts = rng.poisson(rng.uniform(200, 900, (len(labels), 1)) * PROFILES[labels])
    obs = pd.DataFrame({"cell_type": np.array(CELL_TYPES)[labels]}, [f"cell{index}" for index in range(len(labels))])
    var = pd.DataFrame({"gene_ids": GENE_IDS}, GENE_SYMBOLS)
    return anndata.AnnData(sp.csr_matrix(counts, dtype=np.float32), obs, var)


def write_input_file(path, content):
    """Write text, bytes, a DataFrame or an AnnData in the format that the suffix implies, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, anndata.AnnData):
        write = content.write_zarr if path.suffix == ".zarr" else content.write_h5ad
        with warnings.catch_warnings(action="ignore"):
            write(path)
    elif isinstance(content, pd.DataFrame):
        has_named_index = not pd.api.types.is_integer_dtype(content.index)
        if path.suffix == ".parquet":
            content.to_parquet(path, index=has_named_index)
        else:
            content.to_csv(path, sep="\t" if ".tsv" in path.name else ",", index=has_named_index)
    else:
        payload = content if isinstance(content, bytes) else content.encode()
        path.write_bytes(gzip.compress(payload) if path.suffix == ".gz" else payload)
    return path


def read_slide_from(path, require_counts=True, **options):
    return read_slide(SpotsSource(path=path, **options), require_counts)


def read_reference_from(path, require_counts=True, **options):
    return read_reference(ReferenceSource(path=path, **options), require_counts)


def read_dense_counts(slide):
    return np.vstack([block.toarray() for block in slide.counts.iter_blocks()])


def _build_features(slide):
    """Return IDs, symbols, types and counts, with an antibody and a deprecated probe that have gene symbols."""
    ids = ["CD19_ab", "DEPRECATED_ENSMUSG1", *GENE_IDS]
    feature_types = ["Antibody Capture", *["Gene Expression"] * (N_GENES + 1)]
    counts = np.column_stack([np.full((len(slide.spots), 2), 999), slide.counts])
    return ids, [*GENE_SYMBOLS[:2], *GENE_SYMBOLS], feature_types, sp.csr_array(counts)


def write_tenx_hdf5(path, slide):
    ids, symbols, feature_types, counts = _build_features(slide)
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["matrix/barcodes"] = np.array(slide.spots, "S")
        for key, values in {"id": ids, "name": symbols, "feature_type": feature_types}.items():
            file[f"matrix/features/{key}"] = np.array(values, "S")
        for key in ("data", "indices", "indptr"):
            file[f"matrix/{key}"] = getattr(counts, key)
        file["matrix/shape"] = counts.shape[::-1]
    return path


def write_matrix_market(path, counts):
    path.parent.mkdir(parents=True, exist_ok=True)
    with (gzip.open if path.suffix == ".gz" else open)(path, "wb") as file:
        scipy.io.mmwrite(file, sp.coo_array(counts), symmetry="general")
    return path


def write_tenx_mex(directory, slide, prefix=""):
    *features, counts = _build_features(slide)
    feature_lines = "".join("\t".join(row) + "\n" for row in zip(*features, strict=True))
    write_input_file(directory / f"{prefix}features.tsv.gz", feature_lines)
    write_input_file(directory / f"{prefix}barcodes.tsv.gz", "\n".join(slide.spots))
    return write_matrix_market(directory / f"{prefix}matrix.mtx.gz", counts.T)


def write_space_ranger_1(directory, slide):
    write_tenx_hdf5(directory / "outs/filtered_feature_bc_matrix.h5", slide)
    positions = slide.to_tissue_positions().to_csv(header=False, index=False)
    write_input_file(directory / "outs/spatial/tissue_positions_list.csv", positions)
    return directory


def write_space_ranger_2_mex(directory, slide):
    write_input_file(directory / "spatial/tissue_positions.csv", slide.to_tissue_positions())
    write_input_file(directory / "spatial/spatial_enrichment.csv", "Feature ID,I\na,1\n")
    return write_tenx_mex(directory / "filtered_feature_bc_matrix", slide).parent


def write_space_ranger_raw(directory, slide):
    counts = np.vstack([slide.counts[:1], slide.counts])
    raw_slide = SmallSlide(["T" * 16 + "-1", *slide.spots], counts, np.vstack([[0, 0], slide.coordinates]))
    write_tenx_hdf5(directory / "raw_feature_bc_matrix.h5", raw_slide)
    positions = raw_slide.to_tissue_positions(n_off_tissue=1)
    return write_input_file(directory / "spatial/tissue_positions.csv", positions).parent


def write_geo(directory, slide):
    for prefix, sample in (("GSM1_a_", replace(slide, coordinates=slide.coordinates[::-1])), ("GSM2_b_", slide)):
        matrix_path = write_tenx_mex(directory, sample, prefix)
        positions = sample.to_tissue_positions().to_csv(header=False, index=False)
        write_input_file(directory / f"{prefix}tissue_positions_list.csv.gz", positions)
    return matrix_path


def write_visium_hd(directory, slide):
    for bin_size, bins in ((2, simulate_small_slide(8)), (8, slide), (16, simulate_small_slide(9))):
        bin_directory = directory / f"binned_outputs/square_{bin_size:03d}um"
        write_tenx_hdf5(bin_directory / "filtered_feature_bc_matrix.h5", bins)
        write_input_file(bin_directory / "spatial/tissue_positions.parquet", bins.to_tissue_positions())
    return directory


def write_segmented(directory, slide):
    output_directory = directory / "segmented_outputs"
    write_tenx_hdf5(output_directory / "filtered_feature_cell_matrix.h5", slide.rename_spots("cellid_{:09d}-1"))
    ring = np.array([[-2, -2], [0, -2], [1, -2], [2, -2], [2, 2], [-2, 2], [-2, -2]])
    features = [
        {"properties": {"cell_id": cell_id}, "geometry": {"type": "Polygon", "coordinates": [(ring + center).tolist()]}}
        for cell_id, center in enumerate(slide.coordinates, 1)
    ]
    write_input_file(output_directory / "cell_segmentations.geojson", json.dumps({"features": features[::-1]}))
    return directory


def write_xenium(directory, slide):
    write_tenx_hdf5(directory / "cell_feature_matrix.h5", slide.rename_spots("{}"))
    x, y = slide.coordinates.T
    cells = pd.DataFrame({"cell_id": np.arange(len(x)) + 1, "x_centroid": x, "y_centroid": y, "cell_area": 1.0})
    return write_input_file(directory / "cells.parquet", cells).parent


def write_slide_seq(directory, slide):
    write_input_file(directory / "MappedDGEForR.csv", slide.to_frame().T.rename_axis("Row"))
    locations = pd.DataFrame(slide.coordinates, slide.spots, ["xcoord", "ycoord"]).rename_axis("barcodes")
    write_input_file(directory / "BeadLocationsForR.csv", locations)
    return directory


def write_curio(directory, slide):
    write_matrix_market(directory / "s1_MoleculesPerMatchedBead.mtx", slide.counts.T)
    write_input_file(directory / "s1_genes.tsv", "\n".join(GENE_SYMBOLS))
    write_input_file(directory / "s1_barcodes.tsv", "\n".join(slide.spots))
    locations = pd.DataFrame(slide.coordinates, slide.spots, ["SPATIAL_1", "SPATIAL_2"])
    write_input_file(directory / "s1_MatchedBeadLocation.csv", locations)
    return directory


def write_stereo_seq(directory, slide):
    genes, spots = np.nonzero(slide.counts.T)
    records = pd.DataFrame({"geneID": np.array(GENE_IDS)[genes], "geneName": np.array(GENE_SYMBOLS)[genes]})
    records[["x", "y"]] = (slide.coordinates[spots] - 24.5).astype(int) + genes[:, None] % 50
    records["MIDCount"] = slide.counts[spots, genes]
    header = "#FileFormat=GEMv0.2\n#BinSize=1\n"
    return write_input_file(directory / "a.gem.gz", header + records.to_csv(sep="\t", index=False))


def write_spatialdata(directory, slide):
    tables = zarr.open_group(directory / "a.zarr", mode="w", zarr_format=2).create_group("tables")
    with warnings.catch_warnings(action="ignore"):
        for name, bins in (("square_008um", slide), ("square_016um", simulate_small_slide(9))):
            anndata.io.write_elem(tables, name, bins.to_anndata())
    return directory / "a.zarr"


def write_r_table(directory, slide):
    """Write the output of R's write.table, with barcodes as check.names rewrites them."""
    table = slide.to_frame().T.rename(columns=lambda name: name.replace("-", "."))
    write_input_file(directory / "coords.csv", pd.DataFrame(slide.coordinates, slide.spots, ["x", "y"]))
    return write_input_file(directory / "counts.txt", table.to_csv(sep=" ", index_label=False, quoting=2))


def write_table_with_positions(directory, slide):
    x, y = slide.coordinates.T
    return write_input_file(directory / "a.parquet", slide.to_frame().assign(x=x, y=y))


SLIDE_WRITERS = {
    "h5ad": lambda directory, slide: write_input_file(directory / "a.h5ad", slide.to_anndata()),
    "h5ad_csc": lambda directory, slide: write_input_file(directory / "a.h5ad", slide.to_anndata(sp.csc_matrix)),
    "h5ad_dense": lambda directory, slide: write_input_file(directory / "a.h5ad", slide.to_anndata(np.asarray)),
    "zarr": lambda directory, slide: write_input_file(directory / "a.zarr", slide.to_anndata()),
    "space_ranger_1": write_space_ranger_1,
    "space_ranger_2_mex": write_space_ranger_2_mex,
    "space_ranger_raw": write_space_ranger_raw,
    "geo": write_geo,
    "visium_hd": write_visium_hd,
    "segmented": write_segmented,
    "xenium": write_xenium,
    "slide_seq": write_slide_seq,
    "curio": write_curio,
    "stereo_seq": write_stereo_seq,
    "spatialdata": write_spatialdata,
    "r_table": write_r_table,
    "table_with_positions": write_table_with_positions,
}
