"""Checks of the AMD backend that need no GPU. `make test-amd` installs what they need, and runs them."""

from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "build" / "amd"  # see install.py
KERNELS = FOLDER / "kernels"  # each source that the suite has generated
