"""How close the number of workers that one run suggests comes to the best of a sweep."""

import functools
import math
import time
import warnings
from typing import NamedTuple

import torch
from _harness import interleaved, record, table, target
from torch.utils.data import DataLoader, Dataset

from loaderlab import trace
from loaderlab.tracing._workers import usable_cpus

CPUS = math.ceil(usable_cpus())
BATCH_SIZE = 8
COUNTS = sorted({*range(9), CPUS, *(CPUS * factor for factor in (2, 4, 6, 8, 12))})
STARTS = (0, CPUS, 4 * CPUS)


class Case(NamedTuple):
    cpu: float  # milliseconds for a sample
    waiting: float  # milliseconds for a sample
    step: float  # milliseconds for a batch
    batches: int


CASES = {
    "CPU-bound": Case(2, 0, 0, 24 * CPUS),
    "Waiting": Case(0, 3, 5, 80),
    "Half CPU, half waiting": Case(1, 1, 0, 40 * CPUS),
    "Tiny": Case(0, 0, 0, 600),
}


class Samples(Dataset):
    def __init__(self, case):
        self.case, self.rows = case, torch.rand(case.batches * BATCH_SIZE, 16)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.case.waiting:
            time.sleep(self.case.waiting / 1000)
        if self.case.cpu:
            end = time.thread_time() + self.case.cpu / 1000
            while time.thread_time() < end:
                pass
        return self.rows[index], index


def step(case, batch):
    if case.step:
        time.sleep(case.step / 1000)


def loader(case, workers):
    return DataLoader(Samples(case), BATCH_SIZE, num_workers=workers)


def epoch(case, workers):
    start = time.perf_counter()
    for batch in loader(case, workers):
        step(case, batch)
    return time.perf_counter() - start


def main():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    sweeps, rows, targets = [], [], []
    for name, case in CASES.items():
        sweep = {workers: epoch(case, workers) for workers in COUNTS}
        sweeps.append([name, *sweep.values()])
        runs = {n: trace(loader(case, n), step=functools.partial(step, case)) for n in STARTS}
        suggested = {n: run.summary().suggested_workers for n, run in runs.items()}
        # The best of many single timings is partly luck, so the finalists are timed again.
        finalists = {*sorted(sweep, key=sweep.get)[:3], *suggested.values()}
        epochs = {workers: functools.partial(epoch, case, workers) for workers in finalists}
        seconds = interleaved(epochs, repeats=3)
        best = min(seconds, key=seconds.get)
        ratios = [seconds[best] / seconds[workers] for workers in suggested.values()]
        for (start, workers), ratio in zip(suggested.items(), ratios, strict=True):
            rows.append([name, start, workers, best, ratio])
        what = f"{name}: the worst suggestion's throughput over the best"
        targets.append(target(what, min(ratios), at_least=0.9))
    record(
        title="The suggested number of workers",
        method=f"Each case is an epoch in batches of {BATCH_SIZE}, worker start-up included. The "
        "costs are simulated: a sample spins on the processor or sleeps, and a step sleeps as if "
        "it ran on a GPU. Real storage slows down under many readers, which a sleep does not.\n\n"
        "One traced epoch gives one suggestion, and each case has three: from a run without "
        "workers, with one for each CPU, and with four for each CPU. The sweep times one plain "
        "epoch for each number of workers. Its three best numbers and the suggested ones are "
        "then compared by the medians of 3 interleaved epochs.",
        targets=targets,
        tables=[
            table(
                "The cases",
                ["Case", "CPU, ms a sample", "Waiting, ms a sample", "Step, ms", "Batches"],
                [[name, *case] for name, case in CASES.items()],
            ),
            table(
                "The suggestions",
                ["Case", "Workers in the run", "Suggested", "Best", "Throughput over the best"],
                rows,
            ),
            table("Seconds an epoch, by workers", ["Case", *map(str, COUNTS)], sweeps),
        ],
    )


if __name__ == "__main__":
    main()
