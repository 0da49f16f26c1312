"""
How do I get the same epoch twice? ``generator``
================================================

A loader draws two random things: the order, and a seed for its workers. It takes both
from ``generator``, or from torch's global stream if you give none. Give every loader a
seeded generator of its own, and its epochs repeat whatever else the program does.
"""

# %%
# .. _arg-generator:
#
# The same epoch twice
# --------------------
# A ``torch.Generator`` is a stream of random numbers, apart from the *global* one that
# ``torch.rand`` uses by default. Our dataset adds noise from ``torch.rand`` to each
# sample, as an augmentation would. Two loaders whose generators have the same seed give
# the same order and the same noise, bit for bit.

import torch
from torch.utils.data import DataLoader, get_worker_info

import loaderlab
from loaderlab import plots
from loaderlab.lesson import print_table
from loaderlab.toy import ToyDataset

loaderlab.setup()  # lets workers use the class below; see the num_workers lesson


class Noisy(ToyDataset):
    def __getitem__(self, index):
        worker = get_worker_info()
        seed = worker.seed if worker else 0
        return {**super().__getitem__(index), "noise": torch.rand(()), "seed": seed}


def make_loader(seed, **arguments):
    generator = torch.Generator().manual_seed(seed)
    return DataLoader(Noisy(12), 4, shuffle=True, generator=generator, **arguments)


def column(batches, key):
    return [batch[key].tolist() for batch in batches]


first = list(make_loader(0, num_workers=2))
again = list(make_loader(0, num_workers=2))
for batches in (first, again):
    print(batches[0]["index"], batches[0]["noise"])

assert column(first, "index") == column(again, "index")
assert column(first, "noise") == column(again, "noise")

# %%
# What draws from it, and when?
# -----------------------------
# A generator's state changes with every draw, so we can watch for draws. Building the
# loader draws nothing. ``iter(loader)`` draws one number, the :term:`base seed`, in
# ``_BaseDataLoaderIter.__init__``. The sampler draws the whole order when it is first
# asked for a batch. When it runs out, ``RandomSampler`` draws once more, an order that
# it does not use.

generator = torch.Generator().manual_seed(0)
states = {"seeding": generator.get_state()}
loader = DataLoader(ToyDataset(8), batch_size=4, shuffle=True, generator=generator)
states["DataLoader(...)"] = generator.get_state()
iterator = iter(loader)
states["iter(loader)"] = generator.get_state()
for event in ("first batch", "second batch", "end of the epoch"):
    next(iterator, None)
    states[event] = generator.get_state()

events, snapshots = list(states)[1:], list(states.values())
drew = [not torch.equal(snapshots[n], snapshots[n + 1]) for n in range(len(events))]
print_table(["event", "drew from the generator"], zip(events, drew, strict=True))

assert drew == [False, True, True, False, True]

# %%
# That is enough to predict the first cell from the seed alone. Each worker seeds its
# own global stream with the base seed plus its id, which is why the noise repeated.

replay = torch.Generator().manual_seed(0)
base_seed = torch.empty((), dtype=torch.int64).random_(generator=replay).item()
order = torch.randperm(12, generator=replay)

assert column(first, "index") == order.view(3, 4).tolist()
assert [batch["seed"][0] - base_seed for batch in first] == [0, 1, 0]

# %%
# What changes with ``num_workers``?
# ----------------------------------
# The order does not, since the sampler runs in the main process. The noise does: it
# comes from the stream of whichever worker got the batch. Batch 0 goes to worker 0 in
# both runs below, and after that they part ways.

alone = list(make_loader(0, num_workers=0))
one = list(make_loader(0, num_workers=1))
runs = {"no workers": alone, "1 worker": one, "2 workers": first}
plots.indices(
    {name: column(batches, "index") for name, batches in runs.items()},
    title="Does num_workers change the order?",
)
plots.grid(
    {
        name: [batch["noise"].round(decimals=2) for batch in batches]
        for name, batches in runs.items()
    },
    title="Does it change the noise? (one row a batch)",
)

assert column(alone, "index") == column(one, "index") == column(first, "index")
assert column(one, "noise")[0] == column(first, "noise")[0]
assert column(one, "noise")[1] != column(first, "noise")[1]

# %%
# With no workers, nobody is seeded from the base seed. The dataset draws from the main
# process's global stream, so the generator does not make its noise repeat. For that,
# call ``torch.manual_seed`` as well.


def noise_without_workers(global_seed):
    torch.manual_seed(global_seed)
    return column(make_loader(0), "noise")


assert noise_without_workers(1) != noise_without_workers(2)
assert noise_without_workers(1) == noise_without_workers(1)

# %%
# The mistake: trusting the global seed
# -------------------------------------
# A loader without a generator takes its base seed from the global stream, *even with no
# shuffling and no workers*. So adding a validation pass to a seeded program changes
# every random number after it: the next shuffle, and dropout too.
#
# The fix is a generator for the validation loader, though it has nothing to shuffle.


def second_epoch(validation):
    torch.manual_seed(0)
    training = DataLoader(ToyDataset(12), batch_size=4, shuffle=True)
    list(training)
    list(validation)
    return column(training, "index")


reference = second_epoch(validation=[])
disturbed = second_epoch(DataLoader(ToyDataset(4)))
shielded = second_epoch(DataLoader(ToyDataset(4), generator=torch.Generator()))
plots.indices(
    {
        "no validation": reference,
        "validation": disturbed,
        "validation with a generator": shielded,
    },
    title="Does validating change the next training epoch?",
)

assert disturbed != reference
assert shielded == reference

# %%
# What to remember
# ----------------
# - Give each loader its own seeded generator, the validation loader included.
# - It fixes the order, and the workers' random numbers for one value of ``num_workers``.
# - With no workers, augmentations follow ``torch.manual_seed`` instead.
#
# Next: :doc:`/lessons/3_order/30_batching_by_length`. One more argument changes the
# order from the second epoch on: see :doc:`/lessons/2_workers/40_persistent_workers`.
#
# Exercises
# ---------
# 1. Does a loader with a seeded generator give the same order in every epoch? How would
#    you get its second epoch again?
# 2. Assigning ``loader.generator = ...`` raises nothing. Does its seed set the order?
#
# Answers
# -------

# 1. No, the stream moves on. Save its state before the epoch, and put it back.
loader = make_loader(0)
epoch_0 = column(loader, "index")
saved = loader.generator.get_state()
epoch_1 = column(loader, "index")
loader.generator.set_state(saved)
assert epoch_0 != epoch_1 == column(loader, "index")

# 2. No. The sampler keeps the generator that it was built with.
left, right = make_loader(0), make_loader(0)
left.generator = torch.Generator().manual_seed(1)
right.generator = torch.Generator().manual_seed(2)
assert column(left, "index") == column(right, "index")

plots.show()
