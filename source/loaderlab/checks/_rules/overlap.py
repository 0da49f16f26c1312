"""``split-overlap``: rows that both the loader and ``against`` give.

Two rows are the same if they come from the same place: one index of one dataset, one address in
memory, or one file. Equal values alone are only advice, because different rows can be equal.
"""

import bisect
import contextlib
import itertools
import os
import sys
from collections import Counter
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from loaderlab.checks._inspect import fields, generators
from loaderlab.checks._inspect.fields import ARRAYS, SCALARS, digest, label, plain, spread
from loaderlab.checks._inspect.walk import Walk, attributes, is_library
from loaderlab.checks._rules import Rule, Verdicts, found, passed, sampler, skipped
from loaderlab.checks._sandbox.host import Sandbox
from loaderlab.checks._sandbox.probe import Probe
from loaderlab.checks._settings import Settings

_CODE, _FILES, _MEMORY, _MOST_ROWS = "split-overlap", "files", "memory", 2 * sampler.LARGE
_SPLIT_ONCE = """\
# Split once, and take both parts from that one split:
generator = torch.Generator().manual_seed(0)
train_set, val_set = random_split(dataset, [0.8, 0.2], generator=generator)"""
Row = tuple[Any, Any]  # a source, and a position in it


class Side(NamedTuple):
    """The names of one loader's samples, by where they come from and by their values."""

    rows: dict[Row, str]
    values: dict[int, str]  # only those with so many values that none are equal by chance
    whole: bool


def observe(sandbox: Sandbox) -> list[Side]:
    return sandbox.results("comparing the rows", _compare, share=0.15)[0]


def judge(sides: list[Side], settings: Settings) -> Verdicts:
    (ours, theirs), sources = sides, _common_sources(sides)
    shared = {name: theirs.rows[row] for row, name in ours.rows.items() if row in theirs.rows}
    equal = {name: theirs.values[x] for x, name in ours.values.items() if x in theirs.values}
    other = "The training loader" if settings.in_script else "`against`"
    if settings.in_script and shared and shared.keys() == set(ours.rows.values()):
        message = (
            "Every row of this loader is also in the training loader. That is right for a training "
            "score, and wrong for a validation score."
        )
        yield found(_CODE, message, _SPLIT_ONCE, "advice")
        return
    for here, there in itertools.islice((shared or equal).items(), 1):
        example = f"for example, this loader's {here} is its {there}."
        example += " A score on rows that the model was trained on is too good."
        if shared:
            yield found(_CODE, f"{other} has {len(shared):,} of these rows: {example}", _SPLIT_ONCE)
        elif not sources - {_FILES, _MEMORY}:
            message = f"{other} has rows with exactly the values of {len(equal):,} of these:"
            yield found(_CODE, f"{message} {example}", _SPLIT_ONCE, "advice")
    if not sources and not (ours.values and theirs.values):
        yield skipped(
            _CODE, "the rows have different sources, and too few values to match them by."
        )
    part = "only some of the rows were compared. Pass a larger `seconds` to compare more."
    yield passed(_CODE, unless="" if ours.whole and theirs.whole else part)


def _common_sources(sides: list[Side]) -> set[Any]:
    """The sources of both sides, if all samples of one side come from those."""
    ours, theirs = ({source for source, _ in side.rows} for side in sides)
    common = ours & theirs
    known = ({name for row, name in s.rows.items() if row[0] in common} for s in sides)
    return (
        common
        if any(k == set(s.rows.values()) for k, s in zip(known, sides, strict=True))
        else set()
    )


def _compare(probe: Probe) -> list[Side]:
    loaders, sources, sides = (probe.loader, probe.against), dict[int, Any](), []
    keys = [probe.call("the sampler", _keys, loader) for loader in loaders]
    for part, (loader, own) in enumerate(zip(loaders, keys, strict=True), 1):
        rows: dict[Row, str] = {(id(loader.dataset), 0): "the stream"} if own is None else {}
        for key in itertools.takewhile(lambda _: not probe.late(part), own or ()):  # noqa: B023
            rows[_locate(loader.dataset, key, sources)] = label(key)
        sides.append(Side(rows, {}, len(own or ()) < _MOST_ROWS and not probe.late(part)))
    if _common_sources(sides):
        return sides
    return [_read(probe, loaders[i].dataset, keys[i], sides[i], sources, i + 1) for i in (0, 1)]


def _keys(loader: Any) -> Any:
    """Every key that the loader may draw in any epoch, on any rank. ``None`` for a stream."""
    if isinstance(loader.dataset, data.IterableDataset):
        return None
    is_batched = loader.batch_sampler is not None
    inner = top = sampler.unwrap(loader.batch_sampler if is_batched else loader.sampler)[0]
    while sampler.only_batches(inner):
        inner = inner.sampler
    if type(inner) is data.WeightedRandomSampler:
        return inner.weights.nonzero().flatten().tolist()
    if type(inner) in (data.RandomSampler, data.SequentialSampler, data.DistributedSampler):
        return range(min(len(getattr(inner, "data_source", loader.dataset)), _MOST_ROWS))
    keys = itertools.chain.from_iterable(top) if is_batched and inner is top else inner
    return list({plain(key): key for key in itertools.islice(keys, _MOST_ROWS)}.values())


def _locate(dataset: Any, key: Any, sources: dict[int, Any]) -> Row:
    getter = getattr(type(dataset), "__getitem__", None)
    if type(key := plain(key)) is int:
        if isinstance(dataset, data.Subset):
            return _locate(dataset.dataset, dataset.indices[key], sources)
        if getter is data.ConcatDataset.__getitem__:
            part = bisect.bisect_right(ends := dataset.cumulative_sizes, key)
            return _locate(dataset.datasets[part], key - [0, *ends][part], sources)
        rows = dataset.tensors[0] if getter is data.TensorDataset.__getitem__ else dataset
        if isinstance(rows, torch.Tensor) and rows.stride(0):
            start = rows.storage_offset() + key * rows.stride(0)
            return rows.untyped_storage().data_ptr(), start * rows.element_size()
        if isinstance(rows, np.ndarray) and rows.strides[0]:
            owner = rows.base if isinstance(rows.base, np.ndarray) else rows
            return owner.ctypes.data, rows.ctypes.data - owner.ctypes.data + key * rows.strides[0]
    if id(dataset) not in sources:
        sources[id(dataset)] = _source(dataset), dataset  # kept, so that its id stays its own
    return sources[id(dataset)][0], key


def _source(dataset: Any) -> int:
    """The same number for one dataset that was made twice, or copied, with other transforms."""
    own = {k: v for k, v in attributes(dataset).items() if not callable(v) and v is not None}
    columns = [v for v in own.values() if isinstance(v, (*ARRAYS, list))]
    if sampler.length_of(dataset) not in map(sampler.length_of, columns):
        return id(dataset)
    comparable = (*SCALARS, *ARRAYS, list, tuple, dict, PurePath)
    values = (spread(v, 1000) if isinstance(v, list) else v for v in own.values())
    return hash(
        (type(dataset), *(digest(v) if isinstance(v, comparable) else id(v) for v in values))
    )


def _read(probe: Probe, dataset: Any, keys: Any, side: Side, sources: Any, part: int) -> Side:
    """Fetch the samples, and see which inner dataset, stored object or file each comes from."""
    touched: set[Row] = set()

    def on_call(frame: Any, event: str, _: Any) -> None:
        code = frame.f_code
        if event == "call" and code.co_name == "__getitem__" and code.co_argcount == 2:
            inner, key = (frame.f_locals[name] for name in code.co_varnames[:2])
            if isinstance(inner, data.Dataset):
                touched.add(_locate(inner, key, sources))

    def on_open(event: str, args: tuple[Any, ...]) -> None:
        is_ours = event == "open" and sys.getprofile() is on_call
        if is_ours and isinstance(args[0], (str, PurePath)) and not is_library(str(args[0])):
            touched.add((_FILES, os.path.realpath(args[0])))

    def fetch() -> Any:
        sys.setprofile(on_call)
        try:
            return next(stream, probe)
        finally:
            sys.setprofile(None)

    sys.addaudithook(on_open)
    stream = iter(dataset if keys is None else (dataset[key] for key in keys))
    names = map(label, keys) if keys is not None else map("item {}".format, itertools.count())
    known = generators.sources({"dataset": dataset}) if keys is not None else []
    stored = [_span(array) for _, array in Walk({"dataset": dataset}, width=16).of(ARRAYS)]
    rows, values = [], []
    for name in itertools.takewhile(lambda _: not probe.late(part), names):
        generators.pin(known, 0)
        if (sample := probe.call(name, fetch)) is probe:
            break
        if type(dataset) is list and not isinstance(sample, SCALARS):
            touched.add((id(sample), 0))
        for start, _ in map(_span, fields.fields(sample).values()):
            touched.update((_MEMORY, start) for low, high in stored if low <= start < high)
        rows += [(row, name) for row in touched]
        touched.clear()
        if rich := [digest(leaf) for leaf in fields.fields(sample).values() if _is_rich(leaf)]:
            values.append((rich[0], name))
    return Side(side.rows | _unique(rows), _unique(values), side.whole and not probe.late(part))


def _span(array: Any) -> tuple[int, int]:
    """The addresses between which an array lies in memory."""
    with contextlib.suppress(AttributeError, TypeError, RuntimeError):  # not one that numpy can see
        view = array.detach().numpy() if isinstance(array, torch.Tensor) else array
        if isinstance(view, np.ndarray) and view.size:
            extent = sum((n - 1) * step for n, step in zip(view.shape, view.strides, strict=True))
            return view.ctypes.data, view.ctypes.data + extent + 1
    return 0, 0


def _is_rich(leaf: Any) -> bool:
    if isinstance(leaf, (str, bytes)):
        return len(leaf) >= 20
    numbers = fields.numbers_in(np.asarray(leaf) if hasattr(leaf, "getpixel") else leaf)
    return len(np.unique(numbers.flat[:: numbers.size // 997 + 1])) >= (
        3 if numbers.dtype.kind == "f" else 8
    )


def _unique(pairs: list[tuple[Any, str]]) -> dict[Any, str]:
    """A file or a value that several samples of one loader share does not stand for a row."""
    counts = Counter(key for key, _ in pairs)
    return {key: name for key, name in pairs if counts[key] == 1}


RULES = [Rule(_CODE, lambda s: s.against, observe, judge)]
