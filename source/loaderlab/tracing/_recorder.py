"""Note what the main process sees of a watched loader, batch by batch."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from loaderlab.tracing._cycle import CycleSpotter
from loaderlab.tracing._pairing import Pairing
from loaderlab.tracing._records import Epoch, Run
from loaderlab.tracing._stamps import Stamp, Stamped, Stamper, to_batch

_passes: "weakref.WeakValueDictionary[int, Pass]" = weakref.WeakValueDictionary()


def _live_passes() -> list["Pass"]:
    """Those of all watched loaders. Another thread may begin one meanwhile."""
    return [each for reference in _passes.valuerefs() if (each := reference()) is not None]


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
    cycled: bool = False


class Recorder:
    """The record of a watched loader, which its shallow and rebuilt copies share."""

    def __init__(self, profile: bool, own_loop: bool = False) -> None:
        self.profile = profile
        self.deliveries: list[_Delivery] = []
        self.passes: list[_PassTimes] = []
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.spotter = None if own_loop else CycleSpotter()
        self.pairing = Pairing([])  # of the latest pass
        self.has_received = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorder, (self.profile,), {"deliveries": self.deliveries, "passes": self.passes}

    def stamper(self, loader: DataLoader) -> Stamper:
        iterable = isinstance(loader.dataset, IterableDataset)
        batched = loader.batch_sampler is not None
        return Stamper(batched=batched, iterable=iterable, profile=self.profile)

    def receive(self, parcel: tuple[Any, Stamped]) -> Any:
        batch, stamped = parcel
        self.has_received = True
        self.pairing.add(batch, stamped.stamp)
        return batch

    def snapshot(self) -> Run:
        for each in _live_passes():
            if each.recorder is self and each.has_given_all():
                each.leave()
        zero = self.passes[0].start if self.passes else 0.0
        batches = [
            to_batch(each.stamp, each.epoch, each.wait_start, each.received, each.step_end, zero)
            for each in self.deliveries
        ]
        epochs = [
            Epoch(each.start - zero, each.end - zero, each.finished, _cycled=each.cycled)
            for each in self.passes
        ]
        return Run(batches, epochs)


class Pass:
    """One epoch's iterator. Unlike a generator, it goes on after an error, as torch's does."""

    def __init__(
        self,
        recorder: Recorder,
        layers: list[Any],
        start: Callable[[], Iterator[Any]],
        length: Callable[[], int | None],
    ) -> None:
        self.recorder, self._epoch, self._length = recorder, len(recorder.passes), length
        self._in_step: _Delivery | None = None
        self._asked: float | None = None
        self._count, self._has_left = 0, False
        self._wrapper = type(layers[0]).__name__ if layers[1:] else None
        for other in _live_passes():
            if other.has_given_all() or (other.recorder is recorder and other._count > 1):
                other.leave()
            elif other.recorder is recorder:
                other._has_left = True  # A look at the first batch, maybe long ago, is no step.
        now = perf_counter()
        self._times = _PassTimes(now, now)
        recorder.passes.append(self._times)
        recorder.pairing = Pairing(layers)
        self._batches = start()
        self._times.end = perf_counter()
        _passes[id(self)] = self

    def __iter__(self) -> "Pass":
        return self

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name == "_batches":
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __next__(self) -> Any:
        recorder, times = self.recorder, self._times
        if self._asked is None:  # After a timeout or an error, the same wait goes on.
            self._asked = self._end_step()
            self._in_step, self._has_left, times.finished = None, False, False
        try:
            batch = next(self._batches)
        except StopIteration:
            if not times.finished:
                times.end, times.finished = perf_counter(), True
                recorder.pairing.clear()
                if self._count and recorder.spotter:
                    times.cycled = recorder.spotter.at_end(self)
            raise
        times.end = now = perf_counter()
        stamp = recorder.pairing.take(batch, now)
        self._in_step, self._asked = _Delivery(self._epoch, stamp, self._asked, now, now), None
        recorder.deliveries.append(self._in_step)
        self._count += 1
        if self._count == 1:
            self._note_first(batch)
        return batch

    def _note_first(self, batch: object) -> None:
        recorder = self.recorder
        if recorder.spotter:
            recorder.spotter.first(batch)
        if self._wrapper and not (recorder.has_received or recorder.pairing.loads_elsewhere):
            warnings.warn(
                f"This {self._wrapper} gave a batch without iterating the DataLoader that it "
                "holds, so only waiting and steps are recorded. Watch the DataLoader before you "
                "wrap it.",
                stacklevel=3,
            )

    def _end_step(self) -> float:
        now = perf_counter()
        if self._in_step is not None:
            self._in_step.step_end = self._times.end = now
        return now

    def has_given_all(self) -> bool:
        """Whether the loop is at the step of batch number ``len(loader)``."""
        return self._in_step is not None and self._count == self._length()

    def leave(self) -> None:
        """End the last step, at the first sign that the loop will not ask for another batch.

        Lightning and Trainer call ``next`` exactly ``len(loader)`` times, and so never get
        ``StopIteration``. If the loop does ask again, that corrects what is noted here.
        """
        if self._in_step is not None and not self._has_left:
            self._end_step()
            self._has_left, self._times.finished = True, self.has_given_all()

    def __del__(self) -> None:
        self.leave()
