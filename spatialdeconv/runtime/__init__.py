"""Threads, progress, signals, warnings and timings."""
