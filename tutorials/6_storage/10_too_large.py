"""
Too large for one file: write one item at a time
================================================

To save a dataset with one ``torch.save``, you must first hold all of it in memory.
Write each item to its own files, and memory stays flat however many there are. The
same step can do the slow, fixed part of loading once, ahead of time; whatever should
differ from epoch to epoch has to stay out of it.
"""

# %%
# Write, then read
# ----------------
# :class:`~loaderlab.storage.DataSaver` writes the directory format of the Waldo
# segmentation project: an image and a mask for each item, each in numpy's ``.npy``
# format, and an index of names. The index comes last, so a writer that dies leaves
# nothing that passes for a dataset. :class:`~loaderlab.storage.WaldoDataset` reads an
# item when it is asked for.

import io
import json
import os
import tempfile
import time
import timeit
import tracemalloc
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, Dataset

import loaderlab
from loaderlab import plots
from loaderlab.lesson import expect_error, expect_warning, require
from loaderlab.photos import CLASSES, make_photos
from loaderlab.storage import DataSaver, WaldoDataset

require("skimage")
loaderlab.setup()
folder = tempfile.TemporaryDirectory()
root = Path(folder.name)


def filled_items(count):
    for i in range(count):
        image = torch.from_numpy(np.full((3, 256, 256), i, np.uint8))
        mask = torch.from_numpy(np.ones((256, 256), np.uint8))
        yield {"name": str(i), "img": image, "mask": mask}


def save_each(items, path):
    with DataSaver(path) as saver:
        for item in items:
            saver.write_image(item["name"], {"img": item["img"], "mask": item["mask"]})
        saver.write_index()


save_each(filled_items(2), root / "two")
print(sorted(os.listdir(root / "two")))

assert WaldoDataset(root / "two")[1]["img"].shape == (3, 256, 256)
assert np.load(root / "two" / "1.img").max() == 1  # numpy alone reads it

# %%
# How much memory does saving take?
# ---------------------------------
# ``tracemalloc`` counts what Python and numpy allocate, which is why the items above
# are made by numpy. One line climbs with the data, and the other stays at an item or
# two. ``torch.load(path, mmap=True)`` can *read* a large file piece by piece, but
# ``torch.save`` cannot add to one.


def save_all(items, path):
    torch.save(list(items), path)


def peak_megabytes(save, count):
    path = root / f"{save.__name__}-{count}"
    tracemalloc.start()
    save(filled_items(count), path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


counts = [20, 40, 80, 160]
one_file = [peak_megabytes(save_all, count) for count in counts]
one_by_one = [peak_megabytes(save_each, count) for count in counts]
plots.lines(
    {"one torch.save": (counts, one_file), "DataSaver": (counts, one_by_one)},
    title="How much memory does it take to save a dataset?",
    xlabel="items",
    ylabel="peak memory (MB)",
)

assert one_file[-1] > 6 * one_file[0]
assert one_by_one[-1] < one_file[0] / 2  # eight times the items, and still less memory

# %%
# Large pages, annotated with polygons
# ------------------------------------
# Segmentation data seldom arrives as arrays. It comes as large scans and a JSON file of
# outlines. We generate such a set: each page has a crooked cutting of a real photo, and
# the annotations, laid out as in COCO, give its corners and its class.

SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
coco = {"images": [], "annotations": []}
rng = np.random.default_rng(0)
for number, photo in enumerate(make_photos(16, sides=(500, 700))):
    picture = Image.open(io.BytesIO(photo.jpeg))
    place = rng.integers(150, [450, 1000])
    corners = abs(SQUARE - rng.uniform(0, 0.2, (4, 2))) * picture.size
    cut = Image.new("1", picture.size)
    ImageDraw.Draw(cut).polygon(corners.flatten().tolist(), fill=1)
    page = Image.new("RGB", (1280, 1920), "ivory")
    page.paste(picture, place.tolist(), cut)
    page.save(root / f"page{number}.jpg")
    coco["images"].append({"id": number, "file_name": f"page{number}.jpg"})
    polygon = (place + corners).round(1).flatten().tolist()
    coco["annotations"].append(
        {"image_id": number, "category_id": photo.label + 1, "segmentation": [polygon]}
    )

(root / "pages.json").write_text(json.dumps(coco))
print(coco["annotations"][0])

# %%
# Shrink and draw on every read
# -----------------------------
# This dataset does the whole job in ``__getitem__``, and does it well: ``draft`` lets
# the JPEG decoder skip detail that shrinking would throw away, and the mask is drawn at
# the small size. It scales the *polygon*: resizing a mask can blend class numbers.


class Pages(Dataset):
    def __init__(self, root, size):
        self.root, self.size = root, size
        coco = json.loads((root / "pages.json").read_text())
        self.images = coco["images"]
        self.outlines = {image["id"]: [] for image in self.images}
        for outline in coco["annotations"]:
            self.outlines[outline["image_id"]].append(outline)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        entry = self.images[index]
        with Image.open(self.root / entry["file_name"]) as page:
            scale = np.divide(self.size, page.size)
            page.draft("RGB", self.size)
            image = torch.from_numpy(np.array(page.resize(self.size))).permute(2, 0, 1)
        mask = Image.new("L", self.size)
        for outline in self.outlines[entry["id"]]:
            for polygon in outline["segmentation"]:
                points = (np.reshape(polygon, (-1, 2)) * scale).flatten().tolist()
                ImageDraw.Draw(mask).polygon(points, fill=outline["category_id"])
        name = Path(entry["file_name"]).stem
        return {"name": name, "img": image, "mask": torch.from_numpy(np.array(mask))}


pages = Pages(root, size=(128, 192))
shown = [pages[index] for index in range(4)]
plots.images(
    [item["img"] for item in shown],
    masks=[item["mask"] for item in shown],
    labels=[CLASSES[item["mask"].max() - 1] for item in shown],
    title="Do the masks fit the shrunken pages?",
)

# %%
# Or once, ahead of time and in parallel
# --------------------------------------
# A loader with ``batch_size=None`` is a ready-made process pool. Its workers shrink and
# draw, and the main process writes what they send. The directory's name records the
# size, for a reason that comes below.

start = time.perf_counter()
save_each(DataLoader(pages, batch_size=None, num_workers=2), root / "pages-128x192")
build = time.perf_counter() - start
stored = WaldoDataset(root / "pages-128x192")

for key in ("img", "mask"):
    assert all(torch.equal(stored[i][key], pages[i][key]) for i in range(len(pages)))

# %%
# When does it pay?
# -----------------
# Building is a cost that you pay once, and each epoch earns back the difference between
# the two ways of reading. It pays from where the lines cross. Here the build includes
# starting the workers, which weighs heavily on so few pages. It never pays for a single
# pass, nor when workers already keep ahead of the training step. And arrays are not
# compressed: at full size they would take far more disk than the JPEG files do.


def epoch_seconds(dataset):
    return min(timeit.repeat(lambda: list(dataset), number=1, repeat=3))


every_read, from_store = epoch_seconds(pages), epoch_seconds(stored)
epochs = np.arange(0, 21, 2)
plots.lines(
    {
        "on every read": (epochs, every_read * epochs),
        "ahead of time": (epochs, build + from_store * epochs),
    },
    title="After how many epochs has the build paid for itself?",
    xlabel="epochs",
    ylabel="loading time so far (s)",
)
jpeg_bytes, array_bytes = (root / "page0.jpg").stat().st_size, np.array(page).nbytes
print(f"build: {build:.3f} s. An epoch: {every_read:.3f} s, then {from_store:.3f} s")
print(f"a full page: {jpeg_bytes:,} bytes as JPEG, {array_bytes:,} as an array")

assert array_bytes > 10 * jpeg_bytes

# %%
# The mistake: storing the augmentation
# -------------------------------------
# What is stored is frozen. Flip the pages while building, and every epoch sees the same
# flips. Pass the flip as ``transform``, and it is drawn anew at each read; you can also
# change it without building again.


def random_flip(item):
    if torch.rand(()) < 0.5:
        item["img"], item["mask"] = item["img"].flip(-1), item["mask"].flip(-1)
    return item


def versions_seen(dataset):
    masks = [item["mask"] for epoch in range(10) for item in dataset]
    return len({mask.numpy().tobytes() for mask in masks})


torch.manual_seed(0)
save_each(map(random_flip, stored), root / "flipped")
frozen = versions_seen(WaldoDataset(root / "flipped"))
fresh = versions_seen(WaldoDataset(root / "pages-128x192", transform=random_flip))
print(f"different masks in ten epochs: {frozen} when stored, {fresh} as a transform")

assert frozen == len(pages) and fresh == 2 * len(pages)

# %%
# The size is frozen too, and so are the annotations. After changing either, build again
# from the original pages: enlarging the stored ones cannot bring detail back. Nothing
# notices a stale directory for you, which is why its name should hold the settings. The
# saver does refuse to replace one unless you pass ``overwrite=True``.

with expect_error(FileExistsError):
    save_each(Pages(root, size=(256, 384)), root / "pages-128x192")

assert stored[0]["img"].shape == (3, 192, 128)

# %%
# ``cache=True``: read each file once
# -----------------------------------
# On slow or remote storage, even small files are worth keeping in memory. A dict on the
# dataset would not do: each worker would fill its own, and lose it when the epoch ends.
# This cache lies in :term:`shared memory`, with one copy for all. To prove it, we take
# the files away after the first epoch, and let new workers run a second.

cached = WaldoDataset(root / "pages-128x192", cache=True, transform=random_flip)
loader = DataLoader(cached, batch_size=4, shuffle=True, num_workers=2)
first = [name for batch in loader for name in batch["name"]]
(root / "pages-128x192").rename(root / "moved")
second = [name for batch in loader for name in batch["name"]]

assert sorted(second) == sorted(first) and len(second) == len(pages)

# %%
# The cache has a limit, and items beyond it come from disk. On a local disk, expect
# little gain: the operating system already keeps recently read files in spare memory.

with expect_warning():
    partly = WaldoDataset(root / "moved", cache=True, cache_limit=1_000_000)

assert len(list(partly)) == len(pages)

# %%
# What to remember
# ----------------
# - Write and read one item at a time, and memory does not depend on the data's size.
# - Store what is slow and fixed; keep what is random in ``transform``.
# - A new size or new annotations need a new build; a new augmentation does not.
#
# See :doc:`/storing` for more on both classes. Next: should the files hold arrays at
# all? :doc:`/lessons/6_storage/20_bytes_arrays_paths`.
#
# Exercises
# ---------
# 1. A transform inverts each image *in place*. With ``cache=True``, does the second
#    read give the inverted image, or the original again?
# 2. Someone makes smaller masks by resizing the stored ones as they would an image.
#    Which classes does page 4, whose only class is 5, have then?
#
# Answers
# -------


# 1. The inverted one, every time: each read gets its own copy of what the cache holds.
def invert(item):
    return item["img"].bitwise_not_()


inverted = WaldoDataset(root / "moved", cache=True, transform=invert)
assert all(torch.equal(inverted[0], 255 - pages[0]["img"]) for _ in range(3))

# 2. Classes that were never there, along the outline. NEAREST is safe.
mask = Image.fromarray(partly[4]["mask"].numpy())
assert len(np.unique(mask.resize((32, 48), Image.Resampling.BILINEAR))) > 2
assert np.unique(mask.resize((32, 48), Image.Resampling.NEAREST)).tolist() == [0, 5]

folder.cleanup()
plots.show()
