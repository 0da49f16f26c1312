"""The layout of github.com/waldo-seg/waldo, as ``scripts/waldo/data_io.py`` there writes it."""

import shutil

import numpy as np
import pytest
import torch

from loaderlab.storage import DataSaver, WaldoDataset
from tests.storage.helpers import needs_posix, read, remove_item_files, snapshot, write
from tests.storage.test_dataset import MakesDirectory, unicode_forms

ITEMS = {
    "img_1.v2": {
        "img": np.arange(90, dtype=np.uint8).reshape(5, 6, 3),
        "mask": (np.arange(30).reshape(5, 6) % 3).astype(np.uint8),
        "object_class": np.array([0, 1, 1], np.int64),
    },
    # One colour, more than 256 objects, and classes that are floats, as in its DSB2018 recipe.
    "страница": {
        "img": np.arange(300).reshape(15, 20).astype(np.uint8),
        "mask": np.arange(300, dtype=np.uint16).reshape(15, 20),
        "object_class": np.array([0.0] + [1.0] * 299),
    },
}
IDS = "".join(f"{name}\n" for name in ITEMS)


@pytest.fixture
def data(tmp_path):
    for name, item in ITEMS.items():
        for field, array in item.items():
            (tmp_path / "train" / field).mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / "train" / field / f"{name}.{field}.npy", array)
    (tmp_path / "train/image_ids.txt").write_bytes(IDS.encode())
    return tmp_path / "train"


def assert_holds(dataset, fields=("img", "mask", "object_class")):
    samples = list(dataset)
    assert [sample.pop("name") for sample in samples] == list(ITEMS)
    expected = [{field: torch.tensor(item[field]) for field in fields} for item in ITEMS.values()]
    torch.testing.assert_close(samples, expected, rtol=0, atol=0)


def test_a_training_set_from_disk_and_from_the_cache(data):
    dataset = WaldoDataset(data, cache=True)
    assert_holds(dataset)
    remove_item_files(data)
    assert_holds(dataset)


def test_a_test_set_has_only_images(data):
    shutil.rmtree(data / "mask")
    shutil.rmtree(data / "object_class")
    assert_holds(WaldoDataset(data), ["img"])


def test_the_list_is_read_as_index_txt_is(data):
    for raw in unicode_forms("img_1.v2\r\n\r\n страница"):
        (data / "image_ids.txt").write_bytes(raw)
        assert_holds(WaldoDataset(data))
    for raw, complaint in [
        (IDS.encode("cp1251"), "line 2: this is not UTF-8"),
        (b"../img_1.v2\n", "line 1: .* not a plain file name"),
        (b"", "lists nothing"),
    ]:
        (data / "image_ids.txt").write_bytes(raw)
        with pytest.raises(ValueError, match=rf"image_ids\.txt,? {complaint}"):
            WaldoDataset(data)


def test_a_missing_file_is_named(data):
    (data / "mask/img_1.v2.mask.npy").unlink()
    with pytest.raises(FileNotFoundError, match=r"mask\.npy is missing, though image_ids\.txt"):
        WaldoDataset(data)[0]
    (data / "image_ids.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"needs both image_ids\.txt and"):
        WaldoDataset(data)


def test_never_unpickles(data):
    classes = np.array([MakesDirectory(data / "unpickled")])
    np.save(data / "object_class/img_1.v2.object_class.npy", classes, allow_pickle=True)
    with pytest.raises(ValueError, match=r"object_class\.npy holds pickled"):
        WaldoDataset(data)[0]
    assert not (data / "unpickled").exists()


@needs_posix
@pytest.mark.parametrize("path", ["img", "mask", "mask/img_1.v2.mask.npy"])
def test_links_may_not_lead_outside(data, path):
    (data / path).rename(data.with_name("outside"))
    (data / path).symlink_to(data.with_name("outside"))
    with pytest.raises(ValueError, match="is a link that leads out"):
        WaldoDataset(data)[0]


@pytest.mark.parametrize("option", [{}, {"overwrite": True}, {"append": True}], ids=str)
def test_a_saver_leaves_it_alone(data, option):
    before = snapshot(data)
    with pytest.raises(FileExistsError, match="Waldo project's own layout"):
        DataSaver(data, **option)
    assert snapshot(data) == before


def test_it_can_be_copied_with_a_saver(data, tmp_path):
    with DataSaver(tmp_path / "copy") as saver:
        for sample in WaldoDataset(data):
            saver.write_image(sample["name"], sample)
        saver.write_index()
    assert_holds(WaldoDataset(tmp_path / "copy"))


def test_index_txt_comes_first_and_its_saver_keeps_the_other_files(data, tmp_path):
    before = snapshot(data)
    write(tmp_path / "ours", {"img_1.v2": 1})
    shutil.copytree(tmp_path / "ours", data, dirs_exist_ok=True)
    assert read(data) == {"img_1.v2": 1}
    write(data, {"b": 2}, overwrite=True)
    assert read(data) == {"b": 2} and before.items() <= snapshot(data).items()
