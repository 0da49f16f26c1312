"""
Source and target pairs
=======================

For translation and summaries: each sample is a pair ``(source ids, target ids)``. The
two sides are padded apart, each to a multiple of 8. That leaves few distinct shapes,
and sizes that a GPU's matrix units are built for.
"""

import math

import torch


def as_ids(values):
    ids = torch.as_tensor(values)
    if ids.is_floating_point() and len(ids):  # an empty list comes out as float
        raise TypeError(f"Ids must be integers, not {ids.dtype}.")
    return ids.long()


def collate_pairs(samples, pad_id=0, multiple=8):
    batch = {}
    for side, name in enumerate(["source", "target"]):
        rows = [as_ids(sample[side]) for sample in samples]
        lengths = torch.tensor([len(row) for row in rows])
        width = math.ceil(int(lengths.max()) / multiple) * multiple
        mask = torch.arange(width) < lengths[:, None]
        batch[name] = torch.full(mask.shape, pad_id)
        batch[name][mask] = torch.cat(rows)
        batch[f"{name}_mask"] = mask
    return batch


# %%
# Samples in, batch out
# ---------------------
# Each side gets its own width, so short targets do not pay for long sources.

from torch import nn
from torch.utils.data import DataLoader

from loaderlab import plots
from loaderlab.collate import Collate, Pad

samples = [
    ([1, 2, 3], [11, 12]),
    ([1, 2, 3, 4, 5, 6, 7, 8, 9], [21, 22, 23]),
    ([1, 2, 3, 4, 5], [31, 32, 33, 34]),
]
(batch,) = DataLoader(samples, batch_size=3, collate_fn=collate_pairs)
sources, targets = zip(*samples, strict=True)
plots.grid({"sources": sources, "targets": targets}, title="What goes in?")
plots.grid(
    {"source": batch["source"], "target": batch["target"]},
    title="What comes out?",
    masks={"source": batch["source_mask"], "target": batch["target_mask"]},
)

assert batch["source"].shape == (3, 16) and batch["target"].shape == (3, 8)

# %%
# The same result as one by one
# -----------------------------
# The source mask is needed twice: in the encoder, and again where the decoder looks at
# the encoder's output, which torch calls the *memory*. The target needs only its causal
# mask here, because its padding comes after every real token.

torch.manual_seed(0)
embed = nn.Embedding(40, 8)
model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True)


def run(source, target, **masks):
    causal = nn.Transformer.generate_square_subsequent_mask(target.shape[-1])
    return model(embed(source), embed(target), tgt_mask=causal, **masks)


source, target, padding = batch["source"], batch["target"], ~batch["source_mask"]
masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
both = run(source, target, **masks)
alone = torch.cat([run(as_ids(s), as_ids(t)) for s, t in samples])

assert torch.allclose(both[batch["target_mask"]], alone, atol=1e-5)

# %%
# The trap
# --------
# Leave out ``memory_key_padding_mask`` and nothing fails, but the decoder attends to
# the source's padding.

once = run(source, target, src_key_padding_mask=padding)
error = (once[batch["target_mask"]] - alone).abs().max()
print(f"largest error with the source mask in the encoder only: {error:.2f}")

assert error > 0.01

# %%
# With ``Collate``
# ----------------

source, target = Collate({0: Pad(multiple=8), 1: Pad(multiple=8)})(samples)

assert torch.equal(source.data, batch["source"])
assert torch.equal(target.mask, batch["target_mask"])

plots.show()
