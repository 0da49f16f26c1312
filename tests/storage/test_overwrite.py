import os

import pytest

from loaderlab.storage import DataSaver, WaldoDataset
from tests.storage.helpers import add_one_in_place, item, needs_posix, read, snapshot, write


def test_never_unasked(tmp_path):
    write(tmp_path, {"a": 1})
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        DataSaver(tmp_path)
    with pytest.raises(TypeError, match="True or False"):
        DataSaver(tmp_path, overwrite="False")
    with pytest.raises(NotADirectoryError):
        DataSaver(tmp_path / "a.img", overwrite=True)
    assert snapshot(tmp_path) == before


def test_nor_an_unfinished_dataset(tmp_path):
    with DataSaver(tmp_path) as saver:
        saver.write_image("a", item(1))
        with pytest.raises(FileExistsError, match="unfinished"):
            DataSaver(tmp_path)
        saver.write_index()
    assert read(tmp_path) == {"a": 1}


def test_a_writer_that_wrote_nothing_is_not_in_the_way(tmp_path):
    with pytest.raises(KeyError), DataSaver(tmp_path):
        raise KeyError
    write(tmp_path, {"a": 1})
    assert sorted(os.listdir(tmp_path)) == ["a.img", "a.mask", "index.txt"]


def test_removes_the_old_items_and_nothing_else(tmp_path):
    write(tmp_path, {"a": 1, "b": 2, "unlisted": 3})
    (tmp_path / "index.txt").write_text("a\nb\n")
    (tmp_path / "unfinished-business").mkdir()
    for name in ("notes.txt", "disk.img", "b.json", "unfinished-business/a.img"):
        (tmp_path / name).write_text("mine")
    ours = {str(tmp_path / name) for name in ("a.img", "a.mask", "b.img", "b.mask", "index.txt")}
    others = {path: data for path, data in snapshot(tmp_path).items() if path not in ours}
    write(tmp_path, {"a": 4}, overwrite=True)
    assert read(tmp_path) == {"a": 4}
    assert others.items() <= snapshot(tmp_path).items()
    assert not (tmp_path / "b.img").exists() and not (tmp_path / "b.mask").exists()


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_stranger_with_an_items_name_is_safe(tmp_path, overwrite):
    (tmp_path / "disk.img").write_text("mine")
    with pytest.raises(FileExistsError, match=r"disk\.img"):
        write(tmp_path, {"a": 1, "disk": 2}, overwrite)
    write(tmp_path, {"b": 1}, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["b.img", "b.mask", "disk.img", "index.txt"]
    assert (tmp_path / "disk.img").read_text() == "mine"


def test_items_that_lost_their_index_are_replaced_only_when_asked(tmp_path):
    write(tmp_path, {"a": 1})
    (tmp_path / "index.txt").unlink()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(tmp_path, {"a": 2})
    write(tmp_path, {"a": 3}, overwrite=True)
    assert read(tmp_path) == {"a": 3}


def test_a_damaged_dataset_can_be_replaced_and_its_index_reaches_nothing_outside(tmp_path):
    write(tmp_path, {"outside": 9})
    write(tmp_path / "data", {"a": 1})
    (tmp_path / "data/a.img").write_bytes(b"junk")
    (tmp_path / "data/index.txt").write_bytes(b"../outside\n\xff\xfd\na\na\nmissing\n")
    write(tmp_path / "data", {"a": 2}, overwrite=True)
    assert read(tmp_path / "data") == {"a": 2}
    assert read(tmp_path) == {"outside": 9}


@needs_posix
def test_links_are_replaced_and_not_written_through(tmp_path):
    write(tmp_path / "source", {"a": 1, "b": 2})
    before = snapshot(tmp_path / "source")
    write(tmp_path / "data", {"a": 0, "b": 0})
    for name, link in [("a.img", os.symlink), ("b.img", os.symlink), ("a.mask", os.link)]:
        (tmp_path / "data" / name).unlink()
        link(tmp_path / "source" / name, tmp_path / "data" / name)
    (tmp_path / "data" / f"unfinished-{0:016}").symlink_to(tmp_path / "source")
    write(tmp_path / "data", {"a": 3}, overwrite=True)
    assert read(tmp_path / "data") == {"a": 3}
    assert snapshot(tmp_path / "source") == before


def test_the_old_dataset_outlasts_an_exception(tmp_path):
    write(tmp_path, {"a": 1, "b": 2})
    with pytest.raises(KeyboardInterrupt), DataSaver(tmp_path, overwrite=True) as saver:
        saver.write_image("a", item(3))
        raise KeyboardInterrupt
    assert read(tmp_path) == {"a": 1, "b": 2}


def test_a_dataset_can_be_rewritten_from_itself(tmp_path):
    write(tmp_path, {"a": 1, "b": 2})
    with DataSaver(tmp_path, overwrite=True) as saver:
        for sample in WaldoDataset(tmp_path, transform=add_one_in_place):
            saver.write_image(sample["name"], sample)
        saver.write_index()
    assert read(tmp_path) == {"a": 2, "b": 3}


@pytest.mark.parametrize("existing", [False, True])
def test_of_two_writers_the_older_stops(tmp_path, existing):
    if existing:
        write(tmp_path, {"a": 0})
    older = DataSaver(tmp_path, overwrite=True)
    older.write_image("a", item(1))
    with DataSaver(tmp_path, overwrite=True) as newer:
        newer.write_image("a", item(2))
        with pytest.raises(RuntimeError, match="newer DataSaver"):
            older.write_image("b", item(1))
        newer.write_index()
    with pytest.raises(RuntimeError, match="newer DataSaver"):
        older.write_index()
    assert read(tmp_path) == {"a": 2}
