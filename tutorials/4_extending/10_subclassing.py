"""
Can I subclass ``DataLoader``?
==============================

Yes. A subclass can choose defaults in ``__init__``, and can do things before an epoch or
to each batch in ``__iter__``. It cannot reach into the loading itself, which happens in a
private iterator. And when someone else builds the loader, a wrapper does the same job.
"""

# %%
# A subclass that works
# ---------------------
# This one takes two chores out of the training loop. It calls ``set_epoch`` on a
# :doc:`sampler that needs it </lessons/3_order/40_ranks>`, and it moves each batch to a
# device. ``"meta"``, a device that keeps shapes and no data, stands in for a GPU.

from torch.utils.data import DataLoader, DistributedSampler

import loaderlab
from loaderlab import plots
from loaderlab.lesson import expect_error
from loaderlab.toy import ToyDataset

loaderlab.setup()


def to_device(batch, device):
    """Move a dict of tensors, which is what our batches are."""
    return {name: tensor.to(device) for name, tensor in batch.items()}


class DeviceLoader(DataLoader):
    def __init__(self, *args, device, **options):
        super().__init__(*args, **options)
        self.device = device
        self.epoch = 0

    def __iter__(self):
        for sampler in (self.sampler, self.batch_sampler):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self.epoch)
        self.epoch += 1
        return (to_device(batch, self.device) for batch in super().__iter__())


dataset = ToyDataset(12)
loader = DeviceLoader(dataset, batch_size=4, device="meta")
print(next(iter(loader))["tokens"])

assert all(batch["tokens"].device.type == "meta" for batch in loader)
assert isinstance(loader, DataLoader) and len(loader) == 3

# %%
# Where does the subclass's code run?
# -----------------------------------
# In the main process, around the real loading. ``DataLoader.__iter__`` makes an iterator,
# which runs the sampler and starts the workers; the workers never see the loader. So
# ``set_epoch`` has to come before ``super().__iter__()``, and the subclass works with
# any workers, persistent ones too.


def rank_0_of_1():
    return DistributedSampler(dataset, num_replicas=1, rank=0)


def epochs(loader):
    return [[batch["index"].tolist() for batch in loader] for epoch in range(3)]


workers = {"num_workers": 2, "persistent_workers": True}
plain = epochs(DataLoader(dataset, 4, sampler=rank_0_of_1()))
ours = epochs(DeviceLoader(dataset, 4, sampler=rank_0_of_1(), device="cpu", **workers))
plots.indices(
    {f"DataLoader, epoch {epoch}": plain[epoch] for epoch in range(3)}
    | {f"DeviceLoader, epoch {epoch}": ours[epoch] for epoch in range(3)},
    title="Does the order change when the training loop never calls set_epoch?",
)

assert plain[0] == plain[1] == plain[2]
assert plain[0] == ours[0] != ours[1] != ours[2]

# %%
# Every ``iter(loader)`` counts as an epoch here, even a peek at one batch. When you
# resume from a checkpoint, set ``loader.epoch``.
#
# Six attributes are frozen
# -------------------------
# The constructor builds the batch sampler from ``batch_size``, ``sampler`` and
# ``drop_last``, so a later change to them would do nothing. ``DataLoader.__setattr__``
# guards these and three more. We find them by assigning each attribute its own value.


def is_frozen(loader, name):
    try:
        setattr(loader, name, getattr(loader, name))
    except ValueError:
        return True
    return False


loader = DataLoader(dataset)
public = [name for name in vars(loader) if not name.startswith("_")]
frozen = sorted(name for name in public if is_frozen(loader, name))
print("frozen:", *frozen)

assert len(frozen) == 6 and "batch_size" in frozen
assert "shuffle" not in public  # It only chooses the sampler, and is not kept.

# %%
# A mistake: setting things on ``self``
# -------------------------------------
# Setting a frozen attribute after ``super().__init__`` is a loud mistake. The quiet ones
# are worse. The constructor overwrites what was set before it, and the ``collate_fn``
# that it stores on the instance hides a method of that name.


class SetsAfter(DataLoader):
    def __init__(self, dataset):
        super().__init__(dataset)
        self.batch_size = 4


class SetsBefore(DataLoader):
    def __init__(self, dataset):
        self.batch_size = 4
        super().__init__(dataset)

    def collate_fn(self, samples):
        return [sample["index"] for sample in samples]


with expect_error(ValueError) as caught:
    SetsAfter(dataset)

first = next(iter(SetsBefore(dataset)))
print(first)

assert "batch_size attribute should not be set" in caught.message
assert isinstance(first, dict) and len(first["index"]) == 1  # Both were ignored.

# %%
# The fix is to pass everything to the constructor. Keep the collate function outside the
# class: a bound method would take the whole loader along to each spawned worker.


def indices_only(samples):
    return [sample["index"] for sample in samples]


class PassesOn(DataLoader):
    def __init__(self, dataset, batch_size=4, collate_fn=indices_only, **options):
        super().__init__(dataset, batch_size, collate_fn=collate_fn, **options)


assert next(iter(PassesOn(dataset))) == [0, 1, 2, 3]

# %%
# What is private
# ---------------
# A loader is a set of options. The work is done by the iterator, which has no public
# attribute at all. You could override ``_get_iterator`` and subclass a private iterator,
# but any release of torch may change those. Each stage has a public way in instead:
#
# .. list-table::
#    :header-rows: 1
#
#    * - To change
#      - Use
#    * - Which samples, in which order
#      - ``sampler`` or ``batch_sampler``
#    * - How a batch's samples are read
#      - ``__getitem__`` or ``__getitems__`` of the dataset
#    * - How they are joined
#      - ``collate_fn``
#    * - What a worker does first
#      - ``worker_init_fn``
#    * - Which worker gets which batch
#      - No hook; :doc:`write your own loader </lessons/4_extending/20_build_your_own>`

iterator = iter(DataLoader(dataset))
print(type(iterator).__name__)

assert [name for name in dir(iterator) if not name.startswith("_")] == []

# %%
# When a wrapper is better
# ------------------------
# A subclass has to be the one that builds the loader. If a library hands you a loader,
# or you need another subclass such as
# :doc:`StatefulDataLoader </lessons/3_order/60_resuming>`, wrap it. A wrapper takes any
# loader, and wrappers stack. Its price is that it is no ``DataLoader``: code that checks
# the type or reads ``loader.dataset`` needs the loader inside.


class Mapped:
    def __init__(self, loader, function):
        self.loader, self.function = loader, function

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return map(self.function, self.loader)


on_device = Mapped(DataLoader(dataset, 4), lambda batch: to_device(batch, "meta"))
pairs = Mapped(on_device, lambda batch: (batch["tokens"], batch["label"]))
print(*next(iter(pairs)), sep="\n")

assert len(pairs) == 3 and all(tokens.is_meta for tokens, _ in pairs)
assert not isinstance(pairs, DataLoader)

# %%
# What to remember
# ----------------
# - Override ``__init__`` and ``__iter__``, and pass every option to the constructor.
# - Change the loading through the sampler, dataset and collate function, not the iterator.
# - To add something to a loader that you did not build, wrap it.
#
# Next: :doc:`/lessons/4_extending/20_build_your_own`.
#
# Exercises
# ---------
# 1. A subclass defines ``__next__`` to count batches. What is the count after an epoch?
# 2. A subclass wraps ``__iter__`` as ``DeviceLoader`` does. ``len(loader)`` still works.
#    Does ``len(iter(loader))``, which works for a plain loader?

# %%
# Answers
# -------
# 1. Zero. A ``for`` loop calls ``__next__`` on the iterator, which is another object.
# 2. No, since a generator has no length. Give a progress bar the loader itself.


class Counts(DataLoader):
    count = 0

    def __next__(self):
        self.count += 1


loader = Counts(dataset, batch_size=4)

assert len(list(loader)) == 3 and loader.count == 0
assert len(iter(DataLoader(dataset, batch_size=4))) == 3

with expect_error(TypeError):
    len(iter(DeviceLoader(dataset, batch_size=4, device="cpu")))

plots.show()
