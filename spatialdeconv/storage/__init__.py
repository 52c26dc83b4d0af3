"""The result directory format."""
