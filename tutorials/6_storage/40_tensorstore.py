"""
TensorStore: how do I read patches from a huge array?
=====================================================

A scan or a microscope stack can be one array that is larger than memory, of which each
sample is a small patch. TensorStore keeps it as a grid of *chunks*, one file each, and
reads only the chunks that a patch touches. Choose chunks near the size of a patch,
give it a cache, and never let a forked worker use it.
"""

# %%
# A volume and its labels
# -----------------------
# Our 3-d image is **generated**, and small enough to check against: 60 bright balls in
# noise. Its labels say, for each *voxel* (a 3-d pixel), which ball it belongs to.

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import loaderlab
from loaderlab import plots
from loaderlab.lesson import expect_error, print_table, require

require("tensorstore", "skimage")
loaderlab.setup()

import tensorstore as ts

folder = tempfile.TemporaryDirectory()
root = Path(folder.name)

rng = np.random.default_rng(0)
z, y, x = np.ogrid[:128, :128, :128]
labels = np.zeros((128, 128, 128), np.uint8)
for ball, (k, j, i) in enumerate(rng.integers(128, size=(60, 3)), start=1):
    labels[(z - k) ** 2 + (y - j) ** 2 + (x - i) ** 2 < 12**2] = ball
volume = rng.integers(100, size=labels.shape, dtype=np.uint8)
volume[labels > 0] += 120

# %%
# Write it as zarr and as N5
# --------------------------
# TensorStore is a library, not a format. A *spec* names a ``driver``, the format, and a
# ``kvstore``, the place: a folder here, though it can also be a bucket. Zarr and N5 are
# two widely read formats with the same idea. Every operation returns a future at once,
# and ``result()`` waits for it.


def spec(name, driver="zarr3"):
    return {"driver": driver, "kvstore": {"driver": "file", "path": str(root / name)}}


def create(spec, shape, chunk):
    layout = ts.ChunkLayout(chunk_shape=chunk)
    options = {"create": True, "delete_existing": True, "dtype": ts.uint8}
    return ts.open(spec, shape=shape, chunk_layout=layout, **options).result()


stores = {}
for driver in ("zarr3", "n5"):
    for name, array in {"volume": volume, "labels": labels}.items():
        store = create(spec(f"{name}.{driver}", driver), array.shape, [32, 32, 32])
        store.write(array).result()
        stores[name, driver] = store

    place = root / f"volume.{driver}"
    names = sorted(
        f.relative_to(place).as_posix() for f in place.rglob("*") if f.is_file()
    )
    print(f"{driver}: {len(names)} files:", *names[:3], "...", *names[-2:])
    assert len(names) == 4 * 4 * 4 + 1  # a file for each chunk, and one of metadata

# %%
# Random patches
# --------------
# The dataset draws the corners once, from a seed. Slicing a store reads nothing;
# ``read()`` does. We start both reads before we wait for either, so they overlap.


class Patches(Dataset):
    def __init__(self, *stores, count=64, side=32, seed=0):
        self.stores, self.side = stores, side
        last = np.array(stores[0].shape) - side
        self.corners = np.random.default_rng(seed).integers(last + 1, size=(count, 3))

    def __len__(self):
        return len(self.corners)

    def box(self, index):
        return tuple(slice(start, start + self.side) for start in self.corners[index])

    def __getitem__(self, index):
        reads = [store[self.box(index)].read() for store in self.stores]
        return [read.result() for read in reads]


def gives_the_right_patches(loader):
    images, masks = map(torch.cat, zip(*loader, strict=True))
    boxes = [loader.dataset.box(index) for index in range(len(loader.dataset))]
    right_images = np.array_equal(images, [volume[box] for box in boxes])
    return right_images and np.array_equal(masks, [labels[box] for box in boxes])


patches = Patches(stores["volume", "zarr3"], stores["labels", "zarr3"])
from_n5 = Patches(stores["volume", "n5"], stores["labels", "n5"])
images, masks = next(iter(DataLoader(patches, batch_size=4)))
plots.images(
    images[:, 16],
    masks=masks[:, 16],
    title="What is in the middle slice of each patch?",
)

assert images.shape == masks.shape == (4, 32, 32, 32)
assert gives_the_right_patches(DataLoader(patches, batch_size=8))
assert gives_the_right_patches(DataLoader(from_n5, batch_size=8))

# %%
# Chunk size against patch size
# -----------------------------
# A chunk is read whole. Large chunks bring in voxels that nobody asked for, and small
# ones mean many files, each a request if the store is remote. TensorStore counts what
# it reads, so we can measure both.


def counter(name):
    metrics = ts.experimental_collect_matching_metrics(
        f"/tensorstore/kvstore/file/{name}"
    )
    return sum(value["value"] for metric in metrics for value in metric["values"])


def cost_of_an_epoch(dataset):
    """Files opened and bytes read."""
    before = counter("open_read"), counter("bytes_read")
    for _ in DataLoader(dataset, batch_size=8):
        pass
    return counter("open_read") - before[0], counter("bytes_read") - before[1]


opened, waste = {}, {}
for side in (16, 32, 64, 128):
    store = create(spec(f"chunks of {side}"), volume.shape, [side] * 3)
    store.write(volume).result()
    files, read = cost_of_an_epoch(Patches(store))
    opened[f"chunks of {side}"] = files / 64
    waste[f"chunks of {side}"] = read / (64 * 32**3)
plots.bars(
    {"bytes read for each byte of patch": waste, "files opened for each patch": opened},
    unit="mean of 64 patches of 32 x 32 x 32; less is better",
    title="What does a patch cost, for each size of chunk?",
)

assert list(waste.values()) == sorted(waste.values())
assert list(opened.values()) == sorted(opened.values(), reverse=True)
assert 7 < opened["chunks of 32"] <= 8

# %%
# Even a chunk of the patch's own size is not one read: a patch at a random place
# straddles two chunks along each axis, eight in all. No size wins on both counts. Start
# between half the patch's side and the whole, and go larger the more a request costs.
#
# ``cache_pool``: read each chunk once
# ------------------------------------
# Patches overlap, but by default TensorStore keeps no chunk after a read. A
# ``cache_pool`` lets it keep decoded chunks up to a limit. It still opens the file each
# time to see whether it changed, unless ``recheck_cached_data`` says not to.


def cached(limit, **options):
    context = {"cache_pool": {"total_bytes_limit": limit}}
    return ts.open({**spec("volume.zarr3"), "context": context, **options}).result()


costs = {
    "no cache": cost_of_an_epoch(Patches(cached(0))),
    "cache": cost_of_an_epoch(Patches(cached(10_000_000))),
    "cache, no recheck": cost_of_an_epoch(
        Patches(cached(10_000_000, recheck_cached_data=False))
    ),
}
rows = [[name, files, read / 1e6] for name, (files, read) in costs.items()]
print_table(["", "files opened", "MB read"], rows)

assert costs["cache"][1] <= volume.nbytes < costs["no cache"][1]
assert costs["cache, no recheck"][0] <= 64 < costs["cache"][0]

# %%
# Each worker has a cache of its own, so allow for the limit times ``num_workers``, and
# it lasts from one epoch to the next only in persistent workers.
#
# The mistake: forked workers
# ---------------------------
# TensorStore does its work on background threads, which start when a process first
# opens an array. :doc:`Fork </lessons/2_workers/50_multiprocessing_context>` copies the
# process's memory but not those threads, so a read in the child would wait for ever.
# TensorStore notices, and aborts the worker instead. The reason appears only on the
# worker's standard error, which we send to a file.

import multiprocessing
import os


def log_errors(worker_id):
    os.dup2(os.open(root / "worker.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)


def crash(dataset):
    if "fork" not in multiprocessing.get_all_start_methods():
        return print("This platform cannot fork, so it cannot make this mistake.")
    options = {"multiprocessing_context": "fork", "worker_init_fn": log_errors}
    with expect_error(RuntimeError):
        list(DataLoader(dataset, batch_size=8, num_workers=1, **options))
    reason = (root / "worker.log").read_text().splitlines()[0]
    print(reason)
    assert "fork() use detected" in reason


crash(patches)

# %%
# The fix is a start method that does not copy this process: ``"spawn"``, or
# ``"forkserver"`` where there is one. An open store can be pickled, and each worker
# opens it afresh. Starting such workers takes seconds, so in training also pass
# ``persistent_workers=True``.

loader = DataLoader(
    patches, batch_size=8, num_workers=2, multiprocessing_context="spawn"
)

assert gives_the_right_patches(loader)

# %%
# Photos in one array
# -------------------
# A set of photos can be an array too, of shape ``[N, H, W, 3]`` with one chunk for each
# photo. But an array has one height and one width, so every photo must be decoded and
# resized before it is stored. We turn on compression, which ``zarr3`` leaves off.

import io

from PIL import Image

from loaderlab.photos import make_photos

photos = make_photos(50)
originals = [Image.open(io.BytesIO(photo.jpeg)) for photo in photos]
compressed = {**spec("photos"), "metadata": {"codecs": [{"name": "zstd"}]}}
album = create(compressed, shape=[50, 224, 224, 3], chunk=[1, 224, 224, 3])
for index, image in enumerate(originals):
    album[index].write(np.array(image.resize((224, 224)))).result()

pair = [np.array(originals[12]), album[12].read().result()]
plots.images(
    [image.transpose(2, 0, 1) for image in pair],
    labels=["the JPEG", "row 12 of the array"],
    title="What does one shape for all do to a photo?",
)

as_jpegs = sum(len(photo.jpeg) for photo in photos)
as_array = sum(f.stat().st_size for f in (root / "photos").rglob("*") if f.is_file())
print(f"{as_jpegs / 1e6:.1f} MB of JPEGs became {as_array / 1e6:.1f} MB")

assert len({image.size for image in originals}) > 40
assert album.shape == (50, 224, 224, 3)
assert sum(image.width * image.height for image in originals) > album.size / 3
assert as_array > 4 * as_jpegs

# %%
# The array holds fewer pixels than the JPEGs and still takes several times the space,
# since lossless compression does little for photos. Their proportions are gone, a new
# training size means building it again, and it is still a file for each photo. Chunks
# pay when a sample is a small part of something large. A photo is read whole, so
# :doc:`its encoded bytes </lessons/6_storage/20_bytes_arrays_paths>` usually serve
# better.
#
# What to remember
# ----------------
# - A read costs every chunk that it touches; keep chunks near the size of a patch.
# - There is no cache until you give ``cache_pool`` a limit, and it is per worker.
# - With TensorStore, start workers by spawn or forkserver.
#
# Next, arrays whose rows are the samples: :doc:`/lessons/6_storage/50_embeddings`.
#
# Exercises
# ---------
# 1. Round each corner down to a multiple of 32. How many files does a patch open?
# 2. The usual cure for a handle that does not survive fork is to open it in the
#    worker. Does that work here?
#
# Answers
# -------

# 1. One in place of eight, but only 64 different patches are left to draw from.
aligned = Patches(stores["volume", "zarr3"])
aligned.corners -= aligned.corners % 32
assert cost_of_an_epoch(aligned)[0] == len(aligned)


# 2. No. It is enough that the parent has used the library.
class OpensInTheWorker(Patches):
    def __getitem__(self, index):
        return ts.open(spec("volume.zarr3")).result()[self.box(index)].read().result()


crash(OpensInTheWorker(stores["volume", "zarr3"]))

folder.cleanup()
plots.show()
