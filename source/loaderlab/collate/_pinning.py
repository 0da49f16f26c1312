"""Letting ``pin_memory=True`` reach into a dataclass.

torch enters dicts, tuples and lists. Anything else it pins only through a ``pin_memory``
method, and passes over in silence otherwise. A batch must be of the samples' own class, so the
method has to go on that class: a subclass would be another type, and an instance attribute
fails with ``slots=True`` and shows up in ``vars(batch)``.
"""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from operator import methodcaller
from typing import Any

from torch.utils.data import get_worker_info

from ._containers import entries, map_leaves, rebuild


def pin_memory(self: Any) -> Any:
    """A copy of this dataclass with its tensors pinned. Added by ``loaderlab.collate``."""
    new = {
        name: map_leaves(methodcaller("pin_memory"), value, _can_be_pinned)
        for name, value in (entries(self) or {}).items()
    }
    return rebuild(self, new, other_attributes=True)


def _can_be_pinned(value: Any) -> bool:
    return callable(getattr(type(value), "pin_memory", None))


def make_pinnable(kind: Any) -> None:
    """Give the dataclass ``kind`` a ``pin_memory`` method, unless it has that name in use."""
    if not hasattr(kind, "pin_memory") and "pin_memory" not in kind.__dataclass_fields__:
        kind.pin_memory = pin_memory
    if getattr(kind, "pin_memory", None) is pin_memory and get_worker_info() is not None:
        # Pinning happens in the main process, which has its own copy of the class.
        ForkingPickler.register(kind, _reduce)


def _reduce(batch: Any) -> tuple[Any, ...]:
    create, arguments, *rest = batch.__reduce_ex__(4)
    return (_arrive, (type(batch), create, arguments), *rest)


def _arrive(kind: Any, create: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    make_pinnable(kind)
    return create(*arguments)
