import re
import textwrap
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "source" / "collating.rst"


def blocks(language):
    found = re.findall(rf"code-block:: {language}\n((?:\n|   .*\n)+)", MANUAL.read_text("utf-8"))
    return [textwrap.dedent(block).strip() for block in found]


def test_the_examples_run_and_print_what_the_page_shows(capsys):
    names = {}
    for block in blocks("python"):
        exec(block, names)
    assert [capsys.readouterr().out.strip()] == blocks("text")
