"""
From Dataset to batch: ``batch_size``, ``shuffle`` and ``drop_last``
====================================================================

A ``DataLoader`` does three things over and over: it chooses some indices, fetches
those samples from your dataset, and joins them into a batch. Nearly every argument
changes one of the three, or the process that does it. This lesson draws that map.
"""

# %%
# .. _arg-dataset:
#
# A dataset is a length and a look-up
# -----------------------------------
# The loader asks two things of a dataset: how many samples there are, and what sample
# number ``index`` is. Ours is small enough to print. Sample 2 holds the tokens 21 to
# 24, so you can tell from any batch where its rows came from.

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from loaderlab import plots, trace
from loaderlab.lesson import expect_error


class ToyDataset(Dataset):
    def __init__(self, size=24):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if not 0 <= index < self.size:
            raise IndexError(index)
        tokens = torch.arange(10 * index + 1, 10 * index + 5)
        return {"index": index, "tokens": tokens, "label": index % 3}


dataset = ToyDataset(10)
print(dataset[2])

# %%
# Later lessons import this dataset from ``loaderlab``, the course's helper package.
#
# .. _arg-batch_size:
#
# ``batch_size``: how many samples in a batch?
# --------------------------------------------
# A batch has the keys of a sample, and each value has gained a first dimension with
# one row for each sample. Ten samples do not divide by four, so the last batch is
# short. One pass over the loader is an :term:`epoch`.

loader = DataLoader(dataset, batch_size=4)
first = next(iter(loader))
for key, value in first.items():
    print(f"{key}:\n{value}")

assert first["tokens"].shape == (4, 4)
assert [len(batch["index"]) for batch in loader] == [4, 4, 2]

# %%
# The map: sampler, fetch, collate
# --------------------------------
# :func:`~loaderlab.trace` runs a loader and records what happened to each batch. Here
# is the first batch's way to your loop. Later lessons come back to this map, and light
# up the stage that they are about.

plots.loader_map(trace(loader))

# %%
# **A.** A :term:`sampler` yields indices, and a :term:`batch sampler` groups them into
# lists. **B.** The loader *fetches* ``dataset[index]`` for each index in a list.
# **C.** A :term:`collate function` joins those samples into one batch. **D.** Your
# loop gets it.
#
# There is no more to it: we can do the same by hand. In torch, B and C are the few
# lines of ``torch/utils/data/_utils/fetch.py``.

for indices, batch in zip(loader.batch_sampler, loader, strict=True):  # A
    samples = [dataset[index] for index in indices]  # B
    by_hand = default_collate(samples)  # C
    print(indices, "->", by_hand["tokens"].shape)

    assert torch.equal(by_hand["tokens"], batch["tokens"])

# %%
# .. _arg-shuffle:
#
# ``shuffle``: a new order in each epoch
# --------------------------------------
# ``shuffle=True`` changes stage A alone. The dataset stays as it is, and the sampler
# yields its indices in a random order: each one once, in a new order for each epoch.


def one_epoch(loader):
    return [batch["index"].tolist() for batch in loader]


torch.manual_seed(0)
shuffled = DataLoader(dataset, batch_size=4, shuffle=True)
epoch_0, epoch_1 = one_epoch(shuffled), one_epoch(shuffled)
plots.indices(
    {"not shuffled": one_epoch(loader), "epoch 0": epoch_0, "epoch 1": epoch_1},
    title="Which sample goes where with shuffle=True?",
)

assert epoch_0 != epoch_1
assert sorted(index for batch in epoch_1 for index in batch) == list(range(10))

# %%
# .. _arg-drop_last:
#
# ``drop_last`` and ``len(loader)``
# ---------------------------------
# ``drop_last=True`` leaves out a short last batch. ``len(loader)`` counts batches, not
# samples, so it goes down by one. Without shuffling, the *same* samples are left out
# in every epoch: do not set ``drop_last`` on a loader that you evaluate with.

dropping = DataLoader(dataset, batch_size=4, drop_last=True)
print(f"{len(dataset)} samples: {len(loader)} batches, {len(dropping)} with drop_last")
print(one_epoch(dropping))

assert (len(loader), len(dropping)) == (3, 2)
assert one_epoch(dropping) == one_epoch(dropping) == [[0, 1, 2, 3], [4, 5, 6, 7]]

# %%
# A loader is not an iterator
# ---------------------------
# The loader holds settings and has no position in the data, so ``next`` refuses it.

with expect_error(TypeError):
    next(loader)

# %%
# The position lives in the :term:`iterator` that ``iter(loader)`` makes, and a ``for``
# loop makes a new one each time it starts. That is behind a common mistake.
# ``next(iter(loader))`` in a training loop starts a new epoch at every step, so the
# model only ever sees the first batch. The fix is to make the iterator once.

restarted = [next(iter(loader))["index"].tolist() for step in range(3)]

iterator = iter(loader)
kept = [next(iterator)["index"].tolist() for step in range(3)]

plots.indices(
    {"next(iter(loader))": restarted, "next(iterator)": kept},
    title="What do three steps see?",
)

assert restarted == [[0, 1, 2, 3]] * 3
assert kept == one_epoch(loader)
assert list(iterator) == []  # an iterator lasts one epoch

# %%
# A sample must be an object of its own
# -------------------------------------
# Fetch makes *all* the samples of a batch before collate copies any. So a dataset that
# refills one buffer, to save memory, gives a batch of its last sample. The fix is to
# return a new tensor each time.


class OneBuffer(ToyDataset):
    buffer = torch.zeros((), dtype=torch.int64)

    def __getitem__(self, index):
        return self.buffer.fill_(index)


class Cloned(OneBuffer):
    def __getitem__(self, index):
        return super().__getitem__(index).clone()


assert next(iter(DataLoader(OneBuffer(4), batch_size=4))).tolist() == [3, 3, 3, 3]
assert next(iter(DataLoader(Cloned(4), batch_size=4))).tolist() == [0, 1, 2, 3]

# %%
# What to remember
# ----------------
# - A batch is made in three stages: sampler, fetch, collate.
# - ``batch_size``, ``shuffle`` and ``drop_last`` only change the lists of indices.
# - The loader holds settings; each ``iter(loader)`` starts an epoch.
#
# Next, stage C: :doc:`/lessons/1_batches/20_collate_fn`.
#
# Exercises
# ---------
# 1. A dataset has 3 samples. How many batches does ``batch_size=4, drop_last=True``
#    give, and does anything warn you?
# 2. With ``shuffle=True`` as well as ``drop_last=True``, are samples 8 and 9 of our
#    dataset still never seen?
#
# Answers
# -------

# 1. None, in silence: the body of the training loop never runs.
assert list(DataLoader(ToyDataset(3), batch_size=4, drop_last=True)) == []

# 2. They are seen. Each epoch drops two samples, but chance picks which.
both = DataLoader(dataset, batch_size=4, shuffle=True, drop_last=True)
seen = {index for epoch in range(10) for batch in one_epoch(both) for index in batch}
assert seen == set(range(10))

plots.show()
