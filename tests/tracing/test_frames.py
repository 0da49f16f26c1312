"""The profiler reads a running thread's stack. No finalizer may run in the middle of a read."""

import dis
import gc
import sys
import threading

import pytest

from loaderlab.tracing._frames import Owners, current_frames, stack_below


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="It collects only between bytecodes.")
def test_no_collection_starts_while_python_makes_the_object_of_a_frame():
    """In Python 3.11 that let the other thread end the frame, and then crashed the worker."""
    arrived, release, reading = threading.Event(), threading.Event(), []

    def descend(depth):
        return descend(depth - 1) if depth else (arrived.set(), release.wait(60))

    def note_instruction(phase, _):
        # A collection in the middle of `frame.f_back` has that line as the caller of this.
        caller = sys._getframe(1)
        if phase == "start":
            reading.append(
                (caller.f_code.co_name, dis.opname[caller.f_code.co_code[caller.f_lasti]])
            )

    (thread := threading.Thread(target=descend, args=(200,))).start()
    arrived.wait(60)
    threshold = gc.get_threshold()
    gc.enable()
    gc.callbacks.append(note_instruction)
    gc.set_threshold(1)
    try:
        stack_below(current_frames()[thread.ident], 0)
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.remove(note_instruction)
        release.set()
        thread.join()
    assert gc.isenabled()
    assert reading and ("stack_below", "LOAD_ATTR") not in reading


def test_the_variables_of_a_frame_are_read_once():
    def method(self):
        owners, frame = Owners(), sys._getframe()
        first, self = owners.of(frame), "another"
        return first, owners.of(frame), self

    assert method("object") == ("object", "object", "another")
