"""Reading a directory that DataSaver, or the Waldo project, wrote."""

import operator
import os
from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch.utils.data import Dataset

from loaderlab.storage._arrays import load, same_size
from loaderlab.storage._cache import SlotCache, reserve
from loaderlab.storage._files import file_size, read_file
from loaderlab.storage._guard import OverwriteGuard
from loaderlab.storage._layouts import Layout, find_layout
from loaderlab.storage._names import Fields

# One more attempt is enough, unless a writer replaces the index again and again.
_ATTEMPTS_TO_OPEN = 10


def _open(layout: Layout) -> tuple[dict[str, Fields], OverwriteGuard]:
    for _ in range(_ATTEMPTS_TO_OPEN):
        guard = OverwriteGuard(layout)
        items = layout.read_index()
        if guard.note(items):
            return items, guard
    raise RuntimeError(
        f"{layout.index} changed each time that it was read. Wait until its writer has finished."
    )


def _load_item(raws: list[np.ndarray], paths: list[str], fields: Fields) -> dict[str, np.ndarray]:
    arrays = dict(zip(fields, map(load, raws, paths, fields), strict=True))
    image, mask = arrays["img"], arrays.get("mask")
    if mask is not None and not same_size(image.shape, mask.shape):
        raise ValueError(
            f"{paths[fields.index('img')]} has shape {image.shape} but "
            f"{paths[fields.index('mask')]} has shape {mask.shape}: they differ in height or "
            "width. Write the item again, or remove its line from the index."
        )
    return arrays


class WaldoDataset(Dataset[Any]):
    """A map-style dataset over a directory that :class:`~loaderlab.storage.DataSaver` wrote.

    ``dataset[i]`` reads the ``i``-th item of the index, and gives its name and a tensor for each
    of its fields, such as ``{"name": str, "img": Tensor, "mask": Tensor}``, with shapes and dtypes
    as written. The tensors are new each time, so changing them in place is safe. Nothing is ever
    unpickled, and no file outside the directory is read. :doc:`/storing` has the details and the
    format.

    The name comes from the Waldo segmentation project, where this design was proposed. That
    project itself writes a different layout, with ``image_ids.txt`` and one folder for each field.
    This class opens that layout too.

    Args:
        directory: The directory that holds ``index.txt`` or ``image_ids.txt``.
        cache: Keep what was read in one block of shared memory. An item that any worker has
            read is not read from its files again, in this epoch or a later one.
        transform: Called with each item's dict, after the cache; its result is the sample.
        cache_limit: The most bytes that the cache may take; 1 GiB unless given. On Linux it also
            takes at most half of what is free in ``/dev/shm``. Room goes to the first items of
            the index; if that is not all of them, the constructor warns once.

    Raises:
        FileNotFoundError: The index is missing or, when an item is read, one of its files.
        ValueError: A file is truncated, damaged or does not match its partner. The message
            names it.
        RuntimeError: An item is read after the dataset has been overwritten. Appending to it,
            or editing its index, does not disturb a dataset that is open.

    Example:
        >>> import tempfile, torch
        >>> from loaderlab.storage import DataSaver
        >>> folder = tempfile.TemporaryDirectory()
        >>> with DataSaver(folder.name) as saver:
        ...     saver.write_image("page", {"img": torch.rand(3, 8, 6), "mask": torch.ones(8, 6)})
        ...     saver.write_index()
        >>> item = WaldoDataset(folder.name, cache=True)[0]
        >>> item["name"], item["img"].shape
        ('page', torch.Size([3, 8, 6]))
        >>> folder.cleanup()
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        cache: bool = False,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        *,
        cache_limit: float = 2**30,
    ) -> None:
        if not isinstance(cache, bool | np.bool_):
            raise TypeError(f"cache must be True or False, not {cache!r}. A size is cache_limit.")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of one item, not {transform!r}.")
        if isinstance(cache_limit, bool) or not isinstance(cache_limit, int | float | np.number):
            raise TypeError(f"cache_limit must be a number of bytes, not {cache_limit!r}.")
        if not cache_limit >= 0:
            raise ValueError(f"cache_limit must be 0 bytes or more, not {cache_limit!r}.")
        self.transform = transform
        self._layout = find_layout(os.path.realpath(directory))
        items, self._guard = _open(self._layout)

        # Flat objects, because each forked worker would end up copying a list of strings.
        self._names = "".join(items)
        self._bounds = np.cumsum([0, *map(len, items)])
        # Each different list of fields once, and for each item the number of its list.
        numbers: dict[Fields, int] = {}
        self._field_numbers = np.array(
            [numbers.setdefault(fields, len(numbers)) for fields in items.values()], np.int32
        )
        self._field_lists = tuple(numbers)
        self._first_slots = np.cumsum([0, *map(len, items.values())])

        self._cache: SlotCache | None = None
        if cache:
            sizes = (tuple(map(file_size, self._layout.paths(*item))) for item in items.items())
            self._cache = reserve(sizes, len(items), int(min(cache_limit, 2**62)))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: SupportsIndex) -> Any:
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"Index {position} is out of range for {len(self)} items.")
        position %= len(self)
        name = self._names[self._bounds[position] : self._bounds[position + 1]]
        fields = self._field_lists[self._field_numbers[position]]
        paths = self._layout.paths(name, fields)

        if self._cache is None:
            arrays = _load_item(self._read(paths), paths, fields)
        else:
            slots = range(self._first_slots[position], self._first_slots[position + 1])
            raws = [raw for slot in slots if (raw := self._cache.get(slot)) is not None]
            if len(raws) < len(slots):
                raws = self._read(paths)
            arrays = _load_item(raws, paths, fields)
            # Only now, so that a damaged file can still be repaired.
            for slot, raw in zip(slots, raws, strict=True):
                self._cache.put(slot, raw)

        item: dict[str, Any] = {"name": name}
        for field, array in arrays.items():
            item[field] = torch.from_numpy(array)
        return item if self.transform is None else self.transform(item)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} items in {self._layout.directory!r}>"

    def _read(self, paths: list[str]) -> list[np.ndarray]:
        raws = []
        try:
            for path in paths:
                raws.append(read_file(path))
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{path} is missing, though {os.path.basename(self._layout.index)} lists its "
                "item. Restore the file, or correct or remove that line."
            ) from None
        finally:  # Also after an error, because an overwrite is then the real cause.
            self._guard.check(paths)
        return raws
