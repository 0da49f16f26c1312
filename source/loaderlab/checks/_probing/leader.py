"""The processes of a session: a leader that stands for the main process, and its workers."""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import time
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from multiprocessing.managers import BaseProxy
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from loaderlab.checks._probing import copies, generators, isolate
from loaderlab.checks._probing.probe import Probe, Task, explain
from loaderlab.checks._probing.walk import Walk


@dataclass
class Route:
    """How a session's processes start and come by the loader.

    Attributes:
        loader: The loader itself if leaders are forked, else the file that holds its pickle.
        leaders: The start method of leaders.
        workers: The start method of workers.
        began: When the check began, by the calendar.
        by_value: Whether to send the definitions in ``__main__``, and not import them again.
        proxies: Whether the loader holds ``Manager`` objects.
    """

    loader: Any
    leaders: str
    workers: str
    began: float
    by_value: bool = True
    proxies: bool = False


class Workers(BaseContext):
    """A start method for a ``DataLoader`` that lists its processes and sends them parcels."""

    def __init__(self, route: Route) -> None:
        self._name = route.workers
        self.route = route
        self.started: list[Any] = []

    def Process(self, target: Any, args: tuple[Any, ...]) -> Any:
        call = functools.partial(_start_worker, self.route.workers, self.route.began, target, args)
        context: Any = multiprocessing.get_context(self.route.workers)
        self.started.append(context.Process(target=copies.Parcel(call, self.route.by_value)))
        return self.started[-1]


def lead(route: Route, task: Task) -> NoReturn:
    """Make a private copy of the loader, and run the task on it."""
    signal.signal(signal.SIGTERM, lambda *_: leave())
    try:
        loader = _private_loader(route, task)
        generators.pin(generators.sources({}), task.seed)
        if task.before is not None:
            task.before(loader)
        if task.workers:
            _run_workers(loader, route, task)
        else:
            batched = loader.batch_sampler is not None
            probe = Probe(task, None, loader.dataset, loader.collate_fn, batched)
            probe.loader, probe.context = loader, Workers(route)
            probe.run()
    except BaseException as error:
        (task.folder / "failure").write_text(explain(error), "utf-8", "replace")
    leave()


def _private_loader(route: Route, task: Task) -> Any:
    torch.set_num_threads(1)  # A fork has none of its parent's threads, and would wait for them.
    if "file_descriptor" in torch.multiprocessing.get_all_sharing_strategies():
        torch.multiprocessing.set_sharing_strategy("file_descriptor")  # leaves nothing if killed
    if "forkserver" in (route.leaders, route.workers):
        from multiprocessing import forkserver

        # The server is the host's child. Asked from here, multiprocessing would start another.
        vars(forkserver)["_forkserver"].ensure_running = lambda: None
    isolate.private_later_maps(route.began)
    if route.leaders == "fork":
        isolate.private_memory()
        isolate.private_files()
        loader = route.loader
        if route.workers != "fork" and task.arguments.get("starts_workers", task.workers):
            # Such workers would be handed the original shared memory, by its descriptor.
            loader = copies.load(copies.private_copy(loader, by_value=False))
    else:
        loader = copies.load(Path(route.loader).read_bytes())
    if route.proxies:
        proxies = [proxy for _, proxy in Walk({"loader": loader}).of(BaseProxy)]
        isolate.private_proxies(proxies, route.workers)
    return loader


def _run_workers(loader: Any, route: Route, task: Task) -> None:
    context = Workers(route)
    go = context.Event()
    batched = loader.batch_sampler is not None
    work = functools.partial(_work, task, go, loader.worker_init_fn, loader.collate_fn, batched)
    # The job runs as the worker_init_fn of real workers, so they are seeded as the user's would
    # be, and get_worker_info().dataset is the user's own dataset.
    stand_in = DataLoader(
        loader.dataset,
        sampler=None if isinstance(loader.dataset, IterableDataset) else [],
        num_workers=task.workers,
        worker_init_fn=work,
        multiprocessing_context=context,
    )
    _running.append(iter(stand_in))
    if hasattr(signal, "SIGCHLD"):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler raises when a worker dies
    go.set()
    running, request = dict(enumerate(context.started)), task.folder / "request"
    while running:
        if request.exists():
            function, args = pickle.loads(request.read_bytes())
            function(loader, *args)
            request.unlink()
        for worker, process in list(running.items()):
            if process.exitcode is not None:
                (task.folder / "exit").write_text(str(running.pop(worker).exitcode))
                (task.folder / "exit").rename(task.folder / f"{worker}.exit")
        time.sleep(0.003)


_running: list[Any] = []  # Never freed: an iterator's destructor waits for its workers.


def _start_worker(method: str, began: float, target: Any, args: tuple[Any, ...]) -> None:
    if method == "fork":
        isolate.private_files()  # or one fault, a shared handle, would show as many
    else:
        isolate.private_later_maps(began)
    target(*args)


def _work(task: Task, go: Any, init: Any, collate_fn: Any, batched: bool, worker: int) -> None:
    go.wait()
    info = get_worker_info()
    assert info is not None
    probe = Probe(task, worker, info.dataset, collate_fn, batched)
    probe.run(init)
    os._exit(0)


def end(processes: list[psutil.Process]) -> None:
    """Kill these processes, and wait a moment for them."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.wait(0.2 if process.ppid() == os.getpid() else 0)


def leave() -> NoReturn:
    """End this process and all under it, freeing named semaphores but running no exit handler."""
    try:
        # Or a second call, from the handler, could exit with a semaphore half freed.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        children = psutil.Process().children(recursive=True)
        end([child for child in children if not _is_tracker(child)])
        for key, finalizer in list(vars(multiprocessing.util)["_finalizer_registry"].items()):
            if key[0] == 0:  # Other priorities join threads and ask managers, which may hang.
                with contextlib.suppress(Exception):
                    finalizer()
        end(children)
    finally:
        os._exit(0)


def _is_tracker(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return "resource_tracker" in " ".join(process.cmdline()[-1:])
    return False
