import functools
import os

import pytest
from hypothesis import HealthCheck, settings

os.environ["MPLBACKEND"] = "agg"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--all-combinations",
        action="store_true",
        help="run each lesson as script, notebook and site, under every start method",
    )
    parser.addoption("--lesson-seconds", type=int, help="the time limit of a script or notebook")
    parser.addoption("--way", help="run each lesson in one way only, such as script-spawn")
    parser.addoption(
        "--lessons",
        default="",
        help="only these lessons, by part of their names, with commas or spaces between",
    )


@pytest.fixture(scope="session")
def site_under(request, tmp_path_factory):
    """A function from a start method to the site built under it, once."""

    @functools.cache
    def build(method):
        from tests.lessons import runners

        lessons = runners.select(request.config.getoption("lessons"))
        return runners.build_site(tmp_path_factory.mktemp(f"site-{method}"), lessons, method)

    return build
