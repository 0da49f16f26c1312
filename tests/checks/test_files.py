import logging
import mmap
import multiprocessing
import os
import zipfile

import h5py
import numpy as np
import pytest

from tests.checks.helpers import Rows, Stream, case, load, needs_fork

pytestmark = needs_fork
SHARED = "shared-file-handle"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(64)))
    return tmp_path / "data"


@pytest.fixture
def file(path):
    with open(path, "rb") as opened:
        yield opened


class Records(Rows):
    def __init__(self, file):
        super().__init__()
        self.file = file

    def __getitem__(self, index):
        self.file.seek(index)
        return self.file.read(1)[0]


@case(SHARED, says="dataset.file (", advice="not-spawn-safe")
def test_seek_and_read(file):
    return load(Records(file), workers=2)


@case(SHARED)
def test_offset_that_starts_and_ends_at_the_end(file):
    file.read()
    return load(Records(file), workers=2)


@case()
def test_seek_and_read_without_workers(file):
    return load(Records(file))


@case(advice=f"{SHARED} not-spawn-safe")
def test_seek_and_read_in_one_worker(file):
    return load(Records(file), workers=1)


@case(SHARED)
def test_zip_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for i in range(16):
            archive.writestr(str(i), bytes([i]))
    archive = zipfile.ZipFile(tmp_path / "a.zip")
    return load(Rows(lambda i: archive.read(str(i))[0]), workers=2)


@case(SHARED, skipped=...)
def test_stream_over_a_shared_file(file):
    return load(Stream(lambda w, n: file.seek(0) or file.read()[w::n]), workers=2)


class Lazy(Records):
    def __init__(self, path):
        super().__init__(None)
        self.path = path

    def __getitem__(self, index):
        self.file = self.file or open(self.path, "rb")  # noqa: SIM115
        return super().__getitem__(index)


@case(advice="")
def test_opened_in_each_worker(path):
    return load(Lazy(path), workers=2)


@case(SHARED)
def test_opened_lazily_by_a_peek(path):
    path.write_bytes(bytes(range(256)) * 2000)  # more than the buffer, which is 128 KiB on 3.14
    dataset = Lazy(path)
    dataset[0]
    return load(dataset, workers=2, sampler=range(0, 500_000, 30_000))


@case()
def test_reopened_when_the_process_changes(path):
    class Reopens(Records):
        pid = os.getpid()

        def __getitem__(self, index):
            if self.pid != os.getpid():
                self.file.close()
                self.file, self.pid = open(path, "r+b"), os.getpid()  # noqa: SIM115
            return super().__getitem__(index)

    return load(Reopens(open(path, "r+b")), workers=2)


@case()
def test_pread(file):
    return load(Rows(lambda i: os.pread(file.fileno(), 1, i)[0]), workers=2)


@case()
def test_memory_map(file):
    return load(Records(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), workers=2)


@case(advice="not-spawn-safe", says="h5py objects cannot be pickled")
def test_read_only_h5py(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as out:
        out["x"] = np.arange(32, dtype=np.float32).reshape(16, 2)
    return load(h5py.File(tmp_path / "a.h5")["x"], workers=2)


@case()
def test_writing_a_log(tmp_path):
    logger = logging.Logger("reads")
    logger.addHandler(logging.FileHandler(tmp_path / "log", "w+"))
    logger.error("start")
    return load(Rows(lambda i: logger.error("read") or i), workers=2)


@case(skipped=SHARED)
def test_reads_under_a_lock(path):
    lock, records = multiprocessing.Lock(), Records(open(path, "rb", buffering=0))  # noqa: SIM115

    def get(index):
        with lock:
            return records[index]

    return load(Rows(get), workers=2)
