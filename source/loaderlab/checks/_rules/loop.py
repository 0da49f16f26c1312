"""Iterate the loader itself, for what only the whole of it shows.

The other probes call the dataset, sampler and collate function one by one. This one catches the
rest: a subclass's ``__iter__``, ``timeout``, arguments that torch refuses only when iterating,
and batches that fail in the transfer to the main process.
"""

import math
import re
from typing import Any, NamedTuple

from loaderlab.checks._inspect.walk import explain
from loaderlab.checks._rules import (
    Rule,
    Verdicts,
    coverage,
    found,
    inspector,
    passed,
    reading,
    sampler,
    samples,
    skipped,
)  # fmt: skip
from loaderlab.checks._rules.workers import judge_transfer, observe_transfer
from loaderlab.checks._sandbox.host import NotObserved, Sandbox
from loaderlab.checks._sandbox.isolate import kept_alive
from loaderlab.checks._sandbox.probe import Probe
from loaderlab.checks._sandbox.sessions import OUT_OF_TIME, Outcome
from loaderlab.checks._settings import Settings

_CODES = "sample-error stalled"
_NEW_PASS = "def __iter__(self):\n    yield from DataLoader.__iter__(self)  # anew for each epoch"


class Epoch(NamedTuple):
    promised: int | None
    batches: int
    ended: bool
    error: str = ""


def observe(sandbox: Sandbox) -> Outcome | None:
    """The start of two epochs; ``None`` if a stock loader has nothing more to show."""
    settings, read = sandbox.settings, reading.begin(sandbox)
    reading.keys(sandbox)
    seconds = read.seconds_each * (settings.batch_size or len(next(iter(read.plan.batches), [0])))
    cannot_start = settings.method != "fork" and sandbox.portability and sandbox.portability.problem
    reason = (
        "the loader keeps a running iterator, so its __iter__ was not run." * settings.own_iterator
    )
    errors = len(read.of(inspector.CollateFailure)) + len(read.of(inspector.Error))
    if read.failed or errors or cannot_start:
        reason = "the loader's own loop was not run, because of the errors before it."
    elif min(seconds, settings.timeout or seconds) > sandbox.left / 4:
        reason = f"the loader's own loop was not run: {OUT_OF_TIME}"
    if not reason:
        # Prefetched batches that fill the shared memory would harm other programs too.
        is_tight = any(each.fix for each in judge_transfer(observe_transfer(sandbox), settings))
        options: Any = {"plan": read.plan.made_up and read.plan.batches, "is_tight": is_tight}
        options |= {"starts_workers": True} if settings.workers else {}
        outcome = sandbox.run("running the loader", _iterate, share=0.2, **options)[0]
        if outcome.trouble == "stalled" and settings.workers and sandbox.route.workers != "fork":
            outcome.trouble, outcome.detail = "late", ""  # Each worker imports torch first.
        return outcome
    if settings.own_loop or settings.timeout or settings.own_iterator:
        raise NotObserved(reason)
    return None


def _iterate(probe: Probe, plan: Any, is_tight: bool, starts_workers: bool = False) -> list[Epoch]:
    loader, settings, epochs = probe.loader, probe.settings, list[Epoch]()
    loader.pin_memory = False  # A fork cannot use the accelerator.
    if starts_workers:
        loader.multiprocessing_context = probe.context
        if settings.timeout and settings.own_loop and probe.context.route.workers != "fork":
            loader.timeout += 30  # Its own __iter__ may wait for workers that still import torch.
        if is_tight:
            loader.num_workers = loader.prefetch_factor = 1
    if plan:
        keys = plan if settings.batched else [batch[0] for batch in plan]
        vars(loader)["batch_sampler" if settings.batched else "sampler"] = keys
    most = math.inf if settings.own_loop or settings.timeout else 16
    for _ in range(2 if settings.own_loop or settings.persistent else 1):
        promised, count = None if plan or is_tight else sampler.length_of(loader), 0
        try:
            kept_alive.append(batches := probe.call("iter(loader)", iter, loader, counts=False))
            if starts_workers and settings.timeout:
                probe.call("iter(loader)", probe.context.wait_until_started, counts=False)
            while probe.call(f"Batch {count} of the loader", next, batches, probe) is not probe:
                count += 1
                if count >= most or probe.late(1 if most > 16 else 0.25):
                    return [*epochs, Epoch(promised, count, False)]
        except Exception as error:
            return [*epochs, Epoch(promised, count, False, explain(error))]
        epochs.append(Epoch(promised, count, True))
    return epochs


def judge(outcome: Outcome | None, settings: Settings) -> Verdicts:
    yield passed(f"{_CODES} missing-samples wrong-length")
    if outcome is None:
        return
    yield from samples.blame(outcome)
    if outcome.trouble and (settings.own_loop or settings.timeout):
        yield skipped(f"{_CODES} wrong-length", f"in the loader's own loop, {outcome.reason}")
    epochs: list[Epoch] = outcome.result or []
    for number, (promised, count, ended, error) in enumerate(epochs):
        where = f"At batch {count} of epoch {number}, the loader raises {error}."
        if "DataLoader timed out" in error:
            yield found(
                "stalled", where, "DataLoader(..., timeout=60)  # with time for start-up too"
            )
        elif re.search("Too many open files|shared memory|ancdata", error):
            yield skipped(_CODES, where)
        elif error:
            yield found(
                "sample-error", where, "for batch in loader:  # shows the traceback\n    pass"
            )
        elif not settings.own_loop or settings.iterable:
            continue
        elif not ended:
            yield skipped("wrong-length", f"the loader had not ended after {count:,} batches.")
        elif number and not count and epochs[0].batches:
            message = (
                f"The loader gave {epochs[0].batches:,} batches, and none in the second epoch."
            )
            yield found("missing-samples", message, _NEW_PASS)
        elif promised not in (None, count):
            varies = len({each.batches for each in epochs if each.ended and each.batches}) > 1
            yield coverage.wrong_length("the loader", promised or 0, count, varies)


RULES = [
    Rule(_CODES, lambda s: not s.own_loop, observe, judge),
    Rule(f"{_CODES} missing-samples wrong-length", lambda s: s.own_loop, observe, judge),
]
