"""
How do I check my own loader?
=============================

The worst faults of a loader raise nothing: the model only trains worse.
:func:`loaderlab.check` runs a disposable copy of your loader, watches what it does, and
reports each fault with its evidence and a fix. Your code stays as it is.
"""

# %%
# A script that runs
# ------------------
# We have 24 recordings from a sensor, and one in six is of a worn machine. The dataset
# scales the raw readings, and shifts each recording by a random amount. A weighted
# sampler makes up for the rare class. There are three faults in this cell. Can you find
# them before you read on?

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

import loaderlab
from loaderlab import check, plots, trace, watch
from loaderlab.lesson import expect_error

loaderlab.setup()


class Recordings(Dataset):
    def __init__(self):
        self.labels = (torch.arange(24) % 6 == 5).long()
        phases = torch.arange(32) * torch.pi / 16 + torch.arange(24)[:, None]
        self.signals = 512 + 40 * torch.sin(phases) * (1 + 3 * self.labels[:, None])
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return len(self.labels)

    def scaled(self, index):
        signal = self.signals[index]
        signal -= 512
        return signal / 100

    def draw_shift(self):
        return int(self.rng.integers(32))

    def __getitem__(self, index):
        shift = self.draw_shift()
        signal = self.scaled(index).roll(shift)
        return {"signal": signal, "label": self.labels[index], "shift": shift}


def make_loader(dataset, weights):
    torch.manual_seed(0)
    sampler = WeightedRandomSampler(weights, num_samples=len(dataset))
    return DataLoader(
        dataset, 6, sampler=sampler, num_workers=2, persistent_workers=True
    )


labels = Recordings().labels
class_weights = 1 / labels.bincount()

# %%
# It trains without an error or a warning, and the accuracy looks like a fair start. It
# is what you get by never saying "worn".


def train(loader):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(20):
        for batch in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(batch["signal"]), batch["label"])
            loss.backward()
            optimizer.step()
    right = model((Recordings().signals - 512) / 100).argmax(1) == labels
    found = int(right[labels == 1].sum())
    print(f"accuracy {right.float().mean():.0%}; found {found} of {labels.sum()} worn")
    return right


assert torch.equal(train(make_loader(Recordings(), class_weights)), labels == 0)

# %%
# Run the check
# -------------
# Each **finding** has a code, what the check saw, code to adapt, and the lesson that
# explains it. The check goes by what the loader does, so it works on a dataset from any
# library.


def codes(report):
    return {finding.code for finding in report.findings}


loader = make_loader(Recordings(), class_weights)
report = check(loader)
print(report)

assert codes(report) == {"missing-samples", "repeated-randomness", "mutated-data"}
assert torch.equal(loader.dataset.signals, Recordings().signals)  # ours is untouched

# %%
# Fix the sampler
# ---------------
# ``WeightedRandomSampler`` wants a weight for each row. We gave it one for each class,
# so it takes the dataset to have two rows. Fix one thing, then check again: a fault can
# hide another.

weights = class_weights[labels]
before, after = trace(loader), trace(make_loader(Recordings(), weights))
plots.indices(
    {"a weight a class": before, "a weight a row": after},
    title="Which rows does an epoch draw?",
    color_by=lambda index: "worn" if labels[index] else "sound",
)

report = check(make_loader(Recordings(), weights))
assert {index for batch in before.batches for index in batch.indices} == {0, 1}
assert codes(report) == {"repeated-randomness", "mutated-data"}

# %%
# Fix the random shift
# --------------------
# Each worker gets a copy of ``self.rng``, in the same state, so both draw the same
# shifts. torch gives each worker's *global* generators a seed of their own, so the
# shortest fix is to draw from one of those.


class OwnShifts(Recordings):
    def draw_shift(self):
        return int(torch.randint(32, ()))


def shifts_by_worker(dataset):
    shifts = [batch["shift"] for batch in make_loader(dataset, weights)]
    return torch.stack([torch.cat(shifts[worker::2]) for worker in (0, 1)])


copied, own = shifts_by_worker(Recordings()), shifts_by_worker(OwnShifts())
plots.grid(
    {"self.rng": copied, "torch.randint": own},
    title="Which shifts do worker 0 (row 0) and worker 1 (row 1) draw?",
)

assert torch.equal(copied[0], copied[1]) and not torch.equal(own[0], own[1])
assert codes(check(make_loader(OwnShifts(), weights))) == {"mutated-data"}

# %%
# Fix the scaling
# ---------------
# ``self.signals[index]`` is a view of the stored data, and ``-=`` writes through it. A
# recording sinks further each time that it is read. Workers that restart each epoch
# would limit the harm, since each starts from a fresh copy. Persistent workers, or
# none, keep the damage.


class Fixed(OwnShifts):
    def scaled(self, index):
        return (self.signals[index] - 512) / 100


means = {
    name: (range(1, 6), [float(dataset[0]["signal"].mean()) for _ in range(5)])
    for name, dataset in {"signal -= 512": OwnShifts(), "signal - 512": Fixed()}.items()
}
plots.lines(
    means,
    title="Is recording 0 the same each time?",
    xlabel="times read",
    ylabel="mean of the scaled signal",
)

report = check(make_loader(Fixed(), weights))
print(report)

assert report.ok
assert train(make_loader(Fixed(), weights)).all()

# %%
# What only your loop shows
# -------------------------
# Some faults lie in how the loop uses the loader. A ``DistributedSampler`` gives a new
# order only if the loop calls ``set_epoch``, and a loader cannot say whether yours
# does. What the check cannot decide goes in ``report.skipped``. So read a report to its
# end: ``ok`` only means that nothing was found.

from torch.utils.data import DistributedSampler

sampler = DistributedSampler(Fixed(), num_replicas=2, rank=0)
on_rank_0 = DataLoader(Fixed(), batch_size=6, sampler=sampler)
report = check(on_rank_0)
print(report)

assert report.ok and report.skipped[0].startswith("same-order")

# %%
# :func:`~loaderlab.watch` stands in for the loader in your own loop, and records it.
# After two epochs, check the stand-in. As the last line of a cell in Jupyter, a report
# shows as HTML.

watched = watch(on_rank_0)
for _epoch in range(2):
    for _batch in watched:
        pass  # your training step

report = check(watched)
assert codes(report) == {"same-order"}
report

# %%
# Keep it as a test
# -----------------
# Put a function like this in a file such as ``test_data.py``, with your own imports,
# and pytest will run it. With the report as the assertion's message, a failure explains
# itself. Here we call it by hand, once as it is and once with the old scaling.


def test_training_loader(dataset_class=Fixed):
    report = loaderlab.check(make_loader(dataset_class(), weights))
    assert report.ok, report


test_training_loader()
with expect_error(AssertionError) as caught:
    test_training_loader(OwnShifts)

assert "mutated-data" in caught.message

# %%
# From a shell, ``loaderlab check train.py:loader`` does the same. See :doc:`/checking`
# for its options, every code, and what the check cannot see.
#
# What to remember
# ----------------
# - A loader that raises nothing can still be wrong. Run ``check(loader)``.
# - Fix one finding, check again, and read what was not checked.
# - For faults of the loop, train on ``watch(loader)`` and check that.
#
# Next, everything at once: :doc:`/lessons/5_tuning/40_all_together`.
#
# Exercises
# ---------
# 1. An evaluation loader uses ``DistributedSampler`` on these 24 rows. Predict what
#    ``check(loader, training=False)`` says for 4 ranks, and for 5.
# 2. Repair the loop that had the same order twice, and check that it is repaired.
#
# Answers
# -------

# 1. Five ranks need 25 rows, so one row is scored twice.
for ranks, expected in [(4, set()), (5, {"padded-evaluation"})]:
    share = DistributedSampler(Fixed(), num_replicas=ranks, rank=0, shuffle=False)
    report = check(DataLoader(Fixed(), 6, sampler=share), training=False)
    print(f"{ranks} ranks:", *codes(report) or ["no finding"])
    assert codes(report) == expected

# 2. Tell the sampler the epoch before each pass.
watched = watch(on_rank_0)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for _batch in watched:
        pass
report = check(watched)
assert report.ok and not report.skipped

plots.show()
