"""Bugs between ranks. Only ``loaderlab run`` sees every rank, so only it has the evidence."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from loaderlab.checks._inspect.fields import Digests, listed
from loaderlab.checks._rules import Rule, Verdict, Verdicts, coverage, found, passed, skipped
from loaderlab.checks._settings import Settings

CODES = "rank-overlap uneven-ranks rank-randomness"
_OVERLAP, _MISSING, _PADDED = "rank-overlap", "missing-samples", "padded-evaluation"
_SAME_SEED = """\
sampler = DistributedSampler(dataset, seed=0)  # the same seed and dataset on every rank
sampler.set_epoch(epoch)  # in each epoch, on every rank"""
_DIVIDE_ROWS = "DataLoader(dataset, sampler=DistributedSampler(dataset), ...)"
_DIVIDE_STREAM = """\
def __iter__(self):  # and divide each rank's part among its workers
    return itertools.islice(self.read(), self.rank, None, self.world_size)"""
_DIVIDE_ONCE = """\
# Divide the data once. accelerate's prepare() does that, so give it no DistributedSampler:
loader = accelerator.prepare(DataLoader(dataset, batch_size=..., shuffle=True))"""
_GATHER = "predictions, labels = accelerator.gather_for_metrics((predictions, labels))"
_JOIN = """\
# Give every rank the same number of batches, or let a rank that has ended keep answering:
with model.join():  # model is a DistributedDataParallel
    for batch in loader:
        ..."""
_SEED_BY_RANK = """\
# After you have made the model and split the data:
torch.manual_seed(seed + rank)
random.seed(seed + rank)
np.random.seed(seed + rank)"""
_PARALLEL = " Tensor parallelism and pipeline parallelism want this; data parallelism does not."
_NEARLY_ALL = 0.9  # drop_last, and equal items in the data, keep a share below 1.
_FEW_ITEMS = 8  # Fewer items of two streams can be equal by chance.


@dataclass
class Share:
    """What one rank did in one epoch."""

    rank: int
    batches: int = 0
    finished: bool = False
    #: The rows that it asked for, counted in the dataset under any ``Subset``.
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    all_rows: bool = True  # whether `rows` has those of every batch
    length: int = 0  # len(dataset)
    subset: np.ndarray | None = None  # the rows that a Subset holds
    data: int = 0  # a digest of the dataset's attributes
    items: list[Digests] = field(default_factory=list)  # its first samples
    all_items: bool = False  # whether those are all
    draws: dict[str, int] = field(default_factory=dict)  # the state of each generator it used


@dataclass
class Sharing:
    """One epoch of one loader on all ranks, and what the loader's sampler is meant to do."""

    shares: list[Share]
    world: int
    divisions: int = 0  # how many of its samplers take one rank's part
    covers: bool = False  # whether the ranks together are meant to read every row
    repeats: bool = False  # whether it may draw a row twice on purpose
    gathers: bool = False  # whether the script uses accelerate's gather_for_metrics
    by_accelerate: bool = False


def judge(sharing: Sharing, settings: Settings) -> Verdicts:
    if settings.training:
        yield judge_batch_counts(sharing.shares)
        yield judge_randomness(sharing.shares)
    if settings.iterable:
        yield from judge_streams(sharing.shares, settings)
    else:
        yield from judge_rows(sharing, settings)


def judge_batch_counts(shares: list[Share]) -> Verdict:
    most = max(shares, key=lambda share: share.batches)
    for share in shares:
        if share.finished and share.batches < most.batches:
            message = (
                f"Rank {share.rank} ended its epoch after {share.batches:,} batches, and rank "
                f"{most.rank} got {most.batches:,}. A rank with more batches waits for ever in "
                "its next collective, or exchanges gradients with another epoch."
            )
            return found("uneven-ranks", message, _JOIN)
    unfinished = not all(share.finished for share in shares)
    return passed("uneven-ranks", unless="no epoch ended on every rank." * unfinished)


def judge_randomness(shares: list[Share]) -> Verdict:
    first, *others = shares
    same = [n for n, state in first.draws.items() if all(o.draws.get(n) == state for o in others)]
    if not same:
        return passed("rank-randomness")
    message = (
        f"On every rank, the samples draw the same numbers from {listed(same)}. So the samples "
        "at one position of a step all get the same augmentation."
    )
    return found("rank-randomness", message, _SEED_BY_RANK)


def judge_rows(sharing: Sharing, settings: Settings) -> Verdicts:
    shares = sharing.shares
    if not sharing.divisions and not _have_same_dataset(shares):
        yield skipped(_OVERLAP, "the ranks hold different datasets, so their rows have no match.")
        return
    different = _without_copies(sharing)
    if len(different) < len(shares) and settings.training:
        who = "Every rank reads" if len(different) == 1 else "Several ranks read"
        message = f"{who} the same rows, so more ranks do not bring more data.{_PARALLEL}"
        yield found(_OVERLAP, message, _DIVIDE_ROWS, "advice")
    is_whole = len(shares) == sharing.world and all(s.finished and s.all_rows for s in shares)
    if is_whole:
        yield from _judge_whole_epoch(sharing, different, settings)
    elif len(different) > 1 and sharing.divisions and not sharing.repeats:
        # Padding comes last, and an endless sampler goes on into its next epoch.
        part = shares[0].length // len(different) - (settings.batch_size or 1)
        rows = np.concatenate([np.unique(share.rows[: max(part, 0)]) for share in different])
        if repeats := _repeats(rows):
            message = f"In one epoch, several ranks read the rows {listed(repeats)}."
            yield found(_OVERLAP, f"{message} Other rows are then read by none.", _SAME_SEED)
    codes = f"{_OVERLAP} {_MISSING}" + f" {_PADDED}" * (not settings.training)
    yield passed(
        codes, unless="only a part of an epoch was compared over the ranks." * (not is_whole)
    )


def _judge_whole_epoch(sharing: Sharing, shares: list[Share], settings: Settings) -> Verdicts:
    rows = np.concatenate([share.rows for share in shares])
    read, distinct, ranks = len(rows), len(np.unique(rows)), len(shares)
    subsets = [share.subset for share in sharing.shares if share.subset is not None]
    expected = len(np.unique(np.concatenate(subsets))) if subsets else shares[0].length
    last_batches = ranks * (settings.batch_size or 1)  # what padding adds, or drop_last takes
    shared = _repeats(np.concatenate([np.unique(share.rows) for share in shares]))
    if sharing.repeats:
        return
    # Padding repeats rows only when all the others have been read.
    one_epoch = read < expected + last_batches
    if shared and distinct < min(read, expected) and (sharing.divisions or one_epoch):
        message = (
            f"In one epoch, {len(shared):,} of {expected:,} rows went to several ranks "
            f"({listed(shared)}), and {expected - distinct:,} went to none."
        )
        yield found(_OVERLAP, message, _SAME_SEED)
    elif sharing.covers and expected - distinct >= (last_batches if settings.drop_last else ranks):
        message = f"In one epoch, all ranks together read only {distinct:,} of {expected:,} rows."
        if sharing.divisions > 1 or any(share.length < expected for share in shares):
            yield found(_MISSING, f"{message} The data is divided twice.", _DIVIDE_ONCE)
        else:
            fix = "DistributedSampler(dataset)  # it takes rank and num_replicas from the group"
            yield found(_MISSING, message, fix)
    elif read > distinct and not settings.training and ranks > 1:
        padded = coverage.padded_evaluation(ranks, read, distinct, _repeats(rows))
        padded = padded._replace(fix=_GATHER) if sharing.by_accelerate else padded
        yield gathered(padded) if sharing.gathers else padded


def gathered(padded: Verdict) -> Verdict:
    """``padded-evaluation``, in a loop that calls accelerate's ``gather_for_metrics``."""
    message = (
        "The ranks score some rows twice, to fill their last batches. gather_for_metrics() removes "
        "those rows, so take every metric from its result."
    )
    return padded._replace(state="advice", message=message, fix=_GATHER)


def _repeats(rows: np.ndarray) -> list[int]:
    values, counts = np.unique(rows, return_counts=True)
    return values[counts > 1].tolist()


def _have_same_dataset(shares: list[Share]) -> bool:
    """Whether one index means one row on all ranks. Each may have loaded a part of its own."""
    by_row = [dict(zip(share.rows.tolist(), share.items, strict=False)) for share in shares[:2]]
    pairs = [(item, by_row[1][row]) for row, item in by_row[0].items() if row in by_row[1] and item]
    if pairs and all(one == other for one, other in pairs):
        return True
    is_random = bool(shares[0].draws)
    return len({share.data for share in shares}) == 1 and (is_random or not pairs)


def _without_copies(sharing: Sharing) -> list[Share]:
    """One share for each group of ranks that read the same rows."""

    def same(one: Share, other: Share) -> bool:
        count = min(len(one.rows), len(other.rows))
        if count and np.array_equal(one.rows[:count], other.rows[:count]):
            return count > 1 or one.finished
        if sharing.divisions or sharing.repeats:
            return False
        if one.subset is None and sharing.covers:  # Each shuffles the whole dataset.
            return True
        ours, theirs = (
            s.subset if s.subset is not None and sharing.covers else s.rows for s in (one, other)
        )
        return len(np.intersect1d(ours, theirs)) >= _NEARLY_ALL * len(np.unique(ours)) > 0

    different: list[Share] = []
    for share in sharing.shares:
        if not any(same(share, other) for other in different):
            different.append(share)
    return different


def judge_streams(shares: list[Share], settings: Settings) -> Verdicts:
    """A stream has no indices, so its items are known by a field whose values all differ."""
    paths = shares[0].items[0] if shares[0].items else ()
    columns = [[[item.get(path) for item in share.items] for share in shares] for path in paths]
    names = [
        [set(values) for values in column]
        for column in columns
        if all(len(set(v)) >= max(_NEARLY_ALL * len(v), _FEW_ITEMS) for v in column)
    ]
    if not names:
        yield skipped(_OVERLAP, "no field of the stream's items tells one item from another.")
        return
    # An augmentation makes a field differ on two ranks, and a position in a part makes one agree.
    choose = max if shares[0].draws else min
    pairs = list(itertools.combinations(range(len(shares)), 2))
    common, one, other = choose(
        max((len(sets[a] & sets[b]) / min(len(sets[a]), len(sets[b])), a, b) for a, b in pairs)
        for sets in names
    )
    is_whole = all(share.all_items for share in shares)
    who = f"Ranks {shares[one].rank} and {shares[other].rank}"
    if common >= _NEARLY_ALL and settings.training:
        message = f"{who} read the same stream, so more ranks do not bring more data.{_PARALLEL}"
        yield found(_OVERLAP, message, _DIVIDE_STREAM, "advice")
    elif 1 - _NEARLY_ALL < common < _NEARLY_ALL and settings.training:
        message = (
            f"{who} have {common:.0%} of their first items in common. Either the stream is not "
            "divided, or each rank shuffles it in another way before taking its part."
        )
        yield found(_OVERLAP, message, _DIVIDE_STREAM, "advice")
    elif not settings.training and is_whole and common < _NEARLY_ALL:
        scored = sum(len(share.items) for share in shares)
        distinct = max(len(set().union(*sets)) for sets in names)
        if distinct < scored < distinct + len(shares) * (settings.batch_size or 1):
            message = f"The ranks score {scored:,} items, of which only {distinct:,} differ."
            yield found(_PADDED, message, _GATHER, "advice")  # The data may hold equal items.
    yield passed(_OVERLAP, unless="only the ranks' first items were compared." * (not is_whole))


def _judge_alone(_: None, settings: Settings) -> Verdicts:
    reason = f"this is one of {settings.ranks} ranks, and a check does not compare the ranks."
    yield skipped(CODES, f"{reason} `loaderlab run` does.")


RULES = [Rule(CODES, lambda s: s.ranks > 1 and not s.in_script, lambda _: None, _judge_alone)]
