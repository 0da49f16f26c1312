"""Each recipe's first block, as the copy button gives it, in a Python without loaderlab."""

import ast
import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sphinx_gallery.py_source_parser import split_code_and_text_blocks
from torch.nn.utils.rnn import unpack_sequence

FOLDER = Path(__file__).parents[1] / "tutorials" / "recipes"
RECIPES = {path.stem[:3]: path for path in sorted(FOLDER.glob("[!_]*.py"))}

# For each recipe: its collate_fn, and a sample of size n. Source text, for the other Python.
USES = {
    "010": ("collate_tokens", "{'tokens': [7] * n, 'labels': [1] * n}"),
    "020": ("collate_prompts", "[7] * n"),
    "030": ("collate_pairs", "([7] * n, [8] * 2 * n)"),
    "040": ("collate_packed", "([7] * n, 1)"),
    "050": ("collate_joined", "[7] * n"),
    "060": ("collate_images", "(torch.ones(3, n, 2 * n), 1)"),
    "070": (
        "collate_annotated",
        "{'image': torch.ones(3, n, n), 'mask': torch.ones(n, n), 'landmarks': [[0, 1]] * n}",
    ),
    "080": (
        "collate_detection",
        "(torch.ones(3, 9, 9), {'boxes': [[0, 0, 1, 1]] * n, 'labels': [1] * n})",
    ),
    "090": ("collate_audio", "(torch.ones(2, n), 1)"),
    "100": (
        "collate_graphs",
        "{'nodes': [[1.0]] * n, 'edges': [list(range(n))] * 2, 'label': 1}",
    ),
    "110": ("collate_skipping", "torch.ones(2) if n else None"),
    "120": ("Batch.collate", "{'tokens': [7] * n, 'label': 1}"),
    "130": ("MixingCollate(3)", "(torch.ones(3, 4 * bool(n), 4), 1)"),
}
NO_EMPTY_SAMPLE = {"040", "130"}

# Importing torch takes seconds, so one interpreter does that and forks for each block. Each
# block gets a __main__ in which nothing is defined, and torchvision is not yet imported.
ALONE = """
import os, pickle, sys, traceback, types
sys.modules["loaderlab"] = None
import torch

def run(name, block, collate, sample):
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(compile(block, name, "exec"), vars(main))
    collate = pickle.loads(pickle.dumps(eval(collate, vars(main))))
    samples = [eval(sample, {"torch": torch, "n": n}) for n in (2, 5, 3)]
    batches = list(torch.utils.data.DataLoader(samples, batch_size=2, collate_fn=collate))
    print(name, len(pickle.loads(pickle.dumps(batches))), "batches", flush=True)

for job in eval(sys.stdin.read()):
    if not hasattr(os, "fork"):
        run(*job)
    elif os.fork():
        os.wait()
    else:
        try:
            run(*job)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
"""


def block(number):
    """The first code cell, cut out by the parser that makes the page."""
    _, cells = split_code_and_text_blocks(RECIPES[number])
    return next(cell.content for cell in cells if cell.type == "code").strip("\n")


@functools.cache
def recipe(number):
    names = {"__name__": __name__}
    exec(block(number), names)
    return eval(USES[number][0], names)


def batch_of(number, *sizes):
    return recipe(number)([eval(USES[number][1], {"torch": torch, "n": n}) for n in sizes])


def test_every_recipe_is_tested_and_in_the_index():
    index = (FOLDER / "GALLERY_HEADER.rst").read_text(encoding="utf-8")
    assert list(RECIPES) == list(USES)
    assert all(f"/lessons/recipes/{path.stem}`" in index for path in RECIPES.values())


def test_blocks_run_where_loaderlab_cannot_be_imported(tmp_path):
    jobs = [(number, block(number), *USES[number]) for number in RECIPES]
    done = subprocess.run(
        [sys.executable, "-I", "-c", ALONE],
        input=ascii(jobs),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert done.stderr == ""
    assert done.stdout.splitlines() == [f"{number} 2 batches" for number in RECIPES]


@pytest.mark.parametrize("number", RECIPES)
def test_a_block_is_short_and_imports_only_what_every_reader_has(number):
    modules = set()
    for node in ast.walk(ast.parse(block(number))):
        if isinstance(node, ast.Import):
            modules |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module.partition(".")[0])
    assert modules <= {"torch", "torchvision", "numpy", *sys.stdlib_module_names}
    assert sum(map(bool, block(number).splitlines())) <= 25


# For each recipe, the size of each sample as the batch tells it.
SIZES = {
    "010": lambda b: ((b["labels"] == 1) & (b["tokens"] == 7) & b["mask"]).sum(1),
    "020": lambda b: ((b["tokens"] == 7) & b["mask"]).sum(1),
    "030": lambda b: (b["target"] == 8).sum(1) - (b["source_mask"] & (b["source"] == 7)).sum(1),
    "040": lambda b: [len(each) for each in unpack_sequence(b[0])],
    "050": lambda b: b["offsets"].diff(),
    "060": lambda b: (b["images"][:, 0] * b["mask"]).any(2).sum(1),
    "070": lambda b: b["is_landmark"].sum(1),
    "080": lambda b: [target["boxes"][:, 3].sum() for target in b[1]],
    "090": lambda b: (b["audio"][:, 1] * b["mask"]).sum(1),
    "100": lambda b: b["graph"][b["edges"][0]].bincount(minlength=len(b["labels"])),
    "120": lambda b: ((b.tokens == 7) & b.mask).sum(1),
}


@pytest.mark.parametrize("number", SIZES)
@pytest.mark.parametrize("sizes", [(3,), (4, 4), (2, 9, 5), (0, 3), (3, 0), (0,), (0, 0)], ids=str)
def test_a_batch_of_one_equal_lengths_and_empty_samples(number, sizes):
    if number in NO_EMPTY_SAMPLE and 0 in sizes:
        with pytest.raises(ValueError, match="empty"):
            batch_of(number, *sizes)
    else:
        assert [int(size) for size in SIZES[number](batch_of(number, *sizes))] == list(sizes)


def test_skipping_takes_one_sample_none_and_another_collate():
    assert batch_of("110", 1, 1).shape == (2, 2)
    assert batch_of("110", 1).shape == batch_of("110", 0, 1).shape == (1, 2)
    assert batch_of("110", 0, 0) is None
    assert recipe("110")([None, [], [7]], collate=recipe("020"))["tokens"].tolist() == [[0], [7]]


def test_mixing_takes_one_sample_mixed_dtypes_and_no_empty_image():
    white = [(torch.full((3, 4, 4), 255, dtype=torch.uint8), 0), (np.ones((3, 4, 4)), 1)]
    torch.manual_seed(0)
    for samples in [white, white[:1]] * 5:
        images, labels = recipe("130")(samples)
        torch.testing.assert_close(images, torch.ones(len(samples), 3, 4, 4))
        torch.testing.assert_close(labels.sum(1), torch.ones(len(samples)))
    for sizes in [(0,), (1, 0)]:
        with pytest.raises(ValueError, match="empty"):
            batch_of("130", *sizes)
    with pytest.raises(TypeError, match="integer"):
        recipe("130")([(torch.ones(3, 4, 4), 0.7)])


def masked(batch, name="tokens", mask="mask"):
    return batch[name][batch[mask]]


# For each recipe that takes sequences, from rows to the real values of the batch.
JOINED = {
    "010": lambda f, rows: masked(f([{"tokens": row, "labels": row} for row in rows]), "labels"),
    "020": lambda f, rows: masked(f(rows)),
    "030": lambda f, rows: masked(f([([1], row) for row in rows]), "target", "target_mask"),
    "040": lambda f, rows: torch.cat(unpack_sequence(f([(r, 0) for r in rows if len(r)])[0])),
    "050": lambda f, rows: f(rows)["tokens"],
    "100": lambda f, rows: f([{"nodes": row, "edges": [], "label": 0} for row in rows])["nodes"],
    "120": lambda f, rows: masked(vars(f([{"tokens": row, "label": 0} for row in rows]))),
}


@pytest.mark.parametrize("number", JOINED)
@given(st.lists(st.lists(st.integers(0, 2**63 - 1), max_size=4), max_size=3), st.data())
def test_integers_stay_exact_whatever_comes_first(number, rows, data):
    forms = st.sampled_from([list, np.array, torch.tensor])
    first = data.draw(st.sampled_from([[], torch.tensor([]), torch.tensor([3], dtype=torch.uint8)]))
    got = JOINED[number](recipe(number), [first, *(data.draw(forms)(r) for r in rows), [300]])
    assert got.dtype == torch.int64
    assert got.tolist() == [*map(int, first), *(x for row in rows for x in row), 300]


@pytest.mark.parametrize("number", JOINED)
def test_floats_after_integers_are_kept_or_refused(number):
    rows = [[1], [0.75, 0.5]]
    if number in {"040", "050", "100"}:
        assert JOINED[number](recipe(number), rows).tolist() == [1, 0.75, 0.5]
    else:
        with pytest.raises(TypeError, match="must be integers"):
            JOINED[number](recipe(number), rows)


def test_images_audio_and_points_are_not_cut_to_the_first_dtype():
    whole, fraction = torch.ones(1, 1, 1, dtype=torch.uint8), torch.full((1, 1, 1), 0.5)
    pairs = [(whole, 0), (fraction, 0)]
    annotated = recipe("070")(
        [{"image": x, "mask": whole[0], "landmarks": x[0].repeat(1, 2)} for x, _ in pairs]
    )
    for got in (
        recipe("060")(pairs, multiple=1)["images"],
        recipe("090")(pairs)["audio"],
        annotated["images"],
        annotated["landmarks"][..., 0],
    ):
        assert got.flatten().tolist() == [1, 0.5]


def test_features_stay_floats_when_every_sample_is_empty():
    tokens = recipe("050")([torch.empty(0, 3), torch.empty(0, 3)])["tokens"]
    assert tokens.shape == (0, 3) and tokens.dtype == torch.float32


def test_no_boxes_have_the_shape_and_dtypes_of_some():
    none, some = batch_of("080", 0, 1)[1]
    assert none["boxes"].shape == (0, 4)
    assert none["boxes"].dtype == some["boxes"].dtype == torch.float32
    assert none["labels"].dtype == some["labels"].dtype == torch.int64


@pytest.mark.parametrize(
    ("number", "samples"),
    [
        ("010", [{"tokens": [1, 2], "labels": [1]}]),
        ("060", [(torch.ones(3, 2, 2), 0), (torch.ones(1, 2, 2), 0)]),
        ("070", [{"image": torch.ones(3, 2, 2), "mask": torch.ones(2, 3), "landmarks": []}]),
        ("070", [{"image": torch.ones(3, 1, 1), "mask": [[1 / 255]], "landmarks": []}]),
        ("080", [(None, {"boxes": [[0, 0, 1, 1]], "labels": [1, 2]})]),
        ("090", [(torch.ones(2, 5), 0), (torch.ones(1, 5), 0)]),
        ("100", [{"nodes": torch.ones(2, 1), "edges": [[0], [2]], "label": 0}]),
        ("100", [{"nodes": torch.ones(2, 1), "edges": [[0, 1]] * 3, "label": 0}]),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(number, samples):
    with pytest.raises(ValueError, match=r"must|needs|only"):
        recipe(number)(samples)
