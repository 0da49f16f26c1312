"""A cache of file contents that all workers fill and read.

Every file has its slot from the start, so there is no allocation to agree on and no lock for a
killed worker to take with it. A slot counts only once its flag is set, which happens last. Two
workers that fill the same slot write the same bytes.
"""

import shutil
import sys
import warnings
from array import array
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch


def _free_shared_memory() -> int | None:
    if sys.platform != "linux":  # Elsewhere it has no allowance of its own.
        return None
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return 0


class SlotCache:
    """One block of shared memory: a flag for each slot, then the slots.

    Slot ``i`` spans ``bounds[i]:bounds[i + 1]``. Nothing is left behind by a process that is
    killed, because torch's shared memory lives only as long as some process holds it.
    """

    def __init__(self, bounds: np.ndarray, block: torch.Tensor | None = None) -> None:
        if block is None:
            block = torch.empty(int(bounds[-1]), dtype=torch.uint8, device="cpu").share_memory_()
            block.numpy()[: bounds[0]] = 0
        self._bounds = bounds
        # No lasting numpy view: torch moves the block if the sharing strategy changes.
        self._block = block
        ForkingPickler.register(SlotCache, SlotCache._for_worker)

    def _for_worker(self) -> tuple[Any, ...]:
        return SlotCache, (self._bounds, self._block)

    def __reduce__(self) -> tuple[Any, ...]:
        # An ordinary pickle cannot share memory, and should not swell by the cache's content.
        return SlotCache, (self._bounds,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SlotCache":
        return self

    def get(self, slot: int) -> np.ndarray | None:
        """A copy of what the slot holds, or ``None``."""
        block = self._block.numpy()
        if slot + 1 >= len(self._bounds) or not block[slot]:
            return None
        return block[self._bounds[slot] : self._bounds[slot + 1]].copy()

    def put(self, slot: int, raw: np.ndarray) -> None:
        """Keep ``raw``, if there is such a slot and it has that size."""
        if slot + 1 >= len(self._bounds):
            return
        block = self._block.numpy()
        start, end = self._bounds[slot], self._bounds[slot + 1]
        if end - start == len(raw) and not block[slot]:
            block[start:end] = raw
            block[slot] = 1


def reserve(items: Iterable[tuple[int, ...]], count: int, limit: int) -> SlotCache | None:
    """A cache for the first of ``count`` items, given as the sizes of their files.

    It warns if some do not fit: here, once, and not later in every worker of every epoch.
    """
    reason = f"cache_limit is {limit:,} bytes. Raise it to keep more."
    free = _free_shared_memory()
    if free is not None and free // 2 < limit:
        limit = free // 2
        reason = (
            f"it may take half of the {free:,} bytes free in /dev/shm, since batches need the "
            "rest. Enlarge /dev/shm (in Docker: --shm-size) to keep more."
        )
    sizes, kept, used = array("q"), 0, 0
    for files in items:
        used += sum(files) + len(files)
        if used > limit:
            break
        sizes.extend(files)
        kept += 1

    cache = None
    if kept:
        try:
            cache = SlotCache(np.cumsum(np.insert(np.asarray(sizes), 0, len(sizes))))
        except RuntimeError as error:
            kept, reason = 0, f"shared memory was refused ({error}). Lower cache_limit."
    if kept < count:
        warnings.warn(
            f"The cache has room for {kept:,} of {count:,} items, and the others will be read "
            f"from disk every time: {reason}",
            stacklevel=3,
        )
    return cache
