"""
Should workers outlive the epoch? ``persistent_workers``
========================================================

A loader starts new workers for every epoch, unless ``persistent_workers=True`` tells it
to keep them. You then pay for their start-up once. But they also keep their old copies
of the dataset, and the shuffle comes out differently from the second epoch on.
"""

import multiprocessing
import time

import torch
from torch.utils.data import DataLoader, RandomSampler

import loaderlab
from loaderlab import plots
from loaderlab.lesson import print_table
from loaderlab.toy import ToyDataset

loaderlab.setup()

# %%
# .. _arg-persistent_workers:
#
# What does it cost to start workers every epoch?
# -----------------------------------------------
# Train for three short epochs each way, from the same seed, and count the processes that
# made batches. The samples and the step sleep; the start-up is real.


def three_epochs(**options):
    torch.manual_seed(0)
    loader = DataLoader(ToyDataset(16, delay=0.005), batch_size=4, **options)
    return loaderlab.trace(loader, epochs=3, step=lambda batch: time.sleep(0.01))


fresh = three_epochs(shuffle=True, num_workers=2)
kept = three_epochs(shuffle=True, num_workers=2, persistent_workers=True)
runs = {"persistent_workers=False": fresh, "persistent_workers=True": kept}
plots.timeline(runs, title="What happens between epochs?")

assert len({batch.pid for batch in fresh.batches}) == 6
assert len({batch.pid for batch in kept.batches}) == 2

# %%
# A dotted line begins an epoch. Ordinarily, each ``for`` loop makes a new iterator, which
# starts workers and stops them at the end. A persistent loader holds on to its first
# iterator, and resets it for each epoch (``DataLoader.__iter__`` in ``dataloader.py``).
# Here is the time from the start of each epoch until its first sample was begun:


def start_ups(run):
    begun = [min(b.fetch_start for b in run.batches if b.epoch == n) for n in range(3)]
    return [
        1000 * (t - epoch.start) for t, epoch in zip(begun, run.epochs, strict=True)
    ]


header = ["start-up (ms)", "epoch 0", "epoch 1", "epoch 2"]
print_table(header, [[name, *start_ups(run)] for name, run in runs.items()])

# %%
# The saving is largest when epochs are short, when ``worker_init_fn`` is slow, and where
# each worker is a new Python (see :doc:`/lessons/2_workers/50_multiprocessing_context`).
# Even persistent workers do not load ahead into the next epoch, so the loop still waits
# for one batch to be made:

assert all(batch.fetch_start > kept.epochs[batch.epoch].start for batch in kept.batches)

# %%
# The mistake: changing the dataset between epochs
# ------------------------------------------------
# Training loops often tell the dataset which epoch it is, to grow the images or to
# strengthen an augmentation. This dataset reports the epoch that it believes in.


class Scheduled(ToyDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return {**super().__getitem__(index), "epoch": int(self.epoch)}


def epochs_seen(dataset, **options):
    loader = DataLoader(dataset, batch_size=24, num_workers=1, **options)
    seen = []
    for epoch in range(3):
        dataset.set_epoch(epoch)
        seen += [batch["epoch"][0].item() for batch in loader]
    return seen


with_fresh = epochs_seen(Scheduled())
with_kept = epochs_seen(Scheduled(), persistent_workers=True)
print("new workers saw epochs       ", with_fresh)
print("persistent workers saw epochs", with_kept)

assert with_fresh == [0, 1, 2] and with_kept == [0, 0, 0]

# %%
# A worker gets its copy of the dataset when it starts. New workers see the change only
# because they are new. Persistent ones never see it, and nothing warns you.
#
# The fix is to keep the number in shared memory, where all the copies look at the same
# place. Make the tensor before the workers start, and change it *in place*.


class SharedSchedule(Scheduled):
    def __init__(self):
        super().__init__()
        self.epoch = torch.tensor(0).share_memory_()

    def set_epoch(self, epoch):
        self.epoch.fill_(epoch)


with_shared = epochs_seen(SharedSchedule(), persistent_workers=True)
print("persistent workers saw epochs", with_shared)

assert with_shared == [0, 1, 2]

# %%
# A sampler's ``set_epoch`` needs no such care, since the sampler stays in the main
# process.
#
# Why did the shuffle change?
# ---------------------------
# The two runs at the top of this page had the same seed. Compare their orders:


def order(run, epoch):
    return [batch.indices for batch in run.batches if batch.epoch == epoch]


rows = {}
for epoch in range(3):
    rows[f"epoch {epoch}, new workers"] = order(fresh, epoch)
    rows[f"epoch {epoch}, persistent"] = order(kept, epoch)
plots.indices(rows, title="Does the same seed give the same order?")

assert [order(fresh, n) == order(kept, n) for n in range(3)] == [True, False, False]
assert order(kept, 2) == order(fresh, 1)

# %%
# Each *new* iterator draws a :term:`base seed` for its workers, from the random stream
# that the shuffle uses. A persistent loader makes one iterator, so from the second
# epoch on it has drawn fewer numbers, and the shuffle gets different ones. You can see
# it lag: its epoch 2 is the other loader's epoch 1. Both orders are properly random, but
# an experiment no longer repeats once you flip this switch.
#
# To make the order independent of it, give the sampler a generator that nothing else
# uses. :doc:`/lessons/3_order/20_generator` has the whole story.


def own_sampler():
    return RandomSampler(range(16), generator=torch.Generator().manual_seed(0))


plain = three_epochs(sampler=own_sampler())  # a new iterator for each epoch
kept = three_epochs(sampler=own_sampler(), num_workers=2, persistent_workers=True)

assert all(order(plain, n) == order(kept, n) for n in range(3))

# %%
# When do they stop?
# ------------------
# Persistent workers, and their memory, stay for as long as the loader does. With a
# training loader and a validation loader, both sets are alive at once.

loader = DataLoader(ToyDataset(), batch_size=4, num_workers=2, persistent_workers=True)
list(loader)
after_epoch = len(multiprocessing.active_children())
del loader
after_del = len(multiprocessing.active_children())
print(f"{after_epoch} workers after the epoch, {after_del} after deleting the loader")

assert (after_epoch, after_del) == (2, 0)

# %%
# What to remember
# ----------------
# - ``persistent_workers=True`` starts workers once for the loader, not once an epoch.
# - They never see later changes to the dataset, except through shared memory.
# - It changes the shuffle from the second epoch, unless the sampler has its own generator.
#
# Next, :doc:`/lessons/2_workers/50_multiprocessing_context` shows what starting a worker
# involves.
#
# Exercises
# ---------
# 1. You ``break`` out of an epoch after two batches. Where do persistent workers begin
#    the next one?
# 2. For each batch of a persistent loader with six batches, an inner loop runs through
#    the same loader. How many times does the body of the outer loop run?
#
# Answers
# -------

loader = DataLoader(ToyDataset(), batch_size=4, num_workers=2, persistent_workers=True)

# 1. At the beginning. The batches that were in flight are thrown away.
for number, _ in enumerate(loader):
    if number == 1:
        break
assert next(iter(loader))["index"].tolist() == [0, 1, 2, 3]

# 2. Once. Both loops get the same iterator, and the inner one uses it up.
assert [len(list(loader)) for _ in loader] == [6]

del loader
plots.show()
