"""Iterate the loader itself, for what only the whole of it shows.

The other probes call the dataset, sampler and collate function one by one. This one catches the
rest: a subclass's ``__iter__``, ``timeout``, arguments that torch refuses only when iterating,
and batches that fail on their way to the main process.
"""

from typing import Any

from loaderlab.checks._probing.probe import Probe, explain
from loaderlab.checks._probing.sessions import OUT_OF_TIME, Sessions
from loaderlab.checks._reading import blame
from loaderlab.checks._settings import Settings

_CODES = "sample-error stalled"


def check(
    sessions: Sessions, settings: Settings, stand_in: list[list[Any]] | None, batch_seconds: float
) -> None:
    """Run the start of two epochs, if a batch comes quickly enough to wait for."""
    needed = settings.own_iter or settings.timeout > 0
    if settings.own_iterator:
        sessions.skip(_CODES, "the loader keeps a running iterator, so its __iter__ was not run.")
        return
    if any(note.code == "shared-memory" for note in sessions.notes):
        return  # It might really run out, and not only for this process.
    wait = min(batch_seconds, settings.timeout or batch_seconds)
    if wait > sessions.left / 4:
        if needed:
            sessions.skip(_CODES, f"the loader's own loop was not run: {OUT_OF_TIME}")
        return
    (outcome,) = sessions.run(
        "running the loader",
        _iterate,
        share=0.2 if needed else 0.05,
        starts_workers=settings.workers > 0,
        settings=settings,
        stand_in=stand_in,
    )
    # Where each worker imports torch first, a long wait says nothing.
    slow_start = settings.workers and sessions.route.workers != "fork"
    if outcome.trouble == "died" or (outcome.trouble == "stalled" and not slow_start):
        blame(sessions, outcome)
    elif outcome.trouble and needed:
        sessions.skip(_CODES, f"in the loader's own loop, {outcome.reason}")


def _iterate(
    probe: Probe, starts_workers: bool, settings: Settings, stand_in: list[list[Any]] | None
) -> None:
    loader = probe.loader
    loader.pin_memory = False  # A fork cannot use the accelerator.
    if starts_workers:
        loader.multiprocessing_context = probe.context
        if probe.context.route.workers != "fork" and settings.timeout:
            loader.timeout += 30  # This is not the start-up that the user's workers have.
    if stand_in is not None:
        name = "batch_sampler" if probe.batched else "sampler"
        vars(loader)[name] = stand_in if probe.batched else [keys[0] for keys in stand_in]
    counts = []
    for epoch in range(2 if settings.own_iter or settings.persistent else 1):
        count, most = 0, 10**9 if settings.own_iter or settings.timeout else 16
        try:
            batches = probe.call("iter(loader)", iter, loader, counts=False)
            probe.kept = [probe.kept, batches]  # Freeing one would wait for its workers.
            while probe.call(f"Batch {count} of the loader", next, batches, probe) is not probe:
                count += 1
                if count >= most or probe.late():
                    return
        except Exception as error:
            _report(probe, error, epoch, count)
            return
        counts.append(count)
    if counts[0] and not counts[-1] and settings.own_iter and not settings.iterable:
        probe.find(
            "missing-samples",
            f"The loader gave {counts[0]:,} batches in the first epoch and none in the second.",
            "def __iter__(self):\n    yield from super().__iter__()  # a new one for each epoch",
        )


def _report(probe: Probe, error: Exception, epoch: int, count: int) -> None:
    where = f"At batch {count} of epoch {epoch}, the loader raises {explain(error)}."
    if "DataLoader timed out" in str(error):
        fix = "DataLoader(..., timeout=60)  # longer than the slowest batch, start-up included"
        probe.find("stalled", where, fix)
    else:
        probe.find(
            "sample-error", where, "for batch in loader:  # shows the whole traceback\n    pass"
        )
