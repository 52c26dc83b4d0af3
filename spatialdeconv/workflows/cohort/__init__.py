"""Runs over several samples."""
