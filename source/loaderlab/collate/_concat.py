"""The rule that joins samples without padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._column import Column
from ._errors import Field, as_batch, check_sendable
from ._rule import Device, move
from ._shapes import ragged_dims


class Concatenated(NamedTuple):
    """What :class:`Concat` gives for ``B`` samples of ``N`` rows in all.

    A named tuple ``(data, offsets, positions)``.
    """

    data: Tensor
    """The samples joined on dimension 0: ``[N, ...]``."""

    offsets: Tensor
    """int64, ``[B + 1]``. Sample ``i`` is ``data[offsets[i]:offsets[i + 1]]``."""

    positions: Tensor
    """int64, ``[N]``. Each row's position in its own sample."""

    def to(self, device: Device, *, non_blocking: bool = False) -> "Concatenated":
        """All three tensors on ``device``."""
        return Concatenated(*move(self, device, non_blocking))


@dataclass(frozen=True)
class Concat:
    """The rule that joins a field on dimension 0, and gives :class:`Concatenated`.

    It takes what :class:`Pad` takes, and chooses the dtype in the same way. The samples must
    agree in every other dimension.

    Example:
        >>> data, offsets, positions = Concat()([[7, 8, 9], [], [5, 6]])
        >>> data, offsets, positions
        (tensor([7, 8, 9, 5, 6]), tensor([0, 3, 3, 5]), tensor([0, 1, 2, 0, 1]))
    """

    def __call__(self, values: Iterable[Any]) -> Concatenated:
        """Join one field's values, given as a list with one for each sample."""
        return self._apply(*as_batch(values))

    def _apply(self, values: Sequence[Any], field: Field) -> Concatenated:
        column = Column(values, field)
        ragged_dims(column, (0,), field, self)
        lengths = np.array([shape[0] for shape in column.shapes], np.int64)
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        positions = np.arange(offsets[-1], dtype=np.int64) - np.repeat(offsets[:-1], lengths)
        data = column.joined(len(positions))
        check_sendable(data, values, field)
        result = Concatenated(data, torch.from_numpy(offsets), torch.from_numpy(positions))
        return result if data.is_cpu else result.to(data.device)
