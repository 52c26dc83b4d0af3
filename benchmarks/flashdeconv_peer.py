"""Run FlashDeconv at its defaults. The arguments are the slide, the reference and the output Parquet file."""

import sys

import anndata
import flashdeconv

spots_path, reference_path, output_path = sys.argv[1:]
slide = anndata.read_h5ad(spots_path)
flashdeconv.tl.deconvolve(slide, anndata.read_h5ad(reference_path), cell_type_key="cell_type")
slide.obsm["flashdeconv"].rename_axis("spot").reset_index().to_parquet(output_path)
