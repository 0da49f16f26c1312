"""
How do samples become a batch? ``collate_fn``
=============================================

The loader calls ``collate_fn`` with a list of samples, and hands your loop whatever it
returns. The default stacks tensors and walks into dicts and lists, with a few rules
that surprise people. When those do not suit your samples, write your own.
"""

# %%
# .. _arg-collate_fn:
#
# What does ``collate_fn`` receive?
# ---------------------------------
# Print it. The argument is usually called ``batch``, but it is a plain list of what
# ``__getitem__`` returned. The result can be anything, a string even.

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate, default_convert

from loaderlab import plots, trace
from loaderlab.lesson import expect_error, print_table
from loaderlab.toy import ToyDataset


def printing_collate(batch):
    print(f"a {type(batch).__name__} of:", *batch, sep="\n  ")
    return f"{len(batch)} samples"


dataset = ToyDataset(5)
batches = list(DataLoader(dataset, batch_size=3, collate_fn=printing_collate))

assert batches == ["3 samples", "2 samples"]

# %%
# Without a ``collate_fn``, the loader uses ``default_collate``. It is stage C of the
# map, and lives in ``torch/utils/data/_utils/collate.py``.

loader = DataLoader(dataset, batch_size=3)
plots.loader_map(trace(loader), lit="collate", title="Where does collate_fn run?")

assert loader.collate_fn is default_collate

# %%
# What does ``default_collate`` do to each type?
# ----------------------------------------------
# It looks at the type of the *first* sample. Numbers, arrays and tensors become one
# tensor. A container keeps its form, except that a plain tuple becomes a list, and each
# of its fields is collated by the same rules. Here are two samples of each type, and
# the batch that they give.

Point = namedtuple("Point", "x y")


@dataclass
class Interval:
    start: int
    stop: int


pairs = {
    "tensor": [torch.tensor([1, 2]), torch.tensor([3, 4])],
    "numpy array": [np.int16([1, 2]), np.int16([3, 4])],
    "int": [1, 2],
    "float": [0.5, 1.5],
    "str": ["cat", "dog"],
    "list": [[1, 2], [3, 4]],
    "tuple": [(1, "cat"), (2, "dog")],
    "dict": [{"x": 1}, {"x": 2}],
    "named tuple": [Point(1, 2), Point(3, 4)],
    "dataclass": [Interval(1, 2), Interval(3, 4)],
    "None": [None, None],
}
results = {}
for name, pair in pairs.items():
    try:
        results[name] = default_collate(pair)
    except TypeError:
        results[name] = "TypeError"
print_table(
    ["two samples of", "give the batch"],
    [(name, " ".join(str(result).split())) for name, result in results.items()],
)

assert results["float"].dtype == torch.float64  # while a model's weights are float32
assert results["str"] == ["cat", "dog"]
assert type(results["tuple"]) is list and type(results["named tuple"]) is Point
assert results["dataclass"] == results["None"] == "TypeError"

# %%
# The mistake: a list of numbers
# ------------------------------
# Look at the ``list`` row again. A list counts as a container of fields, like the
# tuple ``(image, label)``, so its first numbers are collated together, then its second
# numbers, and so on. Tokens kept in a list come out *transposed*, with no error. The
# fix is to return a tensor from ``__getitem__``.

as_tensors = [dataset[index]["tokens"] for index in range(3)]
as_lists = [tokens.tolist() for tokens in as_tensors]
right, wrong = default_collate(as_tensors), default_collate(as_lists)
plots.grid(
    {
        "from lists: row 0 is the first tokens": wrong,
        "from tensors: row 0 is sample 0": right,
    },
    title="What happens to three samples of four tokens?",
)

assert torch.equal(torch.stack(wrong), right.T)

# %%
# Turning batching off: ``batch_size=None``
# -----------------------------------------
# So far the loader has done :term:`automatic batching`. With ``batch_size=None`` it
# fetches one item at a time and gives ``collate_fn`` that item, not a list. Use this
# when the dataset's items are batches already. The default is then ``default_convert``,
# which turns numpy data into tensors and adds no dimension.

ready = [{"rows": np.ones((8, 4), dtype=np.float32), "part": 0}]  # a list is a dataset
unbatched = DataLoader(ready, batch_size=None)
off, one = next(iter(unbatched)), next(iter(DataLoader(ready, batch_size=1)))
print("batch_size=None:", off["rows"].shape, repr(off["part"]))
print("batch_size=1:   ", one["rows"].shape, repr(one["part"]))

assert unbatched.collate_fn is default_convert
assert off["rows"].shape == (8, 4) and one["rows"].shape == (1, 8, 4)

# %%
# Teaching ``default_collate`` a new type
# ---------------------------------------
# One field of a type that it does not know is enough to stop it.

clips = [{"span": Interval(i, i + 5), "label": i % 3} for i in range(4)]
with expect_error(TypeError):
    next(iter(DataLoader(clips, batch_size=4)))

# %%
# Its rules are a dict from a type to a function. Copy that dict, add your type, and
# pass it to ``collate``, the function that walks the containers. torch documents both
# names but keeps them in a private module, so they may move. You could add to torch's
# own dict instead, but that changes every loader in the process.

from torch.utils.data._utils.collate import collate, default_collate_fn_map


def collate_intervals(batch, *, collate_fn_map):
    return torch.tensor([[interval.start, interval.stop] for interval in batch])


def collate_clips(batch):
    rules = {**default_collate_fn_map, Interval: collate_intervals}
    return collate(batch, collate_fn_map=rules)


batch = next(iter(DataLoader(clips, batch_size=4, collate_fn=collate_clips)))
print(batch["span"], batch["label"], sep="\n")

assert batch["span"].tolist() == [[0, 5], [1, 6], [2, 7], [3, 8]]

# %%
# What to remember
# ----------------
# - ``collate_fn`` takes a list of samples and returns the batch, in any form you like.
# - The default makes floats float64 and transposes lists: return tensors instead.
# - ``batch_size=None`` turns batching off, which ``batch_size=1`` does not.
#
# Next, the usual reason to write one: :doc:`/lessons/1_batches/30_padding_sequences`.
#
# Exercises
# ---------
# 1. Predict the batch for the samples ``{"x": 1}`` and ``{"x": 2, "y": 3}``. Then
#    swap them.
# 2. Write a ``collate_fn`` that lets you loop with ``for tokens, labels in loader``.
#    Let ``default_collate`` do the stacking.
# 3. One sample is a float32 tensor, and the next float64. Predict the dtype.
#
# Answers
# -------

# 1. The first sample decides the keys: "y" is dropped in silence. Swapped, it raises.
assert list(default_collate([{"x": 1}, {"x": 2, "y": 3}])) == ["x"]
with expect_error(KeyError):
    default_collate([{"x": 2, "y": 3}, {"x": 1}])


# 2.
def tokens_and_labels(samples):
    batch = default_collate(samples)
    return batch["tokens"], batch["label"]


tokens, labels = next(iter(DataLoader(dataset, 3, collate_fn=tokens_and_labels)))
assert tokens.shape == (3, 4) and labels.tolist() == [0, 1, 2]

# 3. The wider type wins, so it changes from batch to batch. Give all samples one dtype.
single, double = torch.ones(2), torch.ones(2, dtype=torch.float64)
batches = DataLoader([single, double, single, single], batch_size=2)
assert [batch.dtype for batch in batches] == [torch.float64, torch.float32]

plots.show()
