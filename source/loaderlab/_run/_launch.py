"""Run the script as Python would, and stay beside it until it has ended in any way."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from loaderlab._run import OPTIONS

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_GROUP_DELAY = 0.05  # A job scheduler signals the processes of a job one after the other.


def run_script(
    arguments: Sequence[str],
    options: Any,
    *,
    meanwhile: Callable[[], object],
    if_killed: Callable[[], object],
) -> int:
    """Run ``python *arguments``, and return its status, which is negative after a signal.

    From here on, this process outlives the usual signals, so that it can write the report.
    If it is killed, the script is killed too, and another process calls ``if_killed``.
    """
    paths = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    added = {OPTIONS: json.dumps(options), "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, *arguments]
    script = subprocess.Popen(command, env=os.environ | added, close_fds=False)
    # Windows sends Ctrl-C to every process of the console, and has no other signal to pass on.
    witness = _Witness(script.pid, if_killed) if hasattr(os, "fork") else None

    def pass_on(number: int, _: object) -> None:
        if witness and script.returncode is None and not witness.also_got(number):
            with contextlib.suppress(ProcessLookupError):
                os.kill(script.pid, number)

    for number in _SIGNALS:
        signal.signal(number, pass_on)
    with contextlib.suppress(Exception):  # It is only a head start, and the script must be awaited.
        meanwhile()
    status = script.wait()
    if witness:
        witness.dismiss()
    return status


def exit_as(status: int) -> int:
    """Return an exit status, or die of the signal that a negative one stands for."""
    if status < 0:
        import resource

        sys.stdout.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Keep the script's core dump.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


class _Witness:
    """A process that tells a signal for the whole job from one for this command alone.

    Ctrl-C reaches the script by itself, and a second copy would cut its clean-up short. But
    ``kill PID`` reaches only the command, which must pass it on.
    """

    def __init__(self, script: int, if_killed: Callable[[], object]) -> None:
        (questions, self._ask), (self._answers, answer) = os.pipe(), os.pipe()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        self._pid = os.fork()
        if self._pid:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            os.close(questions)
            os.close(answer)
            return
        try:
            os.close(self._ask)
            while question := os.read(questions, 1):
                if is_pending := question[0] in signal.sigpending():
                    signal.sigwait([question[0]])
                os.write(answer, bytes([is_pending]))
            with contextlib.suppress(ProcessLookupError):
                os.kill(script, signal.SIGKILL)
            if_killed()
        finally:
            os._exit(0)

    def also_got(self, number: int) -> bool:
        time.sleep(_GROUP_DELAY)
        with contextlib.suppress(OSError):
            os.write(self._ask, bytes([number]))
            return os.read(self._answers, 1) == b"\1"
        return False

    def dismiss(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
