"""Every link and Python block of the README and the docs works. One page's blocks share a namespace and a folder."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import child_environment

ROOT = Path(__file__).parents[2]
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
    environment = child_environment() | {"UCX_TLS": "self,sm", "NCCL_SOCKET_IFNAME": "lo"}
    result = subprocess.run([sys.executable, file], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def test_links_lead_somewhere_and_the_readme_names_every_page():
    readme, pages, broken = ROOT / "README.md", sorted(ROOT.glob("docs/*.md")), []
    for page in [readme, *pages]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme.read_text()] == []
