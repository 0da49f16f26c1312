"""No value is ever changed silently."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loaderlab.collate import Collate, CollateError, Concat, Pad
from tests.collate.samples import assert_same
from tests.collate.strategies import DTYPES, random_tensor

INTEGERS = [d for d in DTYPES if not (d.is_floating_point or d.is_complex or d == torch.bool)]
WAYS = [lambda values: Pad()(values).data, lambda values: Concat()(values).data, Collate()]


def as_tensor(values):
    array = np.array(values)
    return torch.from_numpy(array.view(array.dtype.name))


def numbers(tensor):
    return tensor.reshape(-1).tolist()


@settings(max_examples=400)
@given(st.sampled_from(DTYPES), st.sampled_from(DTYPES), st.sampled_from(WAYS), st.booleans())
def test_mixed_dtypes_keep_every_value_or_are_refused(one, other, way, small):
    samples = [random_tensor([3], one, 0), random_tensor([3], other, 1)]
    if small:
        samples = [torch.tensor([0, 1, 1]).to(one), torch.tensor([1, 0, 1]).to(other)]
    try:
        result = way(samples)
    except CollateError as error:
        assert not small and "cannot hold" in str(error)
    else:
        # Python compares an int with a float exactly.
        assert numbers(result) == numbers(samples[0]) + numbers(samples[1])
        assert way(samples[::-1]).dtype == result.dtype


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("samples", "wanted"),
    [
        ([torch.tensor([1]), torch.tensor([0.75])], torch.tensor([1, 0.75])),
        ([torch.tensor([1], dtype=torch.uint8), torch.tensor([300])], torch.tensor([1, 300])),
        ([torch.tensor([1.0]), np.array([0.1])], torch.tensor([1, 0.1], dtype=torch.float64)),
    ],
)
def test_the_first_sample_does_not_choose_the_dtype(way, samples, wanted):
    assert_same(way(samples).reshape(-1), wanted)


def test_a_list_beside_float64_is_not_rounded_on_the_way():
    assert numbers(Pad()([[0.1], np.array([0.2])]).data) == [0.1, 0.2]


@pytest.mark.parametrize("empty", [[], torch.tensor([]), np.array([])], ids=repr)
@pytest.mark.parametrize("form", [list, torch.tensor, np.array])
def test_an_empty_sample_has_no_say_in_the_dtype(empty, form):
    assert_same(Pad()([empty, form([2**62 + 1])]).data, torch.tensor([[0], [2**62 + 1]]))
    assert_same(Concat()([empty, form([2**62 + 1])]).data, torch.tensor([2**62 + 1]))


def test_when_all_are_empty_tensors_keep_their_dtype_and_lists_are_int64():
    assert Pad()([[], []]).data.dtype == torch.int64
    assert Pad()([[], torch.empty(0, dtype=torch.half)]).data.dtype == torch.half


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([[0.5], [2**24 + 1]], "16777217 in sample 1, which torch.float32 cannot hold; sample 0"),
        ([[0.5], [0.5, 2**24 + 1]], "16777217 in sample 1"),
        ([np.ones(1), [0.5, 2**53 + 1]], "9007199254740993 in sample 1"),
        ([np.ones(1), np.array([2**53 + 1])], "9007199254740993 in sample 1"),
        ([[1], [2**63]], "9223372036854775808 in sample 1, which torch.int64"),
        ([[1], [-(2**70)]], "in sample 1, which torch.int64"),
        ([[1.0], [1.0, 10**400]], "an integer in sample 1"),
        ([[1.0], [1e300]], r"1e\+300 in sample 1"),
    ],
)
def test_a_value_that_would_be_lost_is_named(samples, message):
    with pytest.raises(CollateError, match=message):
        Pad()(samples)


def test_plain_numbers_are_not_rounded():
    assert numbers(Collate()([1, 0.1])) == [1, 0.1]
    with pytest.raises(CollateError, match="9007199254740993 in sample 0"):
        Collate()([2**53 + 1, 0.5])


@pytest.mark.parametrize("form", [list, np.array, as_tensor])
def test_dtype_converts_and_may_round_to_a_float(form):
    def converted(values, dtype):
        return Pad(dtype=dtype)([form(values)]).data[0]

    assert_same(converted([1.0, 2.0], torch.int8), torch.tensor([1, 2], dtype=torch.int8))
    assert_same(converted([0, 1], torch.bool), torch.tensor([False, True]))
    assert_same(converted([2**24 + 1], torch.float32), torch.tensor([2.0**24]))
    assert_same(converted([0.1, -math.inf], torch.half), torch.tensor([0.1, -math.inf]).half())
    assert numbers(converted([2**64 - 1], torch.uint64)) == [2**64 - 1]
    for values, dtype in [
        ([300], torch.uint8),
        ([-1], torch.uint64),
        ([0.5], torch.int64),
        ([2.0**63], torch.int64),
        ([math.nan], torch.int32),
        ([2], torch.bool),
        ([70_000], torch.half),
        ([1e6], torch.float8_e4m3fn),
        ([1j], torch.float32),
    ]:
        with pytest.raises(CollateError, match=f"in sample 0, which {dtype} cannot hold"):
            converted(values, dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_an_integer_dtype_takes_exactly_its_range_as_padding(dtype, shape):
    info, samples = torch.iinfo(dtype), [torch.zeros(shape, dtype=dtype)]
    for value in (info.min, info.max, 7.0):
        assert numbers(Pad(value=value, length=2)(samples).data) == [0, value]
    for value in (info.min - 1, info.max + 1, 0.5, math.nan, math.inf, 1j):
        # Even when nothing needs padding: the error must not wait for an unlucky batch.
        with pytest.raises(CollateError, match="cannot hold the padding value"):
            Pad(value=value)(samples)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.bool, -100),
        (torch.bool, 2),
        (torch.half, -1e9),
        (torch.float32, 1e300),
        (torch.float32, 1e-60),
        (torch.bfloat16, 257),
        (torch.float8_e4m3fn, math.inf),
    ],
)
def test_other_padding_values_that_do_not_fit(dtype, value):
    with pytest.raises(CollateError, match=f"{dtype} in sample 0, which cannot hold"):
        Pad(value=value)([torch.zeros(1, dtype=dtype)])


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("value", [0.0, -0.0, 0.1, -100, -math.inf])
def test_padding_values_of_floats(dtype, value):
    data = Pad(value=value, length=1)([torch.empty(0, dtype=dtype)]).data
    assert_same(data, torch.tensor([[value]], dtype=dtype))


def test_nan_pads_floats():
    assert Pad(value=math.nan)([[1.0], []]).data[1].isnan().all()


def test_a_fraction_is_not_taken_for_an_integer():
    with pytest.raises(CollateError, match="an item of type Fraction in sample 0"):
        Pad()([[1, Fraction(1, 2)]])
