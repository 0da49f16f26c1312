"""The three ways to run a lesson. Each returns a list of what went wrong."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from loaderlab._site.contain import complains, run_contained
from loaderlab._site.lessons import find_lessons
from loaderlab._site.notebooks import code_cell, to_notebook

ROOT = Path(__file__).parents[2]
LESSONS = find_lessons(ROOT / "tutorials")
METHODS = multiprocessing.get_all_start_methods()
CHEAPEST = "fork" if "fork" in METHODS else "spawn"
PORTABLE = "forkserver" if "forkserver" in METHODS else "spawn"  # both pickle what they send
SECONDS = 600
EPILOGUE = "from loaderlab._site.contain import assert_no_children\nassert_no_children()\n"
EXECUTE = """
import sys
sys.modules["rfc3987_syntax"] = None  # optional for jsonschema, and seconds to import
import nbclient, nbformat
from jupyter_client import AsyncKernelManager

notebook = nbformat.read(sys.argv[1], 4)
kernel = {} if sys.platform == "win32" else {"transport": "ipc", "ip": sys.argv[1]}
client = nbclient.NotebookClient(
    notebook, km=AsyncKernelManager(**kernel), timeout=None, startup_timeout=300
)
client.execute(cleanup_kc=True)
nbformat.write(notebook, sys.argv[1], split_lines=False)
"""


def name_of(lesson):
    return f"{lesson.parent.name}/{lesson.stem}"


def select(names):
    """The lessons whose names hold one of the words in ``names``; all of them if it has none."""
    words = [word.removesuffix(".py") for word in names.replace(",", " ").split()]
    if unknown := [w for w in words if not any(w in name_of(each) for each in LESSONS)]:
        raise ValueError(f"No lesson is named like {unknown}. See the files under tutorials/.")
    return [each for each in LESSONS if not words or any(w in name_of(each) for w in words)]


def _environment(method, seconds):
    return {
        **os.environ,
        "LOADERLAB_START_METHOD": method,
        "LOADERLAB_LESSON_SECONDS": str(seconds),
        "MPLBACKEND": "agg",
    }


def as_script(lesson, method, seconds=SECONDS):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, lesson.name)
        script.write_text(f"{lesson.read_text(encoding='utf-8')}\n{EPILOGUE}", encoding="utf-8")
        command, env = [sys.executable, script.name], _environment(method, seconds)
        return run_contained(command, cwd=Path(folder), seconds=seconds, env=env).problems


def as_notebook(lesson, method, seconds=SECONDS):
    notebook = to_notebook(lesson, link_lessons=True)
    # A kernel that shuts down now and then logs an error of its own.
    last = f"{EPILOGUE}import logging\nlogging.disable()\n"
    notebook["cells"].append({**code_cell(last), "id": "epilogue", "metadata": {}})
    env = _environment(method, seconds)
    del env["MPLBACKEND"]  # the kernel's own draws inline
    # Jupyter ends a kernel with a signal, so Python's tracker frees the locks that it still held.
    env["PYTHONWARNINGS"] = "ignore:resource_tracker:UserWarning"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "lesson.ipynb")
        path.write_text(json.dumps(notebook), encoding="utf-8")
        command = [sys.executable, "-c", EXECUTE, str(path)]
        problems = run_contained(command, cwd=Path(folder), seconds=seconds, env=env).problems
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]

    outputs = [out for cell in cells for out in cell.get("outputs", [])]
    errors = "".join(out["text"] for out in outputs if out.get("name") == "stderr")
    if complains(errors):
        problems.append(f"It warned:\n{errors}")
    pictures = [out["data"]["image/png"] for out in outputs if "image/png" in out.get("data", {})]
    if not problems and "plots.show()" in lesson.read_text(encoding="utf-8") and not pictures:
        problems.append("It showed no figure.")
    if len(set(pictures)) < len(pictures):
        problems.append("It showed a figure twice.")
    return problems


@dataclass(frozen=True)
class Site:
    """A finished build in a copy of the project."""

    folder: Path
    status: int
    warnings: str

    @property
    def html(self):
        return self.folder / "_build" / "html"

    def problems(self, lesson):
        report = self.html / "lessons.xml"
        if not report.exists():
            return [f"The build stopped before it reported on the lessons:\n{self.warnings}"]
        for case in ElementTree.parse(report).iter("testcase"):
            if Path(case.get("file")).parts[-2:] == lesson.parts[-2:]:
                return [child.text or child.tag for child in case]
        return ["The build did not run it."]


def build_site(folder, lessons, method, seconds=SECONDS):
    """Build the whole site if ``lessons`` is all of them, and else just their pages."""
    whole = lessons == LESSONS
    made = ["loaderlab*", "lessons", "generated"]
    shutil.copytree(ROOT / "source", folder / "source", ignore=shutil.ignore_patterns(*made))
    shutil.copy(ROOT / "conf.py", folder)
    for lesson in lessons:
        part = folder / "tutorials" / lesson.parent.name
        part.mkdir(parents=True, exist_ok=True)
        shutil.copy(lesson, part)
        header = lesson.with_name("GALLERY_HEADER.rst")
        text = header.read_text(encoding="utf-8") if whole else "Part\n====\n"
        (part / header.name).write_text(text, encoding="utf-8")
    if not whole:
        for page in (folder / "source").glob("*.rst"):
            page.unlink()
        index = "Preview\n=======\n\n.. toctree::\n   :glob:\n\n   lessons/*/index\n"
        (folder / "source" / "index.rst").write_text(index)

    command = [sys.executable, "-m", "sphinx", "-q", "-W", "-c", ".", "source", "_build/html"]
    done = subprocess.run(
        command, cwd=folder, env=_environment(method, seconds), capture_output=True, text=True
    )
    return Site(folder, done.returncode, done.stderr)
