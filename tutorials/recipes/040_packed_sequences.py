"""
Packed sequences for an RNN
===========================

Given a ``PackedSequence``, an LSTM or a GRU stops each sequence at its true end. Each
sample is a pair ``(sequence, label)``, where the sequence is token ids or a
``[steps, features]`` tensor. The labels stay in step with the results.
"""

from functools import reduce

import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate


def collate_packed(samples):
    sequences = [torch.as_tensor(sequence) for sequence, _ in samples]
    if empty := [i for i, sequence in enumerate(sequences) if len(sequence) == 0]:
        raise ValueError(
            f"Samples {empty} of this batch are empty, and torch cannot pack an empty "
            "sequence. Filter them out, or give every sequence a start token."
        )
    # Left alone, pack_sequence would convert them all to the dtype of the first.
    dtype = reduce(torch.promote_types, [sequence.dtype for sequence in sequences])
    packed = pack_sequence([each.to(dtype) for each in sequences], enforce_sorted=False)
    return packed, default_collate([label for _, label in samples])


# %%
# Samples in, batch out
# ---------------------
# Packing stores step 0 of every sequence, longest sequence first, then step 1 of those
# that have one, and so on. It holds no padding.

from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader

from loaderlab import plots
from loaderlab.collate import Collate, Pad
from loaderlab.lesson import expect_error

samples = [([11, 12], 0), ([21, 22, 23, 24], 1), ([31, 32, 33], 2)]
((packed, labels),) = DataLoader(samples, batch_size=3, collate_fn=collate_packed)
plots.grid(
    {
        "samples": [sequence for sequence, _ in samples],
        "packed.data, one row a step": packed.data.split(packed.batch_sizes.tolist()),
    },
    title="In which order does packing store the tokens?",
)

assert packed.data.tolist() == [21, 31, 11, 22, 32, 12, 23, 33, 24]

# %%
# The same result as one by one
# -----------------------------
# With ``enforce_sorted=False`` the packed sequence remembers how it was sorted, and the
# LSTM puts its final states back in the order of the samples. So the labels need no
# sorting. An embedding takes no packed sequence: apply it to ``packed.data``.

torch.manual_seed(0)
embed, lstm = nn.Embedding(40, 8), nn.LSTM(8, 4, batch_first=True)


def final_state(inputs):
    _, (hidden, _) = lstm(inputs)
    return hidden[-1]


states = final_state(packed._replace(data=embed(packed.data)))
alone = torch.stack([final_state(embed(torch.tensor(each))) for each, _ in samples])

assert torch.allclose(states, alone, atol=1e-5)
assert labels.tolist() == [0, 1, 2]

# %%
# The traps
# ---------
# Given a plain padded batch, the LSTM runs on through the padding, and only the longest
# sequence ends in the right state. An empty sequence has no last step at all, so the
# recipe refuses it and says which sample it was.

padded, _ = Collate({0: Pad()})(samples)
right = torch.isclose(final_state(embed(padded.data)), alone, atol=1e-5).all(dim=1)
print("right without packing:", right.tolist())

with expect_error(ValueError):
    collate_packed([*samples, ([], 0)])

assert right.tolist() == [False, True, False]

# %%
# With ``Collate``
# ----------------
# Pad in the loader, as in the last cell, and pack in the model.

later = pack_padded_sequence(
    embed(padded.data), padded.lengths, batch_first=True, enforce_sorted=False
)

assert torch.allclose(final_state(later), alone, atol=1e-5)

plots.show()
