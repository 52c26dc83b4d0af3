"""Regenerate the files in this directory from the seeded model in spatialdeconv/datasets/simulation.py."""

from pathlib import Path

from spatialdeconv.steps.init import write_sample_data

write_sample_data(Path(__file__).parent)
