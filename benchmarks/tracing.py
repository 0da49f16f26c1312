"""What watching and profiling add to an epoch whose samples cost 1 ms."""

import functools
import time

import torch
from _harness import interleaved, record, table, target
from torch.utils.data import DataLoader

from loaderlab import watch
from loaderlab.toy import ToyDataset
from loaderlab.tracing._profiler import _sampler

SAMPLES, REPEATS = 256, 15


class Busy(ToyDataset):
    def __getitem__(self, index):
        end = time.thread_time() + 0.001
        sample = super().__getitem__(index)
        while time.thread_time() < end:
            pass
        return sample


def epoch(loader, prepare):
    for _ in prepare(loader):
        pass
    _sampler.end_thread()  # It would stay for a moment, and slow the plain run that follows.


WAYS = {
    "plain": lambda loader: loader,
    "watched": watch,
    "profiled": functools.partial(watch, profile=True),
}


def main():
    torch.set_num_threads(1)
    rows, targets = [], []
    for workers in (0, 2):
        for batch_size in (1, 8, 64):
            loader = DataLoader(Busy(SAMPLES), batch_size, num_workers=workers)
            runs = {name: functools.partial(epoch, loader, way) for name, way in WAYS.items()}
            seconds = interleaved(runs, repeats=REPEATS)
            rows.append([workers, batch_size, *seconds.values()])
            for name, bound in (("watched", 1.02), ("profiled", 1.10)):
                what = f"{name.capitalize()} over plain: {workers} workers, batch {batch_size}"
                targets.append(target(what, seconds[name] / seconds["plain"], at_most=bound))
    record(
        title="The cost of watching and profiling",
        method=f"An epoch of {SAMPLES} toy samples, each spinning for 1 ms of processor time, "
        "through a plain loop, through watch(loader) and through watch(loader, profile=True). "
        f"Medians of {REPEATS} interleaved runs, worker start-up and the call of watch included. "
        "Watching costs the same for each batch, so batches of one are its worst case. A short "
        "epoch is the worst case of the profiler, which takes fewer samples as a run goes on.",
        targets=targets,
        tables=[
            table("Seconds an epoch", ["Workers", "Batch", "Plain", "Watched", "Profiled"], rows)
        ],
    )


if __name__ == "__main__":
    main()
