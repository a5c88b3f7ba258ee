"""The Trainer, its default step, and all that `fit` adds to a step."""
