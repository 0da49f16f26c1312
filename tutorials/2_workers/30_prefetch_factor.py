"""
How far ahead do workers load? ``prefetch_factor`` and ``in_order``
===================================================================

The loader keeps ``prefetch_factor * num_workers`` batches on order, and orders one more
each time your loop takes one. That reserve can hide a batch that is slow now and then.
When it cannot, ``in_order=False`` lets other batches pass the slow one, at the price of
a run that you cannot repeat.
"""

import itertools
import multiprocessing
import time

import torch
from torch.utils.data import DataLoader

import loaderlab
from loaderlab import plots
from loaderlab.toy import ToyDataset

loaderlab.setup()

# %%
# .. _arg-prefetch_factor:
#
# How many batches are in flight?
# -------------------------------
# A batch is *in flight* from when the main process gives its indices to a worker until
# your loop receives it. The indices come from the sampler, which runs in the main
# process, so a sampler that counts can tell how many batches have been ordered.


class CountingSampler:
    def __init__(self, size):
        self.size, self.given = size, 0

    def __iter__(self):
        for index in range(self.size):
            self.given += 1
            yield index


def in_flight(**options):
    """The batches in flight after iter(loader), and then after each batch received."""
    sampler = CountingSampler(48)
    loader = DataLoader(ToyDataset(48), batch_size=4, sampler=sampler, **options)
    iterator = iter(loader)
    counts = [sampler.given // 4]
    for received, _ in enumerate(iterator, start=1):
        counts.append(sampler.given // 4 - received)
    return counts


default = in_flight(num_workers=2)
deeper = in_flight(num_workers=2, prefetch_factor=4)
print("default (2):      ", default)
print("prefetch_factor=4:", deeper)

assert default[0] == max(default) == 2 * 2
assert deeper[0] == max(deeper) == 4 * 2

# %%
# ``iter(loader)`` places all the first orders, before the loop has asked for anything.
# The number then holds until the sampler runs out. (In torch's ``dataloader.py``,
# ``_try_put_index`` places one order.) Every finished batch in flight takes up memory:
# see :doc:`/lessons/2_workers/90_memory`.
#
# What does the reserve buy?
# --------------------------
# Real samples do not all cost the same. Here each takes 5 ms and one takes much longer,
# while a training step takes 25 ms. All three costs are simulated by sleeping.


class OneSlowSample(ToyDataset):
    def __init__(self, size, *, slow, seconds):
        super().__init__(size, delay=0.005)
        self.slow, self.seconds = slow, seconds

    def __getitem__(self, index):
        if index == self.slow:
            time.sleep(self.seconds)
        return super().__getitem__(index)


def train(dataset, **options):
    loader = DataLoader(dataset, batch_size=4, num_workers=2, **options)
    return loaderlab.trace(loader, step=lambda batch: time.sleep(0.025))


dataset = OneSlowSample(64, slow=40, seconds=0.12)  # sample 40 is in batch 10
shallow, deep = train(dataset, prefetch_factor=1), train(dataset, prefetch_factor=4)
runs = {"prefetch_factor=1": shallow, "prefetch_factor=4": deep}
plots.timeline(runs, title="Does the loop have to wait for slow batch 10?")
for name, run in runs.items():
    wait = run.batches[10].received - run.batches[10].wait_start
    print(f"{name}: waited {1000 * wait:.0f} ms for batch 10")

assert shallow.batches[10].fetch_start > shallow.batches[8].wait_start

# %%
# With two batches in flight, batch 10 cannot be begun until the loop takes batch 8. With
# eight, the workers can run ahead while batches are cheap, and begin the slow one early.
#
# A larger reserve adds no hands, though: a worker still makes one batch at a time. If
# the workers are too slow *on average*, the reserve never fills, and what you need is
# more workers or cheaper samples.

own = [batch for batch in deep.batches if batch.worker == 0]
assert all(a.collate_end <= b.fetch_start for a, b in itertools.pairwise(own))

# %%
# .. _arg-in_order:
#
# One slow batch holds up the rest
# --------------------------------
# By default, batches are delivered in the sampler's order. One that is finished early is
# put aside until its turn (in ``_next_data``), and no new order is placed meanwhile. So
# while batch 0 is slow, worker 1 finishes its two batches and then has nothing to do.
#
# With ``in_order=False`` the loop gets whichever batch is ready, and each new order goes
# to a worker that has room for it. The timeline numbers batches as they were received,
# so there the slow one, the long bar, gets a later number.

dataset = OneSlowSample(40, slow=0, seconds=0.25)
ordered, unordered = train(dataset), train(dataset, in_order=False)
runs = {"in_order=True": ordered, "in_order=False": unordered}
plots.timeline(runs, title="What gets done while the first batch is slow?")

assert sum(b.collate_end < ordered.batches[0].collate_end for b in ordered.batches) <= 2

# %%
# The indices show what passed what. Samples 8 to 11 are late too, because they were
# already queued behind the slow batch, in the same worker. Every sample still arrives
# exactly once.

plots.indices(runs, color_by="worker", title="In what order do the samples arrive?")

arrived = [index for batch in unordered.batches for index in batch.indices]
assert sorted(arrived) == list(range(40))

# %%
# What does ``in_order=False`` cost?
# ----------------------------------
# The order now depends on timing, and no seed controls that. Imagine two runs with the
# same seed, in which the disk stalls on a different sample. To be sure of the outcome,
# this dataset holds the stalled sample back until the loop has had four batches. Each
# sample also draws a random number, as an augmentation would.


class Stalling(ToyDataset):
    def __init__(self, stalled):
        super().__init__(size=32)
        self.stalled, self.go_on = stalled, multiprocessing.Event()

    def __getitem__(self, index):
        if index == self.stalled:
            self.go_on.wait()
        return {**super().__getitem__(index), "noise": torch.rand(())}


def run_with_stall(stalled):
    torch.manual_seed(0)
    dataset, batches = Stalling(stalled), []
    for batch in DataLoader(dataset, batch_size=4, num_workers=2, in_order=False):
        batches.append(batch)
        if len(batches) == 4:
            dataset.go_on.set()
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def noise_of_16(epoch):
    return epoch["noise"][epoch["index"] == 16].item()


monday, tuesday = run_with_stall(0), run_with_stall(4)
for epoch in (monday, tuesday):
    order = (epoch["index"][::4] // 4).tolist()
    print(f"batches {order}; sample 16 drew {noise_of_16(epoch):.3f}")

assert not monday["index"].equal(tuesday["index"])
assert noise_of_16(monday) != noise_of_16(tuesday)

# %%
# The order changed, and so did the augmentation: sample 16 went to another worker, which
# has other random numbers. Slow samples also drift to later in the epoch, which matters
# if they have something in common, such as being the longest.
#
# The mistake: matching results by position
# -----------------------------------------
# Evaluation code often joins the outputs of all batches, and takes row ``i`` to belong to
# sample ``i``. Take a perfect model, whose predictions are the labels themselves:

truth = torch.tensor([sample["label"] for sample in ToyDataset(32)])
predictions = monday["label"]
print(f"accuracy by position: {(predictions == truth).float().mean():.0%}")

assert not predictions.equal(truth)

# %%
# Carry the index in the sample, and put each result in its place:

placed = torch.empty_like(truth)
placed[monday["index"]] = predictions
print(f"accuracy by index: {(placed == truth).float().mean():.0%}")

assert placed.equal(truth)

# %%
# What to remember
# ----------------
# - ``prefetch_factor * num_workers`` batches are in flight; the factor is 2 by default.
# - Raise it for batches that are slow now and then, not for a loader that is always slow.
# - ``in_order=False`` loses no sample, but order and augmentations no longer repeat.
#
# Next, :doc:`/lessons/2_workers/40_persistent_workers` looks at the wait before the
# first batch.
#
# Exercises
# ---------
# 1. With one worker, ``prefetch_factor=3`` and ``batch_size=4``, how many batches has the
#    sampler given out once your loop holds its first?
# 2. How many batches are in flight with ``num_workers=0``?
#
# Answers
# -------

# 1. Four: the one in your hands, and three in flight.
assert 1 + in_flight(num_workers=1, prefetch_factor=3)[1] == 4

# 2. None. Without workers, a batch is made only when the loop asks for it.
assert max(in_flight(num_workers=0)) == 0

plots.show()
