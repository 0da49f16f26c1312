"""What one process writes as it goes. Each write is whole at once, so a kill loses nothing.

``NAME.jsonl`` has one event a line. ``NAME.counts`` has counters of a fixed size, which change in
place. ``NAME.KEY.rows`` has row numbers. The session bounds how much goes into each.
"""

import contextlib
import json
import mmap
import os
import socket
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_COUNTERS = struct.Struct("<5q2d")
SLOTS = 2400
#: One more slot counts failures of the recording, which a full disk lets no event say.
FAILURES = SLOTS
_MOST_ONCE = 4 * SLOTS


@dataclass
class Tally:
    """The counters of one pass, or of all passes of one loader."""

    passes: int = 0
    batches: int = 0
    updates: int = 0  # how many of the batches the loop trained on
    finished: int = 0
    is_waiting: int = 0  # whether the loop has asked for a batch, and has not got it
    waiting: float = 0.0
    working: float = 0.0

    def add(self, other: "Tally", times: int = 1) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + times * value)


class Journal:
    """The writing side."""

    def __init__(self, folder: Path) -> None:
        self._name = str(folder / f"{time.time_ns()}-{os.getpid()}")
        with open(f"{self._name}.counts", "x+b") as file:
            file.write(bytes((SLOTS + 1) * _COUNTERS.size))  # A sparse map dies on a full disk.
            file.flush()
            self._counts = mmap.mmap(file.fileno(), 0)
        self._events = open(f"{self._name}.jsonl", "xb", buffering=0)  # noqa: SIM115
        self._written: set[tuple[Any, ...]] = set()
        self.write("process", host=socket.gethostname(), pid=os.getpid())

    def write(self, event: str, **values: Any) -> None:
        self._events.write(json.dumps({"event": event, **values}, default=str).encode() + b"\n")

    def write_once(self, event: str, **values: Any) -> None:
        key = (event, *values.values())
        if key not in self._written and len(self._written) < _MOST_ONCE:
            self._written.add(key)
            self.write(event, **values)

    def count(self, slot: int, tally: Tally) -> None:
        _COUNTERS.pack_into(self._counts, slot * _COUNTERS.size, *vars(tally).values())

    def add_rows(self, key: int, rows: np.ndarray) -> None:
        with open(f"{self._name}.{key}.rows", "ab", buffering=0) as file:
            file.write(rows.astype("<i8").tobytes())


def read_events(journal: Path) -> Iterator[dict[str, Any]]:
    """The events of a ``.jsonl`` file, up to any line that a full disk cut short."""
    with journal.open("rb") as lines, contextlib.suppress(json.JSONDecodeError):
        yield from map(json.loads, lines)


def read_tallies(journal: Path) -> list[Tally]:
    counts = journal.with_suffix(".counts").read_bytes()
    return [Tally(*values) for values in _COUNTERS.iter_unpack(counts)]


def read_rows(journal: Path, key: int) -> np.ndarray | None:
    file = journal.with_suffix(f".{key}.rows")
    return np.fromfile(file, "<i8", file.stat().st_size // 8) if file.exists() else None
