"""Spatial neighbor graphs: neighbor search, edge weights and summary statistics."""
