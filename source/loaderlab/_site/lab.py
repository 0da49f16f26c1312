"""``python -m loaderlab._site.lab TUTORIALS NOTEBOOKS``: write notebooks for a reader to edit."""

import hashlib
import json
import sys
from pathlib import Path

from loaderlab._site.lessons import find_lessons
from loaderlab._site.notebooks import to_notebook


def write_notebooks(tutorials: Path, folder: Path) -> list[Path]:
    """Write each lesson's notebook, unless the reader has changed it.

    Returns:
        The changed notebooks whose lessons are newer than what the reader started from.
    """
    manifest = folder / ".written.json"
    try:
        written = dict(json.loads(manifest.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        written = {}  # then every notebook that differs counts as the reader's
    outdated = []
    folder.mkdir(parents=True, exist_ok=True)
    for lesson in find_lessons(tutorials):
        name = f"{lesson.parent.name}/{lesson.stem}.ipynb"
        path = folder / name
        new = (json.dumps(to_notebook(lesson, link_lessons=True), indent=1) + "\n").encode()
        if not path.exists() or _digest(path.read_bytes()) in (written.get(name), _digest(new)):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(new)
            written[name] = _digest(new)
        elif written.get(name) != _digest(new):
            outdated.append(path)
    manifest.write_text(json.dumps(written, indent=1), encoding="utf-8")
    return outdated


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


if __name__ == "__main__":
    if len(sys.argv) != 3 or not find_lessons(Path(sys.argv[1])):
        sys.exit("In the course's folder, run: python -m loaderlab._site.lab tutorials notebooks")
    for kept in write_notebooks(Path(sys.argv[1]), Path(sys.argv[2])):
        print(f"Kept your {kept}. Its lesson has changed: rename yours to get the new one.")
    print(f"The notebooks are in {sys.argv[2]}.")
