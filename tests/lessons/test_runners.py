"""The probe passes in all nine combinations, and the runners catch each kind of bad lesson."""

from pathlib import Path

import pytest

from tests.lessons import runners

PROBE = Path(__file__).parent / "probes" / "1_part" / "10_probe.py"
pytestmark = pytest.mark.timeout(900)

BAD = {
    "raises": ("raise KeyError('oh no')", "oh no"),
    "warns": ("import warnings; warnings.warn('careful')", "careful"),
    "leaves_file": ("import tempfile; tempfile.mkstemp('.left')", ".left"),
    "leaves_local_file": ("open('local.left', 'w').close()", "local.left"),
    "leaves_child": (
        "import multiprocessing, time\n"
        "multiprocessing.Process(target=time.sleep, args=[500], daemon=True).start()",
        "left processes",
    ),
}


def write_lesson(folder, name, code):
    path = folder / "written" / "1_part" / f"{name}.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'"""\nTitle\n=====\n\nText.\n"""\n\n{code}\n')
    (path.parent / "GALLERY_HEADER.rst").touch()
    return path


def run(runner, lessons, method, folder, **limit):
    if runner == "site":
        site = runners.build_site(folder / "site", lessons, method, **limit)
        return [site.problems(lesson) for lesson in lessons]
    return [getattr(runners, f"as_{runner}")(lesson, method, **limit) for lesson in lessons]


@pytest.mark.parametrize("method", runners.METHODS)
@pytest.mark.parametrize("runner", ["script", "notebook", "site"])
def test_probe(runner, method, tmp_path):
    assert run(runner, [PROBE], method, tmp_path) == [[]]


@pytest.mark.parametrize("runner", ["script", "notebook", "site"])
def test_bad_lessons_fail_for_their_own_reason(runner, tmp_path):
    lessons = [write_lesson(tmp_path, name, code) for name, (code, _) in BAD.items()]
    good = write_lesson(tmp_path, "z_good", "print('fine')")
    *found, none = run(runner, [*lessons, good], runners.CHEAPEST, tmp_path)
    for (_, words), problems in zip(BAD.values(), found, strict=True):
        assert words in "\n".join(problems)
    assert none == []


@pytest.mark.parametrize("runner", ["script", "notebook", "site"])
def test_a_hang_fails(runner, tmp_path):
    lesson = write_lesson(tmp_path, "hangs", "import time; time.sleep(500)")
    (problems,) = run(runner, [lesson], runners.CHEAPEST, tmp_path, seconds=4)
    assert "hung" in problems[0]


def test_a_process_that_escapes_its_parent_is_found(tmp_path):
    code = "import os; os.system('sleep 500 &')"
    assert "sleep 500" in runners.as_script(write_lesson(tmp_path, "escapes", code), "")[0]


def test_a_missing_library_leaves_a_note_and_breaks_nothing(tmp_path):
    code = "from loaderlab.lesson import require\nrequire('no_such_library')"
    site = runners.build_site(tmp_path / "site", [write_lesson(tmp_path, "needy", code)], "")
    assert "unexpectedly failed" not in site.warnings
    assert "needs no_such_library" in (site.html / "lessons/1_part/needy.html").read_text()
