"""``missing-samples``, ``ineffective-weights`` and ``padded-evaluation`` in a sampler."""

import contextlib
import copy
import inspect
from collections import Counter
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    Dataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
)

from loaderlab.checks._probing.probe import Probe
from loaderlab.checks._probing.samples import listed, plain
from loaderlab.checks._settings import Settings

_ONE_WEIGHT_A_ROW = """\
weights = class_weights[labels]  # one for each row, not for each class
sampler = WeightedRandomSampler(weights, num_samples=len(weights), replacement=True)"""
_RANKS = ("num_replicas", "world_size")


def check_settings(probe: Probe, samplers: list[Any], inner: Any, size: int | None) -> None:
    """What torch's own samplers are known to do with the arguments that they were given."""
    for sampler in samplers:
        if type(sampler).__iter__ is WeightedRandomSampler.__iter__ and not sampler.replacement:
            _check_weights(probe, sampler.weights, sampler.num_samples)
    if size is None:
        return
    if type(inner).__iter__ is WeightedRandomSampler.__iter__ and len(inner.weights) < size:
        probe.find(
            "missing-samples",
            f"The sampler has {len(inner.weights):,} weights for {size:,} rows, so only the "
            f"first {len(inner.weights):,} rows are ever drawn.",
            _ONE_WEIGHT_A_ROW,
        )
    source = inner.data_source if type(inner) in (RandomSampler, SequentialSampler) else None
    if isinstance(source, Dataset) and (rows := len(source)) < size:  # type: ignore[arg-type]
        is_prefix = isinstance(source, Subset) and sorted(source.indices) == list(range(rows))
        if not is_prefix:
            probe.find(
                "missing-samples",
                f"The sampler was made for another dataset, of {rows:,} rows, so only the first "
                f"{rows:,} of this one's {size:,} are ever drawn.",
                "DataLoader(dataset, sampler=RandomSampler(dataset))  # the same dataset in both",
            )


def _check_weights(probe: Probe, weights: torch.Tensor, draws: int) -> None:
    used = weights[weights > 0]
    if len(used) and draws >= len(used) and not torch.allclose(used, used[0], atol=0):
        share = (used == used.max()).double()
        probe.find(
            "ineffective-weights",
            f"The sampler draws {draws:,} of {len(used):,} rows without replacement, so each "
            f"comes once and the weights change only the order. The heaviest rows should be "
            f"{(used * share).sum() / used.sum():.0%} of an epoch, and are {share.mean():.0%}.",
            "WeightedRandomSampler(weights, num_samples=len(weights), replacement=True)",
        )


def check_epochs(
    probe: Probe,
    top: Any,
    samplers: list[Any],
    epochs: list[list[list[Any]]],
    keys: list[list[Any]],
    size: int | None,
) -> None:
    """Count what two whole passes of any sampler gave against what it promised."""
    first, distinct = keys[0], {*keys[0], *keys[1]}
    if not first:
        drops = getattr(top, "drop_last", False) and size
        why = f": drop_last drops the only batch of {size:,} rows" if drops else ""
        fix = "print(len(dataset), len(loader))  # both must be above 0"
        probe.find("missing-samples", f"An epoch has no batch at all{why}.", fix)
        return
    if not keys[1]:
        probe.find(
            "missing-samples",
            f"The sampler gave {len(first):,} keys in the first epoch and none in the second.",
            "def __iter__(self):  # a new iterator for each epoch; a generator is used up once\n"
            "    return iter(self.indices)",
        )
    if size is None:
        return
    # With batch_size=None, a BatchSampler's list is one key.
    batches = epochs[0] if probe.batched or type(top) is not BatchSampler else first
    if (promised := _promised(top, batches, size)) and len(distinct) < size:
        probe.find(
            "missing-samples",
            f"By its len() the sampler should give {promised}, but it ends after {len(first):,} "
            f"keys, of the dataset's {size:,}.",
            "assert len(list(sampler)) == len(sampler)  # mend __iter__, or __len__",
        )
    explicit = any(hasattr(each, "indices") or len(_weights(each)) == size for each in samplers)
    few = 10 * len(distinct) <= size <= 2 * len(first) and 8 * len(distinct) <= len(first)
    if few and not explicit and distinct == set(range(len(distinct))):
        probe.find(
            "missing-samples",
            f"Two epochs of {len(first):,} draws gave only the first {len(distinct):,} of "
            f"{size:,} rows, as if classes had been drawn in place of rows.",
            _ONE_WEIGHT_A_ROW,
        )
    if all(len(epoch) == len(set(epoch)) == size for epoch in keys) and first != keys[1]:
        for sampler in samplers:
            if len(weights := _weights(sampler)) == size:
                _check_weights(probe, weights, size)


def _weights(sampler: Any) -> torch.Tensor:
    with contextlib.suppress(Exception):
        return torch.as_tensor(sampler.weights, dtype=torch.float64).flatten()
    return torch.zeros(0)


def _promised(top: Any, batches: list[list[Any]], size: int) -> str | None:
    """What ``len()`` says of an epoch, if that is clearly more than came."""
    with contextlib.suppress(TypeError, NotImplementedError):
        if type(top) is BatchSampler:
            if len(top) > len(batches) or (
                not top.drop_last and len(top.sampler) > sum(map(len, batches))  # type: ignore[arg-type]
            ):
                return f"{len(top.sampler):,} keys"  # type: ignore[arg-type]
        # A batch sampler's length is often an estimate, or the number of rows.
        elif len(top) > 1.25 * len(batches) + 1 and (len(top) != size or len(batches[0]) == 1):
            return f"{len(top):,} batches"
    return None


def check_ranks(probe: Probe, settings: Settings, samplers: list[Any], size: int | None) -> None:
    """Enumerate the ranks of an evaluation loader, and count the rows that are scored twice."""
    for sampler in samplers if not settings.training else ():
        ranks = next((getattr(sampler, name) for name in _RANKS if hasattr(sampler, name)), 1)
        if not hasattr(sampler, "rank") or not isinstance(ranks, int) or ranks < 2:
            continue
        if type(sampler).__iter__ is DistributedSampler.__iter__ and (size or 0) > 100_000:
            rows, scored, twice = len(sampler.dataset), sampler.total_size, ""
        elif shares := _shares(probe, sampler, ranks):
            counts = Counter(key for share in shares for key in share)
            rows, scored = len(counts), counts.total()
            twice = f" (again: {listed(sorted(k for k, n in counts.items() if n > 1))})"
        else:
            name = type(sampler).__name__
            probe.skip("padded-evaluation", f"{name} could not be made for the other ranks.")
            continue
        if scored > rows:
            probe.find(
                "padded-evaluation",
                f"Over {ranks} ranks, {scored:,} rows are scored where there are {rows:,}"
                f"{twice}, so the metric depends on the number of ranks.",
                "from loaderlab.samplers import DistributedEvalSampler\n\n"
                "DataLoader(dataset, sampler=DistributedEvalSampler(dataset))",
            )


def _shares(probe: Probe, sampler: Any, ranks: int) -> list[list[Any]] | None:
    """The keys of each rank, from a sampler made anew or else from a changed copy."""

    def keys(each: Any) -> list[Any]:
        items = probe.call("the sampler", list, each)
        return [plain(k) for item in items for k in (item if isinstance(item, list) else [item])]

    def remade(rank: int) -> Any:
        known = {"dataset": probe.dataset, "data_source": probe.dataset, **vars(sampler)}
        parameters = inspect.signature(type(sampler)).parameters
        arguments = {name: known[name] for name in parameters if name in known}
        again = type(sampler)(**{**arguments, "rank": rank})
        if hasattr(sampler, "epoch"):
            again.epoch = sampler.epoch
        return again

    def changed(rank: int) -> Any:
        again = copy.copy(sampler)
        again.rank = rank
        return again

    own = keys(sampler)
    for make in (remade, changed):
        with contextlib.suppress(Exception):
            shares = [keys(make(rank)) for rank in range(ranks)]
            # A copy that worked its share out in __init__ ignores the change, or half does.
            trusted = make is remade or len({share[0] for share in shares}) == ranks
            if trusted and shares[sampler.rank] == own:
                return shares
    return None
