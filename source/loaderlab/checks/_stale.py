"""``stale-workers``: persistent workers that never hear of ``dataset.set_epoch``."""

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, Sampler

from loaderlab.checks._probing import generators
from loaderlab.checks._probing.probe import Probe
from loaderlab.checks._probing.samples import digests, field_name, fields, show
from loaderlab.checks._probing.sessions import Sessions
from loaderlab.checks._probing.walk import Walk, attributes

_FIX = """\
def __init__(self):
    self.epoch = torch.zeros((), dtype=torch.int64).share_memory_()

def set_epoch(self, epoch):
    self.epoch.fill_(epoch)  # in place, so that running workers see it
# Or pass persistent_workers=False."""
_VERBS = ("set", "update", "on", "next", "new", "start", "end", "increment", "advance", "step")


def setters(roots: dict[str, Any]) -> dict[str, Callable[[int], None]]:
    """The ways to tell a dataset or its transforms of a new epoch, by how they are written."""
    found: dict[str, Callable[[int], None]] = {}
    for name, obj in Walk(roots, width=64).held:
        if not name.startswith(tuple(roots)) or isinstance(obj, (type, Sampler, DataLoader)):
            continue
        methods = [
            method
            for method in dir(type(obj))
            if "epoch" in method.lower()
            and method.startswith(_VERBS)
            and isinstance(inspect.getattr_static(obj, method), types.FunctionType)
        ]
        for method in methods:
            bound = getattr(obj, method)
            if inspect.signature(bound).parameters:
                found[f"{name}.{method}({{}})"] = bound
            else:
                found[f"{name}.{method}()"] = functools.partial(_call_plain, bound)
        for attribute in ("epoch", "current_epoch") if not methods else ():
            is_property = isinstance(getattr(type(obj), attribute, None), property)
            if is_property or type(attributes(obj).get(attribute)) is int:
                found[f"{name}.{attribute} = {{}}"] = functools.partial(setattr, obj, attribute)
    return found


def _call_plain(method: Callable[[], None], epoch: int) -> None:
    method()


def next_epoch(loader: Any, epoch: int = 1) -> None:
    """Do what a careful loop does between two epochs."""
    roots = {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
    _set_all(roots, epoch)


def _set_all(roots: dict[str, Any], epoch: int) -> None:
    for setter in setters(roots).values():
        with contextlib.suppress(Exception):  # a schedule that is shorter, or another signature
            setter(epoch)


def check(sessions: Sessions, keys: list[Any] | None) -> None:
    """Set the epoch in the main process while a worker runs, and see whether the worker follows."""
    outcomes = sessions.run("changing the epoch", _compare, workers=1, keys=keys and keys[:16])
    sessions.results("stale-workers", outcomes)


def _compare(probe: Probe, keys: list[Any] | None) -> None:
    def read() -> tuple[dict[Any, int], dict[Any, Any]]:
        generators.pin(generators.sources(probe.roots), 0)
        if keys is None:
            stream = itertools.islice(probe.call("iter(dataset)", iter, probe.dataset), 32)
            samples = probe.call("the stream", list, stream)
        else:
            samples = [probe.one(key) for key in keys]
        seen: dict[Any, int] = {
            (i, p): d for i, each in enumerate(samples) for p, d in digests(each).items()
        }
        values = {
            (i, p): show(x) for i, each in enumerate(samples) for p, x in fields(each).items()
        }
        with contextlib.suppress(Exception):  # The collate function may follow the epoch too.
            batch = probe.collate(samples[:2] if probe.batched else samples[0])
            seen |= {(None, path): value for path, value in digests(batch).items()}
        return {**seen, (None, "count"): len(samples)}, values

    read()  # to fill caches, and make generators that are made on first use
    how = next(iter(setters(probe.roots)), "dataset.set_epoch({})")
    for epoch in (1, 2, 100):  # A schedule may start late.
        before, _ = read()
        probe.in_leader(next_epoch, epoch)
        running, old = read()
        _set_all(probe.roots, epoch)
        (fresh, new), (again, _) = read(), read()
        # Fields that change by themselves, as a counter does, say nothing.
        stale = [
            p
            for p in {**before, **fresh}
            if before.get(p) == running.get(p) != fresh.get(p) == again.get(p)
        ]
        if stale:
            place = next((each for each in stale if each in old and each in new), None)
            values = f" ({field_name(place[1])} is {old[place]}, not {new[place]})" if place else ""
            probe.find(
                "stale-workers",
                f"After {how.replace('{}', str(epoch))} in the main process, a running worker "
                f"gave the same samples as before{values}. Persistent workers keep the copy of "
                "the dataset that they started with.",
                _FIX,
            )
            return
