"""
Images of different sizes
=========================

Each sample is a pair ``(image, label)`` with a ``[C, H, W]`` image. The images are
padded at the bottom and on the right, to a multiple of 32, so that a network can halve
them five times. The pixel mask is ``True`` on the real image.
"""

import math
from functools import reduce

import torch
from torch.utils.data import default_collate


def collate_images(samples, multiple=32, value=0):
    images = [torch.as_tensor(image) for image, _ in samples]
    if len({image.shape[:-2] for image in images}) > 1:
        shapes = [tuple(image.shape) for image in images]
        raise ValueError(f"Images must be [C, H, W] with one C, not {shapes}.")
    height, width = (
        math.ceil(max(image.shape[dim] for image in images) / multiple) * multiple
        for dim in (-2, -1)
    )
    # The dtype of the first image alone might not hold the others.
    dtype = reduce(torch.promote_types, [image.dtype for image in images])
    shape = (len(images), *images[0].shape[:-2], height, width)
    padded = torch.full(shape, value, dtype=dtype)
    mask = torch.zeros(len(images), height, width, dtype=torch.bool)
    for i, image in enumerate(images):
        h, w = image.shape[-2:]
        padded[i, ..., :h, :w] = image
        mask[i, :h, :w] = True
    labels = default_collate([label for _, label in samples])
    return {"images": padded, "mask": mask, "labels": labels}


# %%
# Samples in, batch out
# ---------------------

from torch import nn
from torch.utils.data import DataLoader

from loaderlab import plots
from loaderlab.collate import Collate, Pad
from loaderlab.toy import ShapesDataset

samples = [(sample["image"] / 255, sample["label"]) for sample in ShapesDataset(3)]
(batch,) = DataLoader(samples, batch_size=3, collate_fn=collate_images)
plots.images(
    [*(image for image, _ in samples), *batch["images"]],
    labels=[f"{name} {i}" for name in ("sample", "batch, row") for i in range(3)],
    title="Where does the padding go?",
)

assert batch["images"].shape == (3, 3, 64, 96)

# %%
# The same result as one by one
# -----------------------------
# A convolution pads its input with zeros, so zeros around an image change nothing
# inside it. After the first layer the padding is no longer zero: the mask clears it
# again, and keeps it out of the final mean.

torch.manual_seed(0)
layers = [nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)]


def features(images, mask):
    mask = mask[:, None]
    for layer in layers:
        images = layer(images).tanh() * mask
    return images.sum(dim=(2, 3)) / mask.sum(dim=(2, 3))


def unmasked(images):
    return layers[1](layers[0](images).tanh()).tanh().mean(dim=(-2, -1))


alone = torch.stack([unmasked(image) for image, _ in samples])

assert torch.allclose(features(batch["images"], batch["mask"]), alone, atol=1e-5)

# %%
# The trap
# --------
# A network that knows nothing of the mask averages over the padding too, so what it
# says about an image depends on the other images in the batch.

error = (unmasked(batch["images"]) - alone).abs().max()
print(f"largest error without the mask: {error:.2f}")

assert error > 0.01

# %%
# With ``Collate``
# ----------------

images, labels = Collate({0: Pad(dim=(-2, -1), multiple=32)})(samples)

assert torch.equal(images.data, batch["images"])
assert torch.equal(images.mask, batch["mask"])

plots.show()
