"""
Several ranks: who gets which samples with ``DistributedSampler``?
==================================================================

To train on several GPUs you run one copy of your program for each. Each copy is a
*rank*, with a loader of its own, and the loaders know nothing of each other.
``DistributedSampler`` divides the indices among them. It needs a call to ``set_epoch``
in each epoch, and it repeats samples, which is harmless in training and wrong in a score.
"""

# %%
# A loader does not divide the data
# ---------------------------------
# The ranks find each other and form a *process group*, in which each has a number.
# :func:`~loaderlab.ranks.run_ranks` starts two real processes, has each call
# ``init_process_group`` and then your function, and returns their results by rank. They
# use gloo, torch's backend for the CPU, and open no port to the outside.
#
# With a plain loader, both ranks do all the work. With ``DistributedSampler``, which
# asks the process group for the rank and the number of ranks, each does half.

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import loaderlab
from loaderlab import plots
from loaderlab.lesson import print_table
from loaderlab.ranks import run_ranks
from loaderlab.toy import ToyDataset

loaderlab.setup()
dataset = ToyDataset(12)


def one_epoch(loader):
    return [batch["index"].tolist() for batch in loader]


def flat(batches):
    return [index for batch in batches for index in batch]


def load_both_ways():
    plain = DataLoader(dataset, batch_size=3)
    divided = DataLoader(dataset, batch_size=3, sampler=DistributedSampler(dataset))
    return one_epoch(plain), one_epoch(divided)


plain, divided = zip(*run_ranks(load_both_ways), strict=True)
plots.indices(
    {f"plain, rank {rank}": plain[rank] for rank in (0, 1)}
    | {f"DistributedSampler, rank {rank}": divided[rank] for rank in (0, 1)},
    title="Which samples does each rank load?",
)

assert flat(plain[0]) == flat(plain[1]) == list(range(12))
assert sorted(flat(divided[0]) + flat(divided[1])) == list(range(12))

# %%
# ``batch_size`` counts on each rank, so one training step now covers six samples. Leave
# ``shuffle`` out of the loader: the sampler shuffles by default.
#
# The ranks agree without talking
# -------------------------------
# In ``DistributedSampler.__iter__``, every rank shuffles *all* the indices with the same
# seed, ``seed + epoch``, and then keeps every second one, starting at its own rank. No
# message is sent, so two lines in this process predict what the ranks did.

order = torch.randperm(12, generator=torch.Generator().manual_seed(0 + 0)).tolist()
shares = [order[rank::2] for rank in (0, 1)]
print(f"all:    {order}\nrank 0: {shares[0]}\nrank 1: {shares[1]}")

assert shares == [flat(divided[0]), flat(divided[1])]

# %%
# A mistake: forgetting ``set_epoch``
# -----------------------------------
# The sampler does not count epochs. Unless you tell it, ``epoch`` stays 0: every epoch
# has the same batches, and a rank never sees the other half of the data. Nothing warns
# you. The fix is one line, *before* the loop over the loader.


def three_epochs(call_set_epoch):
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=3, sampler=sampler)
    epochs = []
    for epoch in range(3):
        if call_set_epoch:
            sampler.set_epoch(epoch)
        epochs.append(one_epoch(loader))
    return epochs


def without_and_with():
    return three_epochs(False), three_epochs(True)


forgot, told = zip(*run_ranks(without_and_with), strict=True)
plots.indices(
    {f"forgotten, epoch {epoch}": forgot[0][epoch] for epoch in range(3)}
    | {f"set_epoch({epoch})": told[0][epoch] for epoch in range(3)},
    title="What does rank 0 load in three epochs?",
)

assert forgot[0][0] == forgot[0][1] == forgot[0][2]
assert told[0][0] != told[0][1] != told[0][2]
assert all(sorted(flat(a + b)) == list(range(12)) for a, b in zip(*told, strict=True))

# %%
# Workers' seeds ignore the rank
# ------------------------------
# The sampler's seed must be the same on all ranks, but the seed for augmentation should
# not. Workers get theirs from torch's random state in their own rank, so after the same
# ``torch.manual_seed`` everywhere, all ranks flip and crop alike. Add the rank to it.


class Augmented(ToyDataset):
    def __getitem__(self, index):
        return torch.randint(100, ())


def draws():
    batches = []
    for seed in (0, 0 + dist.get_rank()):
        torch.manual_seed(seed)
        batches += DataLoader(Augmented(4), batch_size=4, num_workers=1)
    return [batch.tolist() for batch in batches]


one_seed, own_seeds = zip(*run_ranks(draws), strict=True)
print_table(["seed", "rank 0", "rank 1"], [["0", *one_seed], ["0 + rank", *own_seeds]])

assert one_seed[0] == one_seed[1]
assert own_seeds[0] != own_seeds[1]

# %%
# A mistake: scoring with ``DistributedSampler``
# ----------------------------------------------
# In training, the ranks average their gradients at every step, so all must take the same
# number of steps. When the samples do not divide evenly, the sampler pads the list by
# repeating its first indices. With its ``drop_last=True`` it cuts off the last ones.
#
# Here are seven validation samples, and a model that always answers 0. Each rank counts
# its right answers and its samples, and ``all_reduce`` adds the counts up over the ranks.
# The third sampler, :class:`~loaderlab.samplers.DistributedEvalSampler`, is the fix: it
# lets one rank have a sample fewer.

from loaderlab.samplers import DistributedEvalSampler

validation = ToyDataset(7)


def accuracy(sampler):
    loader = DataLoader(validation, batch_size=2, sampler=sampler)
    counts = torch.zeros(2, dtype=torch.int64)
    for batch in loader:
        right = batch["label"] == 0
        counts += torch.tensor([right.sum(), len(right)])
    dist.all_reduce(counts)  # After the loop: the ranks' steps may differ in number.
    return counts.tolist(), one_epoch(loader)


def score_three_ways():
    samplers = {
        "padded": DistributedSampler(validation, shuffle=False),
        "drop_last": DistributedSampler(validation, shuffle=False, drop_last=True),
        "DistributedEvalSampler": DistributedEvalSampler(validation),
    }
    return {name: accuracy(sampler) for name, sampler in samplers.items()}


ranks = run_ranks(score_three_ways)
scores = {name: counts for name, (counts, _) in ranks[0].items()}
scores["one process"] = [sum(sample["label"] == 0 for sample in validation), 7]
print_table(
    ["sampler", "right", "scored", "accuracy"],
    [[name, right, n, f"{right / n:.0%}"] for name, (right, n) in scores.items()],
)
plots.indices(
    {f"{name}, rank {r}": ranks[r][name][1] for name in ranks[0] for r in (0, 1)},
    title="Which of seven samples does each sampler score?",
    color_by=lambda i: "right" if validation[i]["label"] == 0 else "wrong",
)

assert scores["padded"] == [4, 8]  # Sample 0 counts twice.
assert scores["drop_last"] == [2, 6]  # Sample 6 is left out.
assert scores["DistributedEvalSampler"] == scores["one process"] == [3, 7]

# %%
# Fewer samples are repeated than there are ranks, so the error is small on a large set.
# But it makes the score depend on the number of GPUs.
#
# Uneven shares are safe only while no rank waits for another inside the loop. Evaluate
# with ``model.module``, the model inside ``DistributedDataParallel``, since the wrapper
# may exchange buffers in its forward pass. The
# :doc:`next lesson </lessons/3_order/50_streams_over_ranks>` shows what goes wrong.
#
# With ``torchrun``, and on several machines
# ------------------------------------------
# In a project, ``torchrun`` starts the ranks and tells each its number through
# environment variables. Your script calls ``dist.init_process_group()`` before it builds
# the sampler. This lesson's script runs that way unchanged, and prints once for each
# rank, because ``run_ranks`` then uses the processes that it finds:
#
# .. code-block:: console
#
#    $ torchrun --standalone --nproc-per-node 2 40_ranks.py
#
# .. warning::
#
#    The launcher listens on every network interface, whatever address you give it, and
#    asks for no password. Run it on a network that you trust.
#
# On several machines, the loader's code stays the same. These things change:
#
# - Each machine runs ``torchrun``, with ``--nnodes``, its own ``--node-rank``, and the
#   ``--master-addr`` of the first in place of ``--standalone``. GPUs use the ``nccl``
#   backend.
# - The sampler needs the rank among all machines, ``dist.get_rank()``, which is its
#   default. ``LOCAL_RANK`` starts from 0 on each machine and is for choosing the GPU.
# - Every machine must list the same samples in the same order. Sort file names: the
#   order of ``os.listdir`` depends on the file system.
# - ``num_workers`` counts on each rank. A machine's cores and memory are shared by the
#   workers of all its ranks.
#
# What to remember
# ----------------
# - Each rank has its own loader; only the sampler divides the data.
# - Call ``sampler.set_epoch(epoch)`` before each epoch.
# - Score with ``DistributedEvalSampler``, and add up counts after the loop.
#
# Next: :doc:`/lessons/3_order/50_streams_over_ranks`.
#
# Exercises
# ---------
# Given ``num_replicas`` and ``rank``, a sampler needs no process group, so you can try
# both of these in one process.
#
# 1. To make the ranks "more random", someone passes ``seed=rank`` to the sampler. Do the
#    two ranks still cover the dataset?
# 2. Ten validation samples are scored on eight ranks with ``DistributedSampler``. How
#    many of them count twice?

# %%
# Answers
# -------
# 1. No. The ranks now take their halves from different orders, so some samples are
#    loaded twice and others never. The sampler's seed must be the same everywhere.
# 2. Six: each rank needs two samples, which makes sixteen.

seeded = flat(DistributedSampler(dataset, 2, rank, seed=rank) for rank in (0, 1))
scored = flat(DistributedSampler(range(10), 8, rank) for rank in range(8))
print("never loaded:", sorted(set(range(12)) - set(seeded)))

assert len(set(seeded)) < len(seeded) == 12
assert sum(scored.count(index) == 2 for index in range(10)) == 6

plots.show()
