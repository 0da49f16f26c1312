"""Python imports this at its start, because ``loaderlab run`` puts the folder on PYTHONPATH."""

import contextlib
import importlib
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    # The script may start another Python, which has no loaderlab.
    with contextlib.suppress(ImportError):
        from wrapt import register_post_import_hook

        importlib.import_module("loaderlab._run")
        register_post_import_hook("loaderlab._run._attach:attach", "torch")
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # the one that this file hides
    except ModuleNotFoundError as error:
        sys.modules[__name__] = ours
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    _start()
