"""
Bytes, arrays or paths: what should a record hold?
==================================================

A record file keeps many samples, one after the other, in a single file. An image can
go into it as the bytes of its JPEG, as decoded pixels, or as the path of a file. Store
the bytes unless you have a reason not to: arrays trade a lot of disk for no decoding,
and paths break when the data moves.
"""

# %%
# The same photos, three ways
# ---------------------------
# We start from a folder of real JPEG photos and write TFRecord files, the format of
# TensorFlow. The small ``tfrecord`` package does that without TensorFlow. A record is a
# dict whose values are bytes, integers or floats, so an array goes in as its bytes and
# its shape.

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

import loaderlab
from loaderlab import plots
from loaderlab.lesson import expect_error, print_table, require
from loaderlab.photos import CLASSES, write_photos

require("tfrecord", "tensorflow_datasets", "array_record", "skimage")
loaderlab.setup()

from tfrecord import TFRecordWriter
from tfrecord.tools.tfrecord2idx import create_index
from tfrecord.torch import TFRecordDataset

folder = tempfile.TemporaryDirectory()
root = Path(folder.name)
home = root / "home"
files = write_photos(home / "photos", 100)


def decode(file):
    with Image.open(file) as image:
        return np.array(image)


def as_bytes(file):
    return {"jpeg": (file.read_bytes(), "byte")}


def as_array(file):
    pixels = decode(file)
    return {"pixels": (pixels.tobytes(), "byte"), "shape": (pixels.shape, "int")}


def as_path(file):
    return {"path": (str(file).encode(), "byte")}


def write(name, fields):
    writer = TFRecordWriter(home / f"{name}.tfrecord")
    for number, file in enumerate(files):
        writer.write({"number": (number, "int"), **fields(file)})
    writer.close()


built = {}
for name, fields in {"bytes": as_bytes, "arrays": as_array, "paths": as_path}.items():
    start = time.perf_counter()
    write(name, fields)
    built[name] = 1000 * (time.perf_counter() - start)

# %%
# Read them through a loader
# --------------------------
# ``TFRecordDataset`` is an ``IterableDataset`` that hands each record to a
# ``transform``. Ours recovers the pixels in whichever way they were stored, and crops
# them to one size. All three files give the same batches.

import io
import timeit
from functools import partial


def to_sample(record, beside=home):
    if "jpeg" in record:
        pixels = decode(io.BytesIO(record["jpeg"]))
    elif "pixels" in record:
        pixels = np.frombuffer(record["pixels"], np.uint8).reshape(record["shape"])
    else:
        pixels = decode(beside / record["path"].decode())
    return {
        "number": record["number"].item(),
        "image": torch.tensor(pixels[:160, :160]),
    }


def read(name, place=home):
    transform = partial(to_sample, beside=place)
    dataset = TFRecordDataset(place / f"{name}.tfrecord", None, transform=transform)
    return torch.cat([batch["image"] for batch in DataLoader(dataset, batch_size=20)])


torch.set_num_threads(1)  # as in a worker
images = {name: read(name) for name in built}
took = {
    name: 1000 * min(timeit.repeat(partial(read, name), number=1, repeat=3))
    for name in built
}

assert images["bytes"].shape == (100, 160, 160, 3)
assert all(images[name].equal(images["bytes"]) for name in ("arrays", "paths"))

# %%
# What does each cost?
# --------------------
# Arrays are decoded once, when the file is built, and never again; in return they take
# several times the space. The file of paths is tiny only because the photos are still
# outside it, and reading it opens one more file for every sample. These files were
# just written, so the operating system serves them from memory. On a slow disk or a
# network, the size counts for much more of the time to read.

size = {name: (home / f"{name}.tfrecord").stat().st_size / 1000 for name in built}
plots.bars(
    {
        "size of the file (kB)": size,
        "time to build (ms)": built,
        "time to read (ms)": took,
    },
    unit="kB or ms, for 100 photos; less is better",
    title="What do bytes, arrays and paths cost?",
)

jpegs = sum(file.stat().st_size for file in files) / 1000
assert jpegs < size["bytes"] < 1.01 * jpegs
assert size["arrays"] > 5 * size["bytes"]

# %%
# What survives a move?
# ---------------------
# Data gets moved: to a cluster, to a colleague, to a faster disk. We add a fourth file,
# whose paths are relative to its own folder, and try two moves. First the whole folder
# goes elsewhere. Then the record files are there without the photos.


def as_relative_path(file):
    return {"path": (file.relative_to(home).as_posix().encode(), "byte")}


def outcome(name, place):
    try:
        return "works" if read(name, place).equal(images["bytes"]) else "wrong"
    except FileNotFoundError:
        return "FileNotFoundError"


write("relative paths", as_relative_path)
names = [*built, "relative paths"]

moved = home.rename(root / "elsewhere")
with_photos = [outcome(name, moved) for name in names]
left_behind = (moved / "photos").rename(root / "left behind")
without_photos = [outcome(name, moved) for name in names]
left_behind.rename(moved / "photos")  # put everything back
moved.rename(home)

rows = zip(names, with_photos, without_photos, strict=True)
print_table(["stored as", "folder moved", "only the records moved"], rows)

assert with_photos == ["works", "works", "FileNotFoundError", "works"]
assert without_photos == ["works", "works", "FileNotFoundError", "FileNotFoundError"]

# %%
# The mistake: decoding and encoding again
# ----------------------------------------
# It is natural to build a dataset by opening each image and saving it into the record.
# But JPEG loses detail when it encodes, so this spends time to store a different
# picture. ``as_bytes`` copied the file, and its pixels are exactly the original's.


def as_bytes_encoded_again(file):
    jpeg = io.BytesIO()
    Image.fromarray(decode(file)).save(jpeg, "JPEG")
    return {"jpeg": (jpeg.getvalue(), "byte")}


write("encoded again", as_bytes_encoded_again)
original = torch.tensor(decode(files[0])[:160, :160])
again = read("encoded again")[0]
change = (again.int() - original.int()).abs()
plots.images(
    [image.permute(2, 0, 1) for image in (original, again, change * 10 / 255)],
    labels=["bytes copied", "decoded and encoded again", "the difference, times ten"],
    title="What does encoding a JPEG again do to it?",
)

assert images["bytes"][0].equal(original) and not again.equal(original)

# %%
# A missing image
# ---------------
# A record has no ``None``. When a photo could not be fetched, store an empty byte
# string: no real image is empty, and the record keeps its place and its other fields.
# The reader must test for it, since the decoder refuses it.


def with_a_gap(file):
    return {"jpeg": (b"", "byte")} if file == files[2] else as_bytes(file)


write("gaps", with_a_gap)
with expect_error(OSError) as caught:
    read("gaps")

assert "cannot identify image file" in caught.message

# %%
# Return ``None`` for such a record, and let :class:`~loaderlab.collate.Collate` leave
# it out of the batch.

from loaderlab.collate import Collate


def to_sample_or_none(record):
    return to_sample(record) if record["jpeg"] else None


dataset = TFRecordDataset(home / "gaps.tfrecord", None, transform=to_sample_or_none)
loader = DataLoader(dataset, batch_size=5, collate_fn=Collate(drop_none=True))
batch = next(iter(loader))

assert batch["number"].tolist() == [0, 1, 3, 4]

# %%
# Workers need an index
# ---------------------
# Records differ in length, and a TFRecord file does not say where each one starts. The
# ``None`` that we have been passing stands for an *index*, a second file that lists
# those places. Without one, a worker cannot skip to its share, so every worker reads
# everything and nothing warns you.


def numbers(index):
    dataset = TFRecordDataset(home / "bytes.tfrecord", index, transform=to_sample)
    loader = DataLoader(dataset, batch_size=10, num_workers=2)
    return [number for batch in loader for number in batch["number"].tolist()]


create_index(home / "bytes.tfrecord", home / "bytes.index")
without_index, with_index = numbers(None), numbers(home / "bytes.index")
print(f"{len(without_index)} samples without an index, {len(with_index)} with one")

assert sorted(without_index) == sorted(2 * list(range(100)))
assert sorted(with_index) == list(range(100))

# %%
# Two versions with TensorFlow Datasets
# -------------------------------------
# When labels are corrected or samples dropped, last month's experiment must still find
# last month's data. TensorFlow Datasets (TFDS) describes a dataset in a *builder*
# class, and writes each version to a folder of its own. It needs no TensorFlow if it is
# given encoded images and writes ArrayRecord, a record format with a built-in index.

import contextlib

import tensorflow_datasets as tfds


class LocalInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self):
        """Never look for this dataset in TFDS's public cloud bucket."""


class Photos(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    pkg_dir_path = root  # TFDS looks here for a README; a notebook has no package
    classes = CLASSES

    def _info(self):
        label = tfds.features.ClassLabel(names=self.classes)
        features = {"jpeg": tfds.features.Image(), "number": np.int64, "label": label}
        return LocalInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, download_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for number, file in enumerate(files):
            if (label := file.parent.name) in self.classes:
                yield number, {"jpeg": file, "number": number, "label": label}


# In a project you would edit the class and raise its VERSION. Here we keep both.
class PhotosWithoutCats(Photos, skip_registration=True):
    name = "photos"
    VERSION = tfds.core.Version("2.0.0")
    classes = tuple(name for name in CLASSES if name != "cat")


tfds.disable_progress_bar()
offline = tfds.download.DownloadConfig(try_download_gcs=False)
for builder in (Photos, PhotosWithoutCats):
    with contextlib.redirect_stdout(io.StringIO()):
        dataset = builder(data_dir=root / "tfds", file_format="array_record")
        dataset.download_and_prepare(download_config=offline)
for file in sorted((root / "tfds").glob("photos/*/*")):
    print(file.relative_to(root).as_posix())

# %%
# A version's folder describes itself, so reading needs no builder class. What comes
# back has a length and a look-up by index, and so takes ``shuffle=True``.
# ``SkipDecoding`` asks for the stored bytes, which TFDS copied as they were.
#
# The workers are spawned on purpose: once a process has used ArrayRecord, its forked
# workers crash when they use it too. :doc:`/lessons/6_storage/40_tensorstore` shows
# such a crash and its fix.


def open_version(version):
    builder = tfds.builder_from_directory(root / "tfds" / "photos" / version)
    decoders = {"jpeg": tfds.decode.SkipDecoding()}
    return builder.as_data_source(split="train", decoders=decoders)


old, new = open_version("1.0.0"), open_version("2.0.0")
loader = DataLoader(
    new, 16, shuffle=True, num_workers=2, multiprocessing_context="spawn"
)
stored = {}
for batch in loader:
    stored |= zip(batch["number"].tolist(), batch["jpeg"], strict=True)
print(f"1.0.0 has {len(old)} photos, 2.0.0 has {len(new)}")

assert (len(old), len(new), len(stored)) == (100, 80, 80)
assert all(jpeg == files[number].read_bytes() for number, jpeg in stored.items())

# %%
# What to remember
# ----------------
# - Copy the encoded bytes into the record; never decode and encode again.
# - Arrays buy speed with space. Paths must be relative, and travel with their files.
# - A record file needs an index before workers can share it.
#
# Next, the same bytes in plain tar files: :doc:`/lessons/6_storage/30_webdataset`.
#
# Exercises
# ---------
# 1. You store the arrays as ``float32``, already scaled for the model. How much larger
#    than the ``uint8`` arrays is the file?
# 2. Version 2.0.0 only dropped the cats. Can a model that was trained on 1.0.0 be
#    scored against its labels?
#
# Answers
# -------

# 1. Four times. Store uint8, and convert after loading.
write(
    "floats",
    lambda file: {"pixels": ((decode(file) / np.float32(255)).tobytes(), "byte")},
)
assert round((home / "floats.tfrecord").stat().st_size / 1000 / size["arrays"]) == 4

# 2. No: the classes after "cat" moved up by one. Hence a new major version.
labels = [version.dataset_info.features["label"] for version in (old, new)]
assert [label.str2int("rocket") for label in labels] == [4, 3]

folder.cleanup()
plots.show()
