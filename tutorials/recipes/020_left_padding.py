"""
Left padding for generation
===========================

A language model continues each row from its last column, so prompts are padded on the
left. Each sample is a list, array or tensor of token ids. The position ids make every
prompt start at position 0, however much padding stands before it.
"""

import torch


def as_ids(values):
    ids = torch.as_tensor(values)
    if ids.is_floating_point() and len(ids):  # an empty list comes out as float
        raise TypeError(f"Ids must be integers, not {ids.dtype}.")
    return ids.long()


def collate_prompts(samples, pad_id=0):
    prompts = [as_ids(sample) for sample in samples]
    lengths = torch.tensor([len(prompt) for prompt in prompts])
    width = int(lengths.max())
    positions = torch.arange(width) - (width - lengths[:, None])
    mask = positions >= 0
    tokens = torch.full(mask.shape, pad_id)
    tokens[mask] = torch.cat(prompts)
    return {"tokens": tokens, "mask": mask, "positions": positions.clamp(min=0)}


# %%
# Samples in, batch out
# ---------------------

from torch import nn
from torch.utils.data import DataLoader

from loaderlab import plots
from loaderlab.collate import Collate, Pad

samples = [[11, 12], [21, 22, 23, 24, 25], [31, 32, 33]]
(batch,) = DataLoader(samples, batch_size=3, collate_fn=collate_prompts)
plots.grid(
    {"samples": samples, **batch},
    title="Where does left padding put each prompt?",
    masks=dict.fromkeys(batch, batch["mask"]),
)

assert batch["tokens"][:, -1].tolist() == [prompt[-1] for prompt in samples]

# %%
# The same result as one by one
# -----------------------------
# In this small decoder a token sees the real tokens before it, and itself. Without
# "itself", a padded position would see nothing at all, and a softmax over nothing is
# not defined. The last column predicts the next token, as it does for a prompt alone.

torch.manual_seed(0)
embed, place = nn.Embedding(40, 8), nn.Embedding(16, 8)
layer = nn.TransformerEncoderLayer(8, 1, 16, dropout=0.0, batch_first=True)


def last_column(tokens, mask, positions):
    itself = torch.eye(tokens.shape[1], dtype=torch.bool)
    sees = (mask[:, None, :] | itself).tril()
    return layer(embed(tokens) + place(positions), src_mask=~sees)[:, -1]


alone = torch.cat([last_column(**collate_prompts([prompt])) for prompt in samples])

assert torch.allclose(last_column(**batch), alone, atol=1e-5)

# %%
# The trap
# --------
# A model that is given no position ids numbers the columns from 0. With learned
# positions, as here, a prompt's output then depends on the longest prompt in its batch.
# Only that longest prompt comes out right.

columns = torch.arange(batch["tokens"].shape[1])
shifted = last_column(batch["tokens"], batch["mask"], columns)
right = torch.isclose(shifted, alone, atol=1e-5).all(dim=1).tolist()
print("right without position ids:", right)

assert right == [False, True, False]

# %%
# With ``Collate``
# ----------------

tokens, mask, lengths = Collate(Pad(side="left"))(samples)
positions = (mask.cumsum(dim=1) - 1).clamp(min=0)

assert torch.equal(tokens, batch["tokens"])
assert torch.equal(positions, batch["positions"])

plots.show()
