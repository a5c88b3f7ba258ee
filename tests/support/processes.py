"""For tests that start Python again."""

import os
from pathlib import Path


def child_environment():
    """The child finds this checkout first, and from any folder whatever else this process finds."""
    inherited = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *inherited])}
