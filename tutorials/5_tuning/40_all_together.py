"""
All together: the same model from a better loader
=================================================

We train one small network on real handwritten digits, first with the loader that most
people write, then with what this course taught. The second gives the same batches, so
it ends at the same weights and the same accuracy. Only the waiting changes.
"""

# %%
# The data
# --------
# scikit-learn ships digits of 8 by 8 pixels, collected by E. Alpaydin and C. Kaynak for
# the UCI repository. We enlarge them to 16 by 16, store them as datasets usually
# arrive, one image file a sample, and hold every fifth back for the test.

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

import loaderlab
from loaderlab import plots, watch
from loaderlab.lesson import expect_error, print_table

loaderlab.setup()
torch.set_num_threads(1)

digits = load_digits()
pixels = torch.tensor(digits.images * 15, dtype=torch.uint8)  # 0 to 16 becomes 0 to 240
pixels = pixels.repeat_interleave(2, dim=1).repeat_interleave(2, dim=2)
labels = torch.tensor(digits.target)
is_test = torch.arange(len(labels)) % 5 == 0

folder = tempfile.TemporaryDirectory()
paths = [Path(folder.name, f"{index}.png") for index in range(int((~is_test).sum()))]
for path, image in zip(paths, pixels[~is_test], strict=True):
    Image.fromarray(image.numpy()).save(path)

print(len(paths), "files to train on")
plots.images(pixels[:4], labels=labels[:4].tolist(), title="What are we learning?")

# %%
# The training loop
# -----------------
# An ordinary loop, with :func:`~loaderlab.watch` around the loader. The seed and the
# loader's own generator make a run repeatable (:doc:`/lessons/3_order/20_generator`).


def train(dataset, **arguments):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    order = torch.Generator().manual_seed(0)
    loader = watch(DataLoader(dataset, 64, shuffle=True, generator=order, **arguments))
    for _ in range(5):
        for images, targets in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(images), targets).backward()
            optimizer.step()
    return model, loader.run


def accuracy(model):
    guesses = model(pixels[is_test] / 255).argmax(dim=1)
    return (guesses == labels[is_test]).float().mean().item()


# %%
# The naive loader
# ----------------
# For each sample: open the file, decode it, shift it by up to a pixel as an
# augmentation, and convert it. There is no fault in it. Read the summary for where the
# time goes.


class DigitFiles(Dataset):
    def __init__(self, paths, labels):
        self.paths, self.labels = paths, labels

    def __len__(self):
        return len(self.labels)

    def read(self, index):
        with Image.open(self.paths[index]) as file:
            return F.pad(torch.from_numpy(np.array(file)), (1, 1, 1, 1))

    def __getitem__(self, index):
        top, left = torch.randint(3, (2,))
        image = self.read(index)[top : top + 16, left : left + 16]
        return image / 255, self.labels[index]


files = DigitFiles(paths, labels[~is_test])
naive_model, naive = train(files)
print(naive.summary())

assert accuracy(naive_model) > 0.85

# %%
# The usual remedy: workers
# -------------------------
# Two persistent workers share that work out, and overlap it with the steps, as far as
# there are cores for it. They draw the shifts from their own random streams, so this
# model is as good, but not the same.

worker_model, with_workers = train(files, num_workers=2, persistent_workers=True)
print(with_workers.summary())

assert accuracy(worker_model) > 0.85
assert not torch.equal(worker_model[1].weight, naive_model[1].weight)

# %%
# What the course taught: do less
# -------------------------------
# Every epoch decodes the same files again, and runs Python for each sample. So:
#
# - Decode once, into one uint8 tensor. It fits in memory, and it holds no Python
#   objects for workers to copy (:doc:`/lessons/2_workers/90_memory`).
# - Fetch and shift a whole batch at a time, in ``__getitems__``
#   (:doc:`/lessons/5_tuning/10_cost_of_a_batch`). That leaves nothing to collate.
# - Use no workers. A batch is now too cheap to be worth the trip
#   (:doc:`/lessons/2_workers/10_num_workers`).


class DigitTensor(Dataset):
    def __init__(self, files):
        self.images = torch.stack([files.read(index) for index in range(len(files))])
        self.labels = files.labels

    def __len__(self):
        return len(self.labels)

    def __getitems__(self, indices):
        indices = torch.tensor(indices)
        top, left = torch.randint(3, (len(indices), 2)).T
        windows = self.images.unfold(1, 16, 1).unfold(2, 16, 1)  # [N, 3, 3, 16, 16]
        return windows[indices, top, left] / 255, self.labels[indices]

    def __getitem__(self, index):
        images, labels = self.__getitems__([index])
        return images[0], labels[0]


def already_collated(batch):
    return batch


start = time.perf_counter()
in_memory = DigitTensor(files)
decoding = time.perf_counter() - start

tuned_model, tuned = train(in_memory, collate_fn=already_collated)
print(tuned.summary())

assert [b.indices for b in tuned.batches] == [b.indices for b in naive.batches]
assert all(map(torch.equal, tuned_model.parameters(), naive_model.parameters()))

# %%
# The three side by side
# ----------------------
# The tuned loader's total includes its one pass of decoding, which a run of a single
# epoch would not earn back. The timelines show the last epoch of each, on one scale.

runs = {"naive": naive, "naive with workers": with_workers, "tuned": tuned}
models, before = [naive_model, worker_model, tuned_model], [0, 0, decoding]
print_table(
    ["loader", "accuracy", "total (s)", "last epoch (s)", "waiting"],
    [
        [
            name,
            f"{accuracy(model):.1%}",
            run.summary().seconds + extra,
            run.from_epoch(4).summary().seconds,
            f"{run.summary().waiting_share:.0%}",
        ]
        for (name, run), model, extra in zip(runs.items(), models, before, strict=True)
    ],
)
plots.timeline(
    {name: run.from_epoch(4) for name, run in runs.items()},
    title="Where does the last epoch's time go?",
)

assert accuracy(tuned_model) == accuracy(naive_model)

# %%
# Check it before you trust it
# ----------------------------
# Keeping data in memory opens the door to new faults, such as an augmentation that
# changes the stored images. So we end as :doc:`/lessons/5_tuning/30_check_your_loader`
# does.

report = loaderlab.check(DataLoader(in_memory, 64, True, collate_fn=already_collated))
print(report)
folder.cleanup()

assert report.ok

# %%
# What to remember
# ----------------
# - Hold the result fixed while you tune: the same seeds should give the same weights.
# - Work that every epoch repeats can be done once, and a batch at a time.
# - Workers share work out; they do not make it smaller.
#
# Next, data that does not fit in memory: :doc:`/lessons/6_storage/10_too_large`.
#
# Exercises
# ---------
# 1. How much more memory would ``in_memory`` take if it stored the converted floats?
# 2. What does a batch look like if you forget ``collate_fn=already_collated``?
#
# Answers
# -------

# 1. Four times as much. Store bytes, and convert each batch.
assert (in_memory.images / 255).nbytes == 4 * in_memory.images.nbytes

# 2. There is none: default_collate takes images and labels for two samples to stack.
with expect_error(RuntimeError):
    next(iter(DataLoader(in_memory, batch_size=64)))

plots.show()
