"""From Python code on symbolic values to plans that run."""
