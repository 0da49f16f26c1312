import multiprocessing
import warnings

import pytest
from torch.utils.data import DataLoader

from loaderlab.lesson import expect_error, expect_warning, print_table, require
from tests.tracing.datasets import Failing


def test_a_workers_error_is_shortened_and_its_workers_end(capsys):
    before = set(multiprocessing.active_children())
    with expect_error(LookupError) as caught:
        for _ in DataLoader(Failing(), num_workers=2):
            pass
    assert set(multiprocessing.active_children()) <= before
    assert "Original Traceback" in caught.message
    assert capsys.readouterr().out.splitlines() == [
        "LookupError: Caught LookupError in DataLoader worker process 1.",
        "LookupError: no sample five",
    ]


def test_what_was_expected_must_happen():
    with pytest.raises(AssertionError, match="raised nothing"), expect_error(ValueError):
        pass
    with pytest.raises(AssertionError, match="gave none"), expect_warning():
        pass


def test_what_was_not_expected_passes_through():
    with pytest.raises(KeyError), expect_error(ValueError):
        raise KeyError
    with pytest.warns(FutureWarning), expect_warning() as caught:
        warnings.warn("expected", stacklevel=1)
        warnings.warn("other", FutureWarning, stacklevel=1)
    assert caught.message == "expected"


def test_a_short_row_is_named():
    with pytest.raises(ValueError, match="Row 2 has 1 cells"):
        print_table(["a", "b"], [[1, 2], [3]])


def test_require_names_what_is_missing_and_the_command():
    with pytest.raises(ModuleNotFoundError, match=r"needs no_such_library,.*make storage"):
        require("torch", "no_such_library")
