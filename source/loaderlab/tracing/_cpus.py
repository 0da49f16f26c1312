"""Count the CPUs that this process may use.

``os.process_cpu_count`` and psutil ignore a container's quota. ``joblib.cpu_count`` rounds it up,
and reads only the top control group, so it misses a limit that systemd sets on a group below.
"""

import math
import os
from pathlib import Path, PurePosixPath

import psutil


def usable_cpus() -> float:
    """The smaller of the affinity mask and the cgroup quota, which may be a fraction."""
    if hasattr(os, "sched_getaffinity"):
        return float(min(len(os.sched_getaffinity(0)), quota()))
    if hasattr(psutil.Process, "cpu_affinity"):  # Windows. macOS has no affinity masks.
        return float(len(psutil.Process().cpu_affinity()))
    return float(os.cpu_count() or 1)


def quota(root: Path = Path("/")) -> float:
    """The tightest CPU quota of this process's control group and of those above it."""
    least = math.inf
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Inside a container, the top of the mounted tree is often the container's own group.
        for each in (PurePosixPath(group), *PurePosixPath(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / str(each).lstrip("/")
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_read(folder / name) for name in names).split()
            if len(words) == 2 and words[0].isdigit():  # No limit is "max" or "-1".
                least = min(least, int(words[0]) / int(words[1]))
    return least


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
