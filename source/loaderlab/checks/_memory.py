"""``memory-growth`` and ``shared-memory``: what the workers will cost."""

import contextlib
import itertools
import shutil
import sys
from collections import deque
from typing import Any

import numpy as np
import psutil
import torch

from loaderlab.checks._probing.probe import Probe, Reporter
from loaderlab.checks._probing.samples import ARRAYS, SCALARS, parts
from loaderlab.checks._probing.walk import Walk
from loaderlab.checks._settings import Settings

_MANY_OBJECTS = 100_000
_MIB = 2**20


def check_objects(probe: Probe, settings: Settings, forked: bool) -> None:
    """Advise if the dataset holds so many Python objects that each worker's copy will matter."""
    held = Walk({"dataset": probe.dataset}, width=64).of((list, tuple, dict, set, np.ndarray))
    sizes = [(_weigh(obj), name, obj) for name, obj in held if _length(obj) >= 1000]
    count, size = (sum(weight[i] for weight, _, _ in sizes) for i in (0, 1))
    if count < _MANY_OBJECTS or size < 4 * _MIB:
        return
    _, name, largest = max(sizes, key=lambda each: each[0])
    cost = f"They take about {size / _MIB:,.0f} MiB, and each worker ends up with its own copy"
    if forked and settings.method == "fork":
        before = psutil.Process().memory_full_info().uss
        deque(_objects(itertools.islice(_items(largest), 10**6)), maxlen=0)
        after = psutil.Process().memory_full_info().uss
        cost += (
            f": reading them took a fork's own memory from {before / _MIB:,.0f} to "
            f"{after / _MIB:,.0f} MiB, which its RSS does not show"
        )
    probe.advise(
        "memory-growth",
        f"The dataset holds about {count:,} Python objects, most in {name}. {cost}.",
        "from loaderlab.storage import SharedList\n\n"
        "self.items = SharedList(items)  # or, for numbers and strings, np.array(items)",
    )


def _length(container: Any) -> int:
    if isinstance(container, np.ndarray):
        return container.size if container.dtype == object else 0
    return len(container)


def _items(container: Any) -> Any:
    if isinstance(container, dict):
        return container.items()
    return container.flat if isinstance(container, np.ndarray) else container


def _objects(items: Any, depth: int = 0) -> Any:
    for item in items:
        yield item
        if depth < 3 and not isinstance(item, SCALARS):
            if isinstance(item, (list, tuple)):
                yield from _objects(item[:10_000], depth + 1)
            else:
                yield from _objects((part for _, part in parts(item) or ()), depth + 1)


def _weigh(container: Any) -> tuple[int, int]:
    """Estimate, from a sample, how many distinct objects a container holds, and their bytes."""
    length = _length(container)
    some = list(itertools.islice(_items(container), 0, None, max(1, length // 200)))
    items = itertools.chain.from_iterable(some) if isinstance(container, dict) else some
    seen: dict[int, int] = {}
    for obj in _objects(items):
        # An object that recurs, as small integers and class names do, is one object in all.
        cached = type(obj) is int and -6 < obj < 257
        size = 100 if isinstance(obj, ARRAYS) else sys.getsizeof(obj)
        seen[id(obj)] = 0 if cached or id(obj) in seen else size
    scale = length / len(some)
    return round(scale * sum(map(bool, seen.values()))), round(scale * sum(seen.values()))


def tensors_in(batch: Any, depth: int = 0) -> list[torch.Tensor]:
    """Every tensor that a batch holds."""
    if isinstance(batch, torch.Tensor):
        return [batch]
    inside = (parts(batch) or ()) if depth < 8 else ()
    return [tensor for _, part in inside for tensor in tensors_in(part, depth + 1)]


def check_batch(reporter: Reporter, settings: Settings, batch: Any) -> None:
    """Advise if the batches in flight near the free shared memory or the limit on open files."""
    dense = (t for t in tensors_in(batch) if t.layout == torch.strided and not t.is_nested)
    # A view travels with the whole of its storage.
    storages = {s.data_ptr(): s.nbytes() for s in (tensor.untyped_storage() for tensor in dense)}
    size, batches = sum(storages.values()), settings.workers * settings.prefetch_factor
    in_flight = f"{settings.workers} workers with prefetch_factor={settings.prefetch_factor}"
    with contextlib.suppress(OSError):
        # This batch and those of the other probing workers may be in there at this moment.
        usage = shutil.disk_usage("/dev/shm")
        free = min(usage.total, usage.free + size * settings.probe_workers)
        if size * batches > free / 2:
            reporter.advise(
                "shared-memory",
                f"A batch takes {size / _MIB:,.1f} MiB of shared memory, and {in_flight} keep "
                f"{batches:,} of them: {size * batches / _MIB:,.0f} MiB of the "
                f"{free / _MIB:,.0f} MiB that are free.",
                "DataLoader(..., prefetch_factor=1)  # or fewer workers, or uint8 images\n"
                "# Return x.clone() for a view of a large tensor. In Docker, raise --shm-size.",
            )
    with contextlib.suppress(ImportError):
        import resource

        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if settings.shares_by_descriptor and len(storages) * (batches + 1) > limit / 2 > 0:
            reporter.advise(
                "shared-memory",
                f"A batch has {len(storages):,} separate tensors, each of which keeps a file "
                f"open, and {in_flight} keep {batches:,} batches. The limit is {limit:,} files.",
                "from loaderlab.collate import send_inline\n\n"
                "DataLoader(..., collate_fn=send_inline(collate))  # or join them in one tensor",
            )
