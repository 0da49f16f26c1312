"""Read the stack of another thread, which goes on running, without crashing Python.

Each read is safe only if that thread cannot run during it. It can as soon as the read runs any
finalizer, because a finalizer may release the GIL. The frame may then end, and Python uses its
freed memory. So a read must not start the garbage collector, and must not free an object.
"""

import gc
import inspect
import operator
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType, MethodType
from typing import Any

Stack = list[tuple[FrameType, int]]


def _without_collection(read: Callable[[], Any]) -> Any:
    """``read()``, which must be a function in C. Python 3.11 collects in any allocation."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return read()
    # There is no bytecode between the three calls, so no other thread sees the collector off.
    try:
        return list(map(operator.call, (gc.disable, read, gc.enable)))[1]
    except BaseException:
        gc.enable()
        raise


def current_frames() -> dict[int, FrameType]:
    return _without_collection(sys._current_frames)


def stack_below(frame: FrameType | None, root: int) -> Stack | None:
    """The frames below ``root`` with their lines, outermost first; ``None`` if it has returned."""
    stack = []
    while frame is not None and id(frame) != root:
        stack.append((frame, frame.f_lineno or frame.f_code.co_firstlineno))
        frame = _without_collection(partial(getattr, frame, "f_back"))
    if frame is None:
        return None
    # Python hands over the GIL on entering a function. The time before that was its caller's.
    if stack and stack[0][0].f_lasti <= 4 and stack[0][1] == stack[0][0].f_code.co_firstlineno:
        del stack[0]
    return stack[::-1]


class Owners:
    """Finds the object of a library's method. A base class's code does not say which subclass runs.

    Never ask it about the user's frames: before Python 3.13, ``f_locals`` keeps a reference to
    every local variable, and undoes what was assigned in a debugger. A second read would free what
    the first one kept, so each frame is read once.
    """

    def __init__(self) -> None:
        self._known: dict[FrameType, Any] = {}

    def of(self, frame: FrameType) -> Any:
        is_debugged = isinstance(frame.f_trace, MethodType)  # as by pdb, but not by coverage.py
        # A generator's frame returns in later batches, when we no longer know that it was read.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_debugged or is_generator or not getattr(sys, "_is_gil_enabled", lambda: True)():
            return None
        known = self._known
        if frame not in known:
            known[frame] = _without_collection(partial(getattr, frame, "f_locals")).get("self")
        return known[frame]

    def keep_only(self, stack: Stack) -> None:
        """Let go of the frames that have ended, since they keep their variables alive."""
        known = self._known
        self._known = {frame: known[frame] for frame, _ in stack if frame in known}
