"""Padding one batch: loaderlab's Pad against the usual code and two libraries."""

import math
import random

import torch
import torch.nn.functional as F
from _harness import interleaved, record, table, target
from tensordict import TensorDict
from tensordict import pad_sequence as tensordict_pad
from tokenizers import Tokenizer, models
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

from loaderlab.collate import Collate, Pad

METHOD = """
One thread, as in a worker. Each figure is the median of runs that take turns in one process.
Before timing, every candidate's data and mask are checked to equal the others'.

Tokens: 64 int64 sequences of 8 to 128 tokens. The usual code is pad_sequence and an arange mask,
with torch.tensor on each sample first when they are Python lists. Images: 16 float32 images of
3 x 200..400 x 200..400. The usual code is F.pad and stack, and a mask filled slice by slice.
loaderlab is timed as a whole Collate(Pad(...)) call, with its checks, and also gives the lengths.

Hugging Face's DataCollatorWithPadding gets a fast tokenizer and dicts of input_ids; it cannot
pad images. tensordict's pad_sequence gets TensorDicts built beforehand, outside the timing,
except for lists, which it cannot take as they are; it pads one dimension, so not these images.

The limit is a plain copy of the finished data and mask: the quicker of torch's clone and numpy's
copy. A batch of images is tens of megabytes, so all of its times include the first touch of new
memory; numpy asks Linux for huge pages, which makes that cheaper, and Pad allocates through it.

The second table has ten times the batch size and ten times the length; for an image, that is ten
times the width. Growth there is a batch's time for each byte of output, over the same for the base
batch: at most 1 means that the cost grows no faster than the output. Even a plain copy can grow
faster than that, when the base batch fits in memory that the allocator reuses and the larger one
needs new pages. That is so for the images: only their base batch is below 32 MiB, above which
glibc takes new pages. Their growth is therefore near 1, and a run can fall on either side.
"""

USUAL, OURS, COPY = "usual code", "loaderlab", "plain copy"
HF, TENSORDICT = "Hugging Face", "tensordict"


def tokens(count=64, scale=1):
    sizes = random.Random(0).choices(range(8 * scale, 128 * scale + 1), k=count)
    return [torch.randint(1, 30_000, (size,)) for size in sizes]


def lists(count=64, scale=1):
    return [sample.tolist() for sample in tokens(count, scale)]


def images(count=16, scale=1):
    side = random.Random(0).randint
    return [torch.rand(3, side(200, 400), side(200, 400) * scale) for _ in range(count)]


def usual_tokens(samples):
    lengths = torch.tensor([sample.shape[0] for sample in samples])
    data = pad_sequence(samples, batch_first=True)
    return data, torch.arange(data.shape[1]) < lengths[:, None]


def usual_lists(samples):
    return usual_tokens([torch.tensor(sample) for sample in samples])


def usual_images(samples):
    height = max(image.shape[1] for image in samples)
    width = max(image.shape[2] for image in samples)
    mask = torch.zeros(len(samples), height, width, dtype=torch.bool)
    padded = []
    for row, image in zip(mask, samples, strict=True):
        _, h, w = image.shape
        row[:h, :w] = True
        padded.append(F.pad(image, (0, width - w, 0, height - h)))
    return torch.stack(padded), mask


def peers(samples):
    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1}, unk_token="[UNK]"))
    collator = DataCollatorWithPadding(
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]")
    )
    features = [{"input_ids": sample} for sample in samples]

    def hugging_face():
        batch = collator(features)
        return batch["input_ids"], batch["attention_mask"]

    def wrap():
        return [TensorDict({"x": torch.as_tensor(sample)}, []) for sample in samples]

    ready = wrap() if torch.is_tensor(samples[0]) else None

    def tensordict():
        batch = tensordict_pad(ready or wrap(), return_mask=True)
        return batch["x"], batch["masks", "x"]

    return {HF: hugging_face, TENSORDICT: tensordict}


def compare(samples, usual, collate, *, others, calls):
    """Median seconds of each candidate, once all are seen to agree."""
    data, mask = usual(samples)
    candidates = {USUAL: lambda: usual(samples), OURS: lambda: collate(samples), **others}
    for name, candidate in candidates.items():
        got = candidate()
        assert got[0].dtype == data.dtype and torch.equal(got[0], data), name
        assert torch.equal(got[1].bool(), mask), name
    arrays = data.numpy(), mask.numpy()
    candidates["clone"] = lambda: (data.clone(), mask.clone())
    candidates["copy"] = lambda: (arrays[0].copy(), arrays[1].copy())
    seconds = interleaved(candidates, repeats=31, calls=calls)
    seconds[COPY] = min(seconds.pop("clone"), seconds.pop("copy"))
    return seconds


def growth(make, count, usual, collate, *, repeats, calls):
    """For the base batch and two larger ones: output bytes, and seconds of three candidates."""
    batches = {
        "base": make(count),
        "10 x the batch size": make(10 * count),
        "10 x the length": make(count, 10),
    }
    sizes, candidates = {}, {}
    for name, samples in batches.items():
        data, mask, _ = collate(samples)
        assert all(map(torch.equal, (data, mask), usual(samples))), name
        sizes[name] = data.nbytes + mask.nbytes
        candidates[name, OURS] = lambda samples=samples: collate(samples)
        candidates[name, USUAL] = lambda samples=samples: usual(samples)
        candidates[name, COPY] = lambda d=data, m=mask: (d.numpy().copy(), m.numpy().copy())
    return sizes, interleaved(candidates, repeats=repeats, calls=calls)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    works = [
        ("Token tensors", tokens, 64, usual_tokens, Collate(Pad()), 3),
        ("Token lists", lists, 64, usual_lists, Collate(Pad()), 5),
        ("Images", images, 16, usual_images, Collate(Pad(dim=(-2, -1))), 1.4),
    ]
    targets, growth_targets, times, scaling = [], [], [], []
    for work, make, count, usual, collate, at_least in works:
        samples, small = make(count), make is not images
        others = peers(samples) if small else {}
        seconds = compare(samples, usual, collate, others=others, calls=10 if small else 1)
        for name, bound in {USUAL: at_least, **dict.fromkeys(others, 1)}.items():
            what = f"{work}: times as fast as {'the ' if name == USUAL else ''}{name}"
            targets.append(target(what, seconds[name] / seconds[OURS], at_least=bound))
        shown = (seconds.get(name, math.nan) * 1e3 for name in (OURS, USUAL, HF, TENSORDICT, COPY))
        times.append([work, *("cannot" if math.isnan(x) else x for x in shown)])

        effort = {"repeats": 21, "calls": 5} if small else {"repeats": 9, "calls": 1}
        sizes, seconds = growth(make, count, usual, collate, **effort)
        for name, size in sizes.items():
            shown = (seconds[name, each] * 1e3 for each in (OURS, USUAL, COPY))
            ours, copy = (
                seconds[name, each] / seconds["base", each] / (size / sizes["base"])
                for each in (OURS, COPY)
            )
            scaling.append([work, name, size / 1e6, *shown, ours, copy])
            if name != "base":
                growth_targets.append(target(f"{work}: growth at {name}", ours, at_most=1))

    record(
        title="Padding one batch",
        method=METHOD,
        targets=targets + growth_targets,
        tables=[
            table("Milliseconds a batch", ["Work", OURS, USUAL, HF, TENSORDICT, COPY], times),
            table(
                "Milliseconds for larger batches",
                ["Work", "Size", "Output, MB", OURS, USUAL, COPY, "Growth", "The copy's growth"],
                scaling,
            ),
        ],
        libraries=["numpy", "transformers", "tensordict"],
    )


if __name__ == "__main__":
    main()
