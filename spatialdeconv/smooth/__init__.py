"""MAP estimation under the spatial prior."""
