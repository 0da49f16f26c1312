import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaderlab.storage import DataSaver
from tests.storage.helpers import WITH_CLASSES, item, read, snapshot, write


def contents(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@given(st.lists(st.lists(st.sampled_from([("img", "mask"), ("img",), WITH_CLASSES]), max_size=2)))
def test_appending_in_parts_gives_the_same_bytes_as_writing_at_once(parts):
    with tempfile.TemporaryDirectory() as in_parts, tempfile.TemporaryDirectory() as at_once:
        with DataSaver(at_once) as whole:
            for number, part in enumerate([*parts[:3], []]):
                with DataSaver(in_parts, append=True) as saver:
                    for i, fields in enumerate(part):
                        for each in (saver, whole):
                            each.write_image(f"{number}-{i}", item(number + i, fields=fields))
                    saver.write_index()
            whole.write_index()
        assert contents(in_parts) == contents(at_once)


def test_old_items_are_not_touched_and_new_ones_wait_for_the_index(tmp_path):
    def identities():
        return [(s.st_ino, s.st_mtime_ns) for s in map(os.stat, sorted(tmp_path.glob("a.*")))]

    write(tmp_path, {"a": 1})
    before = identities()
    with DataSaver(tmp_path, append=True) as saver:
        saver.write_image("b", item(2))
        assert read(tmp_path) == {"a": 1}
        saver.write_index()
    assert (tmp_path / "index.txt").read_bytes() == b"a\nb\n"
    assert len(before) == 2 and identities() == before


def test_no_old_item_is_replaced(tmp_path):
    write(tmp_path, {"a": 1, "unlisted": 2})
    (tmp_path / "index.txt").write_text("a\n")
    before = snapshot(tmp_path)
    with DataSaver(tmp_path, append=True) as saver:
        for name in ("a", "A"):
            with pytest.raises(ValueError, match="already been written"):
                saver.write_image(name, item(3))
        with pytest.raises(FileExistsError, match="Move it away"):
            saver.write_image("unlisted", item(3))
        saver.write_index()
    del before[str(tmp_path / "index.txt")]
    assert before.items() <= snapshot(tmp_path).items() and read(tmp_path) == {"a": 1}


def test_an_edit_during_the_append_is_kept(tmp_path):
    write(tmp_path, {"a": 1, "b": 2, "c": 3})
    with DataSaver(tmp_path, append=True) as saver:
        saver.write_image("d", item(4))
        (tmp_path / "index.txt").write_bytes("c\r\na".encode("utf-16"))
        saver.write_index()
    assert (tmp_path / "index.txt").read_bytes() == b"c\na\nd\n"


def test_what_cannot_be_appended_to_is_left_as_it_is(tmp_path):
    write(tmp_path / "damaged", {"a": 1})
    (tmp_path / "damaged/index.txt").write_bytes(b"a\ncaf\xe9\n")
    with pytest.raises(ValueError):
        write(tmp_path / "unfinished", {"a": 1, "": 2})
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match="line 2"):
        DataSaver(tmp_path / "damaged", append=True)
    with pytest.raises(FileExistsError, match="unfinished"):
        DataSaver(tmp_path / "unfinished", append=True)
    with pytest.raises(ValueError, match="not both"):
        DataSaver(tmp_path, overwrite=True, append=True)
    with pytest.raises(TypeError, match="append must be True or False"):
        DataSaver(tmp_path, append="False")
    after = snapshot(tmp_path)
    assert {
        p: data for p, data in before.items() if not p.endswith(".lock")
    }.items() <= after.items()
    assert {path for path in after.keys() - before.keys() if not path.endswith(".lock")} == set()


def test_of_two_appends_the_older_gets_an_error(tmp_path):
    write(tmp_path, {"a": 1})
    older = DataSaver(tmp_path, append=True)
    older.write_image("b", item(2))
    write(tmp_path, {"c": 3}, append=True)
    with pytest.raises(RuntimeError, match="newer DataSaver"):
        older.write_index()
    assert read(tmp_path) == {"a": 1, "c": 3} and len(os.listdir(tmp_path)) == 5
