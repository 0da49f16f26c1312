"""Run the sampler without the dataset: which keys does an epoch ask for, and in what order?"""

import contextlib
import copy
import functools
import inspect
import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil
from torch.utils import data

from loaderlab._wrappers import is_a
from loaderlab.checks._inspect import generators, hooks
from loaderlab.checks._inspect.fields import numbers_in, plain, spread
from loaderlab.checks._inspect.walk import Walk
from loaderlab.checks._sandbox.host import NotObserved, Sandbox
from loaderlab.checks._sandbox.isolate import stand_in
from loaderlab.checks._sandbox.probe import Probe
from loaderlab.checks._sandbox.sessions import Outcome

#: torch's samplers list every index before they give one, which takes gigabytes beyond this.
LARGE = 1_000_000
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_STOCK = (*_RANDOM, data.SequentialSampler, data.DistributedSampler)
_DRAWS = {"randperm", "multinomial", "randint", "rand", "getrandbits", "random"}
_SHUFFLES = {"shuffle", "permutation", "randperm"}
_PASSES = 8  # A few rows, or a few random counts, can agree by chance in two passes.
Batches = list[list[Any]]


class Plan(NamedTuple):
    """The batches of keys that the other probes read."""

    batches: Batches
    size: int | None  # how many different keys there are in all
    made_up: bool = False  # whether they stand in for a sampler that is too large to run
    mixes: bool = True  # whether any two samples may meet in a batch


class Shard(NamedTuple):
    """How accelerate divides the batches of the user's sampler among the ranks."""

    ranks: int
    step: int  # the samples of all ranks in one step; 0 if batches differ in size
    drops: bool  # whether it drops a last step that is not full
    pads: bool  # whether it fills that step by repeating samples


@dataclass
class Order:
    """What a sampler does."""

    rows: int | None = None  # len(dataset)
    keys: list[list[Any]] = field(default_factory=list)  # of two passes, unless too large
    sizes: Counter[int] = field(default_factory=Counter)  # how many batches have each size
    unended: str = ""  # why no whole pass was seen
    lengths: list[tuple[int, int]] = field(default_factory=list)  # len(), and the real count
    promised: int = 0  # len() of the sampler inside a BatchSampler
    dropped: int = 0  # the keys that its drop_last leaves out
    is_own: bool = False  # whether the user's code makes the batches
    reach: tuple[str, int] | None = None  # "weights" or "dataset", and the rows that those cover
    chosen: str = ""  # an attribute that may pick the rows on purpose
    weights: tuple[Any, int] | None = None  # weights, and the draws without replacement
    shuffles: str = "never"  # or "always", "by epoch", "same seed"; or why it is not known
    ranks: int = 1
    shares: tuple[int, int, list[Any]] | None = None  # over all ranks: draws, rows, repeats
    shard: Shard | None = None  # If there is one, the rest is about the sampler inside it.


@functools.cache
def run(sandbox: Sandbox) -> Outcome:
    return sandbox.run("running the sampler", _sample, share=0.2)[0]


def observe(sandbox: Sandbox) -> Order:
    if (outcome := run(sandbox)).trouble:
        raise NotObserved(outcome.reason)
    return outcome.result


def _sample(probe: Probe) -> Order:
    batched, order = probe.settings.batched, Order()
    top, order.shard = unwrap(probe.loader.batch_sampler if batched else probe.loader.sampler)
    inner = top
    while only_batches(inner):
        inner = inner.sampler
    order.rows = rows = probe.call("len(dataset)", length_of, probe.dataset, counts=False)
    order.is_own = batched and top is inner
    samplers = [
        obj
        for name, obj in Walk({"sampler": top}, width=8, most=200).held
        if name.startswith("sampler")
        and not name.startswith(("sampler.data", "sampler.sampler.data"))
        if obj is not probe.dataset and hasattr(type(obj), "__iter__")
        if not hasattr(type(obj), "__getitem__")
    ]
    _read_attributes(order, samplers, inner)
    if rows and rows > LARGE and type(inner) in _STOCK and len(inner) > LARGE / 10:
        probe.send(make_up(top, inner, rows, batched, probe.settings.seconds))
        size = top.batch_size if top is not inner else 1
        order.dropped = len(inner) % size * getattr(top, "drop_last", 0)
        order.sizes = +Counter({size: len(inner) // size})
        order.sizes[len(inner) % size] += bool(len(inner) % size and not order.dropped)
        order.lengths = [(len(top), order.sizes.total())]
        by_epoch = "by epoch" if getattr(inner, "shuffle", False) else "never"
        order.shuffles = "always" if isinstance(inner, _RANDOM) else by_epoch
    elif rows and rows > 5 * LARGE and not _starts_cheaply(top):
        probe.send(make_up(top, None, rows, batched, probe.settings.seconds))
        order.unended = order.shuffles = f"the sampler lists too many of the {rows:,} rows at once."
    else:
        _run_passes(probe, order, top, samplers)
    for sampler in samplers:
        ranks = getattr(sampler, "num_replicas", getattr(sampler, "world_size", 1))
        if hasattr(sampler, "rank") and isinstance(ranks, int) and ranks > 1:
            order.ranks = ranks
            order.shares = None if probe.settings.training else _all_ranks(probe, sampler, ranks)
    return order


def unwrap(top: Any) -> tuple[Any, Shard | None]:
    """The user's sampler, without what accelerate has put around it."""
    shard = None
    while is_a(top, "accelerate.BatchSamplerShard", "accelerate.SkipBatchSampler"):
        if is_a(top, "accelerate.BatchSamplerShard"):
            step = (top.batch_size or 0) * (1 if top.split_batches else top.num_processes)
            pads = top.even_batches and not top.drop_last
            shard = Shard(top.num_processes, step, top.drop_last, pads)
        top = top.batch_sampler
    return top, shard


def only_batches(sampler: Any) -> bool:
    """Whether this is torch's ``BatchSampler``, or torchdata's copy of it."""
    cls = type(sampler)
    is_copy = cls.__module__.startswith("torchdata.") and issubclass(cls, data.BatchSampler)
    return cls is data.BatchSampler or is_copy


def length_of(sized: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(sized)
    return None


def _read_attributes(order: Order, samplers: list[Any], inner: Any) -> None:
    for sampler in samplers:
        if type(sampler).__iter__ is data.WeightedRandomSampler.__iter__:
            order.reach = ("weights", len(sampler.weights)) if sampler is inner else None
            order.weights = None if sampler.replacement else (sampler.weights.numpy(), len(sampler))
        if hasattr(sampler, "indices") or len(_weights(sampler)) == order.rows:
            order.chosen = "indices" if hasattr(sampler, "indices") else "weights"
    is_copy = is_a(inner, "accelerate.SeedableRandomSampler", "torchdata.RandomSampler")
    if is_copy or type(inner) in (data.RandomSampler, data.SequentialSampler):
        rows = len(source := inner.data_source)
        is_prefix = isinstance(source, data.Subset) and sorted(source.indices) == list(range(rows))
        if isinstance(source, data.Dataset) and not is_prefix:
            order.reach = "dataset", rows


def _weights(sampler: Any) -> np.ndarray:
    return numbers_in(getattr(sampler, "weights", None)).ravel()


def _starts_cheaply(top: Any) -> bool:
    """Whether the sampler gives its first key within 128 MiB of further memory."""
    with contextlib.suppress(AttributeError, MemoryError, RuntimeError):  # torch's own MemoryError
        process = psutil.Process()
        limit = (process.memory_info().vms + 2**27, process.rlimit(psutil.RLIMIT_AS)[1])
        process.rlimit(psutil.RLIMIT_AS, limit)
        next(iter(top), None)
        process.rlimit(psutil.RLIMIT_AS, (limit[1], limit[1]))
        return True
    return False


def _run_passes(probe: Probe, order: Order, top: Any, samplers: list[Any]) -> None:
    most = min(max(20 * (order.rows or 0), 100_000), 2 * LARGE)

    def one_pass(part: float) -> Batches:
        promised = length_of(top)
        batches, ended = draw(probe, top, most, part)
        if not ended:
            order.unended = f"the sampler had not ended after {sum(map(len, batches)):,} keys."
        elif promised is not None:
            order.lengths.append((promised, len(batches)))
        return batches

    first, second = one_pass(0.4), one_pass(0.8)
    order.keys = [flatten(first), flatten(second)]
    batches, seen = _cover(probe, top, order, first, second)
    count, is_stock = order.rows if order.unended else seen, only_batches(top)
    planned = spread(batches, round(5000 * probe.settings.seconds) + 2)
    probe.send(Plan(planned, count, mixes=not order.is_own))
    # With batch_size=None, a BatchSampler's list is one key.
    order.sizes = Counter(
        map(len, order.keys[0] if is_stock and not probe.settings.batched else first)
    )
    if is_stock and not order.unended:
        order.promised = length_of(top.sampler) or 0
        order.dropped = top.drop_last and sum(1 for _ in top.sampler) % top.batch_size
    order.shuffles = _how_it_shuffles(probe, top, samplers, order.keys)
    while 0 < len(order.lengths) < _PASSES and order.lengths[0][0] != order.lengths[0][1]:
        if order.unended or probe.late(1.5) or not _set_epoch(probe, samplers, len(order.lengths)):
            break
        one_pass(2)
    if all(len(keys) == len(set(keys)) == order.rows for keys in order.keys):  # permutations
        for weights in map(_weights, samplers if order.shuffles == "always" else ()):
            order.weights = (weights, len(weights)) if len(weights) == order.rows else order.weights


def _cover(probe: Probe, top: Any, order: Order, *passes: Batches) -> tuple[Batches, int]:
    """Batches with every key, also those that ``drop_last`` or chance left out; and their count."""
    batches, seen, idle = [], set[Any](), 0
    more = (draw(probe, top, 4 * len(seen) + 1000, 1)[0] for _ in range(30))
    for number, some in enumerate(itertools.chain(passes, more)):
        idle += 1
        for batch in some:
            keys = flatten([batch])
            if new := [key for key, known in zip(batch, keys, strict=True) if known not in seen]:
                # Two workers that fetch one row at once could meet in a half-written cache entry.
                repeats = number and not order.is_own
                batches.append((new * len(batch))[: len(batch)] if repeats else batch)
                seen.update(keys)
                idle = 0
        if len(seen) >= min(order.rows or 0, 50_000) or idle > 3 or order.unended or probe.late():
            break
    return batches, len(seen)


def draw(probe: Probe, top: Any, most: int, part: float) -> tuple[Batches, bool]:
    """One pass of the sampler as batches of keys, and whether it ended."""
    batches: Batches = []
    count, chunk, items = 0, 1, probe.call("the sampler", iter, top, counts=False)
    while count < most and not (count >= 64 and probe.late(part)):
        some = probe.call("the sampler", list, itertools.islice(items, chunk))
        batches += [list(each) if probe.settings.batched else [each] for each in some]
        if len(some) < chunk:
            return batches, True
        count += sum(max(len(batch), 1) for batch in batches[-chunk:])
        chunk = min(2 * chunk, 256)
    return batches, False


def flatten(batches: Batches) -> list[Any]:
    """The keys of these batches, in a form that hashes."""
    return [key if type(key) is int else plain(key) for batch in batches for key in batch]


def _set_epoch(probe: Probe, samplers: list[Any], epoch: int) -> bool:
    """Call each ``set_epoch``. False if one of them cannot be called safely."""
    methods = [each.set_epoch for each in samplers if callable(getattr(each, "set_epoch", None))]
    is_safe = probe.task.supervised or all(map(hooks.only_assigns, methods))
    for method in methods if is_safe else ():
        method(epoch)
    return is_safe


def _how_it_shuffles(probe: Probe, top: Any, samplers: list[Any], keys: list[list[Any]]) -> str:
    first = keys[0][: min(*map(len, keys), 1000)]

    def differs() -> bool:
        return flatten(draw(probe, top, len(first), math.inf)[0])[: len(first)] != first

    if len(set(first)) < 2:
        return "never"
    if first != keys[1][: len(first)] or any(differs() for _ in range(_PASSES)):
        return "always"
    for epoch in range(1, _PASSES + 1):
        if not _set_epoch(probe, samplers, epoch):
            return hooks.UNSAFE_HOOK.format("sampler.set_epoch()")
        if differs():
            return "by epoch"
    # A sorted order, or a list that was shuffled once, uses no generator in a pass.
    return "same seed" if draws_numbers(differs, samplers) else "never"


def draws_numbers(
    one_pass: Callable[[], object], owners: list[Any], *, to_shuffle: bool = False
) -> bool:
    """With ``to_shuffle``, the code that runs must also name a function that shuffles."""
    called, named, known = set[str](), set[str](), generators.sources({"sampler": owners})

    def spy(frame: Any, event: str, function: Any) -> None:
        called.add(function.__name__ if event == "c_call" else "")
        named.update(frame.f_code.co_names if to_shuffle and event == "call" else ())

    def create(real: Any, *args: Any, **options: Any) -> Any:
        called.add("random")
        return real(*args, **options)

    generators.pin(known, 1)
    before = generators.states(known)
    with contextlib.ExitStack() as stack:
        # A profiler does not see numpy's generators draw, so they are caught as they are made.
        for name in ("default_rng", "RandomState", "PCG64"):
            noting = stand_in(real := getattr(np.random, name), functools.partial(create, real))
            stack.enter_context(mock.patch.object(np.random, name, noting))
        sys.setprofile(spy)
        stack.callback(sys.setprofile, None)
        one_pass()
    draws = generators.states(known) != before or bool(called & _DRAWS)
    return draws and (not to_shuffle or bool(named & _SHUFFLES))


def _all_ranks(probe: Probe, sampler: Any, ranks: int) -> tuple[int, int, list[Any]] | None:
    """Run each rank's sampler: one that is made anew, or else a changed copy."""
    if type(sampler).__iter__ is data.DistributedSampler.__iter__ and len(sampler) > LARGE / 10:
        return sampler.total_size, min(len(sampler.dataset), sampler.total_size), []

    def keys(each: Any) -> list[Any]:
        items = probe.call("the sampler", list, each)
        return flatten([item if isinstance(item, list) else [item] for item in items])

    def remade(rank: int) -> Any:
        known = {"dataset": probe.dataset, "data_source": probe.dataset, **vars(sampler)}
        parameters = inspect.signature(type(sampler)).parameters.keys() & known.keys()
        again = type(sampler)(**{**{name: known[name] for name in parameters}, "rank": rank})
        again.epoch = known.get("epoch", 0)
        return again

    def changed(rank: int) -> Any:
        again = copy.copy(sampler)
        again.rank = rank
        return again

    for make in (remade, changed):
        with contextlib.suppress(Exception):  # The user's class may take other arguments.
            shares = [keys(make(rank)) for rank in range(ranks)]
            # A copy that worked its share out in __init__ ignores the change, or half does.
            trusted = make is remade or len({share[0] for share in shares}) == ranks
            if trusted and shares[sampler.rank] == keys(sampler):
                counts = Counter(itertools.chain(*shares))
                return counts.total(), len(counts), sorted(k for k, n in counts.items() if n > 1)
    return None


def make_up(top: Any, inner: Any, rows: int, batched: bool, seconds: float) -> Plan:
    """Keys from all over a large dataset, batched as the loader would."""
    pool: Any = range(length_of(getattr(inner, "data_source", None)) or rows)
    if type(inner) is data.SubsetRandomSampler:
        pool = inner.indices
    elif type(inner) is data.WeightedRandomSampler:
        pool = inner.weights.nonzero().flatten().numpy()
    length = top.batch_size if only_batches(top) else 1
    count = length * math.ceil(min(20_000 * seconds, 10 * LARGE) / length)
    keys = [int(key) for key in spread(pool, count)]
    batches: list[Any] = [keys[i : i + length] for i in range(0, len(keys), length)]
    if not batched and only_batches(top):
        batches = [[batch] for batch in batches]
    return Plan(batches, len(pool), made_up=True)
