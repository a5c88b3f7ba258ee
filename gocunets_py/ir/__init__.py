"""Symbolic values and the primitive operations, each with its shape rule, its definition and its gradient."""
