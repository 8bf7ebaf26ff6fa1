import difflib
import re
from pathlib import Path

from tests.public_surface import COMMAND, MODULES, PIN, pinned_names, surface

DOCS = Path(__file__).parent.parent / "docs"


def test_the_public_surface_is_the_pinned_one():
    changes = difflib.unified_diff(PIN.read_text().splitlines(), surface().splitlines(), n=0)
    changed = "\n".join(line for line in list(changes)[2:] if not line.startswith("@@"))
    assert not changed, (
        f"{changed}\nA line with - is a promise that users rely on: keep it working. "
        f"To promise the lines with +, run: {COMMAND}"
    )


def test_the_reference_lists_exactly_the_pinned_names_of_each_module():
    listed = {}
    for section in re.split(r"^## ", (DOCS / "reference.md").read_text(), flags=re.MULTILINE)[1:]:
        first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
        listed[section.partition("\n")[0].strip("`")] = set(re.findall(r"`(\w+)", first_cells))
    assert list(listed) == MODULES
    assert listed == pinned_names()


def test_the_command_line_page_lists_every_command():
    commands = set(re.findall(r"^blackboard ([a-z]+)", PIN.read_text(), re.MULTILINE))
    table = (DOCS / "command-line.md").read_text().partition("## Commands")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `([a-z]+)", table, re.MULTILINE)) == commands
