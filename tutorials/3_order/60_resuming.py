"""
How do I resume in the middle of an epoch?
==========================================

``DataLoader`` cannot save its place. ``StatefulDataLoader``, from the ``torchdata``
package, takes the same arguments and adds ``state_dict`` and ``load_state_dict``. A
resumed run then gets the same batches as an unbroken one, but the epoch number and the
random numbers of your augmentation are yours to save.
"""

# %%
# Save, stop and carry on
# -----------------------
# ``train`` stands for a training loop. It notes what it sees, and after a chosen step it
# saves a checkpoint: the loader's state and the epoch, to which you would add the model
# and the optimizer. Given a checkpoint, it starts from there.

import io
import warnings

import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

import loaderlab
from loaderlab import plots
from loaderlab.lesson import expect_error, print_table, require
from loaderlab.samplers import LengthBucketSampler, shard
from loaderlab.toy import ToyDataset

require("torchdata")
from torchdata.stateful_dataloader import StatefulDataLoader

loaderlab.setup()
# torchdata 0.11 calls a function that torch has retired. The warning is harmless.
warnings.filterwarnings("ignore", message="'set_vital' is deprecated")


def train(loader, *, epochs=2, save_at=None, resume=None, field="index"):
    first_epoch, seen, file = 0, [], io.BytesIO()
    if resume:
        checkpoint = torch.load(io.BytesIO(resume))
        loader.load_state_dict(checkpoint["loader"])
        first_epoch = checkpoint["epoch"]
    for epoch in range(first_epoch, epochs):
        torch.manual_seed(epoch)  # The workers' seeds for this epoch are drawn from it.
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            seen.append(batch[field].tolist())
            if len(seen) == save_at:
                torch.save({"loader": loader.state_dict(), "epoch": epoch}, file)
    return seen, file.getvalue()


# %%
# The unbroken run has two epochs of four batches, and saves after its second step. The
# resumed run gets a new loader and another seed, as after a restart.

dataset = ToyDataset(12)

torch.manual_seed(0)
loader = StatefulDataLoader(dataset, batch_size=3, shuffle=True, num_workers=2)
unbroken, saved = train(loader, save_at=2)

torch.manual_seed(1)
loader = StatefulDataLoader(dataset, batch_size=3, shuffle=True, num_workers=2)
resumed, _ = train(loader, resume=saved)

plots.indices(
    {"unbroken": unbroken, "2 steps, then resumed": unbroken[:2] + resumed},
    title="Does the resumed run get the batches of the unbroken one?",
)

assert resumed == unbroken[2:]

# %%
# What is in the state?
# ---------------------
# By the second step, the workers had been sent all four batches of the epoch. The state
# counts only the two that the loop received: ``_try_put_index`` in torchdata's iterator
# notes the sampler's state with each batch that it sends out, and that note becomes
# current when the batch is handed to you.
#
# For ``shuffle=True`` the note holds the generator's state from before the shuffle, and
# a count. To resume, the sampler shuffles again and skips that many indices, without
# loading them. The keys are private; we read them only to look.

snapshot = torch.load(io.BytesIO(saved))["loader"]["_snapshot"]
note = snapshot["_main_snapshot"]["_sampler_iter_state"]["sampler_iter_state"]
print("batches received:", snapshot["_snapshot_step"])
print("indices to skip: ", note["yielded"])
print("generator state: ", len(note["generator"]), "bytes")

assert (snapshot["_snapshot_step"], note["yielded"]) == (2, 6)

# %%
# A mistake: a sampler that cannot say where it was
# -------------------------------------------------
# For a sampler with no ``state_dict``, the loader can only start it anew and skip. That
# is right if the sampler gives the same order again, and silently wrong if not. Each
# loader below is saved in its second epoch of three.


def new_loaders():
    def make(**options):
        return StatefulDataLoader(dataset, batch_size=3, **options)

    generator = torch.Generator().manual_seed(0)
    buckets = LengthBucketSampler([4] * 12, batch_size=3)
    return {
        "shuffle=True": make(shuffle=True),
        "DistributedSampler": make(sampler=DistributedSampler(dataset, 1, 0)),
        "LengthBucketSampler": StatefulDataLoader(dataset, batch_sampler=buckets),
        "RandomSampler": make(sampler=RandomSampler(dataset, generator=generator)),
        "generator=": make(shuffle=True, generator=generator.clone_state()),
    }


same, second_epoch = {}, {}
before, after = new_loaders(), new_loaders()
for name in before:
    whole, saved = train(before[name], epochs=3, save_at=6)
    rest, _ = train(after[name], epochs=3, resume=saved)
    same[name] = (rest[:2] == whole[6:8], rest[2:] == whole[8:])
    second_epoch[name] = {"unbroken": whole[4:8], "resumed": whole[4:6] + rest[:2]}

print_table(
    ["loader", "same rest of epoch", "same next epoch"],
    [[name, *answers] for name, answers in same.items()],
)
rows = second_epoch["RandomSampler"]
times = torch.tensor(rows["resumed"]).flatten().bincount(minlength=12).tolist()
plots.indices(
    rows,
    title="With RandomSampler, how often is each sample in the resumed epoch?",
    color_by=lambda index: ["missed", "once", "twice"][times[index]],
)

assert same["shuffle=True"] == (True, True)
assert same["DistributedSampler"] == same["LengthBucketSampler"] == (True, True)
assert same["RandomSampler"] == (False, False)
assert same["generator="] == (True, False)
assert 0 in times and 2 in times

# %%
# torch's ``RandomSampler`` starts again from its first shuffle, so the interrupted epoch
# repeats some samples and misses others. Use ``shuffle=True``, for which torchdata has a
# sampler of its own. ``DistributedSampler`` has no state either, but works because
# ``train`` saved the epoch and calls ``set_epoch``. With several ranks, save one state
# for each rank.
#
# The last row is a surprise in torchdata 0.11. With ``generator=`` and no workers, the
# epoch is finished correctly, but later ones are shuffled differently. Seed with
# ``torch.manual_seed`` before you build the loader instead.
#
# Random augmentation is not restored
# -----------------------------------
# Resumed workers get the seeds that they had at the start of the epoch, so they draw the
# epoch's first random numbers again. The fix: if the dataset has ``state_dict`` and
# ``load_state_dict``, the loader calls them in each worker. Add the states of ``random``
# and numpy if your transforms use them.


class Noisy(ToyDataset):
    def __getitem__(self, index):
        return {"noise": torch.randint(100, ())}


class NoisyWithState(Noisy):
    def state_dict(self):
        return {"rng": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["rng"])


def break_and_resume(dataset, field, workers, epochs):
    def run(**how):
        loader = StatefulDataLoader(dataset, batch_size=2, num_workers=workers)
        return train(loader, epochs=epochs, field=field, **how)

    whole, saved = run(save_at=2)
    rest, _ = run(resume=saved)
    print_table(["run", "batches"], [["unbroken", whole], ["resumed", rest]])
    return whole, rest


whole, rest = break_and_resume(Noisy(8), "noise", workers=1, epochs=1)

assert rest == whole[:2] != whole[2:]

# %%
# With the two methods, the noise carries on where it stopped. It also agrees in the next
# epoch, but only because ``train`` seeds torch at the start of each: the loader does not
# save the main process's random state, from which new workers get their seeds. With
# several ranks, make that seed depend on the rank too.

whole, rest = break_and_resume(NoisyWithState(8), "noise", workers=1, epochs=2)

assert rest == whole[2:]

# %%
# Streams
# -------
# A stream has no indices to skip. Without the two methods, the loader logs a warning,
# reads the stream from the start and throws batches away. With them, it goes straight
# to its place. Move the position *before* the ``yield``, since the state is taken while
# the generator is paused there, and reset it at the end for the next epoch.
#
# Each worker has a state of its own, so resume with the same ``num_workers``.

from torch.utils.data import IterableDataset


class Stream(IterableDataset):
    position = 0

    def __iter__(self):
        mine = list(shard(range(8)))
        while self.position < len(mine):
            self.position += 1
            yield {"index": mine[self.position - 1]}
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


whole, rest = break_and_resume(Stream(), "index", workers=0, epochs=2)

assert rest == whole[2:]

# %%
# What to remember
# ----------------
# - Save ``loader.state_dict()`` and the epoch number with the model.
# - A sampler, a stream or an augmentation resumes exactly only if it has a state to save,
#   or depends on the epoch alone.
# - Test it: compare a resumed run with an unbroken one, beyond the end of the epoch.
#
# Next: :doc:`/lessons/4_extending/10_subclassing`.
#
# Exercises
# ---------
# 1. Without torchdata, you could restart a plain ``DataLoader`` and skip six batches with
#    ``itertools.islice``. How many samples does each way load to get the seventh batch?
# 2. You saved with two workers, and resume with none. What happens?

# %%
# Answers
# -------
# 1. The plain loader loads all 21; the stateful one loads the 3 of that batch.
# 2. An error when the loop starts. The state is laid out by worker, and does not carry over.

from itertools import islice


class Counting(ToyDataset):
    loaded = 0

    def __getitem__(self, index):
        self.loaded += 1
        return super().__getitem__(index)


_, saved = train(StatefulDataLoader(ToyDataset(24), batch_size=3), epochs=1, save_at=6)
plain = DataLoader(Counting(24), batch_size=3)
stateful = StatefulDataLoader(Counting(24), batch_size=3)
stateful.load_state_dict(torch.load(io.BytesIO(saved))["loader"])

assert next(islice(plain, 6, None))["index"].equal(next(iter(stateful))["index"])
assert (plain.dataset.loaded, stateful.dataset.loaded) == (21, 3)

no_workers = StatefulDataLoader(dataset, batch_size=3, shuffle=True)
no_workers.load_state_dict(loader.state_dict())
with expect_error(AssertionError) as caught:
    next(iter(no_workers))

assert "expected for single process dataloader" in caught.message

plots.show()
