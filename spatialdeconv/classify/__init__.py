"""Posterior probabilities of the set of cell types in each cell-sized spot."""
