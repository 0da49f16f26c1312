"""What can be read from a loader without running it: where it was made, and its settings."""

import contextlib
import inspect
import itertools
import os
import sys
from pathlib import PurePath
from types import FrameType
from typing import Any

import numpy as np
from torch import distributed
from torch.utils import data

from loaderlab._run._clues import mark
from loaderlab.checks._inspect.fields import spread
from loaderlab.checks._inspect.walk import attributes, is_library

_SETTINGS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory", "in_order")
_WHOLE = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MOST_ROWS = 2_000_000
_MOST_ATTRIBUTES = 2000


def made_at(frame: FrameType | None, start_folder: str) -> str:
    """The nearest line of the user's own, as in ``train.py:41``, outside any loader's methods."""
    frames = []
    while frame is not None:
        code = frame.f_code
        is_method = code.co_name in ("__init__", "__iter__") and code.co_argcount
        is_inside = is_method and isinstance(frame.f_locals.get("self"), data.DataLoader)
        if not is_inside and not code.co_filename.startswith(("<frozen", _PACKAGE)):
            frames.append(frame)
            if not is_library(code.co_filename):
                break
        frame = frame.f_back
    if not frames:
        return "an unknown line"
    frame = frames[0] if is_library(frames[-1].f_code.co_filename) else frames[-1]
    file = PurePath(os.path.abspath(frame.f_code.co_filename))
    name = file.relative_to(start_folder) if file.is_relative_to(start_folder) else file.name
    return f"{PurePath(name).as_posix()}:{frame.f_lineno}"


def rebuilt_from(loader: data.DataLoader, frame: FrameType | None) -> data.DataLoader | None:
    """The loader that a library was given, if it is now making ``loader`` from that one."""
    datasets = (loader.dataset, attributes(loader.dataset).get("dataset"))
    while frame is not None:
        file = frame.f_code.co_filename
        # An __init__ of the user's may be that of a subclass, which the library has called.
        is_users = not (file.startswith(_PACKAGE) or is_library(file))
        if is_users and frame.f_code.co_name == "__init__":
            frame = frame.f_back
            continue
        if is_users:
            return None
        arguments = inspect.getargvalues(frame)
        for value in map(arguments.locals.get, arguments.args):
            own = attributes(value) if issubclass(type(value), data.DataLoader) else {}
            if (
                value is not loader
                and "dataset" in own
                and any(own["dataset"] is d for d in datasets)
            ):
                return value
        frame = frame.f_back
    return None


def is_for_dispatcher(frame: FrameType | None) -> bool:
    """Whether accelerate is making a loader that rank 0 reads for all ranks."""
    for _ in range(8):
        if frame is None or frame.f_code.co_qualname == "DataLoaderDispatcher.__init__":
            return frame is not None
        frame = frame.f_back
    return False


def rank_of(loader: data.DataLoader) -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    with contextlib.suppress(KeyError, ValueError):
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if sys.modules["multiprocessing"].parent_process():
        for sampler in _samplers(loader):
            if isinstance(sampler, data.DistributedSampler):
                return sampler.rank, sampler.num_replicas
    return 0, 1


def length_of(dataset: Any) -> int | None:
    """A stream is not asked, because it may read all its data to answer."""
    with contextlib.suppress(Exception):
        return None if isinstance(dataset, data.IterableDataset) else len(dataset)
    return None


def settings_of(loader: data.DataLoader) -> dict[str, Any]:
    """The settings that the report shows."""
    samplers = _samplers(loader)
    sizes = (attributes(each).get("batch_size") for each in (loader, *samplers))
    names = [type(each).__name__ for each in samplers if type(each) is not data.BatchSampler]
    return {
        "class": type(loader).__name__,
        "batch_size": next((size for size in sizes if type(size) is int), None),
        "sampler": None if _is_stream(loader) else " over ".join(names),
        "drop_last": any(attributes(each).get("drop_last") is True for each in (loader, *samplers)),
        **{name: attributes(loader).get(name) for name in _SETTINGS},
        "collate_fn": getattr(loader.collate_fn, "__name__", type(loader.collate_fn).__name__),
    }


def intent_of(loader: data.DataLoader) -> dict[str, Any]:
    """What the loader's samplers are meant to do, as their types and attributes tell."""
    samplers = _samplers(loader)
    inner, own = samplers[-1], [attributes(each) for each in samplers]
    divisions = sum(
        any(type(each.get(name)) is int and each[name] > 1 for name in _RANK_COUNTS) for each in own
    )
    source = own[-1].get("data_source", own[-1].get("dataset"))
    is_whole = isinstance(inner, _WHOLE) and length_of(source) == length_of(loader.dataset)
    told = [loader.dataset] if _is_stream(loader) else samplers
    return {
        "iterable": _is_stream(loader),
        "divisions": divisions,
        "covers": divisions > 1 or (is_whole and own[-1].get("_num_samples") is None),
        "repeats": any(
            each.get("replacement") is True or "weights" in each or "num_repeats" in each
            for each in own
        ),
        "shuffles": isinstance(inner, _RANDOM) or any(each.get("shuffle") is True for each in own),
        "by_epoch": any(hasattr(type(each), "set_epoch") for each in told),
        "by_accelerate": any(type(s).__module__.startswith("accelerate.") for s in samplers),
    }


_RANK_COUNTS = ("num_replicas", "world_size", "num_processes")


def has_stock_order(loader: data.DataLoader) -> bool:
    """Whether its order comes from a library's samplers, which begin each pass anew."""
    libraries = {type(each).__module__.partition(".")[0] for each in _samplers(loader)}
    return not _is_stream(loader) and libraries <= {"torch", "accelerate"}


def _is_stream(loader: data.DataLoader) -> bool:
    return isinstance(loader.dataset, data.IterableDataset)


def _samplers(loader: data.DataLoader) -> list[Any]:
    """The sampler and those inside it, from the outside in."""
    chain: list[Any] = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while len(chain) < 8:
        own = attributes(chain[-1])
        # Lightning puts a sampler into a dataset, and gives that to a DistributedSampler.
        inside = (own.get("batch_sampler"), own.get("sampler"))
        inside += (attributes(own.get("dataset")).get("_sampler"),)  # type: ignore[assignment]
        if (inner := next((each for each in inside if each is not None), None)) is None:
            break
        chain.append(inner)
    return chain


def under_subsets(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """The dataset under any ``Subset``, and the row of it that each index stands for."""
    rows = None
    with contextlib.suppress(TypeError, ValueError, IndexError):  # keys that are not numbers
        while isinstance(dataset, data.Subset) and len(dataset.indices) <= _MOST_ROWS:
            indices = np.asarray(dataset.indices, np.int64)
            dataset, rows = dataset.dataset, indices if rows is None else indices[rows]
    return dataset, rows


def digest_of(dataset: Any) -> int:
    """A number that is the same on two ranks if their datasets hold the same plain values."""
    waiting, found = [dataset], []
    for each in itertools.islice(waiting, _MOST_ATTRIBUTES):  # The list grows.
        if type(each) in (list, tuple):
            waiting += spread(each, 16)
        elif type(each) is dict:
            waiting += itertools.islice(each.values(), 32)
        elif isinstance(each, PurePath):
            waiting.append(str(each))
        elif (value := mark(each)) is not None:
            found.append(value)
        elif not callable(each) and not inspect.ismodule(each):
            waiting.append(attributes(each))
    return hash(tuple(found))
