"""A reader or a second saver that acts at a chosen step of another one."""

import itertools
import os
import pickle
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest
from torch.utils.data import DataLoader

from loaderlab.storage import DataSaver, WaldoDataset, _dataset, _files, _layouts, _workspace
from tests.storage.helpers import (
    WITH_CLASSES,
    item,
    needs_fork,
    needs_posix,
    read,
    values_of,
    write,
)

OLD = {"a": 1, "b": 2}
NEW = {"a": 3, "b": 4}
MANY = {str(i): i for i in range(40)}  # More than a reader takes note of.


def overwritten():
    return pytest.raises(RuntimeError, match=r"overwritten .* Create the WaldoDataset again")


def after_call(monkeypatch, module, name, step, action):
    """Run ``action`` once, after the given call of a function of ``module``."""
    function, steps = getattr(module, name), itertools.count()

    def wrapper(*arguments):
        result = function(*arguments)
        if next(steps) == step:
            action()
        return result

    monkeypatch.setattr(module, name, wrapper)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("step", [0, 1])
def test_an_overwrite_between_the_files_of_an_item(tmp_path, monkeypatch, cache, step):
    write(tmp_path, OLD, fields=WITH_CLASSES)
    dataset = WaldoDataset(tmp_path, cache=cache)
    after_call(monkeypatch, _dataset, "read_file", step, lambda: write(tmp_path, NEW, True))
    for _ in range(2):  # Nor has the mix entered the cache.
        with overwritten():
            dataset[0]


def test_an_overwrite_while_the_dataset_opens(tmp_path, monkeypatch):
    write(tmp_path, OLD)
    after_call(monkeypatch, _layouts, "read_file", 0, lambda: write(tmp_path, {"b": 5}, True))
    assert read(tmp_path) == {"b": 5}


@pytest.mark.parametrize("opened", ["before the saver", "before write_index"])
def test_a_reader_at_each_step_of_an_overwrite(tmp_path, monkeypatch, opened):
    write(tmp_path, MANY)
    dataset, outcomes = WaldoDataset(tmp_path), []

    def rename_and_read(source, target):
        _files.rename(source, target)
        for index in (0, 1, 38):
            try:
                assert values_of([dataset[index]]) == {str(index): index}
                outcomes.append("old")
            except RuntimeError as error:
                assert "overwritten" in str(error)
                outcomes.append("error")

    with DataSaver(tmp_path, overwrite=True) as saver:
        for name in MANY:
            saver.write_image(name, item(99))
        if opened == "before write_index":
            dataset = WaldoDataset(tmp_path)
        monkeypatch.setattr(_workspace, "rename", rename_and_read)
        saver.write_index()
    assert outcomes[:3] == ["old"] * 3 and outcomes[-3:] == ["error"] * 3


def test_the_cache_keeps_the_old_version_and_takes_nothing_of_the_new(tmp_path):
    write(tmp_path, OLD)
    dataset = WaldoDataset(tmp_path, cache=True)
    dataset[0]
    write(tmp_path, NEW, overwrite=True)
    assert values_of([dataset[0]]) == {"a": 1}
    with overwritten():
        dataset[1]


@needs_fork
def test_workers_notice_too(tmp_path):
    write(tmp_path, OLD)
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "fork"}
    loader = DataLoader(WaldoDataset(tmp_path), persistent_workers=True, **options)
    assert values_of(loader) == OLD
    write(tmp_path, {"c": 5}, append=True)
    assert values_of(loader) == OLD
    write(tmp_path, NEW, overwrite=True)
    with overwritten():
        list(loader)


def test_a_directory_that_was_deleted_and_written_again(tmp_path):
    write(tmp_path / "data", OLD)
    dataset = WaldoDataset(tmp_path / "data")
    shutil.rmtree(tmp_path / "data")
    with overwritten():
        dataset[0]
    write(tmp_path / "data", NEW)
    with overwritten():
        dataset[0]


def test_a_file_system_that_rounds_times(tmp_path, monkeypatch):
    utime = os.utime
    monkeypatch.setattr(os, "utime", lambda path, ns: utime(path, (10**9, 10**9)))
    write(tmp_path, OLD)
    dataset = WaldoDataset(tmp_path)
    write(tmp_path, {"c": 5}, append=True)
    assert values_of(dataset) == OLD
    write(tmp_path, NEW, overwrite=True)
    with overwritten():
        dataset[0]


def test_appends_and_edits_do_not_disturb_a_reader(tmp_path):
    write(tmp_path, MANY)
    dataset = WaldoDataset(tmp_path)
    write(tmp_path, {"more": 99}, append=True, fields=WITH_CLASSES)
    assert values_of(dataset) == MANY
    (tmp_path / "index.txt").unlink()  # As some editors do when they save.
    assert values_of(dataset) == MANY
    (tmp_path / "index.txt").write_text("1\n")
    assert values_of(dataset) == MANY
    (tmp_path / "0.img").unlink()
    assert values_of([dataset[1]]) == {"1": 1}
    with pytest.raises(FileNotFoundError, match=r"0\.img is missing"):
        dataset[0]


def test_an_edit_does_not_hide_a_later_overwrite(tmp_path):
    write(tmp_path, MANY)
    dataset = WaldoDataset(tmp_path)
    (tmp_path / "index.txt").write_text("1\n")
    time.sleep(0.05)  # Longer than a tick of the clock on Windows.
    write(tmp_path, {"1": 99}, overwrite=True)
    with overwritten():
        dataset[1]


def test_a_pickled_reader_accepts_a_copy_but_not_an_overwrite(tmp_path):
    write(tmp_path / "data", OLD)
    pickled = pickle.dumps(WaldoDataset(tmp_path / "data"))
    (tmp_path / "data").rename(tmp_path / "backup")
    shutil.copytree(tmp_path / "backup", tmp_path / "data")
    assert values_of(pickle.loads(pickled)) == OLD
    write(tmp_path / "data", NEW, overwrite=True)
    with overwritten():
        pickle.loads(pickled)[0]


@needs_posix
@pytest.mark.parametrize("first_mode", ["overwrite", "append"])
@pytest.mark.parametrize("second_mode", ["overwrite", "append", "neither"])
def test_a_second_saver_opens_during_each_rename_of_the_first(
    tmp_path, monkeypatch, first_mode, second_mode
):
    waiting_or_open = threading.Event()

    class ObservedLock(filelock.FileLock):
        def acquire(self, **options):
            try:
                return super().acquire(timeout=0)
            except filelock.Timeout:
                waiting_or_open.set()
                return super().acquire(**options)

    def open_second(directory):
        try:
            return DataSaver(directory, second_mode == "overwrite", append=second_mode == "append")
        finally:
            waiting_or_open.set()

    def slow_rename(source, target):
        """As in the kernel, it has found both folders, and lands even if one is then renamed."""
        folders = [os.open(os.path.dirname(path), os.O_RDONLY) for path in (source, target)]
        try:
            if threading.current_thread() is threading.main_thread() and next(steps) == step:
                second.append(pool.submit(open_second, directory))
                assert waiting_or_open.wait(60)
            names = map(os.path.basename, (source, target))
            os.replace(*names, src_dir_fd=folders[0], dst_dir_fd=folders[1])
        finally:
            for folder in folders:
                os.close(folder)

    monkeypatch.setattr(_workspace, "FileLock", ObservedLock)
    for step in itertools.count():
        directory, steps, second = tmp_path / str(step), itertools.count(), []
        waiting_or_open.clear()
        write(directory, OLD)
        with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
            patch.setattr(_workspace, "rename", slow_rename)
            write(directory, {"c": 5}, **{first_mode: True})
        if not second:
            break
        expected = (OLD if first_mode == "append" else {}) | {"c": 5}
        if second_mode == "neither":
            assert isinstance(second[0].exception(), FileExistsError)
        else:
            with second[0].result() as saver:
                saver.write_image("d", item(6))
                assert read(directory) == expected
                saver.write_index()
            expected = (expected if second_mode == "append" else {}) | {"d": 6}
        assert read(directory) == expected
        assert len(os.listdir(directory)) == 2 * len(expected) + 1
    assert step >= 3


def test_a_rename_waits_for_a_file_that_windows_says_is_in_use(tmp_path, monkeypatch):
    replace, attempts = os.replace, itertools.count(1)

    def refuse_two_of_three(source, target):
        if next(attempts) % 3:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    write(tmp_path, OLD)
    monkeypatch.setattr(_files, "_RENAME_RETRIES", 2)
    monkeypatch.setattr(os, "replace", refuse_two_of_three)
    write(tmp_path, {"c": 5}, append=True)
    assert read(tmp_path) == OLD | {"c": 5}
