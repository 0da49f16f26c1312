"""Take a sample of any structure apart, and describe its fields."""

import contextlib
import dataclasses
import enum
import hashlib
import numbers
import pickle
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")
Digests = dict[str, int]
SCALARS = (int, float, complex, str, bytes, type(None), np.generic)
ARRAYS = (torch.Tensor, np.ndarray)
_MOST_BYTES = 2**24

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60
_short.maxlist = _short.maxtuple = 8


def fields(value: Any) -> dict[str, Any]:
    """The leaves of a sample or batch by path, as in ``{"['boxes'][0]": tensor}``.

    A long list, or a list of scalars of one type, is one leaf.
    """
    found: dict[str, Any] = {}

    def enter(path: str, node: Any, depth: int) -> None:
        children = None if depth > 6 or len(found) > 1000 else parts(node, most=32)
        if not children:
            found[path] = node
        for name, child in children or ():
            enter(path + name, child, depth + 1)

    enter("", value, 0)
    return found


def parts(node: Any, most: float = float("inf")) -> list[tuple[str, Any]] | None:
    """The named parts of a container or record; ``None`` for a leaf or too long a sequence."""
    if isinstance(node, (*SCALARS, *ARRAYS, type, enum.Enum)) or hasattr(type(node), "tobytes"):
        return None
    if isinstance(node, Mapping):
        return [(f"[{key!r}]", child) for key, child in node.items()]
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return [(f".{name}", child) for name, child in zip(node._fields, node, strict=True)]
    if isinstance(node, (tuple, list)):
        if len(node) > most or (isinstance(node, list) and _uniform(node)):
            return None
        return [(f"[{i}]", child) for i, child in enumerate(node)]
    if dataclasses.is_dataclass(node):
        return [(f".{f.name}", getattr(node, f.name, None)) for f in dataclasses.fields(node)]
    if hasattr(type(node), "__array__") or isinstance(node, torch.utils.data.Dataset):
        return None
    names = getattr(type(node), "__slots__", ())
    slots = {name: getattr(node, name, None) for name in names if not name.startswith("__")}
    return [(f".{n}", child) for n, child in {**slots, **getattr(node, "__dict__", {})}.items()]


def _uniform(items: list[Any]) -> bool:
    return all(type(item) is type(items[0]) and isinstance(item, SCALARS) for item in items)


def digests(value: Any) -> Digests:
    """A number for each field that is the same, in any process, for the same bytes."""
    return {path: digest(leaf) for path, leaf in fields(value).items()}


def digest(leaf: Any) -> int:
    """A 64-bit hash of content. NaN equals NaN."""
    return int.from_bytes(hashlib.sha1(_content(leaf), usedforsecurity=False).digest()[:8])


def _content(leaf: Any) -> bytes:
    if isinstance(leaf, bytes):
        return leaf
    if isinstance(leaf, SCALARS):
        return repr(leaf).encode(errors="replace")
    with contextlib.suppress(Exception):
        if isinstance(leaf, torch.Tensor):
            leaf = _as_numpy(leaf)
        if isinstance(leaf, np.ndarray) and leaf.dtype != object:
            some = (
                leaf.flat[:: leaf.nbytes // _MOST_BYTES + 1] if leaf.nbytes > _MOST_BYTES else leaf
            )
            return f"{leaf.dtype.char}{leaf.shape}".encode() + some.tobytes()
        if isinstance(leaf, (list, tuple, np.ndarray)):
            if all(type(item) in (int, float, str) for item in leaf):
                return repr(list(leaf)).encode(errors="replace")
            return repr([digests(item) for item in leaf]).encode()
        if isinstance(leaf, (set, frozenset)):
            return repr(sorted(map(digest, leaf))).encode()
        if hasattr(leaf, "tobytes"):  # a PIL image, array.array or memoryview
            return bytes(leaf.tobytes())
        if not isinstance(leaf, torch.utils.data.Dataset):
            return pickle.dumps(leaf)
    return type(leaf).__name__.encode()


def _as_numpy(tensor: torch.Tensor) -> np.ndarray:
    try:
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError):  # sparse, or a dtype that numpy lacks
        return tensor.detach().to_dense().float().numpy(force=True)


def total(leaf: Any) -> float | None:
    """The sum of a numeric field's finite values, else ``None``."""
    with contextlib.suppress(Exception):
        values = np.asarray(_as_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf)
        if values.dtype.kind in "biuf":
            return float(values[np.isfinite(values)].sum(dtype=np.float64))
    return None


def kind(leaf: Any) -> tuple[str, int | None]:
    """An array's dtype and number of dimensions; for anything else, its type and ``None``."""
    if isinstance(leaf, torch.Tensor):
        return str(leaf.dtype).removeprefix("torch."), leaf.ndim
    if isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "biufc":
        return leaf.dtype.name, leaf.ndim
    if isinstance(leaf, list) and leaf and isinstance(leaf[0], numbers.Number):
        return f"list of {type(leaf[0]).__name__}", None
    return type(leaf).__name__, None


def describe(leaf: Any) -> str:
    """The type and shape of a field, as in ``float32 of shape (3, 4)``."""
    if isinstance(leaf, ARRAYS) and not getattr(leaf, "is_nested", False):
        return f"{kind(leaf)[0]} of shape {tuple(leaf.shape)}"
    if isinstance(leaf, (list, tuple)):
        return f"a {type(leaf).__name__} of {len(leaf)}"
    return "None" if leaf is None else f"of type {type(leaf).__name__}"


def show(value: Any) -> str:
    """A few values, short enough for a sentence."""
    if isinstance(value, (*ARRAYS, np.generic)):
        with contextlib.suppress(Exception):
            array = _as_numpy(value) if isinstance(value, torch.Tensor) else np.asarray(value)
            first = [
                f"{x:.4g}" if isinstance(x, float) else repr(x) for x in array.flat[:4].tolist()
            ]
            return f"[{', '.join(first)}{', ...' * (array.size > 4)}]" if array.ndim else first[0]
    return _short.repr(value)


def field_name(path: str) -> str:
    """How a message names the field at ``path``."""
    return f"field {path}" if path else "the value"


def anywhere(path: str) -> str:
    """The path with its positions blanked, so that all items of a list share it."""
    return re.sub(r"\[\d+\]", "[*]", path)


def plain(key: Any) -> Any:
    """A sampler's key in a form that hashes and compares."""
    if type(key) in (int, str):
        return key
    if isinstance(key, (*ARRAYS, np.generic)):
        key = key.tolist()
    if isinstance(key, (list, tuple)):
        return tuple(map(plain, key))
    return key if isinstance(key, (int, float, str, bytes)) else repr(digests(key))


def spread(items: Sequence[T], count: int) -> list[T]:
    """``count`` items at most, evenly spaced from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[i * (len(items) - 1) // max(count - 1, 1)] for i in range(count)]


def listed(items: Iterable[Any], most: int = 4) -> str:
    """``"a, b and c"``, cut short after ``most``."""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most:] = [f"{len(words) - most:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
