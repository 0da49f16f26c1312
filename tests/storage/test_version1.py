"""``version1/`` was written by release 0.1.0. Never write it again: every release must open it."""

from pathlib import Path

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
