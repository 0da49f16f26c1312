"""
Skipping samples that failed to load
====================================

One broken file need not end a run. Let ``__getitem__`` return ``None`` for it, and
leave it out when collating. If a whole batch fails, the batch is ``None``, and your
loop moves on to the next.
"""

from torch.utils.data import default_collate


def collate_skipping(samples, collate=default_collate):
    """Collate what loaded. In the loop, write ``if batch is None: continue``."""
    loaded = [sample for sample in samples if sample is not None]
    return collate(loaded) if loaded else None


# %%
# Samples in, batch out
# ---------------------
# Catch only the error that a broken file raises, so that a bug in your own code still
# stops the run. Count what was skipped: it is data that the model never sees.

import torch
from torch.utils.data import DataLoader

from loaderlab import plots
from loaderlab.collate import Collate
from loaderlab.lesson import expect_error
from loaderlab.toy import ToyDataset

BROKEN = {1, 3, 4, 5}


class SomeBroken(ToyDataset):
    def read(self, index):
        if index in BROKEN:
            raise OSError(f"file {index} is truncated")
        return super().__getitem__(index)

    def __getitem__(self, index):
        try:
            return self.read(index)
        except OSError:
            return None


dataset = SomeBroken(9)
loader = DataLoader(dataset, batch_size=3, collate_fn=collate_skipping)
seen = []
for batch in loader:
    if batch is None:
        continue
    seen.append(batch["index"].tolist())

print(f"skipped {len(dataset) - sum(map(len, seen))} of {len(dataset)} samples")
plots.indices(
    {"asked for": list(loader.batch_sampler), "received": seen},
    color_by=lambda index: "broken" if index in BROKEN else "readable",
    title="Which samples reach the loop?",
)

assert seen == [[0, 2], [6, 7, 8]]

# %%
# The trap
# --------
# The usual one-line filter works until every sample of a batch fails, which with
# shuffling may first happen hours into a run.


def filter_only(samples):
    return default_collate([sample for sample in samples if sample is not None])


with expect_error(IndexError):
    list(DataLoader(dataset, batch_size=3, collate_fn=filter_only))

assert collate_skipping([None, None]) is None

# %%
# .. warning::
#
#    With several ranks, one that skips a step leaves the others waiting for it: see
#    :doc:`/lessons/3_order/50_streams_over_ranks`. There, let ``__getitem__`` return
#    another sample in place of the broken one.
#
# With ``Collate``
# ----------------

batches = list(DataLoader(dataset, batch_size=3, collate_fn=Collate(drop_none=True)))

assert batches[1] is None and torch.equal(batches[0]["index"], torch.tensor([0, 2]))

plots.show()
