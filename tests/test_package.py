"""The package installs, and works away from the checkout without the site's libraries."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.lessons.runners import ROOT

pytestmark = pytest.mark.timeout(600)

USE = """
import multiprocessing, random, sys
for name in ("sphinx", "sphinx_gallery", "docutils", "torchvision", "IPython", "skimage", "PIL"):
    sys.modules[name] = None
import numpy, torch
from torch.utils.data import DataLoader

def state():
    return (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),
            torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True))
before = state()
import loaderlab, loaderlab.collate, loaderlab.samplers, loaderlab.storage
from loaderlab import check, setup, trace, watch
assert state() == before
assert not {"matplotlib", "tensorstore", "webdataset"} & set(sys.modules)
assert loaderlab.__file__.startswith(sys.argv[1])
loader = DataLoader(loaderlab.toy.ToyDataset(), batch_size=4)
assert len(trace(loader).batches) == 6 and check(loader).ok
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_wheel_and_a_git_url_give_the_same_working_package(tmp_path):
    clone, target = tmp_path / "clone", tmp_path / "installed"
    junk = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "source/loaderlab", clone / "source/loaderlab", ignore=junk)
    for name in ("pyproject.toml", "README.md", "LICENSE", *ROOT.glob("requirements-*.txt")):
        shutil.copy(ROOT / name, clone)
    run("git", "init", cwd=clone)
    run("git", "add", ".", cwd=clone)
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run("git", *who, "-c", "commit.gpgsign=false", "commit", "-m", "Test", cwd=clone)

    pip, offline = (
        [sys.executable, "-m", "pip"],
        ["--no-deps", "--no-build-isolation", "--no-index"],
    )
    run(*pip, "wheel", *offline, "-w", tmp_path, clone)
    run(*pip, "install", *offline, "--no-compile", "--target", target, f"git+{clone.as_uri()}")

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packaged = {name for name in wheel.namelist() if name.startswith("loaderlab/")}
    for root in (clone / "source", target):
        files = (path for path in (root / "loaderlab").rglob("*") if path.is_file())
        assert {path.relative_to(root).as_posix() for path in files} == packaged
    metadata = next(target.glob("*.dist-info/METADATA")).read_text().splitlines()
    needs = [line for line in metadata if line.startswith("Requires-Dist") and "extra" not in line]
    assert not [line for line in needs if "sphinx" in line or "jupyter" in line]

    env = {**os.environ, "PYTHONPATH": str(target)}
    run(sys.executable, "-c", USE, target, cwd=tmp_path, env=env)
    run(target / "bin" / "loaderlab", "--help", cwd=tmp_path, env=env)
    (tmp_path / "train.py").write_text("import torch\nlist(torch.utils.data.DataLoader(range(4)))")
    run(target / "bin" / "loaderlab", "run", "--no-check", "train.py", cwd=tmp_path, env=env)
    assert "train.py:2" in (tmp_path / "loaderlab-report" / "report.html").read_text("utf-8")


def test_the_readmes_example(capsys):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    exec(readme.partition("```python\n")[2].partition("```")[0], {})
    out = capsys.readouterr().out
    assert "collate-error" in out and "largest cost" in out
