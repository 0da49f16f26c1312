"""
Build your own ``DataLoader``
=============================

A loader is a sampler, a fetcher, some processes and their queues. We write each in turn.
From the same ``generator``, the result gives the same batches as torch's loader, and even
the same random numbers inside its workers. It is for understanding: keep using torch's.
"""

# %%
# 1. The sampler
# --------------
# The sampler chooses indices and groups them. torch's ``RandomSampler`` ends an epoch by
# drawing a second permutation, of which it uses nothing. We draw it too, or our
# generator would fall behind and the second epoch would differ.

import inspect
import itertools
import queue
import random
import traceback
from contextlib import closing

import numpy as np
import torch
import torch.multiprocessing as mp
from torch.utils.data import DataLoader, default_collate

import loaderlab
from loaderlab import plots
from loaderlab.lesson import expect_error, print_table
from loaderlab.toy import ToyDataset

loaderlab.setup()


def draw_seed(generator):
    return torch.empty((), dtype=torch.int64).random_(generator=generator).item()


def shuffled(size, generator):
    if generator is None:
        generator = torch.Generator().manual_seed(draw_seed(None))
    yield from torch.randperm(size, generator=generator).tolist()
    torch.randperm(size, generator=generator)


def batched(indices, batch_size):
    indices = iter(indices)
    while batch := list(itertools.islice(indices, batch_size)):
        yield batch


assert list(batched(range(5), 2)) == [[0, 1], [2, 3], [4]]

# %%
# 2. The fetcher
# --------------
# The fetcher turns one list of indices into one batch. With the sampler, that is the
# whole loader for ``num_workers=0``.


def fetch(dataset, indices):
    return default_collate([dataset[index] for index in indices])


print(fetch(ToyDataset(), [5, 2])["tokens"])

# %%
# 3. Seeding
# ----------
# A forked worker starts with a copy of its parent's random state, so all workers would
# augment alike. Instead, the loader draws one *base seed* for the epoch, and each worker
# seeds three libraries from that and its own number. For numpy, torch hashes the two
# with a copy of numpy's ``SeedSequence``, so we can use the original.


def seed_worker(base_seed, worker):
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    words = [worker, base_seed % 2**32, base_seed // 2**32, 0]
    np.random.seed(np.random.SeedSequence(words).generate_state(4))


# %%
# 4. The worker, and its errors
# -----------------------------
# A worker takes a numbered list of indices from its queue of tasks, fetches the batch,
# and puts it on the queue of results under the same number. An exception cannot cross
# to another process with its traceback, so it travels as text, in place of the batch.


class Failure:
    def __init__(self, error, worker):
        self.kind = type(error)
        self.text = f"Caught in worker {worker}.\nOriginal {traceback.format_exc()}"

    def as_error(self):
        try:
            return self.kind(self.text)
        except TypeError:  # This kind needs more arguments than a message.
            return RuntimeError(self.text)


def work(dataset, worker, base_seed, tasks, results, done):
    torch.set_num_threads(1)  # The workers are the parallelism.
    seed_worker(base_seed, worker)
    results.cancel_join_thread()  # At exit, do not wait to send what nobody will read.
    while mp.parent_process().is_alive():
        try:
            task = tasks.get(timeout=1)
        except queue.Empty:
            continue
        if done.is_set():
            break
        number, indices = task
        try:
            results.put((number, fetch(dataset, indices)))
        except Exception as error:
            results.put((number, Failure(error, worker)))


# %%
# 5. Queues, and shutdown
# -----------------------
# Each worker has its own queue of tasks. So batch 3 always goes to the same worker and
# meets the same random numbers, however fast the others are. All share one queue of
# results, on which torch sends tensors through shared memory.
#
# No wait is endless. Each side wakes up now and then to see if the other is alive. To
# shut down, we set ``done`` so that workers skip their remaining tasks, wake each with
# a ``None``, and end by force any that is stuck in a sample.


class Workers:
    def __init__(self, dataset, count, base_seed):
        self.tasks = [mp.Queue() for _ in range(count)]
        self.results, self.done = mp.Queue(), mp.Event()
        self.processes = []
        for worker, tasks in enumerate(self.tasks):
            tasks.cancel_join_thread()
            args = (dataset, worker, base_seed, tasks, self.results, self.done)
            self.processes.append(mp.Process(target=work, args=args, daemon=True))
            self.processes[-1].start()

    def send(self, number, indices):
        self.tasks[number % len(self.tasks)].put((number, indices))

    def receive(self):
        while all(process.is_alive() for process in self.processes):
            try:
                return self.results.get(timeout=1)
            except queue.Empty:
                continue
        raise RuntimeError("A worker exited unexpectedly.")

    def close(self):
        self.done.set()
        for tasks in self.tasks:
            tasks.put(None)
        for process in self.processes:
            process.join(timeout=5)
            process.terminate()
            process.join()


# %%
# 6. Prefetching and reordering
# -----------------------------
# We send two tasks ahead for each worker, and one more for each batch handed out. The
# tempting mistake is to hand out whatever arrives. Batches finish in any order, so those
# that come early must wait in a dict until it is their turn. So must an error.


def in_order(workers, batches, ahead):
    tasks, early, sent = enumerate(batches), {}, 0

    def send(count):
        nonlocal sent
        for task in itertools.islice(tasks, count):
            workers.send(*task)
            sent += 1

    send(ahead)
    turn = 0
    while turn < sent:
        while turn not in early:
            number, batch = workers.receive()
            early[number] = batch
        send(1)
        if isinstance(early[turn], Failure):
            raise early[turn].as_error()
        yield early.pop(turn)
        turn += 1


# %%
# To see it at work, we hold sample 0 back until two other batches have arrived.


class HeldBack(ToyDataset):
    def __getitem__(self, index):
        if index == 0:
            self.gate.wait()
        return super().__getitem__(index)


class Watched(Workers):
    def receive(self):
        number, batch = super().receive()
        arrived.append(batch["index"].tolist())
        if len(arrived) == 2:
            held.gate.set()
        return number, batch


held, arrived = HeldBack(12), []
held.gate = mp.Event()
with closing(Watched(held, count=2, base_seed=0)) as workers:
    batches = in_order(workers, batched(range(12), 3), ahead=4)
    handed_out = [batch["index"].tolist() for batch in batches]

plots.indices(
    {"as they arrived": arrived, "as handed out": handed_out},
    title="What happens to the order when the first batch is slow?",
    color_by=lambda index: f"worker {index // 3 % 2}",
)

assert [batch[0] for batch in arrived] == [3, 9, 0, 6]
assert [batch[0] for batch in handed_out] == [0, 3, 6, 9]

# %%
# 7. The loader
# -------------
# Like torch, we draw the base seed before the shuffle, even with no workers to use it.
# ``closing`` stops the workers however the loop ends: at the last batch, by an error, or
# by a ``break``.


class Loader:
    def __init__(
        self, dataset, batch_size, shuffle=False, num_workers=0, generator=None
    ):
        self.dataset, self.batch_size, self.shuffle = dataset, batch_size, shuffle
        self.num_workers, self.generator = num_workers, generator

    def __len__(self):
        return len(range(0, len(self.dataset), self.batch_size))

    def __iter__(self):
        base_seed, size = draw_seed(self.generator), len(self.dataset)
        order = shuffled(size, self.generator) if self.shuffle else range(size)
        batches = batched(order, self.batch_size)
        if self.num_workers == 0:
            yield from (fetch(self.dataset, indices) for indices in batches)
            return
        with closing(Workers(self.dataset, self.num_workers, base_seed)) as workers:
            yield from in_order(workers, batches, ahead=2 * self.num_workers)


# %%
# Is it the same as torch's?
# --------------------------
# Each sample here is its index and one random number from each of the three libraries.
# We compare whole batches, and the generator's state afterwards, which decides the next
# epoch. Without workers the numbers come from this process, so we seed that too.


class Dice(ToyDataset):
    def __getitem__(self, index):
        rolls = [torch.rand(()).item(), random.random(), np.random.rand()]
        return torch.tensor([index, *rolls], dtype=torch.float64)


def epoch(kind, workers):
    seed_worker(0, 0)
    generator = torch.Generator().manual_seed(7)
    loader = kind(Dice(11), 3, shuffle=True, num_workers=workers, generator=generator)
    return [batch.tolist() for batch in loader], generator.get_state().tolist()


ours = {workers: epoch(Loader, workers) for workers in (0, 1, 2)}
torchs = {workers: epoch(DataLoader, workers) for workers in (0, 1, 2)}
print_table(
    ["workers", "loader", "last sample", "torch", "random", "numpy"],
    [
        [workers, name, *runs[workers][0][-1][-1]]
        for workers in (0, 1, 2)
        for name, runs in [("ours", ours), ("torch's", torchs)]
    ],
)

assert ours == torchs
assert ours[0] != ours[1] != ours[2]  # The random numbers depend on the workers.

# %%
# An error comes at its own batch, after the good ones, and leaves no worker behind.


class Broken(ToyDataset):
    def __getitem__(self, index):
        if index == 7:
            raise OSError("sample 7 is unreadable")
        return index


received = []
with expect_error(OSError):
    for batch in Loader(Broken(12), 3, num_workers=2):
        received += batch.tolist()

assert received == [0, 1, 2, 3, 4, 5]
assert mp.active_children() == []

# %%
# Where each piece is in torch
# ----------------------------
# Most of these names are private, so read them but do not build on them. torch adds
# iterable datasets, ``__getitems__``, ``get_worker_info``, persistent workers, pinning,
# timeouts, and a signal handler that notices a killed worker at once.

from torch._utils import ExceptionWrapper
from torch.utils.data import BatchSampler, RandomSampler, _utils, dataloader

Iterator = dataloader._MultiProcessingDataLoaderIter
pieces = {
    "shuffled": RandomSampler.__iter__,
    "batched": BatchSampler.__iter__,
    "fetch": _utils.fetch._MapDatasetFetcher.fetch,
    "seed_worker, work": _utils.worker._worker_loop,
    "Failure": ExceptionWrapper,
    "Workers": Iterator.__init__,
    "Workers.send": Iterator._try_put_index,
    "Workers.receive": Iterator._try_get_data,
    "Workers.close": Iterator._shutdown_workers,
    "in_order": Iterator._next_data,
    "the base seed": dataloader._BaseDataLoaderIter.__init__,
}
for name, piece in pieces.items():
    file = piece.__module__.replace(".", "/") + ".py"
    _, line = inspect.getsourcelines(piece)
    print(f"{name:19}{piece.__qualname__}\n{'':21}{file}:{line}")

# %%
# What to remember
# ----------------
# - The main process chooses the indices; workers only turn indices into batches.
# - A fixed deal, a seed for each worker and reordering make a run repeatable.
# - Much of the rest is for failure: errors as text, no endless wait, and shutdown.
#
# Next: :doc:`/lessons/5_tuning/10_cost_of_a_batch`.
#
# Exercises
# ---------
# 1. With no ``generator``, does ``torch.manual_seed`` alone make the two loaders agree,
#    also in later epochs?
# 2. Leave the loop with ``break``. Which line stops the workers?

# %%
# Answers
# -------
# 1. Yes. Both draw two numbers an epoch from torch's global generator: the base seed,
#    and the seed of the shuffle.
# 2. The ``with closing(...)``. The loop drops the generator that ``__iter__`` made, and
#    Python closes it, which leaves the ``with`` block.


def three_epochs(kind):
    torch.manual_seed(0)
    loader = kind(range(11), 3, shuffle=True)
    return [batch.tolist() for _ in range(3) for batch in loader]


assert three_epochs(Loader) == three_epochs(DataLoader)

for _ in Loader(ToyDataset(), 3, num_workers=2):
    assert len(mp.active_children()) == 2
    break

assert mp.active_children() == []

plots.show()
