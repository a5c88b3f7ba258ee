"""Launches, their streams, and their places in the arena."""
