import copy
import pickle
import subprocess
import sys
from collections.abc import Sequence

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, get_worker_info

from loaderlab.storage import SharedList
from tests.storage.helpers import METHODS, context, in_forked_child, needs_fork

OBJECTS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@given(st.lists(OBJECTS), st.integers(-12, 12), st.slices(12))
def test_reads_like_the_list_it_was_made_from(items, index, part):
    shared = SharedList(iter(items))
    assert isinstance(shared, Sequence) and len(shared) == len(items)
    assert repr(list(shared)) == repr(items)
    assert list(reversed(shared)) == items[::-1]
    assert shared[part] == items[part]
    assert list(pickle.loads(pickle.dumps(shared))) == list(copy.deepcopy(shared)) == items
    if -len(items) <= index < len(items):
        assert shared[index] == shared[np.int64(index)] == shared[torch.tensor(index)]
        assert shared[index] == items[index]
        assert shared.index(items[index]) == items.index(items[index])
    else:
        with pytest.raises(IndexError, match="out of range"):
            shared[index]


@given(st.integers(0, 30), st.integers(1, 8))
def test_a_loader_gives_every_item_once(size, batch_size):
    loader = DataLoader(SharedList(range(size)), batch_size=batch_size, collate_fn=list)
    assert [value for batch in loader for value in batch] == list(range(size))


def test_read_only():
    items = [{"boxes": [1], "array": np.zeros(2)}]
    shared = SharedList(items)
    items[0]["boxes"].append(2)
    shared[0]["boxes"].append(3)
    shared[0]["array"] += 1
    with pytest.raises(TypeError):
        shared[0] = None
    assert shared[0]["boxes"] == [1] and shared[0]["array"].tolist() == [0, 0]


def test_one_object_refilled_by_a_generator_is_stored_each_time():
    def refill(record={}):  # noqa: B006
        for i in range(3):
            record["i"] = i
            yield record

    assert list(SharedList(refill())) == [{"i": 0}, {"i": 1}, {"i": 2}]


def test_an_item_that_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match="Item 2 cannot be pickled"):
        SharedList([0, 1, {"f": lambda: 2}])


def test_a_row_does_not_bring_its_whole_tensor():
    table = torch.rand(100, 1000)
    shared = SharedList({"row": row} for row in table)
    assert torch.equal(torch.stack([item["row"] for item in shared]), table)
    assert len(pickle.dumps(shared)) < 2 * table.nbytes


@pytest.mark.parametrize("order", ["C", "F"])
def test_large_arrays(order):
    array = np.arange(120_000).reshape(300, 400).copy(order)
    assert np.array_equal(SharedList([None, array])[1], array)


def note_sharing(batch):
    items = get_worker_info().dataset
    return batch, items._data.is_shared() and items._bounds.is_shared()


@pytest.mark.parametrize("method", METHODS)
def test_workers(method):
    items = [{"path": f"{i}.jpg", "tags": ["x"] * i} for i in range(10)]
    shared = SharedList(items)
    loader = DataLoader(
        shared, 3, num_workers=1, collate_fn=note_sharing, multiprocessing_context=context(method)
    )
    batches, in_shared_memory = zip(*loader, strict=True)
    assert [item for batch in batches for item in batch] == items
    assert set(in_shared_memory) == {method != "fork"}  # Under fork, /dev/shm is not needed.
    assert list(shared) == items


@needs_fork
@pytest.mark.skipif(sys.platform != "linux", reason="needs a process's own memory")
def test_a_forked_reader_copies_a_list_but_not_this():
    items = [{"path": f"{i}.jpg", "boxes": [float(i)] * 4} for i in range(60_000)]
    growth = torch.zeros(2).share_memory_()
    for slot, container in enumerate([items, SharedList(items)]):

        def reader(slot=slot, container=container):
            before = psutil.Process().memory_full_info().uss
            assert sum(len(item["path"]) + len(item["boxes"]) for item in container)
            growth[slot] = psutil.Process().memory_full_info().uss - before

        assert in_forked_child(reader) == 0
    assert growth[1] < growth[0] / 4


SCRIPT = """
import dataclasses, torch, loaderlab
from loaderlab.storage import SharedList
loaderlab.setup()
@dataclasses.dataclass
class Record:
    number: int
loader = torch.utils.data.DataLoader(
    SharedList(map(Record, range(3))), None, num_workers=1, multiprocessing_context="spawn"
)
assert list(loader) == [Record(0), Record(1), Record(2)]
"""


def test_items_of_a_class_from_a_notebook_reach_a_spawned_worker():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
