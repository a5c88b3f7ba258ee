"""Symbolic values and the primitive operations, each with its shape rule, its definition and its gradient."""

from . import operators  # noqa: F401
