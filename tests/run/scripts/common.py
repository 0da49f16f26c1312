"""Data and loops for the scripts. Each case is a function that makes its own loaders."""

import random

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset


class Rows(Dataset):
    def __init__(self, count, *, noise=False, first=0):
        self.x = torch.arange(first * 4.0, (first + count) * 4).sin().reshape(count, 4)
        self.noise, self.fetched = noise, 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.fetched += 1
        return self.x[index] + (torch.rand(4) / 10 if self.noise else 0), index % 2


class Stream(IterableDataset):
    def __init__(self, count, *, shuffle=False, rank=0, ranks=1):
        self.rows, self.shuffle, self.epoch = Rows(count), shuffle, 0
        self.part = slice(rank, None, ranks)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = list(range(len(self.rows)))
        if self.shuffle:
            random.Random(self.epoch).shuffle(order)
        return (self.rows[index] for index in order[self.part])


class Learner:
    def __init__(self):
        self.model = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.steps = 0

    def loss(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def step(self, *batches):
        self.model.train()
        self.optimizer.zero_grad()
        sum(map(self.loss, batches)).backward()
        self.optimizer.step()
        self.steps += 1

    def train(self, loader, epochs=1, set_epoch=None):
        for epoch in range(epochs):
            if set_epoch:
                set_epoch(epoch)
            for batch in loader:
                self.step(batch)
        return self

    def score(self, loader):
        self.model.eval()
        for batch in loader:
            with torch.no_grad():
                self.loss(batch)
        return self


def run_cases(names):
    for name, case in list(names.items()):
        if name.startswith("case_"):
            case()
