"""Read the journals of all processes, and join the loaders that count as one."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from loaderlab._run._journal import FAILURES, Tally, read_events, read_rows, read_tallies
from loaderlab._run._passes import role_of
from loaderlab.tracing import Batch, Epoch, Run


@dataclass
class SeenPass:
    tally: Tally
    rows: np.ndarray | None
    keys: list[list[int]] = field(default_factory=list)  # of its first batches
    items: list[list[dict[str, int]]] = field(default_factory=list)
    all_items: bool = True
    all_rows: bool = True
    draws: dict[str, int] = field(default_factory=dict)
    optimizer: int | None = None


@dataclass(eq=False)
class Seen:
    """One loader in one process."""

    about: dict[str, Any]  # the journal's "loader" event
    process: "Process"
    tally: Tally
    subset: np.ndarray | None
    events: set[str] = field(default_factory=set)
    passes: list[SeenPass] = field(default_factory=list)
    stretches: dict[float, list[Batch]] = field(default_factory=dict)  # by when each began
    checks: list[dict[str, Any]] = field(default_factory=list)
    error: str = ""
    role: str = "unknown"


@dataclass(eq=False)
class Process:
    host: str = ""
    pid: int = 0
    events: set[str] = field(default_factory=set)
    made: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    loaders: dict[int, Seen] = field(default_factory=dict)


@dataclass(eq=False)
class Entry:
    """The loaders of one rank that were made at one line, for one role, from one kind of data."""

    loaders: list[Seen]
    cpus: float = 1.0

    @property
    def about(self) -> dict[str, Any]:
        return self.loaders[0].about

    @property
    def role(self) -> str:
        return self.loaders[0].role

    @property
    def tally(self) -> Tally:
        total = Tally()
        for each in self.loaders:
            total.add(each.tally)
        return total

    @property
    def start(self) -> float | None:
        """When its first timed batch was asked for, on the clock of the wall."""
        return min((began for each in self.loaders for began in each.stretches), default=None)

    def run(self) -> Run:
        """The timed batches. Each stretch between two checks is an epoch of its own."""
        batches, epochs = list[Batch](), list[Epoch]()
        stretches = [(pair, each) for each in self.loaders for pair in each.stretches.items()]
        for (began, some), loader in sorted(stretches, key=lambda item: item[0][0]):
            is_whole = any(p.tally.finished and p.tally.batches == len(some) for p in loader.passes)
            batches += [replace(batch, epoch=len(epochs)) for batch in some]
            epochs.append(Epoch(began, some[-1].step_end, is_whole))
        run = Run(batches, epochs, self.cpus)
        return run.from_epoch(0) if epochs else run


def read_process(journal: Path) -> Process:
    process, tallies, passes = Process(), read_tallies(journal), dict[int, SeenPass]()
    for event in read_events(journal):
        kind, loader = event["event"], process.loaders.get(event.get("loader", -1))
        if kind == "process":
            process.host, process.pid = event["host"], event["pid"]
        elif kind == "made":
            process.made.append(event["made_at"])
        elif kind == "note":
            process.notes.append(event["text"])
        elif kind == "loader":
            slot = event["slot"]
            process.loaders[slot] = Seen(event, process, tallies[slot], read_rows(journal, slot))
        elif kind in ("keys", "optimizer"):
            _add_to_pass(passes[event["of"]], event)
        elif loader is None:
            process.events.add(kind)
        elif kind == "pass":
            slot = event["slot"]
            passes[slot] = SeenPass(tallies[slot], read_rows(journal, slot))
            loader.passes.append(passes[slot])
        elif kind == "batch":
            loader.stretches.setdefault(event["began"], []).append(Batch(**event["batch"]))
        elif kind == "check":
            loader.checks.append(event)
        elif kind == "error":
            loader.error = event["text"]
        else:
            loader.events.add(kind)
    if tallies[FAILURES].finished:
        process.notes.append(
            "The recording stopped early in one process, so this report lacks the rest. The "
            "script's error output says why."
        )
    others_train = any("trained" in each.events for each in process.loaders.values())
    for each in process.loaders.values():
        each.role = role_of(
            trained="trained" in each.events,
            evaluated="evaluated" in each.events,
            shuffles=each.about["intent"]["shuffles"],
            others_train=others_train,
        )
    return process


def _add_to_pass(one: SeenPass, event: dict[str, Any]) -> None:
    one.keys += [event["keys"]] if "keys" in event else []
    one.items += [event["items"]] if "items" in event else []
    one.all_items &= event.get("all_items", True)
    one.all_rows &= "rows_end" not in event
    one.draws |= event.get("draws", {})
    one.optimizer = event.get("number", one.optimizer)


def read_processes(folders: Iterable[Path]) -> list[Process]:
    """The processes of these runs, in the order in which they began."""
    journals = sorted((j for each in folders for j in each.glob("*.jsonl")), key=lambda j: j.name)
    return list(map(read_process, journals))


def join(processes: list[Process]) -> list[Entry]:
    groups = defaultdict[tuple[Any, ...], list[Seen]](list)
    for process in processes:
        for each in process.loaders.values():
            is_dispatched = each.about["intent"]["dispatched"]
            if each.tally.batches or not is_dispatched:
                names = ("made_at", "dataset", "length", "rank")
                groups[each.role, *map(each.about.get, names)].append(each)
    entries = [Entry(loaders) for loaders in groups.values()]
    for entry in entries:
        host = entry.loaders[0].process.host
        ranks = {x.about["rank"] for p in processes if p.host == host for x in p.loaders.values()}
        entry.cpus = entry.about["cpus"] / len(ranks)
    places = list(dict.fromkeys((e.about["made_at"], e.role) for e in entries))
    return sorted(
        entries,
        key=lambda e: (
            e.role != "training",
            places.index((e.about["made_at"], e.role)),
            e.about["rank"],
        ),
    )
