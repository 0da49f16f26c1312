"""Run a function on several ``torch.distributed`` ranks, from a script or a notebook."""

import contextlib
import gc
import itertools
import math
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from loaderlab._setup import setup

__all__ = ["run_ranks"]

_Result = TypeVar("_Result")
_Outcome = tuple[bool, Any]  # (True, the pickled result) or (False, the text of the error)

_calls = itertools.count()
# Seconds that the other ranks get after one has failed. Elsewhere they fail too, but on Windows a
# rank in a collective may not notice that another has ended.
_AFTER_AN_ERROR = 10 if sys.platform == "win32" else math.inf


def run_ranks(
    function: Callable[[], _Result], *, num_replicas: int = 2, timeout: float = 120
) -> list[_Result]:
    """Call ``function()`` on each rank of a new process group, and return the results by rank.

    It is made for lessons and experiments. The ranks are child processes. They use gloo on
    the loopback interface and meet through a temporary file, so no outside port is opened.
    For a function defined in a notebook or an unguarded script, call ``loaderlab.setup()``
    first. Under ``torchrun`` the processes exist already: each calls ``function`` itself,
    and each gets all the results.

    Args:
        function: Takes no arguments. Its result must pickle.
        num_replicas: The number of ranks. Under ``torchrun`` it must match.
        timeout: Seconds after which the child processes are stopped. Under ``torchrun``,
            the longest wait for another rank.

    Raises:
        RuntimeError: If a rank raises or dies. The message holds each such rank's error.
        TimeoutError: If a child process is still running after ``timeout``.

    Example:
        >>> run_ranks(torch.distributed.get_rank)
        [0, 1]
    """
    if num_replicas < 1:
        raise ValueError(f"num_replicas must be at least 1, but is {num_replicas}.")
    if dist.is_initialized():
        raise RuntimeError("This process is in a process group already. Call the function itself.")
    run = _join_torchrun if dist.is_torchelastic_launched() else _start_ranks
    outcomes = run(function, num_replicas, timeout)
    if errors := [f"Rank {rank} {text}" for rank, (ok, text) in enumerate(outcomes) if not ok]:
        raise RuntimeError("\n".join(errors))
    return [pickle.loads(result) for _, result in outcomes]


def _call(
    function: Callable[[], Any], store: dist.Store, rank: int, size: int, timeout: float
) -> _Outcome:
    limit = timedelta(seconds=timeout)
    try:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
        dist.barrier()  # No rank may finish and hang up while another is still connecting.
        return True, pickle.dumps(function())
    except Exception as error:
        # The same layout as the error from a DataLoader's worker.
        return False, (
            f"raised {type(error).__name__}.\nOriginal {traceback.format_exc(chain=False).strip()}"
        )


def _hang_up() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()  # A model left in a reference cycle would keep the connections open.


def _join_torchrun(function: Callable[[], Any], size: int, timeout: float) -> list[_Outcome]:
    store, rank, launched = next(dist.rendezvous("env://"))
    if launched != size:
        raise ValueError(
            f"torchrun started {launched} ranks, but num_replicas is {size}. "
            f"Run it with --nproc-per-node {size}."
        )
    # This module's functions take the default group as a default argument. Imported later,
    # as DistributedDataParallel would, they would keep the first group's connections open.
    __import__("torch.distributed.nn.functional")
    call = next(_calls)
    outcome = _call(function, dist.PrefixStore(f"run/{call}", store), rank, size, timeout)
    _hang_up()

    # A group of its own, since the first may have broken.
    outcomes: list[Any] = [None] * size
    store = dist.PrefixStore(f"results/{call}", store)
    ok, text = _call(lambda: dist.all_gather_object(outcomes, outcome), store, rank, size, timeout)
    _hang_up()
    if not ok:
        raise RuntimeError(f"Collecting the results on rank {rank} {text}")
    return outcomes


def _start_ranks(function: Callable[[], Any], size: int, timeout: float) -> list[_Outcome]:
    outcomes: dict[int, _Outcome] = {}
    processes, pipes = [], {}
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(size):
                reader, writer = multiprocessing.Pipe(duplex=False)
                pipes[reader] = rank
                with writer:
                    args = (function, os.path.join(folder, "store"), rank, size, timeout, writer)
                    # Not a daemon, which could not start a loader's workers.
                    process = multiprocessing.Process(target=_be_rank, args=args)
                    process.start()
                processes.append(process)
            while waiting := [pipe for pipe, rank in pipes.items() if rank not in outcomes]:
                left = max(0, deadline - time.monotonic())
                gives_up = left > _AFTER_AN_ERROR and not all(ok for ok, _ in outcomes.values())
                ready = wait(waiting, _AFTER_AN_ERROR if gives_up else left)
                if gives_up and not ready:
                    stopped = (False, "was still running after another rank's error.")
                    return [outcomes.get(rank, stopped) for rank in range(size)]
                if not ready:
                    late = [pipes[pipe] for pipe in waiting]
                    errors = [f"\nRank {r} {text}" for r, (ok, text) in outcomes.items() if not ok]
                    raise TimeoutError(
                        f"Ranks {late} were still running after {timeout} seconds. They may be "
                        "waiting for each other; if they are only slow, raise timeout."
                        + "".join(errors)
                    )
                for pipe in (each for each in waiting if each in ready):
                    rank = pipes[pipe]
                    try:
                        outcomes[rank] = pipe.recv()
                    except EOFError:
                        processes[rank].join()
                        raise RuntimeError(
                            f"Rank {rank} died with exit code {processes[rank].exitcode}. "
                            "Any error that it gave is on its stderr."
                        ) from None
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
        finally:
            for process in processes:
                _stop(process)
            for pipe in pipes:
                pipe.close()
    return [outcomes[rank] for rank in range(size)]


def _stop(rank: BaseProcess) -> None:
    """Kill a rank and its workers. One that is still starting would not notice the rank's end."""
    workers: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        if rank.is_alive():
            workers = psutil.Process(rank.pid).children(recursive=True)
    rank.kill()
    for worker in workers:
        with contextlib.suppress(psutil.Error):
            # On macOS, torch's helper frees the shared memory of the others, and then ends.
            if not (psutil.POSIX and worker.name() == "torch_shm_manager"):
                worker.kill()
    rank.join()


def _loopback_interface() -> str:
    return next(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(each.address == "127.0.0.1" for each in addresses)
    )


def _be_rank(
    function: Callable[[], Any], path: str, rank: int, size: int, timeout: float, pipe: Any
) -> None:
    torch.set_num_threads(1)  # As torchrun does. A forked copy of a thread pool would hang.
    if not hasattr(sys.modules["__main__"], "__file__"):
        setup()  # This rank has no script for its workers to import, so it passes definitions on.
    os.environ["GLOO_SOCKET_IFNAME"] = _loopback_interface()
    pipe.send(_call(function, dist.FileStore(path, size), rank, size, timeout))
    if dist.is_initialized():
        dist.destroy_process_group()
