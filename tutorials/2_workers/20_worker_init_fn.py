"""
What is ``worker_init_fn`` for?
===============================

``worker_init_fn`` is a function that each worker calls once, before its first sample.
Use it for what the workers' copies of the dataset must not have in common: a random
generator that the dataset owns, or an open file.
"""

import multiprocessing
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

import loaderlab
from loaderlab import plots
from loaderlab.lesson import print_table
from loaderlab.toy import ShapesDataset, ToyDataset

torch.manual_seed(0)
loaderlab.setup()

# %%
# .. _arg-worker_init_fn:
#
# When and where does it run?
# ---------------------------
# The function gets one argument, the worker's id, and what it returns is ignored. To
# reach the dataset it calls ``get_worker_info()``. Here the function, the dataset and
# ``collate_fn`` each write a line in a diary, and the diary comes back as the batch.


class Diary(ToyDataset):
    def __init__(self):
        super().__init__(size=8)
        self.lines = []

    def __getitem__(self, index):
        self.lines.append(f"dataset[{index}]")
        return super().__getitem__(index)


def begin_diary(worker_id):
    get_worker_info().dataset.lines.append(f"init({worker_id})")


def collate_diary(samples):
    info = get_worker_info()
    info.dataset.lines.append("collate")
    diary = " ".join(info.dataset.lines)
    return {"diary": diary, "info": repr(info), "seed": info.seed}


dataset = Diary()
loader = DataLoader(
    dataset,
    batch_size=2,
    num_workers=2,
    worker_init_fn=begin_diary,
    collate_fn=collate_diary,
)
*_, last_of_0, last_of_1 = loader
print("worker 0:", last_of_0["diary"])
print("worker 1:", last_of_1["diary"])
print("main:    ", dataset.lines)

assert last_of_1["diary"].startswith("init(1) dataset[2]")
assert last_of_1["diary"].count("init") == 1
assert dataset.lines == []

# %%
# It ran first, once in each worker, on that worker's copy of the dataset. The dataset in
# the main process is untouched. Each epoch starts new workers, which call it again.
#
# What does a worker know about itself?
# -------------------------------------
# ``get_worker_info()`` works anywhere in a worker: in ``worker_init_fn``, in the dataset
# and in ``collate_fn``. This is all of it:

print(last_of_0["info"].replace(", ", ",\n" + " " * 11))
print("seeds:", last_of_0["seed"], "and", last_of_1["seed"])

assert last_of_1["seed"] == last_of_0["seed"] + 1

# %%
# ``id``, ``num_workers``
#    Which worker this is, counting from 0, and how many there are.
# ``seed``
#    The :term:`base seed` plus ``id``. The main process draws a random base seed each
#    time it starts workers; :doc:`/lessons/3_order/20_generator` shows how to control it.
# ``dataset``
#    This worker's copy of the dataset.
# ``rng``, ``worker_method``
#    For workers that are threads, which ``DataLoader`` does not offer. Ignore them.
#
# Which random generators does torch seed?
# ----------------------------------------
# Copies of a random generator give the same numbers. So before it calls
# ``worker_init_fn``, a worker seeds the generators that it knows of from the base seed
# and its id (in ``_worker_loop``, in ``torch/utils/data/_utils/worker.py``). Ask two
# workers for their first number from each of four generators:


class Dice(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {
            "torch.rand": torch.rand(()).item(),
            "random.random": random.random(),
            "np.random.random": np.random.random(),
            "self.rng.random": self.rng.random(),
        }


first, second = DataLoader(Dice(), batch_size=None, num_workers=2)
print_table(["", "worker 0", "worker 1"], [[k, first[k], second[k]] for k in first])

assert [name for name in first if first[name] == second[name]] == ["self.rng.random"]

# %%
# The global generators of torch, Python and numpy are taken care of. (You will meet older
# advice to seed numpy's in ``worker_init_fn``. That is no longer needed.) But torch
# cannot know of a generator *object* that your dataset, or one of its transforms, holds.
#
# The mistake: a generator that the dataset owns
# ----------------------------------------------
# This dataset augments one image by blacking out a square at a random place. Two epochs
# of four samples should give eight different pictures.


class Cutout(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        image = ShapesDataset()[0]["image"]
        x, y = self.rng.integers([56, 24]).tolist()
        image[:, y : y + 16, x : x + 16] = 0
        return {"image": image, "place": f"{x}, {y}"}


def two_epochs(**options):
    loader = DataLoader(Cutout(), batch_size=None, **options)
    return [sample for epoch in range(2) for sample in loader]


def count_different(samples):
    return len({sample["place"] for sample in samples})


def draw(samples, title):
    labels = [f"epoch {n // 4}, worker {n % 2}" for n in range(8)]
    plots.images([sample["image"] for sample in samples], labels=labels, title=title)


repeated = two_epochs(num_workers=2)
draw(repeated, "How many different pictures do two workers make?")

assert count_different(repeated) == 2

# %%
# Only two. Both workers began with the same copy of ``self.rng``, so they repeat each
# other. And the original in the main process was never used, so the next epoch's workers
# began from the same place again. Training runs without complaint, on far less variety
# than you think.
#
# The fix is to give each worker a new generator, from its own seed:


def reseed(worker_id):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


varied = two_epochs(num_workers=2, worker_init_fn=reseed)
draw(varied, "And with a generator seeded in each worker?")

assert count_different(varied) == 8

# %%
# .. note::
#
#    ``info.dataset`` is the object that you gave to the loader. If that is a ``Subset``,
#    as after ``random_split``, your own dataset is ``info.dataset.dataset``.
#
# The mistake: one open file for all workers
# ------------------------------------------
# On Linux before Python 3.14, workers are *forked*: each begins as a clone of the main
# process. A file that is open at that moment has one read position, shared by all the
# clones. If one worker seeks between another's seek and its read, the other reads the
# wrong record.
#
# In real life that happens now and then. To make it happen every time, this dataset
# waits at a *barrier* until both workers have done their seek. Byte ``i`` of the file
# holds the number ``i``, so sample ``i`` should be ``i``.

import tempfile
from pathlib import Path

folder = tempfile.TemporaryDirectory()
path = Path(folder.name, "records.bin")
path.write_bytes(bytes(range(100)))


class Records(Dataset):
    def __init__(self, path, barrier):
        self.path, self.barrier, self.file = path, barrier, None

    def open(self):
        self.file = self.path.open("rb", buffering=0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.file.seek(index)
        self.barrier.wait()
        return self.file.read(1)[0]


if "fork" in multiprocessing.get_all_start_methods():
    fork = multiprocessing.get_context("fork")
    records = Records(path, fork.Barrier(2))
    records.open()  # in the main process, as if in __init__
    loader = DataLoader(
        records, batch_size=4, num_workers=2, multiprocessing_context=fork
    )
    read = torch.cat(list(loader)).tolist()
    records.file.close()
    print("one shared file:", read)
    assert read != [0, 1, 2, 3, 4, 5, 6, 7]
else:
    print("This platform cannot fork. Here, an open file in a dataset is an error.")

# %%
# Wrong data, and again no error. The fix is to keep only the path in the dataset, and to
# open the file in each worker. The barrier stays, so the timing is as unlucky as before.


def open_file(worker_id):
    get_worker_info().dataset.open()


records = Records(path, multiprocessing.Barrier(2))
loader = DataLoader(records, batch_size=4, num_workers=2, worker_init_fn=open_file)
read = torch.cat(list(loader)).tolist()
folder.cleanup()
print("a file for each worker:", read)

assert read == [0, 1, 2, 3, 4, 5, 6, 7]

# %%
# Do the same for a ``ZipFile``, a database connection or a network session.
#
# What to remember
# ----------------
# - ``worker_init_fn(worker_id)`` runs once in each new worker, and never without workers.
# - Torch seeds the global generators. Seed your own from ``get_worker_info().seed``.
# - Open files in the worker that reads them.
#
# Next is :doc:`/lessons/2_workers/30_prefetch_factor`. On the short path, go on to
# :doc:`/lessons/3_order/20_generator`.
#
# Exercises
# ---------
# 1. Seed the generator with ``worker_id`` in place of ``info.seed``. How many of the
#    eight pictures differ?
# 2. You set ``num_workers=0`` to debug, and keep ``worker_init_fn=begin_diary``. What is
#    the first line of the diary? What does that mean for ``open_file``?
#
# Answers
# -------


# 1. Four. The workers differ from each other, but each epoch repeats the last.
def seed_with_id(worker_id):
    get_worker_info().dataset.rng = np.random.default_rng(worker_id)


assert count_different(two_epochs(num_workers=2, worker_init_fn=seed_with_id)) == 4

# 2. It is "dataset[0]": the function is never called, so no file would be opened.
# Without workers, call records.open() yourself.
dataset = Diary()
list(DataLoader(dataset, num_workers=0, worker_init_fn=begin_diary))
assert dataset.lines[0] == "dataset[0]"

plots.show()
