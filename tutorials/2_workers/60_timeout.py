"""
What if a worker hangs, raises or dies? ``timeout``
===================================================

A worker that raises or dies ends in an error in your loop. A worker that hangs leaves
the loop waiting for ever, unless you set ``timeout``. That limits how long the loop
waits with no news from any worker. It does not stop the worker, nor name the sample.
"""

import functools
import multiprocessing
import time

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

import loaderlab
from loaderlab import plots
from loaderlab.lesson import expect_error
from loaderlab.toy import ToyDataset

loaderlab.setup()

# %%
# .. _arg-timeout:
#
# A worker that hangs
# -------------------
# Sample 9 of this dataset blocks until we release it, like a read from a server that has
# stopped answering.
#
# A real timeout is minutes long. Ours is one second, which is less than a worker may need
# to start, so ``start`` holds everyone at a barrier until the workers are up.


class Hanging(ToyDataset):
    def __init__(self):
        super().__init__()
        self.release = multiprocessing.Event()

    def __getitem__(self, index):
        if index == 9:
            self.release.wait()
        return super().__getitem__(index)


def wait_at(barrier, worker_id):
    barrier.wait()


def start(loader):
    """Return iter(loader), once its workers are running."""
    barrier = multiprocessing.Barrier(loader.num_workers + 1)
    loader.worker_init_fn = functools.partial(wait_at, barrier)
    iterator = iter(loader)
    barrier.wait()
    return iterator


dataset = Hanging()
iterator = start(DataLoader(dataset, batch_size=4, num_workers=1, timeout=1))
with expect_error(RuntimeError) as caught:
    for batch in iterator:
        print(batch["index"].tolist())

assert caught.message == "DataLoader timed out after 1 seconds"

# %%
# Only the waiting has ended. The worker is still there, and still stuck. If it recovers,
# the same iterator carries on, and nothing is lost:

assert len(multiprocessing.active_children()) == 1

dataset.release.set()
rest = [batch["index"].tolist() for batch in iterator]
print(rest)

assert rest[0] == [8, 9, 10, 11] and len(rest) == 4

# %%
# What does ``timeout`` measure?
# ------------------------------
# All workers put their batches on one queue, and ``timeout`` limits one wait on that
# queue (``_get_data`` in torch's ``dataloader.py``). *Any* batch that arrives starts the
# clock again, even if it is not the one whose turn it is. Here worker 0 sleeps for twice
# the timeout on batch 0, while worker 1 keeps delivering.


class Sleepy(ToyDataset):
    def __getitem__(self, index):
        time.sleep(2 if index == 0 else 0.2 if index % 2 else 0)
        return super().__getitem__(index)


loader = DataLoader(Sleepy(20), num_workers=2, prefetch_factor=10, timeout=1)
watched = loaderlab.watch(loader)  # records a loop of our own, as trace() would
list(start(watched))
watched.run.plot(title="Can the loop wait for longer than timeout=1?")

first = watched.run.batches[0]
print(f"waited {first.received - first.wait_start:.1f} s for batch 0, with no error")

assert first.received - first.wait_start > loader.timeout

# %%
# So ``timeout`` is no limit on the cost of a batch, or on one ``next()``. It is an alarm
# for a loader that has gone silent: set it well above your longest healthy wait.
#
# A worker that raises
# --------------------
# This needs no timeout. The worker catches the exception, and sends it in place of the
# batch. The main process raises it again when that batch's turn comes, with the worker's
# traceback in its message (shortened here).


class Corrupt(ToyDataset):
    def __getitem__(self, index):
        if index == 9:
            raise ValueError("image file is truncated")
        return super().__getitem__(index)


iterator = iter(DataLoader(Corrupt(), batch_size=4, num_workers=1))
with expect_error(ValueError) as caught:
    for batch in iterator:
        print(batch["index"].tolist())

assert caught.message.startswith("Caught ValueError in DataLoader worker process 0")

# %%
# The worker lives on, and so does the iterator. But if you catch the error and continue,
# the whole batch is gone, with its three good samples:

rest = [batch["index"].tolist() for batch in iterator]
print(rest)

assert rest[0] == [12, 13, 14, 15]

# %%
# A worker that is killed
# -----------------------
# When memory runs out, the system kills a process without warning. We do the same to a
# worker that is busy with sample 9.

iterator = start(DataLoader(Hanging(), batch_size=4, num_workers=1, timeout=1))
next(iterator), next(iterator)
(worker,) = multiprocessing.active_children()
with expect_error(RuntimeError) as caught:
    worker.kill()
    next(iterator)
del iterator

assert "killed by signal" in caught.message or "exited unexpectedly" in caught.message
assert multiprocessing.active_children() == []

# %%
# The message says "killed by signal" or "exited unexpectedly", according to how torch
# found out. The first comes from a signal handler, so it can be raised on any line of
# your program, even inside the model. The worker is not replaced, and its batches are
# lost: start again. For the usual cause, see :doc:`/lessons/2_workers/90_memory`.
#
# Which sample was it?
# --------------------
# None of the three messages names the sample. The mistake is to work it out from the
# step at which the loop stopped: with shuffling, that tells you nothing. And a worker
# that is stuck or dead cannot be asked. So have each worker write down, in shared
# memory, the index that it is about to load. This wrapper does that, and also adds the
# index to any exception.


class Logged(Dataset):
    def __init__(self, dataset, num_workers):
        self.dataset = dataset
        self.loading = torch.full([max(num_workers, 1)], -1).share_memory_()

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        info = get_worker_info()
        slot = 0 if info is None else info.id
        self.loading[slot] = index
        try:
            sample = self.dataset[index]
        except Exception as error:
            error.add_note(f"while loading sample {index}")
            raise
        self.loading[slot] = -1
        return sample


logged = Logged(Hanging(), num_workers=2)
loader = DataLoader(logged, batch_size=4, shuffle=True, num_workers=2, timeout=1)
iterator = start(loader)
with expect_error(RuntimeError):
    list(iterator)
guilty = [index for index in logged.loading.tolist() if index != -1]
print("still loading:", guilty)

assert guilty == [9]

# %%
# Once you have the index, call ``dataset[9]`` in the main process, under a debugger.
# :doc:`/lessons/5_tuning/30_check_your_loader` does such a search for you.
#
# What is left afterwards?
# ------------------------
# The workers stay for as long as the iterator does. When it goes, torch asks them to
# stop, waits five seconds for each that does not answer, and then ends it by force. That
# is the pause that you notice after a timeout. The index outlives the worker, so
# ``Logged`` also finds a sample that gets its worker killed.

before = len(multiprocessing.active_children())
began = time.perf_counter()
del iterator
print(f"stopping {before} workers, one stuck, took {time.perf_counter() - began:.1f} s")

assert before == 2 and multiprocessing.active_children() == []
assert 9 in logged.loading

# %%
# What to remember
# ----------------
# - ``timeout`` turns silence from all the workers into an error. Set it generously.
# - An exception costs its batch, a death costs the run, and a timeout repairs nothing.
# - No message names the sample. Note the index yourself, before loading it.
#
# Next, :doc:`/lessons/2_workers/70_pin_memory` follows a batch on its way to the GPU.
#
# Exercises
# ---------
# 1. Wrap ``Corrupt()`` in ``Logged``. Does the exception now name the sample?
# 2. Does time spent in ``worker_init_fn`` count towards the timeout? Does your training
#    step?
# 3. You set ``num_workers=0`` to debug a hang, and leave ``timeout=1``. What happens?
# 4. ``__getitem__`` calls ``next`` on an empty iterator at sample 4. What does a ``for``
#    loop do with that exception?
#
# Answers
# -------

# 1. Yes, at the end of the worker's traceback.
logged = Logged(Corrupt(), num_workers=1)
iterator = iter(DataLoader(logged, batch_size=24, num_workers=1))
with expect_error(ValueError) as caught:
    next(iterator)
assert "while loading sample 9" in caught.message and list(iterator) == []

# 2. Start-up counts: this worker_init_fn waits until after the error. The step does not.
barrier = multiprocessing.Barrier(2)
slow_init = functools.partial(wait_at, barrier)
loader = DataLoader(ToyDataset(), num_workers=1, worker_init_fn=slow_init, timeout=1)
iterator = iter(loader)
with expect_error(RuntimeError) as caught:
    next(iterator)
barrier.wait()
time.sleep(1.2)  # a step that is longer than the timeout
assert "timed out" in caught.message and len(list(iterator)) == 24

# 3. An error as soon as the loop begins: only a wait for workers can time out.
with expect_error(AssertionError):
    iter(DataLoader(ToyDataset(), num_workers=0, timeout=1))


# 4. It takes StopIteration for the end of the epoch, and stops without a word.
class Stops(ToyDataset):
    def __getitem__(self, index):
        return next(iter([])) if index == 4 else index


assert [int(batch) for batch in DataLoader(Stops(10))] == [0, 1, 2, 3]

plots.show()
