"""Figures about a network's answers, for a Trainer's `metrics`."""
