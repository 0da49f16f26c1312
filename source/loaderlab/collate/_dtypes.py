"""Choosing one dtype for a batch, and converting to it without losing a value."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

# torch.promote_types knows none of these; cast() catches a uint64 that int64 cannot hold.
_PROMOTED_AS = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}
_SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]


class LostValue(Exception):
    """``args[0]`` is a value that would not survive a conversion to the dtype ``args[1]``."""


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def promote(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The dtype that torch's arithmetic would give to a mixture of these."""
    distinct = set(dtypes)
    if len(distinct) == 1:
        return distinct.pop()
    known = [
        torch.float32 if d.is_floating_point and d.itemsize == 1 else _PROMOTED_AS.get(d, d)
        for d in distinct
    ]
    return functools.reduce(torch.promote_types, known)


def always_fits(source: torch.dtype, target: torch.dtype) -> bool:
    if source in (target, torch.bool):
        return True
    if is_inexact(source):
        return source.is_floating_point and target == torch.float64
    if is_inexact(target):
        return source.itemsize == 1 and target.itemsize > 1
    return target in _SIGNED and target.itemsize > source.itemsize


def _as_numpy(tensor: Tensor) -> np.ndarray:
    """An exact copy in a dtype that numpy has."""
    wide = tensor.dtype
    if is_inexact(wide):
        wide = torch.complex128 if wide.is_complex else torch.float64
    return tensor.detach().to("cpu", wide, copy=True).numpy(force=True).reshape(-1)


def cast(tensor: Tensor, dtype: torch.dtype, *, round_integers: bool) -> Tensor:
    """Convert, or raise ``LostValue``.

    A float may be rounded to a narrower float, and an integer too if ``round_integers``.
    Nothing may wrap round, overflow, or lose its fraction or its imaginary part.
    """
    if always_fits(tensor.dtype, dtype) or tensor.is_meta:
        return tensor.to(dtype)
    result = (tensor.real if tensor.is_complex() and not dtype.is_complex else tensor).to(dtype)
    before, after = _as_numpy(tensor), _as_numpy(result)
    with np.errstate(all="ignore"):
        if not is_inexact(dtype):
            lost = before != after
        elif is_inexact(tensor.dtype) or round_integers:
            lost = np.isfinite(before) != np.isfinite(after)
            if dtype.itemsize == 1:  # some 8-bit floats saturate, or have no infinity
                limit = torch.finfo(dtype).max
                lost |= (np.abs(before) > limit) & (before != after)
            if tensor.is_complex() and not dtype.is_complex:
                lost |= before.imag != 0
        else:
            # Compared as integers too: numpy would round both sides to float64.
            lost = (before != after) | (before != after.real.astype(before.dtype))
    if lost.any():
        raise LostValue(before[lost.argmax()].item(), dtype)
    return result


def exact(number: complex) -> Tensor:
    """A Python number as a tensor without dimensions, unrounded."""
    dtype = torch.complex128 if isinstance(number, complex) else torch.float64
    if isinstance(number, int):
        if -(2**63) <= number < 2**64:
            dtype = torch.int64 if number < 2**63 else torch.uint64
        elif number.bit_length() < 1024 and float(number) == number:
            number = float(number)
        else:
            raise LostValue(number, torch.int64)
    return torch.tensor(number, dtype=dtype, device="cpu")


def fill_value(value: complex, dtype: torch.dtype) -> Tensor:
    """The padding value in ``dtype``, or ``LostValue``. The result is shared: read only."""
    return _fill_value(value, math.copysign(1, value.real) if value == 0 else None, dtype)


@functools.lru_cache(maxsize=256, typed=True)
def _fill_value(value: complex, sign_of_zero: Any, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        fill = cast(exact(value), dtype, round_integers=False)
    if value != 0 and fill.item() == 0:
        raise LostValue(value, dtype)
    return fill
