"""
The cost of a batch: padding, sending and ``__getitems__``
==========================================================

Where does the time go when samples are small? Into calls, far more than into bytes:
one for each sample fetched, several for each sample padded, and a shared-memory file
for each tensor that a worker sends. Each has a remedy that works on the whole batch at
once. Every time on this page is that of real work; nothing sleeps.
"""

import statistics
import time
import timeit

import psutil
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate, default_convert

import loaderlab
from loaderlab import plots
from loaderlab.collate import Pad, send_inline
from loaderlab.lesson import expect_error, print_table

loaderlab.setup()
torch.set_num_threads(1)  # as in a worker

# %%
# Does padding pay for samples or for bytes?
# ------------------------------------------
# Here is the usual padding code, on a batch of 64 token sequences. Make that batch ten
# times as large in two ways: with longer samples, and with more samples. Both hold the
# same bytes, so any difference between their times is the price of handling a sample.


def make_sequences(count, scale=1):
    return [torch.randint(1, 1000, (scale * (8 + i % 64 * 2),)) for i in range(count)]


def pad_each(sequences):
    lengths = torch.tensor([sequence.shape[0] for sequence in sequences])
    tokens = pad_sequence(sequences, batch_first=True)
    return tokens, torch.arange(tokens.shape[1]) < lengths[:, None]


def microseconds(function, argument):
    return 1e6 * min(timeit.repeat(lambda: function(argument), number=1, repeat=30))


sequences = make_sequences(64)
longer, more = make_sequences(64, scale=10), make_sequences(640)
sizes = {"64 samples": sequences, "10 x as long": longer, "10 x as many": more}
print_table(
    ["batch", "padded (KiB)", "time (µs)"],
    [
        (name, pad_each(batch)[0].nbytes // 1024, microseconds(pad_each, batch))
        for name, batch in sizes.items()
    ],
)

assert pad_each(longer)[0].nbytes == pad_each(more)[0].nbytes

# %%
# Join once, then scatter
# -----------------------
# For each sample, ``pad_sequence`` selects a row, narrows it and copies into it. Each
# of these is a torch operation, with a fixed price that would pay for copying thousands
# of bytes. But the mask already says where every token belongs. So join the samples in
# one call, and write them through the mask in another.
#
# :class:`~loaderlab.collate.Pad` does this in numpy, whose calls cost less. No padding
# can beat a plain copy of its own result, so that bar is the limit.


def pad_at_once(sequences):
    lengths = torch.tensor([sequence.shape[0] for sequence in sequences])
    mask = torch.arange(lengths.max()) < lengths[:, None]
    joined = torch.cat(sequences)
    return joined.new_zeros(mask.shape).masked_scatter_(mask, joined), mask


tokens, mask = pad_each(sequences)
ways = {"pad_each": pad_each, "pad_at_once": pad_at_once, "Pad()": Pad()}
times = {name: microseconds(way, sequences) for name, way in ways.items()}
times["a plain copy"] = microseconds(lambda _: (tokens.clone(), mask.clone()), None)
plots.bars(times, title="What does it cost to pad 64 sequences?", unit="µs a batch")

assert all(torch.equal(way(sequences)[0], tokens) for way in ways.values())

# %%
# Images are the opposite case: a few samples and many bytes. There the thing to count
# is how often a pixel is written. ``F.pad`` and then ``torch.stack`` write it twice;
# copying each image straight into its place in the batch writes it once.
#
# What does the trip from a worker cost?
# --------------------------------------
# A :term:`worker` pickles its batch, but a tensor's numbers are not in the pickle. Each
# tensor is moved to a file of its own in :term:`shared memory`. On Linux, the main
# process then connects to the worker, once for each tensor, to be handed that file.
# ``reduce_storage``, in ``torch/multiprocessing/reductions.py``, arranges this.
#
# That is a bargain for a batch of images, which the main process need not copy. For a
# row of labels it is all overhead. :func:`~loaderlab.collate.send_inline` wraps any
# ``collate_fn`` so that small tensors go inside the pickle. To see both, send the same
# 64 KiB again and again, cut into more and more tensors.


class Pieces:
    counts = (1, 2, 4, 8, 16)

    def __len__(self):
        return 30 * len(self.counts)

    def __getitem__(self, index):
        count = self.counts[index // 30]
        return [torch.ones(65536 // count, dtype=torch.uint8) for _ in range(count)]


def trip(collate_fn):
    loader = DataLoader(Pieces(), batch_size=None, num_workers=1, collate_fn=collate_fn)
    waits, start = {count: [] for count in Pieces.counts}, time.perf_counter()
    for batch in loader:
        waits[len(batch)].append(1000 * (time.perf_counter() - start))
        start = time.perf_counter()
    return batch, (Pieces.counts, [statistics.median(ms) for ms in waits.values()])


by_file, file_times = trip(default_convert)
inline, inline_times = trip(send_inline(default_convert))
plots.lines(
    {"as usual": file_times, "send_inline": inline_times},
    title="Does the same 64 KiB cost more in more tensors?",
    xlabel="tensors in the batch",
    ylabel="ms a batch",
)

assert torch.equal(torch.cat(by_file), torch.cat(inline))
assert all(tensor.is_shared() for tensor in by_file)
assert not any(tensor.is_shared() for tensor in inline)

# %%
# The slope of a line is the price of one more tensor. A dict of tokens, mask, lengths
# and labels pays it four times, and a list with a tensor for each sample 64 times.
#
# The mistake: keeping the batches
# --------------------------------
# On Linux, a tensor's file stays open for as long as the tensor lives, and a process
# may have only so many files open: often 1,024, as ``ulimit -n`` will tell you. This
# loop collects labels, as an evaluation does. To get there sooner, we lower the limit
# to 60 more files than are open now.

uses_files = torch.multiprocessing.get_sharing_strategy() == "file_descriptor"


def collect(keep, opened, collate_fn=default_collate):
    import resource

    process, kept = psutil.Process(), []
    batches = iter(DataLoader(range(800), 4, num_workers=1, collate_fn=collate_fn))
    before, limits = process.num_fds(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 60, limits[1]))
    try:
        for labels in batches:
            kept.append(keep(labels))
            opened.append(process.num_fds() - before)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    return torch.cat(kept).tolist()


opened = {"labels": [], "labels.clone()": [], "labels, with send_inline": []}
if uses_files:
    with expect_error(RuntimeError) as caught:
        collect(lambda labels: labels, opened["labels"])
    print(f"It stopped after {len(opened['labels'])} of 200 batches.")
    assert "Too many open files" in caught.message
else:
    print("Here torch shares tensors by name and keeps no file open: nothing to show.")

# %%
# The message suggests a higher limit, which only moves the failure to a larger dataset.
# Keep a copy instead: ``labels.clone()`` is ordinary memory, and the file closes when
# the loop moves on. A slice is no copy, and keeps the file open. Or use
# ``send_inline``, so that small tensors have no file in the first place.

if uses_files:
    cloned = collect(torch.clone, opened["labels.clone()"])
    inline_collate = send_inline(default_collate)
    sent = collect(lambda x: x, opened["labels, with send_inline"], inline_collate)
    plots.lines(
        {f"keep {name}": (range(len(n)), n) for name, n in opened.items()},
        title="How many files does the loop hold open?",
        xlabel="batches kept",
        ylabel="files opened since the start",
    )
    assert cloned == sent == list(range(800))

# %%
# Large batches pay for new pages
# -------------------------------
# A batch of images is few tensors, but each is new shared memory, which the system
# must supply page by page and then take back. A ``collate_fn`` can instead stack into
# *slots* that are shared once. A worker may be ``prefetch_factor`` batches ahead of the
# one in your hands, so it needs that many slots and one more.


class IntoSlots:
    def __init__(self, shape, workers, prefetch_factor=2):
        self.slots = torch.empty(workers, prefetch_factor + 1, *shape).share_memory_()
        self.turn = 0

    def __call__(self, images):
        own = self.slots[torch.utils.data.get_worker_info().id]
        self.turn += 1
        return torch.stack(images, out=own[self.turn % len(own), : len(images)])


pictures = [torch.tensor(float(i)).expand(3, 224, 224) for i in range(8)] * 24
into_slots, times = IntoSlots((8, 3, 224, 224), workers=1), {}
for name, collate_fn in {"new memory": None, "reused slots": into_slots}.items():
    loader = DataLoader(pictures, 8, num_workers=1, collate_fn=collate_fn)
    run = loaderlab.trace(loader, step=torch.sum)
    times[name] = 1000 * statistics.median(
        b.step_end - b.wait_start for b in run.batches
    )
plots.bars(times, title="What does a batch of 8 images cost?", unit="ms a batch")

# %%
# The price is that a batch is yours only until you ask for the next. Copy what you
# keep, and wait for a ``non_blocking`` copy to end. The count of slots also relies on
# ``in_order=True``. Reach for this last, when the trip is your largest cost.

numbers = list(torch.arange(6.0))
loader = DataLoader(numbers, num_workers=1, collate_fn=IntoSlots((1,), workers=1))

assert [float(batch) for batch in loader] == [0, 1, 2, 3, 4, 5]
assert [float(batch) for batch in list(loader)] == [3, 4, 5, 3, 4, 5]  # overwritten

# %%
# One call for the batch: ``__getitems__``
# ----------------------------------------
# The last cost comes first: the loader calls ``dataset[i]`` for each sample. If the
# dataset has a method ``__getitems__``, the loader calls that instead, once, with the
# list of indices (see ``torch/utils/data/_utils/fetch.py``). These tokens lie end to
# end in one tensor, so one lookup can fetch them and pad them too.


class Corpus:
    def __init__(self, sequences):
        self.tokens = torch.cat(sequences)
        self.lengths = torch.tensor([len(sequence) for sequence in sequences])
        self.starts = self.lengths.cumsum(0) - self.lengths
        self.spans = torch.stack([self.starts, self.lengths], dim=1).numpy()

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        start, length = self.spans[index]
        return self.tokens[start : start + length]


class BatchedCorpus(Corpus):
    def __getitems__(self, indices):
        indices = torch.tensor(indices)
        starts, lengths = self.starts[indices, None], self.lengths[indices, None]
        places = torch.arange(lengths.max())
        mask = places < lengths
        return self.tokens.take((starts + places) * mask) * mask, mask


# %%
# What ``__getitems__`` returns still goes to ``collate_fn``. Here it is a finished
# batch, so the ``collate_fn`` must leave it alone. The default would take the tokens
# and the mask for two samples, and stack them.


def leave_alone(batch):
    return batch


texts = make_sequences(3200)
by_sample = DataLoader(Corpus(texts), batch_size=64, collate_fn=pad_each)
by_batch = DataLoader(BatchedCorpus(texts), batch_size=64, collate_fn=leave_alone)

times = {}
for name, loader in {"__getitem__": by_sample, "__getitems__": by_batch}.items():
    making = [b.collate_end - b.fetch_start for b in loaderlab.trace(loader).batches]
    times[name] = 1e6 * statistics.median(making)
plots.bars(times, title="What does it cost to fetch and pad?", unit="µs a batch")

for one, other in zip(by_sample, by_batch, strict=True):
    assert torch.equal(one[0], other[0]) and torch.equal(one[1], other[1])

# %%
# Compare these bars with the trip of 64 KiB above, minding the units. If making a batch costs
# less than sending it, workers can only lose, and ``num_workers=0`` is the setting.
#
# What to remember
# ----------------
# - Small samples cost calls: fetch with ``__getitems__``, and pad the batch at once.
# - Each tensor from a worker costs a file. Send few tensors, or use ``send_inline``.
# - To keep a tensor from a worker, keep its ``clone()``.
#
# Next, :doc:`/lessons/5_tuning/20_slow_loader` finds which cost your own loader pays.
#
# Exercises
# ---------
# 1. A sample is a ``3 x 224 x 224`` float image and a label. With ``send_inline``,
#    which of the batch's two tensors arrives in shared memory?
# 2. Predict the shape of the batch if ``by_batch`` had no ``collate_fn``. Is there an
#    error to warn you?
#
# Answers
# -------

# 1. The images. Above 256 KiB, a tensor is left to shared memory.
pairs = [(torch.zeros(3, 224, 224), 0)] * 2
loader = DataLoader(pairs, 2, num_workers=1, collate_fn=send_inline(default_collate))
((images, labels),) = loader
assert images.is_shared() and not labels.is_shared()

# 2. No error: one tensor, with the tokens in row 0 and the mask in row 1.
assert next(iter(DataLoader(BatchedCorpus(texts), 64))).shape == (2, 64, 134)

plots.show()
