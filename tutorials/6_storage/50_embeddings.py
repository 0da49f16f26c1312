"""
Precomputed embeddings: a memory map and ``__getitems__``
=========================================================

When the encoder is frozen, run it once and train on its output. Each sample is then one
short row of numbers, and the cost of loading is no longer decoding but Python's
overhead for each row. Keep the rows in ``.npy`` shards, map them into memory, and fetch
a whole batch in one call. To stream through them in order, there is embedding-reader.
"""

# %%
# Rows in shards
# --------------
# We cut real photos into patches and embed each patch. The encoder is one untrained
# convolution, standing in for a pretrained model. A :term:`shard` is written as soon as
# its photos are done, in ``float16``, which halves the size.

import contextlib
import io
import pickle
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import loaderlab
from loaderlab import plots
from loaderlab.lesson import expect_error, require
from loaderlab.photos import make_photos

require("embedding_reader", "skimage")
loaderlab.setup()
folder = tempfile.TemporaryDirectory()
root = Path(folder.name)

torch.manual_seed(0)
encoder = torch.nn.Conv2d(3, 128, kernel_size=8, stride=8).requires_grad_(False)


def embed(photo):
    pixels = torch.from_numpy(np.array(Image.open(io.BytesIO(photo.jpeg))))
    return encoder(pixels.permute(2, 0, 1) / 255).flatten(1).T  # [patches, 128]


photos = make_photos(47, sides=(128, 128))
for number, first in enumerate(range(0, len(photos), 4)):
    rows = torch.cat([embed(photo) for photo in photos[first : first + 4]])
    np.save(root / f"{number:04}.npy", rows.half().contiguous().numpy())

paths = sorted(root.glob("*.npy"))
# Ours is small, so we also load it whole, to check every result against.
everything = torch.from_numpy(np.concatenate([np.load(path) for path in paths]))
print(f"{len(paths)} shards, {len(everything):,} rows of {everything.shape[1]} numbers")

# %%
# Map them, do not load them
# --------------------------
# ``np.load(path, mmap_mode="r")`` reads only the header. The operating system fetches a
# page of the file when you first touch it, shares it among all workers, and drops it
# when memory is short. So the shards may be far larger than memory. To find a row, look
# up its shard in the list of where each one starts.


class Rows(Dataset):
    def __init__(self, paths):
        self.paths = paths
        lengths = [len(np.load(path, mmap_mode="r")) for path in paths]
        self.starts = np.cumsum([0, *lengths])
        self.maps = {}

    def shard(self, number):
        if number not in self.maps:  # opened on first use, in the process that uses it
            self.maps[number] = np.asarray(np.load(self.paths[number], mmap_mode="r"))
        return self.maps[number]

    def __getstate__(self):
        return {**vars(self), "maps": {}}

    def __len__(self):
        return int(self.starts[-1])

    def __getitem__(self, index):
        number = self.starts.searchsorted(index, side="right") - 1
        return torch.from_numpy(self.shard(number)[index - self.starts[number]].copy())


by_row = Rows(paths)
print(by_row.starts)

assert torch.equal(by_row[1024], everything[1024])  # the first row of the second shard

# %%
# One call for a batch: ``__getitems__``
# --------------------------------------
# The loader calls ``__getitem__`` once for each index, and then stacks the rows. If the
# dataset has a method ``__getitems__``, it calls that once with all the indices; see
# ``_MapDatasetFetcher.fetch`` in ``torch/utils/data/_utils/fetch.py``. Ours groups the
# indices by shard, and lets numpy gather each shard's rows straight into the batch.


class Batches(Rows):
    def __getitems__(self, indices):
        indices = np.asarray(indices)
        numbers = self.starts.searchsorted(indices, side="right") - 1
        sample = self.shard(numbers[0])
        batch = np.empty((len(indices), sample.shape[1]), sample.dtype)
        for number in np.unique(numbers):
            here = numbers == number
            batch[here] = self.shard(number)[indices[here] - self.starts[number]]
        return torch.from_numpy(batch)


by_batch = Batches(paths)
indices = torch.randperm(int(by_batch.starts[3]))[:12].tolist()
numbers = by_batch.starts.searchsorted(indices, side="right") - 1
shard_of = dict(zip(indices, numbers, strict=True))
gathers = [[i for i in indices if shard_of[i] == n] for n in np.unique(numbers)]
plots.indices(
    {"__getitem__": [[index] for index in indices], "__getitems__": gathers},
    color_by=lambda index: f"shard {shard_of[index]}",
    title="Which rows of one batch are read together?",
)

assert torch.equal(by_batch.__getitems__(indices), everything[indices])  # order kept

# %%
# What ``__getitems__`` returns still goes to ``collate_fn``, which expects a list of
# samples. Ours is a finished batch, so the default one fails. Pass a function that
# leaves it alone, and not a lambda, which spawned workers cannot receive.

with expect_error(TypeError):
    next(iter(DataLoader(by_batch, batch_size=256)))


def as_it_is(batch):
    return batch


order = torch.randperm(len(by_batch)).tolist()
loader = DataLoader(by_batch, 256, sampler=order, num_workers=2, collate_fn=as_it_is)

assert torch.equal(torch.cat(list(loader)), everything[order])

# %%
# What does it gain?
# ------------------
# Below is one shuffled epoch each way, the best of three, with the files already in
# memory. The gain is the Python work that is no longer done for each row; it shrinks
# when a batch is spread over as many shards as it has rows, so make shards large. With
# so little to do for a batch, workers may cost more than they save: compare the last
# two bars. They earn their keep when pages must come from a slow disk.


def rows_per_second(dataset, **options):
    loader = DataLoader(dataset, batch_size=256, shuffle=True, **options)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        assert sum(len(batch) for batch in loader) == len(dataset)
        seconds.append(time.perf_counter() - start)
    return len(dataset) / min(seconds)


whole = {"collate_fn": as_it_is}
workers = {"num_workers": 2, "persistent_workers": True}  # start-up is paid only once
plots.bars(
    {
        "__getitem__": rows_per_second(by_row),
        "__getitems__": rows_per_second(by_batch, **whole),
        "__getitems__, 2 workers": rows_per_second(by_batch, **whole, **workers),
    },
    title="How many rows does each way load in a second?",
    unit="rows a second",
)

# %%
# The mistake: pickling an open map
# ---------------------------------
# Why ``__getstate__``? A memory map pickles as an ordinary array, with all its content.
# Under ``spawn`` and ``forkserver`` a dataset that holds open maps is read whole and
# sent to every worker. Opening them lazily is not enough: one look at a sample in the
# main process, and a map is open.


class Careless(Rows):
    def __getstate__(self):
        return vars(self)  # what Python does by default


def pickled_bytes(dataset):
    for start in dataset.starts[:-1]:
        dataset[start]  # a look at each shard
    return len(pickle.dumps(dataset))


careless, careful = pickled_bytes(Careless(paths)), pickled_bytes(Rows(paths))
print(f"sent to each worker: {careless:,} bytes with the maps, {careful:,} without")

assert careless > everything.nbytes > 100 * careful

# %%
# Streaming with embedding-reader
# -------------------------------
# A memory map needs a local file. `embedding-reader
# <https://github.com/rom1504/embedding-reader>`_ reads the same shards, or Parquet
# files, through fsspec, so the folder can also be in a bucket. It reads ahead in
# threads, and yields consecutive rows with their numbers. It does not shuffle, and it
# always gives ``float32``. That suits a pass that scores or indexes everything.

from embedding_reader import EmbeddingReader


def open_reader(directory):
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar has no switch
        return EmbeddingReader(str(directory), file_format="npy")


reader = open_reader(root)
(rows, numbers), *_ = reader(batch_size=4, start=1022, end=1026, show_progress=False)
print(f"{reader.count:,} rows; these are {numbers['i'].tolist()}, as {rows.dtype}")

assert rows.dtype == np.float32 and np.array_equal(rows, everything[1022:1026])

# %%
# In a loader it is an :term:`iterable dataset`, so each worker must take its own share,
# through ``start`` and ``end``. We ask for a few batches at a time, and read each
# request to its end before we yield. In version 1.8.1, leaving the reader's own loop
# early can hang: its clean-up waits for a thread that is waiting to read ahead.


class Stream(IterableDataset):
    def __init__(self, reader, batch_size):
        self.reader, self.batch_size = reader, batch_size

    def __iter__(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        block = 3 * self.batch_size
        for start in range(worker * block, self.reader.count, workers * block):
            end = start + block
            request = self.reader(self.batch_size, start, end, show_progress=False)
            for rows, numbers in list(request):
                yield torch.from_numpy(rows), torch.tensor(numbers["i"].to_numpy())


loader = DataLoader(Stream(reader, batch_size=1024), batch_size=None, num_workers=2)
batches = list(loader)
rows, numbers = (torch.cat(parts) for parts in zip(*batches, strict=True))
print("each batch begins at row", [int(numbers[0]) for _, numbers in batches])

assert sorted(numbers.tolist()) == list(range(len(everything)))  # every row once
assert torch.equal(rows, everything[numbers].float())
assert len(next(iter(Stream(reader, batch_size=8)))[0]) == 8  # stopping early is safe

# %%
# What to remember
# ----------------
# - Map ``.npy`` shards for random access, and keep open maps out of the pickle.
# - For tiny samples, fetch the batch in ``__getitems__`` and do not collate it again.
# - embedding-reader streams in order; split its rows over the workers yourself.
#
# Next, all the formats side by side: :doc:`/lessons/6_storage/60_which_format`.
#
# Exercises
# ---------
# 1. Why did we name the shards ``0000.npy``, ``0001.npy`` and so on? Save them as
#    ``0.npy`` to ``11.npy``. Which shard does embedding-reader take for the third?
# 2. A subclass of ``Batches`` normalises each row by overriding ``__getitem__``. Does a
#    loader give normalised rows?
#
# Answers
# -------

# 1. Shard 10, as names sort as text. Labels kept in another file would no longer match.
(root / "unpadded").mkdir()
for number, path in enumerate(paths):
    np.save(root / "unpadded" / f"{number}.npy", np.load(path))
_, _, (third, _), *_ = open_reader(root / "unpadded")(1024, show_progress=False)
assert np.array_equal(third, np.load(paths[10]))


# 2. No, and nothing warns you: the loader calls the inherited __getitems__.
class Normalised(Batches):
    def __getitem__(self, index):
        return torch.nn.functional.normalize(super().__getitem__(index), dim=0)


normalised = Normalised(paths)
batch = next(iter(DataLoader(normalised, batch_size=4, collate_fn=as_it_is)))
assert torch.equal(batch, everything[:4]) and not torch.equal(batch[0], normalised[0])

for dataset in (by_row, by_batch, normalised):
    dataset.maps.clear()  # Windows cannot delete a mapped file
folder.cleanup()
plots.show()
