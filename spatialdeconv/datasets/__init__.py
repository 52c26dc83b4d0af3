"""Simulated example data."""
