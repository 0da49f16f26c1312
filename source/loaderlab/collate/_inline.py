"""Sending small tensors from a worker inside the pickle.

A worker's queue pickles with ``ForkingPickler``, where torch has registered functions that move
each tensor to a shared-memory file. Replacing those functions, in the worker only, reaches the
tensors of any batch class and leaves the batch itself untouched.
"""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import reduce_storage, reduce_tensor
from torch.utils.data import get_worker_info

from ._collate import Collate
from ._concat import Concat
from ._keep import Keep
from ._pad import Pad
from ._rule import SMALL_TENSOR

Samples = TypeVar("Samples")
Batch = TypeVar("Batch")


def send_inline(collate_fn: Callable[[Samples], Batch]) -> Callable[[Samples], Batch]:
    """Wrap a collate function so that a worker sends small tensors inside the pickle.

    torch sends each tensor through a shared-memory file of its own, which costs far more than
    copying a small tensor, and stays open for as long as the tensor lives. With this wrapper
    only tensors above 256 KiB travel that way. The training loop receives the same batch,
    whatever its class. Without workers nothing changes.

    Small tensors arrive as copies, so two views of one tensor may no longer share memory. That
    holds for all that the loader's workers send, on a queue of your own too.

    Args:
        collate_fn: Any collate function. The result pickles if this does.

    Example:
        >>> from torch.utils.data import DataLoader, default_collate
        >>> collate = send_inline(default_collate)
        >>> (batch,) = DataLoader(range(4), batch_size=4, num_workers=1, collate_fn=collate)
        >>> batch, batch.is_shared()
        (tensor([0, 1, 2, 3]), False)
    """
    if not callable(collate_fn):
        raise TypeError(
            f"send_inline wraps a collate function, not {collate_fn!r}. "
            "For the usual batches, pass loaderlab.collate.Collate()."
        )
    if isinstance(collate_fn, type) and collate_fn in (Collate, Concat, Keep, Pad):
        raise TypeError(f"Call the class: send_inline({collate_fn.__name__}()).")
    return _SendInline(collate_fn)


class _SendInline:
    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self.__wrapped__ = collate_fn

    def __repr__(self) -> str:
        return f"send_inline({self.__wrapped__!r})"

    def __call__(self, samples: Any) -> Any:
        if get_worker_info() is not None:
            _register()
        return self.__wrapped__(samples)


@functools.cache
def _register() -> None:
    ForkingPickler.register(Tensor, _reduce_tensor)
    # Subclasses, such as Parameter and torchvision's, and sparse tensors pickle their storage.
    ForkingPickler.register(UntypedStorage, _reduce_storage)


def _reduce_tensor(tensor: Tensor) -> Any:
    plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    if not plain or tensor.is_quantized or not tensor.is_leaf or tensor.nbytes > SMALL_TENSOR:
        return reduce_tensor(tensor)
    requires_grad = tensor.requires_grad
    # A new tensor, so that a view leaves the rest of its storage behind.
    compact = tensor.detach().clone()
    return _rebuild_tensor, (
        _to_bytes(compact.untyped_storage()),
        str(tensor.dtype).removeprefix("torch."),
        tuple(compact.shape),
        compact.stride(),
        requires_grad,
    )


def _rebuild_tensor(
    data: bytes, dtype: str, shape: tuple[int, ...], stride: tuple[int, ...], requires_grad: bool
) -> Tensor:
    tensor = torch.empty(0, dtype=getattr(torch, dtype), device="cpu")
    return tensor.set_(_from_bytes(data), 0, shape, stride).requires_grad_(requires_grad)


def _reduce_storage(storage: UntypedStorage) -> Any:
    if storage.device.type != "cpu" or storage.nbytes() > SMALL_TENSOR:
        return reduce_storage(storage)
    return _from_bytes, (_to_bytes(storage),)


def _to_bytes(storage: UntypedStorage) -> bytes:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().tobytes()


def _from_bytes(data: bytes) -> UntypedStorage:
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    tensor.numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor.untyped_storage()
