"""
Detection: any number of boxes
==============================

torchvision's detectors take a list of images and a list of targets, and do their own
padding. So this function stacks nothing. Each sample is a pair ``(image, target)``, and
the target is a dict with ``"boxes"`` as ``(x1, y1, x2, y2)`` and one of ``"labels"``
for each box. An image may have no box at all.
"""

import torch


def collate_detection(samples):
    images, targets = [], []
    for i, (image, target) in enumerate(samples):
        boxes = torch.as_tensor(target["boxes"], dtype=torch.float32)
        labels = torch.as_tensor(target["labels"], dtype=torch.int64)
        if len(boxes) == 0:
            boxes = boxes.reshape(0, 4)  # an empty list comes out as shape [0]
        if boxes.shape != (len(labels), 4):
            raise ValueError(
                f"Sample {i} of this batch has {len(labels)} labels, so its boxes must "
                f"have shape [{len(labels)}, 4], not {list(boxes.shape)}."
            )
        images.append(image)
        targets.append({**target, "boxes": boxes, "labels": labels})
    return images, targets


# %%
# Samples in, batch out
# ---------------------
# The images keep their sizes. Every ``boxes`` is ``[N, 4]``, even when ``N`` is 0.

from torch import nn
from torch.utils.data import DataLoader
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

from loaderlab import plots
from loaderlab.collate import Collate, Keep, Pad
from loaderlab.lesson import expect_error


def scene(height, width, boxes):
    image = torch.full((3, height, width), 0.88)
    for x1, y1, x2, y2 in boxes:
        image[0, y1:y2, x1:x2] = 0.2
    return image, {"boxes": boxes, "labels": [1] * len(boxes)}


samples = [
    scene(40, 64, [[6, 8, 26, 30], [36, 14, 58, 34]]),
    scene(48, 40, []),
    scene(56, 56, [[12, 10, 44, 46]]),
]
((images, targets),) = DataLoader(samples, batch_size=3, collate_fn=collate_detection)
boxes = [target["boxes"] for target in targets]
plots.images(
    images,
    boxes=boxes,
    labels=[f"sample {i}: boxes {list(each.shape)}" for i, each in enumerate(boxes)],
    title="What shape do each image's boxes have in the batch?",
)

assert [each.shape for each in boxes] == [(2, 4), (0, 4), (1, 4)]

# %%
# A real detector takes it
# ------------------------
# This is torchvision's Faster R-CNN, with one convolution for a backbone.

torch.manual_seed(0)
backbone = nn.Conv2d(3, 4, 8, stride=8)
backbone.out_channels = 4
anchors = AnchorGenerator(sizes=((16, 32),), aspect_ratios=((1.0,),))
model = FasterRCNN(backbone, 2, min_size=64, rpn_anchor_generator=anchors)
losses = model(images, targets)
print({name: round(loss.item(), 3) for name, loss in losses.items()})

assert all(loss.isfinite() for loss in losses.values())

# %%
# The trap
# --------
# ``torch.tensor([])`` has shape ``[0]``, not ``[0, 4]``. Training then runs well until
# the first image without a box.

naive = [{key: torch.tensor(value) for key, value in samples[1][1].items()}]
with expect_error(AssertionError) as caught:
    model([images[1]], naive)

assert "shape [N, 4]" in caught.message

# %%
# With ``Collate``
# ----------------
# ``Keep()`` gives lists, and leaves their shapes to your dataset. For a model that
# wants one tensor of boxes and a mask, pad them: an empty list then stands for no rows.

kept_images, kept_targets = Collate({0: Keep(), 1: Keep()})(samples)

rules = {"boxes": Pad(dtype=torch.float32), "labels": Pad(dtype=torch.int64)}
_, padded = Collate({0: Pad(dim=(-2, -1)), 1: rules})(samples)

assert kept_targets == [target for _, target in samples]
assert padded["boxes"].data.shape == (3, 2, 4)
assert padded["boxes"].lengths.tolist() == [2, 0, 1]

plots.show()
