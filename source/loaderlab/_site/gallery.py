"""A Sphinx extension that has sphinx-gallery run each lesson in a process of its own.

In one shared process a lesson would inherit the start method, thread pools and memory of those
before it, some storage libraries would break later forks, and a hang would name nobody.
"""

import hashlib
import os
import pickle
import re
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx_gallery import gen_rst
from sphinx_gallery.gen_rst import generate_file_rst, md5sum_is_current

from loaderlab._site.contain import run_contained
from loaderlab._site.folding import SolutionDirective, fold_cells
from loaderlab._site.lessons import find_lessons, missing_libraries
from loaderlab._site.punctuation import drop_periods_after_questions

_logger = logging.getLogger(__name__)
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f]")  # the XML report cannot hold them
_DOWNLOAD_NOTE = re.compile(r"\.\. only:: html\n\n    \.\. note::\n(?:(?:        .*)?\n)+")


def _generate(fname: str, target_dir: Path, src_dir: Path, conf: dict[str, Any]) -> Any:
    lesson, copy = Path(src_dir, fname), Path(target_dir, fname)
    if copy.exists() and copy.read_bytes() == lesson.read_bytes() and md5sum_is_current(copy, "t"):
        return generate_file_rst(fname, target_dir, src_dir, conf)  # reads its cache

    unexecuted = {**conf, "plot_gallery": False}
    if missing := missing_libraries(lesson):
        _logger.info(f"{fname} needs {', '.join(missing)}: showing it without running it")
        conf = unexecuted
    result, problems = _in_own_process(fname, target_dir, src_dir, conf)
    if problems:
        Path(f"{copy}.md5").unlink(missing_ok=True)
        # The gallery needs a page for every lesson, and reports all failures at the end.
        result, _ = _in_own_process(fname, target_dir, src_dir, unexecuted)
        result = result or ("", fname, (0.0, 0.0), dict[str, str]())
        result[-1]["formatted_exception"] = _CONTROL.sub("", "\n".join(problems))
    return result


def _in_own_process(fname: str, target_dir: Path, src_dir: Path, conf: Any) -> tuple[Any, Any]:
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job")
        job.write_bytes(pickle.dumps((fname, target_dir, src_dir, conf)))
        outcome = run_contained(
            [sys.executable, "-m", "loaderlab._site.lesson_process", str(job)],
            cwd=Path(src_dir),
            seconds=float(os.environ.get("LOADERLAB_LESSON_SECONDS", 600)),
            env={**os.environ, "MPLBACKEND": "agg", "NO_COLOR": "1"},
        )
        return None if outcome.problems else pickle.loads(job.read_bytes()), outcome.problems


def _clear_outdated_pages(app: Sphinx, config: Any) -> None:
    """Start afresh when the package, torch, the start method or the list of lessons changed."""
    lessons = find_lessons(Path(app.confdir, "tutorials"))
    settings = [version("torch"), os.environ.get("LOADERLAB_START_METHOD"), lessons]
    digest = hashlib.sha256(repr(settings).encode())
    package = Path(__file__).parents[1]
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.json")]):
        digest.update(path.read_bytes())
    stamp = Path(app.srcdir, "lessons", ".built-from")
    if not stamp.exists() or stamp.read_text() != digest.hexdigest():
        for root in (app.srcdir, app.outdir):
            for name in ("lessons", "generated"):
                shutil.rmtree(Path(root, name), ignore_errors=True)
        stamp.parent.mkdir(exist_ok=True)
        stamp.write_text(digest.hexdigest())


def _replace_download_note(app: Sphinx, docname: str, source: list[str]) -> None:
    """A page opens with its title, unless it has to say that it was not run."""
    lesson = Path(app.confdir, "tutorials", docname.removeprefix("lessons/") + ".py")
    if docname.startswith("lessons/") and lesson.exists():
        note = ""
        if missing := missing_libraries(lesson):
            note = (
                f".. warning:: This lesson needs {' and '.join(missing)}, which the machine that "
                "built this site did not have, so it is shown without its output. "
                "``make storage`` installs the libraries that have a build for your platform.\n\n"
            )
        source[0] = _DOWNLOAD_NOTE.sub(note, source[0], count=1)


def setup(app: Sphinx) -> dict[str, Any]:
    gen_rst.generate_file_rst = _generate
    app.add_directive("solution", SolutionDirective)
    app.add_css_file("lessons.css")
    app.connect("doctree-read", fold_cells)
    app.connect("doctree-resolved", lambda app, tree, name: drop_periods_after_questions(tree))
    app.connect("config-inited", _clear_outdated_pages)
    app.connect("source-read", _replace_download_note)
    return {"parallel_read_safe": True}
