"""Give each of the script's loaders, and each pass, its place in the journal."""

import weakref
from collections import Counter
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from loaderlab._run import _describe
from loaderlab._run._journal import SLOTS, Journal
from loaderlab._run._passes import Budget, Loader, Pass
from loaderlab.checks._inspect.walk import attributes
from loaderlab.tracing._workers import usable_cpus

#: An attribute of the loader, so that it reaches a copy, and a process that gets the loader.
_ORIGIN = "_loaderlab_origin"
_PASSES_A_LOADER, _LOADERS_A_KIND, _TIMED_A_KIND = 6, 24, 1000
#: Without workers the loop fills the dataset's caches, and a full cache hides bugs from the check.
_CHECK_EARLY = 3
#: Otherwise the check waits for the epoch's end, where a stream or a sampler is not half used.
#: But a long epoch may never be finished.
_CHECK_AT_LATEST = 200


def made_at(loader: DataLoader) -> str:
    return attributes(loader).get(_ORIGIN, {}).get("made_at", "an unknown line")


class Register:
    """The first loaders and passes of each kind are recorded, and the others only counted."""

    def __init__(self, journal: Journal, start_folder: str) -> None:
        self.budget = Budget()
        self._journal, self._start_folder, self._slots = journal, start_folder, 0
        self._loaders: dict[int, Loader] = {}  # by id(), since a subclass may not be hashable
        self._lengths: dict[int, int] = {}
        self._recorded: dict[tuple[Any, ...], list[Loader]] = {}
        self._timed = Counter[tuple[Any, ...]]()

    def made(self, loader: DataLoader, frame: FrameType | None) -> None:
        source = attributes(_describe.rebuilt_from(loader, frame)).get(_ORIGIN)
        place = source["made_at"] if source else _describe.made_at(frame, self._start_folder)
        vars(loader)[_ORIGIN] = {"made_at": place, "dispatched": _describe.is_for_dispatcher(frame)}
        self._journal.write_once("made", made_at=place)

    def measured(self, loader: DataLoader, length: int) -> None:
        """We never call ``len`` ourselves, because a sampler may draw random numbers to answer."""
        if id(loader) not in self._lengths:
            weakref.finalize(loader, self._lengths.pop, id(loader), None)
        self._lengths[id(loader)] = length

    def length_of(self, loader: Loader) -> int | None:
        return self._lengths.get(id(loader.original()))

    def will_time(self, original: DataLoader) -> bool:
        """Whether the next pass can have timed batches, and so is worth profiling."""
        known = self._loaders.get(id(original))
        return self.budget.timed > 0 and not (known and self._timed[known.key] >= _TIMED_A_KIND)

    def begin(self, original: DataLoader, start_up: float) -> Pass | None:
        loader = self._loaders.get(id(original)) or self._add(original)
        if loader is None:
            return None
        is_detailed = loader.slot is not None and loader.tally.passes < _PASSES_A_LOADER
        slot = self._new_slot() if is_detailed else None
        loader.current = one = Pass(loader, self._journal, self.budget, slot, start_up)
        one.timed_left = 0 if loader.slot is None else _TIMED_A_KIND - self._timed[loader.key]
        if slot is not None:
            self._journal.write("pass", loader=loader.slot, slot=slot)
        one.save()
        return one

    def close(self, one: Pass) -> None:
        one.close()
        loader = one.loader
        if loader.slot is not None:
            self._timed[loader.key] = _TIMED_A_KIND - one.timed_left
            return
        alike = self._recorded[loader.key]
        last = next((x for x in reversed(alike) if x.training == loader.training), alike[-1])
        last.tally.add(one.tally)
        self._journal.count(last.slot or 0, last.tally)

    def _add(self, original: DataLoader) -> Loader | None:
        kind = type(original.dataset).__name__, _describe.length_of(original.dataset)
        loader = Loader(made_at(original), kind, weakref.ref(original))
        intent = _describe.intent_of(original)
        intent["dispatched"] = attributes(original).get(_ORIGIN, {}).get("dispatched", False)
        loader.shuffles, loader.is_dispatched = intent["shuffles"], intent["dispatched"]
        is_early = not original.num_workers and _describe.has_stock_order(original)
        loader.check_after = _CHECK_EARLY if is_early else _CHECK_AT_LATEST
        loader.rank, loader.ranks = _describe.rank_of(original)
        if len(self._recorded.get(loader.key, ())) < _LOADERS_A_KIND:
            loader.slot = self._new_slot()
        if loader.slot is None and loader.key not in self._recorded:
            text = f"There were too many loaders, so some at {loader.made_at} were not followed."
            self._journal.write_once("note", text=text)
            return None
        if loader.slot is not None:
            self._recorded.setdefault(loader.key, []).append(loader)
            base, loader.subset = _describe.under_subsets(original.dataset)
            if loader.ranks > 1 and loader.subset is not None:
                self._journal.add_rows(loader.slot, loader.subset)
            self._journal.write(
                "loader",
                slot=loader.slot,
                made_at=loader.made_at,
                dataset=kind[0],
                length=kind[1],
                rank=loader.rank,
                ranks=loader.ranks,
                settings=_describe.settings_of(original),
                intent=intent,
                data=_describe.digest_of(base) if loader.ranks > 1 else 0,
                cpus=usable_cpus(),
            )
        self._loaders[id(original)] = loader
        weakref.finalize(original, self._loaders.pop, id(original), None)
        return loader

    def _new_slot(self) -> int | None:
        if self._slots == SLOTS:
            return None
        self._slots += 1
        return self._slots - 1
