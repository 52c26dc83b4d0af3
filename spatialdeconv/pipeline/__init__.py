"""Caching, provenance and executors that all steps share."""
