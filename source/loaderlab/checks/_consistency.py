"""``inconsistent-samples``: keys, dtypes and ranks that differ, and that collating does not mend.

A difference alone is no fault. Two samples that differ are put through the loader's own collate
function in each combination, and the fault is a batch whose form depends on who is in it.
"""

import contextlib
import copy
from typing import Any

from torch.utils.data import default_collate

from loaderlab.checks._probing import generators
from loaderlab.checks._probing.probe import Probe, explain
from loaderlab.checks._probing.samples import ARRAYS, anywhere, describe, field_name, fields, kind

Fields = dict[str, Any]
_MOST_TRIALS = 40
_NUMBERS = ("int", "float", "bool")
_FIXES = {
    "key": 'return {"x": x, "mask": mask if mask is not None else empty}  # every key, always',
    "dtype": "return torch.as_tensor(value, dtype=torch.float32)  # one dtype for every sample",
    "rank": "boxes = torch.tensor(boxes).reshape(-1, 4)  # the same dimensions, even when empty",
}


def duplicate(sample: Any) -> Any:
    """A copy that a collate function is free to change."""
    with contextlib.suppress(Exception):
        return copy.deepcopy(sample)
    return sample


class Consistency:
    """Compares each new form of sample with those seen before."""

    def __init__(self, probe: Probe, alone: bool) -> None:
        self._probe, self._trials = probe, 0
        self._alone = alone  # whether every batch has one sample
        self._forms: dict[Any, tuple[Any, str, Fields]] = {}
        self._tried: set[tuple[str, str, Any, Any]] = set()
        self._raising: set[tuple[str, str]] = set()

    def forget(self) -> None:
        """Start afresh, for a batch sampler that may keep kinds of sample apart."""
        self._forms.clear()

    def add(self, sample: Any, name: str) -> Fields:
        """Look at one sample, and return its fields."""
        leaves = fields(sample)
        form = frozenset((path, kind(leaf)) for path, leaf in leaves.items())
        if sample is None or form in self._forms or self._trials >= _MOST_TRIALS:
            return leaves
        for known in list(self._forms.values())[:4]:
            for what, path in differences(known[2], leaves):
                kinds = (kind(known[2].get(path)), kind(leaves.get(path)))
                if (what, anywhere(path), *kinds) not in self._tried:
                    self._tried.add((what, anywhere(path), *kinds))
                    self._try(what, path, known, (sample, name, leaves))
        if len(self._forms) < 64:
            kept = duplicate(sample)
            self._forms[form] = (kept, name, fields(kept))
        return leaves

    def explains(self, batch: list[Fields]) -> bool:
        """Whether a batch fails to collate only for a key or dtype that has been reported."""
        found = {each for other in batch[1:] for each in differences(batch[0], other)}
        shapes = [
            {path: tuple(leaf.shape) for path, leaf in sample.items() if isinstance(leaf, ARRAYS)}
            for sample in batch
        ]
        ragged = any(s.get(p, shape) != shape for s in shapes[1:] for p, shape in shapes[0].items())
        return bool(found & self._raising) and not ragged

    def _try(
        self, what: str, path: str, one: tuple[Any, str, Fields], other: tuple[Any, str, Fields]
    ) -> None:
        self._trials += 1
        if what == "key":
            has, lacks = (one, other) if path in one[2] else (other, one)
            evidence = f"{has[1]} has {field_name(path)}, and {lacks[1]} does not."
        else:
            evidence = (
                f"In {one[1]}, {field_name(path)} is {describe(one[2][path])}, but in "
                f"{other[1]} it is {describe(other[2][path])}."
            )
        if effect := self._effect(what, path, one[0], other[0]):
            self._probe.find("inconsistent-samples", f"{evidence} {effect}", _FIXES[what])

    def _effect(self, what: str, path: str, a: Any, b: Any) -> str | None:
        """What the difference does to a batch; ``None`` if the collate function handles it."""
        try:
            made = [self._collate([each] if self._alone else [each, each]) for each in (a, b)]
        except Exception:
            return None  # Reading a real batch will say why.
        try:
            mixed = [self._collate(pair) for pair in ([a, b], [b, a]) if not self._alone]
        except Exception as error:
            self._raising.add((what, path))
            return f"In a batch with both, collate_fn raises {explain(error)}."
        if what == "key":
            keys = [{anywhere(each) for each in batch} for batch in mixed]
            if keys and keys[0] != keys[1]:
                return "A batch silently loses that field whenever its first sample lacks it."
            if self._alone and self._probe.collate_fn is default_collate:
                return "So some batches have that field, and some do not."
            return None
        for batch in (*made[1:], *mixed):
            for where in made[0].keys() & batch.keys():
                leaves = made[0][where], batch[where]
                if all(isinstance(x, ARRAYS) for x in leaves) and _differ(what, *leaves):
                    return "The difference reaches the batch, whose form depends on who is in it."
        return None

    def _collate(self, samples: Any) -> Fields:
        copies = [duplicate(each) for each in samples]
        # Pinned, or a collate function that flips coins would differ by itself.
        with generators.pinned(generators.sources({"collate_fn": self._probe.collate_fn})):
            return fields(self._probe.collate(copies if self._probe.batched else copies[0]))


def differences(one: Fields, other: Fields) -> list[tuple[str, str]]:
    """Pairs of ``"key"``, ``"dtype"`` or ``"rank"`` and the path at which two samples differ."""
    found = []
    for has, lacks in ((one, other), (other, one)):
        blanked = {anywhere(path) for path in lacks}
        for path in has.keys() - lacks.keys():
            # A longer list is raggedness, and a leaf in place of a record is another type.
            parent = max(path.rfind("["), path.rfind("."), 0)
            is_leaf_there = any(path.startswith(p) and p != path for p in lacks)
            is_record_there = any(p.startswith(path) for p in lacks)
            is_position = path[parent + 1 : -1].isdigit()
            if anywhere(path) not in blanked and not (
                is_leaf_there or is_record_there or is_position
            ):
                found.append(("key", path))
    for path in one.keys() & other.keys():
        pair = one[path], other[path]
        if all(_is_numeric(leaf) for leaf in pair):
            found += [(what, path) for what in ("rank", "dtype") if _differ(what, *pair)]
    return sorted(found, key=lambda each: (each[0] == "dtype", each[1]))


def _is_numeric(leaf: Any) -> bool:
    name, rank = kind(leaf)
    return rank is not None or name in _NUMBERS or name.startswith("list of") or name == "list"


def _differ(what: str, one: Any, other: Any) -> bool:
    position = 0 if what == "dtype" else 1
    if what == "rank" and None in (kind(one)[1], kind(other)[1]):
        return False
    return kind(one)[position] != kind(other)[position]
