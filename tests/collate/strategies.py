"""Random batches in every dtype, container and memory layout."""

import math

import numpy as np
import torch
from hypothesis import strategies as st

IN_NUMPY = [
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128),
]
DTYPES = [*IN_NUMPY, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


def random_tensor(shape, dtype, seed):
    """Integers over their whole range, so that a detour through floats would show."""
    generator = torch.Generator().manual_seed(seed)
    count = math.prod(shape)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return torch.randn(shape, generator=generator, dtype=wide).to(dtype)
    raw = torch.randint(256, (count * dtype.itemsize,), generator=generator, dtype=torch.uint8)
    return raw.view(dtype).reshape(shape).clone()


def strided(tensor):
    spaced = torch.empty((*tensor.shape, 2), dtype=tensor.dtype)[..., 0]
    return spaced.copy_(tensor)


def transposed(tensor):
    backwards = list(range(tensor.ndim))[::-1]
    return tensor.permute(backwards).contiguous().permute(backwards)


def read_only(tensor):
    array = tensor.numpy().copy()
    array.flags.writeable = False
    return array


def big_endian(tensor):
    return tensor.numpy().astype(tensor.numpy().dtype.newbyteorder(">"))


def image(tensor):
    from torchvision import tv_tensors

    return tensor.clone().as_subclass(tv_tensors.Mask)


TENSOR_FORMS = [torch.clone, strided, transposed, image]
ARRAY_FORMS = [
    lambda tensor: tensor.numpy().copy(),
    lambda tensor: (
        np.flip(np.flip(tensor.numpy()).copy())[...] if tensor.ndim else read_only(tensor)
    ),
    lambda tensor: transposed(tensor).numpy().copy(order="K"),
    read_only,
    big_endian,
]


@st.composite
def batches(draw, shapes):
    """``(tensors, values)``: plain tensors of these shapes, and the same in assorted forms."""
    dtype = draw(st.sampled_from(DTYPES))
    seed = draw(st.integers(0, 99))
    tensors = [random_tensor(shape, dtype, seed + i) for i, shape in enumerate(shapes)]
    forms = st.sampled_from(TENSOR_FORMS + (ARRAY_FORMS if dtype in IN_NUMPY else []))
    if draw(st.booleans()):
        forms = st.just(draw(forms))
    return tensors, [draw(forms)(tensor) for tensor in tensors]


@st.composite
def ragged_shapes(draw, dims=None):
    """``(shapes, dims)``: shapes that differ only in ``dims``, some of them empty."""
    base = draw(st.lists(st.integers(0, 3), min_size=1, max_size=3))
    every = st.integers(0, len(base) - 1)
    dims = dims or draw(st.lists(every, min_size=1, unique=True))
    return [
        [draw(st.integers(0, 5)) if dim in dims else size for dim, size in enumerate(base)]
        for _ in range(draw(st.integers(1, 4)))
    ], dims
