"""Sensitivity statistics."""
