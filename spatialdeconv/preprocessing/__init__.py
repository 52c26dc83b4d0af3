"""Validation and alignment of inputs, without file access."""
