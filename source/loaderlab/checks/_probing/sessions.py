"""The host's side of a session: start it, keep its deadline, and collect what it left."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import pickle
import re
import signal
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from loaderlab.checks._probing.leader import Route, end, lead
from loaderlab.checks._probing.probe import MARK, Note, Reporter, Task

OUT_OF_TIME = "the time ran out. Pass a larger `seconds` to look longer."
#: How long a process that must import torch may take to start. It is not taken from the budget.
START_UP = 120.0


@dataclass
class Outcome:
    """What one process of a session left.

    Attributes:
        sent: What the job sent, by name; ``"result"`` is what it returned.
        trouble: Why there is no result: ``"error"``, ``"init-error"``, ``"died"``,
            ``"stalled"``, ``"late"`` or ``"no start"``.
        doing: The call that was under way.
        detail: The error, the way it died, or how long it waited and where.
    """

    sent: dict[str, Any] = field(default_factory=dict)
    trouble: str = ""
    doing: str = ""
    detail: str = ""

    @property
    def result(self) -> Any:
        return self.sent.get("result")

    @property
    def reason(self) -> str:
        """The trouble, as the reason for a skipped check."""
        if self.trouble == "late":
            return OUT_OF_TIME + (f" It was waiting for {self.doing}." if self.doing else "")
        if self.trouble in ("died", "stalled"):
            return f"{self.doing or 'the probe'} {self.detail}"
        return f"the probe failed with {self.detail}."


class Sessions(Reporter):
    """Runs sessions one after another within a budget, and keeps the report on disk."""

    def __init__(self, route: Route, folder: Path, seconds: float) -> None:
        self.route, self.folder, self.seconds = route, folder, seconds
        self.notes: list[Note] = []
        self._deadline = time.monotonic() + seconds
        self._caller, self._count, self._longest = os.getppid(), 0, 0.0

    @property
    def left(self) -> float:
        """Seconds of the budget that remain."""
        return self._deadline - time.monotonic()

    def note(self, note: Note) -> None:
        self.notes.append(note)

    def found(self, *codes: str) -> bool:
        """Whether there is a finding with one of these codes."""
        return any(note.level == "findings" and note.code in codes for note in self.notes)

    def publish(self, doing: str | None) -> None:
        """Tell the caller what is known so far, and what comes next: ``None`` at the end."""
        state = {"doing": doing, "notes": [dataclasses.astuple(note) for note in self.notes]}
        self._count += 1
        (self.folder / "draft").write_text(json.dumps(state))
        (self.folder / "draft").rename(self.folder / f"{self._count:04}.json")

    def results(self, codes: str, outcomes: list[Outcome]) -> list[Any] | None:
        """The result of every process; or ``None``, and ``codes`` are skipped with the reason."""
        if failed := next((outcome for outcome in outcomes if outcome.trouble), None):
            self.skip(codes, failed.reason)
            return None
        return [outcome.result for outcome in outcomes]

    def run(
        self,
        doing: str,
        job: Callable[..., Any],
        *,
        workers: int = 0,
        share: float = 0.1,
        limit: float = float("inf"),
        quiet: bool = False,
        seed: int = 0,
        before: Callable[[Any], None] | None = None,
        before_init: Callable[[Any], None] | None = None,
        **arguments: Any,
    ) -> list[Outcome]:
        """Run ``job`` in a fresh session, and return an outcome for each process that ran it.

        ``share`` is the part of the budget that it should use, and ``limit`` the part after
        which it is ended. With ``quiet``, the job's own notes are dropped.
        """
        outcomes = [Outcome() for _ in range(workers or 1)]
        if self.left <= 0:
            return [Outcome(trouble="late") for _ in outcomes]
        self.publish(doing)
        folder = self.folder / str(self._count)
        folder.mkdir()
        left = min(self.left, limit * self.seconds)
        task = Task(
            job, folder, workers, share * self.seconds, left, seed, arguments, before, before_init
        )
        context: Any = multiprocessing.get_context(self.route.leaders)
        leader = context.Process(target=lead, args=(self.route, task))
        began = time.monotonic()
        leader.start()
        try:
            if self.route.leaders != "fork" or (self.route.workers != "fork" and workers):
                self._await_start(leader, task, len(outcomes))
                self._deadline += time.monotonic() - began
                began = time.monotonic()
            self._watch(leader, task, outcomes, began + left, limited=left < self.left - 0.1)
        finally:
            _stop(leader, folder)
        for position, outcome in enumerate(outcomes):
            self._collect(folder / str(position), outcome, quiet)
        return outcomes

    def _await_start(self, leader: Any, task: Task, count: int) -> None:
        until = time.monotonic() + START_UP
        while leader.exitcode is None and time.monotonic() < until:
            heard = {
                path.stem for path in task.folder.iterdir() if path.suffix in (".mark", ".exit")
            }
            if len(heard) == count:
                return
            self._pause(0.02)

    def _pause(self, seconds: float) -> None:
        if os.getppid() != self._caller:
            raise SystemExit("The caller is gone.")
        time.sleep(seconds)

    def _watch(
        self, leader: Any, task: Task, outcomes: list[Outcome], deadline: float, limited: bool
    ) -> None:
        waiting, began = dict(enumerate(outcomes)), time.monotonic()
        while waiting:
            self._pause(min(0.003 + (time.monotonic() - began) / 50, 0.03))
            code = leader.exitcode
            for position, outcome in list(waiting.items()):
                base = task.folder / str(position)
                exited = base.with_suffix(".exit").exists()
                pid, calls, since, longest, outcome.doing = _read_mark(base)
                if base.with_suffix(".done").exists():
                    del waiting[position]
                    continue
                if exited or code is not None:
                    status = int(base.with_suffix(".exit").read_text()) if exited else code
                    _blame_exit(outcome, base, status, started=bool(pid))
                else:
                    self._longest = max(self._longest, longest)
                    self._judge_wait(outcome, base, pid, calls, since, deadline, limited)
                if outcome.trouble:
                    del waiting[position]

    def _judge_wait(
        self,
        outcome: Outcome,
        base: Path,
        pid: int,
        calls: int,
        since: float,
        deadline: float,
        limited: bool,
    ) -> None:
        """Tell a call that hangs from one that is slow, or that came too late to tell."""
        now = time.monotonic()
        waited, overdue = now - since, now > deadline + 0.5
        unusual = bool(outcome.doing) and waited > 4 * self._longest
        # A first call may load an index or warm a cache, so it gets all the time there is.
        patience = max(self.seconds / 2, 2 if calls else 4)
        if unusual and waited > patience and (calls or overdue):
            if calls or not _is_loading(pid):
                outcome.trouble = "stalled"
                outcome.detail = f"had not returned after {waited:.0f} s.{_stack(base, pid)}"
            else:
                outcome.trouble = "late"
        elif overdue and (limited or not unusual or waited < self.seconds / 2):
            outcome.trouble = "late"

    def _collect(self, base: Path, outcome: Outcome, quiet: bool) -> None:
        # A process that was killed may have left no log, or half a record.
        with contextlib.suppress(Exception), base.with_suffix(".log").open("rb") as log:
            while True:
                name, value = pickle.load(log)
                if name != "note":
                    outcome.sent[name] = value
                elif not quiet:
                    self.note(value)
        self._longest = max(self._longest, outcome.sent.get("longest", 0))
        for trouble in ("error", "init-error"):
            if trouble in outcome.sent:
                outcome.trouble, outcome.detail = trouble, outcome.sent[trouble]
        if "result" in outcome.sent:
            outcome.trouble = ""
        elif not outcome.trouble:
            outcome.trouble, outcome.detail = "error", "a result that could not be read"


def _read_mark(base: Path) -> tuple[int, int, float, float, str]:
    with contextlib.suppress(OSError, struct.error):
        mark = base.with_suffix(".mark")
        # Two equal reads rule out one that met a write half way.
        if (data := mark.read_bytes()) == mark.read_bytes() and MARK.unpack(data)[2]:
            pid, calls, since, longest, text = MARK.unpack(data)
            return pid, calls, since, longest, text.rstrip(b"\0").decode(errors="ignore")
    return 0, 0, time.monotonic(), 0.0, ""


def _blame_exit(outcome: Outcome, base: Path, status: int, started: bool) -> None:
    failure = base.parent / "failure"
    if failure.exists():
        outcome.trouble, outcome.detail = "no start", failure.read_text("utf-8")
    elif not started:
        outcome.trouble, outcome.detail = "no start", f"exit status {status} as its process started"
    else:
        names = {-number: number.name for number in signal.Signals}
        how = f"signal {names[status]}" if status in names else f"exit status {status}"
        outcome.trouble, outcome.detail = "died", f"ended its process with {how}.{_stack(base)}"


def _stack(base: Path, pid: int | None = None) -> str:
    """Where the process last stood, innermost first; with ``pid``, where it stands now."""
    file = base.with_suffix(".stack")
    if pid and hasattr(signal, "SIGUSR1"):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGUSR1)
        for _ in range(25):
            time.sleep(0.02)
            if "_probing" in file.read_text(errors="replace"):
                break
    last = file.read_text(errors="replace").rpartition("(most recent call first):")[2]
    frames = []
    for path, line, function in re.findall(r'File "(.*)", line (\d+) in (.*)', last):
        if "_probing" in path or Path(path).parent.parts[-2:] == ("loaderlab", "checks"):
            break
        frames.append(f"{function} ({Path(path).name}, line {line})")
    frames[3:-1] = []
    return f" It was in {', called by '.join(frames)}." if frames else ""


def _is_loading(pid: int) -> bool:
    """Whether a process is reading or filling memory, as one that is stuck would not be."""

    def progress() -> tuple[int, int]:
        process = psutil.Process(pid)
        counters = process.io_counters() if hasattr(process, "io_counters") else None
        return getattr(counters, "read_chars", 0), process.memory_info().rss

    with contextlib.suppress(psutil.Error):
        before = progress()
        time.sleep(0.2)
        return any(b - a > 2**16 for a, b in zip(before, progress(), strict=True))
    return False


def _stop(leader: Any, folder: Path) -> None:
    """End a session's processes, letting the leader free its semaphores if it can."""
    processes = []
    for mark in folder.glob("*.mark"):
        if not mark.with_suffix(".done").exists() and not mark.with_suffix(".exit").exists():
            with contextlib.suppress(psutil.Error):
                if (pid := _read_mark(mark)[0]) not in (0, leader.pid):
                    processes += [psutil.Process(pid), *psutil.Process(pid).children(True)]
    end(processes)
    leader.terminate()
    leader.join(1)
    if leader.exitcode is None:
        with contextlib.suppress(psutil.Error):
            end(psutil.Process(leader.pid).children(recursive=True))
        leader.kill()
        leader.join(1)
