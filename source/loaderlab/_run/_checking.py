"""Check the script's loaders from inside its process, at moments when it can wait."""

import dataclasses
import signal
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from loaderlab._run._journal import Journal
from loaderlab._run._passes import Loader, role_of
from loaderlab._torch import copy_loader
from loaderlab.checks._check import examine
from loaderlab.checks._inspect.walk import explain
from loaderlab.tracing import unwatch

_SECONDS = 10.0
_CHECKS_A_LINE = 4  # Loaders of ever new lengths must not stop the training again and again.
_COMPARISONS_A_LINE = 12  # enough for ten folds


class Checking:
    """Each loader is checked once for its role, and compared with the one that trained last."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._waiting: dict[Loader, DataLoader] = {}  # idle copies, which start no workers
        self._trained: dict[Loader, DataLoader] = {}
        self._before_training: dict[Loader, DataLoader] = {}  # evaluated with nothing to compare
        self._checked: set[tuple[Any, ...]] = set()
        self._compared: dict[tuple[Any, ...], list[Any]] = {}
        self._counts = Counter[tuple[str, str]]()

    def began(self, loader: Loader, original: DataLoader) -> None:
        if loader.slot is not None and loader not in self._waiting:
            plain = unwatch(original)[0]
            self._waiting[loader] = copy_loader(plain, type(plain))

    def trained(self, loaders: list[Loader]) -> None:
        known = self._trained | self._waiting
        if loaders != list(self._trained) and (now := {k: known[k] for k in loaders if k in known}):
            self._trained = now
            self._waiting, self._before_training = self._before_training | self._waiting, {}

    def run_due(self, is_due: Callable[[Loader], bool], *, late: bool) -> bool:
        """Returns whether any time was spent. A ``late`` check may find the data already gone."""
        spent = False
        for loader in list(filter(is_due, self._waiting)):
            copy = self._waiting.pop(loader)
            role = role_of(
                trained=loader.training,
                evaluated=loader.evaluated,
                shuffles=loader.shuffles,
                others_train=bool(self._trained),
            )
            if (key := (*loader.key, role == "evaluation")) not in self._checked:
                self._checked.add(key)
                if self._may("check", loader, _CHECKS_A_LINE):
                    self._examine(loader, copy, None, late=late, training=role != "evaluation")
                    spent = True
            is_first = not self._trained and len(self._before_training) < _CHECKS_A_LINE
            if role == "evaluation" and is_first:
                self._before_training[loader] = copy
            for other, against in self._trained.items() if role == "evaluation" else ():
                if self._is_new(loader, copy, other, against) and self._may(
                    "comparison", loader, _COMPARISONS_A_LINE
                ):
                    self._examine(loader, copy, (other, against), late=late, training=False)
                    spent = True
        return spent

    def _is_new(self, loader: Loader, copy: Any, other: Loader, against: Any) -> bool:
        """Loaders that are made anew in each epoch from the same data are compared once."""
        parts = [part for each in (copy, against) for part in _what_chooses_rows(each)]
        known = self._compared.get(key := (loader.made_at, loader.kind, other.made_at), [])
        if len(known) == len(parts) and all(a() is b for a, b in zip(known, parts, strict=True)):
            return False
        self._compared[key] = list(map(_reference, parts))
        return True

    def _may(self, what: str, loader: Loader, most: int) -> bool:
        self._counts[what, loader.made_at] += 1
        if self._counts[what, loader.made_at] == most + 1:
            text = f"{loader.made_at} makes many loaders, and only the first {most} had a {what}."
            self._journal.write("note", text=text)
        return self._counts[what, loader.made_at] <= most

    def _examine(
        self, loader: Loader, copy: Any, other: Any, *, late: bool, training: bool
    ) -> None:
        options: dict[str, Any] = {"only": "split-overlap" if other else "", "watched": []}
        about = {"loader": loader.slot, "against": other and other[0].slot, "late": late}
        if not other and not loader.rank:
            print(f"loaderlab: checking the loader at {loader.made_at}", file=sys.stderr)
        try:
            report = examine(
                copy,
                training=training,
                seconds=_SECONDS,
                against=other and other[1],
                in_script=True,
                **options,
            )
        except Exception as error:  # The training goes on.
            if is_from_signal_handler(error):
                raise
            text = f"The check of the loader at {loader.made_at} failed with {explain(error)}."
            self._journal.write("note", text=text)
        else:
            self._journal.write(
                "check", **about, training=training, report=dataclasses.asdict(report)
            )


def is_from_signal_handler(error: Exception) -> bool:
    """A handler of the script's raises wherever Python happens to be. That error is not ours."""
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = [getattr(getattr(each, "func", each), "__code__", None) for each in handlers]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _what_chooses_rows(loader: DataLoader) -> list[Any]:
    """Under k-fold the dataset may be the same each time, and only the sampler new."""
    is_plain = type(loader.sampler).__name__ in ("RandomSampler", "SequentialSampler")
    if is_plain and getattr(loader.batch_sampler, "sampler", loader.sampler) is loader.sampler:
        return [loader.dataset] if loader.batch_size else [loader.dataset, loader.batch_sampler]
    return [loader.dataset, loader.sampler, loader.batch_sampler]


def _reference(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:  # a list, or None
        return lambda: value
