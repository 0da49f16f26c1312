"""What every lesson has."""

import ast

import pytest

from tests.lessons.runners import LESSONS, name_of


@pytest.mark.parametrize("lesson", LESSONS, ids=name_of)
def test_shape(lesson):
    text = lesson.read_text(encoding="utf-8")
    asserts = sum(isinstance(node, ast.Assert) for node in ast.walk(ast.parse(text)))
    assert asserts >= 3
    assert len(text.splitlines()) <= 400
    assert text.endswith("\nplots.show()\n")
    if lesson.parent.name != "recipes":
        places = [
            text.find(f"\n# {h}\n# ---") for h in ("What to remember", "Exercises", "Answers")
        ]
        assert 0 < places[0] < places[1] < places[2]
