"""
Sequences of different lengths: padding in ``collate_fn``
=========================================================

A tensor's rows all have one length, so ``default_collate`` cannot stack sequences that
differ. Pad them to the longest in the batch, and return a mask that says which places
are real. Without the mask, the padding leaks into your results.
"""

# %%
# The error
# ---------
# With ``ragged=True``, the toy samples have different numbers of tokens. The message
# comes from ``torch.stack``, and its "entry 0" and "entry 1" are places in the batch,
# not indices into the dataset.

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from loaderlab import plots
from loaderlab.lesson import expect_error, print_table
from loaderlab.toy import ToyDataset

dataset = ToyDataset(8, ragged=True)
sequences = [dataset[index]["tokens"] for index in range(4)]
print(*sequences, sep="\n")

with expect_error(RuntimeError) as caught:
    next(iter(DataLoader(dataset, batch_size=4)))

assert "stack expects each tensor to be equal size" in caught.message

# %%
# Pad, and keep the lengths
# -------------------------
# ``pad_sequence``, from ``torch/nn/utils/rnn.py``, fills each sequence up with zeros.
# Once padded, a row no longer shows where it ended, so we note the lengths. Comparing
# each place with its row's length gives the :term:`mask`: ``True`` on real tokens.


def pad_collate(samples):
    sequences = [sample["tokens"] for sample in samples]
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    tokens = pad_sequence(sequences, batch_first=True)  # [batch, longest]
    mask = torch.arange(tokens.shape[1]) < lengths[:, None]
    labels = torch.tensor([sample["label"] for sample in samples])
    return {"tokens": tokens, "mask": mask, "lengths": lengths, "label": labels}


first, second = DataLoader(dataset, batch_size=4, collate_fn=pad_collate)
tokens, mask, lengths = first["tokens"], first["mask"], first["lengths"]
print("lengths:", lengths)
plots.grid(
    {"tokens": tokens, "mask": mask},
    masks={"tokens": mask, "mask": mask},
    title="Which places of the batch are real?",
)

assert torch.equal(tokens[mask], torch.cat(sequences))
assert torch.equal(mask.sum(dim=1), lengths)

# %%
# Each batch has its own width
# ----------------------------
# This is the reason to pad in ``collate_fn``. ``__getitem__`` sees one sample, so it
# would have to pad to the longest in the whole dataset. ``collate_fn`` sees the batch,
# and pads no further than that batch needs.

print(first["tokens"].shape, second["tokens"].shape)

assert second["tokens"].shape[1] == second["lengths"].max() < tokens.shape[1]

# %%
# The mistake: a mean over the padding
# ------------------------------------
# Many models average over a sequence. ``mean(dim=1)`` divides by the padded width, so
# it is right only for the longest row. The truth to compare with is each sequence's
# mean, taken by itself.

truth = torch.stack([sequence.float().mean() for sequence in sequences])
unmasked = tokens.float().mean(dim=1)

assert (unmasked == truth).tolist() == [False, False, True, False]

# %%
# The fix is to add up the real places only, and to divide by their number.

masked = (tokens * mask).sum(dim=1) / lengths
columns = [column.tolist() for column in (lengths, truth, unmasked, masked)]
print_table(["length", "by itself", "unmasked", "masked"], zip(*columns, strict=True))

assert torch.equal(masked, truth)

# %%
# Padding does not stay zero
# --------------------------
# Above, multiplying by the mask changed nothing, since the padding was zero already.
# In a model it is not: an embedding or a bias turns those zeros into other numbers.
# Then dividing by the right length is no longer enough.

torch.manual_seed(0)
embed = torch.nn.Embedding(100, 1).requires_grad_(False)
features = embed(tokens).squeeze(-1)  # one number for each token
plots.grid(
    {"": features.round(decimals=2)},
    masks={"": mask},
    title="What is in the padded places after one layer?",
)

truth = torch.stack([embed(sequence).mean() for sequence in sequences])
assert not torch.allclose(features.sum(dim=1) / lengths, truth)
assert torch.allclose((features * mask).sum(dim=1) / lengths, truth)

# %%
# What to remember
# ----------------
# - Pad in ``collate_fn``, to the longest sample of the batch.
# - Return the lengths and a mask, and make the mask from the lengths.
# - Whatever mixes places (a mean, attention, a loss) needs the mask.
#
# Next, two dimensions: :doc:`/lessons/1_batches/40_padding_images`. For code to copy,
# see the :doc:`recipes </lessons/recipes/index>`.
#
# Exercises
# ---------
# 1. ``tokens != 0`` looks like a shorter way to the mask. For which samples is it
#    wrong?
# 2. Does sample 0's unmasked mean depend on ``batch_size``? Does its masked mean?
#
# Answers
# -------

# 1. For those that hold a real 0.
batch = pad_collate([{"tokens": torch.tensor([7, 0, 7]), "label": 0}])
assert batch["mask"].all() and not (batch["tokens"] != 0).all()

# 2. The unmasked mean does, because the padding depends on the rest of the batch.
unmasked_means, masked_means = set(), set()
for batch_size in (1, 2, 4):
    batch = next(iter(DataLoader(dataset, batch_size, collate_fn=pad_collate)))
    row = batch["tokens"][0].float()
    unmasked_means.add(row.mean().item())
    masked_means.add(row[batch["mask"][0]].mean().item())
assert len(unmasked_means) == 3 and len(masked_means) == 1

plots.show()
