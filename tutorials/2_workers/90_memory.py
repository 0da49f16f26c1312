"""
Why memory grows with workers
=============================

A forked worker starts out sharing the main process's memory. But Python writes to every
object that it reads, so a dataset that *holds* many small objects is copied, piece by
piece, into each worker. It looks like a leak that starts afresh with each epoch. Hold
the data in a few flat arrays, and it stays shared.
"""

# %%
# Measure a worker's own memory
# -----------------------------
# The dataset holds one small dict for each sample, as a parsed annotation file does.
# In place of a batch, our collate function returns two figures about its process:
#
# RSS
#     All the memory that the process uses, shared or not. ``top`` shows this.
# Own memory
#     The pages that no other process shares, also called USS: what a worker costs.
#
# This lesson is about ``fork`` on Linux. Elsewhere it runs with ``spawn``, where a
# worker gets its whole copy at the start, and so the lines below are flat.

import gc
import multiprocessing
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import loaderlab
from loaderlab import plots

loaderlab.setup()
LINUX = sys.platform == "linux"
COUNT = 120_000


def annotations():
    for i in range(COUNT):
        yield {"path": f"train/{i:08}.jpg", "box": [i + 0.5, i + 1.5, 32.0, 48.0]}


class Annotated(Dataset):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        return {"path": str(record["path"]), "box": tuple(record["box"])}


def megabytes(samples):
    memory = psutil.Process().memory_full_info()
    return memory.uss / 1e6, memory.rss / 1e6


def measure(records, method="fork" if LINUX else "spawn", shuffle=False):
    """Own memory and RSS at each batch of an epoch, as two arrays [worker, batch]."""
    gc.collect()  # now, so that no collection is due in the workers
    loader = DataLoader(
        Annotated(records),
        batch_size=3000,
        shuffle=shuffle,
        num_workers=2,
        collate_fn=megabytes,
        multiprocessing_context=method,
    )
    return np.array(list(loader)).reshape(-1, 2, 2).T  # the workers take turns


def draw(curves, title):
    series = {name: (range(1, len(ys) + 1), ys) for name, ys in curves.items()}
    plots.lines(series, title=title, xlabel="batches loaded by the worker", ylabel="MB")


own, rss = measure(list(annotations()))
draw({"worker 0": own[0], "worker 1": own[1]}, "Does a worker's own memory stay flat?")

if LINUX:
    assert (own[:, -1] - own[:, 0] > 10).all()  # each worker grows by megabytes

# %%
# Reading is writing
# ------------------
# ``fork`` copies nothing at first. Parent and child share each page of memory, usually
# 4 kB, until one of them writes to it, and then the writer gets its own copy. Our
# workers only read. But each Python object carries a count of the references to it, and
# to use the object is to change that count.

record = next(annotations())
before = sys.getrefcount(record["box"])
box = record["box"]

assert sys.getrefcount(record["box"]) == before + 1

# %%
# So reading one record copies the pages under its dict, its string, its list and its
# floats: :term:`copy-on-read`. The limit is one whole copy for each worker. Torch plays
# no part beyond handing the dataset to each new process, in
# ``_MultiProcessingDataLoaderIter.__init__``.
#
# Why RSS misleads
# ----------------
# RSS counts a shared page in full for every process that has it. It is too large from
# the start, so adding up the workers' RSS counts the same memory many times. And it
# misses the growth, since a page that turns from shared to own still counts once.

draw({"RSS": rss[0], "own memory": own[0]}, "Does RSS show the copying?")
rss_growth, own_growth = rss[0, -1] - rss[0, 0], own[0, -1] - own[0, 0]
print(f"RSS grew by {rss_growth:.0f} MB, own memory by {own_growth:.0f} MB")

if LINUX:
    assert rss_growth < own_growth / 2

# %%
# The fix: few objects, flat data
# -------------------------------
# A numpy array is one object, however long it is, and its rows have no counts. That
# suits records of a fixed shape. For any other kind,
# :class:`~loaderlab.storage.SharedList` pickles each item into one flat tensor and
# unpickles a fresh copy when asked, which takes a little time at each read.
#
# The dataset's class stays as it was, and still returns a new dict for each sample.
# What ``__getitem__`` *returns* is freed after each batch, and was never the cause.

from loaderlab.storage import SharedList

rows = ((record["path"], record["box"]) for record in annotations())
array = np.fromiter(rows, dtype=[("path", "U18"), ("box", "float64", 4)])
shared = SharedList(annotations())

own_array, own_shared = measure(array)[0], measure(shared)[0]
draw(
    {"list of dicts": own[0], "numpy array": own_array[0], "SharedList": own_shared[0]},
    "Which container does a worker copy?",
)

assert Annotated(shared)[7] == Annotated(array)[7]
assert own_shared[:, -1].max() < own[:, -1].min() - 10
if LINUX:
    assert own_array[:, -1].max() < own[:, -1].min() - 10

# %%
# The mistake: an array of objects
# --------------------------------
# ``np.array`` is no cure in itself. Given dicts, it makes an array of dtype ``object``,
# which is a list by another name: pointers to the same Python objects. A pandas column
# of dtype ``object`` is such an array too.

objects = np.array(list(annotations()))
own_objects = measure(objects)[0]
print(f"dtype {objects.dtype}: {own_objects[0, -1]:.0f} MB; list: {own[0, -1]:.0f} MB")

assert objects.dtype == object and own_objects[0, -1] > own_shared[0, -1] + 10
del objects

# %%
# Without fork, arrays are copied too
# -----------------------------------
# Under ``spawn`` and ``forkserver`` (see
# :doc:`/lessons/2_workers/50_multiprocessing_context`) each worker is sent a pickle of
# the dataset, numpy arrays included. Tensors are the exception: torch moves them to
# :term:`shared memory` and sends a handle, in ``torch/multiprocessing/reductions.py``.
# That is why ``SharedList`` is made of tensors.

method = "forkserver" if LINUX else "spawn"
with_array, with_shared = (measure(each, method)[0][0, -1] for each in (array, shared))
print(f"The array holds {array.nbytes / 1e6:.0f} MB. Under {method}, a worker owns")
print(f"{with_array:.0f} MB with the array, and {with_shared:.0f} MB with SharedList.")

assert with_array - with_shared > array.nbytes / 1e6 / 2

# %%
# Shared memory: workers x prefetch x batch
# -----------------------------------------
# The other cost of a worker is its finished batches. They wait in shared memory, up to
# ``prefetch_factor`` of them for each worker, beside the one that your loop holds. On
# Linux each is a file in ``/dev/shm``, so we can start a loader, take nothing from it,
# and add up the files that its workers have made.

images = TensorDataset(torch.zeros(1, 4, 256, 256).expand(64, -1, -1, -1))  # 1 MiB each


def mebibytes_made_by(workers):
    sizes = {}
    for worker in workers:
        for link in Path(f"/proc/{worker.pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # closed since the listing
                name = os.readlink(link)
                if name.startswith(f"/dev/shm/torch_{worker.pid}_"):
                    sizes[name] = link.stat().st_size
    return sum(sizes.values()) // 2**20


def waiting_mebibytes(workers, prefetch, batch):
    others = set(multiprocessing.active_children())
    loader = DataLoader(images, batch, num_workers=workers, prefetch_factor=prefetch)
    iterator = iter(loader)
    started = set(multiprocessing.active_children()) - others
    deadline = time.monotonic() + 60
    while mebibytes_made_by(started) < workers * prefetch * batch:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    time.sleep(0.2)  # time to make more, if they were going to
    size = mebibytes_made_by(started)
    del iterator
    return size


if LINUX:
    waiting = waiting_mebibytes(workers=2, prefetch=3, batch=2)
    print(f"2 workers x 3 batches x 2 MiB: {waiting} MiB in /dev/shm")

    assert waiting == 2 * 3 * 2

# %%
# This memory does not grow over an epoch, but it has an allowance of its own, which is
# small in a container unless you raise it (Docker's ``--shm-size``). See :doc:`/errors`
# for the message that you get when it runs out.
#
# What to remember
# ----------------
# - Each worker ends up with a copy of the Python objects that the dataset holds.
# - Watch a worker's own memory, not RSS. Hold tensors, or a ``SharedList``.
# - Batches in waiting take workers x ``prefetch_factor`` x batch size of shared memory.
#
# The idea of a list pickled into tensors is Detectron2's; Yuxin Wu explains the
# problem in `Demystify RAM Usage in Multi-Process Data Loaders
# <https://ppwwyyxx.com/blog/2022/Demystify-RAM-Usage-in-Multiprocess-DataLoader/>`_.
# Next, which samples go into a batch: :doc:`/lessons/3_order/10_sampler`.
#
# Exercises
# ---------
# 1. ``gc.freeze()`` is often advised before a fork: it keeps the garbage collector from
#    writing to old objects. Does it stop the growth?
# 2. Each worker read half of the records above, and so copied half. What changes with
#    ``shuffle=True``?
#
# Answers
# -------

# 1. No. The collector is not the writer here; reference counting is.
records = list(annotations())
gc.freeze()
own_frozen = measure(records)[0]
gc.unfreeze()
assert own_frozen[0, -1] > own_shared[0, -1] + 10

# 2. A page holds many records, so each worker soon touches, and copies, nearly all.
own_shuffled = measure(records, shuffle=True)[0]
draw({"in order": own[0], "shuffled": own_shuffled[0]}, "What does shuffling change?")
if LINUX:
    assert own_shuffled[0, 5] > own[0, -1]

plots.show()
