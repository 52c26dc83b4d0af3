"""Literal types shared by the config and the CLI. Imports only `typing`, to keep `--help` fast."""

from typing import Literal

TableFormat = Literal["parquet", "tsv"]
ModelName = Literal["counts", "least-squares"]
LikelihoodName = Literal["counts", "gaussian"]
NeighborMethod = Literal["auto", "grid", "hex", "knn", "radius", "delaunay"]
LastStep = Literal["fit", "smooth", "residuals", "report"]
GeneAxis = Literal["rows", "columns"]
ExportTarget = Literal["h5ad", "loupe", "xenium", "seurat"]
PlotKind = Literal[
    "types", "dominant", "pies", "smoothing", "markers", "intervals", "mismatch", "calls", "niches", "regions",
    "composition",
]  # fmt: skip
