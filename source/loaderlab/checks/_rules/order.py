"""``same-order``: a sampler or a stream that is meant to shuffle repeats its order."""

import itertools
import math

from loaderlab.checks._inspect import generators, hooks
from loaderlab.checks._inspect.fields import Digests, digests, plain, show
from loaderlab.checks._rules import (
    Rule,
    Verdict,
    Verdicts,
    found,
    passed,
    reading,
    sampler,
    skipped,
)
from loaderlab.checks._sandbox.host import Sandbox
from loaderlab.checks._sandbox.probe import Probe
from loaderlab.checks._settings import Settings

_CODE = "same-order"
_SET_EPOCH = """\
for epoch in range(epochs):
    {}.set_epoch(epoch)  # before each pass over the loader
    for batch in loader:
        ..."""
_SEED_ONCE = """\
generator = torch.Generator().manual_seed(0)  # seed once, not in each epoch or in __iter__
DataLoader(..., sampler=RandomSampler(dataset, generator=generator))"""
_SEED_BY_EPOCH = """\
def set_epoch(self, epoch):  # Call this before each pass over the loader.
    self.epoch = epoch

def __iter__(self):
    generator = random.Random(self.seed + self.epoch)  # and shuffle with this
    ..."""
_FEW_ITEMS = 5
_NEW_PASSES = """\
def forever(loader):  # in place of itertools.cycle(loader)
    while True:
        yield from loader"""
#: The order is meant to change, and only the real loop can show whether it does.
TOO_EARLY = "the watched loop has not yet run two epochs."
_FEW_ORDERS = 500  # With fewer possible orders, two epochs can agree by chance.


def judge(order: sampler.Order, settings: Settings) -> Verdicts:
    if order.shuffles == "same seed":
        message = "The sampler shuffles, but with the same seed in every pass: each began"
        yield found(_CODE, f"{message} {show(order.keys[0])}.", _SEED_ONCE)
    elif order.shuffles not in ("always", "by epoch", "never"):
        yield skipped(_CODE, order.shuffles)
    elif order.shuffles == "never" or (order.shuffles, settings.watched) == ("always", None):
        yield passed(_CODE)
    else:
        yield judge_loop(order, settings)


def judge_loop(order: sampler.Order, settings: Settings) -> Verdict:
    """Did the real loop get a new order in each epoch, from a loader that is meant to shuffle?"""
    if _is_cycled(settings):
        return replayed()
    owner = "dataset" if settings.iterable else "sampler"
    return _not_watched(owner, settings) or _judge_watched(order, owner, settings)


def _is_cycled(settings: Settings) -> bool:
    return settings.run is not None and any(epoch._cycled for epoch in settings.run.epochs)


def replayed() -> Verdict:
    message = (
        "itertools.cycle() keeps the batches of the first epoch in memory and replays them, so "
        "every epoch has the same order and the same augmentations."
    )
    return found(_CODE, message, _NEW_PASSES)


def _whole_epochs(settings: Settings) -> list[int]:
    """The watched epochs, without a look at the first batch before the loop."""
    counts = list(map(len, settings.watched or []))
    return [number for number, count in enumerate(counts) if 2 * count > max(counts)]


def _not_watched(owner: str, settings: Settings) -> Verdict | None:
    if settings.watched is None:
        how = "Train on `watched = loaderlab.watch(loader)` for two epochs, then check(watched)."
        return skipped(
            _CODE, f"the order changes only if your loop calls {owner}.set_epoch(). {how}"
        )
    if len(_whole_epochs(settings)) < 2:
        return skipped(_CODE, TOO_EARLY)
    return None


def _judge_watched(order: sampler.Order, owner: str, settings: Settings) -> Verdict:
    # The last two, since a pass for statistics before the loop may rightly equal its first epoch.
    earlier, later = _whole_epochs(settings)[-2:]
    epochs = [list(filter(None, (settings.watched or [])[each])) for each in (earlier, later)]
    one, other = ([plain(batch) for batch in each[: min(map(len, epochs))]] for each in epochs)
    keys = [key for batch in one for key in batch]
    if not settings.in_order and settings.workers > 1:
        if len(keys) == len(one):
            return skipped(_CODE, "with in_order=False, batches of one arrive in any order.")
        one, other = sorted(one, key=repr), sorted(other, key=repr)
    if one != other:
        return passed(_CODE)
    if math.perm(max(order.rows or 0, len(keys)), min(len(keys), 10)) < _FEW_ORDERS:
        return skipped(_CODE, f"epochs of {len(keys)} samples can agree by chance.")
    example = "" if settings.iterable else f", {show(keys)}"
    message = f"Epochs {earlier} and {later} of your loop had the same order{example}:"
    if order.shuffles == "always" and settings.iterable:
        return fixed_seed()
    if order.shuffles == "always":
        return found(_CODE, f"{message} the seed is reset each epoch.", _SEED_ONCE)
    return found(_CODE, f"{message} {owner}.set_epoch() was not called.", _SET_EPOCH.format(owner))


def observe_stream(sandbox: Sandbox) -> list[list[Digests]]:
    """The stream's beginning twice as it is, and then in epochs 0 and 1; nothing if it has none."""
    reading.keys(sandbox)
    if not reading.epoch_hooks(sandbox):
        return []
    return sandbox.results("changing the epoch", _beginnings, hooks=True)[0]


def _beginnings(probe: Probe) -> list[list[Digests]]:
    seen = []
    for turn, epoch in enumerate((None, None, 0, 1)):
        if epoch is not None:
            hooks.call_hooks(probe.roots, epoch)
        generators.pin(generators.sources({}), turn)
        seen.append(_beginning(probe))
    return seen


def _beginning(probe: Probe) -> list[Digests]:
    items = map(digests, itertools.islice(probe.call("iter(dataset)", iter, probe.dataset), 32))
    return probe.call("the stream", list, items)


def judge_stream(seen: list[list[Digests]], settings: Settings) -> Verdicts:
    # Only the fields that no augmentation changes show the order.
    steady = [p for item in seen[0][:1] for p in item] if seen else []
    now, again, first, second = (
        {p: [item.get(p) for item in each] for p in steady} for each in seen or [[]] * 4
    )
    moved = [
        p for p in steady if now[p] == again[p] and first[p] != second[p] and len({*now[p]}) > 1
    ]
    if moved and _is_cycled(settings):
        yield replayed()
    elif moved and (verdict := _not_watched("dataset", settings)):
        yield verdict
    elif moved and all(now[path] == first[path] for path in moved):
        message = (
            f"Your loop ran {len(_whole_epochs(settings))} epochs, and the stream still has the "
            "order of epoch 0: dataset.set_epoch() was not called."
        )
        yield found(_CODE, message, _SET_EPOCH.format("dataset"))
    yield passed(_CODE)


def observe_seed(sandbox: Sandbox) -> bool:
    """Whether a stream that cannot be told the epoch shuffles, and always in the same way."""
    reading.keys(sandbox)
    if reading.epoch_hooks(sandbox):
        return False
    return sandbox.results("comparing two passes", _shuffles_alike)[0]


def _shuffles_alike(probe: Probe) -> bool:
    seen: list[list[Digests]] = []

    def one_pass() -> None:
        seen.append(_beginning(probe))

    shuffles = sampler.draws_numbers(one_pass, [probe.dataset], to_shuffle=True)
    one_pass()
    return shuffles and seen[0] == seen[1] and len(seen[0]) > _FEW_ITEMS


def judge_seed(is_fixed: bool, settings: Settings) -> Verdicts:
    """For one pass a fixed seed is right, so this needs the real loop."""
    if is_fixed:
        yield _not_watched("dataset", settings) or fixed_seed()
    yield passed(_CODE)


def fixed_seed() -> Verdict:
    message = "The stream shuffles with the same seed in every pass, so the epochs have one order."
    return found(_CODE, message, _SEED_BY_EPOCH)


def _is_watched_stream(settings: Settings) -> bool:
    return settings.training and settings.iterable and settings.watched is not None


RULES = [
    Rule(_CODE, _is_watched_stream, observe_seed, judge_seed),
    Rule(_CODE, lambda s: s.training and not s.iterable, sampler.observe, judge),
    Rule(_CODE, lambda s: s.training and s.iterable, observe_stream, judge_stream),
]
