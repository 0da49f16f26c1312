"""The caller's side: start the host, show its progress, and wait until it has cleaned up."""

import contextlib
import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from loaderlab.checks._inspect.walk import Walk, explain
from loaderlab.checks._sandbox import copies, isolate, pickling
from loaderlab.checks._sandbox.host import Progress, Sandbox, Survey
from loaderlab.checks._sandbox.leader import Route
from loaderlab.checks._sandbox.probe import append_record, read_records
from loaderlab.checks._sandbox.sessions import FINISH_WRITING, START_UP, kill
from loaderlab.checks._settings import Settings

_GRACE = 30.0  # The host keeps the time limit. This is for a host that has itself gone wrong.
_FAIL_AFTER_FORK = {"tensorstore", "polars", "jax", "jaxlib", "tensorflow"}
_START_HOST = (
    "import json, sys; sys.path[:], sys.argv[:], job = json.loads(sys.argv[1]); "
    "from loaderlab.checks._sandbox.host import main; main(job)"
)


def launch(work: Callable[[Sandbox], None], loaders: Any, settings: Settings) -> list[Any]:
    """Call ``work`` in a host, for a loader and ``against``. Returns what it published."""
    with tempfile.TemporaryDirectory(prefix="loaderlab-", ignore_cleanup_errors=True) as name:
        sandbox = Sandbox(Route(loaders, "fork", "fork"), settings, folder := Path(name))
        (folder / "began").touch()
        if not isolate.can_fork() or (not settings.workers and _fails_in_a_fork(loaders)):
            try:
                _prepare_copy(sandbox)
            except Exception as error:  # The user's objects may raise anything.
                if not isolate.can_fork():
                    reason = f"there is no fork here, and pickling raises {explain(error)}."
                    sandbox.survey = Survey(refusal=reason)
                    work(sandbox)  # No probe will run.
                    return read_records(folder / "published")
        hosts: list[psutil.Process] = []
        # The caller's garbage must stay while a fork has a copy of it. Freeing a forgotten SQLite
        # connection deletes files that SQLite, in the fork, still counts on.
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            (_fork if sandbox.route.leaders == "fork" else _spawn)(sandbox, work, hosts)
            _follow(hosts[0], folder / "published", settings.seconds)
        finally:
            if was_collecting:
                gc.enable()
            (folder / "cancel").touch()
            for host in hosts:
                _wait_for_clean_up(host)
        return read_records(folder / "published")


def _fails_in_a_fork(loaders: Any) -> bool:
    """Whether the dataset may use an accelerator or a thread pool that a fork would lack."""
    held = Walk({"loaders": loaders}).held if _FAIL_AFTER_FORK & sys.modules.keys() else []
    libraries = {str(type(obj).__module__).partition(".")[0] for _, obj in held}
    return torch.cuda.is_initialized() or bool(libraries & _FAIL_AFTER_FORK)


def _prepare_copy(sandbox: Sandbox) -> None:
    loaders, settings = sandbox.route.loaders, sandbox.settings
    if settings.workers:
        sandbox.portability = pickling.examine(loaders[0], settings, unpickle=False)
    by_value = not (settings.main and sandbox.portability and not sandbox.portability.problem)
    (sandbox.folder / "loaders").write_bytes(copies.private_copy(loaders, by_value=by_value))
    method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    sandbox.route = Route(sandbox.folder / "loaders", method, method, by_value)


def _fork(sandbox: Sandbox, work: Callable[[Sandbox], None], hosts: list[psutil.Process]) -> None:
    # An interrupt must not come before the host is listed, nor reach the host.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        if (pid := os.fork()) == 0:
            sandbox.serve(work)
        hosts.append(psutil.Process(pid))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _spawn(sandbox: Sandbox, work: Callable[[Sandbox], None], hosts: list[psutil.Process]) -> None:
    # A plain subprocess: multiprocessing would leave its resource tracker running in the caller.
    job, nowhere = sandbox.folder / "job", subprocess.DEVNULL
    append_record(job, (sandbox, work, bytes(multiprocessing.current_process().authkey)))
    arguments = json.dumps([list(map(str, sys.path)), sys.argv, str(job)])
    command = [sys.executable, "-c", _START_HOST, arguments]
    hosts.append(psutil.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere))


def _follow(host: psutil.Process, published: Path, seconds: float) -> None:
    """Wait for the host. Redraw one line on a terminal or in a notebook; in a log, write few."""
    terminal = sys.stderr is not None and sys.stderr.isatty()
    redraws = terminal or "ipykernel" in type(sys.stderr).__module__
    began = heard = time.monotonic()
    show_at, count, width = 1.0 if terminal else min(max(seconds / 2, 1), 15), 0, 0
    try:
        while (
            not _has_exited(host, 0.01) and time.monotonic() - heard < seconds + START_UP + _GRACE
        ):
            if (elapsed := time.monotonic() - began) < show_at:
                continue
            show_at = elapsed + (1 if redraws else max(2, seconds / 10))
            steps = [value for kind, value in read_records(published) if kind == "progress"]
            if len(steps) > count:
                count, heard = len(steps), time.monotonic()
            doing, used, since = steps[-1] if steps else Progress("starting", 0.0, None)
            used += 0 if since is None else time.monotonic() - since
            more = f", and {elapsed - used:.0f} s to start processes" * (elapsed - used > 1)
            text = f"loaderlab.check: {doing} ({used:.0f} s of about {seconds:g}{more})"
            print(
                f"\r{text:{width}}" if redraws else f"{text}\n", end="", file=sys.stderr, flush=True
            )
            width = max(width, len(text)) * redraws
    finally:
        if width:
            print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)


def _has_exited(host: psutil.Process, seconds: float) -> bool:
    with contextlib.suppress(psutil.TimeoutExpired):
        psutil.Process.wait(host, seconds)
        return True
    return False


def _wait_for_clean_up(host: psutil.Process) -> None:
    """Cleaning up takes a moment, and a second Ctrl-C does not cut it short."""
    until = time.monotonic() + FINISH_WRITING + _GRACE
    while time.monotonic() < until:
        with contextlib.suppress(KeyboardInterrupt):
            if _has_exited(host, 0.05):
                return
    with contextlib.suppress(psutil.Error):
        kill([*host.children(recursive=True), host])
