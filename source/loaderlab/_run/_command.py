"""``loaderlab run`` and ``loaderlab merge``, from their arguments to their exit status.

``DIR/records`` has a folder for each run, so that machines that share ``DIR`` do not collide.
"""

import contextlib
import importlib
import json
import os
import re
import shutil
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from loaderlab._run._launch import exit_as, run_script
from loaderlab._terminal import CannotRun, show

_ABOUT = "loaderlab-run.json"
_FILES = ("report.html", "report.json", "trace.json")
_LAST_PROCESSES = 60.0  # seconds for ranks that are still checking when the script has ended


def run(arguments: Sequence[str], *, out: Path, batches: int | None, check: bool) -> int:
    """Run ``python *arguments``, and write its report to ``out``."""
    if arguments[0] != "-m" and not os.path.exists(arguments[0]):
        hint = " Leave out `python`." * bool(re.fullmatch(r"python[\d.]*", arguments[0]))
        hint = hint or _LAUNCHERS.get(arguments[0], "")
        raise CannotRun(f"there is no file {arguments[0]!r}.{hint}")
    _claim(out)
    _remove_earlier_runs(out)
    folder = out.resolve() / "records" / f"{time.time_ns()}-{os.getpid()}"
    folder.mkdir()
    about = {"arguments": arguments, "batches": batches, "check": check, "status": None}
    about |= {"host": socket.gethostname(), "pid": os.getpid()}
    (folder / _ABOUT).write_text(json.dumps(about), "utf-8")

    def report(status: int) -> int:
        (folder / _ABOUT).write_text(json.dumps(about | {"status": status}), "utf-8")
        if not status:
            _wait_for_ranks(folder)
        return _report([folder], out)

    options = {"folder": str(folder), "start": os.getcwd(), "batches": batches, "check": check}
    status = run_script(
        arguments, options, meanwhile=_import_reporting, if_killed=lambda: report(-9)
    )
    try:
        verdict = report(status)
    except OSError as error:
        print(f"loaderlab: cannot write the report to {out}: {error}", file=sys.stderr)
        verdict = 2
    except Exception:  # A bug of ours must not replace the script's own status.
        traceback.print_exc()
        verdict = 2
    return exit_as(status) or verdict


_LAUNCHERS = {
    "torchrun": " Write `loaderlab run -m torch.distributed.run ...`.",
    "accelerate": " Write `loaderlab run -m accelerate.commands.launch ...`.",
}


def merge(folders: Sequence[Path], *, out: Path) -> int:
    """Write one report from the reports of several machines."""
    runs: dict[str, Path] = {}
    for folder in folders:
        if not (own := _runs_in(folder)):
            raise CannotRun(f"{folder} is not a folder that `loaderlab run` has written.")
        runs |= {each.name: each for each in own}  # A folder that is named twice counts once.
    _claim(out)
    return _report(list(runs.values()), out)


def _runs_in(out: Path) -> list[Path]:
    return sorted(file.parent for file in out.glob(f"records/*/{_ABOUT}"))


def _about(folder: Path) -> dict[str, Any]:
    return json.loads((folder / _ABOUT).read_bytes())


def _claim(out: Path) -> None:
    """Make the folder, unless the report would replace files that are not ours."""
    mark = out / "records" / ".loaderlab"
    taken = [name for name in (*_FILES, "records") if (out / name).exists()]
    if taken and not mark.exists() and (taken != ["records"] or any(mark.parent.iterdir())):
        raise CannotRun(f"{out / taken[0]} is not from loaderlab. Name another folder with --out.")
    try:
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    except OSError as error:
        raise CannotRun(
            f"cannot write to {out}: {error}. Name another folder with --out."
        ) from None


def _remove_earlier_runs(out: Path) -> None:
    for name in _FILES:
        (out / name).unlink(missing_ok=True)
    for folder in _runs_in(out):
        with contextlib.suppress(OSError, ValueError):  # Another machine is at work in it.
            about = _about(folder)
            is_dead = about["host"] == socket.gethostname() and not psutil.pid_exists(about["pid"])
            if about["status"] is not None or is_dead:
                shutil.rmtree(folder)


def _wait_for_ranks(folder: Path) -> None:
    """Lightning's first rank is the script itself, and it does not wait for the others."""
    until = time.monotonic() + _LAST_PROCESSES
    for journal in folder.glob("*.jsonl"):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(int(journal.stem.rpartition("-")[2]))
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < until:
                if journal.read_bytes().endswith(b'{"event": "end"}\n'):
                    break
                time.sleep(0.2)


def _import_reporting() -> None:
    """This imports torch, which takes seconds. So it is done while the script does the same."""
    importlib.import_module("loaderlab._run._output")


def _report(folders: list[Path], out: Path) -> int:
    from loaderlab._run import _merge, _output, _result

    processes = _merge.read_processes(folders)
    entries = _merge.join(processes)
    result = _result.make_result(list(map(_about, folders)), processes, entries)
    _output.write_files(out, result, entries)
    show(f"\n{_output.verdict(result, out)}")
    return 1 if result["findings"] else 0 if result["checked"] else 2
