"""Does the sampler give every row that it should, and as many batches as it says?"""

import numpy as np

from loaderlab.checks._inspect.fields import listed
from loaderlab.checks._rules import Rule, Verdict, Verdicts, found, passed, sampler, skipped
from loaderlab.checks._rules.sampler import Order
from loaderlab.checks._settings import Settings

_MISSING = "missing-samples"
_ONE_WEIGHT_A_ROW = """\
weights = class_weights[labels]  # one for each row, not for each class
DataLoader(..., sampler=WeightedRandomSampler(weights, len(weights), replacement=True))"""
_SAME_DATASET = "DataLoader(..., sampler=RandomSampler(dataset))  # the loader's own dataset"
_REPLACE = "DataLoader(..., sampler=WeightedRandomSampler(weights, len(weights), replacement=True))"
_NEW_ITERATOR = """\
def __iter__(self):  # a new iterator for each epoch; a generator is used up once
    return iter(self.indices)"""
_EVERY_ROW_ONCE = """\
from loaderlab.samplers import DistributedEvalSampler

# Lightning needs Trainer(use_distributed_sampler=False), and then your own training sampler.
DataLoader(..., sampler=DistributedEvalSampler(dataset))"""
_DIVIDE_ONCE = """\
# accelerate's prepare() divides the batches among the ranks, so give it no distributed sampler:
loader = accelerator.prepare(DataLoader(dataset, batch_size=..., shuffle=True))"""
ENDS_EARLY = "# Find why __iter__ ends early. If it should, correct __len__ instead."
_COUNT = """\
def __len__(self):  # count what __iter__ gives, or correct your formula
    return sum(1 for _ in self)"""


def judge_rows(order: Order, settings: Settings) -> Verdicts:
    rows = order.rows or 0
    if order.reach and (count := order.reach[1]) < rows:
        cause = f"has {count:,} weights for {rows:,} rows"
        fix = _ONE_WEIGHT_A_ROW
        if order.reach[0] == "dataset":
            cause, fix = (
                f"was made for another dataset than this one of {rows:,} rows",
                _SAME_DATASET,
            )
        message = f"The sampler {cause}, so only the first {count:,} rows are ever drawn."
        yield found(_MISSING, message, fix)
    if order.shard and order.shard.ranks == order.ranks > 1:
        message = (
            f"The sampler takes one part in {order.ranks} of the rows, and accelerate divides that "
            f"part among the {order.ranks} ranks again. So an epoch reads only one row in "
            f"{order.ranks}."
        )
        yield found(_MISSING, message, _DIVIDE_ONCE)
    yield passed(_MISSING, unless=order.unended)
    if order.unended or not order.keys:
        return
    first, second = order.keys
    distinct, given = {*first, *second}, sum(size * n for size, n in order.sizes.items())
    if not first:
        why = f": drop_last drops the only batch of {rows:,} rows" if order.dropped else ""
        fix = "DataLoader(..., drop_last=False)  # and see that len(dataset) is above 0"
        yield found(_MISSING, f"An epoch has no batch at all{why}.", fix)
    elif not second:
        message = f"The sampler gave {len(first):,} keys in the first epoch and none in the second."
        yield found(_MISSING, message, _NEW_ITERATOR)
    promised = f"{order.promised:,} keys" if order.promised > given + order.dropped else ""
    for said, count in order.lengths[:1] if not promised else ():
        # A batch sampler's length is often an estimate, or the number of rows.
        if said > 1.25 * count + 1 and (said != rows or set(order.sizes) == {1}):
            promised = f"{said:,} batches"
    if promised and len(distinct) < rows:
        message = (
            f"By its len() the sampler should give {promised}, but it ends after {given:,} keys"
        )
        yield found(_MISSING, f"{message}, of the dataset's {rows:,}.", ENDS_EARLY)
    few = 10 * len(distinct) <= rows <= 2 * len(first) and 8 * len(distinct) <= len(first)
    if few and distinct == set(range(len(distinct))) and order.chosen != "weights":
        seen = f"{len(first):,} draws gave only the first {len(distinct):,} of {rows:,} rows"
        if order.chosen:
            yield skipped(_MISSING, f"{seen}. The sampler's `indices` may choose those on purpose.")
        else:
            message = f"Two epochs of {seen}, as if classes had been drawn in place of rows."
            yield found(_MISSING, message, _ONE_WEIGHT_A_ROW)


def judge_weights(order: Order, settings: Settings) -> Verdicts:
    weights, draws = order.weights or (np.zeros(0), 0)
    if 0 < len(used := weights[weights > 0]) <= draws and not np.allclose(used, used[0], atol=0):
        heaviest = used == used.max()
        message = (
            f"The sampler draws {draws:,} of {len(used):,} rows without replacement, so each comes "
            "once and the weights change only the order. The heaviest rows should be "
            f"{used[heaviest].sum() / used.sum():.0%} of an epoch, and are {heaviest.mean():.0%}."
        )
        yield found("ineffective-weights", message, _REPLACE)
    yield passed("ineffective-weights")


def judge_length(order: Order, settings: Settings) -> Verdicts:
    lengths = [pair for pair in order.lengths if pair[1]]  # An empty epoch is missing-samples.
    if wrong := [(said, count) for said, count in lengths if said != count]:
        yield wrong_length("the sampler", *wrong[0], varies=len({n for _, n in lengths}) > 1)
    yield passed("wrong-length", unless=order.unended)


def wrong_length(owner: str, said: int, count: int, varies: bool, unit: str = "batches") -> Verdict:
    message = (
        f"The len() of {owner} is {said:,}, but an epoch has {count:,} {unit}"
        f"{', a number that changes between epochs' * varies}. A learning-rate schedule made from "
        f"len(loader) {'ends too early' if said < count else 'never reaches its end'}."
    )
    return found("wrong-length", message, _COUNT, "advice" if varies else "")


def judge_evaluation(order: Order, settings: Settings) -> Verdicts:
    rows, given = order.rows or 0, sum(size * n for size, n in order.sizes.items())
    dropped = order.dropped
    if order.is_own and order.ranks == 1 and len(order.sizes) == 1 and not order.unended:
        dropped = rows - given if 0 < rows - given < min(order.sizes) else 0  # only full batches
    if (shard := order.shard) and not order.unended:
        rest = given % shard.step if shard.step else order.sizes.total() % shard.ranks
        if shard.drops and shard.step:
            given, dropped = given - rest, dropped + rest
        elif shard.drops and rest:
            yield skipped("dropped-evaluation", "accelerate drops the last step's batches.")
        elif shard.pads and rest:
            reason = (
                "accelerate repeats rows to fill the last step. That is right only if every "
                "metric comes from gather_for_metrics(), as in Trainer."
            )
            yield skipped("padded-evaluation", reason)
    if dropped:
        yield dropped_evaluation(given, given + dropped)
    if order.ranks > 1 and order.shares is None:
        reason = "the sampler could not be made for the other ranks."
        yield skipped("padded-evaluation dropped-evaluation", reason)
    elif order.shares:
        scored, distinct, repeats = order.shares
        if scored > distinct:
            yield padded_evaluation(order.ranks, scored, distinct, repeats)
        if 0 < rows - distinct < order.ranks:
            yield dropped_evaluation(distinct, rows)._replace(fix=_EVERY_ROW_ONCE)
    yield passed("padded-evaluation")
    yield passed("dropped-evaluation", unless=order.unended)


def padded_evaluation(ranks: int, scored: int, distinct: int, repeats: list[int]) -> Verdict:
    again = f" (again: {listed(repeats)})" if repeats else ""
    message = (
        f"Over {ranks} ranks, {scored:,} rows are scored where there are {distinct:,}{again}, so "
        "the metric depends on the number of ranks."
    )
    return found("padded-evaluation", message, _EVERY_ROW_ONCE)


def dropped_evaluation(scored: int, rows: int) -> Verdict:
    message = (
        f"Only {scored:,} of {rows:,} rows are scored: the last {rows - scored:,} are dropped."
    )
    return found("dropped-evaluation", message, "DataLoader(..., drop_last=False)")


def judge_sizes(order: Order, settings: Settings) -> Verdicts:
    is_filled = order.shard and order.shard.pads and order.shard.step
    usual = max(order.sizes, key=lambda n: n * order.sizes[n], default=0)
    if order.sizes[1] and usual > 1 and not is_filled:
        yield batch_of_one(usual)
    yield passed("batch-of-one", unless=order.unended)


def batch_of_one(usual: int) -> Verdict:
    message = (
        f"Among batches of {usual:,}, an epoch has a batch with a single sample. In training, "
        "BatchNorm1d raises `Expected more than 1 value per channel` on it."
    )
    return found("batch-of-one", message, "DataLoader(..., drop_last=True)")


_EVALUATION = "padded-evaluation dropped-evaluation"
RULES = [
    Rule(_MISSING, lambda s: not s.iterable, sampler.observe, judge_rows),
    Rule("ineffective-weights", lambda s: not s.iterable, sampler.observe, judge_weights),
    Rule("wrong-length", lambda s: not (s.iterable or s.own_loop), sampler.observe, judge_length),
    Rule(_EVALUATION, lambda s: not (s.iterable or s.training), sampler.observe, judge_evaluation),
    Rule("batch-of-one", lambda s: not s.iterable and s.training, sampler.observe, judge_sizes),
]
