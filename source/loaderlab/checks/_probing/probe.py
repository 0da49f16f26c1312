"""What a job sees of its session: the loader, a clock, and a way to report."""

import faulthandler
import mmap
import os
import pickle
import signal
import struct
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from loaderlab.checks._probing.samples import show
from loaderlab.checks._probing.walk import LIBRARIES

#: What a process is doing: its pid, how many calls it has finished, when this one began, the
#: longest so far, and a description.
MARK = struct.Struct("qqdd200s")
_HERE = str(Path(__file__).parents[1])


@dataclass(frozen=True)
class Note:
    """A line of the report. ``level`` is ``"findings"``, ``"advice"`` or ``"skipped"``."""

    level: str
    code: str
    message: str
    fix: str = ""


class Reporter:
    """Takes down findings, advice and what was skipped."""

    def note(self, note: Note) -> None:
        raise NotImplementedError

    def find(self, code: str, message: str, fix: str) -> None:
        self.note(Note("findings", code, message, fix))

    def advise(self, code: str, message: str, fix: str) -> None:
        self.note(Note("advice", code, message, fix))

    def skip(self, codes: str, reason: str) -> None:
        for code in codes.split():
            self.note(Note("skipped", code, reason))


@dataclass(frozen=True)
class Task:
    """One session's work.

    Attributes:
        job: Called as ``job(probe, **arguments)``. What it returns goes to the host.
        workers: How many workers run it; with none, the leader does.
        share: Seconds after its first sample at which the job should wind up.
        left: Seconds after its start at which it must.
        seed: Seeds the global generators, and so the workers.
        before: Called with the loader in the leader, before workers start.
        before_init: Called with the probe in a worker, before the user's ``worker_init_fn``.
    """

    job: Callable[..., Any]
    folder: Path
    workers: int
    share: float
    left: float
    seed: int = 0
    arguments: dict[str, Any] = field(default_factory=dict)
    before: Callable[[Any], None] | None = None
    before_init: Callable[["Probe"], None] | None = None


class Probe(Reporter):
    """Calls the user's code for a job, and leaves a mark of each call for the host to read.

    Attributes:
        worker: This worker's id; ``None`` in the leader.
        loader: The loader, in the leader only.
        context: Starts the loader's workers, in the leader only.
        kept: Whatever ``before_init`` left for the job.
    """

    loader: Any = None
    context: Any = None
    kept: Any = None

    def __init__(
        self, task: Task, worker: int | None, dataset: Any, collate_fn: Any, batched: bool
    ) -> None:
        self.task, self.worker = task, worker
        self.dataset, self.collate_fn, self.batched = dataset, collate_fn, batched
        self.roots = {"dataset": dataset, "collate_fn": collate_fn}
        self._base = task.folder / str(worker or 0)
        self._calls, self._longest, self._pid = 0, 0.0, os.getpid()
        self._began = time.monotonic()
        self._first_sample: float | None = None
        self._noted: set[tuple[str, str]] = set()
        draft = self._base.with_suffix(".draft")
        draft.write_bytes(MARK.pack(self._pid, 0, self._began, 0, b""))
        draft.rename(self._base.with_suffix(".mark"))
        with self._base.with_suffix(".mark").open("r+b") as file:
            self._mark = mmap.mmap(file.fileno(), 0)
        self._stack = self._base.with_suffix(".stack").open("w")
        faulthandler.enable(self._stack, all_threads=False)
        if hasattr(signal, "SIGUSR1"):
            faulthandler.register(signal.SIGUSR1, self._stack, all_threads=False)
        else:
            faulthandler.dump_traceback_later(1, repeat=True, file=self._stack)

    def call(self, what: str, function: Callable[..., Any], *args: Any, counts: bool = True) -> Any:
        """``function(*args)``. If it hangs or kills the process, the report names ``what``.

        Until a call that ``counts`` has ended, the process is still starting, and may be slow.
        """
        began = time.monotonic()
        text = what.encode(errors="replace")
        MARK.pack_into(self._mark, 0, self._pid, self._calls, began, self._longest, text)
        try:
            return function(*args)
        finally:
            ended = time.monotonic()
            self._longest = max(self._longest, ended - began)
            if counts:
                self._calls += 1
                self._first_sample = self._first_sample or ended
            MARK.pack_into(self._mark, 0, self._pid, self._calls, ended, self._longest, b"")

    @property
    def fetches_lists(self) -> bool:
        """Whether the loader would call ``__getitems__``."""
        return self.batched and bool(getattr(self.dataset, "__getitems__", None))

    def many(self, keys: list[Any]) -> Any:
        """What the loader would hand to ``collate_fn`` for a batch of ``keys``."""
        if not self.fetches_lists:
            return [self.one(key) for key in keys]
        what = label(keys[0]) if len(keys) == 1 else f"dataset.__getitems__({keys!r:.170})"
        return self.call(what, self.dataset.__getitems__, list(keys))

    def one(self, key: Any) -> Any:
        """One sample, by the route that the loader takes."""
        if not self.fetches_lists:
            return self.call(label(key), lambda: self.dataset[key])
        samples = self.many([key])
        return samples[0] if isinstance(samples, list) and len(samples) == 1 else samples

    def collate(self, samples: Any, of: str = "") -> Any:
        """The batch that ``collate_fn`` makes."""
        return self.call(f"collate_fn{of and ' on '}{of}", self.collate_fn, samples)

    def late(self, part: float = 1.0) -> bool:
        """Whether the job has used this part of its share of the time, or all time is up."""
        now = time.monotonic()
        used = 0.0 if self._first_sample is None else now - self._first_sample
        return used > part * self.task.share or now - self._began > self.task.left

    def in_leader(self, function: Callable[..., None], *args: Any) -> None:
        """Have the leader call ``function(loader, *args)`` while this worker waits."""
        request = self.task.folder / "request"
        request.with_suffix(".new").write_bytes(pickle.dumps((function, args)))
        request.with_suffix(".new").rename(request)
        while request.exists():
            time.sleep(0.002)

    def send(self, name: str, value: Any) -> None:
        """Hand a value to the host now, so that it outlives a later crash."""
        with self._base.with_suffix(".log").open("ab") as log:
            log.write(cloudpickle.dumps((name, value)))

    def note(self, note: Note) -> None:
        if (note.level, note.code) not in self._noted:
            self._noted.add((note.level, note.code))
            self.send("note", note)

    def run(self, init: Callable[[int], None] | None = None) -> None:
        """Do the task's job, after the user's ``worker_init_fn``."""
        stage = "init-error"
        try:
            if self.task.before_init is not None:
                self.task.before_init(self)
            if init is not None:
                self.call("worker_init_fn", init, self.worker, counts=False)
            stage = "error"
            self.send("result", self.task.job(self, **self.task.arguments))
        except BaseException as error:
            self.send(stage, explain(error))
        self.send("longest", self._longest)
        self._base.with_suffix(".done").touch()


def label(key: Any) -> str:
    """How a message names the sample with this key."""
    return f"dataset[{key if type(key) is int else show(key)}]"


def explain(error: BaseException) -> str:
    """An error's type and text, and the last line of the user's own that it passed."""
    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    text = " ".join(line.strip() for line in (lines if len(lines) < 4 else [lines[0], lines[-1]]))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((_HERE, *LIBRARIES))]
    where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return (text if len(text) < 300 else text[:300] + "...").rstrip(".") + where
