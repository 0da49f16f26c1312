"""Stamp each batch, in the process that makes it, with its indices and times."""

import os
from array import array
from collections.abc import Sequence
from time import (
    perf_counter,  # one clock for all processes on Linux, macOS and Windows
    process_time,
    thread_time,
)
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from loaderlab._torch import Fetch
from loaderlab.tracing._cpus import usable_cpus
from loaderlab.tracing._hotspots import describe
from loaderlab.tracing._profiler import Profile, Samples
from loaderlab.tracing._records import Batch
from loaderlab.tracing._usage import Meter, Usage, seconds_queued


class Stamp(NamedTuple):
    indices: Sequence[Any] | None
    worker: int | None
    pid: int
    size: int
    fetch_start: float
    collate_start: float
    collate_end: float
    arrived: float | None = None
    pin_end: float | None = None
    counted: bool = True
    usage: Usage | None = None
    samples: Samples | None = None


def to_batch(
    stamp: Stamp, epoch: int, wait_start: float, received: float, step_end: float, zero: float
) -> Batch:
    """The public record, with its times counted from ``zero``. Call it in the loop's process."""
    profile: dict[str, dict[str, float]] | None = None
    if stamp.samples is not None:
        profile = {}
        for (phase, place), seconds in stamp.samples.items():
            names, name = profile.setdefault(phase, {}), describe(place)
            names[name] = names.get(name, 0.0) + seconds
    return Batch(
        epoch,
        None if stamp.indices is None else list(stamp.indices),
        stamp.worker,
        stamp.pid,
        stamp.size,
        stamp.fetch_start - zero,
        stamp.collate_start - zero,
        stamp.collate_end - zero,
        wait_start - zero,
        received - zero,
        step_end - zero,
        None if stamp.arrived is None else stamp.arrived - zero,
        None if stamp.pin_end is None else stamp.pin_end - zero,
        stamp.counted,
        stamp.usage,
        profile,
    )


class Stamped:
    """A stamp that follows its batch in a tuple, so it is unpickled and pinned right after it."""

    __slots__ = ("stamp",)

    def __init__(self, stamp: Stamp) -> None:
        self.stamp = stamp

    def pin_memory(self) -> "Stamped":
        return Stamped(self.stamp._replace(pin_end=perf_counter()))

    def __reduce__(self) -> tuple[Any, ...]:
        # Each class that a pickle names is looked up on both sides, for every batch.
        indices, *rest = self.stamp
        return _restamp, (indices.tobytes() if isinstance(indices, array) else indices, *rest)


def _restamp(indices: Any, *rest: Any) -> Stamped:
    *made, _arrived, _pin_end, counted, usage, samples = rest
    indices = array("q", indices) if isinstance(indices, bytes) else indices
    now = perf_counter()
    if usage is not None:
        usage["loop"] = [now, process_time(), seconds_queued("self")]
    return Stamped(Stamp._make((indices, *made, now, None, counted, usage, samples)))


class Stamper:
    """A fetch hook whose batches are ``(batch, Stamped)``."""

    def __init__(self, *, batched: bool, iterable: bool, profile: bool = False) -> None:
        self.batched, self.iterable, self.profile = batched, iterable, profile
        self.cpus = usable_cpus()  # asked here, because a worker may be tied to one CPU

    def __call__(self, fetch: Fetch, collate_fn: Fetch) -> tuple[Fetch, Fetch]:
        info = get_worker_info()
        worker, pid = None if info is None else info.id, os.getpid()
        batched, iterable, is_profiled = self.batched, self.iterable, self.profile
        meter, collate_start, streamed, profile = Meter(self.cpus), 0.0, 1, None
        making = making_cpu = 0.0  # since the meter's last reading

        def timed_collate(samples: Any) -> Any:
            nonlocal collate_start, streamed
            if iterable and batched:
                streamed = len(samples)
            collate_start = perf_counter()
            if profile is not None:
                profile.phase, profile.since = "collate", collate_start
            return collate_fn(samples)

        def stamped_fetch(request: Any) -> Any:
            nonlocal profile, making, making_cpu
            indices, counted = (None, batched) if iterable else _as_indices(request, batched)
            profile = Profile() if is_profiled else None
            try:
                cpu, start = thread_time(), perf_counter()
                batch = fetch(request)
                end, cpu = perf_counter(), thread_time() - cpu
            finally:
                samples = None if profile is None else profile.stop()
            size = streamed if indices is None else len(indices)
            making, making_cpu, usage = making + end - start, making_cpu + cpu, None
            if end >= meter.due:
                usage = meter.read(batch, making, making_cpu)
                making = making_cpu = 0.0
            made = indices, worker, pid, size, start, collate_start, end
            # Stamp(...) would be one more call of a Python function for every batch.
            stamp = tuple.__new__(Stamp, (*made, None, None, counted, usage, samples))
            return batch, Stamped(stamp)

        return stamped_fetch, timed_collate


def _as_indices(request: Any, batched: bool) -> tuple[Sequence[Any], bool]:
    """The keys in a request, and whether each is known to stand for one sample."""
    if not (is_many := type(request) is list):
        if hasattr(request, "tolist"):  # a tensor or an array
            request = request.tolist()
        # Without automatic batching a request is one key, unless the sampler itself yields lists.
        is_many = isinstance(request, (list, range)) or (batched and hasattr(request, "__len__"))
    keys = request if is_many else [request]
    try:
        return array("q", keys), is_many  # a fifth of a list's memory, which a long watch feels
    except (TypeError, OverflowError):
        return list(keys), is_many
