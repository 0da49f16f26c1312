"""A short cut for the commonest batch: short one-dimensional tensors of one dtype.

Padding them takes so little time that the general path's bookkeeping would double it. Nothing
is refused here: whatever is unusual or wrong is left to that path.
"""

from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ._dtypes import LostValue, fill_value
from ._layout import WIDEST, row_mask

if TYPE_CHECKING:
    from ._pad import Pad

_dtype = attrgetter("dtype")


def pad_tokens(values: list[Any], rule: "Pad") -> tuple[Tensor, Tensor, Tensor] | None:
    """``(data, mask, lengths)`` as ``rule`` would give them, or ``None``."""
    first, multiple, length = values[0], rule.multiple, rule.length
    if type(first) is not Tensor or first.ndim != 1 or rule.dim not in (0, -1):
        return None
    dtype = first.dtype
    if (
        isinstance(multiple, tuple)
        or isinstance(length, tuple)
        or rule.dtype not in (None, dtype)
        or set(map(type, values)) != {Tensor}
        or set(map(_dtype, values)) != {dtype}
    ):
        return None
    sizes = list(map(Tensor.numel, values))
    longest = max(sizes)
    width = -(-longest // multiple) * multiple if length is None else length
    if not longest <= width <= WIDEST:
        return None
    try:
        # These two calls check each sample's rank, layout, device and need for gradients.
        joined = torch.cat(values).numpy()
        fill = fill_value(rule.value, dtype).item()
    except (RuntimeError, TypeError, ValueError, LostValue):
        return None
    if joined.ndim != 1:  # cat lets an empty vector stand among samples of any rank
        return None
    lengths = np.fromiter(sizes, np.int64, len(sizes))
    mask = row_mask(lengths, width, rule.side == "left")
    data = np.empty(mask.shape, joined.dtype)
    data.fill(fill)
    data[mask] = joined
    return torch.from_numpy(data), torch.from_numpy(mask), torch.from_numpy(lengths)
