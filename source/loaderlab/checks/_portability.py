"""``not-spawn-safe``: would the loader reach a worker that is not a fork?"""

import ast
import contextlib
import ctypes
import io
import pickle
import sys
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loaderlab._setup import _DEFINITIONS, _SWITCH
from loaderlab.checks._probing.probe import Note, explain
from loaderlab.checks._probing.walk import Walk, is_users
from loaderlab.checks._settings import Settings

_IN_A_MODULE = """\
# my_data.py: define it at the top level of a module, with def or class
def collate(samples): ...

# Import it where you train. Use functools.partial in place of a lambda or closure.
from my_data import collate"""
_OPEN_LATER = """\
def __getitem__(self, index):
    if self.file is None:  # __init__ keeps only the path; each worker opens its own
        self.file = open(self.path, "rb")

def __getstate__(self):
    return {**vars(self), "file": None}"""
_FEW_TENSORS = """\
from loaderlab.storage import SharedList

self.items = SharedList(items)  # or one large tensor, or numpy arrays"""
_MOST_FILES = 250  # A fork server refuses more, and each tensor is handed over as one.


@dataclass(frozen=True)
class Portability:
    """What stops the loader from reaching a spawned worker, and the libraries that it names."""

    problem: str | None
    fix: str
    libraries: list[str]


def sends_definitions() -> bool:
    """Whether ``loaderlab.setup()`` is in force."""
    return bool(vars(sys.modules["__main__"]).get(_SWITCH))


def importable_main() -> tuple[str | None, str | None] | None:
    """The module name and file of ``__main__``, if importing it again would not come back here."""
    main = vars(sys.modules["__main__"])
    name, frame = getattr(main.get("__spec__"), "name", None), sys._getframe()
    if sends_definitions() or (name or "").rpartition(".")[2] == "__main__":
        return None
    while frame.f_back and not (frame.f_globals is main and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    guarded = frame.f_globals is main and any(
        guard.lineno <= frame.f_lineno <= (guard.end_lineno or 0) for guard in _guards()
    )
    return (name, main.get("__file__")) if guarded else None


def by_value(loader: Any, settings: Settings) -> bool:
    """Whether a copy must carry the definitions in ``__main__`` with it."""
    return not settings.workers or not settings.main or bool(examine(loader, settings).problem)


def _guards() -> list[ast.If]:
    """The ``if __name__ == "__main__":`` blocks of the main script."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, KeyError, TypeError):
        tree = ast.parse(Path(vars(sys.modules["__main__"])["__file__"]).read_bytes())
        tests = ("__name__ == '__main__'", "'__main__' == __name__")
        return [n for n in tree.body if isinstance(n, ast.If) and ast.unparse(n.test) in tests]
    return []


class _Trial(ForkingPickler):
    """Pickles as for a worker, but sets aside bulk data and what only a real start can send."""

    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer)
        self.aside: list[Any] = []
        self.named: list[Any] = []

    def persistent_id(self, obj: Any) -> int | None:
        cls = type(obj)
        if cls is str or cls is int:
            return None
        if issubclass(cls, _DEFINITIONS):
            self.named.append(obj)
        elif (
            issubclass(cls, (torch.Tensor, ctypes.Array, ctypes._SimpleCData))
            or (issubclass(cls, np.ndarray) and obj.dtype != object)
            or cls.__module__.startswith(("multiprocessing.", "pyarrow."))
        ) and not cls.__module__.endswith(".pool"):
            self.aside.append(obj)
            return len(self.aside) - 1
        return None


class _TrialBack(pickle.Unpickler):
    def __init__(self, data: bytes, aside: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self.aside = aside

    def persistent_load(self, position: int) -> Any:
        return self.aside[position]


def examine(loader: Any, settings: Settings) -> Portability:
    """Pickle and unpickle what a worker is sent, and see that it could import what is named."""
    parts = {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
    libraries: set[str] = set()
    for part, value in parts.items():
        buffer = io.BytesIO()
        trial = _Trial(buffer)
        try:
            trial.dump(value)
            _TrialBack(buffer.getvalue(), trial.aside).load()
        except Exception as error:
            culprit = _culprit(part, value, error)
            is_code = any(word in str(error) for word in ("<lambda>", "<locals>", "__main__"))
            problem = f"{culprit} cannot be pickled: {explain(error)}"
            return Portability(problem, _IN_A_MODULE if is_code else _OPEN_LATER, [])
        tensors = (each for each in trial.aside if isinstance(each, torch.Tensor))
        if settings.method == "forkserver" and settings.shares_by_descriptor:
            dense = (each for each in tensors if each.layout == torch.strided and each.numel())
            if (count := len({each.untyped_storage().data_ptr() for each in dense})) > _MOST_FILES:
                problem = f"{part} holds {count:,} separate tensors, too many for a fork server"
                return Portability(problem, _FEW_TENSORS, [])
        named = {id(each): each for each in trial.named}.values()
        for each in named:
            if where := _out_of_reach(each, settings):
                problem = f"{part} uses {each.__qualname__}, which is defined {where}"
                return Portability(f"{problem}, where a worker cannot find it", _IN_A_MODULE, [])
        modules = {each.__module__ for each in named}
        libraries |= {name for name in modules if not is_users(sys.modules.get(name))}
    return Portability(None, "", sorted(libraries))


def _culprit(part: str, value: Any, error: Exception) -> str:
    """The name of the innermost object that fails with the same error."""
    for name, obj in reversed(Walk({part: value}, width=16, most=300).held):
        if name.startswith(part) and not isinstance(obj, type):
            try:
                _Trial(io.BytesIO()).dump(obj)
            except Exception as same:
                if str(same) == str(error):
                    return name
    return part


def _out_of_reach(definition: Any, settings: Settings) -> str | None:
    """Where something is defined, if a new process could not import it from there."""
    module, name = definition.__module__, definition.__qualname__.partition(".")[0]
    if module != "__main__":
        top = module.partition(".")[0]
        # Only where it fails now: test runners load modules from paths that exist just for them.
        if settings.method == "fork" or not is_users(sys.modules.get(module)):
            return None
        found = any(finder.find_spec(top, None) for finder in sys.meta_path)
        return None if found else f"in {module}, a module that is not on sys.path"
    if settings.sends_definitions:
        return None
    if not Path(vars(sys.modules["__main__"]).get("__file__") or "").is_file():
        return "in a notebook or at a prompt"
    kinds = (ast.ClassDef, ast.FunctionDef)
    inside = (node for guard in _guards() for node in guard.body if isinstance(node, kinds))
    if any(node.name == name for node in inside):
        return 'under `if __name__ == "__main__":`'
    return None


def notes(portability: Portability, settings: Settings) -> list[Note]:
    """A finding where the loader's own workers cannot start; advice where they are forks."""
    if portability.problem is None or not settings.workers:
        return []
    if settings.method == "fork":
        level, outlook = (
            "advice",
            "That works under fork, but not on macOS, Windows or Python 3.14.",
        )
    else:
        level, outlook = "findings", f"Workers start by {settings.method} here, so they will fail."
    return [Note(level, "not-spawn-safe", f"{portability.problem}. {outlook}", portability.fix)]
