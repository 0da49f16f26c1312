"""The Waldo directory: does memory stay flat, and what does reading cost over numpy.load?"""

import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from _harness import interleaved, record, table, target

from loaderlab.storage import DataSaver, WaldoDataset

COUNTS = (4_200, 42_000)
# Name -> how many items, and the height and width of item i.
READS = {
    "32 x 32": (1_000, lambda i: (32, 32)),
    "small, each of another shape": (1_000, lambda i: (12 + i // 50, 8 + i % 50)),
    "512 x 512": (100, lambda i: (512, 512)),
}

METHOD = """
Memory: a new process writes 4,200 or 42,000 items (a 32 x 32 RGB image and its mask, names of 24
characters), and another reads them all, without the cache. The figure is the peak resident size
that Linux reports, reset after the imports so that their peak hides nothing. What still grows is
the list of names.

Time: one pass over all items, in the order of the index and with the files in the operating
system's cache, against numpy.load of the same two files with nothing checked and no tensor made.
Median of 9 turns each. WaldoDataset parses a .npy header that it has seen before only once, so the
items that all differ in shape are its worst case.
"""


def write(directory, count, size=lambda i: (32, 32)):
    rng = np.random.default_rng(0)
    with DataSaver(directory) as saver:
        for i in range(count):
            image = rng.integers(256, size=(3, *size(i)), dtype=np.uint8)
            saver.write_image(f"Archive_1931_page_{i:06}", {"img": image, "mask": image[0] // 128})
        saver.write_index()


def read(directory, count):
    assert sum(1 for _ in WaldoDataset(directory)) == count


def peak_megabytes(job, directory, count):
    Path("/proc/self/clear_refs").write_text("5")
    job(directory, count)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure_memory(root):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        return {
            label: [pool.submit(peak_megabytes, job, root / str(n), n).result() for n in COUNTS]
            for label, job in [("writing", write), ("reading", read)]
        }


def measure_time(directory, count, size):
    write(directory, count, size)
    names = (directory / "index.txt").read_text().split()
    paths = [(f"{directory}/{name}.img", f"{directory}/{name}.mask") for name in names]

    def bare():
        for image, mask in paths:
            np.load(image), np.load(mask)

    def through(dataset):
        assert np.array_equal(dataset[-1]["img"], np.load(paths[-1][0]))

        def one_pass():
            for i in range(count):
                dataset[i]

        return one_pass

    plain, cached = (through(WaldoDataset(directory, cache=cache)) for cache in (False, True))
    seconds = interleaved({"bare": bare, "plain": plain, "cached": cached}, repeats=9)
    return [seconds[name] / count * 1e6 for name in ("bare", "plain", "cached")]


def main():
    if sys.platform != "linux":
        print("Skipped: this benchmark reads peak memory from Linux's /proc.")
        return
    with tempfile.TemporaryDirectory() as folder:
        times = {name: measure_time(Path(folder, name), *case) for name, case in READS.items()}
        peaks = measure_memory(Path(folder))
    record(
        title="Writing and reading a Waldo directory",
        method=METHOD,
        targets=[
            *(
                target(f"More peak memory {job} 42,000 items than 4,200, MB", b - a, at_most=20)
                for job, (a, b) in peaks.items()
            ),
            *(
                target(f"Reading time over numpy.load: {name}", plain / bare, at_most=1.2)
                for name, (bare, plain, _) in times.items()
            ),
        ],
        tables=[
            table(
                "Peak memory of the process, MB",
                ["", *(f"{count:,} items" for count in COUNTS)],
                [[job, *values] for job, values in peaks.items()],
            ),
            table(
                "Microseconds to read an item",
                ["Items", "numpy.load", "WaldoDataset", "from its cache"],
                [[name, *values] for name, values in times.items()],
            ),
        ],
        libraries=["numpy"],
    )


if __name__ == "__main__":
    main()
