"""In-memory operations: containers and settings in, result objects out."""
