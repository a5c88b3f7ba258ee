"""The Handler, and the backends that it dispatches to."""
