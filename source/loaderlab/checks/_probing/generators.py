"""Read, seed and follow the random generators that a dataset can draw from."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loaderlab.checks._probing.samples import digest
from loaderlab.checks._probing.walk import Walk

_KINDS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_GLOBALS: dict[str, Any] = {
    "torch's global generator": torch.default_generator,
    "numpy's global generator": np.random.random.__self__,  # type: ignore[attr-defined]
    "Python's global generator": random.random.__self__,  # type: ignore[attr-defined]
}
_MOST = 64


@dataclass(frozen=True)
class Source:
    """A generator of any library.

    Attributes:
        name: Where it is held.
        is_global: Whether it is one of the three that torch seeds in each worker.
    """

    name: str
    generator: Any
    is_global: bool

    def save(self) -> Any:
        """The whole state."""
        generator = self.generator
        if isinstance(generator, np.random.BitGenerator):
            return generator.state
        return (
            generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
        )

    def restore(self, saved: Any) -> None:
        """Go back to a saved state."""
        if isinstance(self.generator, np.random.BitGenerator):
            self.generator.state = saved
        elif isinstance(self.generator, random.Random):
            self.generator.setstate(saved)
        else:
            self.generator.set_state(saved)

    def state(self) -> int:
        """A digest of the state, which any draw changes."""
        saved = self.save()
        if isinstance(self.generator, random.Random):
            return hash(saved[1])
        return digest(saved if isinstance(saved, torch.Tensor) else pickle.dumps(saved))

    def seed(self, seed: int) -> None:
        """Restart it, in place."""
        if isinstance(self.generator, torch.Generator):
            self.generator.manual_seed(seed)
        elif isinstance(self.generator, np.random.BitGenerator):
            self.generator.state = type(self.generator)(seed).state
        else:
            self.generator.seed(seed)

    @property
    def recipe(self) -> str:
        """Code that makes a generator of this kind from ``seed``."""
        if isinstance(self.generator, torch.Generator):
            return "torch.Generator().manual_seed(seed)"
        if isinstance(self.generator, random.Random):
            return "random.Random(seed)"
        if isinstance(self.generator, np.random.RandomState):
            return "np.random.RandomState(seed % 2**32)"
        return "np.random.default_rng(seed)"


def sources(roots: dict[str, Any]) -> list[Source]:
    """The three global generators, and those that ``roots`` can reach."""
    found = {id(each): Source(name, each, True) for name, each in _GLOBALS.items()}
    names = set(_GLOBALS)
    # Left out: the bit generator inside a RandomState, which is the same stream again.
    inner = {id(np.random.get_bit_generator())}  # type: ignore[attr-defined]
    for name, each in Walk(roots).of((*_KINDS, random.Random, torch.Generator)):
        if isinstance(each, np.random.RandomState):
            inner.add(id(getattr(each, "_bit_generator", None)))
        each = each.bit_generator if isinstance(each, np.random.Generator) else each
        if id(each) in found or id(each) in inner or isinstance(each, random.SystemRandom):
            continue
        name = f"{name} ({len(found)})" if name in names else name
        names.add(name)
        found[id(each)] = Source(name, each, False)
    return list(found.values())[:_MOST]


def pin(generators: list[Source], seed: int) -> None:
    """Seed them all, so that the next fetch draws the same numbers as last time."""
    for position, source in enumerate(generators):
        source.seed(seed * _MOST + position)


@contextlib.contextmanager
def pinned(generators: list[Source]) -> Iterator[None]:
    """Seed them all for the length of a block."""
    saved = [source.save() for source in generators]
    pin(generators, 0)
    try:
        yield
    finally:
        for source, state in zip(generators, saved, strict=True):
            source.restore(state)


def states(generators: list[Source]) -> dict[str, int]:
    """The state of each, by name."""
    return {source.name: source.state() for source in generators}
