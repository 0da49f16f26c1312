"""Datasets that spawned workers can import."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from loaderlab.toy import ToyDataset


class Noisy(ToyDataset):
    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


class Tagged(ToyDataset):
    tag = None

    def __getitem__(self, index):
        own = get_worker_info().dataset
        return self.tag, own is self and type(own) is Tagged


def tag_dataset(worker):
    get_worker_info().dataset.tag = 100 + worker


class Stream(IterableDataset):
    def __init__(self, stop=None):
        self.stop = stop

    def __iter__(self):
        info = get_worker_info()
        start, step = (info.id, info.num_workers) if info else (0, 1)
        return itertools.islice(itertools.count(), start, self.stop, step)


class Failing(ToyDataset):
    def __getitem__(self, index):
        if index == 5:
            raise LookupError("no sample five")
        return index
