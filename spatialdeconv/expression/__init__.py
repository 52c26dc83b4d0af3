"""Expression within each cell type, and its differences between groups of spots."""
