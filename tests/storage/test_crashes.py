"""Writers that are really killed, and disks that really fill up."""

import errno
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from loaderlab.storage import DataSaver, WaldoDataset
from tests.storage.helpers import (
    in_forked_child,
    item,
    needs_fork,
    read,
    run_with_small_tmpfs,
    write,
)

pytestmark = needs_fork

OLD = {"a": 1, "b": 2}
NEW = {"b": 3, "c": 4}
FILE_EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir"}


def before_file_operation(step, action):
    """Call ``action`` before the given file operation. For good: use it in a child only."""
    steps = itertools.count()
    sys.addaudithook(lambda event, _: event in FILE_EVENTS and next(steps) == step and action())


def state(directory):
    """What opens there, if anything. A dataset that opens must read to its end."""
    try:
        WaldoDataset(directory)
    except FileNotFoundError as error:
        assert "index.txt" in str(error)
        return None
    return read(directory)


def assert_recovers(directory):
    write(directory, {"z": 9}, overwrite=True)
    assert read(directory) == {"z": 9}
    assert sorted(os.listdir(directory)) == ["disk.img", "index.txt", "z.img", "z.mask"]


def finish_by_hand(directory, copy):
    """As the manual advises for a writer that stopped inside ``write_index()``."""
    shutil.copytree(directory, copy)
    (folder,) = copy.glob("unfinished-*")
    for path in [*folder.glob("*.img"), *folder.glob("*.mask"), folder / "index.txt"]:
        path.replace(copy / path.name)
    return read(copy)


def prepare(directory, start):
    directory.mkdir()
    (directory / "disk.img").write_text("mine")
    if start == "finished":
        write(directory, OLD)
    elif start == "unfinished":
        with pytest.raises(ValueError):
            write(directory, {**OLD, "": 0})


@pytest.mark.parametrize(
    ("start", "stages"),
    [("empty", [None, NEW]), ("unfinished", [None, NEW]), ("finished", [OLD, None, NEW])],
)
def test_killed_before_each_file_operation(tmp_path, start, stages):
    seen = []
    for step in itertools.count():
        directory = tmp_path / str(step)
        prepare(directory, start)

        def writer(step=step, directory=directory):
            before_file_operation(step, lambda: os.kill(os.getpid(), signal.SIGKILL))
            write(directory, NEW, overwrite=start != "empty")

        code = in_forked_child(writer)
        seen.append(state(directory))
        if start == "finished" and seen[-1] is None:
            assert finish_by_hand(directory, tmp_path / f"{step}-by-hand") == NEW
        assert_recovers(directory)
        if code == 0:
            break
        assert code == -signal.SIGKILL
    assert step > 15
    assert [stage for stage, _ in itertools.groupby(seen)] == stages


@pytest.mark.parametrize("start", ["empty", "finished"])
def test_any_failed_operation_can_be_tried_again(tmp_path, start):
    def refuse():
        raise OSError(errno.ENOSPC, "No space left on device")

    for step in itertools.count():
        directory = tmp_path / str(step)
        prepare(directory, start)

        def writer(step=step, directory=directory):
            saver = DataSaver(directory, overwrite=start == "finished")
            calls = [lambda n=name: saver.write_image(n, item(NEW[n])) for name in NEW]
            before_file_operation(step, refuse)
            failed = False
            for call in [*calls, saver.write_index]:
                try:
                    call()
                except OSError:
                    failed = True
                    call()
            os._exit(0 if failed else 7)

        code = in_forked_child(writer)
        assert read(directory) == NEW
        if code == 7:
            break
        assert code == 0
    assert step > 10


@pytest.mark.parametrize("start", ["empty", "finished"])
@pytest.mark.parametrize("limit", [0, 60, 200, 300])
def test_killed_in_the_middle_of_a_file(tmp_path, start, limit):
    """The kernel kills a process that writes past its limit: here in a header, an array, a name."""
    import resource

    prepare(tmp_path / "data", start)

    def writer():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        # Cut at 300 bytes, the list of names ends in "disk", whose file is not the dataset's.
        write(tmp_path / "data", {"a" * 200: 3, "b" * 94: 4, "diskette": 5}, overwrite=True)

    assert in_forked_child(writer) == -signal.SIGXFSZ
    assert state(tmp_path / "data") == (OLD if start == "finished" else None)
    assert_recovers(tmp_path / "data")


def test_killed_from_outside_while_rewriting_again_and_again(tmp_path):
    versions = [{str(i): value for i in range(value, value + 20)} for value in (1, 2)]
    fork = multiprocessing.get_context("fork")
    prepare(tmp_path / "data", "empty")

    def writer(started):
        started.send(True)
        for values in itertools.cycle(versions):
            write(tmp_path / "data", values, overwrite=True)

    for milliseconds in range(0, 60, 3):
        receiver, sender = fork.Pipe(duplex=False)
        child = fork.Process(target=writer, args=(sender,))
        child.start()
        receiver.recv()
        child.join(milliseconds / 1000)
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        assert state(tmp_path / "data") in [None, *versions]
    assert_recovers(tmp_path / "data")


def fill_the_disk(disk):
    directory, ballast = Path(disk, "data"), Path(disk, "ballast")
    write(directory, OLD)
    ballast.write_bytes(bytes(2**17))
    written = {}
    with DataSaver(directory, overwrite=True) as saver:
        with pytest.raises(OSError, match=r"No space left.*\.(img|mask)"):
            for i in range(200):
                saver.write_image(str(i), item(i))
                written[str(i)] = i
        with pytest.raises(OSError, match="No space left"):
            Path(disk, "rest").write_bytes(bytes(2**20))
        with pytest.raises(OSError, match="No space left"):
            saver.write_index()
        assert read(directory) == OLD
        ballast.unlink()
        saver.write_index()
    assert written and read(directory) == written
    assert len(os.listdir(directory)) == 2 * len(written) + 1


def test_full_disk(tmp_path):
    code = f"from tests.storage.test_crashes import *; fill_the_disk({str(tmp_path)!r})"
    run_with_small_tmpfs(tmp_path, 2**20, code)
