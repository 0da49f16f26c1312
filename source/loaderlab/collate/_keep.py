"""The rule that leaves a field as a list."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ._containers import is_dataclass, map_leaves
from ._errors import Field, as_batch, check_sendable
from ._pinning import make_pinnable


@dataclass(frozen=True)
class Keep:
    """The rule that gives a plain list, with one value for each sample.

    Tensors and arrays are copied, inside containers too, so that changing the batch cannot
    change the dataset. They keep their type: a torchvision ``BoundingBoxes`` stays one. Any
    other object is passed on as it is. For a list without copies, use ``list`` as the rule.

    Example:
        >>> import torch
        >>> Keep()([torch.tensor([1, 2]), None, "three"])
        [tensor([1, 2]), None, 'three']
    """

    def __call__(self, values: Iterable[Any]) -> list[Any]:
        """List one field's values."""
        return self._apply(*as_batch(values))

    def _apply(self, values: Sequence[Any], field: Field) -> list[Any]:
        def copied(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                return leaf.copy(order="K")
            leaf = leaf.clone()
            check_sendable(leaf, values, field)
            return leaf

        def is_leaf(value: Any) -> bool:
            if is_dataclass(value):  # the walk shows each container here before entering it
                make_pinnable(type(value))
            return isinstance(value, (Tensor, np.ndarray))

        return [map_leaves(copied, value, is_leaf) for value in values]
