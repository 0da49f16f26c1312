"""
How do I divide the data among several GPUs? ``DistributedSampler``
===================================================================

For distributed training (DDP), you run one copy of your program for each GPU. Each copy
is called a *rank* and has its own loader. ``DistributedSampler`` gives each rank a
different part of the indices. You must call its ``set_epoch`` before each epoch, and you
should not use it for validation, because it can repeat samples.

**Before you start:** :doc:`/lessons/3_order/10_sampler` and
:doc:`/lessons/3_order/20_generator`. You need no GPU.

**Time:** about 15 minutes.
"""

# %%
# A loader does not divide the data by itself
# -------------------------------------------
# The :term:`ranks <rank>` connect to each other and form a :term:`process group`, in which they
# are numbered from 0. The helper :func:`~loaderlab.ranks.run_ranks` starts two real ranks on
# your CPU. It calls your function in both, and returns a list of the two results.
#
# With a plain loader, both ranks load all samples. With ``DistributedSampler``, each loads half.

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


def flatten(batches):
    return [index for batch in batches for index in batch]


def load_both_ways():
    plain = DataLoader(dataset, batch_size=3)
    divided = DataLoader(dataset, batch_size=3, sampler=DistributedSampler(dataset))
    return one_epoch(plain), one_epoch(divided)


(plain_0, divided_0), (plain_1, divided_1) = run_ranks(load_both_ways)
plots.indices(
    {
        "plain, rank 0": plain_0,
        "plain, rank 1": plain_1,
        "DistributedSampler, rank 0": divided_0,
        "DistributedSampler, rank 1": divided_1,
    },
    title="Which samples does each rank load?",
)

assert flatten(plain_0) == flatten(plain_1) == list(range(len(dataset)))
assert sorted(flatten(divided_0 + divided_1)) == list(range(len(dataset)))

# %%
# ``batch_size`` applies to each rank, so one training step now uses six samples. Do not pass
# ``shuffle=True`` to the loader. The sampler shuffles by default.
#
# How do the ranks agree on their shares?
# ---------------------------------------
# They send no messages for this. In ``DistributedSampler.__iter__``, every rank shuffles *all*
# indices with the same seed, which is ``seed + epoch``. Then each of our two ranks keeps every
# second index, starting at its own number. We can repeat that by hand.

seed, epoch = 0, 0
generator = torch.Generator().manual_seed(seed + epoch)
order = torch.randperm(len(dataset), generator=generator).tolist()
print(f"all:    {order}\nrank 0: {order[0::2]}\nrank 1: {order[1::2]}")

assert [order[0::2], order[1::2]] == [flatten(divided_0), flatten(divided_1)]

# %%
# So the sampler's ``seed`` must be the same on all ranks. With different seeds, the ranks take
# their shares from different orders. If you pass ``num_replicas`` (the number of ranks) and
# ``rank``, the sampler needs no process group, so we can try this in one process.

loaded = flatten(
    DistributedSampler(dataset, num_replicas=2, rank=rank, seed=rank) for rank in (0, 1)
)
print("with seed=rank, never loaded:", sorted(set(range(len(dataset))) - set(loaded)))

assert len(set(loaded)) < len(dataset), "With different seeds, some samples are missed."

# %%
# Mistake 1: forgetting ``set_epoch``
# -----------------------------------
# The sampler does not count the epochs. If you do not tell it, its ``epoch`` stays 0. Then every
# epoch has the same batches in the same order, and there is no warning. The fix is to call
# ``sampler.set_epoch(epoch)`` *before* the loop over the loader.


def three_epochs_of_rank_0(call_set_epoch):
    sampler = DistributedSampler(dataset, num_replicas=2, rank=0)
    loader = DataLoader(dataset, batch_size=3, sampler=sampler)
    epochs = []
    for epoch in range(3):
        if call_set_epoch:
            sampler.set_epoch(epoch)
        epochs.append(one_epoch(loader))
    return epochs


wrong, right = three_epochs_of_rank_0(False), three_epochs_of_rank_0(True)
plots.indices(
    {f"no set_epoch, epoch {epoch}": wrong[epoch] for epoch in range(3)}
    | {f"set_epoch({epoch})": right[epoch] for epoch in range(3)},
    title="What does rank 0 load in three epochs?",
)

assert wrong[0] == wrong[1] == wrong[2]
assert right[0] != right[1] != right[2]

# %%
# When the :doc:`checker </checking>` watches your loop, it reports this as ``same-order``.
#
# Mistake 2: the same augmentation on all ranks
# ---------------------------------------------
# The seed for *augmentation* should differ between ranks, and PyTorch does not do this
# for you. Workers get their seeds from the loader's ``generator``. They use the global
# generator only if the loader has none. So it is not enough to add the rank to
# ``torch.manual_seed`` when the loader has a generator.


class Augmented(ToyDataset):
    def __getitem__(self, index):
        return torch.randint(100, ())  # Stands for a random crop or flip.


def first_batch(global_seed, generator_seed):
    torch.manual_seed(global_seed)
    generator = torch.Generator().manual_seed(generator_seed)
    loader = DataLoader(Augmented(4), batch_size=4, num_workers=1, generator=generator)
    return next(iter(loader)).tolist()


def try_seeds():
    rank = dist.get_rank()
    return {
        "neither seed": first_batch(0, 0),
        "manual_seed only": first_batch(0 + rank, 0),
        "both seeds": first_batch(0 + rank, 0 + rank),
    }


rank_0, rank_1 = run_ranks(try_seeds, timeout=600)
print_table(
    ["rank added to", "rank 0", "rank 1"],
    [[name, rank_0[name], rank_1[name]] for name in rank_0],
)

assert rank_0["neither seed"] == rank_1["neither seed"]
assert rank_0["manual_seed only"] == rank_1["manual_seed only"]
assert rank_0["both seeds"] != rank_1["both seeds"]

# %%
# Add the rank to both seeds, because augmentation without workers uses the global generator.
# Do *not* add it to the seed of the sampler, or to the seed of your train and validation split.
#
# Mistake 3: validating with ``DistributedSampler``
# -------------------------------------------------
# In training, the ranks average their gradients at every step, so all must take the same number
# of steps. If the samples cannot be divided evenly, the sampler repeats a few of them. With its
# ``drop_last=True``, it leaves a few out. Both do little harm in training, but they make a
# validation score wrong.
#
# The fix is the course's :class:`~loaderlab.samplers.DistributedEvalSampler`, which allows the
# shares to differ by one sample. Below, a model that always answers 0 is scored on seven samples.
# Each rank counts its correct answers and its samples, and ``all_reduce`` adds up the counts of
# all ranks.

from loaderlab.samplers import DistributedEvalSampler

validation = ToyDataset(7)


def evaluate(sampler):
    counts = torch.tensor([0, 0])
    for batch in DataLoader(validation, batch_size=2, sampler=sampler):
        correct = batch["label"] == 0
        counts += torch.tensor([correct.sum(), len(correct)])
    # After the loop, because the ranks' step counts can differ.
    dist.all_reduce(counts)
    return {"counts": counts.tolist(), "indices": list(sampler)}


def try_samplers():
    samplers = {
        "DistributedSampler": DistributedSampler(validation, shuffle=False),
        "with drop_last": DistributedSampler(validation, shuffle=False, drop_last=True),
        "DistributedEvalSampler": DistributedEvalSampler(validation),
    }
    return {name: evaluate(sampler) for name, sampler in samplers.items()}


ranks = run_ranks(try_samplers)

# %%

# Folded: print the scores, and draw which samples each rank scored
scores = {name: result["counts"] for name, result in ranks[0].items()}
scores["one process"] = [sum(s["label"] == 0 for s in validation), len(validation)]
print_table(
    ["sampler", "correct", "scored", "accuracy"],
    [[name, k, n, f"{k / max(n, 1):.0%}"] for name, (k, n) in scores.items()],
)
plots.indices(
    {
        f"{name}, rank {rank}": [ranks[rank][name]["indices"]]
        for name in ranks[0]
        for rank in (0, 1)
    },
    title="Which validation samples does each rank score?",
    color_by=lambda index: "wrong" if validation[index]["label"] else "correct",
)

assert scores["DistributedSampler"] == [4, 8], "Sample 0 is counted twice."
assert scores["with drop_last"] == [2, 6], "Sample 6 is left out."
assert scores["DistributedEvalSampler"] == scores["one process"] == [3, 7]

# %%
# ``DistributedSampler`` counts sample 0 twice, and with ``drop_last`` it leaves out sample 6.
# On a large dataset the error is small, but your score depends on the number of GPUs. The
# checker reports repeated samples in validation as ``padded-evaluation``.
#
# Unequal shares are safe only if no rank waits for another inside the loop. So evaluate with
# ``model.module``, the model inside ``DistributedDataParallel``. The wrapper itself may exchange
# data with the other ranks in its forward pass.
#
# Optional: ``torchrun`` and several machines
# -------------------------------------------
# In a real project, ``torchrun`` starts the ranks, and your script calls
# ``dist.init_process_group()`` before it creates the sampler. You can also run this lesson's
# script in that way. It then prints everything once for each rank.
#
# .. code-block:: console
#
#    $ torchrun --standalone --nproc-per-node 2 40_ranks.py
#
# .. warning::
#
#    ``torchrun`` listens on every network interface, whatever address you give it, and asks for
#    no password. Use it only on a network that you trust. ``run_ranks`` alone opens no port to
#    other machines.
#
# On several machines, the code for the loader stays the same. Take care of these points:
#
# - Run ``torchrun`` on each machine. Replace ``--standalone`` with ``--nnodes``, the machine's
#   ``--node-rank``, and the ``--master-addr`` of the first machine. Use the ``nccl`` backend for
#   GPUs, and ``gloo`` for CPUs.
# - The sampler needs ``dist.get_rank()``, which is its default. Do not pass ``LOCAL_RANK``. That
#   number starts from 0 on each machine, and is only for choosing the GPU.
# - Every machine must list the samples in the same order. Sort the file names, because the order
#   of ``os.listdir`` depends on the file system.
# - Each rank starts its own ``num_workers`` workers. All ranks on a machine share its cores and
#   its memory.
#
# What to remember
# ----------------
# - Use ``DistributedSampler`` for training, and call ``set_epoch`` before each epoch.
# - Give the sampler the same seed on all ranks, but add the rank to the augmentation seeds.
# - Validate with ``DistributedEvalSampler``, and add up the counts after the loop.
#
# A training library does some of this for you: see :doc:`/lessons/3_order/55_frameworks`.
#
# Next lesson: :doc:`/lessons/3_order/50_streams_over_ranks`.
#
# Exercises
# ---------
# Exercise 1: predict the repeats
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# You score 10 validation samples on 8 ranks with ``DistributedSampler``. How many of the 10
# samples are counted twice?

from loaderlab.lesson import check_answer

prediction = ...  # Replace the dots with a number.
check_answer("ranks.counted_twice", prediction)

# %%
# .. solution:: ranks.counted_twice
#
# Exercise 2: a training loader for one rank
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# Complete ``train_loader``. Together, the ranks must load every sample, in a random order that
# follows ``seed``. Give the loader a generator, so that its workers would get other seeds than
# the workers of other ranks. There is no process group, so pass the rank to the sampler.


def train_loader(dataset, seed, rank, num_replicas):
    return ...  # Replace the dots with your code.


check_answer("ranks.train_loader", train_loader)

# %%
# .. solution:: ranks.train_loader
#
# Exercise 3: combine the scores
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# ``counts`` has one pair ``(correct, scored)`` for each rank, such as ``[(3, 4), (1, 3)]``.
# Complete ``total_accuracy``, so that it gives the accuracy that one process would measure.


def total_accuracy(counts):
    return ...  # Replace the dots with your code.


check_answer("ranks.total_accuracy", total_accuracy)

# %%
# .. solution:: ranks.total_accuracy

plots.show()
