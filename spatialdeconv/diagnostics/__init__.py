"""Residual statistics, and identifiability of the reference profiles."""
