"""
Less padding: a ``batch_sampler`` that batches by length
========================================================

A batch is padded to its longest sample, and the model pays for the padding as it
does for data. Put samples of similar length together, which is called *bucketing*,
and most of the padding goes. The work is done by a ``batch_sampler``; the dataset and
the collate function stay as they are.
"""

# %%
# How much of a batch is padding?
# -------------------------------
# The toy samples have 2 to 8 tokens, and no token is 0, so each 0 in a batch is
# padding. In a shuffled batch, one long sample is enough to stretch all the rest.

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import loaderlab
from loaderlab import plots
from loaderlab.lesson import expect_error, print_table
from loaderlab.toy import ToyDataset

loaderlab.setup()
torch.manual_seed(0)


def pad(samples):
    return pad_sequence([sample["tokens"] for sample in samples], batch_first=True)


def padding(batches):
    cells = torch.cat([batch.flatten() for batch in batches])
    return (cells == 0).float().mean().item()


def draw(batches, title):
    tables = {f"batch {number}": batch for number, batch in enumerate(batches)}
    plots.grid(tables, masks={name: t != 0 for name, t in tables.items()}, title=title)


dataset = ToyDataset(12, ragged=True)
shuffled = list(DataLoader(dataset, batch_size=4, shuffle=True, collate_fn=pad))

draw(shuffled, "How much of a shuffled batch is padding (grey)?")
print(f"{padding(shuffled):.0%} padding")

assert padding(shuffled) > 0.2

# %%
# A small sampler that sorts
# --------------------------
# A ``batch_sampler`` is anything that yields lists of indices. The loader takes the
# next list in ``_BaseDataLoaderIter._next_index``, in the main process, before any
# sample is loaded. So the sampler has to be told the lengths in advance. With real
# data, work them out once and store them beside the data.
#
# This one shuffles twice. The shuffle before the sort decides between samples of equal
# length. The shuffle after it keeps an epoch from running from short to long.


class SortedBatches:
    def __init__(self, lengths, batch_size):
        self.lengths, self.batch_size, self.epoch = lengths, batch_size, 0

    def __len__(self):
        return len(range(0, len(self.lengths), self.batch_size))

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.epoch)
        self.epoch += 1
        order = torch.randperm(len(self.lengths), generator=generator).tolist()
        order.sort(key=lambda index: self.lengths[index])
        batches = list(BatchSampler(order, self.batch_size, drop_last=False))
        for number in torch.randperm(len(batches), generator=generator):
            yield batches[number]


lengths = [len(sample["tokens"]) for sample in dataset]
loader = DataLoader(dataset, batch_sampler=SortedBatches(lengths, 4), collate_fn=pad)
bucketed = list(loader)

draw(bucketed, "How much padding is left when batches are cut from sorted samples?")
print(f"{padding(bucketed):.0%} padding")

assert padding(bucketed) < padding(shuffled)

# %%
# A mistake: counting epochs in an ``__iter__`` that returns
# ----------------------------------------------------------
# It is tempting to build a list of batches and end with ``return iter(batches)``. But a
# loader with workers calls ``__iter__`` twice for one epoch: once in
# ``_BaseDataLoaderIter.__init__`` and again in ``_reset``. The count then runs at
# double speed, and changing ``num_workers`` changes the batches.
#
# The fix is the ``yield`` above. The body of a generator does not start until its first
# batch is asked for, and the loader drops the first iterator without asking.


class ReturnsAList(SortedBatches):
    def __iter__(self):
        return iter(list(super().__iter__()))


def count_after_one_epoch(kind, workers):
    sampler = kind(lengths, 4)
    list(DataLoader(range(12), batch_sampler=sampler, num_workers=workers))
    return sampler.epoch


returns = [count_after_one_epoch(ReturnsAList, workers) for workers in (0, 1)]
yields = [count_after_one_epoch(SortedBatches, workers) for workers in (0, 1)]
print_table(
    ["epochs counted", "no workers", "one worker"],
    [["with return", *returns], ["with yield", *yields]],
)

assert returns == [1, 2]
assert yields == [1, 1]

# %%
# Sorting gives the same batches again
# ------------------------------------
# Real lengths have a long tail, and those of audio clips are rarely equal. With no ties
# to break, sorting cuts the same batches in every epoch, and only their order changes.
#
# :class:`~loaderlab.samplers.LengthBucketSampler` also lets samples of *nearly* equal
# length change places. That costs a little padding, and gives new batches.

from loaderlab.samplers import LengthBucketSampler

frames = torch.empty(10_000).log_normal_(mean=11, std=0.6).long().tolist()


def measure(sampler):
    first, second = list(sampler), list(sampler)
    padded = sum(len(batch) * max(frames[i] for i in batch) for batch in first)
    again = set(map(frozenset, first)) & set(map(frozenset, second))
    return 100 * (1 - sum(frames) / padded), 100 * len(again) / len(first)


samplers = {
    "shuffled": BatchSampler(RandomSampler(frames), 32, drop_last=False),
    "SortedBatches": SortedBatches(frames, 32),
    "LengthBucketSampler": LengthBucketSampler(frames, batch_size=32),
}
wasted, recurring = {}, {}
for name, sampler in samplers.items():
    wasted[name], recurring[name] = measure(sampler)

plots.bars(
    {"padding": wasted, "batches that come back in the next epoch": recurring},
    title="What does each sampler waste, and what does it repeat?",
    unit="percent",
)

assert wasted["SortedBatches"] < wasted["LengthBucketSampler"] < 5 < wasted["shuffled"]
assert recurring["LengthBucketSampler"] < 10 < recurring["SortedBatches"]

# %%
# A sample still only meets others of about its length, so no bucketed batch is a fair
# draw from the dataset. If length goes with the label, compare your validation score
# with and without bucketing. The :doc:`benchmarks </benchmarks>` show how often two
# samples meet again, and that a small dataset keeps more padding.
#
# A token budget
# --------------
# With a fixed ``batch_size``, the batch of the longest samples decides how much memory
# you need, and all others leave most of it idle. ``max_tokens`` limits the padded size
# instead, rows times columns: short samples come many to a batch, and long ones few.

sampler = LengthBucketSampler(lengths, max_tokens=18)
loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=pad)
budgeted = list(loader)

draw(budgeted, "What shapes do batches take under a budget of 18 tokens?")

assert all(batch.numel() <= 18 for batch in budgeted)
assert len({len(batch) for batch in budgeted}) > 1

# %%
# The number of batches is the same in every epoch, so a learning-rate schedule can rely
# on ``len(loader)``. The number of samples in a batch varies, so weight each batch by
# its size when you average a score. A sample that cannot fit is an error at once, not
# in the middle of an epoch:

with expect_error(ValueError) as caught:
    LengthBucketSampler(lengths, max_tokens=7)

assert "Raise max_tokens to at least 8" in caught.message
assert all(len(list(loader)) == len(loader) for epoch in range(5))

# %%
# What to remember
# ----------------
# - Batches of similar length need little padding; ``max_tokens`` bounds their size too.
# - Shuffle the batches, and mix their members, or every epoch has the same ones.
# - Write a sampler's ``__iter__`` with ``yield``: a loader with workers calls it twice.
#
# Next: :doc:`/lessons/3_order/40_ranks`.
#
# Exercises
# ---------
# 1. With ``batch_size=1``, how much padding does a shuffled loader make? And how much
#    does bucketing save when one batch holds the whole dataset?
# 2. In evaluation, order does not matter to the model, but you need the results in the
#    order of the dataset. Use ``shuffle=False`` and a token budget to find each sample's
#    largest token, and put the results back in order.

# %%
# Answers
# -------
# 1. None, and nothing. Bucketing pays when there are many batches of many samples.
# 2. With ``shuffle=False`` every pass is the same, so a pass over the sampler tells
#    which indices each batch holds.

whole = LengthBucketSampler(lengths, batch_size=len(dataset))
one_batch = DataLoader(dataset, batch_sampler=whole, collate_fn=pad)

assert padding(DataLoader(dataset, batch_size=1, shuffle=True, collate_fn=pad)) == 0
assert padding(one_batch) == padding([pad(list(dataset))])

sampler = LengthBucketSampler(lengths, max_tokens=18, shuffle=False)
loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=pad)
largest = torch.zeros(len(dataset), dtype=torch.int64)
for indices, batch in zip(list(sampler), loader, strict=True):
    largest[indices] = batch.amax(dim=1)
print(largest.tolist())

assert largest.tolist() == [sample["tokens"].max() for sample in dataset]

plots.show()
