import gc
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from loaderlab.storage import DataSaver, WaldoDataset
from tests.storage.helpers import (
    LONG_NAME,
    in_forked_child,
    item,
    needs_fork,
    needs_posix,
    read,
    snapshot,
    write,
)

DTYPES = st.one_of(
    arrays.boolean_dtypes(),
    arrays.integer_dtypes(),
    arrays.unsigned_integer_dtypes(),
    arrays.floating_dtypes(),
    arrays.complex_number_dtypes(),
)


@st.composite
def pairs(draw):
    height, width = draw(st.integers(0, 7)), draw(st.integers(0, 7))
    pair = {}
    for key in ("img", "mask"):
        channels = draw(st.integers(1, 4))
        shapes = [(height, width), (channels, height, width), (height, width, channels)]
        array = draw(arrays.arrays(DTYPES, st.sampled_from(shapes)))
        pair[key] = draw(st.sampled_from([array, array[::-1], np.asfortranarray(array)]))
    return pair


@given(pairs(), st.booleans())
def test_any_array_comes_back_as_written(pair, cache):
    with tempfile.TemporaryDirectory() as directory:
        with DataSaver(directory) as saver:
            saver.write_image("x", pair)
            saver.write_index()
        dataset = WaldoDataset(directory, cache=cache)
        for key, array in pair.items():
            native = array.astype(array.dtype.newbyteorder("="))
            by_numpy = np.load(os.path.join(directory, f"x.{key}"))
            for loaded in (by_numpy, dataset[0][key].numpy(), dataset[0][key].numpy()):
                assert (loaded.shape, loaded.dtype) == (native.shape, native.dtype)
                assert loaded.tobytes() == native.tobytes()


@given(
    st.lists(st.text() | st.text(" .aA\u00e9e\u0301\ufeff\u200b\r\n\xa0", max_size=3), max_size=6)
)
@example(
    ["страница 1", "ページ", "a.img", "a", ".hidden", "dot.", "#1", "-x", "index.txt", "names"]
)
def test_a_name_is_refused_or_comes_back_exactly(names):
    with tempfile.TemporaryDirectory() as directory, DataSaver(directory) as saver:
        accepted = []
        for name in names:
            try:
                saver.write_image(name, item(len(accepted)))
            except ValueError:
                continue
            accepted.append(name)
        saver.write_index()
        assert list(read(directory).items()) == [(name, i) for i, name in enumerate(accepted)]
        assert len(os.listdir(directory)) == 2 * len(accepted) + 1


def test_unusual_but_plain_names_are_accepted(tmp_path):
    names = ["страница 1", "می\u200cشود", "a.img", "a", ".x", "x.", "#1", "console", LONG_NAME]
    write(tmp_path, dict.fromkeys(names, 1))
    assert list(read(tmp_path)) == names


@pytest.fixture
def saver(tmp_path):
    """A saver with one item, which the test must leave as the only one."""
    with DataSaver(tmp_path / "data") as saver:
        saver.write_image("Caf\u00e9", item(1))
        before = snapshot(tmp_path)
        yield saver
        assert snapshot(tmp_path) == before
        saver.write_index()
    assert read(tmp_path / "data") == {"Caf\u00e9": 1}


@pytest.mark.parametrize(
    "name",
    [
        *["", ".", "..", "../x", "/x", "a/b", "a\\b", "C:x", "a?", "a\0", "a\nb", "a\rb", "a\x85b"],
        *["a\u2028b", " a", "a ", "a\xa0", "\ufeffa", "a\u200b", "\udc80", "é" * 126],
        *["CON", "nul.tar", "Com1", "aux .x"],
    ],
    ids=ascii,
)
def test_name_that_is_not_plain(saver, name):
    with pytest.raises(ValueError, match="not a plain file name"):
        saver.write_image(name, item(2))


@pytest.mark.parametrize("name", ["Caf\u00e9", "CAF\u00c9", "Cafe\u0301", "cafE\u0301"], ids=ascii)
def test_repeated_name(saver, name):
    with pytest.raises(ValueError, match="already been written"):
        saver.write_image(name, item(2))


def test_name_that_is_not_a_string(saver):
    with pytest.raises(TypeError, match="must be a str"):
        saver.write_image(7, item(2))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ((3, 40, 52), (40, 51)),
        ((3, 40, 52), (52, 40)),
        ((3, 40, 52), (3, 40)),  # image[:, :, 0] of a channel-first image
        ((40, 52, 3), (52, 3)),  # image[0] of a channel-last one
        ((3, 40, 52), (3, 40, 51)),
        ((40, 52, 3), (41, 52, 1)),
        ((40, 52), (40, 53)),
    ],
)
def test_different_height_or_width(saver, image, mask):
    with pytest.raises(ValueError, match="same height and width"):
        saver.write_image("x", {"img": np.zeros(image), "mask": np.zeros(mask)})


@pytest.mark.parametrize("image", [(200, 3, 3), (3, 3, 200), (13, 20, 30), (20, 30, 13)])
def test_many_channels_first_or_last(tmp_path, image):
    mask = (3, 3) if 200 in image else (20, 30)
    with DataSaver(tmp_path) as saver:
        saver.write_image("x", {"img": np.zeros(image), "mask": np.zeros(mask)})
        saver.write_index()
    assert WaldoDataset(tmp_path)[0]["img"].shape == image


@pytest.mark.parametrize(
    "mask",
    [
        *[np.zeros((6, 7), dtype) for dtype in (object, "U1", "M8[s]", "u1,u1")],
        np.ma.zeros((6, 7)),
        torch.zeros(6, 7, dtype=torch.bfloat16),
        torch.zeros(6, 7).to_sparse(),
        None,
        "mask.png",
        [[1, 2], [3]],
    ],
)
def test_value_that_the_format_cannot_hold(saver, mask):
    with pytest.raises(TypeError, match="The 'mask' of 'x'"):
        saver.write_image("x", {**item(2), "mask": mask})


def test_wrong_structure(saver):
    with pytest.raises(TypeError, match="is a tuple"):
        saver.write_image("x", tuple(item(2).values()))
    for wrong in ({"mask": item(2)["mask"]}, {"image": item(2)["img"]}, {**item(2), 0: 3}):
        with pytest.raises(ValueError, match="has the keys"):
            saver.write_image("x", wrong)
    with pytest.raises(ValueError, match=r"has shape \(1, 3, 6, 7\)"):
        saver.write_image("x", {**item(2), "img": np.zeros((1, 3, 6, 7))})


def test_tensors_and_pillow_images(tmp_path):
    image = torch.rand(7, 6, 3, requires_grad=True).permute(2, 1, 0)
    with DataSaver(tmp_path) as saver:
        saver.write_image("x", {"img": image, "mask": Image.new("1", (7, 6), 1)})
        saver.write_index()
    sample = WaldoDataset(tmp_path)[0]
    assert torch.equal(sample["img"], image)
    assert sample["mask"].view(torch.uint8).sum() == 42


def test_nothing_after_the_index(tmp_path):
    with DataSaver(tmp_path) as saver:
        saver.write_image("a", item(1))
        saver.write_index()
        before = snapshot(tmp_path)
        with pytest.raises(RuntimeError, match="after write_index"):
            saver.write_image("b", item(2))
        with pytest.raises(RuntimeError, match="once"):
            saver.write_index()
    assert snapshot(tmp_path) == before


def test_no_items(tmp_path):
    write(tmp_path, {})
    assert len(WaldoDataset(tmp_path, cache=True)) == 0


def test_forgotten_index_raises_and_can_be_made_good(tmp_path):
    with pytest.raises(RuntimeError, match="was not called"), DataSaver(tmp_path) as saver:
        saver.write_image("a", item(1))
    with pytest.raises(FileNotFoundError, match="stopped before write_index"):
        WaldoDataset(tmp_path)
    saver.write_index()
    assert read(tmp_path) == {"a": 1}


def test_forgotten_index_warns_when_dropped(tmp_path):
    saver = DataSaver(tmp_path)
    with pytest.warns(UserWarning, match="was not called"):
        del saver


def test_forgotten_index_warns_at_exit_under_the_default_filters(tmp_path):
    code = "import sys; from loaderlab.storage import DataSaver; saver = DataSaver(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert "write_index() was not called" in done.stderr


def test_an_exception_in_the_block_is_the_only_complaint(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        with pytest.raises(KeyError), DataSaver(tmp_path) as saver:
            saver.write_image("a", item(1))
            raise KeyError
        del saver
        gc.collect()
    assert not [each for each in caught if str(tmp_path) in str(each.message)]
    assert not (tmp_path / "index.txt").exists()
    assert np.array_equal(np.load(tmp_path / "a.img"), item(1)["img"])


def test_threads_may_share_a_saver(tmp_path):
    with DataSaver(tmp_path) as saver:
        with ThreadPoolExecutor(4) as pool:
            jobs = [pool.submit(saver.write_image, str(i // 2), item(i // 2)) for i in range(100)]
        saver.write_index()
    assert sum(isinstance(job.exception(), ValueError) for job in jobs) == 50
    assert read(tmp_path) == {str(i): i for i in range(50)}


@needs_fork
def test_processes_may_not(saver):
    def child():
        with pytest.raises(RuntimeError, match="only in the process that made it"):
            saver.write_image("x", item(2))

    assert in_forked_child(child) == 0
    with pytest.raises(TypeError, match="only in the process that made it"):
        pickle.dumps(saver)


def test_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with DataSaver("a/b") as saver:
        os.chdir("a")
        saver.write_image("x", item(1))
        saver.write_index()
    dataset = WaldoDataset("b")
    os.chdir("b")
    assert dataset[0]["name"] == "x"


@needs_posix
def test_files_get_the_usual_permissions(tmp_path):
    write(tmp_path, {"a": 1})
    (tmp_path / "usual").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
