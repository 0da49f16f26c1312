"""
MixUp and CutMix
================

These two augmentations mix each image with another one in its batch, so they belong in
``collate_fn``, where the workers run them. Each sample is a pair ``(image, class
number)``, and the ``[C, H, W]`` images are of one size. Pass
``collate_fn=MixingCollate(num_classes)``, for training only.
"""

import operator

import torch
from torchvision.transforms import v2


class MixingCollate:
    def __init__(self, num_classes, alpha=1.0):
        options = {"num_classes": num_classes, "alpha": alpha}
        self.mix = v2.RandomChoice([v2.MixUp(**options), v2.CutMix(**options)])

    def __call__(self, samples):
        images = [torch.as_tensor(image) for image, _ in samples]
        shapes = {tuple(image.shape) for image in images}
        if len(shapes) > 1 or images[0].numel() == 0:
            raise ValueError(f"Images must be of one size and not empty: {shapes}.")
        # MixUp needs floats. uint8 from 0 to 255 becomes 0 to 1, as floats are already.
        images = [v2.functional.to_dtype(x, torch.float32, scale=True) for x in images]
        labels = torch.tensor([operator.index(label) for _, label in samples])
        return self.mix(torch.stack(images), labels)


# %%
# Samples in, batch out
# ---------------------
# MixUp blends two images, and CutMix pastes a patch of one into the other. Each batch
# gets one of the two. A label becomes a row of probabilities, in the same shares as
# the pixels, which ``cross_entropy`` takes as it is.

from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, default_collate

from loaderlab import plots
from loaderlab.collate import Collate
from loaderlab.lesson import expect_error
from loaderlab.toy import ShapesDataset

samples = [
    (v2.functional.resize(s["image"], [48, 48]), s["label"]) for s in ShapesDataset(3)
]
collate = MixingCollate(num_classes=3, alpha=8.0)  # a large alpha mixes more evenly
torch.manual_seed(0)
((images, labels),) = DataLoader(samples, batch_size=3, collate_fn=collate)
plots.images(
    [*(image for image, _ in samples), *images],
    labels=[
        *(f"sample of class {label}" for _, label in samples),
        *("label " + ", ".join(f"{share:.2f}" for share in row) for row in labels),
    ],
    title="Which images are mixed, and what becomes of their labels?",
)

assert torch.allclose(labels.sum(dim=1), torch.ones(3))
assert cross_entropy(torch.zeros(3, 3), labels).isfinite()

# %%
# The traps
# ---------
# torchvision mixes each sample with its neighbour in the batch. If the dataset is
# sorted by class and the loader does not shuffle, a class is only ever mixed with
# itself. And MixUp fails on the uint8 images that most decoders give.

_, unshuffled = collate([samples[0]] * 3)

with expect_error(RuntimeError):
    v2.MixUp(num_classes=3)(*default_collate(samples))

assert torch.allclose(unshuffled, torch.tensor([1.0, 0, 0]))

# %%
# With ``Collate``
# ----------------
# Mixing needs two fields at once, so it is no rule. Apply it to the finished batch.

floats = [(image / 255, label) for image, label in samples]
mixed, shares = v2.CutMix(num_classes=3)(*Collate()(floats))

assert mixed.shape == images.shape and shares.shape == labels.shape

plots.show()
