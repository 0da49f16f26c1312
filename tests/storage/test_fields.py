"""Items with further fields, or with no mask."""

import os
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from loaderlab.storage import DataSaver, WaldoDataset
from tests.storage.helpers import (
    LONG_NAME,
    WITH_CLASSES,
    fields_of,
    item,
    read,
    remove_item_files,
    snapshot,
    write,
)
from tests.storage.test_saver import DTYPES

ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3))
FURTHER = st.dictionaries(st.sampled_from(["object_class", "boxes", "вес"]), ARRAYS)


@given(st.lists(st.tuples(st.booleans(), FURTHER), min_size=1, max_size=3))
def test_each_items_own_fields_come_back_from_disk_and_from_the_cache(drawn):
    items = [item(1, fields=["img", "mask"][: 1 + mask]) | further for mask, further in drawn]
    with tempfile.TemporaryDirectory() as directory:
        with DataSaver(directory) as saver:
            for i, written in enumerate(items):
                saver.write_image(str(i), written)
            saver.write_index()
        dataset = WaldoDataset(directory, cache=True)
        from_disk = list(dataset)
        remove_item_files(directory)
        for sample, written in zip([*from_disk, *dataset], items * 2, strict=True):
            assert list(sample) == ["name", *written]
            for field, array in written.items():
                loaded, native = sample[field].numpy(), array.astype(array.dtype.newbyteorder("="))
                assert (loaded.shape, loaded.dtype) == (native.shape, native.dtype)
                assert loaded.tobytes() == native.tobytes()


def test_lists_and_numbers(tmp_path):
    with DataSaver(tmp_path) as saver:
        saver.write_image("a", {"object_class": [0, 2], "label": 3, "hard": True, **item(1)})
        saver.write_index()
    sample = WaldoDataset(tmp_path)[0]
    assert list(sample) == ["name", "img", "mask", "object_class", "label", "hard"]
    assert [sample[field].tolist() for field in list(sample)[3:]] == [[0, 2], 3, True]
    assert sample["hard"].dtype == torch.bool


TRICKY = ["txt", "npy", "img", "IMG", "a.b", "b", "B", "é", "e\u0301", "..", "a b", "name"]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["a", "a.a", "a.b", "a.img", "index", "names", LONG_NAME[:245]]),
            st.lists(st.sampled_from(TRICKY) | st.text(), max_size=3, unique=True),
        ),
        max_size=4,
    )
)
@example([("index", ["txt"]), ("names", ["txt"]), ("a", ["a.b"]), ("a.a", ["b"])])
def test_a_field_name_is_refused_or_comes_back_with_a_file_of_its_own(drawn):
    with tempfile.TemporaryDirectory() as root:
        directory, accepted = os.path.join(root, "data"), {}
        with DataSaver(directory) as saver:
            for name, further in drawn:
                written = item(len(accepted), fields=["img", *further])
                try:
                    saver.write_image(name, written)
                except ValueError:
                    continue
                accepted[name] = tuple(field for field in written if field != "name")
            saver.write_index()
        assert fields_of(directory) == {
            name: tuple(sorted(fields, key=lambda field: field not in ("img", "mask")))
            for name, fields in accepted.items()
        }
        assert list(read(directory).values()) == list(range(len(accepted)))
        assert len(os.listdir(directory)) == 1 + sum(map(len, accepted.values()))
        assert os.listdir(root) == ["data"]


@pytest.mark.parametrize(
    ("further", "error", "complaint"),
    [
        *[
            ({field: 1}, ValueError, "must consist of letters")
            for field in ["", "a b", "a.b", "../a", "a\\b", "a:b", "a\n", "\udc80"]
        ],
        ({"depth": 1, "Depth": 2}, ValueError, "same field name"),
        ({"é" * 125: 1}, ValueError, "longer than 255 bytes"),
        ({"text": "a cat"}, TypeError, "The 'text' of 'a'"),
        ({"polygons": [[1, 2], [3]]}, TypeError, "The 'polygons' of 'a'"),
        ({"meta": {"id": 1}}, TypeError, "The 'meta' of 'a'"),
        ({"mask": None}, TypeError, "leave the key out"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_field(tmp_path, further, error, complaint):
    with DataSaver(tmp_path) as saver:
        with pytest.raises(error, match=complaint):
            saver.write_image("a", item(1) | further)
        saver.write_image("a", item(2))
        saver.write_index()
    assert (tmp_path / "index.txt").read_bytes() == b"a\n"
    assert sorted(os.listdir(tmp_path)) == ["a.img", "a.mask", "index.txt"]


def test_overwriting_removes_the_old_fields_and_no_other_array(tmp_path):
    write(tmp_path, {"a": 1, "b": 2}, fields=WITH_CLASSES)
    np.save(tmp_path / "a.prediction.npy", np.ones(2))
    write(tmp_path, {"a": 3}, overwrite=True, fields=["img"])
    assert fields_of(tmp_path) == {"a": ("img",)}
    assert sorted(os.listdir(tmp_path)) == ["a.img", "a.prediction.npy", "index.txt"]


def test_a_file_with_a_fields_name_is_safe(tmp_path):
    (tmp_path / "a.object_class.npy").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match=r"a\.object_class\.npy"):
        write(tmp_path, {"a": 1}, overwrite=True, fields=WITH_CLASSES)
    assert before.items() <= snapshot(tmp_path).items()


def test_an_emptied_index_is_noticed_without_masks_too(tmp_path):
    write(tmp_path, {"a": 1}, fields=["img"])
    (tmp_path / "index.txt").write_bytes(b"")
    with pytest.raises(ValueError, match="lists nothing"):
        WaldoDataset(tmp_path)
