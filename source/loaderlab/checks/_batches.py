"""Collate samples and look at the batch: ``collate-error``, and advice on what comes out."""

import io
import numbers
import re
from collections.abc import Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from loaderlab.checks import _memory
from loaderlab.checks._consistency import Consistency, duplicate
from loaderlab.checks._probing.probe import Probe, explain
from loaderlab.checks._probing.samples import (
    ARRAYS,
    SCALARS,
    describe,
    field_name,
    fields,
    kind,
    listed,
    show,
)
from loaderlab.checks._settings import Settings

_COLLATE = "from loaderlab.collate import Collate{}\n\nDataLoader(..., collate_fn=Collate({}))"
_TO_TENSOR = "return torch.as_tensor(value)  # in __getitem__; for a PIL image, pil_to_tensor"


class Inspector:
    """Looks at each batch that one process reads."""

    def __init__(self, probe: Probe, settings: Settings, mixes: bool = True) -> None:
        self._probe, self._settings, self._mixes = probe, settings, mixes
        self._consistency = Consistency(probe, alone=settings.batch_size == 1 or not probe.batched)
        self._batches, self._failed = 0, False

    def compare(self, samples: Any, names: list[str]) -> list[dict[str, Any]]:
        """Compare these samples with those before, and return the fields of each."""
        if not isinstance(samples, list) or len(samples) != len(names):
            return []  # __getitems__ returned a batch that it made itself
        if not self._mixes:
            self._consistency.forget()
        return [self._consistency.add(*pair) for pair in zip(samples, names, strict=True)]

    def inspect(self, samples: Any, names: list[str], errors: dict[str, str]) -> None:
        """Collate one batch of samples. A ``StopIteration`` goes into ``errors``."""
        probe, leaves = self._probe, self.compare(samples, names)
        which = listed(dict.fromkeys(names), 3)
        try:
            batch = probe.collate(samples if probe.batched else samples[0], which)
        except StopIteration as error:
            errors[f"collate_fn on {which}"] = explain(error)
        except (Exception, SystemExit) as error:
            if not self._failed:
                self._failed = self._explain(explain(error), samples, names, leaves)
        else:
            self._batches += 1
            if self._batches <= 8 or self._batches % 16 == 0:
                self._advise(batch, leaves)
            if probe.worker is not None:
                self._send(batch, which)

    def _explain(
        self, error: str, samples: Any, names: list[str], leaves: list[dict[str, Any]]
    ) -> bool:
        """Report a batch that cannot be collated, unless that is only a sign of another fault."""
        if self._consistency.explains(leaves):
            return False
        cause, fix = _odd_one_out(leaves, names) or self._lone_failure(samples, names, leaves)
        message = f"collate_fn raises {error}. {cause}"
        self._probe.find("collate-error", message, fix)
        return True

    def _lone_failure(
        self, samples: Any, names: list[str], leaves: list[dict[str, Any]]
    ) -> tuple[str, str]:
        fix = "batch = loader.collate_fn([dataset[i] for i in indices])  # for the traceback"
        failing = []
        for sample, name in (
            zip(samples, names, strict=True) if leaves and self._probe.batched else ()
        ):
            try:
                self._probe.collate([duplicate(sample), duplicate(sample)], name)
            except Exception:
                failing.append(name)
        if 0 < len(failing) < len(names):
            return f"It fails on {listed(dict.fromkeys(failing))}, even alone.", fix
        for path, leaf in leaves[0].items() if leaves else ():
            if leaf is None or not isinstance(leaf, (*ARRAYS, *SCALARS, list, tuple, dict)):
                return f"In {names[0]}, {field_name(path)} is {describe(leaf)}.", _TO_TENSOR
            if path.startswith(".") and not isinstance(samples[0], tuple):
                cause = f"{names[0]} is {describe(samples[0])}."
                return cause, _COLLATE.format("", "") + "  # enters dataclasses"
        return f"The batch was {listed(dict.fromkeys(names))}.", fix

    def _send(self, batch: Any, which: str) -> None:
        """Pickle the batch as a worker must. When that fails, the loop waits for ever."""
        try:
            self._probe.call(f"pickling the batch of {which}", _Trial(io.BytesIO()).dump, batch)
        except Exception as error:
            self._probe.find(
                "stalled",
                f"The batch of {which} cannot be pickled: {explain(error)}. The worker prints "
                "that and carries on, and the loop waits for the batch for ever.",
                "return {'x': tensor.detach(), 'name': str(name)}  # only data: no function,\n"
                "# generator, lock, open file or tensor with a gradient history",
            )

    def _advise(self, batch: Any, leaves: list[dict[str, Any]]) -> None:
        probe, settings = self._probe, self._settings
        if probe.worker is not None:
            _memory.check_batch(probe, settings, batch)
        if settings.pin_memory and (hidden := _unpinned(batch)):
            probe.advise(
                "not-pinned",
                f"pin_memory=True, but pinning does not look inside a {hidden}, so the tensors "
                "in it stay unpinned.",
                f"class {hidden}:\n    def pin_memory(self):  # or use a dict or a NamedTuple\n"
                "        self.x = self.x.pin_memory()\n        return self",
            )
        if not leaves:
            return
        made = fields(batch)
        before = [leaf for sample in leaves for leaf in sample.values()]
        chosen = any(getattr(leaf, "dtype", None) is torch.float64 for leaf in before)
        for path, leaf in made.items():
            is_double = isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float64
            source = leaves[0].get(path)
            by_choice = isinstance(source, torch.Tensor) or (source is None and chosen)
            if is_double and not by_choice and torch.get_default_dtype() != torch.float64:
                origin = "Python floats" if type(source) is float else "Python or numpy floats"
                probe.advise(
                    "float64",
                    f"In the batch, {field_name(path)} is float64, made from {origin}. A "
                    "float32 layer will refuse it, and other arithmetic will turn float64.",
                    "return torch.tensor(value, dtype=torch.float32)  # in __getitem__",
                )
        for path, leaf in leaves[0].items() if probe.batched else ():
            if type(leaf) is list and leaf and isinstance(leaf[0], numbers.Number):
                self._check_transposed(path, leaf, made, len(leaves))

    def _check_transposed(
        self, path: str, first: list[Any], made: dict[str, Any], size: int
    ) -> None:
        columns = made.get(path, [made.get(f"{path}[{i}]") for i in range(len(first))])
        if not isinstance(columns, list) or len(columns) != len(first):
            return
        if (
            all(isinstance(each, torch.Tensor) and each.shape == (size,) for each in columns)
            and [each[0].item() for each in columns] == first
        ):
            self._probe.advise(
                "transposed-list",
                f"In a sample, {field_name(path)} is the list {show(first)}. The batch has it "
                f"as a list of {len(first)} tensors, one for each position, and not as one "
                f"tensor of shape ({size}, {len(first)}).",
                "return torch.tensor(values)  # in __getitem__, in place of the list",
            )


class _Trial(ForkingPickler):
    """Pickles a batch without moving its tensors to shared memory."""

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, torch.Tensor) and (obj.is_leaf or not obj.requires_grad):
            return 0
        return None


def _odd_one_out(leaves: list[dict[str, Any]], names: list[str]) -> tuple[str, str] | None:
    """The first field whose type or shape differs between two samples, and the fix for it."""
    for sample, name in zip(leaves, names, strict=False):
        if sample.keys() == {""} and sample[""] is None:
            return f"{name} is None.", _COLLATE.format("", "drop_none=True")
    for sample, name in zip(leaves[1:], names[1:], strict=False):
        for path in filter(sample.__contains__, leaves[0]):
            first, other = leaves[0][path], sample[path]
            if describe(first) == describe(other) or (_is_number(first) and _is_number(other)):
                continue
            cause = (
                f"In {names[0]}, {field_name(path)} is {describe(first)}, but in {name} it is "
                f"{describe(other)}."
            )
            return cause, _rule_for(path, first, other)
        if len(sample) != len(leaves[0]):
            odd = min(sample.keys() ^ leaves[0].keys(), key=len)
            has, lacks = (name, names[0]) if odd in sample else (names[0], name)
            return f"{has} has {field_name(odd)}, and {lacks} does not.", _rule_for(odd, None, None)
    return None


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, numbers.Number)


def _rule_for(path: str, first: Any, other: Any) -> str:
    rule = "Keep()"
    if isinstance(first, list) and isinstance(other, list):
        rule = "Pad()"
    elif isinstance(first, ARRAYS) and isinstance(other, ARRAYS) and kind(first) == kind(other):
        dims = [d for d, (a, b) in enumerate(zip(first.shape, other.shape, strict=True)) if a != b]
        rule = "Pad()" if dims == [0] else f"Pad(dim={tuple(dims) if dims[1:] else dims[0]})"
    name = rule.partition("(")[0]
    keys = re.findall(r"\[('[^']*'|\d+)\]|\.(\w+)", path)
    for key, attribute in reversed(keys if name == "Pad" else keys[:1]):
        rule = f"{{{key or repr(attribute)}: {rule}}}"
    return _COLLATE.format(f", {name}", rule)


def _unpinned(node: Any, depth: int = 0) -> str | None:
    """The type of an object with tensors in it that torch's pinning passes over."""
    if isinstance(node, (torch.Tensor, str, bytes)) or hasattr(node, "pin_memory") or depth > 8:
        return None
    if isinstance(node, (Mapping, Sequence)):
        inside = node.values() if isinstance(node, Mapping) else node
        return next(filter(None, (_unpinned(child, depth + 1) for child in inside)), None)
    held = list(node) if isinstance(node, (set, frozenset)) else node
    return type(node).__name__ if _memory.tensors_in(held) else None
