"""Reading a file of a dataset without leaving its directory, and putting one in place."""

import os
import stat
import time
import unicodedata
from contextlib import suppress

import numpy as np

_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
# Without O_NONBLOCK, opening a named pipe would wait for ever.
_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
# Windows refuses to move or replace a file while a reader or a virus scanner has it open.
_RENAME_RETRIES = 500 if os.name == "nt" else 0
_RETRY_SECONDS = 0.01

_last_time = 0


def locate(path: str) -> str:
    """The real file behind ``path``, which must lie inside the directory of ``path``."""
    directory, name = os.path.split(path)
    # macOS and some editors spell an accented letter as two characters, others as one.
    for spelling in (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))):
        if os.path.lexists(found := os.path.join(directory, spelling)):
            break
    else:
        return path
    real = os.path.realpath(found)
    if not real.startswith(os.path.join(os.path.realpath(directory), "")):
        raise ValueError(
            f"{path} is a link that leads out of the dataset's directory. If you trust it, "
            "put the file itself, or a hard link to it, in its place."
        )
    return real


def _open(path: str) -> int:
    if _NO_FOLLOW:
        with suppress(OSError):  # A link, or another spelling? If not, it fails again below.
            return os.open(path, _FLAGS | _NO_FOLLOW)
    return os.open(locate(path), _FLAGS)


def read_file(path: str) -> np.ndarray:
    """All the bytes of a regular file, as a new, writable ``uint8`` array."""
    descriptor = _open(path)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is not a regular file. Restore it from a copy.")
        raw = np.empty(status.st_size, np.uint8)
        done = 0
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            while done < len(raw) and (count := file.readinto(raw.data[done:])):
                done += count
        return raw[:done]
    finally:
        os.close(descriptor)


def file_size(path: str) -> int:
    """How many bytes ``read_file`` would give; 0 where it would fail."""
    with suppress(OSError):
        if stat.S_ISREG((status := os.lstat(path)).st_mode):
            return status.st_size
    with suppress(OSError, ValueError):
        return os.path.getsize(locate(path))
    return 0


def rename(source: str, target: str) -> None:
    """``os.replace``, which on Windows waits some seconds for a file that is in use."""
    for _ in range(_RENAME_RETRIES):
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(_RETRY_SECONDS)
    return os.replace(source, target)


def set_exact_time(path: str) -> None:
    """Give a file a time of its own, by which a reader can tell it from an earlier version.

    The time that the system gives is the same for all files within some milliseconds.
    """
    global _last_time
    _last_time = now = max(time.time_ns(), _last_time + 1000)
    with suppress(OSError):  # Some network file systems do not allow it.
        os.utime(path, ns=(now, now))
