"""``version2/`` is a stored sample. Never write it again: every release must open it."""

import shutil
from pathlib import Path

import pytest
import torch

from loaderlab.storage import DataSaver, WaldoDataset
from tests.storage.helpers import fields_of

SAMPLE = Path(__file__).with_name("version2")
IMAGE = torch.arange(36, dtype=torch.uint8).reshape(2, 6, 3)
MASK = (torch.arange(12).reshape(2, 6) % 3).to(torch.uint16)
ITEMS = {
    "with classes": {"img": IMAGE, "mask": MASK, "object_class": torch.tensor([0, 2, 1])},
    "no.mask": {"img": IMAGE + 1},
    "plain": {"img": IMAGE + 2, "mask": MASK},
    "страница": {
        "img": IMAGE[..., 0] / 4,
        "вес": torch.tensor(0.5, dtype=torch.float64),
        "no-boxes": torch.zeros(0, 4, dtype=torch.int32),
        "txt": torch.tensor([True, False]).reshape(1, 1, 2, 1),
    },
}


def save(directory):
    with DataSaver(directory) as saver:
        for name, item in ITEMS.items():
            saver.write_image(name, item)
        saver.write_index()


def test_the_stored_sample_opens():
    samples = list(WaldoDataset(SAMPLE))
    assert [sample.pop("name") for sample in samples] == list(ITEMS)
    torch.testing.assert_close(samples, list(ITEMS.values()), rtol=0, atol=0)


def test_the_writer_still_writes_version_2(tmp_path):
    save(tmp_path)
    written, stored = ({p.name: p.read_bytes() for p in d.iterdir()} for d in (tmp_path, SAMPLE))
    assert written == stored


def test_no_line_is_a_name_in_version_1():
    """So a reader of version 1 refuses the index, whichever lines an edit has kept."""
    lines = (SAMPLE / "index.txt").read_text("utf-8").splitlines()
    assert len(lines) == 5 and all("/" in line for line in lines)


@pytest.fixture
def index(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "data") / "index.txt"


def test_lines_may_be_moved_and_fields_removed(index):
    text = " plain\t/\timg  mask \r\nloaderlab/format 2\r\n\r\nwith classes  / object_class img"
    index.write_bytes(text.encode("utf-16"))
    expected = [("plain", ("img", "mask")), ("with classes", ("object_class", "img"))]
    assert list(fields_of(index.parent).items()) == expected


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("plain", "has no list of fields"),
        ("plain /", "has no list of fields"),
        ("plain / mask", "needs the field 'img'"),
        ("plain / img img", "same field name"),
        ("plain / img name", "cannot be a field"),
        ("plain / img /../../outside", "must consist of letters"),
        ("../plain / img", "not a plain file name"),
        ("no.mask / img mask", "already on line 2"),
    ],
)
def test_bad_line(index, line, complaint):
    index.write_text(f"loaderlab/format 2\nno.mask / img\n{line}\n")
    with pytest.raises(ValueError, match=rf"index\.txt, line 3: .*{complaint}"):
        WaldoDataset(index.parent)


def test_a_lost_mark_and_a_later_version_are_explained(index):
    index.write_text("plain / img mask\n")
    with pytest.raises(ValueError, match="put the line 'loaderlab/format 2'"):
        WaldoDataset(index.parent)
    index.write_text("loaderlab/format 3\nplain / img mask\n")
    for opener in (WaldoDataset, lambda directory: DataSaver(directory, append=True)):
        with pytest.raises(ValueError, match="Install a newer loaderlab"):
            opener(index.parent)


@pytest.mark.parametrize("file", ["with classes.mask", "with classes.object_class.npy"])
def test_a_lost_file_is_not_taken_for_an_item_without_that_field(index, file):
    index.with_name(file).unlink()
    with pytest.raises(FileNotFoundError, match=f"{file} is missing"):
        WaldoDataset(index.parent)[0]
