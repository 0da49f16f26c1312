"""That an item comes from the cache is shown by reading it after its files are gone."""

import copy
import os
import pickle
import shutil
import signal
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from loaderlab.storage import DataSaver, WaldoDataset
from loaderlab.storage._cache import SlotCache
from tests.storage.helpers import (
    ITEM_BYTES,
    METHODS,
    WITH_CLASSES,
    add_one_in_place,
    context,
    in_forked_child,
    item,
    needs_fork,
    remove_item_files,
    run_with_small_tmpfs,
    values_of,
    write,
)

VALUES = {f"item{i}": i for i in range(8)}
PLUS_ONE = {name: value + 1 for name, value in VALUES.items()}


@pytest.fixture
def data(tmp_path):
    write(tmp_path, VALUES)
    return tmp_path


@pytest.mark.parametrize("method", METHODS)
def test_what_a_worker_read_serves_later_workers_and_the_main_process(data, method):
    write(data, {"item8": 8}, append=True, fields=WITH_CLASSES)
    expected = PLUS_ONE | {"item8": 9}
    dataset = WaldoDataset(data, cache=True, transform=add_one_in_place)
    workers = {"num_workers": 1 if method == "spawn" else 2}
    loader = DataLoader(
        dataset, batch_size=None, shuffle=True, multiprocessing_context=context(method), **workers
    )
    assert values_of(loader) == expected
    remove_item_files(data)
    assert values_of(loader) == values_of(dataset) == expected
    assert tuple(dataset[8]) == ("name", *WITH_CLASSES)


def test_only_what_was_read_is_cached(data):
    cached, plain = WaldoDataset(data, cache=True), WaldoDataset(data)
    assert cached[2]["name"] == plain[2]["name"]
    remove_item_files(data)
    assert values_of([cached[2], cached[-6] | {"name": "again"}]) == {"item2": 2, "again": 2}
    for dataset, index in [(cached, 3), (plain, 2)]:
        with pytest.raises(FileNotFoundError):
            dataset[index]


def test_changing_a_sample_does_not_reach_the_cache(data):
    dataset = WaldoDataset(data, cache=True, transform=add_one_in_place)
    assert [values_of(dataset) for _ in range(3)] == [PLUS_ONE] * 3


@pytest.mark.parametrize(
    ("limit", "kept"), [(0, 0), (3 * ITEM_BYTES, 3), (8 * ITEM_BYTES - 1, 7), (1e3, 2)]
)
def test_items_beyond_the_limit_come_from_disk_with_one_warning(data, limit, kept):
    with pytest.warns(UserWarning, match=f"room for {kept} of 8 items") as caught:
        dataset = WaldoDataset(data, cache=True, cache_limit=limit)
        assert values_of(dataset) == values_of(dataset) == VALUES
    assert [warning.filename for warning in caught] == [__file__]
    remove_item_files(data)
    assert list(values_of(dataset[i] for i in range(kept)).values()) == list(range(kept))
    for i in range(kept, 8):
        with pytest.raises(FileNotFoundError):
            dataset[i]


@pytest.mark.parametrize("limit", [8 * ITEM_BYTES, float("inf")])
def test_no_warning_when_all_fits(data, limit):
    with warnings.catch_warnings(action="error"):
        assert values_of(WaldoDataset(data, cache=True, cache_limit=limit)) == VALUES


def test_a_file_that_grew_does_not_spill_into_the_next_slot(data):
    dataset = WaldoDataset(data, cache=True)
    assert values_of([dataset[1]]) == {"item1": 1}
    for field, array in item(9, 20, 20).items():
        with open(data / f"item0.{field}", "wb") as file:
            np.save(file, array)
    assert values_of([dataset[0], dataset[1]]) == {"item0": 9, "item1": 1}
    assert dataset[0]["mask"].shape == (20, 20)


@needs_fork
def test_a_worker_killed_while_it_fills_a_slot(data):
    dataset = WaldoDataset(data, cache=True)

    def worker():
        def die_once_bytes_are_copied(frame, event, _):
            if frame.f_code is not SlotCache.put.__code__:
                return None
            block, start = frame.f_locals.get("block"), frame.f_locals.get("start")
            if start is not None and block[start]:
                block[start + 140 : frame.f_locals["end"]] = 0  # As if the copy were cut short.
                os.kill(os.getpid(), signal.SIGKILL)
            return die_once_bytes_are_copied

        sys.settrace(die_once_bytes_are_copied)
        dataset[5]

    assert in_forked_child(worker) == -signal.SIGKILL
    assert values_of(dataset) == VALUES
    remove_item_files(data)
    assert values_of(dataset) == VALUES


@needs_fork
def test_workers_that_race_for_the_same_items(data):
    dataset = WaldoDataset(data, cache=True)
    order = np.repeat(np.arange(8), 2).tolist()
    loader = DataLoader(
        dataset, batch_size=None, sampler=order, num_workers=2, multiprocessing_context="fork"
    )
    samples = list(loader)
    assert values_of(samples[::2]) == values_of(samples[1::2]) == VALUES


@needs_fork
def test_copies(data):
    dataset = WaldoDataset(data, cache=True)
    empty = pickle.dumps(dataset)
    deep, unpickled = copy.deepcopy(dataset), pickle.loads(empty)
    assert in_forked_child(lambda: (values_of(dataset), values_of(unpickled))) == 0
    assert pickle.dumps(dataset) == empty
    remove_item_files(data)
    assert values_of(deep) == values_of(unpickled) == VALUES


def test_refused_shared_memory_is_a_warning(data, monkeypatch):
    def refuse(tensor):
        raise RuntimeError("unable to allocate shared memory(shm)")

    monkeypatch.setattr(torch.Tensor, "share_memory_", refuse)
    with pytest.warns(UserWarning, match="room for 0 of 8 .* was refused"):
        assert values_of(WaldoDataset(data, cache=True)) == VALUES


def load_with_little_shared_memory(directory):
    with DataSaver(directory) as saver:
        for i in range(40):
            saver.write_image(str(i), item(i, 128, 128))
        saver.write_index()
    with pytest.warns(UserWarning, match="room for 15 of 40 .*--shm-size") as caught:
        dataset = WaldoDataset(directory, cache=True)
    assert len(caught) == 1 and shutil.disk_usage("/dev/shm").free >= 2**20
    loader = DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert values_of(loader) == values_of(loader) == {str(i): i for i in range(40)}
    # From Python 3.14, a lock of the default start method keeps a named semaphore there.
    # conda-forge's OpenMP keeps a file there too.
    assert all(name.startswith(("sem.", "__KMP_")) for name in os.listdir("/dev/shm"))
    del dataset, loader
    assert shutil.disk_usage("/dev/shm").used < 2**18


def test_small_shared_memory(tmp_path):
    code = "from tests.storage.test_cache import load_with_little_shared_memory as load; "
    run_with_small_tmpfs("/dev/shm", 2**21, code + f"load({str(tmp_path)!r})")
