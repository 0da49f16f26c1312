import copy
import dataclasses
import pickle
import re
import types
from collections import Counter, OrderedDict, UserDict, defaultdict, deque
from collections.abc import Mapping, MutableMapping

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate
from torchvision import tv_tensors

from loaderlab.collate import Collate, CollateError, Concat, Keep, Pad, Padded
from tests.collate.samples import Frozen, Pair, Plain, assert_same
from tests.collate.strategies import batches

# A maker turns a sample's number into a value; samples from one maker have one structure.
leaves = st.sampled_from(
    [
        lambda i: i,
        lambda i: 2**62 + i,
        lambda i: i / 3,
        lambda i: i % 2 == 0,
        lambda i: f"text {i}",
        lambda i: b"%d" % i,
        lambda i: np.float32(i / 3),
        lambda i: np.uint8(i),
        lambda i: np.bool_(i),
        lambda i: np.full((2, 3), i, np.int16),
        lambda i: np.array(i),
        lambda i: torch.tensor(i / 3),
        lambda i: torch.full((2,), i, dtype=torch.bfloat16),
        lambda i: torch.empty(0, 4),
        lambda i: tv_tensors.Image(torch.full((1, 2, 2), i)),
    ]
)
CONTAINERS = [
    lambda a, b: {"a": a, 7: b},
    lambda a, b: OrderedDict(b=b, a=a),
    lambda a, b: defaultdict(list, a=a, b=b),
    lambda a, b: UserDict(a=a, b=b),
    lambda a, b: types.MappingProxyType({"a": a, "b": b}),
    lambda a, b: [a, b],
    Pair,
]
makers = st.recursive(
    leaves,
    lambda inner: st.builds(
        lambda build, a, b: lambda i: build(a(i), b(i)), st.sampled_from(CONTAINERS), inner, inner
    ),
    max_leaves=5,
)


@settings(max_examples=200)
@given(makers, st.integers(1, 4))
def test_without_rules_it_equals_default_collate(make, size):
    samples = [make(i) for i in range(size)]
    assert_same(Collate()(samples), default_collate(samples))
    assert_same(samples, [make(i) for i in range(size)])


@settings(max_examples=150)
@given(st.data(), st.lists(st.integers(0, 3), max_size=3), st.integers(1, 3))
def test_every_dtype_and_layout_stacks_into_new_memory(data, shape, size):
    tensors, values = data.draw(batches([shape] * size))
    result = Collate()(values)
    assert_same(result, default_collate(tensors))
    result.copy_(torch.ones(()))
    assert_same(Collate()(values), default_collate(tensors))


class Wrapper(MutableMapping):
    """copy.copy of this shares its store with the original."""

    def __init__(self, tokens, label):
        self.store = {"tokens": tokens, "label": label}

    def __getitem__(self, key):
        return self.store[key]

    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


class Attributes(dict):
    def __init__(self, tokens, label):
        super().__init__(tokens=tokens, label=label)
        self.__dict__ = self


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda tokens, label: (tokens, label), 0),
        (lambda tokens, label: (tokens, label), -2),
        (lambda tokens, label: [tokens, label], 0),
        (lambda tokens, label: OrderedDict(tokens=tokens, label=label), "tokens"),
        (lambda tokens, label: defaultdict(list, tokens=tokens, label=label), "tokens"),
        (Pair, "tokens"),
        (Pair, 0),
        (Plain, "tokens"),
        (Frozen, "tokens"),
        (Wrapper, "tokens"),
        (Attributes, "tokens"),
    ],
)
def test_containers_keep_their_type_and_nested_rules_reach_them(build, name):
    def make():
        return [{"outer": build([1, 2], 0)}, {"outer": build([3], 1)}]

    samples = make()
    batch = Collate({"outer": {name: Pad()}})(samples)
    assert_same(batch, {"outer": build(Pad()([[1, 2], [3]]), torch.tensor([0, 1]))})
    assert_same(samples, make())


def test_containers_with_quirks():
    assert Collate()([Counter(a=1), Counter(a=2)])["a"].tolist() == [1, 2]
    assert Collate()([defaultdict(int, a=1)]).default_factory is int
    assert Collate()([Attributes(1, 2), Attributes(3, 4)]).label.tolist() == [2, 4]
    assert type(Collate()([deque([1]), deque([2])])) is deque
    assert_same(Collate()([range(1), range(1)]), [torch.tensor([0, 0])])
    assert_same(Collate()([torch.Size([3])]), (torch.tensor([3]),))
    assert Collate()([{"a": 1, "b": 2}, {"b": 3, "a": 4}])["a"].tolist() == [1, 4]


class ReadOnly(Mapping):
    """Its constructor takes a dict without complaint, but as the tokens."""

    def __init__(self, tokens, label=0):
        self.store = {"tokens": tokens, "label": label}

    def __getitem__(self, key):
        return self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


class Converting(UserDict):
    """Turns tuples into lists, as EasyDict does."""

    def __setitem__(self, key, value):
        self.data[key] = list(value) if isinstance(value, tuple) else value


class IteratesOverRows(Wrapper):
    """As a TensorDict does."""

    def __iter__(self):
        return iter(self.store["tokens"])

    def keys(self):
        return self.store.keys()


@pytest.mark.parametrize("build", [ReadOnly, Converting, IteratesOverRows])
def test_a_mapping_that_would_garble_the_batch_gives_way_to_a_dict(build):
    samples = [build(tokens=torch.ones(n), label=n) for n in (2, 1)]
    wanted = {"tokens": Pad()([torch.ones(2), torch.ones(1)]), "label": torch.tensor([2, 1])}
    assert_same(Collate({"tokens": Pad()})(samples), wanted)

    kept = Keep()(samples)[0]
    assert type(kept) is build and kept["label"] == 2
    assert kept["tokens"].add_(1).tolist() == [2, 2] and samples[0]["tokens"].tolist() == [1, 1]


def test_a_dataclass_is_not_initialised_again_and_carries_nothing_stale():
    @dataclasses.dataclass(kw_only=True)
    class Checked:
        label: int
        double: int = dataclasses.field(init=False)

        def __post_init__(self):
            assert isinstance(self.label, int)
            self.double, self.not_a_field = 2 * self.label, self.label

    batch = Collate()([Checked(label=1), Checked(label=2)])
    assert_same(vars(batch), {"label": torch.tensor([1, 2]), "double": torch.tensor([2, 4])})


def test_the_shape_of_the_result_does_not_depend_on_the_data():
    for samples in ([[1, 2], [3, 4]], [[1]], [[], []]):
        assert type(Collate(Pad())(samples)) is Padded


def test_any_callable_is_a_rule():
    samples = [{"a": 1, "b": (1, [2])}, {"a": 2, "b": (3, [])}]
    batch = Collate({"a": sum, "b": Collate({1: Concat()})})(samples)
    assert batch["a"] == 3 and batch["b"][1].offsets.tolist() == [0, 1, 1]
    assert Collate(list.clear)(samples) is None and len(samples) == 2


def test_an_error_in_a_callable_keeps_its_type_and_names_the_field():
    with pytest.raises(ZeroDivisionError, match="rule for field 'a'"):
        Collate({"a": lambda values: 1 / 0})([{"a": 1}])
    with pytest.raises(CollateError, match=r"(?s)field 'a'.*sample 1"):
        Collate({"a": lambda values: Pad()(values).data})([{"a": [1]}, {"a": None}])


def test_keep_gives_a_list_that_shares_no_tensor_with_the_samples():
    boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(4, 5))
    other = object()
    sample = {"boxes": boxes, "more": Plain([np.zeros(2)], [1]), "other": other, "none": None}
    before = copy.deepcopy({**sample, "other": None})
    (kept,) = Collate(Keep())([sample])
    assert_same(kept, sample)
    assert kept["boxes"].canvas_size == (4, 5) and kept["other"] is other
    kept["boxes"] += 1
    kept["more"].tokens[0] += 1
    kept["more"].label.append(2)
    assert_same({**sample, "other": None}, before)


def test_keep_takes_a_container_that_holds_itself():
    loop = [torch.zeros(1)]
    loop.append(loop)
    assert Keep()([loop])[0][1] is loop


def test_drop_none():
    collate = Collate(Pad(), drop_none=True)
    assert collate([None, [1], None, [2, 3]]).lengths.tolist() == [1, 2]
    assert collate([None, None]) is None
    with pytest.raises(CollateError, match=r"in sample 1 but .* in sample 3"):
        collate([None, [1], None, [[2]]])
    with pytest.raises(CollateError, match="empty"):
        collate([])


def test_it_pickles_and_keeps_its_own_copy_of_the_rules():
    rules = {"a": {0: Pad(value=-1)}, "b": Keep(), "c": Concat()}
    collate = Collate(types.MappingProxyType(rules), drop_none=True)
    rules["a"].clear()
    assert repr(pickle.loads(pickle.dumps(collate))) == (
        "Collate({'a': {0: Pad(value=-1)}, 'b': Keep(), 'c': Concat()}, drop_none=True)"
    )


ones = torch.ones
ERRORS = [
    (None, [], "the batch is empty"),
    (None, {"a": 1}, "batch_size=None"),
    (None, ones(()), "not a list of samples"),
    (Pad(), [np.ma.array([1]), np.ma.array([1, 2], mask=[0, 1])], "filled()) in sample 1"),
    ({"a.b": Pad()}, [{"a": {"b": [1]}}], "nest the rules: {'a': {'b': ...}}"),
    (None, [1, None, None], "is None in samples 1 and 2.\nTo leave such samples out, pass drop"),
    (Pad(), [[1], None], "drop_none=True"),
    (None, [{"a": "x"}, {"a": None}], "field 'a' is None in sample 1.\nTo keep a list, use the"),
    (None, [{"a": 1}, {"a": 1, "b": 2}], "field 'b' is in sample 1 but missing from sample 0"),
    (None, [{"a": 1}, {"b": 2}], "field 'a' is in sample 0 but missing from sample 1"),
    (None, [{"a": 1}, defaultdict(int)], "missing from sample 1"),
    (None, [{"a": 1}] * 20 + [{}], "samples 0, 1, 2, 3, 4, 5, 6, 7 and 12 more but"),
    (None, [(1, 2), (1, 2, 3)], "length 2 in sample 0 but 3 in sample 1"),
    (None, [{"a": 1}, {"a": "x"}], "of type int in sample 0 but of type str in sample 1"),
    (None, [{"a": {1}}], "of type set in sample 0, which cannot be stacked"),
    (None, [np.array(["x"])], "numpy array of dtype <U1"),
    (None, [ones(2).to_sparse()], "sparse"),
    (Pad(), [ones(2).to_sparse()], "sparse"),
    (Pad(), [ones(2), ones(2).to_sparse()], "quantized tensor in sample 1"),
    (Pad(), [ones(2), ones(2, device="meta")], "on cpu in sample 0 but on meta in sample 1"),
    ({"token": Pad()}, [{"tokens": [1]}], "has the fields 'tokens'.\nDid you mean 'tokens'?"),
    ({2: Pad()}, [([1], 0)], "field 2 has a rule, but there is no such field"),
    ({"a": {"b": Pad()}}, [{"a": {"c": 1}}], "field 'a.b' has a rule"),
    ({"a": Pad()}, [ones(2)], "has no fields, but there is a rule for 'a'"),
    ({0: Pad(), "tokens": Pad()}, [Pair([1], 0)], "has two rules"),
    (Pad(), [{"tokens": [1]}], "as in {'tokens': Pad()}"),
    (Pad(), [(ones(2), 0)], "write {0: Pad()}"),
    (Pad(), ["text"], "is of type str in sample 0"),
    (Pad(), [[1], ["a"]], "holds an item of type str in sample 1"),
    (Pad(), [[[1], [2, 3]]], "inner lists of different lengths in sample 0"),
    (Pad(), [1, 2], "Single numbers need no rule"),
    (Pad(), [ones(2), ones(())], "(2,) in sample 0 but () in sample 1, a different rank"),
    (Pad(), [ones(0), ones(2, 4)], "reshape(-1, 4)"),
    (Concat(), [ones(2, 4), ones(0)], "reshape(-1, 4)"),
    (Concat(), [ones(2, 4), ones(2, 5)], "which Concat() does not allow"),
    (Pad(dim=1), [ones(2)], "too few dimensions for Pad(dim=1)"),
    (Pad(dim=(0, -1)), [ones(2)], "names one dimension twice"),
    (Pad(), [ones(2, 4), ones(3, 5)], "use the rule Pad(dim=(0, 1))"),
    (
        None,
        [{"image": ones(3, 40, 52)}, {"image": ones(3, 37, 60)}],
        "field 'image' has shape (3, 40, 52) in sample 0 but (3, 37, 60) in sample 1.\n"
        "To pad it, add the rule {'image': Pad(dim=(1, 2))}; to keep a list, Keep().",
    ),
]


@pytest.mark.parametrize(("rules", "samples", "message"), ERRORS, ids=[e[2][:40] for e in ERRORS])
def test_errors_say_what_where_and_how_to_fix_it(rules, samples, message):
    with pytest.raises(CollateError, match=re.escape(message)) as caught:
        Collate(rules)(samples)
    assert isinstance(caught.value, ValueError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=2, max_size=4, unique=True))
def test_the_rule_that_an_error_suggests_works(shapes):
    samples = [{"a": (0, ones(shape))} for shape in shapes]
    with pytest.raises(CollateError) as caught:
        Collate()(samples)
    rules = eval(re.search("add the rule (.*);", str(caught.value))[1])
    assert len(Collate(rules)(samples)["a"][1].data) == len(shapes)


@pytest.mark.parametrize("rules", [Pad, {"a": Keep}, {"a": Collate}, [Pad(), None], {"a": "pad"}])
def test_what_is_no_rule_is_refused_at_once(rules):
    with pytest.raises(TypeError, match="The rule for"):
        Collate(rules)


def test_the_class_as_collate_fn_is_told_apart_without_printing_the_batch():
    with pytest.raises(TypeError, match="with parentheses") as caught:
        next(iter(DataLoader(range(1000), batch_size=1000, collate_fn=Collate)))
    assert len(str(caught.value)) < 300
