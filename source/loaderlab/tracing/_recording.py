"""``trace`` and ``watch``: note what the main process sees, batch by batch."""

import itertools
import operator
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from loaderlab._torch import copy_loader, hooked_class, stop_workers
from loaderlab.tracing._records import Epoch, Run
from loaderlab.tracing._stamps import Stamp, Stamped, Stamper, to_batch


def trace(
    loader: DataLoader,
    *,
    epochs: int = 1,
    max_batches: int | None = None,
    step: Callable[[Any], object] | None = None,
) -> Run:
    """Run a loader, and record which process did what and when.

    The batches are those that a ``for`` loop would get, and random numbers are used up as that
    loop would use them. The loader keeps its attributes and any workers it has running: the
    trace starts its own, and ends them, also when an error passes through.

    Args:
        loader: A ``DataLoader``, or an instance of a subclass.
        epochs: How many passes to make.
        max_batches: End each pass after this many batches. An endless dataset needs it.
        step: Called with each batch, standing for the training step.

    Example:
        >>> from loaderlab.toy import ToyDataset
        >>> run = trace(DataLoader(ToyDataset(6), batch_size=4))
        >>> [batch.indices for batch in run.batches]
        [[0, 1, 2, 3], [4, 5]]
    """
    _check_count("epochs", epochs)
    if max_batches is not None:
        _check_count("max_batches", max_batches)
    if step is not None and not callable(step):
        raise TypeError(f"step is {step!r}, but it must be a function that takes a batch.")
    watched = watch(loader)
    try:
        for _ in range(epochs):
            batches = iter(watched)
            for batch in itertools.islice(batches, max_batches):
                if step is not None:
                    step(batch)
            batches.end_step()
            del batches  # as a loop does, so that two epochs' workers never overlap
    finally:
        for iterator in list(watched._recorder.iterators):
            stop_workers(iterator)
    run: Run = watched.run
    return run


def watch(loader: DataLoader) -> Any:
    """Return a stand-in for a loader that records your own training loop.

    The stand-in is an instance of the loader's class, with the same dataset, sampler and
    settings, and one more attribute: ``run``, the :class:`~loaderlab.tracing.Run` so far. Use it
    in the loader's place from then on. A step is the time from receiving one batch to asking
    for the next. The record grows by 8 bytes a sample and under 1 kB a batch.

    Example:
        >>> from loaderlab.toy import ToyDataset
        >>> loader = watch(DataLoader(ToyDataset(), batch_size=8))
        >>> for epoch in range(2):
        ...     for batch in loader:
        ...         pass
        >>> [batch.epoch for batch in loader.run.batches]
        [0, 0, 0, 1, 1, 1]
    """
    if not issubclass(type(loader), DataLoader):
        raise TypeError(
            f"Expected a torch DataLoader, but got {type(loader).__name__}. Wrap a dataset as "
            "DataLoader(dataset); for a wrapper around a loader, pass the loader inside it."
        )
    loader, _ = unwatch(loader)
    recorder = _Recorder(type(loader))
    stamper = Stamper(
        batched=loader.batch_sampler is not None,
        iterable=isinstance(loader.dataset, IterableDataset),
    )
    hooked = hooked_class(type(loader), stamper, recorder.iterators.add, recorder.receive)
    watched = copy_loader(loader, type(hooked.__name__, (_Watching, hooked), {}))
    vars(watched)["_recorder"] = recorder
    return watched


def unwatch(loader: DataLoader) -> tuple[DataLoader, Run | None]:
    """A plain loader with a watched one's settings, and its record; others pass through."""
    if not isinstance(loader, _Watching):
        return loader, None
    plain = copy_loader(loader, loader._recorder.loader_class)
    del vars(plain)["_recorder"]
    return plain, loader.run


def _check_count(name: str, value: int) -> None:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, but it must be a whole number.")
    if operator.index(value) < 0:
        raise ValueError(f"{name} is {value}, but it must be 0 or more.")


@dataclass(slots=True)
class _Delivery:
    epoch: int
    stamp: Stamp
    wait_start: float
    received: float
    step_end: float


@dataclass(slots=True)
class _PassTimes:
    start: float
    end: float
    finished: bool = False


@dataclass
class _Recorder:
    loader_class: type[DataLoader]
    deliveries: list[_Delivery] = field(default_factory=list)
    passes: list[_PassTimes] = field(default_factory=list)
    iterators: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)
    # What torch has delivered and the loop has not seen. A subclass's __iter__ stands between
    # the two, and may read ahead, drop batches or change them.
    arrived: deque[tuple[Any, Stamp]] = field(default_factory=lambda: deque(maxlen=8))

    def receive(self, parcel: tuple[Any, Stamped]) -> Any:
        batch, stamped = parcel
        self.arrived.append((batch, stamped.stamp))
        return batch

    def stamp_of(self, batch: object, now: float) -> Stamp:
        if not self.arrived:  # the subclass made this one itself
            return Stamp(None, None, os.getpid(), 0, now, now, now)
        position = next((i for i, (each, _) in enumerate(self.arrived) if each is batch), 0)
        for _ in range(position):
            self.arrived.popleft()
        return self.arrived.popleft()[1]

    def snapshot(self) -> Run:
        zero = self.passes[0].start if self.passes else 0.0
        batches = [
            to_batch(each.stamp, each.epoch, each.wait_start, each.received, each.step_end, zero)
            for each in self.deliveries
        ]
        return Run(batches, [Epoch(p.start - zero, p.end - zero, p.finished) for p in self.passes])


class _Watching:
    """What a watched loader has on top of its own class."""

    _recorder: _Recorder

    @property
    def run(self) -> Run:
        return self._recorder.snapshot()

    def __iter__(self) -> "_Pass":
        return _Pass(self._recorder, super().__iter__)  # type: ignore[misc]


class _Pass:
    """One epoch's iterator. Unlike a generator, it goes on after an error, as torch's does."""

    def __init__(self, recorder: _Recorder, start: Callable[[], Iterator[Any]]) -> None:
        self._recorder, self._epoch = recorder, len(recorder.passes)
        self._in_step: _Delivery | None = None
        self._asked: float | None = None
        now = perf_counter()
        self._times = _PassTimes(now, now)
        recorder.passes.append(self._times)
        recorder.arrived.clear()
        self._batches = start()
        self._times.end = perf_counter()

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name == "_batches":
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __next__(self) -> Any:
        if self._asked is None:  # After a timeout or an error, the same wait goes on.
            self._asked = self.end_step()
        try:
            batch = next(self._batches)
        except StopIteration:
            if not self._times.finished:
                self._times.end, self._times.finished = perf_counter(), True
            raise
        self._times.end = now = perf_counter()
        stamp = self._recorder.stamp_of(batch, now)
        self._in_step = _Delivery(self._epoch, stamp, self._asked, now, now)
        self._asked = None
        self._recorder.deliveries.append(self._in_step)
        return batch

    def end_step(self) -> float:
        now = perf_counter()
        if self._in_step is not None:
            self._in_step.step_end = self._times.end = now
            self._in_step = None
        return now
