"""Real JPEG photos for lessons and benchmarks, made without a download.

Each is a different crop of one of five pictures that ship inside scikit-image:

==========  ======================================  =================
Class       Credit                                  Licence
==========  ======================================  =================
astronaut   NASA (Eileen Collins)                   public domain
cat         Stefan van der Walt                     CC0
coffee      Rachel Michetti, Pikolo Espresso Bar    CC0
galaxies    NASA (Hubble eXtreme Deep Field)        public domain
rocket      SpaceX                                  public domain
==========  ======================================  =================
"""

import functools
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = ["CLASSES", "Photo", "make_photos", "write_photos"]

# Class name -> the function in skimage.data. These five need no download.
_SOURCES = {
    "astronaut": "astronaut",
    "cat": "chelsea",
    "coffee": "coffee",
    "galaxies": "hubble_deep_field",
    "rocket": "rocket",
}

#: The name of each label.
CLASSES = tuple(_SOURCES)


class Photo(NamedTuple):
    """One photo: the bytes of its JPEG file, and its position in :data:`CLASSES`."""

    jpeg: bytes
    label: int


def make_photos(count: int, *, sides: tuple[int, int] = (160, 320)) -> list[Photo]:
    """Make ``count`` RGB photos of different sizes, as JPEG files in memory.

    Photo ``i`` depends on ``i`` and ``sides`` alone, and its label is ``i % 5``.

    Args:
        count: How many photos.
        sides: The least and the greatest height and width, in pixels. Give the same
            number twice for squares of one size.

    >>> photos = make_photos(2, sides=(32, 64))
    >>> CLASSES[photos[1].label], photos[1].jpeg[6:10]
    ('cat', b'JFIF')
    """
    if count < 0:
        raise ValueError(f"count is the number of photos and cannot be negative; got {count}.")
    if np.shape(sides) != (2,) or not 1 <= sides[0] <= sides[1]:
        raise ValueError(f"sides must be (least, greatest) in pixels, as (160, 320); got {sides}.")
    return [_photo(index, sides) for index in range(count)]


def write_photos(
    directory: str | os.PathLike[str], count: int, *, sides: tuple[int, int] = (160, 320)
) -> list[Path]:
    """Write the photos of :func:`make_photos` as files, and return their paths in order.

    Photo 1 becomes ``directory/cat/00001.jpg``, the layout that torchvision's
    ``ImageFolder`` reads. If one of the files exists with other content, nothing is
    written and ``FileExistsError`` is raised.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     [path.relative_to(folder).as_posix() for path in write_photos(folder, 2)]
    ['astronaut/00000.jpg', 'cat/00001.jpg']
    """
    files = {
        Path(directory, CLASSES[photo.label], f"{index:05d}.jpg"): photo.jpeg
        for index, photo in enumerate(make_photos(count, sides=sides))
    }
    for path, jpeg in files.items():
        if path.exists() and path.read_bytes() != jpeg:
            raise FileExistsError(f"{path} holds another picture. Choose an empty directory.")
    for path, jpeg in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg)
    return list(files)


def _photo(index: int, sides: tuple[int, int]) -> Photo:
    label = index % len(CLASSES)
    source = _source(CLASSES[label])
    rng = np.random.default_rng(index)
    width, height = rng.integers(*sides, size=2, endpoint=True).tolist()
    # Most of the picture, in the photo's own proportions, so that nothing is stretched.
    scale = min(source.width / width, source.height / height) * rng.uniform(0.7, 0.99)
    left = rng.uniform(0, source.width - width * scale)
    top = rng.uniform(0, source.height - height * scale)
    box = (left, top, left + width * scale, top + height * scale)
    file = io.BytesIO()
    source.resize((width, height), box=box).save(file, "JPEG", quality=90)
    return Photo(file.getvalue(), label)


@functools.cache
def _source(name: str) -> "Image":
    try:
        import PIL.Image
        import skimage.data
    except ImportError as error:
        raise ImportError(
            "The photos come from scikit-image. Install it with: pip install scikit-image"
        ) from error
    return PIL.Image.fromarray(getattr(skimage.data, _SOURCES[name])())
