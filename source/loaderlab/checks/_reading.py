"""Read a map-style dataset as the loader would: ``sample-error`` and ``stalled``, by index."""

import copy
import time
from dataclasses import dataclass, field
from typing import Any

from loaderlab.checks._batches import Inspector
from loaderlab.checks._order import Plan
from loaderlab.checks._probing import generators
from loaderlab.checks._probing.probe import Probe, explain, label
from loaderlab.checks._probing.samples import digest, digests, listed, plain, spread
from loaderlab.checks._probing.sessions import Outcome, Sessions
from loaderlab.checks._settings import Settings

CODES = "sample-error collate-error stalled inconsistent-samples"
_MOST_ERRORS = 50
_REPRODUCE = """\
sample = {}  # in the main process, this shows the whole traceback
# Repair that sample, or leave it out: Subset(dataset, good_indices)"""
_DEADLINE = """\
DataLoader(..., timeout=60)  # with workers, turns a hang into an error
# Give each wait in the dataset a time limit, and create locks and connections in the worker.
# If it is only slow, look longer: check(loader, seconds=60)"""


@dataclass
class Swept:
    """What one process read."""

    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    errors: dict[str, str] = field(default_factory=dict)
    good: list[Any] = field(default_factory=list)
    firsts: list[tuple[Any, int]] = field(default_factory=list)


def blame(sessions: Sessions, outcome: Outcome, lost_thread: bool = False) -> None:
    """Turn a process's death, hang or failed start into a finding."""
    doing = outcome.doing or "The loader"
    if outcome.trouble == "stalled" and lost_thread:
        sessions.skip(CODES, f"{doing} waits for a thread, which the check's copy does not have.")
    elif outcome.trouble == "stalled":
        sessions.find("stalled", f"{doing} {outcome.detail}", _DEADLINE)
    elif outcome.trouble == "init-error":
        fix = "def worker_init_fn(worker_id):  # takes the id, and must not raise\n    ..."
        sessions.find("sample-error", f"worker_init_fn raises {outcome.detail}.", fix)
    elif outcome.trouble == "died" and outcome.doing:
        code = "collate-error" if doing.startswith("collate_fn") else "sample-error"
        fix = f"# Run it without workers, under `python -X faulthandler`, to see why:\n# {doing}"
        sessions.find(code, f"{doing} {outcome.detail}", fix)
    if outcome.trouble:
        late = outcome.trouble == "late"
        sessions.skip(
            CODES, outcome.reason if late or not outcome.doing else f"reading stopped at {doing}."
        )


def report_errors(sessions: Sessions, errors: dict[str, str], workers: int) -> None:
    """Make findings of the errors of samples, by name."""
    names = sorted(errors, key=lambda name: (len(name), name))
    if any("Cannot re-initialize CUDA" in errors[name] for name in names) and not workers:
        sessions.skip(CODES, "the dataset uses CUDA, which the check's forked copy cannot.")
        return
    if stops := [name for name in names if errors[name].startswith("StopIteration")]:
        sessions.find(
            "missing-samples",
            f"{stops[0]} raises {errors[stops[0]]}. A for loop takes that for the end of the "
            "epoch, and silently leaves out every later batch.",
            "item = next(iterator, None)  # never let StopIteration out of __getitem__\n"
            'if item is None:\n    raise RuntimeError(f"no data for sample {index}")',
        )
    if names := [name for name in names if name not in stops]:
        others = f" So do {listed(names[1:])}." if names[2:] else f" So does {names[-1]}."
        message = f"{names[0]} raises {errors[names[0]]}.{others * (len(names) > 1)}"
        reproduce = names[0] if names[0].startswith("dataset") else "list(dataset)"
        sessions.find("sample-error", message, _REPRODUCE.format(reproduce))


class Reading:
    """A sweep over the planned batches, which can go on later with the time that is left."""

    def __init__(
        self, sessions: Sessions, settings: Settings, plan: Plan, lost_thread: bool
    ) -> None:
        self._sessions, self._settings, self._plan = sessions, settings, plan
        self._lost_thread = lost_thread
        self._waiting = _interleave(plan.batches)
        self._read, self._stopped = Swept(), False
        self._bad: set[str] = set()
        self._firsts: list[list[tuple[Any, int]]] = []
        self.stand_in = plan.batches if plan.made_up else None
        self.why = "no sample could be read."

    @property
    def sample_seconds(self) -> float:
        return self._read.seconds / max(self._read.samples, 1)

    @property
    def batch_seconds(self) -> float:
        return self.sample_seconds * len(self._plan.batches[0])

    @property
    def readable(self) -> bool:
        return bool(self.keys)

    @property
    def keys(self) -> list[Any]:
        """Sound keys from all over the dataset, as many as a probe has time to read often."""
        pool = self._read.good
        if len(self._read.errors) < _MOST_ERRORS and (pool or not self._read.errors):
            pool = [key for batch in spread(self._plan.batches, 2000) for key in batch]
        distinct = {plain(key): key for key in spread(pool, 4000) if label(key) not in self._bad}
        order = sorted(distinct) if all(type(k) is int for k in distinct) else list(distinct)
        affordable = 0.1 * self._settings.seconds / (7 * self.sample_seconds + 1e-9)
        return [distinct[k] for k in spread(order, max(2, min(64, int(affordable))))]

    def sweep(self, share: float) -> None:
        """Read on, for this part of the budget."""
        sessions, workers = self._sessions, self._settings.probe_workers
        if not self._waiting:
            return
        outcomes = sessions.run(
            "reading samples",
            _sweep,
            workers=workers,
            share=share,
            batches=self._waiting,
            mixes=self._plan.mixes,
            settings=self._settings,
        )
        step, waiting = workers or 1, []
        for position, outcome in enumerate(outcomes):
            swept: Swept = outcome.result or outcome.sent.get("so far") or Swept()
            waiting += self._waiting[position::step][swept.batches :]
            self._read.samples += swept.samples
            self._read.seconds += swept.seconds
            self._read.errors |= swept.errors
            self._read.good += swept.good
            self._bad |= {*swept.errors, outcome.doing} if outcome.trouble else {*swept.errors}
            self._stopped |= bool(outcome.trouble)
            if outcome.trouble != "late" or not self._read.samples:
                blame(sessions, outcome, self._lost_thread)
            if outcome.trouble in ("init-error", "no start", "error"):
                self._plan = Plan([], None)
        self._waiting = waiting
        report_errors(sessions, self._read.errors, workers)
        self._firsts = [outcome.result.firsts for outcome in outcomes if outcome.result]

    def finish(self) -> None:
        """Use the time that is left on the samples that are left, and own up to the rest."""
        sessions, read = self._sessions, self._read
        if not self._waiting and not self._plan.made_up:
            _check_ignored_keys(sessions, self._firsts)
        if not self._stopped and not read.errors and sessions.left > 0.1 * sessions.seconds:
            self.sweep(share=sessions.left / sessions.seconds - 0.05)
        size = self._plan.size
        planned = sum(map(len, self._plan.batches))
        if self._waiting or size is None or planned < size:
            part = f"only {read.samples:,}{f' of {size:,}' if size else ''} samples were read"
            why = (
                " before the errors." if read.errors else ". Pass a larger `seconds` to read more."
            )
            sessions.skip(CODES, part + why)


def _interleave(batches: list[list[Any]]) -> list[list[Any]]:
    """The first and last batches, and then ever closer together, so any prefix is spread out."""
    bits = len(batches).bit_length()
    inner = sorted(range(1, len(batches) - 1), key=lambda i: f"{i:0{bits}b}"[::-1])
    return (
        batches if len(batches) <= 64 else [batches[0], batches[-1], *(batches[i] for i in inner)]
    )


def _check_ignored_keys(sessions: Sessions, firsts: list[list[tuple[Any, int]]]) -> None:
    """Catch a ``__getitem__`` that returns the next item of a stream, whatever its index."""
    if len(firsts) < 2 or sessions.found("repeated-randomness"):
        return
    count = min(len(firsts[0]), len(firsts[1]))
    (keys, one), (other_keys, other) = (
        zip(*each[:count], strict=True) if count else ((), ()) for each in firsts[:2]
    )
    if (
        one == other
        and len(set(one)) >= 3
        and not set(map(plain, keys)) & set(map(plain, other_keys))
    ):
        (outcome,) = sessions.run("comparing workers", _ignores_keys, workers=1, keys=keys[::-1])
        if outcome.result == list(one) != list(one[::-1]):
            sessions.find(
                "duplicate-samples",
                f"Workers 0 and 1 returned the same {count} samples for different indices: the "
                "dataset gives its next item whatever the index, and each worker has its own copy.",
                "def __getitem__(self, index):\n    return self.items[index]  # by the index alone",
            )


def _ignores_keys(probe: Probe, keys: list[Any]) -> list[int] | None:
    known = generators.sources(probe.roots)
    before = generators.states(known)
    found = [digest(repr(digests(probe.one(key)))) for key in keys]
    return found if generators.states(known) == before else None


def _sweep(probe: Probe, batches: list[list[Any]], mixes: bool, settings: Settings) -> Swept:
    swept, inspector = Swept(), Inspector(probe, settings, mixes)
    mine = batches[probe.worker or 0 :: settings.probe_workers or 1]
    reported = time.monotonic()
    for keys in mine:
        if probe.late() or len(swept.errors) >= _MOST_ERRORS:
            break
        errors = len(swept.errors)
        samples, names, whole = _fetch(probe, keys, swept)
        if samples is not None and names:
            inspector.inspect(samples, names, swept.errors)
        swept.batches += whole
        if len(swept.errors) > errors or time.monotonic() - reported > 0.2 or swept.batches < 2:
            probe.send("so far", swept)
            reported = time.monotonic()
    if probe.worker and mine and mixes and not swept.errors and not probe.late():
        # Each worker's samples must also be compared with those of another.
        samples, names, _ = _fetch(probe, batches[0][:1], Swept())
        inspector.compare(samples, names)
    return swept


def _fetch(probe: Probe, keys: list[Any], swept: Swept) -> tuple[Any, list[str], bool]:
    """The samples of a batch, their names, and whether there was time for all of them."""
    began, names = time.monotonic(), [label(key) for key in keys]
    batch_error = None
    if probe.fetches_lists:
        try:
            samples = probe.many(keys)
        except (Exception, SystemExit) as error:
            batch_error = explain(error)
        else:
            swept.samples += len(keys)
            swept.seconds += time.monotonic() - began
            swept.good += keys[: 64 - min(64, len(swept.good))]
            _check_count(probe, keys, samples)
            return samples, names, True
    good, errors, tried = [], len(swept.errors), 0
    for key, name in zip(keys, names, strict=True):
        if (tried and probe.late()) or len(swept.errors) >= _MOST_ERRORS:
            break
        tried += 1
        try:
            good.append((probe.one(key), name))
        except (Exception, SystemExit) as error:
            swept.errors[name] = explain(error)
            if len(swept.errors) == 1:
                probe.send("so far", swept)
            continue
        if len(swept.good) < 64:
            swept.good.append(key)
        if len(swept.firsts) < 8:
            swept.firsts.append((key, digest(repr(digests(good[-1][0])))))
    swept.samples += tried
    swept.seconds += time.monotonic() - began
    if batch_error and len(swept.errors) == errors:
        swept.errors[f"dataset.__getitems__({keys!r:.170})"] = batch_error
    if not good or batch_error:
        return None, [], tried == len(keys)
    # A collate function may count on a full batch.
    for position in range(len(keys) - len(good)):
        good.append((_copy(good[position][0]), good[position][1]))
    return [sample for sample, _ in good], [name for _, name in good], tried == len(keys)


def _copy(sample: Any) -> Any:
    return copy.copy(sample) if isinstance(sample, (dict, list)) else sample


def _check_count(probe: Probe, keys: list[Any], samples: Any) -> None:
    if type(samples) is list and len(samples) < len(keys):
        alone = probe.many(keys[:1])
        if type(alone) is list and len(alone) <= 1 and (len(alone), len(samples)) != (1, 1):
            probe.find(
                "missing-samples",
                f"dataset.__getitems__({keys!r:.170}) returns {len(samples)} samples for "
                f"{len(keys)} indices.",
                "def __getitems__(self, indices):\n"
                "    return [self[index] for index in indices]  # one for each, repeats too",
            )
