"""Seurat and Bioconductor objects in .rds and .RData files, read without R."""
