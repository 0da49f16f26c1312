"""Loaders whose workers are not forks, and platforms that have no fork. Each is a real script."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.checks.helpers import Rows, case, load, needs_fork

pytestmark = pytest.mark.timeout(1800)

DEFINITIONS = """
import json, multiprocessing, sys
import numpy as np, psutil, torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from loaderlab import check

class Noisy(Dataset):
    def __init__(self, own):
        self.rng = np.random.default_rng(0) if own else None
        self.reads = torch.zeros(()).share_memory_()
    def __len__(self):
        return 16
    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor(index + (self.rng or np.random).random())

class Unsharded(IterableDataset):
    def __iter__(self):
        return iter(range(8))

def say(loader):
    before = psutil.Process().children()  # On macOS, a shared tensor starts torch's helper.
    report = check(loader, seconds=60)
    codes = [[each.code for each in part] for part in (report.findings, report.advice)]
    print(json.dumps([*codes, len(report.skipped) > 0]))
    print(report, file=sys.stderr)
    assert getattr(loader.dataset, "reads", 0) == 0
    assert psutil.Process().children() == before
"""
CLEAN = [[], [], False]
with_and_without_fork = pytest.mark.parametrize(
    "has_fork", [pytest.param(True, marks=needs_fork), False], ids=["fork exists", "no fork"]
)


def said(folder, body, *, as_file=True):
    code = (
        f"{DEFINITIONS}\nif __name__ == '__main__':\n{textwrap.indent(textwrap.dedent(body), ' ')}"
    )
    (folder / "train.py").write_text(code)
    command = [sys.executable, *(["train.py"] if as_file else ["-c", code])]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


@with_and_without_fork
def test_under_spawn(tmp_path, has_fork):
    body = f"""
        if not {has_fork} and sys.platform == "linux":
            import os
            del os.fork
            multiprocessing.get_all_start_methods = lambda: ["spawn", "forkserver"]
        multiprocessing.set_start_method("spawn")
        say(DataLoader(Noisy(own=False), 4, num_workers=2))
        say(DataLoader(Noisy(own=True), 4, num_workers=2))
        say(DataLoader(Unsharded(), 4, num_workers=2))
        say(DataLoader(Noisy(own=False), 4, num_workers=2, collate_fn=lambda batch: batch))
    """
    assert [line[0] for line in said(tmp_path, body)] == [
        [],
        ["repeated-randomness"],
        ["duplicate-samples"],
        ["not-spawn-safe"],
    ]


@needs_fork
@pytest.mark.parametrize("as_file", [True, False], ids=["script", "prompt"])
def test_a_class_that_a_spawned_worker_could_not_import(tmp_path, as_file):
    body = """
        class UnderTheGuard(Noisy):
            pass
        for dataset in (Noisy(own=False), UnderTheGuard(own=False)):
            say(DataLoader(dataset, 4, num_workers=2, multiprocessing_context="fork"))
    """
    advice = [[], ["not-spawn-safe"], False]
    assert said(tmp_path, body, as_file=as_file) == [CLEAN if as_file else advice, advice]


@with_and_without_fork
def test_a_sampler_need_not_reach_a_worker(tmp_path, has_fork):
    body = f"""
        if not {has_fork} and sys.platform == "linux":
            import os
            del os.fork
        class UnderTheGuard(torch.utils.data.RandomSampler):
            pass
        dataset = Noisy(own=True)
        sampler = UnderTheGuard(dataset)
        sampler.key = lambda index: -index
        if {has_fork}:
            sampler.index = __import__("sqlite3").connect(":memory:")  # It cannot be pickled.
        method = "forkserver" if {has_fork} else "spawn"
        say(DataLoader(dataset, 4, sampler=sampler, num_workers=2, multiprocessing_context=method))
    """
    ((findings, _, is_incomplete),) = said(tmp_path, body)
    assert findings == ["repeated-randomness"] and not (has_fork and is_incomplete)


@needs_fork
def test_a_dataset_of_many_tensors(tmp_path):
    body = """
        rows = [torch.ones(2) * i for i in range(300)]
        for method in ("spawn", "forkserver"):
            say(DataLoader(rows, 4, num_workers=2, multiprocessing_context=method))
    """
    spawned, served = said(tmp_path, body)
    assert spawned == CLEAN and served[0] == ["not-spawn-safe"]


@case(advice="not-spawn-safe", says="dataset.get cannot be pickled")
def test_lambda():
    return load(Rows(lambda index: index), workers=2)


@case(advice="")
def test_lambda_without_workers():
    return load(Rows(lambda index: index))
