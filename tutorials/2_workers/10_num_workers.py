"""
What does ``num_workers`` do?
=============================

``num_workers=2`` starts two extra processes, called *workers*, that load and collate
the next batches while your loop trains on this one. Workers help when a batch takes
longer to make than to send from one process to another. Each works on its own copy
of the dataset.
"""

import os
import time

import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

import loaderlab
from loaderlab import plots
from loaderlab.lesson import print_table
from loaderlab.toy import ToyDataset

loaderlab.setup()

# %%
# .. note::
#
#    On macOS and Windows, and from Python 3.14 on Linux too, a worker is a new Python
#    that must import your classes, and it cannot import a notebook.
#    :func:`loaderlab.setup` sends it this lesson's definitions instead. Your own
#    project does not need that: put the dataset in a module, and the loop under a
#    guard. :doc:`/lessons/2_workers/50_multiprocessing_context` has the reasons.
#
# .. code-block:: python
#
#    from my_data import MyDataset
#
#    if __name__ == "__main__":
#        for batch in DataLoader(MyDataset(), batch_size=32, num_workers=2):
#            ...
#
# .. _arg-num_workers:
#
# Which process makes the batch?
# ------------------------------
# The process that runs your loop is the :term:`main process`. This ``collate_fn`` signs
# each batch with the id of the process that it ran in. It also asks
# ``get_worker_info()``, which describes the current :term:`worker`, and gives ``None``
# in the main process.


def collate_and_sign(samples):
    batch = default_collate(samples)
    info = get_worker_info()
    batch["made by"] = "main" if info is None else f"worker {info.id}"
    batch["process"] = os.getpid()
    return batch


def make_loader(dataset, num_workers):
    return DataLoader(
        dataset,
        batch_size=4,
        num_workers=num_workers,
        collate_fn=collate_and_sign,
    )


def describe(batches):
    return [(b["index"].tolist(), b["made by"], b["process"]) for b in batches]


alone = list(make_loader(ToyDataset(), num_workers=0))
print_table(["samples", "made by", "process"], describe(alone))

assert {batch["process"] for batch in alone} == {os.getpid()}

# %%
# With the default, ``num_workers=0``, the main process makes every batch. Now the same
# dataset and the same ``collate_fn``, with two workers:

helped = list(make_loader(ToyDataset(), num_workers=2))
print_table(["samples", "made by", "process"], describe(helped))

assert [batch["made by"] for batch in helped] == ["worker 0", "worker 1"] * 3
assert all(a["tokens"].equal(b["tokens"]) for a, b in zip(alone, helped, strict=True))

# %%
# The batches are the same, and so is their order. A worker makes a whole batch, never
# part of one. The main process keeps the sampler and deals out its lists of indices in
# turn, like cards. A worker calls ``dataset[i]`` for each index on its list, calls
# ``collate_fn``, and sends the batch back.
#
# In torch's source, the dealer is ``_MultiProcessingDataLoaderIter`` in
# ``torch/utils/data/dataloader.py``, and each worker runs ``_worker_loop`` in
# ``_utils/worker.py`` beside it.
#
# Where does the time go?
# -----------------------
# Let each sample take 10 ms, as if it came from a slow disk, and each training step
# 30 ms. Both costs are simulated by sleeping. :func:`loaderlab.trace` runs an epoch and
# records who did what, and when. First, the loader's map, now split between processes:


def train_step(batch):
    time.sleep(0.03)


slow = ToyDataset(48, delay=0.01)
run_alone = loaderlab.trace(make_loader(slow, num_workers=0), step=train_step)
run_helped = loaderlab.trace(make_loader(slow, num_workers=2), step=train_step)

plots.loader_map(run_helped, title="Which stages move to a worker?")

# %%
# In the timeline, each lane is a process and each number a batch. Without workers,
# loading (grey) and training (black) take turns: no batch is begun until the loop asks
# for it. With workers, batches are begun before they are asked for, and the loop waits
# (hatched) only if the next one is not ready.

runs = {"num_workers=0": run_alone, "num_workers=2": run_helped}
plots.timeline(runs, title="What happens during a training step?")

rows = []
for name, run in runs.items():
    summary = run.summary()
    waiting = f"{summary.waiting_share:.0%}"
    rows.append([name, summary.seconds, summary.time_to_first_batch, waiting])
print_table(["", "epoch (s)", "first batch (s)", "not training"], rows)

assert all(batch.fetch_start >= batch.wait_start for batch in run_alone.batches)
assert any(batch.fetch_start < batch.wait_start for batch in run_helped.batches)

# %%
# Workers must start before the first batch, in every epoch. Where each is a new Python,
# that can take longer than this whole small epoch.
# :doc:`/lessons/2_workers/40_persistent_workers` shows how to pay only once.
#
# When do workers help, and when do they lose?
# --------------------------------------------
# That depends on what a sample costs. Here are three kinds of dataset: one that waits
# (simulated, as above), one that decodes and resizes real JPEG photos, and one whose
# tiny samples are made in memory.

import io

import numpy as np
from PIL import Image

from loaderlab.photos import make_photos


class Photos:
    def __init__(self, jpegs):
        self.jpegs = jpegs

    def __len__(self):
        return len(self.jpegs)

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.jpegs[index]))
        return np.array(image.resize((128, 128)))


workloads = {
    "waiting for storage": ToyDataset(320, delay=0.002),
    "decoding photos": Photos([photo.jpeg for photo in make_photos(20)] * 20),
    "tiny, in memory": ToyDataset(1600),
}

# %%
# Run each with 0, 1 and 2 workers and no training step, to see how fast the loader can
# go. The rate leaves out the first batches, so that start-up does not count. A worker
# runs torch on one thread, so for a fair comparison the main process does too.

torch.set_num_threads(1)


def steady_rate(run):
    start, *rest = run.batches[4:]
    return sum(batch.size for batch in rest) / (rest[-1].received - start.received)


sweep, rates = {}, {name: {} for name in workloads}
for name, dataset in workloads.items():
    for workers in (0, 1, 2):
        run = loaderlab.trace(DataLoader(dataset, batch_size=8, num_workers=workers))
        sweep[name, workers] = run.batches
        rates[name][f"num_workers={workers}"] = steady_rate(run)

plots.bars(rates, title="Do more workers load faster?", unit="samples per second")

# %%
# To see why, compare two costs. *Making* a batch is the work that workers take over.
# *Sending* it is the work that they add: each tensor is put into :term:`shared memory`,
# which both processes can read, and handed over by itself, however small it is.

rows = []
for name in workloads:
    making = [b.collate_end - b.fetch_start for b in sweep[name, 0]]
    sending = [b.received - max(b.collate_end, b.wait_start) for b in sweep[name, 1]]
    rows.append([name, 1000 * np.median(making), 1000 * np.median(sending)])
print_table(["one batch", "making (ms)", "sending (ms)"], rows)

assert helped[0]["tokens"].is_shared() and not alone[0]["tokens"].is_shared()

# %%
# - **Waiting** needs no processor, so workers can all wait at once.
# - **Decoding** needs a core for each worker. The gain ends when the cores run out, and
#   torch warns if you ask for more workers than cores.
# - **Tiny samples** leave almost nothing to take over. Where sending a batch costs more
#   than making it, workers lose, and ``num_workers=0`` is the right setting.
#
# One worker cannot make batches faster than the main process could; on a busy machine,
# these short runs can put it ahead by chance. Its real gain is the overlap with the
# training step, which this sweep left out. So choose the number in your real loop:
# raise it until the loop stops waiting, and no further.
#
# The mistake: expecting the dataset to remember
# ----------------------------------------------
# This dataset notes the samples that it finds damaged, for a report after the epoch.


class Inspected(ToyDataset):
    def __init__(self):
        super().__init__()
        self.damaged = []

    def __getitem__(self, index):
        if index % 10 == 3:
            self.damaged.append(index)
        return super().__getitem__(index)


reports = {}
for workers in (0, 2):
    dataset = Inspected()
    list(DataLoader(dataset, batch_size=4, num_workers=workers))
    reports[workers] = dataset.damaged
    print(f"num_workers={workers}: damaged samples {dataset.damaged}")

assert reports == {0: [3, 13, 23], 2: []}

# %%
# With workers the report is empty, and nothing warns you. Each worker appended to the
# list in *its own copy* of the dataset, and the copies were thrown away when the epoch
# ended. A counter or a cache in the dataset is lost in the same way.
#
# The batch is what comes back from a worker, so put the news in the sample:


class Flagged(ToyDataset):
    def __getitem__(self, index):
        return {**super().__getitem__(index), "damaged": index % 10 == 3}


damaged = []
for batch in DataLoader(Flagged(), batch_size=4, num_workers=2):
    damaged += batch["index"][batch["damaged"]].tolist()
print("damaged samples", damaged)

assert damaged == [3, 13, 23]

# %%
# What to remember
# ----------------
# - Each worker fetches and collates whole batches, while the main process trains.
# - Workers cost time to start and time for each batch sent. Measure against 0.
# - Each worker has a copy of the dataset. What it changes there stays there.
#
# Next, :doc:`/lessons/2_workers/20_worker_init_fn` prepares each of those copies.
#
# Exercises
# ---------
# 1. With ``batch_size=4``, two workers and no shuffling, which worker loads sample 21?
#    Predict it, then look in ``run_helped.batches``.
# 2. One batch of 24 slow samples takes too long, so you set ``num_workers=2``. How many
#    of the workers work on it?
#
# Answers
# -------

# 1. Sample 21 is in batch 5, and the odd batches go to worker 1.
assert [batch.worker for batch in run_helped.batches if 21 in batch.indices] == [1]

# 2. One. Workers make several batches at once; they never make one batch sooner.
loader = DataLoader(ToyDataset(delay=0.01), batch_size=24, num_workers=2)
run = loaderlab.trace(loader)
assert [(batch.worker, batch.size) for batch in run.batches] == [(0, 24)]

plots.show()
