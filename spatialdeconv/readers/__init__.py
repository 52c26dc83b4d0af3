"""Conversion of user files to containers."""
