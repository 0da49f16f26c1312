"""``same-order``: a sampler that is meant to shuffle gives one order in every epoch."""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from loaderlab.checks._probing import generators
from loaderlab.checks._probing.probe import Probe
from loaderlab.checks._probing.samples import plain, show
from loaderlab.checks._settings import Settings

_SET_EPOCH = """\
for epoch in range(epochs):
    sampler.set_epoch(epoch)  # before each pass over the loader
    for batch in loader:
        ..."""
_SEED_ONCE = """\
generator = torch.Generator().manual_seed(0)  # seed once, not in each epoch or __iter__
loader = DataLoader(dataset, shuffle=True, generator=generator)"""
_HOW_TO_WATCH = "Train on `watched = loaderlab.watch(loader)` for two epochs, then check(watched)."
_DRAWS = {"randperm", "multinomial", "randint", "rand", "getrandbits", "random"}


def check(
    probe: Probe,
    settings: Settings,
    samplers: list[Any],
    keys: list[list[Any]] | None,
    size: int | None,
) -> None:
    """Judge two passes of the sampler, ``keys``, and the passes of a watched loop."""
    if not settings.training or (keys is not None and len(set(keys[0])) < 2):
        return
    setters = [each for each in samplers if callable(getattr(each, "set_epoch", None))]
    if keys is None:  # torch's own sampler, too large to run
        random_kinds = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
        by_itself = any(isinstance(each, random_kinds) for each in samplers)
        by_epoch = any(getattr(each, "shuffle", False) for each in setters)
    else:
        count = min(map(len, keys))
        if not count:
            return
        # Two passes over a few rows can agree by chance.
        passes = (_prefix(probe, count) for _ in range(8 * (count < 12)))
        first = keys[0][:count]
        by_itself = first != keys[1][:count] or any(each != first for each in passes)
        by_epoch = not by_itself and _follows_epoch(probe, setters, first[:1000])
        if not by_itself and not by_epoch and _draws_numbers(probe, samplers):
            probe.find(
                "same-order",
                f"The sampler shuffles, but with the same seed in every pass: each began "
                f"{show(first)}.",
                _SEED_ONCE,
            )
    if by_itself or by_epoch:
        _check_watched(probe, settings, by_epoch, size)


def _prefix(probe: Probe, count: int) -> list[Any]:
    def keys() -> Iterator[Any]:
        if probe.batched:
            return itertools.chain.from_iterable(probe.loader.batch_sampler)
        return iter(probe.loader.sampler)

    return probe.call("the sampler", lambda: [plain(k) for k in itertools.islice(keys(), count)])


def _follows_epoch(probe: Probe, setters: list[Any], first: list[Any]) -> bool:
    for epoch in range(1, 9) if setters else ():
        for sampler in setters:
            sampler.set_epoch(epoch)
        if _prefix(probe, len(first)) != first:
            return True
    return False


def _draws_numbers(probe: Probe, samplers: list[Any]) -> bool:
    """Whether a pass uses a generator. A sorted order, or a list shuffled once, does not."""
    called: set[str] = set()

    def spy(frame: Any, event: str, function: Any) -> None:
        if event == "c_call":
            called.add(function.__name__)

    # The profiler does not see into numpy's generators, so they are caught as they are made.
    known = generators.sources({"sampler": samplers})
    generators.pin(known, 1)
    before = generators.states(known)
    with contextlib.ExitStack() as stack:
        for name in ("default_rng", "RandomState", "PCG64"):
            stand_in = _noting(getattr(np.random, name), lambda: called.add("random"))
            stack.enter_context(mock.patch.object(np.random, name, stand_in))
        sys.setprofile(spy)
        stack.callback(sys.setprofile, None)
        _prefix(probe, 1)
    return generators.states(known) != before or bool(called & _DRAWS)


def _noting(real: Any, note: Callable[[], None]) -> Any:
    """A stand-in for a function or class that notes each call, and serves in ``isinstance``."""

    class Noting(type):
        def __call__(cls, *args: Any, **options: Any) -> Any:
            note()
            return real(*args, **options)

        def __instancecheck__(cls, obj: Any) -> bool:
            return isinstance(obj, real)

    return Noting(real.__name__, (), {})


def _check_watched(probe: Probe, settings: Settings, by_epoch: bool, size: int | None) -> None:
    epochs = [(number, batches) for number, batches in enumerate(settings.watched or []) if batches]
    # A peek at the first batch, before the loop, is not an epoch.
    longest = max((len(batches) for _, batches in epochs), default=0)
    epochs = [each for each in epochs if 2 * len(each[1]) > longest]
    if len(epochs) < 2:
        if settings.watched is not None:
            probe.skip("same-order", "the watched loop has not yet run two epochs.")
        elif by_epoch:
            reason = "the order changes only if your loop calls sampler.set_epoch()."
            probe.skip("same-order", f"{reason} {_HOW_TO_WATCH}")
        return
    # The last two, since a pass for statistics before the loop may rightly equal its first epoch.
    (earlier, one), (later, other) = epochs[-2:]
    count = min(len(one), len(other))
    one, other = ([plain(batch) for batch in each[:count]] for each in (one, other))
    keys = [key for batch in one for key in batch]
    if not settings.in_order and settings.workers > 1:
        if len(keys) == count:
            probe.skip("same-order", "with in_order=False, batches of one arrive in any order.")
            return
        one, other = sorted(one, key=repr), sorted(other, key=repr)
    if one != other:
        return
    orders = math.perm(max(size or 0, len(keys)), min(len(keys), 10))
    if orders < 500:
        probe.skip("same-order", f"epochs of {len(keys)} samples can agree by chance.")
        return
    cause = "sampler.set_epoch() was not called" if by_epoch else "the seed is reset each epoch"
    probe.find(
        "same-order",
        f"Epochs {earlier} and {later} of your loop had the same order, {show(keys)}: {cause}.",
        _SET_EPOCH if by_epoch else _SEED_ONCE,
    )
