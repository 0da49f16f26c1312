"""Run by test_reuse.py, in a mount namespace whose /dev/shm is private and holds 16 MiB."""

import os
import signal
import time
import traceback
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader, default_collate

from loaderlab.collate import Collate, Pad, reuse_memory
from tests.collate.reuse_cases import Numbered, holds, slot_of

MIB = 2**20


def used():
    return psutil.disk_usage("/dev/shm").used


def becomes_empty():
    deadline = time.monotonic() + 60
    while used() > MIB // 4 and time.monotonic() < deadline:
        time.sleep(0.02)
    # A living loader's semaphores take a page each, and their names are removed under fork.
    # The OpenMP library of conda-forge's torch keeps a small file of its own there.
    names = [name for name in os.listdir("/dev/shm") if not name.startswith("__KMP_")]
    assert used() <= MIB // 4 and not names, (used(), names)


def load(dataset, collate=default_collate, **options):
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60} | options
    return DataLoader(dataset, collate_fn=reuse_memory(collate), **options)


def slots_of_an_epoch(loader):
    slots = set()
    for number, batch in enumerate(loader):
        assert holds(batch, number)
        slots.add(slot_of(batch))
    assert number == len(loader) - 1
    return len(slots)


def a_loop_that_keeps_nothing_is_bounded():
    peak = max(used() for _ in load(Numbered(100, 150_000)))
    assert 600_000 < peak < 4 * 600_000 + MIB // 4, peak


def short_memory_takes_the_usual_transfer():
    for collate in (default_collate, torch.stack, Collate(Pad(), flat=True)):
        assert slots_of_an_epoch(load(Numbered(10, MIB // 4), collate)) <= 4
        # Four batches of 3.5 MiB fit, but they would leave no room beside a slot.
        assert slots_of_an_epoch(load(Numbered(10, 7 * MIB // 8), collate)) == 10


def free_slots_make_way_for_a_larger_batch():
    def ones(sizes):
        return default_collate([torch.ones(size) for size in sizes])

    sizes = [MIB // 4] * 8
    loader = load(range(4 * MIB), ones, sampler=sizes, persistent_workers=True)
    assert len(list(loader)) == 8 and used() > 8 * MIB
    sizes[:] = [3 * MIB]
    assert [batch.nbytes for batch in loader] == [12 * MIB]


def full_memory_is_torchs_error_and_no_bus_error():
    if torch.__version__ < "2.10":  # Its own transfer ends in a bus error.
        return
    kept, batches = [], iter(load(Numbered(40, MIB // 4)))
    try:
        kept.extend(batches)
    except RuntimeError as error:
        assert "unable to allocate shared memory" in str(error), error
        traceback.clear_frames(error.__traceback__)
    del batches
    for name in Path("/dev/shm").glob("torch_*"):  # torch's failed attempts leave empty files.
        name.unlink()
    assert 12 < len(kept) < 16 and all(map(holds, kept, range(40)))


def a_killed_worker_leaves_nothing():
    batches = iter(load(Numbered(40, MIB // 4)))
    kept = [next(batches) for _ in range(3)]
    (worker,) = batches._workers
    try:
        os.kill(worker.pid, signal.SIGKILL)
        time.sleep(60)
    except RuntimeError as error:  # torch's handler of SIGCHLD raises it.
        assert "is killed by signal" in str(error)
    assert used() >= 3 * MIB and all(map(holds, kept, range(3)))


def a_killed_main_process_leaves_nothing():
    if (main := os.fork()) == 0:
        batches = iter(load(Numbered(40, MIB // 4), num_workers=2))
        kept = [next(batches) for _ in range(3)]
        os.kill(os.getpid(), signal.SIGKILL if used() >= len(kept) * MIB else signal.SIGTERM)
    assert os.waitstatus_to_exitcode(os.waitpid(main, 0)[1]) == -signal.SIGKILL


def a_batch_that_torch_moves_out_of_its_slot_is_not_delivered_again():
    # As when only the main process has this strategy, and it sends the batches on.
    batches = iter(load(Numbered(12)))
    torch.multiprocessing.set_sharing_strategy("file_system")
    kept = [batch.share_memory_() for batch in batches]
    torch.multiprocessing.set_sharing_strategy("file_descriptor")
    assert [int(batch.max()) for batch in kept] == list(range(12))


if __name__ == "__main__":
    assert psutil.disk_usage("/dev/shm").total == 16 * MIB, "Never fill the machine's own /dev/shm."
    torch.set_num_threads(1)
    for case in [
        a_loop_that_keeps_nothing_is_bounded,
        short_memory_takes_the_usual_transfer,
        free_slots_make_way_for_a_larger_batch,
        full_memory_is_torchs_error_and_no_bus_error,
        a_killed_worker_leaves_nothing,
        a_killed_main_process_leaves_nothing,
    ]:
        case()
        becomes_empty()
        print(case.__name__)
    # Last, because it starts torch_shm_manager, which inherits a batch's file and keeps it open.
    a_batch_that_torch_moves_out_of_its_slot_is_not_delivered_again()
