"""``check``: validate its arguments, and describe the loader to the rules."""

import math
import multiprocessing
import numbers
import threading
from dataclasses import replace
from typing import Any

import torch
from torch import distributed
from torch.utils.data import DataLoader, IterableDataset

from loaderlab._torch import copy_loader
from loaderlab.checks import _runner
from loaderlab.checks._inspect.walk import is_loader_iterator
from loaderlab.checks._report import Report
from loaderlab.checks._sandbox import launch, pickling
from loaderlab.checks._settings import Settings
from loaderlab.tracing import Run, unwatch


def check(
    loader: DataLoader, *, training: bool = True, seconds: float = 10, against: Any = None
) -> Report:
    """Run a disposable copy of a loader, and report its bugs with the evidence and a fix.

    The loader, its data and the global random states are left as they were, and no process is
    left behind. :doc:`/checking` has the codes, the exact promise, and the limits.

    Args:
        loader: A ``DataLoader``. If it comes from :func:`~loaderlab.watch`, the check also uses
            what your loop did with it.
        training: ``False`` for an evaluation loader, which should score each row exactly once.
        seconds: About how long to look at most. A small dataset takes less. The time that
            processes take to import torch, where they are not forked, comes on top.
        against: Another loader or dataset, which should share no row with this one.

    Example:
        >>> from loaderlab.toy import ToyDataset
        >>> report = check(DataLoader(ToyDataset(ragged=True), batch_size=4))
        >>> [finding.code for finding in report.findings]
        ['collate-error']
    """
    _validate(loader, training, seconds, against)
    return examine(loader, training=training, seconds=seconds, against=against)


def examine(
    loader: DataLoader, *, training: bool, seconds: float, against: Any, **changes: Any
) -> Report:
    """``check`` without its test of the arguments. ``changes`` replace fields of Settings."""
    plain, run, own_iterator = _idle_copy(loader)
    if against is not None:
        against = _idle_copy(against if isinstance(against, DataLoader) else DataLoader(against))[0]
    # allow_none, because asking without it would fix the default for the rest of the program.
    method = (plain.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
    cls, in_group = type(plain), distributed.is_available() and distributed.is_initialized()
    settings = Settings(
        training=training,
        seconds=float(seconds),
        against=against is not None,
        iterable=isinstance(plain.dataset, IterableDataset),
        workers=plain.num_workers,
        persistent=bool(plain.persistent_workers),
        method=method or multiprocessing.get_all_start_methods()[0],
        batched=plain.batch_sampler is not None,
        prefetch_factor=plain.prefetch_factor or 0,
        shares_by_descriptor=torch.multiprocessing.get_sharing_strategy() == "file_descriptor",
        own_loop=(cls.__iter__, cls.__len__) != (DataLoader.__iter__, DataLoader.__len__),
        own_iterator=own_iterator,
        threads=threading.active_count() > 1,
        ranks=distributed.get_world_size() if in_group else 1,
        sends_definitions=pickling.sends_definitions(),
        main=pickling.importable_main(),
        watched=None if run is None else _watched_keys(run),
        **{name: getattr(plain, name) for name in _SAME_NAME},
    )
    settings = replace(settings, **changes)
    return _runner.account(launch.launch(_runner.run_rules, (plain, against), settings), settings)


_SAME_NAME = ("batch_size", "drop_last", "pin_memory", "in_order", "timeout")


def _validate(loader: object, training: object, seconds: object, against: object) -> None:
    if not issubclass(type(loader), DataLoader):
        raise TypeError(
            f"check() takes a torch DataLoader, but got {type(loader).__name__}. Wrap a dataset "
            "as DataLoader(dataset, ...), with the arguments that you train with."
        )
    if not isinstance(training, bool):
        raise TypeError(f"training is {training!r}, but it must be True or False.")
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"seconds is {seconds!r}, but it must be a number.")
    if not (math.isfinite(seconds) and float(seconds) > 0):
        raise ValueError(f"seconds is {seconds}, but it must be finite and greater than 0.")
    has_rows = hasattr(type(against), "__getitem__") and not isinstance(against, (str, bytes))
    if not (against is None or has_rows or isinstance(against, (DataLoader, IterableDataset))):
        raise TypeError(
            f"against is of type {type(against).__name__}, but it must be a DataLoader or a "
            "dataset, as in check(val_loader, training=False, against=train_loader)."
        )


def _idle_copy(loader: DataLoader) -> tuple[Any, Run | None, bool]:
    """The loader without running iterators, its record if watched, and whether it kept any."""
    plain, run = unwatch(loader)
    plain = copy_loader(plain, type(plain))
    running = [name for name, value in vars(plain).items() if is_loader_iterator(value)]
    vars(plain).update(dict.fromkeys(running))
    return plain, run, bool(running)


def _watched_keys(run: Run) -> list[list[Any]]:
    epochs: list[list[Any]] = [[] for _ in run.epochs]
    for batch in run.batches:
        epochs[batch.epoch].append(batch.indices)
    return epochs
