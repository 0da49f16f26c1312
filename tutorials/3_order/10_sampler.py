"""
Which sample comes next? ``sampler`` and ``batch_sampler``
==========================================================

A ``sampler`` is anything that yields indices, and a ``batch_sampler`` is anything that
yields lists of them. ``shuffle``, ``batch_size`` and ``drop_last`` are short ways to
ask for the usual two. Pass your own to take a subset, to balance classes, or to decide
which samples share a batch.
"""

# %%
# The loader always has a sampler
# -------------------------------
# Unless you pass them, the constructor builds a sampler from ``shuffle``, and wraps it
# in a batch sampler built from ``batch_size`` and ``drop_last``. They are stage A of
# the map, they run in the main process, and all of them are in
# ``torch/utils/data/sampler.py``.

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from loaderlab import plots, trace
from loaderlab.lesson import expect_error, print_table
from loaderlab.toy import ToyDataset

torch.manual_seed(0)
dataset = ToyDataset()
loader = DataLoader(dataset, batch_size=4, shuffle=True)
plots.loader_map(trace(loader), lit="sampler", title="Where does the sampler act?")

assert type(DataLoader(dataset).sampler) is SequentialSampler
assert type(loader.sampler) is RandomSampler
assert type(loader.batch_sampler) is BatchSampler
assert loader.batch_sampler.sampler is loader.sampler

# %%
# .. _arg-sampler:
#
# ``sampler``: choose the indices
# -------------------------------
# The loader takes what the sampler yields, and cuts it into batches. So the sampler,
# not the dataset, decides how long an epoch is. It may leave samples out or repeat
# them, and a plain list will do.

samplers = {
    "sequential": SequentialSampler(dataset),
    "random": RandomSampler(dataset),
    "with replacement": RandomSampler(dataset, replacement=True),
    "subset: 12 to 23": SubsetRandomSampler(range(12, 24)),
    "a list": [23, 23, 0, 1, 2],
}
runs = {
    name: trace(DataLoader(dataset, batch_size=4, sampler=sampler))
    for name, sampler in samplers.items()
}
plots.indices(runs, title="Which indices does each sampler give?")


def drawn(run):
    return [index for batch in run.batches for index in batch.indices]


assert sorted(drawn(runs["random"])) == drawn(runs["sequential"]) == list(range(24))
assert len(set(drawn(runs["with replacement"]))) < 24
assert sorted(drawn(runs["subset: 12 to 23"])) == list(range(12, 24))
assert len(DataLoader(dataset, batch_size=4, sampler=samplers["a list"])) == 2

# %%
# The mistake: one weight for each class
# --------------------------------------
# Suppose that every sixth sample is of a rare class, and we want to see it as often as
# the common one. ``WeightedRandomSampler`` draws index ``i`` in proportion to
# ``weights[i]``. It knows nothing of classes, or of the dataset. Given two class
# weights, it concludes that there are two samples, and nothing raises.

is_rare = torch.arange(24) % 6 == 5
class_weights = 1 / torch.bincount(is_rare.long())
print("class weights:", class_weights)

by_class = WeightedRandomSampler(class_weights, num_samples=24)
wrong = trace(DataLoader(dataset, batch_size=4, sampler=by_class))

assert set(drawn(wrong)) == {0, 1}

# %%
# The fix is a weight for each *sample*: look up each sample's class weight. The rare
# samples now make up half of the draws on average, so each of them repeats, and some
# common ones miss the epoch.

sample_weights = class_weights[is_rare.long()]
by_sample = WeightedRandomSampler(sample_weights, num_samples=24)
right = trace(DataLoader(dataset, batch_size=4, sampler=by_sample))
plots.indices(
    {"no weights": runs["random"], "class weights": wrong, "sample weights": right},
    color_by=lambda index: "rare" if is_rare[index] else "common",
    title="How often does the rare class come?",
)

share = is_rare[[index for epoch in range(200) for index in by_sample]].float().mean()
print(f"rare draws in 200 epochs: {share:.1%}")

assert 0.45 < share < 0.55

# %%
# .. _arg-batch_sampler:
#
# ``batch_sampler``: choose the batches
# -------------------------------------
# A sampler cannot see where one batch ends. When it matters which samples go together,
# yield whole lists. This one puts exactly one sample of each label into every batch.
# It needs no base class: ``__iter__`` is called for each epoch, and ``__len__`` gives
# ``len(loader)``.


class OneOfEach:
    def __init__(self, labels):
        self.groups = [torch.where(labels == label)[0] for label in labels.unique()]

    def __len__(self):
        return min(len(group) for group in self.groups)

    def __iter__(self):
        shuffled = [group[torch.randperm(len(group))].tolist() for group in self.groups]
        for position in range(len(self)):
            yield [group[position] for group in shuffled]


labels = torch.tensor([sample["label"] for sample in dataset])
balanced = DataLoader(dataset, batch_sampler=OneOfEach(labels))
plots.indices(
    {
        "shuffle=True": trace(DataLoader(dataset, batch_size=3, shuffle=True)),
        "OneOfEach": trace(balanced),
    },
    color_by=lambda index: f"label {labels[index]}",
    title="Which labels share a batch?",
)

assert [batch["label"].tolist() for batch in balanced] == [[0, 1, 2]] * 8

# %%
# Which arguments exclude each other?
# -----------------------------------
# An object that you pass replaces the one that the loader would build, so the arguments
# for building it are refused. ``sampler`` replaces ``shuffle``, and ``batch_sampler``
# replaces all four.

with expect_error(ValueError):
    DataLoader(dataset, sampler=[0, 1], shuffle=True)


def accepts(**arguments):
    try:
        DataLoader(dataset, **arguments)
    except ValueError:
        return "refused"
    return "fine"


others = {"shuffle": True, "batch_size": 4, "drop_last": True, "sampler": [0, 1]}
with_sampler = [accepts(**{"sampler": [0, 1], k: v}) for k, v in others.items()]
with_batches = [accepts(batch_sampler=[[0, 1]], **{k: v}) for k, v in others.items()]
print()
print_table(
    ["together with", *others],
    [["sampler", *with_sampler[:3], ""], ["batch_sampler", *with_batches]],
)

assert with_sampler[:3] == ["refused", "fine", "fine"]
assert with_batches == ["refused"] * 4

# %%
# What to remember
# ----------------
# - A sampler yields indices and a batch sampler lists of them; any iterable will do.
# - ``WeightedRandomSampler`` takes a weight for each sample, not for each class.
# - With your own sampler, the shuffling is its job, and it sets the epoch's length.
#
# Next, where the random order comes from: :doc:`/lessons/3_order/20_generator`.
#
# Exercises
# ---------
# 1. You pass a generator expression, ``sampler=(i for i in range(8))``. How many
#    batches of four do the first and the second epoch have?
# 2. What share of an epoch is rare with ``sample_weights``, 24 draws, and
#    ``replacement=False``?
#
# Answers
# -------

# 1. Two, then none. The loader iterates it again, but a generator is used up.
once = DataLoader(dataset, batch_size=4, sampler=(i for i in range(8)))
assert [sum(1 for batch in once) for epoch in range(2)] == [2, 0]

# 2. A sixth, as without weights. Every sample comes once; only the order is weighted.
no_repeats = WeightedRandomSampler(sample_weights, num_samples=24, replacement=False)
assert sorted(no_repeats) == list(range(24))

plots.show()
