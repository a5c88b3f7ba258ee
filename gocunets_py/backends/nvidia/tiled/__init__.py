"""Our own tensor-core convolutions, which run the loops before and after them on the way."""
