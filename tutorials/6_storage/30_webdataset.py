"""
WebDataset: how do I stream samples from tar files?
===================================================

Pack the samples into a few large tar files, called *shards*, and read each from start
to end. A shard costs one request however many samples it holds, so this works from a
server or a bucket as well as from a disk. The price is random access: workers, ranks
and shuffling all have to work with whole shards.
"""

# %%
# Write the shards
# ----------------
# A sample is a run of neighbouring files with the same name up to the first dot, its
# *key*: ``1.jpg`` and ``1.txt``. We write 24 real photos and their captions, six to a
# shard. The JPEG bytes go in as they are.

import subprocess
import tempfile
from pathlib import Path

import loaderlab
from loaderlab import plots
from loaderlab.lesson import expect_error, print_table, require
from loaderlab.photos import CLASSES, make_photos

require("webdataset", "skimage")
loaderlab.setup()

import webdataset as wds
from torch.utils.data import DataLoader, get_worker_info

folder = tempfile.TemporaryDirectory()
root = Path(folder.name)


def write_shards(name, photos, per_shard):
    pattern = f"file:{root.as_posix()}/{name}-%d.tar"
    with wds.ShardWriter(pattern, maxcount=per_shard, verbose=0) as writer:
        for index, (jpeg, label) in enumerate(photos):
            writer.write({"__key__": str(index), "jpg": jpeg, "txt": CLASSES[label]})
        return [pattern % number for number in range(writer.shard)]


photos = make_photos(24, sides=(96, 96))
shards = write_shards("photos", photos, per_shard=6)
assert len(shards) == 4

# %%
# There is no format beyond that convention, so plain ``tar`` lists a shard and gives
# back the very bytes of a photo.

first_shard = root / "photos-0.tar"
print(*subprocess.check_output(["tar", "-tf", first_shard], text=True).split())

assert subprocess.check_output(["tar", "-xOf", first_shard, "1.jpg"]) == photos[1].jpeg

# %%
# Read them
# ---------
# ``WebDataset`` is an :doc:`IterableDataset </lessons/2_workers/80_iterable_dataset>`
# that takes the URLs of the shards. Each method adds a stage: ``decode`` goes by the
# file's extension, and ``to_tuple`` picks the fields.

dataset = wds.WebDataset(shards, shardshuffle=False)
dataset = dataset.decode("torchrgb8").to_tuple("jpg", "txt")
images, captions = next(iter(DataLoader(dataset, batch_size=4)))
plots.images(images, labels=captions, title="What is in the first batch?")

assert images.shape == (4, 3, 96, 96)

# %%
# Who reads which shard?
# ----------------------
# The loader gives every worker a whole copy of the dataset. WebDataset's
# ``split_by_worker`` stage, which is on by default, asks ``get_worker_info()`` and
# keeps every n-th *shard*. Splitting over the :doc:`ranks </lessons/3_order/40_ranks>`
# of a distributed job is not on by default: ask for ``nodesplitter=wds.split_by_node``.
# It reads ``RANK`` and ``WORLD_SIZE``, which ``torchrun`` sets. We set them in the
# workers ourselves, and play two ranks one after the other.

import os
from functools import partial


def number(sample):
    return int(sample["__key__"])


def number_and_worker(sample):
    return number(sample), get_worker_info().id


def play_rank(rank, worker_id):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")


dataset = wds.WebDataset(shards, shardshuffle=False, nodesplitter=wds.split_by_node)
dataset = dataset.map(number_and_worker)
received, reader = {}, {}
for rank in range(2):
    loader = DataLoader(
        dataset, 3, num_workers=2, worker_init_fn=partial(play_rank, rank)
    )
    batches = list(loader)
    received[f"rank {rank}"] = [numbers.tolist() for numbers, _ in batches]
    for numbers, workers in batches:
        reader |= dict.fromkeys(numbers.tolist(), f"worker {workers[0]}")
plots.indices(received, color_by=reader.get, title="Who read which sample?")

everything = [n for batches in received.values() for batch in batches for n in batch]
assert sorted(everything) == list(range(24))

# %%
# Each of the four workers read one shard. Had the shards not divided evenly, one rank
# would have run out of batches first; :doc:`/lessons/3_order/50_streams_over_ranks`
# shows what that does to a job.
#
# The mistake: fewer shards than workers
# --------------------------------------
# A shard is never split, so with one shard the second worker has nothing to read.

one_shard = write_shards("single", photos, per_shard=24)
dataset = wds.WebDataset(one_shard, shardshuffle=False).map(number_and_worker)
with expect_error(ValueError) as caught:
    list(DataLoader(dataset, batch_size=3, num_workers=2))

assert "fewer shards than workers" in caught.message

# %%
# The switch that the message offers hides the fault and keeps it: every sample
# arrives, but one worker does all the work. The fix is more shards, as above. Write
# several for each worker of each rank.

dataset = wds.WebDataset(one_shard, shardshuffle=False, empty_check=False)
loader = DataLoader(dataset.map(number_and_worker), batch_size=None, num_workers=2)

assert [worker for _, worker in loader] == [0] * 24

# %%
# How is a stream shuffled?
# -------------------------
# There are no indices to permute, so the loader refuses ``shuffle=True``. WebDataset
# shuffles twice instead: ``shardshuffle`` changes the order of a worker's shards, and a
# *buffer* holds some samples back and hands out one of them at random. Neighbours in a
# shard stay near each other unless the buffer spans several shards, so also shuffle
# the samples once when you write them.


def shuffled(buffer):
    dataset = wds.WebDataset(shards, shardshuffle=4, detshuffle=True, seed=0)
    return dataset.compose(wds.detshuffle(buffer, seed=0)).map(number)


def one_epoch(loader):
    return [batch.tolist() for batch in loader]


orders = {
    "shards only": one_epoch(DataLoader(shuffled(buffer=1), batch_size=6)),
    "buffer of 4": one_epoch(DataLoader(shuffled(buffer=4), batch_size=6)),
    "buffer of 24": one_epoch(DataLoader(shuffled(buffer=24), batch_size=6)),
}
plots.indices(
    orders, color_by=lambda n: f"shard {n // 6}", title="How well is it mixed?"
)

assert all(len({n // 6 for n in batch}) == 1 for batch in orders["shards only"])
assert all(len({n // 6 for n in batch}) > 1 for batch in orders["buffer of 24"])

# %%
# ``detshuffle`` makes the order repeatable: it seeds itself from ``seed`` and a count
# of epochs. That count lives in the dataset, and a worker advances only its own copy.
# New workers start from the original again, so **every epoch has the same order**
# unless the workers are :doc:`persistent </lessons/2_workers/40_persistent_workers>`.

fresh = DataLoader(shuffled(12), 6, num_workers=1)
persistent = DataLoader(shuffled(12), 6, num_workers=1, persistent_workers=True)

assert one_epoch(fresh) == one_epoch(fresh)
assert one_epoch(persistent) != one_epoch(persistent)
del persistent  # stops its worker

# %%
# Why one large file beats a thousand small ones
# ----------------------------------------------
# Remote storage makes every request wait before its first byte. To see the effect, we
# serve our folder over HTTP to this machine only, and **simulate** that wait with a
# sleep of 20 ms for each request. The server notes what it was asked for.

import contextlib
import threading
import time
from http.server import SimpleHTTPRequestHandler
from socketserver import ThreadingTCPServer


class SlowHandler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # a client may keep its connection open
    disable_nagle_algorithm = True  # no delay but ours

    def do_GET(self):
        self.server.requests.append(self.path)
        time.sleep(0.020)
        super().do_GET()

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving():
    handler = partial(SlowHandler, directory=root)
    with ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", server.requests
        finally:
            server.shutdown()


small = make_photos(1000, sides=(32, 32))
write_shards("small", small, per_shard=1000)
for index, photo in enumerate(small):
    (root / f"{index}.jpg").write_bytes(photo.jpeg)

# %%
# A URL that starts with ``pipe:`` is a shell command, and WebDataset reads the shard
# from its output while it is still arriving. Here the command is ``curl``. The small
# files get every advantage: four threads, each over a connection that stays open.

from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection


def from_shard(host, name="small-0.tar"):
    url = f"pipe:curl --silent --fail --noproxy 127.0.0.1 http://{host}/{name}"
    dataset = wds.WebDataset(url, shardshuffle=False).to_tuple("jpg")
    return [jpeg for (jpegs,) in DataLoader(dataset, batch_size=50) for jpeg in jpegs]


def from_files(host):
    def fetch(start):
        with contextlib.closing(HTTPConnection(host)) as connection:
            for index in range(start, start + 250):
                connection.request("GET", f"/{index}.jpg")
                yield connection.getresponse().read()

    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(list, map(fetch, range(0, 1000, 250)))
        return [jpeg for part in parts for jpeg in part]


seconds, counts = {}, {}
for name, read in {"1,000 files": from_files, "1 shard": from_shard}.items():
    with serving() as (host, requests):
        start = time.perf_counter()
        assert read(host) == [photo.jpeg for photo in small]
        seconds[name], counts[name] = time.perf_counter() - start, len(requests)
rows = [[name, counts[name], seconds[name]] for name in counts]
print_table(["stored as", "requests", "seconds"], rows)
plots.bars(
    seconds, unit="seconds", title="How long do 1,000 photos take at 20 ms a request?"
)

assert counts == {"1,000 files": 1000, "1 shard": 1}

# %%
# The same photos arrived both ways. The files paid the delay a thousand times, shared
# between four threads, and the shard paid it once.
#
# Any command that writes a file to its output will do, so other storage differs in
# one line. Braces stand for a range of shards. These lines are not run here:
#
# .. code-block:: python
#
#    urls = "pipe:aws s3 cp s3://BUCKET/photos-{0..3}.tar -"          # Amazon S3
#    urls = "pipe:gcloud storage cat gs://BUCKET/photos-{0..3}.tar"   # Google Cloud
#    urls = "pipe:hdfs dfs -cat /data/photos-{0..3}.tar"              # HDFS
#
# .. warning::
#
#    A ``pipe:`` URL runs in your shell, and ``decode`` unpickles any ``.pkl``,
#    ``.pickle`` or ``.pyd`` file in a shard. Use both only on what you trust.
#
# What to remember
# ----------------
# - A shard is a plain tar file, read in order, for the cost of one request.
# - Workers and ranks divide shards, not samples: write many, and set ``nodesplitter``.
# - Shuffle shards and use a buffer; with ``detshuffle``, keep the workers persistent.
#
# Next, data whose samples are parts of one huge array:
# :doc:`/lessons/6_storage/40_tensorstore`.
#
# Exercises
# ---------
# 1. You use file names such as ``img.v0`` and ``img.v1`` as keys, each with a ``jpg``.
#    How many samples do you read back?
# 2. The shard behind a ``pipe:`` URL does not exist. Is that an error, or an empty
#    epoch?
#
# Answers
# -------

# 1. One. The key ends at the first dot, so both files belong to the sample "img".
dotted = f"file:{root.as_posix()}/dotted.tar"
with wds.TarWriter(dotted) as writer:
    for key in ["img.v0", "img.v1"]:
        writer.write({"__key__": key, "jpg": photos[0].jpeg})
(sample,) = wds.WebDataset(dotted, shardshuffle=False)
assert sample["__key__"] == "img" and {"v0.jpg", "v1.jpg"} <= sample.keys()

# 2. An error: either curl's exit status or the empty file, whichever is noticed first.
import tarfile

with serving() as (host, requests), expect_error((OSError, tarfile.ReadError)):
    from_shard(host, "missing.tar")

folder.cleanup()
plots.show()
