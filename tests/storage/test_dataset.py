import os
import pickle
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from loaderlab.storage import DataSaver, WaldoDataset
from loaderlab.storage._index import parse_index
from loaderlab.storage._names import fault
from tests.storage.helpers import item, needs_posix, read, write

VALUES = {"page 1": 1, "ページ一": 2, "caf\u00e9": 3}
TEXT = "page 1\nページ一\ncaf\u00e9\n"


@pytest.fixture
def data(tmp_path):
    write(tmp_path / "data", VALUES)
    return tmp_path / "data"


def save(path, array, **options):
    with open(path, "wb") as file:
        np.lib.format.write_array(file, array, **options)


def test_indexing_and_loading(data):
    dataset = WaldoDataset(data)
    assert list(dataset[0]) == ["name", "img", "mask"]
    assert [dataset[i]["name"] for i in (np.int64(0), torch.tensor(1), -1)] == list(VALUES)
    for index in (3, -4):
        with pytest.raises(IndexError, match="3 items"):
            dataset[index]
    (batch,) = DataLoader(dataset, batch_size=3)
    assert batch["name"] == list(VALUES) and batch["img"].shape == (3, 3, 6, 7)
    assert list(WaldoDataset(data, transform=lambda sample: sample["name"])) == list(VALUES)


MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def unicode_forms(text):
    return [text.encode(), *(("\ufeff" + text).encode(encoding) for encoding in MARKED)]


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.strip(),
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\n \n" + TEXT.replace("\n", " \t\n\n\xa0\u3000"),
        TEXT.replace("\n", "\n\ufeff") + "\x1a",
    ],
    ids=["plain", "no-last-break", "windows", "cr", "blanks", "concatenated"],
)
def test_index_as_people_save_it(data, text):
    for raw in unicode_forms(text):
        (data / "index.txt").write_bytes(raw)
        assert list(read(data).items()) == list(VALUES.items())


ALPHABETS = ["01", "aZ_-.#$%&()+,;=@[]~!", "щиЖя1", "ページ一漢字", "éüñß", "میشود", "😀a"]
SHORT_NAMES = st.sampled_from(ALPHABETS).flatmap(lambda a: st.text(a, min_size=1, max_size=9))


@given(st.lists((SHORT_NAMES | st.text()).filter(lambda n: not fault(n)), max_size=3, unique=True))
@example([])
@example(["0"])
@example([".a2"])
@example(["coding=utf_16", "+AGE-"])
def test_a_short_index_is_never_taken_for_another_encoding(names):
    for ending in ("", "\n"):
        for raw in unicode_forms("\n".join(names) + ending):
            assert list(parse_index(raw, "index.txt")) == names


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("ü\n", "cp1252"),
        ("aц1\ncef\n", "cp1251"),
        ("ジ1一\n", "shift_jis"),
        ("页面一\n页面二\n", "gbk"),
    ],
    ids=ascii,
)
def test_legacy_encodings_are_refused(text, encoding):
    with pytest.raises(ValueError, match="save it as UTF-8"):
        parse_index(text.encode(encoding), "index.txt")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", [TEXT, TEXT.strip(), TEXT.replace("\n", "\r\n"), "a\n"], ids=ascii)
def test_utf_16_needs_no_byte_order_mark(text, encoding):
    assert parse_index(text.encode(encoding), "") == parse_index(text.encode(), "")


def test_index_may_be_reordered_shortened_and_respelled(data):
    (data / "index.txt").write_bytes("cafe\u0301\npage 1\n".encode())
    assert list(read(data).values()) == [3, 1]
    dataset = WaldoDataset(data, cache=True)
    first = dataset[0]["img"]
    (data / "caf\u00e9.img").unlink()
    assert torch.equal(dataset[0]["img"], first)


@pytest.mark.parametrize(
    ("raw", "complaint"),
    [
        (b"page 1\ncaf\xe9\n", "line 2: this is not UTF-8"),
        (TEXT.encode("utf-16")[:-1], "line 1: this is not UTF-8 text, and not UTF-16"),
        (b"page 1\n\npage 1\n", "line 3: 'page 1' is already on line 1"),
        (b"page 1\n../outside\n", "line 2: .* not a plain file name"),
        (b"/outside", "line 1: .* not a plain file name"),
        (b"..\\outside", "line 1: .* not a plain file name"),
        (b"page 1\n" + bytes(64), "line 2: .* is damaged"),
        (b"", "lists nothing"),
    ],
)
def test_bad_index(data, raw, complaint):
    (data / "index.txt").write_bytes(raw)
    with pytest.raises(ValueError, match=rf"index\.txt,? {complaint}"):
        WaldoDataset(data)


def test_no_dataset_there(data):
    with pytest.raises(FileNotFoundError, match="no directory"):
        WaldoDataset(data / "nowhere")
    with pytest.raises(FileNotFoundError, match=r"index\.txt is missing"):
        WaldoDataset(data.parent)
    with pytest.raises(NotADirectoryError, match="Give the directory"):
        WaldoDataset(data / "index.txt")


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("file", ["page 1.img", "page 1.mask"])
def test_missing_truncated_and_overlong_files_are_named(data, file, cache):
    whole = (data / file).read_bytes()
    for size in range(len(whole)):
        (data / file).write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"{file} is truncated"):
            WaldoDataset(data, cache=cache)[0]
    (data / file).write_bytes(whole + b"\0")
    with pytest.raises(ValueError, match=f"{file} is too long"):
        WaldoDataset(data, cache=cache)[0]
    (data / file).unlink()
    dataset = WaldoDataset(data, cache=cache)
    with pytest.raises(FileNotFoundError, match=f"{file} is missing"):
        dataset[0]
    assert dataset[1]["name"] == "ページ一"
    (data / file).write_bytes(whole)
    assert dataset[0]["name"] == "page 1"


@pytest.mark.parametrize(
    ("mask", "complaint"),
    [
        (np.zeros((6, 8)), r"has shape \(6, 8\): they differ"),
        (np.zeros(6), r"has shape \(6,\)"),
        (np.zeros((6, 7), "U1"), "has dtype"),
    ],
)
def test_mismatched_file(data, mask, complaint):
    save(data / "page 1.mask", mask)
    with pytest.raises(ValueError, match=f"page 1.mask {complaint}"):
        WaldoDataset(data)[0]


@pytest.mark.filterwarnings("ignore")
@given(st.integers(0, 127), st.integers(0, 255))
def test_a_damaged_header_is_named_or_harmless(position, byte):
    with tempfile.TemporaryDirectory() as directory:
        write(directory, {"a": 1})
        path = Path(directory, "a.mask")
        raw = bytearray(path.read_bytes())
        raw[position] = byte
        path.write_bytes(raw)
        try:
            assert read(directory) == {"a": 1}
        except ValueError as error:
            assert "a.mask" in str(error)


class MakesDirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_never_unpickles(data):
    witness = MakesDirectory(data / "unpickled")
    save(data / "page 1.img", np.full((6, 7), witness, object), allow_pickle=True)
    (data / "ページ一.img").write_bytes(pickle.dumps(witness))
    with pytest.raises(ValueError, match=r"page 1\.img holds pickled"):
        WaldoDataset(data)[0]
    with pytest.raises(ValueError, match=r"\.img is not in numpy's"):
        WaldoDataset(data)[1]
    assert not (data / "unpickled").exists()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_files_from_other_writers(data, version):
    image = np.asfortranarray(np.arange(126, dtype=">i2").reshape(3, 6, 7))
    save(data / "page 1.img", image, version=version)
    loaded = WaldoDataset(data)[0]["img"]
    assert loaded.dtype == torch.int16 and loaded.is_contiguous()
    assert loaded.tolist() == image.tolist()


@needs_posix
@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("file", ["page 1.img", "index.txt"])
def test_links_may_not_lead_outside(data, file, cache):
    outside = data.with_name("data-2")  # Its path begins with that of the dataset.
    outside.mkdir()
    (data / file).rename(outside / file)
    (data / file).symlink_to(outside / file)
    with pytest.raises(ValueError, match=f"{re.escape(file)} is a link that leads out"):
        WaldoDataset(data, cache=cache)[0]


@needs_posix
def test_links_inside_and_to_the_directory_are_followed(data):
    (data / "page 1.img").rename(data / "blob")
    (data / "page 1.img").symlink_to("blob")
    data.with_name("link").symlink_to(data)
    assert read(data.with_name("link")) == VALUES


@needs_posix
@pytest.mark.parametrize("make", ["mkfifo", "mkdir"])
def test_not_a_regular_file(data, make):
    (data / "page 1.img").unlink()
    getattr(os, make)(data / "page 1.img")
    with pytest.raises(ValueError, match=r"page 1\.img is not a regular file"):
        WaldoDataset(data)[0]


@pytest.mark.parametrize(
    "option",
    [
        {"cache": "False"},
        {"cache": 2**20},
        {"transform": [abs]},
        {"cache_limit": "1GB"},
        {"cache_limit": -1},
        {"cache_limit": float("nan")},
    ],
)
def test_bad_option(data, option):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(option))} must be"):
        WaldoDataset(data, **option)


def test_a_tensor_holds_only_its_own_array(tmp_path):
    """Otherwise a worker would send the surplus along with every sample."""
    with DataSaver(tmp_path) as saver:
        saver.write_image("a", item(1))
        saver.write_index()
    image = WaldoDataset(tmp_path, cache=True)[0]["img"]
    assert image.untyped_storage().nbytes() == image.numel()
