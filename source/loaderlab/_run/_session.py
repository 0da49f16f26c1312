"""Follow the loaders of one process. ``_attach`` calls this for all that the script does."""

import atexit
import contextlib
import functools
import itertools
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
from loaderlab._run._checking import Checking, is_from_signal_handler
from loaderlab._run._clues import ClueHook
from loaderlab._run._journal import FAILURES, Journal, Tally
from loaderlab._run._passes import Loader, Pass
from loaderlab._run._register import Register, made_at
from loaderlab._run._roles import Roles
from loaderlab._torch import around_next, hooked_iterator
from loaderlab.checks._inspect.walk import attributes, explain
from loaderlab.checks._sandbox.isolate import INSIDE
from loaderlab.tracing._stamps import Stamper

P = ParamSpec("P")
R = TypeVar("R")
_STOPPED = "stopped"  # a file in the folder: some process has reached --batches
_TAP = "_loaderlab_tap"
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
            if is_from_signal_handler(error):
                raise
            session.has_failed = True
            text = f"The recording stopped with {explain(error)}. The script went on without it."
            print(f"loaderlab: {text}", file=sys.stderr)
            with contextlib.suppress(Exception):
                session.journal.count(FAILURES, Tally(finished=1))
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
        self._roles = Roles()
        self._open: list[Pass] = []
        self._updating: list[Pass] = []
        self._latest: Loader | None = None  # the one that gave the last batch
        self._given = Counter[str]()  # the training batches of each line
        self._failed: set[tuple[Any, ...]] = set()
        self._optimizers = weakref.WeakKeyDictionary[Any, int]()
        self._numbers, self._dispatched_steps = itertools.count(), 0
        self._has_stopped = self._has_ended = False

    @functools.cached_property
    def journal(self) -> Journal:
        journal = Journal(self._folder)
        atexit.register(self.end)
        multiprocessing.util.Finalize(None, self.end, exitpriority=100)  # A child runs no atexit.
        return journal

    @functools.cached_property
    def _register(self) -> Register:
        return Register(self.journal, self._options["start"])

    @functools.cached_property
    def _checking(self) -> Checking:
        return Checking(self.journal)

    # What the script does with a loader

    @_safely
    def made(self, loader: DataLoader, frame: FrameType | None) -> None:
        self._register.made(loader, frame)

    @_safely
    def measured(self, loader: DataLoader, length: int) -> None:
        self._register.measured(loader, length)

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
        self._begin(loader, iterator, perf_counter() - began)
        return iterator

    @_safely
    def _hook(self, loader: DataLoader) -> ClueHook:
        stamper = Stamper(
            batched=loader.batch_sampler is not None,
            iterable=isinstance(loader.dataset, IterableDataset),
            profile=self._register.will_time(loader),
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
    def _begin(self, original: DataLoader, iterator: Any, start_up: float) -> None:
        if (tap := attributes(iterator).get(_TAP)) is None:
            reason = "was not followed: it makes an iterator of its own."
            self.journal.write_once("note", text=f"The loader at {made_at(original)} {reason}")
            return
        tap.open = one = self._register.begin(original, start_up)
        if one is not None:
            one.iterator = weakref.ref(iterator)
            self._open.append(one)
            if self._options["check"]:
                self._checking.began(one.loader, original)

    # What the loop does in a pass

    @_safely
    def asked(self, one: Pass) -> None:
        loader = one.loader
        one.ask()
        one.planned = self._register.length_of(loader)
        one.without_grad = not torch.is_grad_enabled()
        # The model is in the mode of this loop only from its first step on.
        loader.evaluated |= one.without_grad or (mode.evaluates and one.tally.batches > 0)
        if not loader.training and loader.slot is not None and loader.evaluated:
            self.journal.write_once("evaluated", loader=loader.slot)
        held_back = loader.reads_ahead and one.tally.batches > 0
        can_stop = loader.training and not loader.is_dispatched and _is_main_thread()
        if can_stop and self._has_enough(self._given[loader.made_at] - held_back):
            one.count(batches=-held_back)
            self._stop()
        if one.tally.batches == loader.check_after and self._is_settled(loader):
            self._check(lambda each: each is loader, False)

    @_safely
    def delivered(self, one: Pass, batch: Any, stamped: Any, clues: Any) -> None:
        if not one.tally.batches:
            one.loader.spotter.first(batch)
        self._given[one.loader.made_at] += one.loader.training
        self._roles.delivered(one)
        self._latest = one.loader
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
        if one.loader.slot is not None and one.loader.key not in self._failed:
            self._failed.add(one.loader.key)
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
            self.journal.write_once("cycled", loader=one.loader.slot)
        self._trained_on(sources)

    @_safely
    def stepped(self, optimizer: object) -> None:
        self._trained_on(self._roles.stepped())
        number = self._optimizers.setdefault(optimizer, next(self._numbers))
        for one in self._updating:
            one.last_update = perf_counter()
            if one.slot is not None and not one.has_stepped:
                self.journal.write("optimizer", of=one.slot, number=number)
            one.has_stepped = True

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
        if self._latest is not None and self._latest.slot is not None:
            self.journal.write_once("gathers", loader=self._latest.slot)

    @_safely
    def cannot_follow(self, frame: FrameType | None, reason: str) -> None:
        place = _describe.made_at(frame, self._options["start"])
        self.journal.write_once("note", text=f"The loader at {place} was not followed: {reason}.")

    @_safely
    def stop_if_others_have(self) -> None:
        if self._options["batches"] and (self._folder / _STOPPED).exists() and _is_main_thread():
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
        self._register.close(one)

    def _has_enough(self, batches: int) -> bool:
        return bool(self._options["batches"]) and batches >= self._options["batches"]

    def _stop(self) -> None:
        self._has_stopped = True
        self.journal.write_once("stopped")
        (self._folder / _STOPPED).touch()
        for one in list(self._open):
            one.tally.is_waiting = 0
            self._close(one)
        self._check(lambda _: True, False)
        raise SystemExit(0)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
