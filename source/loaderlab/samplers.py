"""Samplers that torch lacks: batches of similar length, and exact shares for ranks."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Sampler, get_worker_info

__all__ = ["DistributedEvalSampler", "LengthBucketSampler", "shard"]

_Item = TypeVar("_Item")

# When shuffled, a sample may stray from its place in the order of lengths. It reaches all
# samples within _NEAR of its length, which mixes the crowded middle, and _PLACES further,
# which mixes the sparse tails, but none beyond _FAR of its length.
_NEAR, _PLACES, _FAR = 0.01, 3, 0.05


class LengthBucketSampler(Sampler[list[int]]):
    """A ``batch_sampler`` that puts samples of similar length together, to save padding.

    Each pass gives every index once. ``len()`` is the number of batches, and is the same
    in every epoch, also with ``max_tokens``. With ``shuffle``, the order of the batches is
    new in each epoch, and samples of nearly equal length change places as far as the
    limits allow. The result depends on ``seed`` and the epoch alone: not on torch's random
    state, nor on the loader's workers.

    Epochs count from 0. A pass counts once its first batch is drawn, finished or not.
    The batches are not divided among ranks.

    Args:
        lengths: The length of each sample, as whole numbers from 0: a list, an array or a
            tensor of shape ``[N]``.
        batch_size: The most samples in a batch. Given alone, all batches but one are full.
        max_tokens: The most that a batch may hold after padding: its number of samples
            times its longest length, or times 1 if all are empty. Give this,
            ``batch_size`` or both.
        shuffle: If false, every pass runs from the shortest sample to the longest.
        seed: Chooses the orders.

    Raises:
        ValueError: If no limit is given, or a sample is longer than ``max_tokens``.

    Example:
        >>> lengths = [9, 2, 8, 3, 1, 4]
        >>> list(LengthBucketSampler(lengths, batch_size=2, shuffle=False))
        [[4, 1], [3, 5], [2, 0]]
        >>> list(LengthBucketSampler(lengths, max_tokens=16, shuffle=False))
        [[4, 1, 3, 5], [2], [0]]
    """

    def __init__(
        self,
        lengths: Iterable[int],
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        if batch_size is None and max_tokens is None:
            raise ValueError("Nothing limits a batch. Give batch_size, max_tokens or both.")
        self._shuffle = shuffle
        self._seed = _whole("seed", seed)
        self._epoch = 0

        array = _as_lengths(lengths)
        size = len(array)
        distinct, self._groups, counts = np.unique(array, return_inverse=True, return_counts=True)

        # For each distinct length, the size of the largest batch that may hold it.
        room = np.full(len(distinct), size)
        if batch_size is not None:
            room[:] = min(size, _whole("batch_size", batch_size, least=1))
        if max_tokens is not None:
            max_tokens = _whole("max_tokens", max_tokens, least=1)
            _check_budget(array, max_tokens)
            budget = min(max_tokens, np.iinfo(np.int64).max)
            room = np.minimum(room, budget // np.maximum(distinct, 1))

        # In sorted order, the samples of length distinct[k] fill places[k]:places[k + 1].
        places = np.concatenate([[0], np.cumsum(counts)])
        self._cuts = _cut(room, places)
        self._first, self._stop = _reach(distinct, room, places, self._cuts)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of ``epoch``; later passes count on from there."""
        self._epoch = _whole("epoch", epoch, least=0)

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def __iter__(self) -> Iterator[list[int]]:
        # This must stay a generator. A loader with workers calls __iter__ twice and drops
        # the first result unstarted, which must not count as an epoch.
        epoch, self._epoch = self._epoch, self._epoch + 1
        starts, stops = self._cuts[:-1], self._cuts[1:]
        if self._shuffle:
            rng = np.random.default_rng([epoch, self._seed % 2**64])
            first, stop = self._first[self._groups], self._stop[self._groups]
            # The margin keeps rounding from carrying a sample over the end of its range.
            order = np.argsort(rng.uniform(first, stop - 0.001))
            turns = rng.permutation(len(self))
            starts, stops = starts[turns], stops[turns]
        else:
            order = np.argsort(self._groups, kind="stable")
        for start, end in zip(starts.tolist(), stops.tolist(), strict=True):
            yield order[start:end].tolist()


def _cut(room: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Cut the sorted samples into the fewest batches, by filling each in turn."""
    edges = np.flatnonzero(np.diff(room, prepend=-1, append=-1))
    cuts = [0]
    for most, start, stop in zip(
        room[edges[:-1]].tolist(),
        places[edges[:-1]].tolist(),
        places[edges[1:]].tolist(),
        strict=True,
    ):
        if start - cuts[-1] >= most:  # The open batch is too full for a sample this long.
            cuts.append(start)
        cuts.extend(range(cuts[-1] + most, stop + 1, most))
    if cuts[-1] < places[-1]:
        cuts.append(places[-1])
    return np.array(cuts)


def _reach(
    distinct: np.ndarray, room: np.ndarray, places: np.ndarray, cuts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The range of places in which a sample of each length may land when shuffled.

    It stays among samples that fit the same batches. So one set of cuts is within the
    limits in every epoch, and the number of batches never changes.
    """

    def span(keys: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
        first = np.searchsorted(keys, keys * (1 - share), "left")
        return places[first], places[np.searchsorted(keys, keys * (1 + share), "right")]

    sizes = np.unique(np.diff(cuts))
    sizes_too_large = len(sizes) - np.searchsorted(sizes, room, "right")
    near, far, fit = span(distinct, _NEAR), span(distinct, _FAR), span(sizes_too_large, 0)
    return (
        np.max([near[0] - _PLACES, far[0], fit[0]], axis=0),
        np.min([near[1] + _PLACES, far[1], fit[1]], axis=0),
    )


class DistributedEvalSampler(Sampler[int]):
    """A ``sampler`` that divides a dataset among ranks, each sample exactly once.

    torch's ``DistributedSampler`` repeats or drops samples to make the shares equal, which
    skews a score. Here rank ``r`` gets ``r``, ``r + num_replicas`` and so on, in order.
    Shares may differ by one sample, and may be empty, so the ranks may take different
    numbers of steps. Do not train with it, or communicate inside the loop: add up totals
    and counts on each rank, and combine them after the loop.

    Args:
        dataset: Anything with a ``len()``.
        num_replicas: The number of ranks. By default that of the process group, or 1 in a
            program that runs as one process.
        rank: This process's rank. By default that in the process group, or 0 in a program
            that runs as one process.

    Raises:
        ValueError: If ``rank`` is out of range, or there are several ranks and no process
            group to ask.

    Example:
        >>> [list(DistributedEvalSampler(range(5), num_replicas=2, rank=r)) for r in (0, 1)]
        [[0, 2, 4], [1, 3]]
    """

    def __init__(
        self, dataset: Sized, *, num_replicas: int | None = None, rank: int | None = None
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(
                f"dataset must have a len(), and {type(dataset).__name__} has none. "
                "To divide a stream among ranks, use shard() in its __iter__."
            )
        if num_replicas is None or rank is None:
            if dist.is_available() and dist.is_initialized():
                num_replicas = dist.get_world_size() if num_replicas is None else num_replicas
                rank = dist.get_rank() if rank is None else rank
            elif not rank and (num_replicas or int(os.environ.get("WORLD_SIZE", 1))) == 1:
                num_replicas, rank = 1 if num_replicas is None else num_replicas, 0
            else:
                raise ValueError(
                    "There are several ranks, but no process group to ask about them. Call "
                    "torch.distributed.init_process_group first, or give num_replicas and rank."
                )
        self.dataset = dataset
        self.rank, self.num_replicas = _check_rank(rank, num_replicas)

    def __len__(self) -> int:
        return len(range(self.rank, len(self.dataset), self.num_replicas))

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.rank, len(self.dataset), self.num_replicas))


def shard(iterable: Iterable[_Item], *, rank: int = 0, num_replicas: int = 1) -> Iterator[_Item]:
    """Give this worker's share of this rank's share of ``iterable``.

    Call it inside the ``__iter__`` of an ``IterableDataset``. The items are dealt out to the
    ranks in turn, and a rank's items to its workers in turn, so each item goes to exactly
    one place, even if the ranks have different numbers of workers.

    Every worker of every rank runs through the whole of ``iterable``, and all must find
    the same items in the same order. So shard what is cheap to list, such as file names,
    and read, decode and shuffle afterwards.

    Args:
        iterable: The items. It is read lazily, and may be endless.
        rank: This process's rank. Note it in the dataset's ``__init__``: a spawned worker
            has no process group to ask.
        num_replicas: The number of ranks.

    Raises:
        ValueError: If ``rank`` is out of range.
        TypeError: If ``iterable`` is a set, whose order differs between processes.

    Example:
        >>> list(shard("abcde", rank=1, num_replicas=2))
        ['b', 'd']
    """
    rank, num_replicas = _check_rank(rank, num_replicas)
    if isinstance(iterable, set | frozenset):
        raise TypeError(
            "shard() got a set, whose order can differ between processes, so that items "
            "would be repeated and lost. Pass sorted(items)."
        )
    return _worker_share(islice(iterable, rank, None, num_replicas))


def _worker_share(items: Iterator[_Item]) -> Iterator[_Item]:
    info = get_worker_info()
    yield from items if info is None else islice(items, info.id, None, info.num_workers)


def _whole(name: str, value: Any, *, least: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be an integer, but is {value!r}.")
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, but is {number}.")
    return number


def _check_rank(rank: int, num_replicas: int) -> tuple[int, int]:
    rank, num_replicas = _whole("rank", rank), _whole("num_replicas", num_replicas, least=1)
    if not 0 <= rank < num_replicas:
        raise ValueError(
            f"rank is {rank}, but with num_replicas={num_replicas} it must be from 0 to "
            f"{num_replicas - 1}. num_replicas is the number of ranks on all machines together."
        )
    return rank, num_replicas


def _as_lengths(lengths: Any) -> np.ndarray:
    fix = "Give one whole number for each sample, as in [len(tokens) for tokens in texts]."
    if isinstance(lengths, torch.Tensor):
        lengths = (lengths.double() if lengths.is_floating_point() else lengths).numpy(force=True)
    elif isinstance(lengths, Iterable) and not isinstance(lengths, Mapping | set | np.ndarray):
        lengths = lengths if isinstance(lengths, list) else list(lengths)
    try:
        array = np.asarray(lengths)
    except ValueError:
        raise ValueError(f"lengths holds sequences, not numbers. {fix}") from None
    if array.dtype.kind not in "iuf":
        raise TypeError(f"lengths is a {type(lengths).__name__} of {array.dtype} values. {fix}")
    if array.ndim != 1:
        raise ValueError(f"lengths has shape {array.shape}, not one dimension. {fix}")
    with np.errstate(invalid="ignore"):
        whole = array.astype(np.int64)
    if (wrong := np.flatnonzero((whole != array) | (whole < 0))).size:
        raise ValueError(
            f"lengths[{wrong[0]}] is {array[wrong[0]]}, but a length is a whole number from 0. "
            "Give durations in a small unit, such as frames."
        )
    return whole


def _check_budget(lengths: np.ndarray, max_tokens: int) -> None:
    if (over := np.flatnonzero(lengths > max_tokens)).size:
        raise ValueError(
            f"Sample {over[0]} has length {lengths[over[0]]}, more than max_tokens={max_tokens} "
            f"(too long: {over.size} of {lengths.size} samples). Raise max_tokens to at least "
            f"{lengths.max()}, or shorten or leave out those samples."
        )
