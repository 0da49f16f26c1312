"""``python -m tests.lessons.preview NAME...``: build some lessons' pages, to look at them."""

import os
import re
import sys
import tempfile
from pathlib import Path

from tests.lessons.browser import CHROMIUM, chromium
from tests.lessons.runners import build_site, name_of, select

# A page built alone cannot resolve its links to the rest of the site.
ELSEWHERE = re.compile(r"unknown document|undefined label|term not in glossary|target not found")


def main():
    lessons = select(" ".join(sys.argv[1:]))
    folder = Path(tempfile.mkdtemp(prefix="preview-"))
    site = build_site(folder, lessons, os.environ.get("LOADERLAB_START_METHOD", ""))
    failures = {name_of(each): found for each in lessons if (found := site.problems(each))}
    for name, problems in failures.items():
        print(f"FAILED {name}", *problems, sep="\n")
    if not failures:
        print(
            *(line for line in site.warnings.splitlines() if not ELSEWHERE.search(line)), sep="\n"
        )

    pages = {each: site.html / "lessons" / f"{name_of(each)}.html" for each in lessons}
    pages = {each: page for each, page in pages.items() if name_of(each) not in failures}
    for lesson, page in pages.items():
        print(page, *sorted(site.html.glob(f"_images/sphx_glr_{lesson.stem}_???.png")), sep="\n")
    if CHROMIUM and pages:
        with chromium() as context:
            tab = context.new_page()
            for lesson, page in pages.items():
                text, picture = folder / f"{lesson.stem}.txt", folder / f"{lesson.stem}.png"
                tab.goto(page.as_uri())
                text.write_text(tab.inner_text("article"), encoding="utf-8")
                tab.screenshot(path=picture, full_page=True)
                print(text, picture, sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
