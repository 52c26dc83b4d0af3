"""Shared compiled kernels."""
