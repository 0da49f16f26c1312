"""The record of one loader, and of one pass over it, in the process that iterates it."""

import weakref
from dataclasses import dataclass, field
from time import perf_counter, time
from typing import Any

import numpy as np

from loaderlab._run._clues import Clues
from loaderlab._run._journal import Journal, Tally
from loaderlab.checks._inspect.fields import digest, plain
from loaderlab.tracing._cycle import CycleSpotter
from loaderlab.tracing._stamps import Stamp, to_batch

_FIRST_KEYS = 256  # of a pass; enough to tell two orders apart
_MOST_ITEMS = 2048
#: Moves ``perf_counter`` to the clock of the wall, which the processes of all machines share.
_ZERO = perf_counter() - time()


@dataclass
class Budget:
    """What one process may still write, so that its journal stays small in a run of any length."""

    timed: int = 5000  # batches with all their times
    rows: int = 3_000_000
    items: int = 40_000


@dataclass(eq=False)
class Loader:
    """What is known of one of the script's loaders. It does not keep that loader alive."""

    made_at: str
    kind: tuple[str, int | None]  # its dataset's type and length
    original: "weakref.ref[Any]"
    slot: int | None = None  # None for one of very many that are made at one line
    rank: int = 0
    ranks: int = 1
    shuffles: bool = False
    check_after: int = 0  # batches of a pass
    subset: np.ndarray | None = None
    tally: Tally = field(default_factory=Tally)
    spotter: CycleSpotter = field(default_factory=CycleSpotter)
    current: "Pass | None" = None
    training: bool = False
    evaluated: bool = False  # whether it was read under no_grad() or after model.eval()
    reads_ahead: bool = False  # whether a wrapper holds one batch back from the loop
    is_cycled: bool = False
    is_dispatched: bool = False  # whether rank 0 reads it for all ranks
    compared_passes: int = 0

    @property
    def key(self) -> tuple[Any, ...]:
        return self.made_at, self.kind


def role_of(*, trained: bool, evaluated: bool, shuffles: bool, others_train: bool) -> str:
    """``"training"``, ``"evaluation"``, or ``"unknown"`` if the loop does not show it."""
    if trained:
        return "training"
    # A shuffled loader that is only read, as for the data's mean, is not for evaluation.
    return "evaluation" if evaluated or (others_train and not shuffles) else "unknown"


class Pass:
    """Writes what happens between ``iter(loader)`` and the last step."""

    def __init__(
        self, loader: Loader, journal: Journal, budget: Budget, slot: int | None, start_up: float
    ) -> None:
        self.loader, self.slot, self.tally = loader, slot, Tally(passes=1)
        self.iterator: weakref.ref[Any] | None = None
        self.planned: int | None = None  # len(loader), if the script has asked for it
        self.without_grad = self.has_stepped = False
        self.last_update = 0.0
        self.timed_left = 0
        self._journal, self._budget, self._total = journal, budget, loader.tally
        self._keys_left, self._items_left = _FIRST_KEYS, _MOST_ITEMS
        self._writes_rows = slot is not None and loader.ranks > 1 and loader.compared_passes < 2
        self._start_up = start_up  # how long iter(loader) took. The first request may come later.
        self._began: float | None = None  # of this stretch of timed batches
        self._asked: float | None = None
        self._received: float | None = None
        self._in_step: tuple[Stamp, float] | None = None
        self._stale_before = 0.0
        self._total.passes += 1
        self.count(waiting=start_up)

    def ask(self) -> None:
        """The loop asks for a batch, so its step has ended."""
        self.end_step(now := perf_counter())
        if self._asked is None:
            self._asked = now
        self.tally.is_waiting = 1
        self.save()

    def deliver(self, stamp: Stamp, clues: Clues | None) -> None:
        now = perf_counter()
        asked, self._asked = self._asked or now, None
        self.count(batches=1, waiting=now - asked)
        self.tally.is_waiting = 0
        self.save()
        if (
            self.timed_left > 0
            and self._budget.timed > 0
            and stamp.fetch_start > self._stale_before
        ):
            self._in_step = stamp, asked
        if self.slot is not None:
            self._write_keys(stamp, clues)
        self._received = perf_counter()

    def end_step(self, now: float) -> None:
        received, step = self._received, self._in_step
        self._received = self._in_step = None
        if received is not None:
            self.count(working=max(now - received, 0.0))
        if received is not None and step is not None:
            self.timed_left -= 1
            self._budget.timed -= 1
            self._began = self._began or step[1] - self._start_up
            batch = to_batch(step[0], 0, step[1], received, max(now, received), _ZERO)
            values = {**vars(batch), "indices": None if batch.indices is None else []}
            self._journal.write(
                "batch", loader=self.loader.slot, began=self._began - _ZERO, batch=values
            )

    def finish(self) -> None:
        if not self.tally.finished:
            self.count(finished=1)
            self.loader.compared_passes += self._writes_rows
        self.tally.is_waiting = 0
        self.save()

    def close(self) -> None:
        """The loop will not ask again. Its last step ended with its last update."""
        self.end_step(self.last_update)
        if self.tally.batches == self.planned:  # Lightning never asks for one more.
            self.finish()
        self.save()

    def pause(self, start: float, end: float) -> None:
        """Leave a check out of the times, and the batches that workers made meanwhile."""
        self._in_step, self._began, self._stale_before, self._start_up = None, None, end, 0.0
        self._asked = self._asked and self._asked + end - start
        self._received = self._received and self._received + end - start

    def count(self, **amounts: float) -> None:
        for tally in (self.tally, self._total):
            for name, amount in amounts.items():
                setattr(tally, name, getattr(tally, name) + amount)

    def save(self) -> None:
        if self.slot is not None:
            self._journal.count(self.slot, self.tally)
        if self.loader.slot is not None:
            self._total.is_waiting = self.tally.is_waiting
            self._journal.count(self.loader.slot, self._total)

    def _write_keys(self, stamp: Stamp, clues: Clues | None) -> None:
        values: dict[str, Any] = {}
        if stamp.indices is not None and (self._writes_rows or self._keys_left > 0):
            rows = self._rows(stamp.indices)
            if self._keys_left > 0:
                values["keys"] = rows[: self._keys_left].tolist()
                self._keys_left -= max(len(rows), 1)
            if self._writes_rows and self.slot is not None and len(rows) <= self._budget.rows:
                self._budget.rows -= len(rows)
                self._journal.add_rows(self.slot, rows)
            elif self._writes_rows:
                self._writes_rows, values["rows_end"] = False, True
        # With indices, the samples' marks serve only to compare the ranks.
        is_wanted = stamp.indices is None or self._writes_rows
        if clues and is_wanted and min(self._items_left, self._budget.items) > 0:
            self._items_left -= max(len(clues.items), 1)
            self._budget.items -= len(clues.items)
            values |= {"items": clues.items, "all_items": clues.all_items}
        if clues and clues.draws:
            values["draws"] = clues.draws
        if values:
            self._journal.write("keys", of=self.slot, **values)

    def _rows(self, keys: Any) -> np.ndarray:
        if type(keys) is list:  # keys that are not whole numbers
            return np.array([digest(repr(plain(key))) >> 1 for key in keys], np.int64)
        rows = np.asarray(keys, np.int64)
        return rows if self.loader.subset is None else self.loader.subset[rows]
