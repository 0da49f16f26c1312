"""
How does a worker start? ``multiprocessing_context``
====================================================

A worker is either a clone of your process (*fork*), or a new Python that is sent a
pickle of your dataset (*spawn* and *forkserver*). The default depends on the platform,
which is why a loader can work on one machine and fail on the next. Write for spawn,
which every platform has.
"""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import loaderlab
from loaderlab import plots
from loaderlab.lesson import expect_error, expect_warning, print_table
from loaderlab.toy import ToyDataset

loaderlab.setup()

# %%
# .. _arg-multiprocessing_context:
#
# Three ways to start a worker
# ----------------------------
# fork
#    Clones the main process, with its memory and its open files. It is the default on
#    Linux before Python 3.14. Windows does not have it.
# spawn
#    Starts a new Python, which imports what it needs. The default on macOS and Windows.
# forkserver
#    Starts one new Python as a server, and clones that for each worker. The default on
#    Linux from Python 3.14. Windows does not have it.
#
# These are Python's *start methods*, and ``multiprocessing_context`` picks one for a
# loader. To compare them, this dataset notes whether it came out of a pickle. It also
# reports torch's default dtype, a global setting that we change in the main process.


class Witness(ToyDataset):
    unpickled = False

    def __setstate__(self, state):  # pickle calls this to rebuild the object
        vars(self).update(state, unpickled=True)

    def __getitem__(self, index):
        return {"unpickled": self.unpickled, "dtype": str(torch.get_default_dtype())}


methods = multiprocessing.get_all_start_methods()
runs, seen = {}, {}
torch.set_default_dtype(torch.float64)
for method in methods:
    loader = DataLoader(
        Witness(size=1),
        batch_size=None,
        num_workers=1,
        multiprocessing_context=method,
    )
    reports = []
    runs[method] = loaderlab.trace(loader, epochs=2, step=reports.append)
    seen[method] = reports[0]
torch.set_default_dtype(torch.float32)

rows = [[method, *seen[method].values()] for method in methods]
print_table(["", "dataset pickled", "default dtype"], rows)

assert all(seen[m]["unpickled"] == (m != "fork") for m in methods)
assert all((seen[m]["dtype"] == "torch.float64") == (m == "fork") for m in methods)

# %%
# A forked worker has everything that the main process had, and nothing is pickled. The
# other two get a pickle of the dataset, ``collate_fn`` and ``worker_init_fn``, and do not
# see what your program has changed elsewhere. Repeat such settings in ``worker_init_fn``.
# (Torch's part is one call to ``multiprocessing_context.Process``, in
# ``_MultiProcessingDataLoaderIter.__init__``. The rest is Python's ``multiprocessing``.)
#
# What does each cost?
# --------------------
# Those runs had two epochs of one tiny batch, so their time is all start-up.

waits = {
    f"{method}, epoch {batch.epoch}": batch.received - run.epochs[batch.epoch].start
    for method, run in runs.items()
    for batch in run.batches
}
plots.bars(waits, title="How long until the first batch?", unit="seconds")

# %%
# A spawned worker imports torch again, in every epoch, unless you
# :doc:`keep the workers </lessons/2_workers/40_persistent_workers>`. A fork server can
# import it once for all its workers, but only if it is told to, as ``loaderlab.setup()``
# has done here. In your own program, before the first worker starts:
#
# .. code-block:: python
#
#    multiprocessing.set_forkserver_preload(["torch"])
#
# Fork imports nothing, but a clone inherits things that must not be shared: the read
# position of :doc:`an open file </lessons/2_workers/20_worker_init_fn>`, a lock that
# another thread was holding, a connection to the GPU. Hence the change in Python 3.14.
#
# The mistake: a lambda
# ---------------------
# A pickle does not hold code. For a function or a class it holds a module and a name,
# which the worker looks up. Each of the three common mistakes breaks that look-up. A
# lambda has no name, and a function defined inside another cannot be reached by its name.


def load_spawned(dataset, **options):
    options = {"batch_size": 4, "num_workers": 1, **options}
    return list(DataLoader(dataset, multiprocessing_context="spawn", **options))


with expect_warning(), expect_error(pickle.PicklingError) as caught:
    load_spawned(ToyDataset(), collate_fn=lambda samples: [s["label"] for s in samples])

assert "<lambda>" in caught.message

# %%
# The fix is a ``def`` at the top level of a module, with ``functools.partial`` to bind
# any settings. The small project below has both.
#
# The mistake: a class defined in a notebook
# ------------------------------------------
# ``Witness`` lives in the module ``__main__``, as does everything that a notebook
# defines. A new Python has its own ``__main__``, with no ``Witness`` in it. It worked
# above only because of ``loaderlab.setup()``, so turn that off. The worker writes to the
# terminal, not to the notebook; this cell collects its output in a file.

loaderlab.setup(False)
with tempfile.TemporaryFile("w+") as log:
    terminal = os.dup(2)  # descriptor 2 is standard error
    os.dup2(log.fileno(), 2)
    try:
        with expect_error(RuntimeError) as caught:
            load_spawned(Witness())
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)
        loaderlab.setup()
    log.seek(0)
    last_words = log.read().splitlines()[-1]
print("The worker wrote:", last_words)

assert "exited unexpectedly" in caught.message and "'Witness'" in last_words

# %%
# The error that you see says nothing of the cause. The fix is to move the class to a
# ``.py`` file, and import it into the notebook.
#
# The mistake: a script without a guard
# -------------------------------------
# A script does have a file. So to find the script's classes, a new worker runs that file
# again, from the top, under another name than ``"__main__"``. If the loop is not guarded,
# the worker reaches it too, and tries to start workers of its own.
#
# Here is a small project that avoids all three mistakes, with no help from ``loaderlab``:
# definitions at the top level of a module, and all that *does* something under the guard.

my_data = """
class Squares:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index**2

def collate(samples, scale):
    return [scale * sample for sample in samples]
"""
train = """
from functools import partial
from torch.utils.data import DataLoader
from my_data import Squares, collate

if __name__ == "__main__":
    loader = DataLoader(Squares(), batch_size=2, collate_fn=partial(collate, scale=10),
                        num_workers=1, multiprocessing_context="spawn")
    print(list(loader))
"""

# %%
# Run it twice: as it stands, and with the guard taken out.


def run_project(script):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "my_data.py").write_text(my_data)
        Path(folder, "train.py").write_text(script)
        command = [sys.executable, "train.py"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)


no_guard = train.replace('__name__ == "__main__"', "True")
guarded, unguarded = run_project(train), run_project(no_guard)

error = unguarded.stderr[unguarded.stderr.index("\nRuntimeError") :].split("\n\n")[0]
print("With the guard:", guarded.stdout)
print("Without it:", error)

assert guarded.stdout.strip() == "[[0, 10], [40, 90]]"
assert unguarded.returncode != 0 and "bootstrapping phase" in error

# %%
# What has ``loaderlab.setup()`` been doing?
# ------------------------------------------
# A lesson has to show its classes on the page, and has no place for a guard. So
# :func:`loaderlab.setup` does four things:
#
# - It stops a new worker from running the script again.
# - It sends the worker the code of those classes and functions of ``__main__`` that the
#   loader uses, by means of the cloudpickle library. All else is pickled as usual.
# - It has the fork server import torch in advance.
# - It reads the environment variable ``LOADERLAB_START_METHOD``. Set that to ``spawn`` to
#   see any lesson as it runs on macOS or Windows.
#
# What to remember
# ----------------
# - Fork clones your process. Spawn and forkserver send a pickle, with code by name only.
# - Define things at the top level of a module, and guard the loop.
# - Try ``multiprocessing_context="spawn"`` once before you share your code.
#
# Next, :doc:`/lessons/2_workers/60_timeout` is about workers that start and then fail.
#
# Exercises
# ---------
# 1. A dataset has the attribute ``self.transform = lambda x: x + 1``. Under which start
#    methods does it load?
# 2. Does the pickle of a ``ToyDataset`` hold the name of its class? And the code of its
#    ``__getitem__``, which calls ``arange``?
#
# Answers
# -------

# 1. Only under fork. A pickle of the dataset includes all its attributes.
dataset = ToyDataset()
dataset.transform = lambda x: x + 1
with expect_warning(), expect_error(pickle.PicklingError):
    load_spawned(dataset)
if "fork" in methods:
    loader = DataLoader(dataset, num_workers=1, multiprocessing_context="fork")
    assert len(list(loader)) == 24

# 2. The name, and no code.
pickled = pickle.dumps(ToyDataset())
assert b"ToyDataset" in pickled and b"arange" not in pickled

plots.show()
