"""A Sphinx extension for the landing page's figure, and for figures on a phone."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx_gallery.directives import imgsgnode


def _draw_opening_figure(app: Sphinx) -> None:
    picture = Path(app.srcdir, "generated", "timeline.png")
    if not picture.exists() and "generated/timeline.png" in Path(app.srcdir, "index.rst").read_text(
        encoding="utf-8"
    ):
        picture.parent.mkdir(exist_ok=True)
        subprocess.run([sys.executable, "-m", "loaderlab._site.opening", picture], check=True)


def _let_figures_scroll(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    """Put each figure in a box, which course.css scrolls sideways where it is too narrow."""
    opening = [image for image in doctree.findall(nodes.image) if "opening" in image["classes"]]
    for image in [*doctree.findall(imgsgnode), *opening]:
        box = nodes.container(classes=["figure-box"])
        image.parent.replace(image, box)
        box += image


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("builder-inited", _draw_opening_figure)
    app.connect("doctree-resolved", _let_figures_scroll)
    return {"parallel_read_safe": True}
