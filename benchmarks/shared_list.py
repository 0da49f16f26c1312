"""How much of its own memory does a worker spend on a list of dicts, and on a SharedList?"""

import gc
import sys
import time

import psutil
from _harness import record, table, target
from torch.utils.data import DataLoader, Dataset

from loaderlab.storage import SharedList

COUNT = 300_000
BATCH = 1_000

METHOD = """
A dataset holds 300,000 small dicts (a path, a label and a box) in a list or in a SharedList. Two
workers read them in one shuffled epoch, in batches of 1,000, and report their own memory (USS: the
pages that no other process shares) with their first and last batch. The tables give the larger of
the two workers.

A spawned worker has its whole copy of a list before its first batch, so growth within the epoch
would miss it. Growth is therefore taken, for both start methods, over a control: a worker at the
end of the same epoch, whose dataset holds nothing and makes each dict when asked. A difference
below zero is noise, and counts by its size.

The price is time: SharedList unpickles an item at every access.
"""


def make_record(i):
    return {"path": f"train/{i:08}.jpg", "label": i % 1000, "box": [i + 0.5, i + 1.5, 32.0, 48.0]}


class Nothing:
    def __getitem__(self, index):
        return make_record(index)


class Records(Dataset):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        record = self.records[index]
        return len(record["path"]) + record["label"] + sum(record["box"])


def report(samples):
    return sum(samples), psutil.Process().memory_full_info().uss / 1e6


def own_memory(records, method):
    """A checksum of the epoch, and a worker's own megabytes at its first and last batch."""
    gc.collect()
    loader = DataLoader(
        Records(records),
        batch_size=BATCH,
        shuffle=True,
        num_workers=2,
        collate_fn=report,
        multiprocessing_context=method,
    )
    sums, megabytes = zip(*loader, strict=True)
    return sum(sums), max(megabytes[:2]), max(megabytes[-2:])


def microseconds(records):
    start = time.process_time()
    for index in range(COUNT):
        records[index]
    return (time.process_time() - start) / COUNT * 1e6


def main():
    methods = ["fork", "spawn"] if sys.platform == "linux" else ["spawn"]
    containers = {"control": lambda _: Nothing(), "SharedList": SharedList, "list": list}
    results, access = {}, []
    for name, container in containers.items():
        records = container(map(make_record, range(COUNT)))
        for method in methods:
            results[method, name] = own_memory(records, method)
        if name != "control":
            access.append([name, microseconds(records)])
    assert len({checksum for checksum, _, _ in results.values()}) == 1

    def growth(method, name):
        return abs(results[method, name][2] - results[method, "control"][2])

    record(
        title="A worker's own memory: SharedList against list",
        method=METHOD,
        targets=[
            target(
                f"Growth with SharedList over growth with a list, {method}",
                growth(method, "SharedList") / growth(method, "list"),
                at_most=0.1,
            )
            for method in methods
        ],
        tables=[
            table(
                "A worker's own memory, MB",
                ["Start method", "Dataset holds", "First batch", "Last batch", "Growth"],
                [
                    [method, name, *results[method, name][1:], growth(method, name)]
                    for method in methods
                    for name in containers
                ],
            ),
            table("Processor time to get one item", ["Container", "Microseconds"], access),
        ],
    )


if __name__ == "__main__":
    main()
