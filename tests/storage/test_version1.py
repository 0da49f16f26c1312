"""``version1/`` was written by release 0.1.0. Never write it again: every release must open it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from loaderlab.storage import DataSaver, WaldoDataset

SAMPLE = Path(__file__).with_name("version1")
ITEMS = {
    "channels first": {
        "img": torch.arange(60, dtype=torch.uint8).reshape(3, 4, 5),
        "mask": torch.arange(20).reshape(4, 5) - 10,
    },
    "channels.last": {
        "img": torch.arange(36, dtype=torch.float32).reshape(2, 6, 3) / 8,
        "mask": torch.arange(12).reshape(2, 6) % 3 == 0,
    },
    "страница": {
        "img": torch.tensor([[0, 1], [256, 65535]], dtype=torch.uint16),
        "mask": torch.tensor([[[0.5, 1], [0, -2]]], dtype=torch.float16),
    },
}


def test_the_stored_sample_opens():
    samples = list(WaldoDataset(SAMPLE))
    assert [sample.pop("name") for sample in samples] == list(ITEMS)
    torch.testing.assert_close(samples, list(ITEMS.values()), rtol=0, atol=0)


def test_the_writer_still_writes_version_1(tmp_path):
    with DataSaver(tmp_path) as saver:
        for name, item in ITEMS.items():
            saver.write_image(name, item)
        saver.write_index()
    written, stored = ({p.name: p.read_bytes() for p in d.iterdir()} for d in (tmp_path, SAMPLE))
    assert written == stored


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere file names ignore the locale")
def test_a_locale_that_cannot_spell_a_name_gets_the_fix():
    env = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    code = "from loaderlab.storage import WaldoDataset; WaldoDataset('version1')"
    command, folder = [sys.executable, "-c", code], os.path.dirname(__file__)
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert "index.txt, line" in done.stderr and "PYTHONUTF8=1" in done.stderr
