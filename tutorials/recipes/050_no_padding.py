"""
No padding: joined sequences
============================

When lengths differ widely, most of a padded batch is padding. Join the samples end to
end instead, and keep a note of where each begins. Each sample is a list, array or
tensor: token ids, or ``[steps, features]``.
"""

import torch


def collate_joined(samples):
    rows = [torch.as_tensor(sample) for sample in samples]
    lengths = torch.tensor([len(row) for row in rows])
    offsets = torch.cat([torch.tensor([0]), lengths.cumsum(0)])
    owners = torch.repeat_interleave(lengths)  # the sample that each token belongs to
    # An empty list comes out as float, and would turn the whole batch into floats.
    filled = [row for row in rows if len(row)]
    nothing = rows[0].long() if rows[0].ndim == 1 else rows[0]
    return {
        "tokens": torch.cat(filled) if filled else nothing,
        "offsets": offsets,
        "positions": torch.arange(len(owners)) - offsets[owners],
        "owners": owners,
    }


# %%
# Samples in, batch out
# ---------------------
# Sample ``i`` is ``tokens[offsets[i]:offsets[i + 1]]``. For each token, ``owners`` says
# which sample it came from, and ``positions`` where it stood in that sample.

from torch import nn
from torch.utils.data import DataLoader

from loaderlab import plots
from loaderlab.collate import Collate, Concat

samples = [[11, 12], [21, 22, 23, 24, 25], [31]]
(batch,) = DataLoader(samples, batch_size=3, collate_fn=collate_joined)
tokens, offsets, positions, owners = batch.values()
plots.grid(
    {
        "samples": samples,
        "0: tokens   1: positions   2: owners": [tokens, positions, owners],
    },
    title="What does a joined batch hold?",
)
print("offsets:", offsets.tolist())

assert tokens[offsets[1] : offsets[2]].tolist() == samples[1]

# %%
# The same result as one by one
# -----------------------------
# ``EmbeddingBag`` takes the offsets as they are. A Transformer layer needs a mask that
# keeps each token within its own sample. That mask is square in the number of tokens,
# so for long batches use an attention kernel that takes offsets.

torch.manual_seed(0)
bag = nn.EmbeddingBag(40, 8, include_last_offset=True)
means = torch.stack([bag.weight[sample].mean(dim=0) for sample in samples])

embed, place = nn.Embedding(40, 8), nn.Embedding(16, 8)
layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
inputs = embed(tokens) + place(positions)
together = layer(inputs, src_mask=owners[:, None] != owners)
alone = torch.cat([layer(embed.weight[s] + place.weight[: len(s)]) for s in samples])

assert torch.allclose(bag(tokens, offsets), means, atol=1e-5)
assert torch.allclose(together, alone, atol=1e-5)

# %%
# The trap
# --------
# Without that mask the layer sees one long sequence, and the samples read each other.

error = (layer(inputs) - alone).abs().max()
print(f"largest error without the mask: {error:.2f}")

assert error > 0.01

# %%
# With ``Collate``
# ----------------

joined = Collate(Concat())(samples)

assert torch.equal(joined.data, tokens) and torch.equal(joined.offsets, offsets)
assert torch.equal(joined.positions, positions)

plots.show()
