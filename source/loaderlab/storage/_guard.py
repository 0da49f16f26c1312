"""Notice that a dataset was overwritten after a reader had opened it.

The format records no identity, so the evidence is the size and the time of files. An overwrite
removes the index, then every file that the index lists, and only then brings in new files. So what
a reader has just read is from the dataset that it opened:

- if the index is still the same file, which is the usual case and costs one ``stat``;
- or, since an append and an edit also change the index, if one of a few files that the reader
  noted at the start is still the same. Because an edit can hide those files from an overwrite,
  the files that were read must then also be older than the reader.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from loaderlab.storage._files import locate
from loaderlab.storage._layouts import Layout
from loaderlab.storage._names import Fields

# Several, because a user may delete or repair some items.
_NOTED_FILES = 16
# FAT, exFAT and HFS+ round a file's time to a multiple of this, in nanoseconds.
_ROUNDED_TIME = 10**7

Identity = tuple[int, int, int]


def _status(path: str) -> os.stat_result | None:
    with suppress(OSError):
        return os.stat(path)
    with suppress(OSError, ValueError):
        return os.stat(locate(path))
    return None


def _identity(path: str) -> Identity | None:
    if (status := _status(path)) is None:
        return None
    # A copy that keeps its time counts as the same file, unless times are too coarse to rely on.
    inode = status.st_ino if status.st_mtime_ns % _ROUNDED_TIME == 0 else 0
    return status.st_mtime_ns, status.st_size, inode


class OverwriteGuard:
    """Create it, read the index, and call ``note``. After that it never changes."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._index = _identity(layout.index)
        # The clock of the machine that wrote the dataset may be ahead of this one.
        self._opened = max(time.time_ns(), self._index[0] if self._index else 0)
        self._noted: list[tuple[str, Identity]] = []

    def note(self, items: dict[str, Fields]) -> bool:
        """Note some of the items' files. False if the index has been replaced in the meantime."""
        for name in islice(items, 0, None, len(items) // _NOTED_FILES + 1):
            (path,) = self._layout.paths(name, ["img"])
            if identity := _identity(path):
                self._noted.append((path, identity))
        return _identity(self._layout.index) == self._index

    def check(self, paths: Iterable[str]) -> None:
        """Call this after reading ``paths``, or failing to. It raises if they may be new."""
        index = _identity(self._layout.index)
        if index == self._index:
            return
        # While there is an index, a missing file is damage, which has its own error.
        are_old = all(
            status.st_mtime_ns <= self._opened if status else index is not None
            for status in map(_status, paths)
        )
        if not (are_old and any(_identity(path) == noted for path, noted in self._noted)):
            raise RuntimeError(
                f"The dataset in {self._layout.directory} has been overwritten or removed since "
                "this WaldoDataset was created, so its items would be a mix of two versions. "
                "Create the WaldoDataset again, and any DataLoader that uses it."
            ) from None
