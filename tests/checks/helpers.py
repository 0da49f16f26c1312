"""A case is a function that makes a loader, with exactly what the check must say of it."""

import inspect
import sys

import pytest
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from loaderlab.checks import check
from loaderlab.checks._sandbox import isolate

needs_fork = pytest.mark.skipif(
    not isolate.can_fork(), reason="only on Linux does the check fork; see test_without_fork.py"
)
not_on_windows = pytest.mark.skipif(
    sys.platform == "win32", reason="each check would take minutes; see test_without_fork.py"
)
#: A budget that a small loader never uses up, however busy the machine.
AMPLE = 60


def load(dataset, batch_size=4, workers=0, **options):
    if workers:
        options.setdefault("multiprocessing_context", "fork")
    return DataLoader(dataset, batch_size=batch_size, num_workers=workers, **options)


def codes(entries):
    return sorted(entry.code for entry in entries)


def skipped_codes(report):
    """On macOS, without the code that the check can examine only in a fork."""
    lines = (line for line in report.skipped if isolate.can_fork() or "cannot fork" not in line)
    return sorted(code for line in lines for code in line.split(":")[0].split(", "))


def case(findings="", *, says="", advice=None, skipped="", training=True, seconds=AMPLE):
    """Turn a function that returns a loader into a test.

    ``skipped=...`` accepts anything skipped. Advice is compared only if it is given.
    """

    def decorate(make):
        def test(**fixtures):
            report = check(make(**fixtures), training=training, seconds=seconds)
            assert codes(report.findings) == sorted(findings.split()), str(report)
            messages = " ".join(each.message for each in report.findings + report.advice)
            assert says in messages, str(report)
            if advice is not None:
                assert codes(report.advice) == sorted(advice.split()), str(report)
            if seconds < AMPLE and skipped is not ...:  # A busy machine may skip more.
                assert set(skipped_codes(report)) >= set(skipped.split()), str(report)
            elif skipped is not ...:
                assert skipped_codes(report) == sorted(skipped.split()), str(report)
            assert "the check failed" not in " ".join(report.skipped)

        test.__signature__ = inspect.signature(make)
        test.__name__ = make.__name__
        test.pytestmark = getattr(make, "pytestmark", [])
        return not_on_windows(test)

    return decorate


class Rows(Dataset):
    """Sample ``i`` is ``get(i)``."""

    def __init__(self, get=int, size=16):
        self.get, self.size = get, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.get(index)


class Stream(IterableDataset):
    """A pass is ``items(worker, workers)``."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        info = get_worker_info()
        return iter(self.items(info.id, info.num_workers) if info else self.items(0, 1))
