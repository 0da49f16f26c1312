"""The whole site, built once, as files and in Chromium."""

import json
import os
import re
import zipfile
from html.parser import HTMLParser
from importlib.metadata import version
from urllib.parse import unquote, urlsplit

import pytest

from loaderlab._site.lessons import missing_libraries
from loaderlab._site.notebooks import to_notebook
from tests.lessons import runners
from tests.lessons.browser import CHROMIUM, chromium

pytestmark = [pytest.mark.timeout(0), pytest.mark.xdist_group(f"site-{runners.CHEAPEST}")]


@pytest.fixture(scope="module")
def site(site_under, pytestconfig):
    if pytestconfig.getoption("lessons"):
        pytest.skip("--lessons builds only part of the site")
    return site_under(runners.CHEAPEST)


@pytest.fixture
def tab(site):
    if not CHROMIUM:
        message = "No browser: install chromium, or set CHROMIUM to the path of one"
        pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)
    with chromium(permissions=["clipboard-read", "clipboard-write"]) as context:
        tab, trouble = context.new_page(), []
        tab.on("pageerror", lambda error: trouble.append(str(error)))
        tab.on("requestfailed", lambda r: "ABORTED" in r.failure or trouble.append(r.url))
        yield tab
        assert trouble == []


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.feed(path.read_text(encoding="utf-8"))
        self.ids = {attributes.get("id") for _, attributes in self.tags}

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


def page_of(site, lesson):
    return site.html / "lessons" / f"{runners.name_of(lesson)}.html"


def test_it_builds_without_a_warning(site):
    assert site.status == 0, site.warnings


def test_no_link_is_broken_and_nothing_loads_from_the_web(site):
    pages = {path: Page(path) for path in site.html.resolve().rglob("*.html")}
    assert len(pages) > len(runners.LESSONS)
    broken = []
    for path, page in pages.items():
        for tag, attributes in page.tags:
            url = urlsplit(attributes.get("href") or attributes.get("src") or "")
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            if url.scheme or url.netloc:
                fine = tag == "a"
            elif url.fragment and target in pages:
                fine = unquote(url.fragment) in pages[target].ids
            else:
                fine = target.exists()
            if not fine:
                broken.append((path.name, url.geturl()))
    assert broken == []


def test_every_lesson_has_figures_with_alt_text_and_clean_downloads(site):
    for lesson in runners.LESSONS:
        path = page_of(site, lesson)
        tags = Page(path).tags
        alts = [a["alt"] for tag, a in tags if tag == "img" and "sphx-glr" in a.get("class", "")]
        assert alts or missing_libraries(lesson), lesson.name
        assert all("?" in alt for alt in alts), (lesson.name, alts)

        links = [path.parent / a["href"] for _, a in tags if "download" in a]
        files = {link.suffix: link for link in links}
        notebook = to_notebook(lesson, link_lessons=False)
        assert files[".py"].read_bytes() == lesson.read_bytes()
        assert json.loads(files[".ipynb"].read_bytes()) == notebook
        with zipfile.ZipFile(files[".zip"]) as both:
            assert json.loads(both.read(f"{lesson.stem}.ipynb")) == notebook


def test_no_page_shows_a_path_of_the_building_machine(site):
    for lesson in runners.LESSONS:
        text = page_of(site, lesson).read_text(encoding="utf-8")
        assert str(runners.ROOT) not in text and str(site.folder) not in text, lesson.name


def test_no_cell_ends_on_a_stray_object(site):
    for lesson in runners.LESSONS:
        text = page_of(site, lesson).read_text(encoding="utf-8")
        assert not re.search(r"(?m)(^|</span>)&lt;[\w.]+ object at 0x", text), lesson.name


def test_an_api_page_lists_the_lessons_that_use_its_name(site):
    for name, lesson in [("trace", "10_dataset_to_batch"), ("toy.ToyDataset", "20_collate_fn")]:
        text = (site.html / "generated" / f"loaderlab.{name}.html").read_text(encoding="utf-8")
        assert lesson in text[text.index('id="lessons-that-use-it"') : text.index("</article>")]


def test_next_leads_through_the_course_and_every_image_loads(site, tab):
    tab.goto((site.html / "index.html").as_uri())
    assert f"torch {version('torch')}" in tab.inner_text("article")
    visited = []
    while True:
        visited.append(tab.url)
        empty = "images => images.filter(i => !i.naturalWidth).map(i => i.src)"
        assert tab.eval_on_selector_all("img", empty) == []
        if not (following := tab.query_selector("a.next-page")):
            break
        tab.goto(following.evaluate("link => link.href"))
    lessons = [page_of(site, lesson).as_uri() for lesson in runners.LESSONS]
    assert [url for url in visited if url in lessons] == lessons


@pytest.mark.parametrize(
    "words, page", [("collate", "20_collate_fn"), ("stack expects each tensor", "errors")]
)
def test_search(site, tab, words, page):
    tab.goto((site.html / "index.html").as_uri())
    tab.fill("input.sidebar-search", words)
    tab.press("input.sidebar-search", "Enter")
    found = tab.wait_for_selector(f"ul.search a[href*='{page}.html']")
    assert found.inner_text()


def test_the_copy_button_gives_the_cell_and_outputs_have_none(site, tab):
    for lesson in runners.LESSONS:
        if lesson.parent.name == "recipes" or lesson == runners.LESSONS[0]:
            tab.goto(page_of(site, lesson).as_uri())
            tab.locator("div.highlight-Python button.copybtn").first.click()
            cells = to_notebook(lesson, link_lessons=False)["cells"]
            first = next(cell["source"] for cell in cells if cell["cell_type"] == "code")
            assert tab.evaluate("navigator.clipboard.readText()").strip() == first
            assert tab.locator(".sphx-glr-script-out button.copybtn").count() == 0


def test_dark_mode(site, tab):
    def brightness():
        colour = tab.evaluate("getComputedStyle(document.body).backgroundColor")
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3

    tab.goto((site.html / "index.html").as_uri())
    assert brightness() > 200
    tab.locator("button.theme-toggle:visible").first.click()
    assert brightness() < 50
