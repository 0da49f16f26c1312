"""``check``: start the host, show progress, and turn its notes into a report."""

import contextlib
import json
import math
import multiprocessing
import numbers
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset

from loaderlab._torch import copy_loader
from loaderlab.checks import _host, _order, _portability
from loaderlab.checks._probing import copies, isolate
from loaderlab.checks._probing.leader import Route, end
from loaderlab.checks._probing.probe import Note, explain
from loaderlab.checks._probing.sessions import START_UP
from loaderlab.checks._probing.walk import is_loader_iterator
from loaderlab.checks._report import LESSONS, Finding, Report
from loaderlab.checks._settings import Settings
from loaderlab.tracing import Run, unwatch

_GRACE = 15.0  # The host keeps the deadline. This is for a host that has itself gone wrong.


def check(loader: DataLoader, *, training: bool = True, seconds: float = 10) -> Report:
    """Run a disposable copy of a loader, and report its faults with the evidence and a fix.

    The loader, its dataset, sampler and generator, and the global random states are left as
    they were, and no process is left behind. A sample that raises, hangs or kills its worker
    becomes a finding. :doc:`/checking` lists the codes and the limits.

    Args:
        loader: A ``DataLoader``. If it comes from :func:`~loaderlab.watch`, the check also uses
            what your loop did with it.
        training: ``False`` for an evaluation loader, where repeated randomness is fine and
            scoring a row twice is not.
        seconds: About how long to look at most. A small dataset takes less. The time that
            processes take to import torch, where they are not forked, comes on top.

    Example:
        >>> from loaderlab.toy import ToyDataset
        >>> report = check(DataLoader(ToyDataset(ragged=True), batch_size=4))
        >>> [finding.code for finding in report.findings]
        ['collate-error']
    """
    _validate(loader, training, seconds)
    plain, run = unwatch(loader)
    plain = copy_loader(plain, type(plain))
    running = [name for name, value in vars(plain).items() if is_loader_iterator(value)]
    vars(plain).update(dict.fromkeys(running))
    settings = _read_settings(plain, run, training, float(seconds), own_iterator=bool(running))
    with tempfile.TemporaryDirectory(prefix="loaderlab-", ignore_cleanup_errors=True) as folder:
        # A fork cannot use an accelerator that its parent has used.
        needs_fresh = torch.cuda.is_initialized() and not settings.workers
        if not isolate.can_fork() or needs_fresh:
            try:
                data = copies.private_copy(plain, by_value=_portability.by_value(plain, settings))
            except Exception as error:
                if not isolate.can_fork():
                    return _report(_host.without_a_copy(plain, settings, explain(error)))
            else:
                return _report(_spawn_host(plain, data, settings, Path(folder)))
        return _report(_fork_host(plain, settings, Path(folder)))


def _validate(loader: object, training: object, seconds: object) -> None:
    if not issubclass(type(loader), DataLoader):
        raise TypeError(
            f"check() takes a torch DataLoader, but got {type(loader).__name__}. Wrap a dataset "
            "as DataLoader(dataset, ...), with the arguments that you train with."
        )
    if not isinstance(training, bool):
        raise TypeError(f"training is {training!r}, but it must be True or False.")
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"seconds is {seconds!r}, but it must be a number.")
    if not (math.isfinite(seconds) and float(seconds) > 0):
        raise ValueError(f"seconds is {seconds}, but it must be finite and greater than 0.")


def _read_settings(
    loader: DataLoader, run: Run | None, training: bool, seconds: float, own_iterator: bool
) -> Settings:
    # allow_none, because asking without it would fix the default for the rest of the program.
    method = (loader.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
    return Settings(
        training=training,
        seconds=seconds,
        iterable=isinstance(loader.dataset, IterableDataset),
        workers=loader.num_workers,
        persistent=bool(loader.persistent_workers),
        method=method or multiprocessing.get_all_start_methods()[0],
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        prefetch_factor=loader.prefetch_factor or 0,
        pin_memory=bool(loader.pin_memory),
        in_order=bool(loader.in_order),
        shares_by_descriptor=torch.multiprocessing.get_sharing_strategy() == "file_descriptor",
        timeout=loader.timeout,
        own_iter=type(loader).__iter__ is not DataLoader.__iter__,
        own_iterator=own_iterator,
        threads=threading.active_count() > 1,
        sends_definitions=_portability.sends_definitions(),
        main=_portability.importable_main(),
        watched=None if run is None else _order.watched_orders(run),
    )


def _fork_host(loader: DataLoader, settings: Settings, folder: Path) -> list[Note]:
    route = Route(loader, leaders="fork", workers="fork", began=time.time())
    host = multiprocessing.get_context("fork").Process(
        target=_host.serve, args=(route, settings, folder)
    )
    caller = multiprocessing.current_process()
    was_daemon, caller.daemon = caller.daemon, False  # A daemon may not start processes.
    try:
        host.start()
        caller.daemon = was_daemon
        slow_start = settings.workers > 0 and settings.method != "fork"
        return _wait(host.is_alive, folder, settings.seconds, START_UP * slow_start)
    finally:
        caller.daemon = was_daemon
        if host.pid is not None:
            _end_host(host.pid, host.join)
            host.join()
            host.close()


def _spawn_host(loader: DataLoader, data: bytes, settings: Settings, folder: Path) -> list[Note]:
    # A plain subprocess: multiprocessing would leave its resource tracker running in the caller.
    (folder / "loader").write_bytes(data)
    method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    by_value = _portability.by_value(loader, settings)
    route = Route(str(folder / "loader"), method, method, time.time(), by_value)
    portability = _portability.examine(loader, settings) if settings.workers else None
    authkey = bytes(multiprocessing.current_process().authkey)
    (folder / "job").write_bytes(pickle.dumps((route, settings, folder, portability, authkey)))
    start = (
        "import json, sys; sys.path[:], sys.argv[:], job = json.loads(sys.argv[1]); "
        "from loaderlab.checks._host import main; main(job)"
    )
    arguments = json.dumps([list(map(str, sys.path)), sys.argv, str(folder / "job")])
    nowhere: Any = subprocess.DEVNULL
    host = subprocess.Popen(
        [sys.executable, "-c", start, arguments], stdin=nowhere, stdout=nowhere, stderr=nowhere
    )
    try:
        return _wait(lambda: host.poll() is None, folder, settings.seconds, 2 * START_UP)
    finally:
        _end_host(host.pid, host.wait)
        host.wait()


def _wait(is_alive: Any, folder: Path, seconds: float, start_up: float) -> list[Note]:
    """Follow the host's notes until it ends, showing what it does if that takes long."""
    began = heard = time.monotonic()
    state: dict[str, Any] = {"doing": "starting", "notes": []}
    latest, progress = None, _Progress(seconds)
    try:
        while state["doing"] is not None:
            alive, now = is_alive(), time.monotonic()
            if (newest := max(folder.glob("*.json"), default=None)) != latest and newest:
                state, latest, heard = json.loads(newest.read_text()), newest, now
            elif not alive or now - heard > seconds + start_up + _GRACE:
                reason = f"the checking process ended or hung while {state['doing']}."
                state["notes"].append(("skipped", _host.EVERYTHING, reason, ""))
                break
            else:
                progress.show(state["doing"], now - began)
                time.sleep(0.01)
    finally:
        progress.clear()
    return [Note(*note) for note in state["notes"]]


def _end_host(pid: int, wait: Any) -> None:
    """Let the host end what it started, and then end whatever is left of its process group."""
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        host = psutil.Process(pid)
        if host.ppid() == os.getpid():
            family = [*host.children(recursive=True), host]
            host.terminate()
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            wait(3)
    finally:  # also after a second Ctrl-C
        if hasattr(os, "killpg"):
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        end(family[:-1])
        with contextlib.suppress(psutil.Error, IndexError):
            family[-1].kill()


class _Progress:
    """One line that is redrawn on a terminal or in a notebook; a few lines in a log."""

    def __init__(self, seconds: float) -> None:
        terminal = sys.stderr is not None and sys.stderr.isatty()
        self._redraws = terminal or "ipykernel" in type(sys.stderr).__module__
        self._seconds, self._width = seconds, 0
        self._next = 1.0 if terminal else min(max(seconds / 2, 1), 15)

    def show(self, doing: str, elapsed: float) -> None:
        if elapsed < self._next or sys.stderr is None:
            return
        text = f"loaderlab.check: {doing} ({elapsed:.0f} s of about {self._seconds:g})"
        self._next = elapsed + (1 if self._redraws else max(2, self._seconds / 10))
        sys.stderr.write(f"\r{text:{self._width}}" if self._redraws else f"{text}\n")
        sys.stderr.flush()
        self._width = max(self._width, len(text)) * self._redraws

    def clear(self) -> None:
        if self._width:
            sys.stderr.write(f"\r{'':{self._width}}\r")
            sys.stderr.flush()


def _report(notes: list[Note]) -> Report:
    """The first note of each code, in the order of the table of codes."""
    first: dict[str, Note] = {}
    for level in ("findings", "advice", "skipped"):
        for note in notes:
            if note.level == level:
                first.setdefault(note.code, note)
    report, reasons = Report(), dict[str, list[str]]()
    for note in (first[code] for code in (*LESSONS, _host.EVERYTHING) if code in first):
        if note.level == "skipped":
            reasons.setdefault(note.message, []).append(note.code)
        else:
            finding = Finding(note.code, note.message, note.fix, LESSONS[note.code])
            getattr(report, note.level).append(finding)
    report.skipped.extend(f"{', '.join(codes)}: {reason}" for reason, codes in reasons.items())
    return report
