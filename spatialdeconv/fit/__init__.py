"""Per-spot estimation."""
