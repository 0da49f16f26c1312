"""Notice that ``itertools.cycle`` consumes a loader, and so will replay its first epoch."""

import gc
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, GeneratorType

# A scan visits every object of the program. A loop that keeps its batches for another reason
# must not pay for that in each epoch, and a cycle shows in the first epoch that it reads.
_MOST_SCANS = 3
_DEPTH = 6  # how far below a cycle the iterator may lie, as in cycle(enumerate(zip(a, b)))


class CycleSpotter:
    """Use one for each loader. It keeps no batch alive."""

    def __init__(self) -> None:
        self._first: Callable[[], object] | None = None
        self._scans = 0

    def first(self, batch: object) -> None:
        """Note the first batch of an epoch, which a cycle would keep."""
        self._first = _weak_part(batch)

    def at_end(self, iterator: object) -> bool:
        """While ``iterator`` raises ``StopIteration``: is a cycle consuming it?"""
        frames = _generator_frames()
        if self._first is not None and self._first() is not None:
            most = _MOST_SCANS
        else:
            # Plain values cannot be followed, and a generator may pass on a copy of each batch,
            # as accelerate's does for a GPU.
            most = 1 if self._first is None or frames else 0
        if self._scans >= most:
            return False
        cycles = [each for each in gc.get_objects() if type(each) is itertools.cycle]
        found = any(_reads(cycle, iterator, frames, _DEPTH) for cycle in cycles)
        self._scans += not found
        return found


def _weak_part(batch: object) -> Callable[[], object] | None:
    """A weak reference to the batch or to something in it; ``None`` if it has only plain values."""
    if not isinstance(batch, (Mapping, list, tuple)):
        try:
            return weakref.ref(batch)
        except TypeError:
            return None
    parts = itertools.islice(batch.values() if isinstance(batch, Mapping) else batch, 16)
    return next(filter(None, map(_weak_part, parts)), None)


def _generator_frames() -> list[FrameType]:
    frames, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            frames.append(frame)
        frame = frame.f_back
    return frames


def _reads(source: object, iterator: object, frames: list[FrameType], depth: int) -> bool:
    if source is iterator:
        return True
    if type(source) is GeneratorType:
        return source.gi_frame in frames
    if not depth or not (type(source) in (tuple, dict) or issubclass(type(source), Iterator)):
        return False
    return any(_reads(part, iterator, frames, depth - 1) for part in gc.get_referents(source))
