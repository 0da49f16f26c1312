"""Build one format and serve epochs of it. Run as: python -m _formats NAME PHOTOS FOLDER."""

import importlib
import sys
import time
from pathlib import Path

from _contest import serve

from _formats.common import decode, transform

name, photos, path = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
files = sorted(photos.glob("*/*.jpg"))
module = importlib.import_module(f"_formats.as_{name}")


def start():
    jpegs = [file.read_bytes() for file in files]
    path.mkdir()
    began = time.perf_counter()
    getattr(module, f"write_{name}")(jpegs, path)
    seconds = time.perf_counter() - began
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    return getattr(module, f"load_{name}")(path), {"build": seconds, "bytes": size}


def check(image, index):
    expected = transform(decode(files[index].read_bytes()))
    # FFCV encodes each photo again and has its own decoder; the rest must be exact.
    if (image.float() - expected).abs().mean() > (3 if name == "ffcv" else 0):
        raise SystemExit(f"Sample {index} is not the crop of photo {index}.")


serve(start, len(files), check)
