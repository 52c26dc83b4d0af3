"""CPU time and peak memory of each reader, at a usual size and at ten times that.

Usage: python benchmarks/readers.py [READER ...]

The `seurat` input is written by Rscript, with the package SeuratObject.
"""

import json
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

N_GENES, N_TABLE_GENES, PER_SPOT = 18_000, 2_000, 100
USUAL_SPOTS = {
    "h5ad": 100_000,
    "h5ad-csc": 50_000,
    "zarr": 100_000,
    "10x-hdf5": 100_000,
    "matrix-market": 50_000,
    "gem": 20_000,
    "csv-genes-in-rows": 5_000,
    "csv-genes-in-columns": 5_000,
    "parquet": 5_000,
    "outlines": 30_000,
    "reference": 100_000,
    "seurat": 2_000,
    "cosmx": 2_000,
    "merscope": 2_000,
    "xlsx": 20,
}
TABLE_KINDS = ("csv", "parquet", "cosmx", "merscope", "xlsx")
SEURAT_SCRIPT = """
suppressPackageStartupMessages(library(SeuratObject))
read_vector <- function(name) readBin(name, "integer", file.size(name) / 4)
names <- list(readLines("genes"), readLines("spots"))
counts <- methods::new(
  methods::getClass("dgCMatrix", where = asNamespace("Matrix")),
  i = read_vector("indices"), p = read_vector("indptr"), x = as.numeric(read_vector("data")),
  Dim = lengths(names), Dimnames = names
)
positions <- data.frame(x = read_vector("x"), y = read_vector("y"), row.names = names[[2]])
object <- CreateSeuratObject(counts, meta.data = positions)
saveRDS(object, file <- gzfile("a.rds", compression = 1))
close(file)
"""


def write_input(kind, n_spots, directory):
    import anndata
    import h5py
    import numpy as np
    import pandas as pd
    import pyarrow.csv
    import scipy.io
    import scipy.sparse as sp

    rng = np.random.default_rng(0)
    n_genes = N_TABLE_GENES if kind.startswith(TABLE_KINDS) else N_GENES
    stride = n_genes // PER_SPOT
    indices = np.arange(0, n_genes, stride, np.int32) + rng.integers(0, stride, (n_spots, PER_SPOT), np.int32)
    values = rng.integers(1, 4, indices.size, np.int32)
    counts = sp.csr_matrix((values, indices.ravel(), np.arange(n_spots + 1) * PER_SPOT), (n_spots, n_genes))
    y, x = np.divmod(rng.permutation(n_spots), 1000)
    spots = [f"s_008um_{row:05d}_{column:05d}-1" for row, column in zip(y, x, strict=True)]
    genes = [f"Gene{number}" for number in range(n_genes)]
    if kind in ("10x-hdf5", "matrix-market"):
        pd.DataFrame({"barcode": spots, "x": x, "y": y})[::-1].to_parquet(directory / "tissue_positions.parquet")
    if kind == "10x-hdf5":
        with h5py.File(directory / "filtered_feature_bc_matrix.h5", "w") as file:
            for name in ("data", "indices", "indptr"):
                file.create_dataset(f"matrix/{name}", data=getattr(counts, name), compression=1, shuffle=True)
            file["matrix/shape"], file["matrix/barcodes"] = counts.shape[::-1], np.array(spots, "S")
            file["matrix/features/id"] = np.array(genes, "S")
    elif kind == "matrix-market":
        scipy.io.mmwrite(directory / "matrix.mtx", counts.T)
        (directory / "barcodes.tsv").write_text("\n".join(spots))
        (directory / "features.tsv").write_text("\n".join(genes))
    elif kind == "gem":
        entries = counts.tocsc().tocoo()
        records = {"geneID": pd.Categorical.from_codes(entries.col, genes), "MIDCount": entries.data}
        records |= {"x": 50 * x[entries.row] + entries.col % 50, "y": 50 * y[entries.row] + entries.col % 47}
        pd.DataFrame(records).to_csv(directory / "chip.gem", sep="\t", index=False)
    elif kind == "outlines":
        ring = np.column_stack([function(np.linspace(0, 2 * np.pi, 21)) for function in (np.cos, np.sin)])
        shapes = ({"type": "Polygon", "coordinates": [(ring + cell).round(3).tolist()]} for cell in range(n_spots))
        features = [{"properties": {"cell_id": cell}, "geometry": shape} for cell, shape in enumerate(shapes)]
        (directory / "cells.geojson").write_text(json.dumps({"features": features}))
    elif kind == "seurat":
        vectors = {"indices": counts.indices, "indptr": counts.indptr, "data": counts.data, "x": x, "y": y}
        for name, vector in vectors.items():
            vector.astype(np.int32).tofile(directory / name)
        for name, lines in (("genes", genes), ("spots", spots)):
            (directory / name).write_text("\n".join(lines) + "\n")
        subprocess.run(["Rscript", "-"], input=SEURAT_SCRIPT, text=True, cwd=directory, check=True)
    elif kind in ("cosmx", "merscope"):
        keys = pd.DataFrame({"fov": y + 1, "cell_ID": x + 1} if kind == "cosmx" else {"cell": 10**18 + 1000 * y + x})
        names = ("exprMat_file", "metadata_file") if kind == "cosmx" else ("cell_by_gene", "cell_metadata")
        table = pd.concat([keys, pd.DataFrame(counts.astype(np.int8).toarray(), columns=genes)], axis=1)
        pyarrow.csv.write_csv(pyarrow.table(table), directory / f"{names[0]}.csv")
        keys.assign(center_x=x, center_y=y).to_csv(directory / f"{names[1]}.csv", index=False)
    elif kind == "xlsx":
        pd.DataFrame(counts.toarray().T, genes, spots).to_excel(directory / "counts.xlsx")
    elif n_genes == N_TABLE_GENES:
        table = pd.DataFrame(counts.astype(np.int8).toarray(), spots, genes)
        if kind == "parquet":
            table.to_parquet(directory / "counts.parquet")
        else:
            (table.T if kind.endswith("rows") else table).to_csv(directory / "counts.csv", chunksize=200)
    else:
        obs, var = pd.DataFrame({"cell_type": pd.Categorical(x % 40)}, spots), pd.DataFrame(index=genes)
        data = anndata.AnnData(counts.tocsc() if kind == "h5ad-csc" else counts, obs, var)
        data.obsm["spatial"] = np.column_stack([x, y])
        data.write_zarr(directory / "a.zarr") if kind == "zarr" else data.write_h5ad(directory / "a.h5ad")


def time_reader(kind, n_spots, directory):
    from spatialdeconv.config.inputs import ReferenceSource, SpotsSource
    from spatialdeconv.readers.coordinates import read_coordinates
    from spatialdeconv.readers.reference import read_reference
    from spatialdeconv.readers.slide import read_slide

    start = time.process_time()
    if kind == "reference":
        read_reference(ReferenceSource(path=directory), True)
    elif kind == "outlines":
        read_coordinates(directory / "cells.geojson")
    else:
        path = directory / "counts.xlsx" if kind == "xlsx" else directory
        assert sum(block.shape[0] for block in read_slide(SpotsSource(path=path), True).counts.iter_blocks()) == n_spots
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{kind:22}{n_spots:>10,}{seconds:8.2f} s{peak:7.0f} MB", flush=True)


def main():
    for kind in sys.argv[1:] or USUAL_SPOTS:
        for n_spots in (USUAL_SPOTS[kind], 10 * USUAL_SPOTS[kind]):
            with tempfile.TemporaryDirectory() as directory:
                for target in (
                    write_input,
                    time_reader,
                ):  # each in a fresh process, so that the peak is the reader's own
                    process = multiprocessing.get_context("spawn").Process(
                        None, target, args=(kind, n_spots, Path(directory))
                    )
                    process.start()
                    process.join()


if __name__ == "__main__":
    main()
