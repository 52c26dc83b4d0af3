"""The HTML report, rendered from stored tables."""
