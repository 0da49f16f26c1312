import json
import re

import nbformat
import pytest

from loaderlab._site.lab import write_notebooks
from loaderlab._site.notebooks import to_notebook
from tests.lessons.runners import LESSONS, name_of

RAW_REST = re.compile(r":\w+:`|^\s*\.\. |>`_|^[=~-]{4,}$|::$|(?<!`)``(?![` ])", re.MULTILINE)


def write(tmp_path, text, name="10_one"):
    lesson = tmp_path / "tutorials" / "1_part" / f"{name}.py"
    lesson.parent.mkdir(parents=True, exist_ok=True)
    comments = "\n".join(f"# {line}".rstrip() for line in text.splitlines())
    lesson.write_text(f'"""\nOn ``x``\n========\n\nIntro.\n"""\nx = 1\n\n# %%\n{comments}\n\nx\n')
    return lesson


@pytest.mark.parametrize("lesson", LESSONS, ids=name_of)
def test_a_lessons_notebook_is_valid_clean_markdown(lesson):
    notebook = to_notebook(lesson, link_lessons=True)
    nbformat.validate(notebook)
    text = "\n\n".join(c["source"] for c in notebook["cells"] if c["cell_type"] == "markdown")
    text = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    assert not RAW_REST.findall(text)
    assert len(re.findall(r"^# ", text, re.MULTILINE)) == 1
    for link in re.findall(r"\]\((\.\./.*?)\.ipynb\)", text):
        assert (lesson.parent / f"{link}.py").exists()


@pytest.mark.parametrize(
    "rest, markdown",
    [
        ("Part\n----", "## Part"),
        (":func:`~loaderlab.trace` an :term:`epoch`", "`trace` an epoch"),
        (":doc:`/lessons/1_part/10_one`", "[On x](../1_part/10_one.ipynb)"),
        (":doc:`this\none </lessons/1_part/10_one>`", "[this one](../1_part/10_one.ipynb)"),
        (".. _here:\n\nPart\n----\n:ref:`here`", "## Part\n\n[Part](../1_part/10_one.ipynb)"),
        (".. note:: Mind it.", "> **Note**\n>\n> Mind it."),
        ("1. a\n   b\n2. c", "1. a b\n2. c"),
        (".. code-block:: bash\n\n   ls *", "```bash\nls *\n```"),
        ("== ==\na  b\n== ==\nc| d\n== ==", "| a | b |\n| --- | --- |\n| c\\| | d |"),
        ("$1 <b> __init__ a_b", r"\$1 \<b\> \_\_init\_\_ a_b"),
    ],
)
def test_markdown(tmp_path, rest, markdown):
    cells = to_notebook(write(tmp_path, rest), link_lessons=True)["cells"]
    assert [cell["source"] for cell in cells] == ["# On `x`\n\nIntro.", "x = 1", markdown, "x"]


@pytest.mark.parametrize("rest", [":math:`x`", ".. dropdown:: x", ".. image:: x.png"])
def test_what_a_notebook_cannot_show_is_an_error(tmp_path, rest):
    with pytest.raises(ValueError, match=r"10_one\.py"):
        to_notebook(write(tmp_path, rest), link_lessons=True)


@pytest.mark.parametrize("manifest", ["kept", "lost", "damaged"])
def test_lab_never_overwrites_a_readers_edit(tmp_path, manifest):
    tutorials, folder = tmp_path / "tutorials", tmp_path / "notebooks"
    for name in ("10_one", "20_two"):
        write(tmp_path, "Old.", name)
    assert write_notebooks(tutorials, folder) == []
    mine, untouched = sorted(folder.glob("*/*.ipynb"))
    mine.write_text(edit := json.dumps({"cells": "mine"}))
    assert write_notebooks(tutorials, folder) == [] and mine.read_text() == edit

    if manifest == "lost":
        (folder / ".written.json").unlink()
    elif manifest == "damaged":
        (folder / ".written.json").write_text("[1")
    for name in ("10_one", "20_two"):
        write(tmp_path, "New.", name)
    assert mine in write_notebooks(tutorials, folder) and mine.read_text() == edit
    assert ("New." in untouched.read_text()) == (manifest == "kept")
