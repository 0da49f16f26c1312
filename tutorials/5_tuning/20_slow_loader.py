"""
Why is my loader slow?
======================

Measure before you tune. Time the training step on a batch that is already in memory:
no loader can beat that. If your loop is far below this ceiling, record it. The time
goes to one of five things, and each has its own remedy.
"""

# %%
# First, the ceiling
# ------------------
# Our job is a small network on thumbnails of large JPEG photos. Nothing in this lesson
# sleeps; every cost is real work. The quickest step on a cached batch gives the
# ceiling. On a GPU, end the step with ``torch.accelerator.synchronize()``, or you time
# only its launch.

import gc
import io
import os
import timeit

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

import loaderlab
from loaderlab import plots, trace
from loaderlab.collate import Collate, Concat, Pad
from loaderlab.photos import make_photos

loaderlab.setup()
torch.set_num_threads(1)  # the step gets one core, as each worker does


class Thumbnails(Dataset):
    def __init__(self, photos):
        self.photos = photos

    def __len__(self):
        return len(self.photos)

    def __getitem__(self, index):
        jpeg, label = self.photos[index]
        image = Image.open(io.BytesIO(jpeg)).resize((48, 48))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1), label


def make_step(layer, width):
    model = nn.Sequential(layer, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.append(nn.Linear(width, 5))

    def step(batch):
        images, labels = batch
        nn.functional.cross_entropy(model(images / 255), labels).backward()

    return step


loader = DataLoader(Thumbnails(make_photos(12, sides=(700, 900)) * 6), batch_size=12)
step, cached = make_step(nn.Conv2d(3, 16, 3), 16), next(iter(loader))
best = min(timeit.repeat(lambda: step(cached), number=1, repeat=50))
print(f"ceiling: {12 / best:,.0f} samples/s")

# %%
# Then, the timeline
# ------------------
# Compare the real loop's samples a second with the ceiling. If they are close, stop:
# the loader is not your problem. If not, ``summary()`` shares out every second of the
# loop and names the largest cost. In your own script, :func:`~loaderlab.watch` gives
# the same record.

slow = trace(loader, step=step)
summary = slow.summary()
print(summary)
slow.plot(title="What fills the time between steps?")

assert abs(sum(summary.costs.values()) - summary.seconds) < 1e-6

# %%
# Slow fetching
# -------------
# **The sign** is long fetch bars. Workers would share that work out, but first ask
# whether it is needed. We decode every pixel of each photo, and then throw nearly all
# of them away. Shrinking the files once, ahead of time, gives nearly the same pixels.


def shrunk(photo):
    file = io.BytesIO()
    Image.open(io.BytesIO(photo.jpeg)).resize((48, 48)).save(file, "JPEG", quality=95)
    return file.getvalue(), photo.label


def compare(title, **runs):
    for name, run in runs.items():
        print(f"{name}: {run.summary()}")
    plots.timeline(runs, title=title)


small = DataLoader(Thumbnails([shrunk(p) for p in loader.dataset.photos[:12]] * 6), 12)
quick = trace(small, step=step)
compare("What does storing small files save?", before=slow, after=quick)

assert (next(iter(small))[0].float() - cached[0]).abs().mean() < 6  # of 255

# %%
# Slow collating
# --------------
# **The sign** is long pale bars. The usual cause is a ``collate_fn`` that handles one
# number at a time in Python. The remedy is to work on whole tensors, as
# :class:`~loaderlab.collate.Pad` and the :doc:`recipes </lessons/recipes/index>` do.


def pad_with_lists(sequences):
    longest = max(map(len, sequences))
    return torch.tensor([[*each] + [0] * (longest - len(each)) for each in sequences])


sequences = [torch.arange(20 + 7 * index % 100) for index in range(384)]
by_number = DataLoader(sequences, batch_size=64, collate_fn=pad_with_lists)
by_tensor = DataLoader(sequences, batch_size=64, collate_fn=Collate(Pad()))
gc.collect()  # now, and not in the middle of a measurement
compare("What does collate cost?", before=trace(by_number), after=trace(by_tensor))

assert all(torch.equal(a, b.data) for a, b in zip(by_number, by_tensor, strict=True))

# %%
# The trip between processes
# --------------------------
# **The sign** is a main process that waits although the worker has long finished. Each
# tensor in a batch travels as a shared-memory file of its own (see
# :doc:`/lessons/5_tuning/10_cost_of_a_batch`), and a batch that is a list of samples has
# many. The remedy is fewer tensors. We look at a second epoch, to leave start-up out.


def keep_apart(sequences):
    return [sequence.clone() for sequence in sequences]


def second_epoch(collate_fn):
    options = {"collate_fn": collate_fn, "num_workers": 1, "persistent_workers": True}
    loader = DataLoader(sequences[:192], batch_size=32, **options)
    return trace(loader, epochs=2).from_epoch(1)


join = Collate(Concat())
apart, joined = second_epoch(keep_apart), second_epoch(join)
compare("What does the number of tensors cost?", before=apart, after=joined)

assert len(keep_apart(sequences[:32])) == 32  # tensors, against these three:
assert join(sequences[:32])._fields == ("data", "offsets", "positions")

# %%
# Start-up
# --------
# **The sign** is a gap at the start of every epoch. It matters when epochs are short,
# and most under spawn, where each worker imports torch again. The remedy is
# :doc:`persistent workers </lessons/2_workers/40_persistent_workers>`.

short = Thumbnails(small.dataset.photos[:24])
restarting, staying = (
    trace(DataLoader(short, 12, num_workers=1, persistent_workers=keep), epochs=4)
    for keep in (False, True)
)
compare("How often do workers start?", before=restarting, after=staying)

assert len({batch.pid for batch in restarting.batches}) == 4
assert len({batch.pid for batch in staying.batches}) == 1

# %%
# A slow step
# -----------
# **The sign** is a main lane full of steps. This is where you want to end up: no loader
# argument can help, and the remedy lies in the model. Here, a stride of 2 leaves the
# layer a quarter of the places to compute.

wide, strided = nn.Conv2d(3, 128, 7, padding=3), nn.Conv2d(3, 128, 7, 2, padding=3)
compare(
    "What if the model is the cost?",
    before=trace(small, step=make_step(wide, 128)),
    after=trace(small, step=make_step(strided, 128)),
)

assert wide(cached[0] / 255).numel() == 4 * strided(cached[0] / 255).numel()

# %%
# The same run in ``torch.profiler``
# ----------------------------------
# torch labels each ``next()`` for the profiler, in ``_BaseDataLoaderIter.__next__``.
# Here is our first loader again: that label's total is the time outside the step. The
# profiler can tell you which operators fill a step. It does not part fetch from
# collate, and it does not see into workers.

from torch.profiler import ProfilerActivity, profile, record_function

os.environ["KINETO_LOG_LEVEL"] = "6"  # the profiler would log its start and stop
with profile(activities=[ProfilerActivity.CPU]) as profiler:
    run = trace(loader, step=record_function("step")(step))

events = {event.key: event for event in profiler.key_averages()}
label = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
costs = run.summary().costs
for key, ours in [(label, costs["fetch"] + costs["collate"]), ("step", costs["step"])]:
    theirs = events[key].cpu_time_total / 1e6
    print(f"{key}\n  profiler {theirs:.3f} s, trace {ours:.3f} s")

assert events[label].count == len(loader) + 1  # the last call finds no batch

# %%
# What to remember
# ----------------
# - Measure the ceiling first. Near it, leave the loader alone.
# - Fix the largest cost, then measure again: another will have taken its place.
# - Do less work before you add workers.
#
# Next, faults that cost no time: :doc:`/lessons/5_tuning/30_check_your_loader`.

plots.decisions(
    [
        ("Is the loop near the ceiling?", "Leave the loader. Tune the model."),
        ("Is the largest cost start-up?", "persistent_workers=True, or no workers."),
        ("Is it transfer?", "Fewer, smaller tensors; send_inline; or no workers."),
        ("Is it collate?", "Work on whole tensors, not on numbers."),
        ("Does every epoch repeat the same work?", "Do it once, and store the result."),
    ],
    otherwise="Add workers, until the waits are gone or the cores are full.",
    title="What should I change first?",
)

# %%
# Exercises
# ---------
# 1. With fetch and collate free, how many samples a second would the run ``slow`` have
#    reached? Work it out from its summary, and compare it with the ceiling.
# 2. Would a larger ``prefetch_factor`` cure the run ``apart``? Find out how many of its
#    batches were made before the loop had received the batch before them.
#
# Answers
# -------

# 1. Only the steps would be left. Expect less than the ceiling: that was the quickest
# step of many, and this is their mean.
print(f"{len(loader.dataset) / summary.costs['step']:,.0f} samples/s")
assert len(loader.dataset) / summary.costs["step"] > summary.samples_per_second

# 2. It lets a worker get further ahead. That cannot help a batch that was ready early.
pairs = zip(apart.batches, apart.batches[1:], strict=False)
print(sum(b.collate_end < a.received for a, b in pairs), "of", len(apart.batches) - 1)

plots.show()
