"""Statistics of composition: differences between groups, co-location of types, and niches."""
