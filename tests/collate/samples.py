"""Sample classes, datasets and comparisons that the collate tests share.

They stand in a module of their own so that spawned workers can import them.
"""

import dataclasses
from collections import namedtuple
from collections.abc import Mapping

import numpy as np
import torch

Pair = namedtuple("Pair", "tokens label")


@dataclasses.dataclass
class Plain:
    tokens: object
    label: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    tokens: object
    label: object


class Custom:
    """A batch class that is no container."""

    def __init__(self, samples):
        self.stacked = torch.tensor(samples)
        self.twice = [self.stacked, self.stacked]


def first(samples):
    return samples[0]


def load_first(samples):
    samples[0].seek(0)
    return torch.load(samples[0], weights_only=False)


class Echo:
    """A dataset whose item is its index, so that a sampler can carry a job to a worker."""

    def __getitem__(self, index):
        return index


def run_job(job):
    collate, samples = job
    return collate(samples)


def bits(tensor):
    """The bytes of a tensor, so that NaN equals NaN and 0.0 differs from -0.0."""
    plain = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    flat = torch.empty(plain.numel(), dtype=plain.dtype).copy_(plain.reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same(got, wanted):
    """The same types, shapes, dtypes and bits, all the way down."""
    assert type(got) is type(wanted)
    if torch.is_tensor(wanted):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert bits(got) == bits(wanted), f"{got} != {wanted}"
    elif isinstance(wanted, np.ndarray):
        np.testing.assert_array_equal(got, wanted, strict=True)
    elif isinstance(wanted, Mapping):
        assert list(got) == list(wanted)
        for key in wanted:
            assert_same(got[key], wanted[key])
    elif dataclasses.is_dataclass(wanted):
        for field in dataclasses.fields(wanted):
            assert_same(getattr(got, field.name), getattr(wanted, field.name))
    elif isinstance(wanted, (list, tuple)):
        for one, other in zip(got, wanted, strict=True):
            assert_same(one, other)
    else:
        assert got == wanted
