"""Read an iterable dataset in its workers, and without them, pass after pass."""

import contextlib
import itertools
import time
from dataclasses import dataclass
from typing import Any

from loaderlab.checks import _randomness, _shards, _stale
from loaderlab.checks._batches import Inspector
from loaderlab.checks._probing import generators
from loaderlab.checks._probing.probe import Probe, explain
from loaderlab.checks._probing.samples import digests
from loaderlab.checks._probing.sessions import OUT_OF_TIME, Sessions
from loaderlab.checks._probing.walk import Walk, attributes
from loaderlab.checks._randomness import Tracker, Trail
from loaderlab.checks._reading import CODES, blame, report_errors
from loaderlab.checks._settings import HIDDEN_BY_RESTARTS, Settings
from loaderlab.checks._shards import Pass, Passes

_TRACKED = 64  # items of a pass for which generators are followed


@dataclass
class Stream:
    """What the later probes need to know of an iterable dataset."""

    readable: bool
    batch_seconds: float = 0.0
    why: str = "no sample could be read."
    keys: None = None
    stand_in: None = None

    def finish(self) -> None:
        """Nothing: a stream cannot be taken up where it was left."""


def read(sessions: Sessions, settings: Settings, lost_thread: bool) -> Stream:
    """Check the items, their number, their division among workers, and their randomness."""

    def run(doing: str, **options: Any) -> list[Any]:
        return sessions.run(doing, _read_passes, settings=settings, **options)

    outcomes = run("reading the stream", workers=settings.workers, share=0.4)
    for outcome in outcomes:
        blame(sessions, outcome, lost_thread)
    real: list[Passes] = [each.result for each in outcomes if each.result]
    report_errors(
        sessions, {k: v for each in real for k, v in each.errors.items()}, settings.workers
    )
    if len(real) < len(outcomes) or any(each.errors for each in real):
        codes = "duplicate-samples missing-samples repeated-randomness"
        sessions.skip(codes, "the stream could not be read to its end.")
        return Stream(readable=False, why="the stream could not be read to its end.")

    count = sum(len(each.first.items) for each in real)
    if not all(each.first.ended for each in real):
        reason = f"the stream had not ended after {count:,} items. If it has an end, "
        sessions.skip(f"{CODES} missing-samples", reason + "pass a larger `seconds` to reach it.")
    elif not count:
        fix = "print(next(iter(dataset)))  # see that its files exist, and its filters pass items"
        sessions.find("missing-samples", "The stream ends before its first item.", fix)
        return Stream(readable=False)
    _check_second_epoch(sessions, settings, real)
    if settings.training and settings.workers:
        _check_randomness(sessions, settings, real, run)
    whole: Passes | None = real[0]
    if settings.workers:
        (outcome,) = run("reading the stream without workers", share=0.25, alone=True)
        if not outcome.result or outcome.result.errors or not outcome.result.first.items:
            # It may insist on being in a worker.
            (outcome,) = run("reading the stream in one worker", workers=1, share=0.2, alone=True)
        whole = outcome.result if outcome.result and not outcome.result.errors else None
        if whole is None:
            reason = outcome.reason if outcome.trouble else "the stream fails outside its workers."
            sessions.skip("duplicate-samples missing-samples", reason)
        else:
            _shards.compare(sessions, whole, real)
    if whole is not None:
        _shards.compare_with_length(sessions, whole, real)
    seconds = max(each.first.seconds / max(len(each.first.items), 1) for each in real)
    return Stream(
        readable=count > 0, batch_seconds=seconds * (settings.batch_size or 1), why=OUT_OF_TIME
    )


def _check_second_epoch(sessions: Sessions, settings: Settings, real: list[Passes]) -> None:
    if not any(each.settled for each in real):
        return
    first = sum(len(each.first.items) for each in real)
    second = sum(len((each.second or each.first).items) for each in real)
    message = f"The first pass over the stream gave {first:,} items, and later ones {second:,}."
    fix = (
        "def __iter__(self):\n    return iter(self.open())  # start anew; keep no iterator on self"
    )
    if settings.keeps_dataset:
        sessions.find("missing-samples", message, fix)
    else:
        sessions.advise("missing-samples", f"{message} {HIDDEN_BY_RESTARTS}", fix)


def _check_randomness(sessions: Sessions, settings: Settings, real: list[Passes], run: Any) -> None:
    """Workers may share a seed to agree on an order, but not to augment alike, nor for ever."""
    first = real[0].first
    moving = {name: trail for name, trail in first.trails.items() if trail.visited}
    repeats: dict[str, list[str]] = {}
    for name, trail in moving.items():
        others = [(w, each.first.trails.get(name)) for w, each in enumerate(real) if w]
        twin = next(
            (w for w, other in others if other and len(trail.visited & other.visited) >= 3), 0
        )
        if twin and _changes_items(sessions, name, trail, real[0], moving, real[twin].first.trails):
            repeats[name] = [f"workers 0 and {twin}"]
    second = real[0].second
    # One that starts anew with each pass makes a fixed dataset. One that runs on is meant to vary.
    running = [
        name
        for name, trail in moving.items()
        if name in first.held
        and (
            not second
            or not second.items
            or name not in second.trails
            or second.trails[name].states[1] != trail.states[1]
        )
    ]
    if running and not settings.persistent:
        options = {"workers": settings.workers, "seed": 1, "before": _stale.next_epoch}
        outcomes = run("comparing random draws", brief=True, quiet=True, **options)
        for later in (sessions.results(_randomness.CODE, outcomes) or [])[:1]:
            for name in running:
                if (
                    name in later.first.trails
                    and moving[name].visited & later.first.trails[name].visited
                ):
                    repeats.setdefault(name, []).append("worker 0 in two epochs")
    if repeats:
        name = next(iter(repeats))
        _randomness.report(
            sessions, list(repeats), repeats[name], len(moving[name].visited), moving[name]
        )


def _changes_items(
    sessions: Sessions,
    name: str,
    trail: Trail,
    passes: Passes,
    moving: dict[str, Trail],
    twin: dict[str, Trail],
) -> bool:
    """Whether a generator that two workers share decides what the items are, or only the order."""
    first, second = passes.first, passes.second
    held = name in first.held
    if second is None or not second.items:
        return held
    one, other = (_shards.bag(each.items[: len(second.items)]) for each in (first, second))
    whole = first.ended and second.ended
    if one == other:
        return False
    sound = [n for n, each in moving.items() if n not in twin or not each.visited & twin[n].visited]
    # Without an end, a shuffle buffer also gives other items, but mostly those of the first pass.
    if not sound and (
        whole or (one & other).total() <= 1 + one.total() / 20 or 2 * len(one) < one.total()
    ):
        return True
    if not held:
        reason = f"workers draw the same values from {name}, which is fine if it only shuffles."
        sessions.skip(_randomness.CODE, reason)
    return held


def _read_passes(
    probe: Probe, settings: Settings, alone: bool = False, brief: bool = False
) -> Passes:
    most = _TRACKED if brief else round(10_000 * settings.seconds) + _TRACKED
    errors: dict[str, str] = {}
    inspector = Inspector(probe, settings)
    first = _one_pass(probe, most, 0.55, errors, inspector, collate=not alone)
    passes = Passes(first, errors=errors, promised=None if brief else _promised(probe))
    if errors or brief:
        return passes
    count = len(first.items)
    most = 2 * count + _TRACKED if first.ended else min(count, 2000)
    later: dict[str, str] = errors if settings.keeps_dataset and not alone else {}
    disturb = not alone and probe.worker is not None
    passes.second = second = _one_pass(probe, most, 0.9, later, disturb=disturb)
    if first.ended and second.ended and len(second.items) < count and not later:
        # A random filter makes some passes shorter, but not all alike.
        again = (_one_pass(probe, most, 1.2, later) for _ in range(7 if second.items else 1))
        passes.settled = all(
            each.ended and len(each.items) in (0, len(second.items)) for each in again
        )
    if settings.workers and first.ended and any(trail.visited for trail in first.trails.values()):
        passes.pinned = _one_pass(probe, most, 1.2, {}, pin=True)
    return passes


def _one_pass(
    probe: Probe,
    most: int,
    part: float,
    errors: dict[str, str],
    inspector: Inspector | None = None,
    *,
    collate: bool = False,
    disturb: bool = False,
    pin: bool = False,
) -> Pass:
    """Read until the end, ``most`` items, or ``part`` of the job's time."""
    known = generators.sources(probe.roots)
    earlier, began = generators.states(known), time.monotonic()
    read, tracker = Pass(), Tracker([])
    batch: list[tuple[Any, str]] = []
    size = probe.task.arguments["settings"].batch_size or 1
    where = "the stream" if probe.worker is None else f"worker {probe.worker}'s stream"
    name = "iter(dataset)"

    def inspect() -> None:
        samples, names = [each for each, _ in batch], [each for _, each in batch]
        if inspector and batch and collate:
            inspector.inspect(samples, names, errors)
        elif inspector and batch:
            inspector.compare(samples, names)
        batch.clear()

    try:
        if pin:
            generators.pin(known, 0)
        stream = probe.call(name, iter, probe.dataset, counts=False)
        for position in range(most):
            if (position >= 4 and probe.late(part)) or probe.late(float("inf")):
                break
            if pin:
                generators.pin(known, 0)
            name = f"item {position} of {where}"
            if (sample := probe.call(name, next, stream, read)) is read:
                read.ended = True
                break
            read.items.append(digests(sample))
            if position == 0:
                held = generators.sources(probe.roots)  # some are made on first use
                known = generators.sources({**probe.roots, "the stream": stream})
                read.held = {source.name for source in held}
                tracker = Tracker(known, earlier)
            if inspector:
                batch.append((sample, name))
                if len(batch) == size:
                    inspect()
            if position < _TRACKED:
                tracker.step()
            if position == 0 and disturb:
                generators.pin([source for source in known if not source.is_global], 99)
    except (Exception, SystemExit) as error:
        errors[name] = explain(error)
    if read.ended and not probe.task.arguments["settings"].drop_last:
        inspect()
    elif inspector:
        inspector.compare([each for each, _ in batch], [each for _, each in batch])
    read.trails, read.seconds = tracker.trails, time.monotonic() - began
    return read


def _promised(probe: Probe) -> int | None:
    with contextlib.suppress(Exception):
        length = probe.call("len(dataset)", len, probe.dataset, counts=False)
        held = (attributes(obj) for _, obj in Walk({"dataset": probe.dataset}, most=200).held)
        settings = itertools.chain.from_iterable(each.items() for each in held)
        words = ("world", "replicas", "ranks")
        if not any(type(v) is int and v > 1 and any(w in k for w in words) for k, v in settings):
            return int(length)
    return None
