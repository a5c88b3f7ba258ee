"""Layers joined into a graph: running it, describing it, saving it."""
