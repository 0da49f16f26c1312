"""Run the sampler, without the dataset: which keys does an epoch ask for, and in what order?"""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Any

import psutil
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from loaderlab.checks import _coverage, _same_order
from loaderlab.checks._probing.isolate import can_fork
from loaderlab.checks._probing.leader import end
from loaderlab.checks._probing.probe import Probe
from loaderlab.checks._probing.samples import plain, spread
from loaderlab.checks._probing.sessions import Sessions
from loaderlab.checks._probing.walk import Walk
from loaderlab.checks._settings import Settings
from loaderlab.tracing import Run

#: torch's samplers list every index before they give one, which takes gigabytes beyond this.
LARGE = 1_000_000
_STOCK = (RandomSampler, SequentialSampler, DistributedSampler, SubsetRandomSampler)
_CODES = "missing-samples same-order ineffective-weights padded-evaluation"


@dataclass
class Plan:
    """The batches of keys that the other probes read.

    Attributes:
        batches: Lists of keys; without automatic batching, each holds one key.
        size: How many keys there are to read in all; ``None`` if that is not known.
        made_up: Whether these stand in for a sampler too slow to run.
        mixes: Whether any two samples may meet in a batch.
    """

    batches: list[list[Any]]
    size: int | None
    made_up: bool = False
    mixes: bool = True


def watched_orders(run: Run) -> list[list[Any]]:
    """The keys of each batch of each epoch that a loop has seen."""
    epochs: list[list[Any]] = [[] for _ in run.epochs]
    for batch in run.batches:
        if batch.indices is not None:
            epochs[batch.epoch].append(batch.indices)
    return epochs


def plan(sessions: Sessions, settings: Settings) -> Plan:
    """Check the sampler, and return what to read."""
    (outcome,) = sessions.run("running the sampler", _sample, share=0.2, settings=settings)
    if outcome.trouble in ("error", "died") and "plan" not in outcome.sent:
        what = f"raises {outcome.detail}." if outcome.trouble == "error" else outcome.detail
        fix = "list(loader.batch_sampler or loader.sampler)  # shows the whole traceback"
        sessions.find("sample-error", f"The sampler {what}", fix)
    elif outcome.trouble == "stalled" and not outcome.sent.get("large"):
        fix = "next(iter(loader.batch_sampler or loader.sampler))  # interrupt it to see where"
        sessions.find("stalled", f"The sampler {outcome.detail}", fix)
    if outcome.trouble:
        sessions.skip(_CODES, outcome.reason)
    found: Plan = outcome.sent.get("plan") or Plan([], None)
    return found


def _sample(probe: Probe, settings: Settings) -> None:
    loader = probe.loader
    top = loader.batch_sampler if probe.batched else loader.sampler
    inner = top
    while type(inner) is BatchSampler:
        inner = inner.sampler
    size = None
    with contextlib.suppress(TypeError, NotImplementedError):
        size = probe.call("len(dataset)", len, probe.dataset, counts=False)
    held = Walk({"sampler": top}, width=8, most=200).held
    samplers = [obj for name, obj in held if _is_sampler(name, obj, probe.dataset)]
    _coverage.check_settings(probe, samplers, inner, size)

    if size is not None and size > LARGE:
        probe.send("large", True)
        if type(inner) in (*_STOCK, WeightedRandomSampler) and len(inner) > LARGE / 10:
            probe.send("plan", _make_up(top, inner, size, probe.batched, settings))
            _same_order.check(probe, settings, samplers, None, size)
            _coverage.check_ranks(probe, settings, samplers, size)
            return
        if size > 5 * LARGE and not _starts_cheaply(top):
            probe.send("plan", _make_up(top, None, size, probe.batched, settings))
            probe.skip(_CODES, f"the sampler lists too many of the {size:,} rows at once.")
            return

    most = min(max(20 * (size or 0), 100_000), 2 * LARGE)
    first, ended = draw(probe, top, most, part=0.4)
    second, ended_again = draw(probe, top, most, part=0.8)
    keys = [flatten(first), flatten(second)]
    batches = _add_unseen(probe, top, first, second, size) if ended else first
    mixes = type(top) is BatchSampler or not probe.batched
    count = len(set(flatten(batches))) if ended else size
    probe.send(
        "plan", Plan(spread(batches, round(5000 * settings.seconds) + 2), count, False, mixes)
    )
    if ended and ended_again:
        _coverage.check_epochs(probe, top, samplers, [first, second], keys, size)
    else:
        probe.skip("missing-samples", f"the sampler had not ended after {len(keys[0]):,} keys.")
    _same_order.check(probe, settings, samplers, keys, size)
    _coverage.check_ranks(probe, settings, samplers, size)


def _is_sampler(name: str, obj: Any, dataset: Any) -> bool:
    """Whether ``obj`` is the sampler or one that it wraps, and not the data."""
    cls = type(obj)
    return (
        name.startswith("sampler")
        and not name.partition(".")[2].startswith(("data_source", "dataset"))
        and obj is not dataset
        and hasattr(cls, "__iter__")
        and not hasattr(cls, "__getitem__")
    )


def _starts_cheaply(top: Any) -> bool:
    """Whether the sampler gives its first key without filling memory. Tried in a fork."""
    if not can_fork():
        return False
    if (pid := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            next(iter(top))
        os._exit(0)
    trial, began = psutil.Process(pid), time.monotonic()
    allowance = psutil.Process().memory_info().rss + 2**28
    while not os.waitpid(pid, os.WNOHANG)[0]:
        if trial.memory_info().rss > allowance or time.monotonic() - began > 1.5:
            end([trial])
            return False
        time.sleep(0.01)
    return True


def draw(probe: Probe, top: Iterable[Any], most: int, part: float) -> tuple[list[list[Any]], bool]:
    """One pass of the sampler as batches of keys, and whether it ended."""
    batches: list[list[Any]] = []
    count, chunk = 0, 1
    items = probe.call("the sampler", iter, top, counts=False)
    while count < most and not (count >= 64 and probe.late(part)):
        some = probe.call("the sampler", list, itertools.islice(items, chunk))
        batches += [list(each) if probe.batched else [each] for each in some]
        if len(some) < chunk:
            return batches, True
        count += sum(max(len(batch), 1) for batch in batches[-chunk:])
        chunk = min(2 * chunk, 256)
    return batches, False


def flatten(batches: list[list[Any]]) -> list[Any]:
    """The keys of these batches, in a form that hashes."""
    return [key if type(key) is int else plain(key) for batch in batches for key in batch]


def _add_unseen(
    probe: Probe, top: Any, first: list[list[Any]], more: list[list[Any]], size: int | None
) -> list[list[Any]]:
    """The first epoch, and later batches with the keys that ``drop_last`` or chance left out."""
    batches, seen, idle = list(first), set(flatten(first)), 0
    for _ in range(30):
        before = len(seen)
        for batch in more if len(seen) != size else ():
            if not seen.issuperset(keys := flatten([batch])):
                seen.update(keys)
                batches.append(batch)
        idle = idle + 1 if len(seen) == before else 0
        if len(seen) >= (size or 0) or idle > 3 or probe.late() or len(seen) > 50_000:
            break
        more, _ = draw(probe, top, 4 * len(seen) + 1000, part=1)
    return batches


def _make_up(top: Any, inner: Any, size: int, batched: bool, settings: Settings) -> Plan:
    """Keys from all over a large dataset, batched as the loader would."""
    pool: Any = range(size)
    if type(inner) is SubsetRandomSampler:
        pool = inner.indices
    elif type(inner) is WeightedRandomSampler:
        pool = inner.weights.nonzero().flatten().numpy()
    elif isinstance(getattr(inner, "data_source", None), Sized):
        pool = range(len(inner.data_source))
    length = top.batch_size if type(top) is BatchSampler else 1
    count = length * math.ceil(min(20_000 * settings.seconds, 10 * LARGE) / length)
    keys = [int(key) for key in spread(pool, count)]
    batches: list[Any] = [keys[i : i + length] for i in range(0, len(keys), length)]
    if not batched and type(top) is BatchSampler:
        batches = [[batch] for batch in batches]
    return Plan(batches, len(pool), made_up=True)
