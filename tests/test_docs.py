"""Runs every Python block of the README and the manual, each page in a folder of its own.

A block is a whole program, and a `text` block straight after it is its exact output. A block
that defines tests is run by pytest. A block whose first line is a comment such as `# rules.py` is
saved under that name for the blocks that follow, and so is a YAML block.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(
    r"^```(?P<language>python|yaml)\n(?P<code>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```)?",
    re.MULTILINE | re.DOTALL,
)
FILE_NAME = re.compile(r"# (\w+\.\w+)\n")


def run(folder, *arguments):
    done = subprocess.run(
        [sys.executable, "-W", "error", *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_code_on_a_page_runs_and_prints_what_the_page_shows(page, tmp_path):
    for number, block in enumerate(BLOCK.finditer(page.read_text())):
        named = FILE_NAME.match(block["code"])
        path = tmp_path / (named[1] if named else f"block_{number}.py")
        path.write_text(block["code"])
        if block["language"] != "python":
            continue
        if re.search(r"^(async def test_|def test_|class Test)", block["code"], re.MULTILINE):
            scope = "asyncio_default_fixture_loop_scope=function"
            run(tmp_path, "-m", "pytest", "-q", "-o", scope, "-p", "no:schemathesis", path.name)
        else:
            printed = run(tmp_path, path.name)
            assert block["output"] in (None, printed), printed


def test_the_quickstart_can_be_run_twice(tmp_path):
    block = BLOCK.search((ROOT / "README.md").read_text())
    run(tmp_path, "-c", block["code"])
    assert run(tmp_path, "-c", block["code"]) == block["output"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = target.partition("#")
        linked = page.parent / name if name else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, target
