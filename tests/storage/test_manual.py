import re
import textwrap
from pathlib import Path

import torch

MANUAL = Path(__file__).parents[2] / "source" / "storing.rst"


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"code-block:: python\n((?:\n|   .*\n)+)", MANUAL.read_text("utf-8")):
        exec(textwrap.dedent(block), names)
    assert names["records"][7] == {"path": "7.jpg", "label": 7}
    assert torch.equal(names["dataset"][9]["img"], torch.from_numpy(names["image"]))
