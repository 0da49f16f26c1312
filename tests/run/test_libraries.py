"""The command on other libraries' loaders."""

import sys

import pytest

from tests.run.helpers import command

pytestmark = [
    pytest.mark.xdist_group("run-libraries"),
    pytest.mark.timeout(600),
    pytest.mark.skipif(sys.platform == "win32", reason="each probe would import all the libraries"),
]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return command(tmp_path_factory.mktemp("libraries"), "run", "libraries.py")


@pytest.mark.parametrize(
    ("case", "batches"),
    [
        ("timm", 4),
        ("webdataset", 4),
        ("stateful", 13),
        ("monai", 4),
        ("monai_thread", 32),
        ("graphs", 4),
    ],
)
def test_a_healthy_loader_is_followed_and_checked(libraries, case, batches):
    (loader,) = libraries.of(case)
    assert (loader["training"], loader["batches"]) == (True, batches)
    assert "collate-error" in loader["passed"] and not loader["findings"]


def test_a_leak_is_found_through_trainer(libraries):
    assert [(x["training"], x["batches"]) for x in libraries.of("trainer")] == [(1, 8), (0, 6)]
    assert libraries.codes("trainer") == ["split-overlap"]


def test_only_nodes_are_not_followed(libraries):
    (note,) = libraries.report["notes"]
    assert "torchdata's nodes" in note
