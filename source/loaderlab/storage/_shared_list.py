"""A list that workers can read without copying it."""

import operator
import pickle
from array import array
from collections.abc import Iterable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np
import torch

T = TypeVar("T")


class _Packer(pickle.Pickler):
    def __init__(self, data: bytearray, definitions: set[Any]) -> None:
        super().__init__(SimpleNamespace(write=data.extend), pickle.HIGHEST_PROTOCOL)
        self._definitions = definitions

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType) and obj.__module__ == "__main__":
            self._definitions.add(obj)
        elif (
            type(obj) is torch.Tensor
            and obj.layout == torch.strided
            and obj.untyped_storage().nbytes() > obj.numel() * obj.element_size()
        ):
            # Pickled as it is, each row of a large tensor would bring the whole tensor along.
            own = obj.detach().clone().requires_grad_(obj.requires_grad)
            return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


class SharedList(Sequence[T]):
    """A read-only sequence of Python objects that workers share without copying.

    Reading an object in a ``list`` writes to its reference count, so each forked worker ends up
    with its own copy; a spawned worker is sent one. Here the items are pickled into one flat
    tensor, with their offsets in a second. Forked workers only read those pages. For spawn and
    forkserver, torch moves both tensors to shared memory, where they must fit.

    Each access unpickles a new copy of the item, so changing that copy does not change the list.
    A slice gives a ``list``. The idea is Detectron2's.

    Args:
        items: Objects that ``pickle`` accepts. Pass a generator, and they never all exist at once.

    Raises:
        TypeError: An item cannot be pickled. The message gives its position.

    Example:
        >>> records = SharedList({"path": f"{i}.jpg", "label": i % 2} for i in range(1000))
        >>> len(records), records[7]
        (1000, {'path': '7.jpg', 'label': 1})
    """

    def __init__(self, items: Iterable[T]) -> None:
        data, bounds = bytearray(), array("q", [0])
        definitions: set[Any] = set()
        for position, item in enumerate(items):
            try:
                _Packer(data, definitions).dump(item)
            except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
                raise TypeError(
                    f"Item {position} cannot be pickled ({error}). Store plain data, such as a "
                    "path in place of an open file, and build the object in __getitem__."
                ) from error
            bounds.append(len(data))
        self._length = len(bounds) - 1
        self._data = torch.from_numpy(np.frombuffer(data, np.uint8))
        self._bounds = torch.from_numpy(np.array(bounds, np.int64))
        # Hidden in the bytes, a notebook's classes would not be sent along by loaderlab.setup().
        self._definitions = tuple(definitions)

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[i] for i in range(*index.indices(self._length))]
        position = operator.index(index)
        if not -self._length <= position < self._length:
            raise IndexError(f"Index {position} is out of range for {self._length} items.")
        position %= self._length
        # A view kept between calls would dangle once torch moves the tensors to shared memory.
        start, end = self._bounds.numpy()[position : position + 2].tolist()
        return pickle.loads(self._data.numpy()[start:end].tobytes())

    def __repr__(self) -> str:
        size = self._data.nbytes + self._bounds.nbytes
        return f"<{type(self).__name__} of {self._length:,} items in {size:,} bytes>"
