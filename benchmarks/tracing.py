"""What tracing adds to an epoch whose samples cost 1 ms."""

import functools
import time

import torch
from _harness import interleaved, record, table, target
from torch.utils.data import DataLoader

from loaderlab import trace
from loaderlab.toy import ToyDataset


class Busy(ToyDataset):
    def __getitem__(self, index):
        end = time.thread_time() + 0.001
        sample = super().__getitem__(index)
        while time.thread_time() < end:
            pass
        return sample


def plain(loader):
    for _ in loader:
        pass


def main():
    torch.set_num_threads(1)
    rows, targets = [], []
    for workers in (0, 2):
        for batch_size in (1, 8, 64):
            loader = DataLoader(Busy(512), batch_size, num_workers=workers)
            runs = {run: functools.partial(run, loader) for run in (plain, trace)}
            seconds = interleaved(runs, repeats=21)
            ratio = seconds[trace] / seconds[plain]
            rows.append([workers, batch_size, seconds[plain], seconds[trace]])
            what = f"Traced over plain: {workers} workers, batch {batch_size}"
            targets.append(target(what, ratio, at_most=1.05))
    record(
        title="The cost of tracing",
        method="An epoch of 512 toy samples, each spinning for 1 ms of processor time, through a "
        "plain loop and through trace(). Medians of 21 interleaved runs, worker start-up included. "
        "Tracing costs the same for each batch, so batches of one are its worst case.",
        targets=targets,
        tables=[table("Seconds an epoch", ["Workers", "Batch", "Plain", "Traced"], rows)],
    )


if __name__ == "__main__":
    main()
