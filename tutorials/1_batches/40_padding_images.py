"""
Images of different sizes: padding with landmarks in ``collate_fn``
===================================================================

Images pad like sequences, in two dimensions. What is new is the points that belong to
them. Padding on the right and at the bottom leaves their coordinates alone; any other
padding moves the picture, and the points have to move with it.
"""

# %%
# Images with landmarks
# ---------------------
# Our second toy dataset has drawn shapes, and their corners are the *landmarks*. Mind
# the two orders. An image is ``[channels, height, width]``, while a landmark is
# ``(x, y)``: across first, then down from the top left corner.
#
# We enlarge each sample with a torchvision transform. Wrapped as ``KeyPoints``, the
# landmarks go through the transform together with their image.

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from loaderlab import plots
from loaderlab.lesson import expect_error
from loaderlab.toy import ShapesDataset


class Shapes(ShapesDataset):
    # Resize the shorter side to 72 pixels, keeping the proportions.
    transform = v2.Compose([v2.Resize(72), v2.ToDtype(torch.float32, scale=True)])

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        image = tv_tensors.Image(sample["image"])
        points = tv_tensors.KeyPoints(sample["landmarks"], canvas_size=image.shape[1:])
        return self.transform(image, points)


dataset = Shapes(3)
images, landmarks = zip(*dataset, strict=True)
plots.images(
    images,
    landmarks=landmarks,
    labels=[f"image {list(i.shape)}\nlandmarks {list(p.shape)}" for i, p in dataset],
    title="What do the samples look like?",
)

assert torch.equal(landmarks[2], 2 * ShapesDataset()[2]["landmarks"])  # 36 became 72

with expect_error(RuntimeError):
    next(iter(DataLoader(dataset, batch_size=3)))

# %%
# Pad on the right and at the bottom
# ----------------------------------
# Make a batch of zeros that is as high as the highest image and as wide as the widest,
# and copy each image into its top left corner. Every pixel keeps its coordinates, so
# the landmarks need no change. Their *number* varies, though. They are a ragged
# sequence of points, and get a padding and a mask of their own.

from torch.nn.utils.rnn import pad_sequence


def pad_collate(samples):
    images, landmarks = zip(*samples, strict=True)
    height = max(image.shape[1] for image in images)
    width = max(image.shape[2] for image in images)
    padded = images[0].new_zeros(len(images), 3, height, width)
    real_pixels = torch.zeros(len(images), height, width, dtype=torch.bool)
    for row, image in enumerate(images):
        padded[row, :, : image.shape[1], : image.shape[2]] = image
        real_pixels[row, : image.shape[1], : image.shape[2]] = True

    points = pad_sequence(landmarks, batch_first=True)  # [batch, most points, 2]
    counts = torch.tensor([len(each) for each in landmarks])
    real_points = torch.arange(points.shape[1]) < counts[:, None]
    return padded, real_pixels, points, real_points


loader = DataLoader(dataset, batch_size=3, collate_fn=pad_collate)
padded, real_pixels, points, real_points = next(iter(loader))
kept = [each[real] for each, real in zip(points, real_points, strict=True)]
print("images:", padded.shape, " landmarks:", points.shape)
plots.images(padded, landmarks=kept, title="Are the landmarks still on the corners?")


def under(image, points):
    """The pixels that lie under the points."""
    x, y = points.long().T
    return image[:, y, x]


assert torch.equal(under(padded[1], kept[1]), under(images[1], landmarks[1]))
assert real_pixels[1].sum() == images[1][0].numel()

# %%
# Centring shifts the coordinates
# -------------------------------
# To centre an image, half of the padding goes on the left and on top. That moves every
# pixel, so the same amounts must be added to ``x`` and ``y``. torchvision's ``v2.Pad``
# does both when it is given both; the points' part is ``pad_keypoints`` in
# ``torchvision/transforms/v2/functional/_geometry.py``.

image, corners = dataset[1]
height, width = padded.shape[-2:]
spare_y, spare_x = height - image.shape[1], width - image.shape[2]
left, top = spare_x // 2, spare_y // 2

centre = v2.Pad([left, top, spare_x - left, spare_y - top])  # left, top, right, bottom
centred, shifted = centre(image, corners)
plots.images(
    [centred, centred],
    landmarks=[corners, shifted],
    labels=["landmarks as they were", f"shifted by ({left}, {top})"],
    title="What does centring do to the landmarks?",
)

assert torch.equal(shifted, corners + torch.tensor([left, top]))
assert torch.equal(under(centred, shifted), under(image, corners))
assert not torch.equal(under(centred, corners), under(image, corners))

# %%
# Mistake 1: height for width
# ---------------------------
# A shape lists the height first, and a landmark lists ``x`` first. Add the padding to
# the points in the shape's order, and each moves down by what it should have moved
# across. Nothing raises. Square test images hide this mistake, so test with others.

swapped = corners + torch.tensor([top, left])
plots.images(
    [centred, centred],
    landmarks=[swapped, shifted],
    labels=["wrong: + (top, left)", "right: + (left, top)"],
    title="What if height and width change places?",
)

assert left != top and swapped[:, 1].max() > height  # one even leaves the image

# %%
# Mistake 2: padding the landmarks like an image
# ----------------------------------------------
# It is tempting to put the landmarks through the same ``F.pad`` call as their image.
# But ``F.pad`` makes an array larger; it does not change the numbers in it. The list of
# points becomes a wide table of zeros, with the unshifted coordinates in the middle.

sides = (left, spare_x - left, top, spare_y - top)  # F.pad: left, right, top, bottom
mangled = F.pad(corners, sides)
print("landmarks:", corners.shape, "became", mangled.shape)

assert torch.equal(F.pad(image, sides), centred)  # right for the image
assert torch.equal(mangled[top : top + len(corners), left : left + 2], corners)

# %%
# What to remember
# ----------------
# - Pad on the right and at the bottom, and no coordinate changes.
# - Padding on the left or on top is *added* to the landmarks, as ``(left, top)``.
# - Pixels and points are ragged in different ways, and each needs its own mask.
#
# Next, who does all this work: :doc:`/lessons/2_workers/10_num_workers`. The
# :doc:`recipes </lessons/recipes/index>` also cover boxes and segmentation masks.
#
# Exercises
# ---------
# 1. Sample 0 has three landmarks, and the batch has room for five. Where would the
#    other two be drawn if you ignored ``real_points``?
# 2. Cut sample 1's image back out of the batch, using only ``real_pixels``.
#
# Answers
# -------

# 1. In the top left corner, since (0, 0) is a valid place. A loss would aim for it.
assert points[0][~real_points[0]].tolist() == [[0, 0], [0, 0]]

# 2. The mask's first column gives the height, and its first row the width.
rows, columns = real_pixels[1, :, 0].sum(), real_pixels[1, 0, :].sum()
assert torch.equal(padded[1, :, :rows, :columns], images[1])

plots.show()
