"""
What does ``pin_memory`` do?
============================

``pin_memory=True`` copies each batch into memory from which a GPU can fetch it by
itself, while your program goes on. It does not move the batch: you still call
``.to(device, non_blocking=True)``. Without an accelerator it only warns, and
``pin_memory_device`` is ignored everywhere.
"""

import contextlib
import dataclasses
import statistics
import threading
import time
from collections import namedtuple
from unittest import mock

import torch
from torch.utils.data import DataLoader

import loaderlab
from loaderlab import plots
from loaderlab.lesson import expect_warning, print_table
from loaderlab.toy import ToyDataset

loaderlab.setup()

# %%
# .. _arg-pin_memory:
#
# What is pinned memory?
# ----------------------
# The operating system may move ordinary memory, or swap it out to disk, at any time. A
# GPU copies by itself only from memory that is *pinned* (or *page-locked*): promised
# to stay where it is. To send an ordinary tensor, the driver first copies it to a pinned
# buffer, and your program waits for that. ``pin_memory=True`` makes the copy in advance.
#
# *Accelerator* is torch's word for a GPU or a device like it. What follows depends on
# whether the machine that runs it has one. (Torch does not pin for Apple's MPS.)

accelerator = torch.accelerator.current_accelerator(check_available=True)
device = accelerator or torch.device("cpu")
can_pin = device.type not in ("cpu", "mps")
print(f"device: {device}; pinning is {'available' if can_pin else 'not available'}")


def first_batch(loader):
    with contextlib.nullcontext() if can_pin else expect_warning():
        return next(iter(loader))


tokens = first_batch(DataLoader(ToyDataset(), batch_size=4, pin_memory=True))["tokens"]
print(f"pinned: {tokens.is_pinned()}; on device: {tokens.device}")

assert tokens.is_pinned() == can_pin
assert tokens.device.type == "cpu"

# %%
# Pinned or not, the batch is still on the CPU.
#
# Which thread pins?
# ------------------
# Torch pins by calling ``pin_memory()`` on each tensor in the batch, and on any other
# object that has a method of that name. So we can watch it with a **stand-in** for a
# tensor, which pins nothing, but notes which thread called it. First the real behaviour:
# where torch cannot pin, it never makes the call.


class StandIn:
    def __init__(self, seconds=0.0):
        self.seconds, self.pinned_by = seconds, None

    def pin_memory(self):
        time.sleep(self.seconds)
        in_main = threading.current_thread() is threading.main_thread()
        self.pinned_by = "the main thread" if in_main else "another thread"
        return self


batch = first_batch(DataLoader([StandIn()], batch_size=None, pin_memory=True))
print("pinned by:", batch.pinned_by)

assert (batch.pinned_by is not None) == can_pin

# %%
# To see the rest without a GPU takes a second **stand-in**: ``pinning_on()`` tells torch
# that there is an accelerator. The loader's own code then runs as it would with one. On
# a machine that can pin, it changes nothing.


def pinning_on():
    if can_pin:
        return contextlib.nullcontext()
    return mock.patch.multiple(
        torch.accelerator,
        is_available=lambda: True,
        current_accelerator=lambda check_available=False: torch.device("cpu"),
        current_device_index=lambda: 0,
        set_device_index=lambda index: None,
    )


def train_step(batch):
    pinned_by[workers] = batch.pinned_by
    time.sleep(0.03)


runs, pinned_by = {}, {}
for workers in (0, 1):
    batches = [StandIn(seconds=0.02) for _ in range(8)]
    loader = DataLoader(batches, batch_size=None, num_workers=workers, pin_memory=True)
    with pinning_on():
        runs[f"num_workers={workers}"] = loaderlab.trace(loader, step=train_step)
    print(f"num_workers={workers}: pinned by {pinned_by[workers]}")
plots.timeline(runs, title="Does the loop wait for pinning? (stand-in: a sleep)")

assert pinned_by == {0: "the main thread", 1: "another thread"}

# %%
# Without workers, pinning happens inside ``next()``: it is the gap before each step. With
# workers, one extra thread of the main process takes each batch off their queue and pins
# it, during the step before (``_pin_memory_loop`` in
# ``torch/utils/data/_utils/pin_memory.py``). The workers themselves never pin. The
# stand-in's cost is made up, so read the figure for the order of events only.
#
# Which batches get pinned?
# -------------------------
# Torch looks for tensors inside the containers that it knows. Put a stand-in inside each
# kind of batch, and see whether it is reached.

Named = namedtuple("Named", ["tokens"])


@dataclasses.dataclass
class Plain:
    tokens: object


def load_pinned(batch):
    loader = DataLoader([0], collate_fn=lambda samples: batch, pin_memory=True)
    with pinning_on():
        return next(iter(loader))


def is_reached(wrap):
    tensor = StandIn()
    load_pinned(wrap(tensor))
    return tensor.pinned_by is not None


kinds = {
    "dict": lambda tensor: {"tokens": tensor},
    "list": lambda tensor: [tensor],
    "tuple": lambda tensor: (tensor,),
    "named tuple": Named,
    "list of dicts": lambda tensor: [{"tokens": tensor}],
    "set": lambda tensor: {tensor},
    "dataclass": Plain,
}
reached = {name: is_reached(wrap) for name, wrap in kinds.items()}
print_table(["batch", "pinned"], reached.items())

assert [name for name in reached if not reached[name]] == ["set", "dataclass"]

# %%
# The mistake: a batch class that pinning cannot enter
# ----------------------------------------------------
# A dataclass, or any class of your own, passes through unpinned and with no warning.
# The fix is a ``pin_memory`` method that returns the pinned batch.


@dataclasses.dataclass
class Pinnable:
    tokens: object

    def pin_memory(self):
        return Pinnable(self.tokens.pin_memory())


assert is_reached(Pinnable)

# %%
# What do you gain? ``non_blocking``
# ----------------------------------
# ``tensor.to(device)`` returns when the copy is done. With ``non_blocking=True`` and a
# pinned tensor, it returns as soon as the copy is queued, and Python can go on to queue
# the model's work behind it. The device keeps the order, so the model sees the whole
# batch. Do not change the CPU tensor in place while the copy may be under way.
#
# .. code-block:: python
#
#    for batch in DataLoader(dataset, batch_size=32, num_workers=2, pin_memory=True):
#        tokens = batch["tokens"].to(device, non_blocking=True)
#
# With an accelerator, this cell times the copy of a batch of images, both until the call
# returns and until the data has arrived. There is no stand-in for that.


def copy_times(tensor, non_blocking):
    returned, arrived = [], []
    for _ in range(11):
        torch.accelerator.synchronize()
        began = time.perf_counter()
        tensor.to(device, non_blocking=non_blocking)
        returned.append(time.perf_counter() - began)
        torch.accelerator.synchronize()
        arrived.append(time.perf_counter() - began)
    return [1000 * statistics.median(times) for times in (returned, arrived)]


if can_pin:
    images = torch.rand(64, 3, 224, 224)
    rows = [
        [name, non_blocking, *copy_times(tensor, non_blocking)]
        for name, tensor in {"ordinary": images, "pinned": images.pin_memory()}.items()
        for non_blocking in (False, True)
    ]
    print_table(["memory", "non_blocking", "returned (ms)", "arrived (ms)"], rows)
else:
    print("Not measured: this run had no accelerator that torch pins memory for.")

# %%
# Pinning is itself a copy, and pinned memory is taken from the rest of the system. It
# pays when batches are large and workers let it happen in the background.
#
# .. _arg-pin_memory_device:
#
# What does ``pin_memory_device`` do?
# -----------------------------------
# Nothing, any more. With ``pin_memory=True`` it gives a warning; without, not even that.
# It does not even have to name a device:

loader = DataLoader(ToyDataset(), pin_memory=True, pin_memory_device="toaster")
with expect_warning() as caught:
    tokens = next(iter(loader))["tokens"]

assert "pin_memory_device is deprecated" in caught.message
assert tokens.is_pinned() == can_pin and tokens.device.type == "cpu"

# %%
# Pinning uses the current accelerator. Leave the argument out, and on a machine with
# several GPUs choose one before the loop begins:
#
# .. code-block:: python
#
#    torch.accelerator.set_device_index(local_rank)
#    loader = DataLoader(dataset, batch_size=32, num_workers=2, pin_memory=True)
#
# What to remember
# ----------------
# - Pinning prepares a batch for ``.to(device, non_blocking=True)``, and moves nothing.
# - With workers, a thread of the main process pins; without, your loop waits for it.
# - A batch class of your own needs a ``pin_memory`` method. Drop ``pin_memory_device``.
#
# Next is :doc:`/lessons/2_workers/80_iterable_dataset`.
#
# Exercises
# ---------
# 1. A ``pin_memory`` method pins its fields, but has no ``return``. What does the loop get?
# 2. Is a ``Pinnable`` reached when it is one value of a dict?
#
# Answers
# -------


# 1. None: what the method returns replaces the batch. A machine with no accelerator never
# calls the method, so this fault first shows on the one with the GPU.
class Forgetful(Plain):
    def pin_memory(self):
        self.tokens = self.tokens.pin_memory()


assert load_pinned(Forgetful(StandIn())) is None

# 2. Yes. Torch looks for the method at every level that it enters.
assert is_reached(lambda tensor: {"inputs": Pinnable(tensor)})

plots.show()
