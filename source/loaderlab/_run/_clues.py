"""Note, in the process that makes a batch, which samples it had and which random numbers."""

import contextlib
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from loaderlab._torch import Fetch
from loaderlab.checks._inspect import generators
from loaderlab.checks._inspect.fields import SCALARS, Digests, fields, spread
from loaderlab.tracing._stamps import Stamper

#: How many samples of a pass are marked in each process. A stream has no indices to go by.
_MARKED = {"stream": 1024, "indexed": 64}
_MARKING_SECONDS = 0.1
_VALUES = 256  # of an array; enough to tell two samples apart
_FIELDS = 8


@dataclass
class Clues:
    items: list[Digests] = field(default_factory=list)
    all_items: bool = False  # whether `items` has each sample of the batch
    draws: dict[str, int] | None = None  # the state of each generator that the batch drew from


class ClueHook:
    """A fetch hook whose batches are ``(batch, Stamped, Clues or None)``."""

    def __init__(self, stamper: Stamper, *, follows_draws: bool) -> None:
        self.stamper, self.follows_draws = stamper, follows_draws

    def __call__(self, fetch: Fetch, collate_fn: Fetch) -> tuple[Fetch, Fetch]:
        batched, iterable, info = self.stamper.batched, self.stamper.iterable, get_worker_info()
        left, seconds, count = _MARKED["stream" if iterable else "indexed"], 0.0, 0
        samples: list[Any] = []
        # A stream may rightly shuffle alike on all ranks as it starts, so its first batch is left.
        followed = int(iterable) if self.follows_draws and (info is None or not info.id) else -1

        def noting_collate(given: Any) -> Any:
            if left > 0:
                samples[:] = given if batched and type(given) is list else [given]
            return collate_fn(given)

        stamped_fetch, timed_collate = self.stamper(fetch, noting_collate)

        def fetch_with_clues(request: Any) -> Any:
            nonlocal left, seconds, count
            before = _Draws(info.dataset if info else None) if count == followed else None
            count += 1
            batch, stamped = stamped_fetch(request)
            if left <= 0 and before is None:
                return batch, stamped, None
            start, clues = perf_counter(), Clues()
            with contextlib.suppress(Exception):  # A sample or a generator may be anything.
                clues.draws = before.since() if before else None
                clues.items = list(map(marks, samples[:left]))
                clues.all_items = 0 < len(samples) <= left
            seconds += perf_counter() - start
            left = left - max(len(samples), 1) if seconds < _MARKING_SECONDS else 0
            samples.clear()
            return batch, stamped, clues

        return fetch_with_clues, timed_collate


class _Draws:
    """The global random generators, and in a worker also those that its dataset holds."""

    def __init__(self, dataset: Any) -> None:
        self._sources: list[generators.Source] = []
        self._states, self._seed = dict[str, int](), torch.initial_seed()
        with contextlib.suppress(Exception):  # The user's generators may be of any subclass.
            sources = generators.sources({"dataset": dataset})
            self._sources, self._states = sources, generators.states(sources)

    def since(self) -> dict[str, int]:
        """A number for each generator that was used: the same where it gave the same numbers."""
        draws = {}
        for source in self._sources:
            before, after = self._states[source.name], source.state()
            # A sample that seeds a generator from its index does not depend on the state before.
            is_torch = source.generator is torch.default_generator
            went_on = is_torch and torch.initial_seed() == self._seed
            if before != after:
                draws[source.name] = before if went_on else hash((before, after))
        return draws


def marks(sample: Any) -> Digests:
    """A cheap checksum for each plain field. It calls no method of the user's objects."""
    found = {path: mark(leaf) for path, leaf in list(fields(sample).items())[:_FIELDS]}
    return {path[:80]: value for path, value in found.items() if value is not None}


def mark(leaf: Any) -> int | None:
    if isinstance(leaf, torch.Tensor):
        with contextlib.suppress(TypeError, RuntimeError):  # on a GPU, or a dtype that numpy lacks
            leaf = torch.Tensor.numpy(leaf.detach())
    if isinstance(leaf, np.ndarray):
        step = (leaf.size // _VALUES) | 1  # odd, so that it does not stay in one column
        return zlib.crc32(leaf.flat[::step].tobytes()) if leaf.dtype != object else None
    if type(leaf) in (list, tuple):
        return _checksum(each for each in spread(leaf, _VALUES) if isinstance(each, SCALARS))
    if isinstance(leaf, bytes):
        return zlib.crc32(leaf[:: len(leaf) // 4096 + 1])
    return _checksum([leaf]) if isinstance(leaf, SCALARS) else None


def _checksum(values: Iterable[Any]) -> int:
    return zlib.crc32(repr(list(values)).encode(errors="replace"))
