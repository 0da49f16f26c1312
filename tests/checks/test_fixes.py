"""Each printed fix that is code is applied as printed, and the loader is checked again."""

import ast
import copy
import os
import random
import shutil
import textwrap
import time
import types

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

from loaderlab import check, watch
from tests.checks.helpers import AMPLE, needs_fork, not_on_windows

pytestmark = not_on_windows
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
X = torch.rand(16, 3, generator=torch.Generator().manual_seed(0))


def same(value):
    return value


class Items(data.Dataset):
    def __init__(self, items=X, transform=same, **attributes):
        vars(self).update(attributes, items=items, transform=transform)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.transform(self.items[index])


def variant(base=Items, **methods):
    """A class of its own, so that a fix can change it."""
    return type("Variant", (base,), methods)


class Stream(data.IterableDataset):
    items = range(8)

    def __iter__(self):
        return iter(self.items)


class Keys:
    indices = range(16)

    def __iter__(self):
        return iter(self.indices)


class Pair:
    def __init__(self, samples):
        self.x = torch.stack(samples)


def apply(fix, options, names):
    """Do with the text what a reader would, and return the loader's new arguments.

    ``DataLoader(..., a=b)`` changes arguments. A method goes into the class of ``self``, and a
    ``return`` line takes the dataset's sample as ``value`` or ``sample``.
    """
    options, dataset = dict(options), options["dataset"]
    owner = names.get("self", dataset)
    scope = {
        **vars(data),
        "torch": torch,
        "np": np,
        "copy": copy,
        **options,
        "self": owner,
        **names,
    }
    scope["DataLoader"] = lambda _, **changes: options.update(changes)
    scope["DataLoader"].__iter__ = data.DataLoader.__iter__
    if isinstance(ast.parse(fix).body[-1], ast.Return):
        exec(f"def mend(value, sample):\n{textwrap.indent(fix, ' ')}", scope)
        options["dataset"] = Items(dataset, lambda sample: scope["mend"](sample, sample))
        return options
    exec(fix, scope)
    for node in ast.parse(fix).body:
        if isinstance(node, ast.FunctionDef) and node.args.args[0].arg == "self":
            setattr(owner if isinstance(owner, type) else type(owner), node.name, scope[node.name])
    return options


def albumentations():
    import albumentations as A

    image = np.random.default_rng(0).integers(0, 255, (8, 8, 3), dtype=np.uint8)
    steps = A.Compose([A.RandomResizedCrop((4, 4)), A.OneOf([A.GaussNoise(p=1)], p=1)])
    get = variant(__getitem__=lambda self, i: self.transform(image=image)["image"])
    return {"dataset": get(range(4), steps), "num_workers": 2}


def generators():
    own = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
    torchs = torch.Generator().manual_seed(0)

    def get(self, index):
        return sum(each.random() for each in self.own) + torch.rand(1, generator=self.torchs)

    return {"dataset": variant(__getitem__=get)(own=own, torchs=torchs), "num_workers": 2}


def shared_file(path):
    path.write_bytes(bytes(range(64)))
    get = variant(__getitem__=lambda self, i: self.file.seek(i) + self.file.read(1)[0])
    return {"dataset": get(file=open(path, "rb")), "num_workers": 2}


class WithFile(Items):
    pass


def cached(self, index):
    if index not in self.cache:
        self.cache[index] = self.transform(self.load(index))
    return self.cache[index]


def noisy(row):
    return row + torch.rand(3)


def own_sampler(**methods):
    sampler = variant(Keys, **methods)()
    return {"dataset": X, "sampler": sampler}, {"self": sampler}


WEIGHTS, ONCE, OUT = torch.tensor([9.0] * 2 + [1.0] * 14), iter(range(16)), torch.zeros(4, 3)
LABELS = {"class_weights": torch.tensor([0.1, 0.9]), "labels": torch.arange(16) % 2}
EVALUATION = {"training": False}
WORKER = {"num_workers": 1}
# Each is the code, and a function that gives the loader's arguments. It may also give the names
# that the fix leaves to the reader.
CASES = {
    "collate-error ragged": lambda _: {"dataset": [{"a": torch.ones(1 + i)} for i in range(4)]},
    "collate-error none": lambda _: {"dataset": [X[0], None]},
    "collate-error image": lambda _: {"dataset": [Image.new("L", (2, 2))] * 4},
    "stalled": lambda _: {
        "dataset": Items(X[:4], lambda x: time.sleep(0.02) or x),
        "timeout": 0.01,
        **WORKER,
    },
    "duplicate-samples": lambda _: {"dataset": variant(Stream)(), "num_workers": 2},
    "missing-samples weights": lambda _: (
        {"dataset": X, "sampler": data.WeightedRandomSampler([0.1, 0.9], 16)},
        LABELS,
    ),
    "missing-samples other": lambda _: {"dataset": X, "sampler": data.RandomSampler(Items(X[:4]))},
    "missing-samples once": lambda _: own_sampler(__iter__=lambda self: ONCE),
    "missing-samples stream": lambda _: {"dataset": variant(Stream, __iter__=lambda self: ONCE)()},
    "repeated-randomness generators": lambda _: generators(),
    "repeated-randomness albumentations": lambda _: albumentations(),
    "same-order": lambda _: own_sampler(
        __iter__=lambda _: iter(random.Random(0).sample(range(16), 16))
    ),
    "padded-evaluation": lambda _: (
        {"dataset": X, "sampler": data.DistributedSampler(X, 3, 0)},
        EVALUATION,
    ),
    "dropped-evaluation": lambda _: ({"dataset": X[:15], "drop_last": True}, EVALUATION),
    "wrong-length": lambda _: own_sampler(__len__=lambda self: 12),
    "ineffective-weights": lambda _: (
        {"dataset": X, "sampler": data.WeightedRandomSampler(WEIGHTS, 16, replacement=False)},
        {"weights": WEIGHTS},
    ),
    "shared-file-handle": shared_file,
    "aliased-samples": lambda _: {"dataset": Items(range(8), torch.zeros(2).fill_)},
    "aliased-samples batch": lambda _: {
        "dataset": X,
        "collate_fn": lambda xs: torch.stack(xs, out=OUT),
        **WORKER,
    },
    "mutated-data": lambda _: {"dataset": variant()(X.clone(), lambda x: x.mul_(2))},
    "stale-workers": lambda _: {
        "dataset": variant(__getitem__=lambda self, i: i + self.epoch)(epoch=0),
        "persistent_workers": True,
        **WORKER,
    },
    "inconsistent-samples key": lambda _: (
        {"dataset": [{"a": 1}, {"a": 2, "b": 3}]},
        {"default": 0},
    ),
    "inconsistent-samples dtype": lambda _: {"dataset": [X[0], X[1].double()]},
    "inconsistent-samples rank": lambda _: {
        "dataset": [X[:2], torch.tensor([])],
        "collate_fn": list,
    },
    "batch-of-one": lambda _: {"dataset": X[:13]},
    "unshuffled": lambda _: {"dataset": [(i, i // 20) for i in range(40)]},
    "non-finite": lambda _: {"dataset": [X[0], X[1] / 0]},
    "constant-samples": lambda _: {"dataset": variant(__getitem__=lambda self, i: self.items[0])()},
    "frozen-randomness": lambda _: {
        "dataset": variant(__getitem__=cached)(X, noisy, cache={}, load=X.__getitem__)
    },
    "random-evaluation": lambda _: (
        {"dataset": data.Subset(Items(X, noisy), range(8))},
        {"evaluation_transform": same, **EVALUATION},
    ),
    "not-spawn-safe": lambda path: {"dataset": WithFile(file=path.open("w")), **WORKER},
    "memory-growth": lambda _: {
        "dataset": Items([f"{i:09}" for i in range(10**5)]),
        "sampler": range(8),
        **WORKER,
    },
    "shared-memory bytes": lambda _: {"dataset": torch.rand(8, 2**18), **WORKER},
    "shared-memory files": lambda _: {
        "dataset": Items(range(400), torch.tensor),
        "batch_size": 200,
        "collate_fn": list,
        **WORKER,
    },
    "not-pinned": lambda _: (
        {"dataset": X, "pin_memory": True, "collate_fn": Pair},
        {"self": Pair},
    ),
    "float64": lambda _: {"dataset": [0.5, 1.5]},
    "transposed-list": lambda _: {"dataset": [[1, 2], [3, 4]]},
}


@pytest.fixture
def small_machine(monkeypatch):
    usage = types.SimpleNamespace(total=12 * 2**20, free=12 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr("resource.getrlimit", lambda kind: (1024, 1024))


def entry(report, code):
    return next(each for each in (*report.findings, *report.advice) if each.code == code)


# These need a fork or Linux: for the bug itself, or because the case patches an imported class.
WITH_FORK = ("shared-file-handle", "shared-memory bytes", "shared-memory files", "not-pinned")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_fork] * (name in WITH_FORK)) for name in CASES]
)
def test_the_fix_cures_the_bug(name, tmp_path, small_machine):
    made, code = CASES[name](tmp_path / "file"), name.split()[0]
    options, names = made if isinstance(made, tuple) else (made, {})

    def checked(options):
        forks = {"multiprocessing_context": "fork"} if options.get("num_workers") else {}
        loader = data.DataLoader(**{"batch_size": 4, **forks, **options})
        return check(loader, training=names.get("training", True), seconds=AMPLE)

    report = checked(apply(entry(checked(options), code).fix, options, names))
    is_gone = code in report.passed or (code == "stale-workers" and code not in str(report))
    assert report.ok and is_gone, str(report)


def test_the_fix_for_a_forgotten_set_epoch():
    sampler = data.DistributedSampler(X, 2, 0)
    loader = watch(data.DataLoader(X, 2, sampler=sampler))
    list(loader), list(loader)
    exec(
        entry(check(loader), "same-order").fix, {"epochs": 2, "sampler": sampler, "loader": loader}
    )
    assert "same-order" in check(loader, seconds=AMPLE).passed


def test_the_fix_for_shared_rows():
    names = {"dataset": X, "torch": torch, "random_split": data.random_split}
    exec(entry(check(data.DataLoader(X[8:]), against=X), "split-overlap").fix, names)
    report = check(data.DataLoader(names["val_set"]), against=names["train_set"], seconds=AMPLE)
    assert "split-overlap" in report.passed
