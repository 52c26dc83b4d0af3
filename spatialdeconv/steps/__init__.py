"""One module per command: read the inputs, call `analysis`, write the result."""
