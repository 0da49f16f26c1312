import re
import textwrap
from pathlib import Path

import torch

from loaderlab.collate import Collate, Keep
from loaderlab.storage import WaldoDataset

MANUAL = Path(__file__).parents[2] / "source" / "storing.rst"


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"code-block:: python\n((?:\n|   .*\n)+)", MANUAL.read_text("utf-8")):
        exec(textwrap.dedent(block), names)
    assert names["records"][7] == {"path": "7.jpg", "label": 7}
    assert torch.equal(names["dataset"][9]["img"], torch.from_numpy(names["item"]["img"]))
    labelled = WaldoDataset("pages")[10]
    batch = Collate({"object_class": Keep()})([labelled, labelled])
    assert [classes.tolist() for classes in batch["object_class"]] == [[0, 2], [0, 2]]
    lines = Path("pages/index.txt").read_text("utf-8").splitlines()
    assert all(f"       {line}\n" in MANUAL.read_text("utf-8") for line in lines[:2] + lines[-2:])
