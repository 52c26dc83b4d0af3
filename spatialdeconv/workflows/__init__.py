"""Compositions of steps: `run`, `check` and cohorts."""
