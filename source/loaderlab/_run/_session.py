"""Follow the loaders of one process. ``_attach`` calls this for all that the script does."""

import atexit
import contextlib
import functools
import json
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import distributed
from torch.utils.data import DataLoader, IterableDataset

from loaderlab._run import OPTIONS, _describe
from loaderlab._run._attach import mode
from loaderlab._run._checking import Checking
from loaderlab._run._clues import ClueHook
from loaderlab._run._journal import SLOTS, Journal
from loaderlab._run._passes import Budget, Loader, Pass
from loaderlab._run._roles import Roles
from loaderlab._torch import around_next, hooked_iterator
from loaderlab.checks._inspect.walk import attributes, explain
from loaderlab.checks._sandbox.isolate import INSIDE
from loaderlab.tracing._stamps import Stamper
from loaderlab.tracing._workers import usable_cpus

P, R = ParamSpec("P"), TypeVar("R")
STOPPED = "stopped"  # a file in the folder: some process has reached --batches
_MADE_AT, _DISPATCHED, _TAP = "_loaderlab_made_at", "_loaderlab_dispatched", "_loaderlab_tap"
_PASSES_A_LOADER, _LOADERS_A_KIND, _TIMED_A_KIND = 6, 24, 1000
_MOST_LINES = 200
_CHECK_AT = 200  # A long epoch is checked after this many batches, in case it is never finished.
_sessions: "dict[int, Session]" = {}  # by process id, since a fork inherits its parent's


def current() -> "Session | None":
    if (session := _sessions.get(os.getpid())) is None:
        if INSIDE in os.environ or OPTIONS not in os.environ:
            return None
        session = _sessions[os.getpid()] = Session(json.loads(os.environ[OPTIONS]))
    return None if session.has_failed else session


def _safely(method: Callable[P, R]) -> Callable[P, R | None]:
    """If the recording fails, it stops, and the training goes on."""

    @functools.wraps(method)
    def safe(*args: P.args, **options: P.kwargs) -> R | None:
        session: Any = args[0]
        if session.has_failed or session.pid != os.getpid():
            return None
        try:
            with session.lock:
                return method(*args, **options)
        except Exception as error:
            session.has_failed = True
            text = f"The recording stopped with {explain(error)}. The script went on without it."
            print(f"loaderlab: {text}", file=sys.stderr)
            with contextlib.suppress(Exception):
                session.journal.write("note", text=text)
            return None

    return safe


class _Tap:
    """Stands between one of torch's iterators and the loop."""

    def __init__(self, session: "Session") -> None:
        self.session = session
        self.open: Pass | None = None
        self._last: Any = None

    def receive(self, parcel: Any) -> Any:
        batch, *self._last = parcel
        return batch

    def next(self, get: Callable[[], Any]) -> Any:
        if (one := self.open) is None:
            return get()
        self.session.asked(one)
        try:
            batch = get()
        except StopIteration:
            self.session.ended(one)
            raise
        except Exception as error:
            self.session.failed(one, error)
            raise
        self.session.delivered(one, batch, *self._last)
        return batch


class Session:
    def __init__(self, options: dict[str, Any]) -> None:
        self.pid, self.has_failed, self.lock = os.getpid(), False, threading.RLock()
        self._options, self._folder = options, Path(options["folder"])
        self._roles, self._budget = Roles(), Budget()
        self._loaders: dict[int, Loader] = {}  # by id(), since a subclass may not be hashable
        self._lengths: dict[int, int] = {}
        self._recorded: dict[tuple[Any, ...], list[Loader]] = {}
        self._open: list[Pass] = []
        self._updating: list[Pass] = []
        self._timed, self._given = Counter[Any](), Counter[str]()
        self._said: set[Any] = set()
        self._optimizer: Callable[[], object] = lambda: None
        self._optimizers = self._slots = self._dispatched_steps = 0
        self._has_stopped = self._has_ended = False

    @functools.cached_property
    def journal(self) -> Journal:
        journal = Journal(self._folder)
        atexit.register(self.end)
        multiprocessing.util.Finalize(None, self.end, exitpriority=100)  # A child runs no atexit.
        return journal

    @functools.cached_property
    def _checking(self) -> Checking:
        return Checking(self.journal)

    # What the script does with a loader

    @_safely
    def made(self, loader: DataLoader, frame: FrameType | None) -> None:
        source = attributes(_describe.rebuilt_from(loader, frame))
        place = source.get(_MADE_AT) or _describe.made_at(frame, self._options["start"])
        vars(loader).update({_MADE_AT: place, _DISPATCHED: _describe.is_for_dispatcher(frame)})
        self._say_once("made", made_at=place)

    @_safely
    def measured(self, loader: DataLoader, length: int) -> None:
        if id(loader) not in self._lengths:
            weakref.finalize(loader, self._lengths.pop, id(loader), None)
        self._lengths[id(loader)] = length

    def make_iterator(self, loader: DataLoader, make: Callable[[DataLoader], Any]) -> Any:
        hook, tap = self._hook(loader), _Tap(self)
        if hook is None:
            return make(loader)
        iterator = hooked_iterator(loader, lambda: make(loader), hook, tap.receive)
        around_next(iterator, tap.next)
        vars(iterator)[_TAP] = tap
        return iterator

    def iterate(self, loader: DataLoader, start: Callable[[DataLoader], Any]) -> Any:
        self._before_pass(loader)
        began = perf_counter()
        iterator = start(loader)
        self._begin(loader, iterator, began)
        return iterator

    @_safely
    def _hook(self, loader: DataLoader) -> ClueHook:
        stamper = Stamper(
            batched=loader.batch_sampler is not None,
            iterable=isinstance(loader.dataset, IterableDataset),
            profile=self._budget.timed > 0,
        )
        return ClueHook(stamper, follows_draws=_describe.rank_of(loader)[1] > 1)

    @_safely
    def _before_pass(self, original: DataLoader) -> None:
        for one in list(self._open):
            is_alive = one.iterator is not None and one.iterator() is not None
            is_complete = one.tally.finished or one.tally.batches == one.planned
            is_replaced = one.loader.original() is original and original.persistent_workers
            if is_complete or is_replaced or not is_alive:
                self._close(one)
        self._check(lambda each: each.current not in self._open and self._is_settled(each), True)
        if _describe.rank_of(original)[1] == 1:  # A rank that is late still has its batches to get.
            self.stop_if_others_have()

    @_safely
    def _begin(self, original: DataLoader, iterator: Any, began: float) -> None:
        if (tap := attributes(iterator).get(_TAP)) is None:
            place = attributes(original).get(_MADE_AT, "an unknown line")
            text = f"The loader at {place} was not followed: it makes an iterator of its own."
            self._say_once("note", text=text)
            return
        if (loader := self._loader(original)) is None:
            return
        is_detailed = loader.slot is not None and loader.tally.passes < _PASSES_A_LOADER
        slot = self._new_slot() if is_detailed else None
        tap.open = loader.current = one = Pass(loader, self.journal, self._budget, slot, began)
        one.iterator = weakref.ref(iterator)
        one.timed_left = 0 if loader.slot is None else _TIMED_A_KIND - self._timed[loader.key]
        if slot is not None:
            self.journal.write("pass", loader=loader.slot, slot=slot)
        one.save()
        self._open.append(one)
        if self._options["check"]:
            self._checking.began(loader, original)

    def _loader(self, original: DataLoader) -> Loader | None:
        if (known := self._loaders.get(id(original))) is not None:
            return known
        place = attributes(original).get(_MADE_AT) or "an unknown line"
        kind = type(original.dataset).__name__, _describe.length_of(original.dataset)
        loader = Loader(place, kind, weakref.ref(original))
        loader.rank, loader.ranks = _describe.rank_of(original)
        intent = _describe.intent_of(original)
        loader.shuffles = intent["shuffles"]
        loader.is_dispatched = intent["dispatched"] = attributes(original).get(_DISPATCHED, False)
        if len(self._recorded.get(loader.key, ())) < _LOADERS_A_KIND:
            loader.slot = self._new_slot(keep_free=SLOTS // 10)
        if loader.slot is not None:
            base, loader.subset = _describe.under_subsets(original.dataset)
            self._recorded.setdefault(loader.key, []).append(loader)
            if loader.ranks > 1 and loader.subset is not None:
                self.journal.add_rows(loader.slot, loader.subset)
            self.journal.write(
                "loader",
                slot=loader.slot,
                made_at=place,
                dataset=kind[0],
                length=kind[1],
                rank=loader.rank,
                ranks=loader.ranks,
                settings=_describe.settings_of(original),
                intent=intent,
                data=_describe.digest_of(base) if loader.ranks > 1 else 0,
                cpus=usable_cpus(),
            )
        elif loader.key not in self._recorded:
            self._say_once("note", text=f"Too many loaders: some at {place} were not followed.")
            return None
        self._loaders[id(original)] = loader
        weakref.finalize(original, self._loaders.pop, id(original), None)
        return loader

    def _new_slot(self, keep_free: int = 0) -> int | None:
        if self._slots >= SLOTS - keep_free:
            return None
        self._slots += 1
        return self._slots - 1

    # What the loop does in a pass

    @_safely
    def asked(self, one: Pass) -> None:
        loader = one.loader
        one.ask()
        one.planned = self._lengths.get(id(loader.original()))
        one.without_grad = not torch.is_grad_enabled()
        # The model is in the mode of this loop only from its first step on.
        loader.evaluated |= one.without_grad or (mode.evaluates and one.tally.batches > 0)
        if not loader.training and loader.slot is not None and loader.evaluated:
            self._say_once("evaluated", loader=loader.slot)
        held_back = loader.reads_ahead and one.tally.batches > 0
        can_stop = loader.training and not loader.is_dispatched and _is_main_thread()
        if can_stop and self._has_enough(self._given[loader.made_at] - held_back):
            one.count(batches=-held_back)
            self._stop()
        if one.tally.batches == _CHECK_AT and self._is_settled(loader):
            self._check(lambda each: each is loader, False)

    @_safely
    def delivered(self, one: Pass, batch: Any, stamped: Any, clues: Any) -> None:
        if not one.tally.batches:
            one.loader.spotter.first(batch)
        self._given[one.loader.made_at] += one.loader.training
        self._roles.delivered(one)
        one.deliver(stamped.stamp, clues)

    @_safely
    def ended(self, one: Pass) -> None:
        loader, iterator = one.loader, one.iterator and one.iterator()
        if one.tally.finished:
            return
        one.finish()
        if loader.training and not loader.is_cycled and loader.spotter.at_end(iterator):
            loader.is_cycled = True
        if self._is_settled(loader):
            self._check(lambda each: each is loader, False)

    @_safely
    def failed(self, one: Pass, error: Exception) -> None:
        one.tally.is_waiting = 0
        one.save()
        if one.loader.slot is not None and ("error", one.loader.key) not in self._said:
            self._said.add(("error", one.loader.key))
            text = f"At batch {one.tally.batches} of your loop, it raised {explain(error)}."
            self.journal.write("error", loader=one.loader.slot, text=text)
            self._check(lambda each: each is one.loader, False)

    @_safely
    def backward(self) -> None:
        sources = self._roles.backward(mode.evaluates)
        replayed = [one for one in self._updating if one.loader.is_cycled and one not in sources]
        # A replay asks for no batch, and a thread that asks cannot end the script. So both are
        # stopped here, when the step after the last one begins.
        for one in (*sources, *replayed) if _is_main_thread() else ():
            if self._has_enough(one.loader.tally.updates):
                self._stop()
        # All ranks must stop at one step, also those that get their batches from rank 0.
        if any(one.loader.is_dispatched for one in self._open):
            if self._has_enough(self._dispatched_steps):
                self._stop()
            self._dispatched_steps += 1
        for one in replayed:
            one.count(updates=1)
            self._say_once("cycled", loader=one.loader.slot)
        self._trained_on(sources)

    @_safely
    def stepped(self, optimizer: object) -> None:
        self._trained_on(self._roles.stepped())
        for one in self._updating:
            one.last_update = perf_counter()
            if one.slot is not None and ("optimizer", one.slot) not in self._said:
                self._said.add(("optimizer", one.slot))
                self._optimizers += self._optimizer() is not optimizer
                self._optimizer = weakref.ref(optimizer)
                self.journal.write("optimizer", of=one.slot, number=self._optimizers)

    def _trained_on(self, sources: list[Pass]) -> None:
        for one in sources:
            loader = one.loader
            if not loader.training:
                loader.training, loader.reads_ahead = True, one.tally.batches == 2
                self._given[loader.made_at] += one.tally.batches
                if loader.slot is not None:
                    self.journal.write("trained", loader=loader.slot)
            one.count(updates=1)
            one.last_update = perf_counter()
        if sources:
            self._updating = sources + [
                one for one in self._updating if one.loader.is_cycled and one not in sources
            ]
            self._checking.trained([one.loader for one in sources])

    # What else the script does

    @_safely
    def gathered(self) -> None:
        self._say_once("gathers")

    @_safely
    def cannot_follow(self, frame: FrameType | None, reason: str) -> None:
        place = _describe.made_at(frame, self._options["start"])
        self._say_once("note", text=f"The loader at {place} was not followed: {reason}.")

    @_safely
    def stop_if_others_have(self) -> None:
        if self._options["batches"] and (self._folder / STOPPED).exists() and _is_main_thread():
            self._stop()

    @_safely
    def end(self) -> None:
        """The process is about to exit."""
        if self._has_ended:
            return
        self._has_ended = True
        for one in list(self._open):
            self._close(one)
        if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self._check(lambda _: True, True)
        self.journal.write("end")
        if self._has_stopped and distributed.is_available() and distributed.is_initialized():
            distributed.destroy_process_group()  # The script did not get as far as that.

    # Checking and stopping

    def _is_settled(self, loader: Loader) -> bool:
        """Whether its role is known, or cannot become known any more."""
        return loader.training or loader.evaluated or loader.original() is None

    def _check(self, is_due: Callable[[Loader], bool], late: bool) -> None:
        start = perf_counter()
        if _is_main_thread() and self._checking.run_due(is_due, late=late):
            for one in self._open:
                one.pause(start, perf_counter())

    def _close(self, one: Pass) -> None:
        self._open.remove(one)
        one.close()
        loader = one.loader
        if loader.slot is not None:
            self._timed[loader.key] = _TIMED_A_KIND - one.timed_left
        else:  # It is counted with the last of its kind that was recorded.
            alike = self._recorded[loader.key]
            last = next((x for x in reversed(alike) if x.training == loader.training), alike[-1])
            last.tally.add(one.tally)
            self.journal.count(last.slot or 0, last.tally)

    def _has_enough(self, batches: int) -> bool:
        return bool(self._options["batches"]) and batches >= self._options["batches"]

    def _stop(self) -> None:
        self._has_stopped = True
        self._say_once("stopped")
        (self._folder / STOPPED).touch()
        for one in list(self._open):
            one.tally.is_waiting = 0
            self._close(one)
        self._check(lambda _: True, False)
        raise SystemExit(0)

    def _say_once(self, event: str, **values: Any) -> None:
        key = (event, *values.values())
        if key not in self._said and len(self._said) < SLOTS + _MOST_LINES * 10:
            self._said.add(key)
            self.journal.write(event, **values)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
