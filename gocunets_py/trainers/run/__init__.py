"""One call of `fit`: its epochs, its folder and its checkpoints."""
