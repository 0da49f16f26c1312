"""``duplicate-samples`` and ``missing-samples``: do the workers' streams add up to the whole?

The whole is the same dataset read without workers, so items that are equal in the data count on
both sides. An item is known by those of its fields that two such readings agree on.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from loaderlab.checks._probing.samples import Digests
from loaderlab.checks._probing.sessions import Sessions
from loaderlab.checks._randomness import Trail

_SHARD = """\
from loaderlab.samplers import shard

def __iter__(self):
    # Each worker takes its own share. Shuffle after this, or with one seed in all workers.
    yield from shard(self.items)"""
_BOTH = "duplicate-samples missing-samples"


@dataclass
class Pass:
    """One pass over a stream.

    Attributes:
        trails: The generators' states over the first items.
        held: The names of the generators that outlive the pass.
    """

    items: list[Digests] = field(default_factory=list)
    ended: bool = False
    seconds: float = 0.0
    trails: dict[str, Trail] = field(default_factory=dict)
    held: set[str] = field(default_factory=set)


@dataclass
class Passes:
    """What one process read.

    Attributes:
        first: The first pass, as the loader would make it.
        second: The next one; in a worker, with its own generators thrown off course.
        pinned: A pass in which every item was given the same random numbers.
        settled: Whether later passes are all as short as the second.
        promised: ``len(dataset)``, unless that counts the items of all ranks.
    """

    first: Pass
    second: Pass | None = None
    pinned: Pass | None = None
    settled: bool = False
    promised: int | None = None
    errors: dict[str, str] = field(default_factory=dict)


def bag(items: Iterable[Digests], paths: list[str] | None = None) -> Counter[Any]:
    """How often each item occurs, going by the fields at ``paths``, or by all."""
    return Counter(_known_by(items, paths))


def _known_by(items: Iterable[Digests], paths: list[str] | None) -> list[tuple[Any, ...]]:
    return [tuple(item.values() if paths is None else map(item.get, paths)) for item in items]


def compare(sessions: Sessions, whole: Passes, workers: list[Passes]) -> None:
    """Compare what the workers gave with the dataset read without them."""
    shares = [each.first for each in workers]
    paths, all_steady = _identity(whole, shares)
    if not whole.first.ended or not all(share.ended for share in shares):
        _compare_beginnings(sessions, whole.first, shares, paths, all_steady)
        _compare_stirred_beginnings(sessions, whole, shares)
        return
    expected, count = len(whole.first.items), sum(len(share.items) for share in shares)
    totals = (
        f"With {len(shares)} worker{'s' * (len(shares) > 1)} an epoch has {count:,} items, and "
        f"without workers {expected:,}."
    )
    second = whole.second
    if second and second.ended and len(second.items) not in (0, expected) and not whole.settled:
        _compare_random_lengths(sessions, whole, shares, totals)
        return
    if paths and _compare_items(sessions, whole.first, shares, paths, totals) and all_steady:
        return
    if sessions.found("duplicate-samples", "missing-samples"):
        return

    # Augmentation hides which item is which, unless every item gets the same random numbers.
    pinned = [each.pinned for each in (whole, *workers) if each.pinned and each.pinned.ended]
    resamples = False
    if len(pinned) > len(workers) and len(pinned[0].items) == expected:
        resamples = expected > 2 and len(bag(pinned[0].items)) == 1
        varied = _varied([each.items for each in pinned], list(pinned[0].items[0]))
        if not resamples and _compare_items(sessions, pinned[0], pinned[1:], varied, totals):
            return
    if sessions.found("duplicate-samples", "missing-samples"):
        return
    # A stream that packs or batches its items makes a last, short one in each worker.
    if count >= max(1.5 * expected, expected + len(shares)) and not resamples:
        whole_copies = sum(bag(share.items) == bag(whole.first.items) for share in shares)
        if not all_steady or whole_copies > 1 or _overlap_in_one_field(whole.first, shares):
            sessions.find("duplicate-samples", totals, _SHARD)
    elif count <= min(0.75 * expected, expected - len(shares)):
        sessions.find("missing-samples", totals, _SHARD)
    elif count != expected or not (resamples or (paths and _telling(whole.first, paths))):
        sessions.skip(_BOTH, f"the items cannot be matched up between readings. {totals}")


def _identity(whole: Passes, shares: list[Pass]) -> tuple[list[str], bool]:
    """The fields to know an item by, and whether no field is random."""
    first = whole.first.items
    second = whole.second.items if whole.second and whole.second.items else first
    count = min(len(first), len(second))
    paths = list(dict.fromkeys(path for item in first[:200] for path in item))
    steady = [p for p in paths if bag(first[:count], [p]) == bag(second[:count], [p])]
    return _varied([first, *(share.items for share in shares)], steady), steady == paths


def _varied(readings: list[list[Digests]], paths: list[str]) -> list[str]:
    """``paths`` without those that are constant in each process, as a worker's id is."""
    return [p for p in paths if any(len(bag(items, [p])) > 1 for items in readings)]


def _telling(whole: Pass, paths: list[str] | None) -> bool:
    """Whether these fields tell most items apart."""
    return 2 * len(bag(whole.items, paths)) > len(whole.items)


def _compare_items(
    sessions: Sessions, whole: Pass, shares: list[Pass], paths: list[str], totals: str
) -> bool:
    """Report items that come too often or never. True if every item could be accounted for."""
    expected, bags = bag(whole.items, paths), [bag(share.items, paths) for share in shares]
    arrived = sum(bags, Counter[Any]())
    strangers = sum(count for item, count in arrived.items() if item not in expected)
    if strangers > len(shares):
        return False
    extra = Counter({item: n for item, n in (arrived - expected).items() if item in expected})
    lost = expected - arrived
    if strangers and max(extra.total(), lost.total()) <= 2 * len(shares):
        return False
    order = _known_by(whole.items, paths)
    if extra:
        position = next(i for i, item in enumerate(order) if item in extra)
        who = [str(worker) for worker, each in enumerate(bags) if order[position] in each]
        source = f"workers {who[0]} and {who[1]} both" if who[1:] else f"worker {who[0]} repeatedly"
        message = f"{totals} {extra.total():,} are repeats: {source} gave item {position}."
        sessions.find("duplicate-samples", message, _SHARD)
    if lost:
        position = next(i for i, item in enumerate(order) if item in lost)
        message = (
            f"{totals} No worker gave {lost.total():,} of them, starting with item {position}."
        )
        sessions.find("missing-samples", message, _SHARD)
    return True


def _overlap_in_one_field(whole: Pass, shares: list[Pass]) -> bool:
    """Whether two workers give the same values in a field that is unique in the whole."""
    for path in whole.items[0]:
        one, other = (bag(share.items, [path]) for share in (shares * 2)[:2])
        if _telling(whole, [path]) and 2 * (one & other).total() > one.total():
            return True
    return False


def _compare_random_lengths(
    sessions: Sessions, whole: Passes, shares: list[Pass], totals: str
) -> None:
    """A stream that filters at random has no fixed total, but still gives an item only once."""
    for path in whole.first.items[0]:
        readings = [whole.first.items, whole.second.items if whole.second else []]
        bags = [bag(items, [path]) for items in readings]
        counts = [bag(share.items, [path]) for share in shares]
        if all(len(each) == each.total() for each in bags) and len(bags[0] & bags[1]) >= 3:
            twice = [item for item, n in sum(counts, Counter[Any]()).items() if n > 1]
            if len(twice) >= max(3, len(bags[0]) / 10):
                message = f"{totals} {len(twice):,} items came from more than one worker."
                sessions.find("duplicate-samples", message, _SHARD)
    sessions.skip(_BOTH, "the length of the stream changes from one pass to the next.")


def _compare_beginnings(
    sessions: Sessions, whole: Pass, shares: list[Pass], paths: list[str], all_steady: bool
) -> None:
    """Without an end, all that can be shown is workers that begin with the same items."""
    if len(shares) < 2:
        return
    order = _known_by(whole.items, paths)
    lists = [_known_by(share.items, paths) for share in shares]
    count = min(len(order), len(lists[0]), len(lists[1]))
    draws = any(trail.visited for trail in whole.trails.values())
    if (
        paths
        and len(set(order[:count])) > 1
        and order[:count] == lists[0][:count] == lists[1][:count]
    ):
        if draws and sessions.found("repeated-randomness") and all_steady:
            return  # an endless resampling stream, whose fault is its seed
        message = f"Workers 0 and 1 both begin with the stream's first {count:,} items, in order."
        sessions.find("duplicate-samples", message, _SHARD)
        return
    once = {item for item, n in Counter(order).items() if n == 1}
    # Items that are drawn at random may meet by chance, however well the workers are seeded.
    if paths and len(once) > 0.99 * len(order) and not (draws and all_steady):
        seen = Counter(item for each in lists for item in set(each) if item in once)
        twice = sum(n > 1 for n in seen.values())
        if twice >= max(3, count / 20):
            message = f"{twice:,} of the stream's first {len(order):,} items came from two workers."
            sessions.find("duplicate-samples", message, _SHARD)
    sessions.skip("duplicate-samples", "only the beginnings of the workers' streams were compared.")


def _compare_stirred_beginnings(sessions: Sessions, whole: Passes, shares: list[Pass]) -> None:
    """Behind a shuffle buffer no two beginnings are equal, but they hold mostly the same items."""
    again = whole.second.items if whole.second else []
    if len(shares) < 2 or min(len(again), len(shares[0].items), len(shares[1].items)) < 32:
        return
    paths = [
        path
        for path in again[0]
        if (bag(again, [path]) & bag(whole.first.items, [path])).total() > 0.75 * len(again)
    ]
    one, other = (bag(share.items, paths) for share in shares[:2])
    # A stream that resamples would repeat items within one worker as often as between two.
    if paths and all(len(each) > 0.99 * each.total() for each in (one, other)):
        common, count = len(one & other), min(len(one), len(other))
        if common > 0.75 * count:
            message = f"Of their first {count:,} items, workers 0 and 1 both gave {common:,}."
            sessions.find("duplicate-samples", message, _SHARD)


def compare_with_length(sessions: Sessions, whole: Passes, workers: list[Passes]) -> None:
    """Count an epoch against ``len(dataset)``."""
    if whole.promised is None or not all(each.first.ended for each in (whole, *workers)):
        return
    count, alone = sum(len(each.first.items) for each in workers), len(whole.first.items)
    steady = whole.second is None or len(whole.second.items) in (0, alone)
    message = f"len(dataset) is {whole.promised:,}, but an epoch has {count:,} items."
    if max(count, alone) < whole.promised and steady:
        fix = "assert sum(1 for _ in dataset) == len(dataset)  # mend __iter__, or __len__"
        sessions.find("missing-samples", message, fix)
    elif alone == whole.promised and count >= max(1.5 * alone, alone + len(workers)):
        sessions.find("duplicate-samples", message, _SHARD)
