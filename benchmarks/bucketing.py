"""LengthBucketSampler against random and sorted batches: padding, variety and planning time."""

import numpy as np
import torch
from _harness import interleaved, record, table, target
from torch.utils.data import BatchSampler, RandomSampler

from loaderlab.samplers import LengthBucketSampler

BATCH_SIZE = 32
MAX_TOKENS = 8192
SIZE = 50_000

METHOD = f"""
Lengths are log-normal with a median of about 150 and sigma 0.8, rounded up and capped at
{MAX_TOKENS:,}. Padding is the share of the padded batches that is not data. A batch recurs
if the next epoch has a batch of exactly the same samples. That is a weak test of variety, so
the tables also give the share of pairs of batch mates that meet again in the next epoch.

The sorted batches are the usual home-made remedy in its best form: ties are broken at random
in each epoch. Their padding is about the least that this batch size allows, so they
show the price of the sampler's mixing. Small datasets keep more padding under either,
because the longest samples have few neighbours.

Planning is the time to make the list of all batches of one epoch for a million samples. The
target counts the construction of the sampler from a Python list, which training pays once.
"""


def make_lengths(size):
    lengths = np.random.default_rng(0).lognormal(5, 0.8, size)
    return np.ceil(lengths).clip(max=MAX_TOKENS).astype(int)


def random_batches(lengths):
    return list(BatchSampler(RandomSampler(lengths), BATCH_SIZE, drop_last=False))


def sorted_batches(lengths):
    order = np.lexsort([torch.randperm(len(lengths)).numpy(), lengths])
    return list(BatchSampler(order.tolist(), BATCH_SIZE, drop_last=False))


def quality(lengths, first, second):
    """Shares of padding, of recurring batches and of recurring pairs, over two epochs."""
    padded = sum(len(batch) * lengths[batch].max() for batch in first + second)
    recurring = set(map(frozenset, first)) & set(map(frozenset, second))
    next_batch = np.empty(len(lengths), dtype=int)
    for number, batch in enumerate(second):
        next_batch[batch] = number
    groups = np.concatenate([np.unique(next_batch[b], return_counts=True)[1] for b in first])
    pairs = sum(len(batch) * (len(batch) - 1) for batch in first)
    return (
        float(1 - 2 * lengths.sum() / padded),
        len(recurring) / len(first),
        float((groups * (groups - 1)).sum() / pairs),
    )


def compare(size):
    lengths = make_lengths(size)
    epochs = {
        "random": (random_batches(lengths), random_batches(lengths)),
        "sorted": (sorted_batches(lengths), sorted_batches(lengths)),
    }
    for name, limit in [("batch_size", BATCH_SIZE), ("max_tokens", MAX_TOKENS)]:
        sampler = LengthBucketSampler(lengths, **{name: limit})
        epochs[f"bucketed, {name}={limit}"] = (list(sampler), list(sampler))
    return {name: quality(lengths, *pair) for name, pair in epochs.items()}


def planning_seconds():
    lengths = make_lengths(1_000_000).tolist()
    built = LengthBucketSampler(lengths, batch_size=BATCH_SIZE)
    candidates = {
        "BatchSampler(RandomSampler)": lambda: random_batches(lengths),
        "batch_size, with construction": lambda: list(
            LengthBucketSampler(lengths, batch_size=BATCH_SIZE)
        ),
        "max_tokens, with construction": lambda: list(
            LengthBucketSampler(lengths, max_tokens=MAX_TOKENS)
        ),
        "batch_size, a later epoch": lambda: list(built),
    }
    return interleaved(candidates, repeats=9)


def main():
    torch.manual_seed(0)
    shares = {size: compare(size) for size in (2_000, 10_000, SIZE)}
    bucketed = [row for name, row in shares[SIZE].items() if name.startswith("bucketed")]
    seconds = planning_seconds()
    ratios = {name: s / seconds["BatchSampler(RandomSampler)"] for name, s in seconds.items()}
    worse = f"{SIZE:,} samples, the worse of the two limits"
    record(
        title="Batching by length",
        method=METHOD,
        targets=[
            target(f"Share of padding, {worse}", max(r[0] for r in bucketed), at_most=0.05),
            target(
                f"Share of batches that recur, {worse}", max(r[1] for r in bucketed), at_most=0.1
            ),
            target(
                "Time to plan an epoch, as a multiple of BatchSampler(RandomSampler)",
                max(ratio for name, ratio in ratios.items() if "construction" in name),
                at_most=3,
            ),
        ],
        tables=[
            table(
                f"Padding and variety; random and sorted batches hold {BATCH_SIZE} samples",
                ["samples", "batches", "padding (%)", "batches recur (%)", "pairs recur (%)"],
                [
                    [size, name, *(100 * share for share in row)]
                    for size, rows in shares.items()
                    for name, row in rows.items()
                ],
            ),
            table(
                "Planning an epoch of a million samples",
                ["sampler", "time (ms)", "multiple"],
                [[name, 1000 * seconds[name], ratios[name]] for name in seconds],
            ),
        ],
        libraries=["numpy"],
    )


if __name__ == "__main__":
    main()
