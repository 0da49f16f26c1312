"""
How do I split an ``IterableDataset`` over ranks and workers?
=============================================================

A stream has no indices, so no sampler can divide it. Its ``__iter__`` has to choose a
share for the rank, and within that a share for the worker. The shares are rarely equal,
and a rank that runs out early breaks the others' training step, so you also need a rule
for ending the epoch.
"""

# %%
# Dividing by worker is not enough
# --------------------------------
# This stream stands for five files of four records; file 2 holds records 8 to 11. It
# gives each worker its own files, as in the
# :doc:`lesson on streams </lessons/2_workers/80_iterable_dataset>`. But each rank has a
# worker 0 and a worker 1, so both ranks read everything.
#
# The fix, :func:`~loaderlab.samplers.shard`, deals the files out to the ranks in turn,
# and each rank's files to its workers. The dataset notes its rank in ``__init__``,
# because ``__iter__`` runs in a worker, and a spawned worker is in no process group.

import itertools

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import loaderlab
from loaderlab import plots
from loaderlab.lesson import expect_error, print_table
from loaderlab.ranks import run_ranks
from loaderlab.samplers import shard

loaderlab.setup()
FILES = [range(start, start + 4) for start in range(0, 20, 4)]


class ByWorker(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for file in FILES[worker.id :: worker.num_workers]:
            yield from file


class Stream(IterableDataset):
    def __init__(self, rank, num_replicas):
        self.rank, self.num_replicas = rank, num_replicas

    def __iter__(self):
        for file in shard(FILES, rank=self.rank, num_replicas=self.num_replicas):
            yield from file


def my_stream():
    return Stream(dist.get_rank(), dist.get_world_size())


# %%
# As in the :doc:`last lesson </lessons/3_order/40_ranks>`,
# :func:`~loaderlab.ranks.run_ranks` calls a function on two real ranks, and this script
# also runs under ``torchrun``. The collate function notes which worker made each batch.


def with_worker(records):
    return get_worker_info().id, records


def load_both_ways():
    return [
        list(DataLoader(stream, batch_size=2, num_workers=2, collate_fn=with_worker))
        for stream in (ByWorker(), my_stream())
    ]


def records_in(ranks):
    return sorted(record for rank in ranks for _, batch in rank for record in batch)


by_worker, sharded = zip(*run_ranks(load_both_ways), strict=True)
plots.indices(
    {
        f"{name}: rank {rank}, worker {n}": [b for w, b in ranks[rank] if w == n]
        for name, ranks in [("by worker", by_worker), ("shard", sharded)]
        for rank, n in itertools.product((0, 1), (0, 1))
    },
    title="Which records does each worker of each rank read?",
    color_by=lambda record: f"file {record // 4}",
)

assert records_in(by_worker) == sorted(2 * list(range(20)))
assert records_in(sharded) == list(range(20))

# %%
# Every worker runs through all that you give to ``shard``, and skips what is not its
# own. So give it file names, not decoded samples, and list them in the same order on
# every machine.
#
# A mistake: training on uneven shares
# ------------------------------------
# Five files do not divide by two: rank 0 has six batches and rank 1 has four.
#
# ``DistributedDataParallel`` averages the gradients of all ranks during ``backward()``,
# with an ``all_reduce``. That is a *collective*: a call that finishes only when every
# rank has made it. In its fifth step, rank 0 waits for a rank that has left the loop.

import torch._dynamo  # Private. Only saves time: each forked rank would import it.
from torch.nn.parallel import DistributedDataParallel


def make_trainer():
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

    def step(batch):
        optimizer.zero_grad()
        model(batch.float().unsqueeze(1)).square().mean().backward()
        optimizer.step()
        return batch.tolist()

    return model, step


def train_to_the_end():
    _, step = make_trainer()
    return [step(batch) for batch in DataLoader(my_stream(), batch_size=2)]


with expect_error(RuntimeError) as caught:
    run_ranks(train_to_the_end)

assert [len(batches) for batches in sharded] == [6, 4]
assert "Rank 0 raised" in caught.message and "backward" in caught.message
assert "Rank 1 raised" not in caught.message

# %%
# The error blames the network, and comes from the rank that still had data. It comes at
# once here, because rank 1 finished and hung up. A rank that stays, say to write a
# checkpoint, leaves the other waiting until the process group's timeout. One that goes
# on to its next epoch is worse: collectives are matched only by their order, so the
# ranks drift apart with no error at all. The second exercise shows it.
#
# Three ways to end the epoch together
# ------------------------------------
# Stop with the first
#     Before each step, the ranks vote on whether all still have a batch. The longer
#     share loses its tail, so shuffle the files in each epoch, with one seed for all.
#
# Join
#     Inside ``model.join()``, a rank that has run out keeps answering the others'
#     collectives, with gradients of zero. Every record is used once.
#
# Count steps
#     Each rank repeats its stream, and an epoch is a fixed number of steps. The shorter
#     share is seen more often. Every rank needs at least one batch.


def while_all_have_data(loader):
    batches = iter(loader)
    while True:
        batch = next(batches, None)
        all_have_one = torch.tensor(int(batch is not None))
        dist.all_reduce(all_have_one, op=dist.ReduceOp.MIN)
        if not all_have_one:
            return
        yield batch


def repeated(loader):
    while True:
        yield from loader


def train_three_ways():
    model, step = make_trainer()
    loader = DataLoader(my_stream(), batch_size=2)
    steps = {"stop": [step(batch) for batch in while_all_have_data(loader)]}
    with model.join():
        steps["join"] = [step(batch) for batch in loader]
    steps["count"] = [step(batch) for batch in itertools.islice(repeated(loader), 6)]
    return steps, model.module.weight.item()


steps, weights = zip(*run_ranks(train_three_ways), strict=True)
plots.indices(
    {f"{way}: rank {rank}": steps[rank][way] for way in steps[0] for rank in (0, 1)},
    title="Which batches does each rank train on?",
    color_by=lambda record: f"file {record // 4}",
)

used = {way: torch.tensor(steps[0][way] + steps[1][way]).flatten() for way in steps[0]}
lost = {way: 20 - len(records.unique()) for way, records in used.items()}
twice = {way: len(records) - len(records.unique()) for way, records in used.items()}
print_table(["way", "left out", "used twice"], [[w, lost[w], twice[w]] for w in used])

assert lost == {"stop": 4, "join": 0, "count": 0}
assert twice == {"stop": 0, "join": 0, "count": 4}
assert weights[0] == weights[1]  # The ranks still hold the same model.

# %%
# ``join`` only answers the collectives of the model, not ones of your own inside the
# loop, such as averaging the loss for a log. With the ``nccl`` backend, the tensor for
# the vote has to be on the rank's GPU.
#
# What to remember
# ----------------
# - Divide a stream by rank and by worker; note the rank in ``__init__``.
# - Shard the cheap thing, such as file names, in the same order everywhere.
# - Every rank must make the same collectives: stop together, join, or count steps.
#
# Next: :doc:`/lessons/3_order/60_resuming`.
#
# Exercises
# ---------
# 1. You move the five files to eight ranks. How many ranks get nothing? What would
#    "stop with the first" then train on?
# 2. The ranks have six and four batches an epoch, and nobody checks. When rank 0 takes
#    its fifth step, which epoch and step is rank 1 in? Use ``all_gather_object`` in place
#    of the training step to find out.

# %%
# Answers
# -------
# 1. Three, so the first vote would end the epoch, and nothing would be trained on. Keep
#    many more files than ranks times workers.
# 2. The first step of its second epoch, counted from 0 as ``(1, 0)``. Nothing fails until
#    one rank runs out of epochs.


def who_meets_whom():
    loader = DataLoader(my_stream(), batch_size=2)
    places = ((epoch, n) for epoch in range(2) for n, _ in enumerate(loader))
    meetings = []
    for place in itertools.islice(places, 6):
        meetings.append([None, None])
        dist.all_gather_object(meetings[-1], place)
    return meetings


meetings = run_ranks(who_meets_whom)[0]
print_table(["rank 0 (epoch, step)", "rank 1 (epoch, step)"], meetings)

assert [len(list(Stream(rank, 8))) for rank in range(8)].count(0) == 3
assert meetings[4] == [(0, 4), (1, 0)]

plots.show()
