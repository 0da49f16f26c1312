"""
Which format should I use?
==========================

A folder of files is enough until something specific goes wrong: the storage is remote,
decoding is the bottleneck, or a sample is part of a huge array. Each format cures one
of these at a price. We put the same photos through eight of them, and end with a chart.
"""

# %%
# One job for all
# ---------------
# Each format stores 256 real photos and gives them back shuffled, in batches of 32,
# cut to their central 224 x 224 pixels. Each sample carries its number, so ``measure``
# can check that an epoch holds every photo once, with exactly the right pixels.
# torchvision has deprecated its decoder in favour of TorchCodec's; any decoder will do.

import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler, default_collate
from torchvision.io import decode_jpeg

import loaderlab
from loaderlab import plots
from loaderlab.lesson import print_table, require
from loaderlab.photos import make_photos

require("webdataset", "tensorstore", "array_record", "torchdata", "skimage")
loaderlab.setup()

WORKERS = 2
folder = tempfile.TemporaryDirectory()
jpegs = [photo.jpeg for photo in make_photos(256, sides=(256, 256))]
results = {}


def decode(jpeg):
    data = torch.frombuffer(bytearray(jpeg), dtype=torch.uint8)
    return decode_jpeg(data).permute(1, 2, 0)


def transform(image):
    return image[16:240, 16:240]


def batches(dataset, **options):
    return DataLoader(
        dataset, 32, num_workers=WORKERS, persistent_workers=True, **options
    )


expected = torch.stack([transform(decode(jpeg)) for jpeg in jpegs])


def measure(name, write, load):
    path = Path(tempfile.mkdtemp(dir=folder.name))
    start = time.perf_counter()
    write(jpegs, path)
    build = time.perf_counter() - start
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())

    loader = load(path)
    images, indices = map(torch.cat, zip(*loader, strict=True))  # starts the workers
    assert sorted(indices.tolist()) == list(range(256)) != indices.tolist()
    assert images.equal(expected[indices])

    start = time.perf_counter()
    count = sum(len(indices) for _, indices in loader)
    speed = count / (time.perf_counter() - start)
    results[name] = {"Samples/s": speed, "Disk (MB)": size / 1e6, "Build (s)": build}


# %%
# A folder of files
# -----------------
# The baseline: one JPEG file for each sample, and nothing to build but the folder.


def write_folder(jpegs, path):
    for index, jpeg in enumerate(jpegs):
        (path / f"{index:05d}.jpg").write_bytes(jpeg)


class Files(Dataset):
    def __init__(self, path):
        self.files = sorted(path.glob("*.jpg"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return transform(decode(self.files[index].read_bytes())), index


def load_folder(path):
    return batches(Files(path), shuffle=True)


measure("Folder of files", write_folder, load_folder)

# %%
# The :doc:`Waldo directory </lessons/6_storage/10_too_large>` is a folder too, but of
# decoded arrays. It is made for segmentation, so each photo gets a blank mask.

from loaderlab.storage import DataSaver, WaldoDataset


def write_waldo(jpegs, path):
    mask = torch.zeros(256, 256, dtype=torch.uint8)
    with DataSaver(path) as saver:
        for index, jpeg in enumerate(jpegs):
            saver.write_image(str(index), {"img": decode(jpeg), "mask": mask})
        saver.write_index()


def from_waldo(item):
    return transform(item["img"]), int(item["name"])


def load_waldo(path):
    return batches(WaldoDataset(path, transform=from_waldo), shuffle=True)


measure("Waldo directory", write_waldo, load_waldo)

# %%
# Shards, chunks and records
# --------------------------
# :doc:`WebDataset </lessons/6_storage/30_webdataset>` streams eight tar files.

import webdataset as wds


def write_webdataset(jpegs, path):
    with wds.ShardWriter(f"file:{path}/%d.tar", len(jpegs) // 8, verbose=0) as writer:
        for index, jpeg in enumerate(jpegs):
            writer.write({"__key__": str(index), "jpg": jpeg})


def from_tar(sample):
    return transform(decode(sample["jpg"])), int(sample["__key__"])


def load_webdataset(path):
    shards = [f"file:{shard}" for shard in sorted(path.glob("*.tar"))]
    dataset = wds.WebDataset(shards, shardshuffle=8, detshuffle=True)
    return batches(dataset.shuffle(100).map(from_tar))


measure("WebDataset", write_webdataset, load_webdataset)

# %%
# :doc:`TensorStore </lessons/6_storage/40_tensorstore>` holds one array of decoded
# pixels, which suits our photos only because they have one size. ``__getitems__`` lets
# it start all the reads of a batch at once.

import tensorstore as ts


def zarr(path):
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}


def write_tensorstore(jpegs, path):
    layout = ts.ChunkLayout(chunk_shape=[1, 256, 256, 3])
    shape = [len(jpegs), 256, 256, 3]
    store = ts.open(
        zarr(path), create=True, dtype=ts.uint8, shape=shape, chunk_layout=layout
    )
    for start in range(0, len(jpegs), 32):
        images = torch.stack([decode(jpeg) for jpeg in jpegs[start : start + 32]])
        store.result()[start : start + len(images)].write(images.numpy()).result()


class Rows(Dataset):
    def __init__(self, path):
        self.store = ts.open(zarr(path)).result()

    def __len__(self):
        return self.store.shape[0]

    def __getitems__(self, indices):
        reads = {index: self.store[index].read() for index in indices}
        return [(transform(reads[index].result()), index) for index in indices]


def load_tensorstore(path):
    return batches(Rows(path), shuffle=True, multiprocessing_context="spawn")


measure("TensorStore", write_tensorstore, load_tensorstore)

# %%
# :doc:`Records </lessons/6_storage/20_bytes_arrays_paths>` put the JPEGs in one file.
# With ``group_size:1``, ArrayRecord can read any one of them without its neighbours.

from array_record.python.array_record_data_source import ArrayRecordDataSource
from array_record.python.array_record_module import ArrayRecordWriter


def write_records(jpegs, path):
    writer = ArrayRecordWriter(str(path / "photos"), "group_size:1,uncompressed")
    for jpeg in jpegs:
        writer.write(jpeg)
    writer.close()


class Records(Dataset):
    def __init__(self, path):
        self.jpegs = ArrayRecordDataSource(path / "photos")

    def __len__(self):
        return len(self.jpegs)

    def __getitem__(self, index):
        return transform(decode(self.jpegs[index])), index


def load_records(path):
    return batches(Records(path), shuffle=True, multiprocessing_context="spawn")


measure("ArrayRecord", write_records, load_records)

# %%
# Three that bring their own loading
# ----------------------------------
# torchdata's *nodes* are not a format. They replace the ``DataLoader`` with a chain of
# steps, and can read our folder on threads instead of worker processes.

from torchdata import nodes


def load_nodes(path):
    files = Files(path)

    def fetch(indices):
        return default_collate([files[index] for index in indices])

    indices = nodes.Batcher(
        nodes.SamplerWrapper(RandomSampler(files)), 32, drop_last=False
    )
    return nodes.Loader(nodes.ParallelMapper(indices, fetch, WORKERS, method="thread"))


measure("torchdata nodes", write_folder, load_nodes)

# %%
# FFCV and Squirrel each need an environment of their own, so this page shows their code
# and does not run it; ``make bench BENCH=formats`` builds both and does. FFCV is a file
# format with a loader that compiles the decoding and cropping. It takes pixels, so it
# encodes the photos again, and it reuses its buffers: clone a batch that you keep.
#
# .. code-block:: python
#
#    from ffcv.fields import IntField, RGBImageField
#    from ffcv.fields.decoders import CenterCropRGBImageDecoder, IntDecoder
#    from ffcv.loader import Loader, OrderOption
#    from ffcv.transforms import ToTensor
#    from ffcv.writer import DatasetWriter
#
#    class Decoded(list):
#        def __getitem__(self, index):
#            return decode(super().__getitem__(index)).numpy(), index
#
#    def write_ffcv(jpegs, path):
#        fields = {"image": RGBImageField("jpg", jpeg_quality=90), "index": IntField()}
#        writer = DatasetWriter(str(path / "photos.beton"), fields, num_workers=WORKERS)
#        writer.from_indexed_dataset(Decoded(jpegs))
#
#    def load_ffcv(path):
#        crop = CenterCropRGBImageDecoder((224, 224), ratio=224 / 256)
#        pipelines = {"image": [crop, ToTensor()], "index": [IntDecoder(), ToTensor()]}
#        options = dict(order=OrderOption.RANDOM, drop_last=False, pipelines=pipelines)
#        return Loader(str(path / "photos.beton"), 32, WORKERS, **options)
#
# Squirrel streams gzipped shards of MessagePack into an ordinary ``DataLoader``.
#
# .. code-block:: python
#
#    from squirrel.driver import MessagepackDriver
#    from squirrel.iterstream import IterableSource
#    from squirrel.iterstream.torch_composables import SplitByWorker, TorchIterable
#
#    def write_squirrel(jpegs, path):
#        store = MessagepackDriver(str(path)).store
#        samples = ({"index": index, "jpeg": jpeg} for index, jpeg in enumerate(jpegs))
#        n = len(jpegs) // 8
#        for shard in IterableSource(samples).batched(n, drop_last_if_not_full=False):
#            store.set(shard)
#
#    def from_message(sample):
#        return transform(decode(sample["jpeg"])), sample["index"]
#
#    def load_squirrel(path):
#        driver = MessagepackDriver(str(path))
#        stream = driver.get_iter(key_hooks=[SplitByWorker], shuffle_item_buffer=100)
#        return batches(stream.map(from_message).compose(TorchIterable))
#
# How do they compare?
# --------------------
# First, the six that ran for this page. The files are in the operating system's cache,
# so the speeds show the processor's work and nothing of a disk or a network. That
# flatters the two formats that skip decoding: look at what they would have to read.

rows = [[name, *figures.values()] for name, figures in results.items()]
print_table(["Format", "Samples/s", "Disk (MB)", "Build (s)"], rows)

disk = {name: figures["Disk (MB)"] for name, figures in results.items()}
assert min(disk["Waldo directory"], disk["TensorStore"]) > 5 * disk["Folder of files"]
assert max(disk["WebDataset"], disk["ArrayRecord"]) < 1.5 * disk["Folder of files"]

# %%
# Now all eight, from a longer run that was **recorded** on the machine named below;
# :doc:`/benchmarks` gives its method. Compare rows within one table only. The first
# epoch includes starting the workers and, for FFCV, compiling. Memory is that of all
# the loader's processes: each spawned worker holds its own copy of torch. That page
# also races the ``DataLoader`` against Grain, SPDL, torchdata's nodes and FFCV.

from loaderlab.recorded import read_recorded

recorded = read_recorded("formats")
(table,) = recorded.tables
print(recorded.label, end="\n\n")
print_table(list(table[0]), [list(row.values()) for row in table])

columns = ["Samples/s", "Disk (MB)", "Memory (MB)"]
panels = {column: {row["Format"]: row[column] for row in table} for column in columns}
plots.bars(panels, unit="recorded run", title="What does each format give, and cost?")

assert set(panels["Samples/s"]) == {*results, "FFCV", "Squirrel"}

# %%
# What the numbers leave out usually decides:
#
# ===============  =============  ===========================  =======================
# Format           Random access  Remote storage               Other frameworks
# ===============  =============  ===========================  =======================
# Folder of files  yes            a request a sample           any
# Waldo directory  yes            only if mounted              any that reads ``.npy``
# WebDataset       no             streams, a request a shard   any that reads tar
# TensorStore      yes            built in, a request a chunk  any that reads zarr
# ArrayRecord      yes            a request a sample           Grain and TFDS, for JAX
# torchdata nodes  as its source  as its source                needs torch
# FFCV             yes            only if mounted              needs its own loader
# Squirrel         no             streams through fsspec       any; it is an iterator
# ===============  =============  ===========================  =======================
#
# Samplers need random access, and with it come weighted sampling, batching by length
# and resuming at an exact place. Give it up only when you must.

plots.decisions(
    [
        ("Is a sample a patch of a much larger array?", "TensorStore, as zarr or N5"),
        ("Is the data remote, and too large to copy?", "WebDataset, or Squirrel"),
        ("Does the loader already keep up?", "Keep what you have"),
        ("Is decoding the cost, with disk to spare?", "Arrays: the Waldo directory"),
        ("Is opening millions of files the cost?", "Records: ArrayRecord"),
    ],
    otherwise="A folder of files. Tune the loader, and only then try FFCV or nodes",
    title="Which format should I use?",
)

# %%
# What to remember
# ----------------
# - :doc:`Find the cost </lessons/5_tuning/20_slow_loader>` before you change format.
# - Decoded pixels trade disk for processor; shards trade random access for requests.
# - Whatever you choose, check that an epoch gives every sample once.
#
# That ends the course. To test a loader of your own, see
# :doc:`/lessons/5_tuning/30_check_your_loader`.
#
# Exercises
# ---------
# 1. Your storage delivers 100 MB a second. At most how many samples a second can the
#    folder and TensorStore each give? Which is ahead now?
#
# Answers
# -------

# 1. Divide by the size of a sample. The folder's ceiling is several times higher.
ceiling = {
    name: 100 / (disk[name] / 256) for name in ["Folder of files", "TensorStore"]
}
print_table(["Format", "Samples/s at most"], ceiling.items())
assert ceiling["Folder of files"] > 5 * ceiling["TensorStore"]

folder.cleanup()
plots.show()
