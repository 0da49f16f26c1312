"""Cut the ties that a forked process keeps to its parent.

A fork copies ordinary memory, but shares file offsets and every shared mapping: shared tensors,
``multiprocessing`` values and locks, and writable memory maps. Working from the kernel's own
lists of them, and not from the dataset's attributes, finds them wherever they are held.
"""

import contextlib
import ctypes
import mmap
import multiprocessing
import os
import stat
import sys
from collections.abc import Iterator
from multiprocessing.managers import BaseProxy
from typing import Any

import numpy as np

_MAP_FIXED = 0x10
_COPY_BYTES = 2**26  # Beyond this, a mapping of a file is copied only where it is written.
_CONTAINERS = ("dict", "list")
#: The kinds of ``Manager`` object that can be made anew.
PROXIES = {*_CONTAINERS, "Namespace", "Value", "Lock", "RLock"}


def can_fork() -> bool:
    """Whether a fork exists here and can be isolated. On macOS it is not safe."""
    return (
        hasattr(os, "fork")
        and "fork" in multiprocessing.get_all_start_methods()
        and sys.platform == "linux"
        and os.path.exists("/proc/self/maps")
    )


def silence() -> None:
    """Send nowhere what this process and its children print."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(nowhere, fd)
    _replaced.extend([sys.stdout, sys.stderr])  # Freeing one would flush it a second time.
    sys.stdout = sys.stderr = open(nowhere, "w", errors="replace")  # noqa: SIM115


_replaced: list[Any] = []


def open_files() -> Iterator[tuple[int, os.stat_result, int]]:
    """The descriptor, status and flags of each regular file that this process has open."""
    import fcntl

    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if stat.S_ISREG(status.st_mode):
                yield fd, status, fcntl.fcntl(fd, fcntl.F_GETFL)


def reopen(fd: int, flags: int) -> None:
    """Give ``fd`` an offset of its own, where the shared one now stands."""
    offset = os.lseek(fd, 0, os.SEEK_CUR)
    own = os.open(f"/proc/self/fd/{fd}", flags & (os.O_ACCMODE | os.O_APPEND))
    os.lseek(own, offset, os.SEEK_SET)
    os.dup2(own, fd, inheritable=False)
    os.close(own)


def private_files() -> None:
    """Reopen each file that is open for reading, and discard writes to the logs among them."""
    for fd, _, flags in list(open_files()):
        if flags & os.O_ACCMODE == os.O_WRONLY:
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, fd, inheritable=False)
            os.close(nowhere)
        else:
            with contextlib.suppress(PermissionError, FileNotFoundError):
                reopen(fd, flags)


def private_memory() -> None:
    """Replace each writable shared mapping by a copy at the same address.

    The copy is still shared with this process's own children, as the original would have been.
    """
    map_at = ctypes.CDLL(None, use_errno=True).mmap
    map_at.restype = ctypes.c_void_p
    map_at.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access = mmap.PROT_READ | mmap.PROT_WRITE
    by_inode = {status.st_ino: fd for fd, status, _ in open_files()}
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        rows = [line.rstrip("\n").split(maxsplit=5) for line in maps if " rw-s " in line]
    for span, _, offset, _, inode, *names in rows:
        name = "".join(names)
        if name.startswith(("/dev/", "anon_inode", "socket")) and not name.startswith(
            ("/dev/shm/", "/dev/zero")
        ):
            continue  # a device
        start, end = (int(address, 16) for address in span.split("-"))
        size, fd = end - start, by_inode.get(int(inode))
        path = name if fd is None else f"/proc/self/fd/{fd}"
        if os.path.isfile(path):
            size = min(size, os.path.getsize(path) - int(offset, 16))
        if size <= 0:
            continue
        if size > _COPY_BYTES and os.path.isfile(path):
            source = os.open(path, os.O_RDONLY)
            # MAP_NORESERVE: without it, a file larger than memory is refused.
            how = (mmap.MAP_PRIVATE | _MAP_FIXED | 0x4000, source, int(offset, 16))
        else:
            source = os.memfd_create("copy")
            with open(source, "wb", closefd=False) as copy:
                copy.write((ctypes.c_char * size).from_address(start))
            how = (mmap.MAP_SHARED | _MAP_FIXED, source, 0)
        if map_at(start, size, access, *how) != start:
            raise OSError(ctypes.get_errno(), f"cannot make a private copy of {name}")
        os.close(source)


def private_later_maps(began: float) -> None:
    """Make a writable ``numpy.memmap`` of a file older than the check copy-on-write."""
    create = np.memmap.__new__

    def guarded(
        cls: Any, filename: Any, dtype: Any = np.uint8, mode: str = "r+", *a: Any, **k: Any
    ) -> Any:
        with contextlib.suppress(OSError, TypeError):
            file = filename.fileno() if hasattr(filename, "fileno") else filename
            if mode in ("r+", "readwrite") and os.stat(file).st_mtime < began:
                mode = "c"
        return create(cls, filename, dtype, mode, *a, **k)  # type: ignore[call-overload]

    np.memmap.__new__ = staticmethod(guarded)  # type: ignore[method-assign,assignment]


def proxy_kind(proxy: BaseProxy) -> str:
    """What a ``Manager`` proxy stands for, such as ``"dict"``."""
    return str(vars(proxy)["_token"].typeid)


def private_proxies(proxies: list[BaseProxy], method: str) -> None:
    """Point each ``Manager`` proxy at a copy of its object in a manager of our own."""
    manager = multiprocessing.get_context(method).Manager()
    _replaced.append(manager)
    for proxy in proxies:
        kind = proxy_kind(proxy)
        make = getattr(manager, kind)
        if kind == "Namespace":
            copy = make(**vars(proxy._getvalue()))
        elif kind == "Value":
            copy = make("O", proxy._getvalue().value)
        else:
            copy = make(proxy._getvalue()) if kind in _CONTAINERS else make()
        _replaced.append(copy)
        vars(proxy).update(vars(copy))
