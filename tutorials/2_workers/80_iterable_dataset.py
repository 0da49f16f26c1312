"""
How do workers share a stream? ``IterableDataset``
==================================================

They do not, unless you tell them how. An ``IterableDataset`` yields its samples in its
own order and has no indices, so the loader has nothing to deal out: each worker runs the
whole stream. Splitting it and shuffling it become the dataset's job.
"""

import dataclasses
import itertools
import random

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import loaderlab
from loaderlab import plots
from loaderlab.lesson import expect_error, print_table
from loaderlab.toy import ToyDataset

loaderlab.setup()

# %%
# A dataset without indices
# -------------------------
# The datasets so far were *map-style*: they answer ``dataset[i]``. Some data can only be
# read from start to end, such as a compressed archive or the rows of a query. For that,
# subclass ``IterableDataset`` and write ``__iter__``.


class Stream(IterableDataset):
    def __init__(self, size):
        self.source = ToyDataset(size)

    def __iter__(self):
        for index in range(len(self.source)):
            yield self.source[index]


def load(dataset, **options):
    """One traced epoch. A stream has no indices, so take them from the samples."""
    seen = []
    run = loaderlab.trace(
        DataLoader(dataset, batch_size=4, **options), step=seen.append
    )
    pairs = zip(run.batches, seen, strict=True)
    return [
        dataclasses.replace(b, indices=batch["index"].tolist()) for b, batch in pairs
    ]


def samples(batches):
    return [index for batch in batches for index in batch.indices]


alone = load(Stream(10))
print([batch.indices for batch in alone])

assert samples(alone) == list(range(10))

# %%
# The mistake: every worker reads everything
# ------------------------------------------
# Now add two workers. Each calls ``iter()`` on its own copy of the dataset, and whenever
# the main process asks it for a batch, takes the next four samples from that
# (``_IterableDatasetFetcher`` in ``torch/utils/data/_utils/fetch.py``).

repeated = load(Stream(10), num_workers=2)
print([batch.indices for batch in repeated])

assert sorted(samples(repeated)) == sorted(2 * list(range(10)))

# %%
# Every sample comes twice, with no warning. The fix is *sharding*: each worker asks who
# it is, and keeps only its share.


class Sharded(Stream):
    def __iter__(self):
        info = get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        for index in range(worker, len(self.source), workers):
            yield self.source[index]


sharded = load(Sharded(10), num_workers=2)
rows = {"no workers": alone, "2 workers": repeated, "2 workers, sharded": sharded}
plots.indices(rows, color_by="worker", title="Which worker yields which sample?")

assert sorted(samples(sharded)) == list(range(10))

# %%
# Shard *before* the costly work. A worker that reads and decodes everything, only to
# throw away what is not its own, saves no time. With data in many files, give each worker
# some of the files. :func:`~loaderlab.samplers.shard` does the bookkeeping for any
# iterable, also over several GPUs: see :doc:`/lessons/3_order/50_streams_over_ranks`.
#
# Each worker has a last batch
# ----------------------------
# The figure shows two more things. The order, and what is in each batch, now depend on
# the number of workers. And there are *two* short batches, because a batch never mixes
# workers. ``drop_last=True`` drops the short batch of each:

fourteen = load(Sharded(14), num_workers=2, drop_last=True)
rows = {"no workers": load(Sharded(14), drop_last=True), "2 workers": fourteen}
plots.indices(rows, color_by="worker", title="What does drop_last leave of 14 samples?")

assert [batch.size for batch in sharded] == [4, 4, 1, 1]
assert [len(samples(batches)) for batches in rows.values()] == [12, 8]

# %%
# What does ``len(loader)`` say?
# ------------------------------
# A stream need not know its length, and then the loader does not either.

with expect_error(TypeError):
    len(DataLoader(Sharded(10), batch_size=4))

# %%
# If you give it a ``__len__``, the loader divides that by the batch size. It takes no
# account of the workers' short batches, so it can be wrong in either direction.


class Sized(Sharded):
    def __len__(self):
        return len(self.source)


ten = len(DataLoader(Sized(10), batch_size=4, num_workers=2))
dropping = len(DataLoader(Sized(14), batch_size=4, num_workers=2, drop_last=True))
rows = [["10 samples", ten, len(sharded)], ["14, drop_last", dropping, len(fourteen)]]
print_table(["2 workers", "len(loader)", "batches that came"], rows)

assert ten < len(sharded) and dropping > len(fourteen)

# %%
# That will do for a progress bar. It will not do for a learning-rate schedule that must
# end on the last step.
#
# How well does a shuffle buffer mix?
# -----------------------------------
# There are no indices to shuffle, so the loader refuses to:

with expect_error(ValueError):
    DataLoader(Stream(10), shuffle=True)

# %%
# The usual substitute is a *shuffle buffer*: hold some samples, yield one of them at
# random, and put the next from the stream in its place. Try it on 1,000 samples that are
# stored class by class, as datasets often are: ten classes of 100.


def shuffled(stream, size):
    buffer = []
    for sample in stream:
        buffer.append(sample)
        if len(buffer) == size:
            place = random.randrange(size)
            buffer[place], buffer[-1] = buffer[-1], buffer[place]
            yield buffer.pop()
    random.shuffle(buffer)
    yield from buffer


class Buffered(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return shuffled(range(1000), self.size)


random.seed(0)
orders = {
    "buffer of 50": list(DataLoader(Buffered(50), batch_size=20)),
    "buffer of 1,000": list(DataLoader(Buffered(1000), batch_size=20)),
}


def classes_in(batches):
    return [len((batch // 100).unique()) for batch in batches]


plots.lines(
    {name: (range(50), classes_in(batches)) for name, batches in orders.items()},
    title="How many of the ten classes does a batch hold?",
    xlabel="batch",
    ylabel="classes in a batch of 20",
)

order = torch.cat(orders["buffer of 50"])
assert (order - torch.arange(1000)).max() < 50

# %%
# A sample cannot come out before it has gone in, so none moves forward by as much as the
# size of the buffer. A buffer that is small beside the dataset only stirs neighbours, and
# the model still meets the classes one after another.
#
# The fix is to mix on the large scale by other means. Store the data in many files, read
# them in a new order each epoch, and take from several at once. Here 50 ranges stand for
# the files, of which ten are open at a time. The buffer is as small as before.

from loaderlab.samplers import shard


class ManyFiles(Buffered):
    def __iter__(self):
        files = [range(start, start + 20) for start in range(0, 1000, 20)]
        files = list(shard(files))
        random.shuffle(files)  # after sharding: each worker has other random numbers
        return shuffled(self.interleave(files), self.size)

    def interleave(self, files):
        for start in range(0, len(files), 10):
            for row in itertools.zip_longest(*files[start : start + 10]):
                yield from (sample for sample in row if sample is not None)


mixed = list(DataLoader(ManyFiles(50), batch_size=20))
orders["50, and mixed files"] = mixed
means = {name: sum(classes_in(batches)) / 50 for name, batches in orders.items()}
plots.bars(means, title="Does mixing files help?", unit="mean classes in a batch")

assert means["50, and mixed files"] > means["buffer of 50"]
assert sorted(torch.cat(mixed).tolist()) == list(range(1000))

# %%
# Better still, also shuffle the samples once, when you write the files.
# :doc:`/lessons/6_storage/30_webdataset` works with real ones.
#
# What to remember
# ----------------
# - Each worker runs all of ``__iter__``. Shard there, before the costly work.
# - Each worker makes its own batches, so ``len(loader)`` is only an estimate.
# - A buffer mixes only neighbours. If your data has indices, prefer a map-style dataset.
#
# Next, :doc:`/lessons/2_workers/90_memory` counts what the workers' copies cost.
#
# Exercises
# ---------
# 1. Six samples, ``batch_size=4``, two workers and ``drop_last=True``: how many batches?
# 2. A dataset shuffles all its samples with ``random.shuffle``, and *then* shards them.
#    Does each sample come exactly once?
# 3. A dataset makes its iterator in ``__init__``, and ``__iter__`` returns it. How long is
#    the second epoch, with no workers and with one?
#
# Answers
# -------

# 1. None. Each worker has three samples, which is short of a batch.
assert load(Sharded(6), num_workers=2, drop_last=True) == []


# 2. No. The workers have different seeds, so they take their shares of different orders.
class ShuffledFirst(Stream):
    def __iter__(self):
        indices = list(range(len(self.source)))
        random.shuffle(indices)
        return (self.source[index] for index in shard(indices))


torch.manual_seed(0)
seen = samples(load(ShuffledFirst(24), num_workers=2))
print(f"{len(seen)} samples, of which {len(set(seen))} are different")
assert len(set(seen)) < len(seen) == 24


# 3. Empty without workers. A worker hides the fault: it uses up only its own copy.
class Stored(IterableDataset):
    def __init__(self):
        self.iterator = iter(range(8))

    def __iter__(self):
        return self.iterator


for workers, lengths in [(0, [8, 0]), (1, [8, 8])]:
    loader = DataLoader(Stored(), num_workers=workers)
    assert [len(list(loader)) for epoch in range(2)] == lengths

plots.show()
