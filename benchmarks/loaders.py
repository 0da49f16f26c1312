"""The stock DataLoader against Grain, SPDL, torchdata's nodes and FFCV, on the same JPEGs."""

import tempfile

from _contest import WORKERS, race, record_if_complete
from _environments import find, version_of
from _harness import table, target

from loaderlab.photos import write_photos

COUNT = 1024
REPEATS = 5
OURS = {"DataLoader": "torchvision", "DataLoader, before profiling": "torchvision"}
PEERS = {
    "Grain, threads": "grain",
    "Grain, processes": "grain",
    "SPDL": "spdl",
    "torchdata nodes": "torchdata",
    "FFCV": "ffcv",
}
METHOD = f"""
TBD
"""


def main():
    libraries = OURS | PEERS
    pythons, missing = find(libraries)
    with tempfile.TemporaryDirectory() as folder:
        write_photos(folder, COUNT, sides=(320, 500))
        commands = {row: [pythons[row], "_peer_loaders.py", row, folder] for row in pythons}
        results = race(commands, repeats=REPEATS)

    speed = {row: COUNT / result["seconds"] for row, result in results.items()}
    ours = speed["DataLoader"]
    fastest = max(speed.keys() & PEERS, key=speed.get, default=None)
    what = f"DataLoader's speed over that of the fastest other loader ({fastest})"
    header = ["Loader", "Samples/s", "DataLoader's speed over it", "CPU (ms a sample)"]
    header += ["First epoch (s)", "Memory (MB)"]
    rows = [
        [row, speed[row], ours / speed[row], 1000 * r["cpu"] / COUNT, r["first"], r["megabytes"]]
        for row, r in results.items()
    ]
    record_if_complete(
        missing,
        title="The DataLoader against other loaders",
        method=METHOD,
        targets=[target(what, ours / speed[fastest], at_least=0.9)] if fastest else [],
        tables=[table("Decoding and cropping JPEGs", header, rows)],
        libraries=[version_of(libraries[row]) for row in results],
    )


if __name__ == "__main__":
    main()
