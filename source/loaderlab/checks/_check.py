"""``check``: validate its arguments, and describe the loader to the rules."""

import math
import multiprocessing
import numbers
import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import distributed
from torch.utils.data import DataLoader, Dataset, IterableDataset

from loaderlab._torch import copy_loader, kept_iterators, refuse_collectives
from loaderlab._wrappers import is_a, is_loader, layers
from loaderlab.checks import _frameworks, _runner
from loaderlab.checks._report import Report
from loaderlab.checks._sandbox import launch, pickling
from loaderlab.checks._sandbox.host import Sandbox
from loaderlab.checks._settings import Settings
from loaderlab.tracing import Run, unwatch


def check(
    loader: Iterable[Any], *, training: bool = True, seconds: float = 10, against: Any = None
) -> Report:
    """Run a disposable copy of a loader, and report its bugs with the evidence and a fix.

    The loader, its data and the global random states are left as they were, and no process is
    left behind. :doc:`/checking` has the codes, the exact promise, and the limits.

    Args:
        loader: A ``DataLoader``, or a wrapper around one, such as the loaders of accelerate,
            Fabric, timm and WebDataset. If it comes from :func:`~loaderlab.watch`, the check
            also uses what your loop did with it.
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
    loader: Iterable[Any], *, training: bool, seconds: float, against: Any, **changes: Any
) -> Report:
    """``check`` without its test of the arguments. ``changes`` replace fields of Settings."""
    wrappers = layers(loader, "check")[:-1]
    plain, run = _idle_copy(loader)
    gaps = [*_frameworks.gaps_of(wrappers), *_frameworks.simplify(plain, training)]
    if against is not None:
        is_dataset = isinstance(against, Dataset) and not is_a(against, "webdataset.WebLoader")
        against = DataLoader(against) if is_dataset or not is_loader(against) else against
        against = _idle_copy(against)[0]
        _frameworks.simplify(against, training=True)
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
        own_iterator=kept_iterators(plain),
        threads=threading.active_count() > 1,
        ranks=distributed.get_world_size() if in_group else 1,
        sends_definitions=pickling.sends_definitions(),
        main=pickling.importable_main(),
        watched=None if run is None else _watched_keys(run),
        run=run,
        **{name: getattr(plain, name) for name in _SAME_NAME},
    )
    settings = replace(settings, **changes)
    report = _runner.account(launch.launch(_run_alone, (plain, against), settings), settings)
    _frameworks.admit(report, [*gaps, *_frameworks.needs_other_ranks(report, settings)])
    return report


def _run_alone(sandbox: Sandbox) -> None:
    """In the host. A collective would wait for ever, since a fork has no connection to a rank."""
    refuse_collectives(_frameworks.COLLECTIVE)
    _runner.run_rules(sandbox)


_SAME_NAME = ("batch_size", "drop_last", "pin_memory", "in_order", "timeout")


def _validate(loader: object, training: object, seconds: object, against: object) -> None:
    layers(loader, "check")
    if not isinstance(training, bool):
        raise TypeError(f"training is {training!r}, but it must be True or False.")
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"seconds is {seconds!r}, but it must be a number.")
    if not (math.isfinite(seconds) and float(seconds) > 0):
        raise ValueError(f"seconds is {seconds}, but it must be finite and greater than 0.")
    has_rows = hasattr(type(against), "__getitem__") and not isinstance(against, (str, bytes))
    if not (
        against is None or has_rows or isinstance(against, IterableDataset) or is_loader(against)
    ):
        raise TypeError(
            f"against is of type {type(against).__name__}, but it must be a DataLoader or a "
            "dataset, as in check(val_loader, training=False, against=train_loader)."
        )


def _idle_copy(loader: object) -> tuple[Any, Run | None]:
    """The ``DataLoader`` without wrappers or running iterators, and its record if watched."""
    unwatched, run = unwatch(loader)
    plain = layers(unwatched, "check")[-1]
    return copy_loader(plain, type(plain)), run


def _watched_keys(run: Run) -> list[list[Any]]:
    epochs: list[list[Any]] = [[] for _ in run.epochs]
    for batch in run.batches:
        epochs[batch.epoch].append(batch.indices)
    return epochs
