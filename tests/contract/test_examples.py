"""Every example runs in its quick mode, where it checks its own result."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import child_environment

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted(path for path in ROOT.glob("examples/*.py") if not path.name.startswith("_"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example_runs(example, tmp_path):
    if example.name == "fine_tune.py" and not os.environ.get("GOCUNETS_TEST_HUB"):
        pytest.skip("downloads 47 MB; set GOCUNETS_TEST_HUB=1")
    is_test = example.name.startswith("test_")
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", example] if is_test else [example, "--quick"]
    environment = child_environment()
    result = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    assert result.stdout.strip(), "an example prints its result"
