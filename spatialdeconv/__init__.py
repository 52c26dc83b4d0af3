"""Cell-type proportions for spatial transcriptomics. The Python interface is `spatialdeconv.api`."""

__version__ = "0.1.0"
