"""``shared-file-handle``: forked workers that move one file offset.

Wrong reads are too rare to wait for. Here each worker has a private copy of every descriptor
that it inherited, and the fault is a descriptor that two workers move: in the user's own
workers, that offset would be one and the same.
"""

import contextlib
import io
import os
from typing import Any

from loaderlab.checks._probing import isolate
from loaderlab.checks._probing.probe import Probe
from loaderlab.checks._probing.samples import spread
from loaderlab.checks._probing.sessions import Sessions
from loaderlab.checks._probing.walk import Walk
from loaderlab.checks._settings import Settings

CODE = "shared-file-handle"
_FIX = """\
def __getitem__(self, index):
    if self.pid != os.getpid():  # __init__ keeps only the path; each process opens its own
        self.file, self.pid = open(self.path, "rb"), os.getpid()
# Or read without an offset: os.pread(self.file.fileno(), size, start)"""


def check(sessions: Sessions, settings: Settings, keys: list[Any] | None, has_lock: bool) -> None:
    """See which inherited files the workers read by moving the offset."""
    outcomes = sessions.run(
        "watching open files",
        _read,
        workers=max(settings.probe_workers, 1 if settings.iterable else 2),
        limit=0.6,
        before_init=_remember,
        keys=keys and spread(keys, 16),
    )
    moved = [outcome.sent.get("moved", {}) for outcome in outcomes]
    shared = [fd for each in moved for fd in each if sum(fd in other for other in moved) > 1]
    if not shared:
        if not any(moved):
            sessions.results(CODE, outcomes)
        return
    name, path = next(each[shared[0]] for each in moved if shared[0] in each)
    message = (
        f"{name} ({path}) was opened before the workers were forked, and reading a sample moves "
        "its offset. All workers share that offset, so now and then one reads another's bytes."
    )
    if has_lock:
        sessions.skip(CODE, f"workers share the offset of {name}; a lock may make that safe.")
    elif settings.workers == 1:
        sessions.advise(CODE, f"{message} With one worker, there is no other yet.", _FIX)
    else:
        sessions.find(CODE, message, _FIX)


def _remember(probe: Probe) -> None:
    """Keep a second descriptor for each inherited file, which stays if the first is closed."""
    names: dict[int, str] = {}
    for name, file in Walk(probe.roots).of(io.IOBase):
        with contextlib.suppress(Exception):
            names.setdefault(file.fileno(), name)
    probe.kept = {}
    for fd, status, flags in list(isolate.open_files()):
        path = os.readlink(f"/proc/self/fd/{fd}")
        ours = path.startswith(str(probe.task.folder))
        if status.st_size > 1 and not ours and flags & os.O_ACCMODE != os.O_WRONLY:
            with contextlib.suppress(OSError):
                isolate.reopen(fd, os.O_RDONLY)  # so that a write can neither move nor spoil it
                probe.kept[fd] = (os.dup(fd), names.get(fd, "A file"), path)


def _read(probe: Probe, keys: list[Any] | None) -> None:
    def watch(fetch: Any) -> None:
        # Shifted by a byte, since a read that began at the end of a small file also ends there.
        # That may spoil the sample, which is thrown away.
        marks = {}
        for fd, (twin, _, _) in probe.kept.items():
            offset = os.lseek(twin, 0, os.SEEK_CUR)
            marks[fd] = os.lseek(twin, 2 if offset == 1 else 1, os.SEEK_SET)
        with contextlib.suppress(Exception):
            fetch()
        for fd, (twin, name, path) in probe.kept.items():
            if os.lseek(twin, 0, os.SEEK_CUR) != marks[fd] and _same_open_file(fd, twin):
                moved[fd] = (name, path)
                probe.send("moved", moved)

    moved: dict[int, tuple[str, str]] = {}
    stream: list[Any] = []

    def advance() -> None:
        stream[:] = stream or [probe.call("iter(dataset)", iter, probe.dataset)]
        probe.call("the stream", next, stream[0])

    for key in keys or range(64) if probe.kept else ():
        if moved or probe.late():
            break
        watch(advance if keys is None else lambda key=key: probe.one(key))


def _same_open_file(fd: int, twin: int) -> bool:
    """False if the worker has closed the file that it inherited, and opened its own."""
    with contextlib.suppress(OSError):
        os.lseek(twin, 2**20 + 3, os.SEEK_SET)
        return os.lseek(fd, 0, os.SEEK_CUR) == 2**20 + 3
    return False
