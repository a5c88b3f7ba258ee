"""Which values are stored, and the loops that make them."""
