"""Bugs in evaluation data, each beside its healthy look-alike."""

import copy
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

from loaderlab import check
from tests.checks.helpers import (
    AMPLE,
    Rows,
    Stream,
    case,
    codes,
    load,
    not_on_windows,
    skipped_codes,
)

DROPPED, RANDOM = "dropped-evaluation", "random-evaluation"
X = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
TABLE = TensorDataset(X)


@case(DROPPED, says="Only 96 of 100 rows", training=False)
def test_drop_last():
    return load(TABLE, 32, drop_last=True)


@case(DROPPED, says="Only 8 of 11 rows", training=False)
def test_drop_last_in_each_workers_share():
    return load(Stream(lambda w, n: range(w, 11, n)), workers=2, drop_last=True)


@case(DROPPED, says="Only 99 of 100 rows", training=False)
def test_drop_last_over_ranks():
    return load(TABLE, sampler=DistributedSampler(TABLE, 3, 0, shuffle=False, drop_last=True))


@case(DROPPED, training=False)
def test_batch_sampler_with_only_full_batches():
    return DataLoader(TABLE, batch_sampler=[range(i, i + 32) for i in (0, 32, 64)])


@case(training=False)
def test_subset_whose_size_divides():
    return load(Subset(TABLE, range(64)), 32, drop_last=True)


@pytest.mark.parametrize(
    "augment",
    [
        lambda x: x.flip(0) if random.random() < 0.5 else x,
        lambda x: x + np.random.default_rng().random(),
    ],
    ids=["flip", "fresh generator"],
)
@case(advice=RANDOM, training=False)
def test_both_halves_share_the_random_transform(augment):
    return load(random_split(Rows(lambda i: augment(X[i]), 100), [80, 20])[1])


@case(advice=RANDOM, says="of batch 0", training=False)
def test_random_collate():
    return load(Rows(), collate_fn=lambda xs: torch.tensor(xs) + torch.rand(1))


@case(advice=RANDOM, training=False)
def test_noisy_stream():
    return load(Stream(lambda *_: (row + torch.rand(4) for row in X[:20])))


@case(advice="", training=False)
def test_random_numbers_that_are_not_used():
    return load(Rows(lambda i: X[i] * (random.random() < 2)), shuffle=True)


@case(advice="", training=False)
def test_stream_that_only_shuffles():
    return load(Stream(lambda *_: X[torch.randperm(20)]))


class Transformed(Dataset):
    def __init__(self, rows, transform):
        self.rows, self.transform = rows, transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.transform(self.rows[index])


def noisy(sample):
    return sample[0] + torch.rand(4)


def copied(start):
    plain = Transformed(X, torch.clone)
    augmented = copy.deepcopy(plain)
    augmented.transform = noisy
    return Subset(plain, range(start, 100)), Subset(augmented, range(80))


def files(start, folder):
    for index, row in enumerate(X):
        np.save(folder / f"{index}.npy", row)
    paths = [folder / f"{index}.npy" for index in range(100)]
    return Transformed(paths[start:], np.load), Transformed(paths[:80], lambda p: noisy(np.load(p)))


RECORDS = [{"x": i} for i in range(100)]
# From the first validation row to the validation rows and the 80 training rows.
SPLITS = {
    "subsets": lambda s, _: (Subset(TABLE, range(s, 100)), load(Subset(TABLE, range(80)))),
    "samplers": lambda s, _: (
        load(TABLE, sampler=range(s, 100)),
        load(TABLE, sampler=SubsetRandomSampler(range(80))),
    ),
    "slices": lambda s, _: (TensorDataset(X[s:]), TensorDataset(X[:80])),
    "folds": lambda s, _: (
        Subset(TABLE, range(s, 100)),
        ConcatDataset([Subset(TABLE, range(40)), Subset(TABLE, range(40, 80))]),
    ),
    "wrappers": lambda s, _: (
        Transformed(Subset(TABLE, range(s, 100)), tuple),
        Transformed(Subset(TABLE, range(80)), noisy),
    ),
    "views": lambda s, _: (Transformed(X[s:], torch.detach), Transformed(X[:80], torch.detach)),
    "copy": lambda s, _: copied(s),
    "files": files,
}


def compare(validation, training):
    loader = validation if isinstance(validation, DataLoader) else load(validation)
    return check(loader, training=False, against=training, seconds=AMPLE)


@not_on_windows
@pytest.mark.parametrize("split", SPLITS)
def test_shared_rows(split, tmp_path):
    (finding,) = compare(*SPLITS[split](70, tmp_path)).findings
    assert finding.code == "split-overlap" and "has 10 of these rows" in finding.message
    assert "split-overlap" in compare(*SPLITS[split](80, tmp_path)).passed


@not_on_windows
def test_equal_values_in_different_rows():
    twice = TensorDataset(torch.cat([X, X]))
    assert "split-overlap" in compare(*random_split(twice, [100, 100])).passed


@not_on_windows
def test_slices_of_one_list():
    assert codes(compare(RECORDS[70:], RECORDS[:80]).findings) == ["split-overlap"]


@not_on_windows
def test_copies_are_advice_and_poor_values_decide_nothing():
    report = compare(TensorDataset(X[70:].clone()), TensorDataset(X[:80].clone()))
    assert report.ok and codes(report.advice) == ["split-overlap"]
    assert skipped_codes(compare(range(20), range(50))) == ["split-overlap"]


@not_on_windows
def test_not_listed_without_against():
    assert "split-overlap" not in str(check(load(TABLE), training=False, seconds=AMPLE))
