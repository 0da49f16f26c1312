"""Run a command where only loopback exists.

torch's launcher and its TCP store listen on every interface whatever they are told, so they are
only ever started in a new network namespace.
"""

import os
import shutil
import subprocess
import sys

import pytest

# The new PID namespace makes sure that no rank outlives the command, even after a timeout.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
ENTER = '[ "$(readlink /proc/self/ns/net)" != "$0" ] && ip link set lo up && exec "$@"'


def isolated(*command, timeout=170, **options):
    """Run a command in a new network namespace. If there is none, the command does not start."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
    return subprocess.run(
        [*UNSHARE, "sh", "-c", ENTER, os.readlink("/proc/self/ns/net"), *command],
        env=os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo", "MPLBACKEND": "agg"},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def need_a_namespace():
    why = "torchrun listens on every interface, so it needs a network namespace of its own"
    if sys.platform != "linux" or not shutil.which("unshare"):
        pytest.skip(f"{why}, which takes Linux and the unshare command")
    if (trial := isolated("true")).returncode:
        pytest.skip(f"{why}, and making one failed: {trial.stderr.strip()}")
