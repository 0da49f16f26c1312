"""``aliased-samples`` and ``mutated-data``: fetches that change other samples, or the dataset.

Caches, counters and scratch buffers also change what a dataset holds. So the test for mutation
is one of cause: with every generator seeded alike, a later fetch differs from the first, and
putting the overwritten data back gives the first again.
"""

import contextlib
import itertools
import math
import numbers
from collections import Counter
from typing import Any, NamedTuple

from loaderlab.checks._probing import generators
from loaderlab.checks._probing.probe import Probe, explain, label
from loaderlab.checks._probing.samples import digest, digests, field_name, fields, show, total
from loaderlab.checks._probing.sessions import OUT_OF_TIME, Sessions
from loaderlab.checks._settings import HIDDEN_BY_RESTARTS, Settings
from loaderlab.checks._snapshot import Snapshot, is_shuffled

_COPY_FIRST = """\
def __getitem__(self, index):
    x = self.data[index].clone()  # or .copy(), or copy.deepcopy for a dict
    return self.transform(x)      # and write x = x / 2, not x /= 2"""
_NEW_EACH_TIME = "return self.buffer.clone()  # a new array, list or dict for each sample"


class Seen(NamedTuple):
    """A field as it was when fetched."""

    digest: int
    shown: str
    total: float | None
    is_tally: bool  # an integer, a flag or a word: what a dataset may report about itself


Round = dict[tuple[int, str], Seen]


def check(sessions: Sessions, settings: Settings, keys: list[Any] | None) -> None:
    """Run both probes in one process of the kind that the loader fetches in."""
    outcomes = sessions.run(
        "fetching samples again",
        _probe,
        workers=min(settings.workers, 1),
        keys=keys,
        settings=settings,
    )
    sessions.results("aliased-samples mutated-data", outcomes)


def _probe(probe: Probe, keys: list[Any] | None, settings: Settings) -> None:
    rounds = _Rounds(probe, keys, settings)
    # A second look sees what the first fetches put into caches, and copies more of the data.
    verdict = rounds.look(Snapshot(probe.roots, width=1000, most_bytes=2**26))
    if verdict is not None:
        verdict = rounds.look(Snapshot(probe.roots, width=100_000, most_bytes=2**30))
    if verdict and not rounds.aliased:
        probe.skip("mutated-data", verdict)
    if probe.worker is not None and keys and len(keys) > 1:
        _check_batch_buffer(probe, keys, settings.batch_size or 2)


class _Rounds:
    def __init__(self, probe: Probe, keys: list[Any] | None, settings: Settings) -> None:
        self._probe, self._keys, self._settings = probe, keys, settings
        self._count = 64 if keys is None else len(keys)
        self._known: list[generators.Source] = []
        self._first: list[Any] = []
        self._position = 0
        self.aliased = False

    def _name(self, position: int) -> str:
        return (
            f"item {position} of the stream" if self._keys is None else label(self._keys[position])
        )

    def _read(self, seed: int) -> Round:
        """Fetch each sample once, then collate them, and notice if one overwrites another."""
        probe, keys = self._probe, self._keys
        seen: Round = {}
        samples: list[Any] = []
        generators.pin(self._known, seed)
        stream = probe.call("iter(dataset)", iter, probe.dataset) if keys is None else iter(())
        for position in range(self._count):
            self._position = position
            if keys is not None:
                generators.pin(self._known, seed * 64 + position)
                sample = probe.one(keys[position])
            elif position > 3 and seed == 0 and not self._first and probe.late(0.15):
                self._count = position
                break
            elif (sample := probe.call(self._name(position), next, stream, self)) is self:
                break
            if samples and not self.aliased:
                self._check_alias(samples[-1], seen, position)
            for path, leaf in fields(sample).items():
                is_tally = isinstance(leaf, (numbers.Integral, str))
                seen[position, path] = Seen(digest(leaf), show(leaf), total(leaf), is_tally)
            samples.append(sample)
        self._first = self._first or samples
        for start in range(0, len(samples), size := (self._settings.batch_size or 2)):
            with contextlib.suppress(Exception):  # It may change the samples, and so the data.
                batch = samples[start : start + size]
                probe.collate(batch if probe.batched else batch[0])
        return seen

    def _check_alias(self, earlier: Any, seen: Round, position: int) -> None:
        probe = self._probe
        for path, leaf in fields(earlier).items():
            was = seen.get((position - 1, path))
            if was is None or digest(leaf) == was.digest:
                continue
            self.aliased = True
            if probe.fetches_lists and self._keys and not _rows_alias(probe, self._keys, position):
                return  # one buffer for a whole batch, which collating copies
            probe.find(
                "aliased-samples",
                f"Fetching {self._name(position)} changed {field_name(path)} of "
                f"{self._name(position - 1)} from {was.shown} to {show(leaf)}: they are one "
                "object, so a batch holds copies of its last sample.",
                _NEW_EACH_TIME,
            )
            return

    def look(self, snapshot: Snapshot) -> str | None:
        """Report mutation. Else ``None`` if fetches agree, or why not: ``""`` for no fault."""
        probe = self._probe
        self._known = generators.sources(probe.roots)
        rounds = [self._read(0)]
        many = max(2, min(4, self._count))
        try:
            for seeds in ((1, 0), (2, 3, 0)):
                if probe.late(math.inf) or (len(rounds) > 1 and probe.late(2)):
                    break
                rounds.append([self._read(seed) for seed in seeds][-1])
        except StopIteration:
            self._used_up()
            return None
        except Exception as error:
            if not (changes := snapshot.overwritten(1)):
                raise
            self._report(
                f"A second fetch of {self._name(self._position)} raises {explain(error)}",
                changes[0][0],
            )
            return None
        if len(rounds) < 2:
            return OUT_OF_TIME
        if not (places := self._drifting(rounds)):
            return None
        if not (changes := snapshot.overwritten(many)):
            return "" if snapshot.complete else "fetches differ, and the data is too large to copy."
        if self._keys is None and all(is_shuffled(*change[1:]) for change in changes):
            return ""  # a stream that shuffles its own list of rows or files
        snapshot.restore(changes)
        again = self._read(0)
        for place in places:
            if place in again and again[place].digest == rounds[0][place].digest:
                values = ", then ".join(
                    each[place].shown if place in each else "gone" for each in rounds
                )
                evidence = (
                    f"Fetched again and again with the same seeds, {field_name(place[1])} of "
                    f"{self._name(place[0])} was {values}"
                )
                self._report(evidence, changes[0][0])
                return None
        return f"fetching changes {changes[0][0]}, and samples vary in a way that no seed fixes."

    def _drifting(self, rounds: list[Round]) -> list[tuple[int, str]]:
        """The places at which equal fetches differ, other than counters and a cache's rounding."""
        first = rounds[0]
        if self._keys is None and self._only_reordered(rounds):
            return []
        places = []
        for place, was in first.items():
            later = [each.get(place) for each in rounds[1:]]
            if all(now is not None and now.digest == was.digest for now in later):
                continue
            if was.is_tally and _is_counter(rounds, place[1]):
                continue
            settled = len({now and now.digest for now in later}) == 1 and len(later) > 1
            if settled and later[0] and _nearly_equal(later[0].total, was.total):
                continue
            places.append(place)
        return places

    def _only_reordered(self, rounds: list[Round]) -> bool:
        """Whether a stream's passes differ in order or length, which is for other probes."""
        bags = [Counter((path, seen.digest) for (_, path), seen in each.items()) for each in rounds]
        return all(bag == bags[0] or bag.total() != bags[0].total() for bag in bags)

    def _used_up(self) -> None:
        note = self._probe.find if self._settings.keeps_dataset else self._probe.advise
        note(
            "missing-samples",
            f"{self._name(self._position)} raises StopIteration when fetched again, which "
            "silently ends any later epoch that this copy of the dataset serves.",
            "self.items = list(iterator)  # __getitem__ must be able to return any index again",
        )

    def _report(self, evidence: str, holder: str) -> None:
        message = f"{evidence}: fetching overwrites {holder}."
        if not self._settings.keeps_dataset:
            message += f" {HIDDEN_BY_RESTARTS}"
        self._probe.find("mutated-data", message, _COPY_FIRST)


def _nearly_equal(one: float | None, other: float | None) -> bool:
    if one is None or other is None:
        return False
    return math.isclose(one, other, rel_tol=0.01, abs_tol=0.01)


def _is_counter(rounds: list[Round], path: str) -> bool:
    """Whether a field counts fetches, or is the same for all samples and never falls."""
    columns = [[seen for (_, where), seen in each.items() if where == path] for each in rounds]
    totals = [seen.total or 0 for column in columns for seen in column]
    if all(len({seen.digest for seen in column}) == 1 for column in columns):
        return totals == sorted(totals)
    return all(earlier < later for earlier, later in itertools.pairwise(totals))


def _rows_alias(probe: Probe, keys: list[Any], position: int) -> bool:
    """Whether ``__getitems__`` gives two samples that it tells apart alone as one and the same."""
    pair = [keys[position - 1], keys[position]]
    rows = probe.many(pair)
    return isinstance(rows, list) and len(rows) == 2 and digests(rows[0]) == digests(rows[1])


def _check_batch_buffer(probe: Probe, keys: list[Any], size: int) -> None:
    """A worker that refills one batch overwrites those that are still on their way."""

    def batch_of(key: Any) -> Any:
        return probe.collate(probe.many([key] * size) if probe.batched else probe.one(key))

    with contextlib.suppress(Exception):
        first = batch_of(keys[0])
        before = digests(first)
        batch_of(keys[-1])
        if changed := [path for path, now in digests(first).items() if now != before.get(path)]:
            probe.find(
                "aliased-samples",
                f"Making one batch changed {field_name(changed[0])} of the batch before it. A "
                "worker runs ahead, so it overwrites batches that the loop has yet to use.",
                "return torch.stack(samples)  # in collate_fn: a new tensor for each batch",
            )
