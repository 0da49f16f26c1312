"""Collating in real workers, sending inline, and pinning."""

import dataclasses
import io
import multiprocessing
import pickle
import traceback

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.pin_memory import pin_memory
from torchvision import tv_tensors

from loaderlab.collate import Collate, CollateError, Concat, Keep, Pad, send_inline
from tests.collate.samples import (
    Custom,
    Echo,
    Frozen,
    Pair,
    Plain,
    assert_same,
    first,
    load_first,
    run_job,
)
from tests.collate.strategies import DTYPES, batches, ragged_shapes, random_tensor

METHODS = [m for m in ("fork", "spawn") if m in multiprocessing.get_all_start_methods()]
# torch itself cannot unpickle a subclass of Tensor with one of these dtypes.
NO_PICKLED_SUBCLASS = [
    d for d in DTYPES if "float8" in str(d) or ("uint" in str(d) and d.itemsize > 1)
]


def load(samples, collate_fn, method=METHODS[0], batch_size=2):
    options = {"num_workers": 1, "multiprocessing_context": method, "timeout": 120}
    return DataLoader(samples, batch_size=batch_size, collate_fn=collate_fn, **options)


def through_a_worker(value):
    # As bytes: on the way to a spawned worker, torch shares each tensor and forgets a conj().
    torch.save(value, saved := io.BytesIO())
    (batch,) = load([saved], send_inline(load_first))
    return batch


@pytest.fixture
def pinned(monkeypatch):
    """The tensors that came out of ``Tensor.pin_memory``, which needs an accelerator."""
    results = []

    def stand_in(tensor, device=None):  # torch 2.9 passes the device
        results.append(tensor.clone())
        return results[-1]

    monkeypatch.setattr(torch.Tensor, "pin_memory", stand_in)
    return results


@pytest.mark.parametrize("method", METHODS)
def test_workers_give_the_batches_and_errors_of_the_main_process(method):
    samples = [
        {
            "text": Frozen([1] * i, 2**62 + i),
            "joined": torch.ones(i, 2, dtype=torch.bfloat16),
            "mixed": torch.tensor([i * 100], dtype=torch.int64 if i % 2 else torch.uint8),
            "image": torch.rand(3, 150 + i, 160 - i),
            "large": torch.rand(300, 300, dtype=torch.float64 if i % 2 else torch.float32),
            "boxes": tv_tensors.BoundingBoxes(torch.ones(i, 4), format="XYXY", canvas_size=(4, 5)),
        }
        for i in range(3)
    ]
    rules = {"text": {"tokens": Pad()}, "joined": Concat(), "boxes": Keep()}
    collate = Collate({**rules, "image": Pad(dim=(1, 2), value=-1)}, drop_none=True)
    dataset = [*samples, None, None, None, samples[0], {}]

    loaded = iter(load(dataset, send_inline(collate), method))
    assert_same(next(loaded), collate(samples[:2]))
    assert_same(next(loaded), collate(samples[2:]))
    assert next(loaded) is None
    with pytest.raises(CollateError, match=r"'text' is in sample 0 but missing from sam") as caught:
        next(loaded)
    traceback.clear_frames(caught.tb)
    assert list(loaded) == []


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("wrap", [lambda collate: collate, send_inline], ids=["files", "inline"])
def test_any_batch_from_a_worker_equals_that_of_the_main_process(method, wrap):
    jobs = []
    options = {"num_workers": 1, "multiprocessing_context": method, "persistent_workers": True}
    loader = DataLoader(
        Echo(), None, sampler=jobs, collate_fn=wrap(run_job), timeout=120, **options
    )

    @settings(max_examples=60, deadline=None)
    @given(st.data(), ragged_shapes(), st.sampled_from(["left", "right"]))
    def check(data, ragged, side):
        shapes, dims = ragged
        tensors, values = data.draw(batches(shapes))
        if tensors[0].dtype in NO_PICKLED_SUBCLASS:
            values = [x.as_subclass(torch.Tensor) if torch.is_tensor(x) else x for x in values]
        samples = [{"a": Pair(x, values[0]), "b": (x.reshape(-1), x)} for x in values]
        rules = {"a": {"tokens": Pad(tuple(dims), side=side)}, "b": {0: Concat(), 1: Keep()}}
        wanted = Collate(rules)(samples)
        jobs[:] = [(Collate(rules), samples)]
        (got,) = loader
        assert_same(got["a"], wanted["a"])
        assert_same(got["b"][0], wanted["b"][0])
        assert [(type(x), x.shape) for x in got["b"][1]] == [(type(x), x.shape) for x in values]

    check()


@pytest.mark.parametrize("rule", [None, Pad(), Concat(), Keep()])
def test_a_gradient_in_a_worker_is_an_error_and_not_a_hang(rule):
    loaded = iter(load([torch.ones(2), torch.ones(2, requires_grad=True)], Collate(rule)))
    with pytest.raises(CollateError, match="requires grad in sample 1") as caught:
        next(loaded)
    traceback.clear_frames(caught.tb)
    assert list(loaded) == []


def test_small_tensors_of_every_sort_arrive_the_same_without_shared_memory():
    large = torch.arange(200_000.0)
    sent = {
        "dtypes": [random_tensor([2, 3], dtype, 0) for dtype in DTYPES],
        "views": [large[5:9], large[::10_000], large[:6].view(2, 3).t(), large[7].expand(3)],
        "edges": [torch.tensor(3), torch.empty(0, 4), torch.tensor([1 + 2j]).conj()],
        "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "leaf": torch.ones(2, requires_grad=True),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "boxes": tv_tensors.BoundingBoxes(torch.ones(1, 4), format="XYWH", canvas_size=(4, 5)),
        "containers": Plain(Pair(torch.ones(1), "text"), pack_sequence([torch.ones(2)])),
    }
    got = through_a_worker(sent)
    assert_same(got, sent)
    tensors = [*got["dtypes"], *got["views"], *got["edges"], got["parameter"], got["boxes"]]
    assert not any(tensor.is_shared() for tensor in tensors)
    assert all(view.untyped_storage().nbytes() < 100 for view in got["views"])
    assert got["channels last"].stride() == sent["channels last"].stride()
    assert got["leaf"].requires_grad and got["parameter"].requires_grad
    assert got["boxes"].canvas_size == (4, 5)
    assert got["views"][0].add_(1)[0] == 6


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_large_and_sparse_tensors_still_arrive():
    limit = 256 * 1024
    sent = [torch.ones(n, dtype=torch.uint8) for n in (limit, limit + 1)]
    *got, sparse = through_a_worker([*sent, torch.eye(3).to_sparse()])
    assert_same(got, sent)
    assert [tensor.is_shared() for tensor in got] == [False, True]
    assert_same(sparse.to_dense(), torch.eye(3))


def test_a_batch_of_any_class_is_sent_inline():
    (batch,) = load([1, 2], send_inline(Custom))
    assert type(batch) is Custom and batch.stacked.tolist() == [1, 2]
    assert not batch.stacked.is_shared() and batch.twice[0] is batch.twice[1] is batch.stacked


def doubled(samples):
    return 2 * send_inline(send_inline(default_collate))(samples)


def test_code_in_the_worker_sees_the_real_batch():
    assert [batch.tolist() for batch in load([1, 2], doubled)] == [[2, 4]]


def test_without_workers_nothing_changes_here_or_for_later_loaders():
    sample = torch.ones(2)
    collate = pickle.loads(pickle.dumps(send_inline(first)))
    assert next(iter(DataLoader([sample], collate_fn=collate))) is sample
    assert all(batch.is_shared() for batch in load([sample], first))


@pytest.mark.skipif(not psutil.POSIX, reason="counts file descriptors")
@pytest.mark.skipif(
    torch.multiprocessing.get_sharing_strategy() != "file_descriptor",
    reason="only under this sharing strategy does a tensor keep a file open",
)
def test_kept_batches_hold_no_files_open():
    def files_held(collate_fn):
        kept = list(load([torch.ones(2)] * 40, collate_fn, batch_size=1))
        with_batches = psutil.Process().num_fds()
        kept.clear()
        return with_batches - psutil.Process().num_fds()

    # The queues' own threads may close a few pipes between the two counts.
    assert files_held(default_collate) >= 40
    assert files_held(send_inline(default_collate)) < 10


def test_send_inline_needs_a_function():
    with pytest.raises(TypeError, match="wraps a collate function"):
        send_inline(None)
    with pytest.raises(TypeError, match=r"send_inline\(Collate\(\)\)"):
        send_inline(Collate)


@pytest.mark.parametrize("build", [Pair, Plain, Frozen])
def test_torch_pins_every_tensor_of_a_result(build, pinned):
    samples = [(build([1, 2], build(torch.ones(1), [3]))), build([4], build(torch.ones(2), []))]
    rules = {"tokens": Pad(), "label": {"tokens": Keep(), "label": Concat()}}
    batch = Collate(rules)(samples)
    result = pin_memory(batch)
    assert_same(result, batch)
    tensors = [*result.tokens, *result.label.tokens, *result.label.label]
    assert list(map(id, tensors)) == list(map(id, pinned)) and len(pinned) == 8


@dataclasses.dataclass(frozen=True, slots=True)
class OnlyCollatedInWorkers:
    label: object


def test_a_dataclass_from_a_worker_is_pinned(pinned):
    assert not hasattr(OnlyCollatedInWorkers, "pin_memory")
    (batch,) = load([OnlyCollatedInWorkers(1)], Collate())
    assert type(batch) is OnlyCollatedInWorkers
    assert pin_memory(batch).label is pinned[0]


@dataclasses.dataclass
class OnlyKept:
    boxes: object


def test_a_kept_dataclass_is_pinned(pinned):
    (batch,) = load([{"target": OnlyKept(torch.ones(1, 4))}], Collate({"target": Keep()}))
    assert pin_memory(batch)["target"][0].boxes is pinned[0]


def test_a_dataclass_keeps_its_own_pin_memory():
    @dataclasses.dataclass
    class Own:
        label: int

        def pin_memory(self):
            return "own"

    assert pin_memory(Collate()([Own(1)])) == "own"
