"""What the rules and their results share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

Device = torch.device | str | int

# A tensor up to this size is cheaper to send inside the pickle than through shared memory.
SMALL_TENSOR = 256 * 1024


def move(tensors: Iterable[Tensor], device: Device, non_blocking: bool) -> list[Any]:
    if not isinstance(device, Device):
        # Tensor.to would take a dtype too, and convert masks and lengths along with the data.
        raise TypeError(
            f"to() takes a device, not {device!r}. "
            "To change the dtype, write result._replace(data=result.data.to(dtype))."
        )
    return [tensor.to(device, non_blocking=non_blocking) for tensor in tensors]
