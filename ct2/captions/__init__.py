"""Caption normalization, object-color pairs, and caption file formats."""
