"""How long ``loaderlab.check`` takes, whatever the size of the dataset."""

import itertools
import time

import torch
from _harness import record, table, target
from torch.utils.data import DataLoader, IterableDataset

from loaderlab import check
from loaderlab.samplers import shard
from loaderlab.toy import ToyDataset

SECONDS = 10


class Endless(IterableDataset):
    def __iter__(self):
        return (torch.tensor(number) for number in shard(itertools.count()))


class Hangs(ToyDataset):
    def __getitem__(self, index):
        time.sleep(3600 if index == 50 else 0)
        return super().__getitem__(index)


def main():
    datasets = {
        "100 samples": ToyDataset(100),
        "A million samples": ToyDataset(10**6),
        "100 million samples": ToyDataset(10**8),
        "100,000 samples that sleep for 50 ms": ToyDataset(10**5, delay=0.05),
        "An endless stream": Endless(),
        "One sample that hangs": Hangs(100),
    }
    rows = []
    for name, dataset in datasets.items():
        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        loader = DataLoader(dataset, 32, not isinstance(dataset, IterableDataset), **options)
        start = time.perf_counter()
        report = check(loader, seconds=SECONDS)
        found = ", ".join(finding.code for finding in report.findings) or "none"
        rows.append([name, time.perf_counter() - start, found, "no" if report.skipped else "yes"])
    longest = max(row[1] for row in rows)
    record(
        title="How long a check takes",
        method=f"One call of check() with its default of {SECONDS} seconds, on a loader with "
        "batches of 32 and 2 forked workers. Map-style datasets are shuffled.",
        targets=[target("Longest check over the time asked for", longest / SECONDS, at_most=1.2)],
        tables=[table("Each check", ["Dataset", "Seconds", "Findings", "Complete"], rows)],
    )


if __name__ == "__main__":
    main()
