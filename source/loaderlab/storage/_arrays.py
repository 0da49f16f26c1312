"""Which arrays a dataset can hold, and their form as ``.npy`` files."""

import functools
import io
import math
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy

from loaderlab.storage._names import IMAGE_AND_MASK

_MAGIC = b"\x93NUMPY"
# The dtypes that both .npy and torch have, without their byte order.
_DTYPES = {"b1", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"}
_ALLOWED = "bool, an integer type, float16, float32, float64, complex64 or complex128"
_MOST_COLOURS = 4

Shape = tuple[int, ...]


def _for_torch(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "b":
        # Pillow stores True as 255, which torch would add up as 255.
        return np.asarray(array.view(np.uint8) != 0, order="C")
    if array.dtype.isnative and array.flags.c_contiguous and array.flags.aligned:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def as_array(value: Any, name: str, field: str) -> np.ndarray:
    """``value`` as an array that can be saved, and loaded as a tensor, with nothing lost."""
    what = f"The {field!r} of {name!r}"
    if value is None and field != "img":
        raise TypeError(f"{what} is None. If the item has no such field, leave the key out.")
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{what} is a masked array, whose mask would be lost. Use its .filled().")
    try:
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{what} cannot be stored as a numpy array ({error}). "
            f"Convert it to a dense array of {_ALLOWED}."
        ) from error
    if array.dtype.str[1:] not in _DTYPES:
        raise TypeError(
            f"{what} is a {type(value).__name__} of dtype {array.dtype}, which no tensor can "
            f"hold. Convert it to an array of {_ALLOWED}."
        )
    if field in IMAGE_AND_MASK and array.ndim not in (2, 3):
        raise ValueError(f"{what} has shape {array.shape}. Give [H, W], [C, H, W] or [H, W, C].")
    return _for_torch(array)


def _sizes(shape: Shape) -> tuple[Shape, ...]:
    """What the height and width may be, since the channels may come first or last."""
    if len(shape) == 2:
        return (shape,)
    if shape[0] <= _MOST_COLOURS < min(shape[1:]):
        return (shape[1:],)
    if shape[2] <= _MOST_COLOURS < min(shape[:2]):
        return (shape[:2],)
    return shape[1:], shape[:2]


def same_size(image: Shape, mask: Shape) -> bool:
    """Whether arrays of these shapes have one height and width."""
    return any(size in _sizes(mask) for size in _sizes(image))


def save(path: str, array: np.ndarray) -> None:
    """Write a result of ``as_array`` as ``numpy.save`` would."""
    # Python's own write reports a full disk with its errno; ndarray.tofile does not.
    with open(path, "wb") as file:
        npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
        file.write(array.reshape(-1).view(np.uint8).data)


def is_npy(path: str) -> bool:
    """Whether the regular file at ``path`` begins as an ``.npy`` file does."""
    with open(path, "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


@functools.lru_cache(maxsize=256)
def _parse_header(header: bytes) -> tuple[Shape, bool, np.dtype]:
    # Parsing is the larger part of loading a small array, and most files repeat a header.
    file = io.BytesIO(header)
    version = npy.read_magic(file)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"unknown .npy version {version}")
    # Version 3 differs from 2 only in the field names of structured dtypes, which are refused.
    return (npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0)(file)


def _view(raw: np.ndarray, field: str) -> np.ndarray:
    lead = raw[:12].tobytes()
    if not _MAGIC.startswith(lead[:6]):
        raise ValueError("is not in numpy's .npy format")
    end = 10 if lead[6:7] == b"\x01" else 12
    start = end + int.from_bytes(lead[8:end], "little")
    if len(raw) < start:
        raise ValueError(f"is truncated: it ends inside its header, after {len(raw)} bytes")
    try:
        shape, fortran, dtype = _parse_header(raw[:start].tobytes())
    except Exception as error:  # numpy lets the errors of Python's tokenizer through.
        raise ValueError("has a damaged .npy header") from error
    if dtype.hasobject:
        raise ValueError("holds pickled Python objects, which are never loaded")
    if dtype.str[1:] not in _DTYPES:
        raise ValueError(f"has dtype {dtype}, not {_ALLOWED}")
    if min(shape, default=0) < 0:
        raise ValueError("has a damaged .npy header")
    if field in IMAGE_AND_MASK and len(shape) not in (2, 3):
        raise ValueError(f"has shape {shape}, not [H, W], [C, H, W] or [H, W, C]")
    size = start + math.prod(shape) * dtype.itemsize
    if len(raw) != size:
        problem = "is truncated" if len(raw) < size else "is too long"
        raise ValueError(f"{problem}: it has {len(raw)} bytes, and its header calls for {size}")
    return np.ndarray(shape, dtype, raw, start, order="F" if fortran else "C")


def load(raw: np.ndarray, path: str, field: str) -> np.ndarray:
    """The array in the bytes ``raw`` of the file ``path``; it may share their memory."""
    try:
        return _for_torch(_view(raw, field))
    except ValueError as error:
        raise ValueError(
            f"{path} {error}. Write the item again, or remove its line from the index."
        ) from error.__cause__
