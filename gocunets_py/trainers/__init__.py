"""Training: the Trainer, losses, optimizers and schedules."""
