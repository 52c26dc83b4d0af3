"""Containers and name handling."""
