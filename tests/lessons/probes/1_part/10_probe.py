"""
A probe
=======

Everything that a lesson may define inline and hand to a worker.
"""

# %%
import functools
import multiprocessing
import os
from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

import loaderlab

loaderlab.setup()
assert multiprocessing.get_start_method() == os.environ["LOADERLAB_START_METHOD"]
OFFSET, WORKER = 0, None


@functools.lru_cache
def shifted(index):
    return index + OFFSET


class Base(Dataset):
    def __init__(self, seen):
        self.seen = seen

    @functools.cached_property
    def size(self):
        return len(self.seen)


class Inline(Base):
    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.seen[index] = True
        assert isinstance(get_worker_info().dataset, Inline)
        return shifted(index)


@dataclass
class Batch:
    values: torch.Tensor
    worker: int


def collate(samples):
    return Batch(torch.tensor(samples), WORKER)


def init(worker):
    global WORKER
    WORKER = worker + 7


# %%
# A later cell changes a global.

OFFSET = 100
seen, batches = torch.zeros(4, dtype=torch.bool).share_memory_(), []
loader = DataLoader(Inline(seen), 2, num_workers=1, collate_fn=collate, worker_init_fn=init)
run = loaderlab.trace(loader, step=batches.append)

assert [type(batch) for batch in batches] == [Batch, Batch]
assert [batch.values.tolist() for batch in batches] == [[100, 101], [102, 103]]
assert [batch.worker for batch in batches] == [7, 7]
assert batches[0].values.is_shared() and seen.all()
assert run.batches[0].pid != os.getpid()
