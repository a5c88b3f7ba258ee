"""Every Python block of the README and the docs runs. The blocks of one page share a namespace and a folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]


def script(text):
    """The blocks, each on its own lines of the page, so that a traceback's numbers are the page's."""
    code = ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


def test_blocks_keep_their_line_numbers():
    assert (
        script("# A\n```python\na = 1\n```\n```sh\nls\n```\n```python\nb = 2\n```\n") == "\n\na = 1\n\n\n\n\n\nb = 2\n"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path):
    file = tmp_path / f"{page.name}.py"
    file.write_text(script(page.read_text()))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, file], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
