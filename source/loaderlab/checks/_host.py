"""The host process: which probes run, and in what order."""

import contextlib
import gc
import io
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import warnings
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from multiprocessing.managers import BaseProxy
from multiprocessing.shared_memory import SharedMemory
from multiprocessing.sharedctypes import SynchronizedBase
from multiprocessing.synchronize import SemLock
from pathlib import Path
from typing import Any

from loaderlab.checks import (
    _files,
    _loop,
    _memory,
    _mutation,
    _order,
    _portability,
    _randomness,
    _reading,
    _stale,
    _streams,
)
from loaderlab.checks._portability import Portability
from loaderlab.checks._probing import isolate
from loaderlab.checks._probing.leader import Route, leave
from loaderlab.checks._probing.probe import Note, Probe, explain
from loaderlab.checks._probing.sessions import Sessions
from loaderlab.checks._probing.walk import CHANNELS, Walk, is_loader_iterator
from loaderlab.checks._settings import Settings

#: In place of a code, when whatever has not been reported was not checked.
EVERYTHING = "all other checks"


@dataclass
class Survey:
    """What the loader holds, learnt without reading a sample."""

    unsafe: str | None
    proxies: bool
    process_lock: bool
    thread: bool
    setters: bool


def main(job: str) -> None:
    """The entry of a host that is not a fork."""
    route, settings, folder, portability, authkey = pickle.loads(Path(job).read_bytes())
    multiprocessing.current_process().authkey = authkey
    serve(route, settings, folder, portability)


def serve(
    route: Route, settings: Settings, folder: Path, portability: Portability | None = None
) -> None:
    """Run all the probes, publish their notes, and exit."""
    gc.freeze()  # The caller's garbage is not ours to free: a destructor may stop its workers.
    with contextlib.suppress(AttributeError, OSError):
        os.setsid()  # Ctrl-C reaches the caller alone, which then ends this process group.
    with contextlib.suppress(ValueError):
        signal.set_wakeup_fd(-1)  # or the caller's event loop would hear our signals
    for name in ("SIGCHLD", "SIGINT"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: leave())
    isolate.silence()
    sys.settrace(None)
    warnings.simplefilter("ignore")
    vars(multiprocessing.current_process())["_config"]["tempdir"] = str(folder)
    sessions = Sessions(route, folder, settings.seconds)
    try:
        try:
            _run_probes(sessions, settings, portability)
        except Exception as error:
            sessions.note(Note("skipped", EVERYTHING, f"the check failed with {explain(error)}."))
        sessions.publish(None)
    finally:
        leave()


def without_a_copy(loader: Any, settings: Settings, error: str) -> list[Note]:
    """All that can be said of a loader that can be neither forked nor pickled."""
    reason = f"there is no fork here, and the loader cannot be pickled: {error}."
    notes = _portability.notes(_portability.examine(loader, settings), settings)
    return [*notes, Note("skipped", EVERYTHING, reason)]


def _run_probes(sessions: Sessions, settings: Settings, portability: Portability | None) -> None:
    route = sessions.route
    if route.leaders != "fork":
        _prepare_fresh_processes(route, settings, portability)
    (outcome,) = sessions.run("looking at the loader", _survey, settings=settings, limit=0.6)
    if "survey" not in outcome.sent:
        sessions.note(Note("skipped", EVERYTHING, outcome.reason))
        return
    survey: Survey = outcome.sent["survey"]
    if settings.workers:
        portability = portability or outcome.result
        if portability is None:
            sessions.skip("not-spawn-safe memory-growth", outcome.reason)
        else:
            sessions.notes += _portability.notes(portability, settings)
    if survey.unsafe:
        reason = f"{survey.unsafe}. Reading from a copy could take or spoil your loop's data."
        sessions.note(Note("skipped", EVERYTHING, reason))
        return
    route.proxies = survey.proxies
    can_start = portability is not None and portability.problem is None
    if route.leaders == "fork" and settings.workers and settings.method != "fork" and can_start:
        route.workers, route.by_value = "forkserver", settings.main is None
        _prepare_fresh_processes(route, settings, portability)

    lost_thread = survey.thread and settings.threads and not settings.workers
    source: _reading.Reading | _streams.Stream
    if settings.iterable:
        source = _streams.read(sessions, settings, lost_thread)
    else:
        source = _reading.Reading(sessions, settings, _order.plan(sessions, settings), lost_thread)
        source.sweep(share=0.3)
    keys = source.keys
    if not source.readable:
        codes = "aliased-samples mutated-data inconsistent-samples repeated-randomness"
        sessions.skip(
            codes + " shared-file-handle stale-workers" * bool(settings.workers), source.why
        )
        return
    if settings.training and keys is not None:
        _randomness.check_samples(sessions, settings, keys)
    if settings.workers and settings.method == "fork":
        _files.check(sessions, settings, keys, survey.process_lock)
    _mutation.check(sessions, settings, keys)
    if settings.persistent and survey.setters:
        _stale.check(sessions, keys)
    failed = sessions.found("sample-error", "collate-error", "stalled", "missing-samples")
    if not failed and not sessions.found(
        "not-spawn-safe", "shared-file-handle", "inconsistent-samples"
    ):
        _loop.check(sessions, settings, source.stand_in, source.batch_seconds)
    source.finish()


def _prepare_fresh_processes(
    route: Route, settings: Settings, portability: Portability | None
) -> None:
    """Set what processes that are not forks import: once, in a fork server, where possible."""
    main_module = sys.modules["__main__"]
    # multiprocessing never runs again a main module whose spec is named "__main__".
    name, file = ("__main__", None) if route.by_value or not settings.main else settings.main
    main_module.__spec__, main_module.__file__ = ModuleSpec(name, None) if name else None, file
    if route.workers == "forkserver":
        from multiprocessing import forkserver

        vars(forkserver)["_forkserver"].__init__()  # The caller's server is not ours to use.
        libraries = portability.libraries if portability else []
        forkserver.set_forkserver_preload([__name__, *libraries])
        forkserver.ensure_running()


def _survey(probe: Probe, settings: Settings) -> Portability | None:
    loader, route = probe.loader, probe.context.route
    roots = {**probe.roots, "worker_init_fn": loader.worker_init_fn, "sampler": loader.sampler}
    walk = Walk({**roots, "batch_sampler": loader.batch_sampler})
    forks_only = route.leaders == "fork" and (settings.method == "fork" or not settings.workers)
    unsafe = (
        f"{name} is a {type(obj).__name__}, which cannot be copied"
        for name, obj in walk.held
        if _reaches_back(obj) or (type(obj) is SharedMemory and not forks_only)
    )
    survey = Survey(
        unsafe=next(unsafe, None),
        proxies=bool(walk.of(BaseProxy)),
        process_lock=len(walk.of(SemLock)) > len(walk.of(SynchronizedBase)),  # each has its own
        thread=bool(walk.of((threading.Thread, queue.Queue, queue.SimpleQueue))),
        setters=bool(_stale.setters(probe.roots)),
    )
    probe.send("survey", survey)
    if not settings.workers:
        return None
    _memory.check_objects(probe, settings, forked=route.leaders == "fork")
    return _portability.examine(loader, settings) if route.leaders == "fork" else None


def _reaches_back(obj: Any) -> bool:
    cls = type(obj)
    if issubclass(cls, BaseProxy):
        return isolate.proxy_kind(obj) not in isolate.PROXIES
    if issubclass(cls, (io.BufferedReader, io.FileIO, io.TextIOWrapper)):
        with contextlib.suppress(OSError, ValueError):
            return bool(obj.readable() and not obj.seekable() and obj.fileno() > 2)  # a pipe
    return issubclass(cls, CHANNELS) or is_loader_iterator(obj)
