"""
Token sequences with a mask and labels
======================================

For tagging and language modelling: each sample is ``{"tokens": ids, "labels": ids}``,
with one label for each token, as lists, arrays or tensors. Tokens are padded with
``pad_id``, and labels with -100, which ``cross_entropy`` ignores.
"""

import torch
from torch.nn.utils.rnn import pad_sequence


def as_ids(values):
    ids = torch.as_tensor(values)
    if ids.is_floating_point() and len(ids):  # an empty list comes out as float
        raise TypeError(f"Ids must be integers, not {ids.dtype}.")
    return ids.long()


def collate_tokens(samples, pad_id=0):
    tokens = [as_ids(sample["tokens"]) for sample in samples]
    labels = [as_ids(sample["labels"]) for sample in samples]
    lengths = [len(each) for each in tokens]
    if lengths != [len(each) for each in labels]:
        raise ValueError("Each sample needs as many labels as tokens.")
    return {
        "tokens": pad_sequence(tokens, batch_first=True, padding_value=pad_id),
        "mask": torch.arange(max(lengths)) < torch.tensor(lengths)[:, None],
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


# %%
# Samples in, batch out
# ---------------------
# The mask comes from the lengths, not from ``tokens != pad_id``, so the real token 0
# in the last sample is not mistaken for padding.

from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from loaderlab import plots
from loaderlab.collate import Collate, Pad

samples = [
    {"tokens": [11, 12], "labels": [0, 2]},
    {"tokens": [21, 22, 23, 24, 25], "labels": [1, 1, 0, 2, 0]},
    {"tokens": [31, 0, 33], "labels": [2, 0, 1]},
]
(batch,) = DataLoader(samples, batch_size=3, collate_fn=collate_tokens)
mask = batch["mask"]
plots.grid(
    {"samples": [sample["tokens"] for sample in samples], **batch},
    title="How are tokens and labels padded?",
    masks={"tokens": mask, "mask": mask, "labels": mask},
)

assert mask[2].tolist() == [True, True, True, False, False]

# %%
# The same result as one by one
# -----------------------------
# torch's Transformer layers want ``True`` on the *padding*, so they get ``~mask``. Then
# each real token has the output that it has alone, and the loss is the same too.

torch.manual_seed(0)
embed, classify = nn.Embedding(40, 8), nn.Linear(8, 3)
layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)

logits = classify(layer(embed(batch["tokens"]), src_key_padding_mask=~mask))
loss = cross_entropy(logits.transpose(1, 2), batch["labels"])

alone = torch.cat([classify(layer(embed(as_ids(s["tokens"])))) for s in samples])
loss_alone = cross_entropy(alone, torch.cat([as_ids(s["labels"]) for s in samples]))
print(f"loss of the batch {loss:.4f}, of the samples one by one {loss_alone:.4f}")

assert torch.allclose(logits[mask], alone, atol=1e-5)
assert torch.allclose(loss, loss_alone, atol=1e-5)

# %%
# The traps
# ---------
# Labels padded with 0 teach the model that padding is class 0. And ``pad_sequence``
# takes its dtype from the first sample, so one empty list there turns every label into
# a float. ``as_ids`` prevents that.

zero_padded = cross_entropy(logits.transpose(1, 2), batch["labels"].clamp(min=0))
floats = pad_sequence([torch.tensor([]), torch.tensor([1, 2])], batch_first=True)
print(f"loss with labels padded with 0: {zero_padded:.4f}")
print(f"dtype after an empty first sample: {floats.dtype}")

empty_first = collate_tokens([{"tokens": [], "labels": []}, *samples])
assert not torch.allclose(zero_padded, loss, atol=1e-3)
assert floats.dtype == torch.float32 and empty_first["labels"].dtype == torch.int64

# %%
# With ``Collate``
# ----------------

padded = Collate({"tokens": Pad(), "labels": Pad(value=-100)})(samples)

assert torch.equal(padded["tokens"].mask, mask)
assert torch.equal(padded["labels"].data, batch["labels"])

plots.show()
