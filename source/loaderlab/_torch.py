"""Every private torch name that the package uses. ``tests/test_torch_names.py`` guards them.

torch has no public hook between a worker and the training loop. Wrapping the dataset would
change what ``get_worker_info().dataset`` is, so the hooks go on torch's *fetcher*: the object
that turns one list of indices into one batch.
"""

import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, UntypedStorage
from torch.utils.data import DataLoader, _DatasetKind, get_worker_info
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

Fetch = Callable[[Any], Any]
#: Given ``fetch(indices)`` and ``collate_fn``, returns the two functions to use instead.
FetchHook = Callable[[Fetch, Fetch], tuple[Fetch, Fetch]]
#: The method by which a loader makes its iterator.
ITERATOR_FACTORY = "_get_iterator"


def around_next(iterator: Any, around: Callable[[Callable[[], Any]], Any]) -> None:
    """Make a hooked iterator get each batch as ``around(get)``, where ``get()`` is the usual way."""
    get = vars(iterator)["_next_data"]
    vars(iterator)["_next_data"] = lambda: around(get)


def replace_tensor_collate(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Make ``default_collate`` stack tensors with ``wrap(torch's function)`` in this process.

    A function that the user has registered for tensors is left in place.
    """
    if default_collate_fn_map[Tensor] is collate_tensor_fn:
        default_collate_fn_map[Tensor] = wrap(collate_tensor_fn)


def stop_workers(owner: object) -> None:
    """End the workers of an iterator, or the persistent workers of a loader, now."""
    if isinstance(owner, DataLoader):
        iterator, owner._iterator = owner._iterator, None
        stop_workers(iterator)
    elif shutdown := getattr(owner, "_shutdown_workers", None):
        shutdown()


def collate_in_plain_memory() -> None:
    """In a worker whose batches go nowhere, keep ``default_collate`` out of shared memory."""
    plain = classmethod(lambda cls, size, *, device="cpu": cls(size, device=device))
    UntypedStorage._new_shared = plain  # type: ignore[method-assign,assignment]


def copy_loader(loader: DataLoader, cls: type[DataLoader]) -> Any:
    """A ``cls`` with the attributes of ``loader``, but without its running workers."""
    copy = object.__new__(cls)
    vars(copy).update(vars(loader), _iterator=None)
    return copy


def hooked_class(
    cls: type[DataLoader], hook: FetchHook, on_iterator: Callable[[Any], None], receive: Fetch
) -> type[DataLoader]:
    """A subclass of ``cls`` that fetches through ``hook`` and delivers through ``receive``.

    ``hook`` runs wherever batches are made, so it must pickle. ``receive`` runs in the main
    process, below any ``__iter__`` that ``cls`` defines. ``on_iterator`` sees each new iterator.
    """

    def get_iterator(self: Any) -> Any:
        iterator = hooked_iterator(self, lambda: cls._get_iterator(self), hook, receive)
        on_iterator(iterator)
        return iterator

    return type(cls.__name__, (cls,), {"_get_iterator": get_iterator})


def hooked_iterator(
    loader: DataLoader, make: Callable[[], Any], hook: FetchHook, receive: Fetch
) -> Any:
    """The iterator ``make()``, fetching through ``hook`` and delivering through ``receive``.

    ``make`` is the ``_get_iterator`` of ``loader``, which may itself call this function.
    ``hook`` runs wherever batches are made, so it must pickle. ``receive`` runs in the main
    process: it gets what the hooked fetch returned, and must return what that fetch was given.
    """
    # Through vars(), because Lightning records assignments and repeats them on its own copy.
    init = loader.worker_init_fn
    vars(loader)["worker_init_fn"] = _HookInWorker(hook, init)
    try:
        iterator = make()
    finally:
        vars(loader)["worker_init_fn"] = init
    if "_receivers" not in vars(iterator):
        receivers: list[Fetch] = []
        next_data = _weakly(iterator._next_data)

        def next_received() -> Any:
            data = next_data()
            for each in receivers:
                data = each(data)
            return data

        vars(iterator).update(_next_data=next_received, _receivers=receivers)
    # The hook that is put on last wraps the batch last, so its receiver comes first. In a
    # worker that is the hook of the innermost call, and here it is that of the outermost.
    if loader.num_workers == 0:
        _hook_fetcher(iterator._dataset_fetcher, hook)
        iterator._receivers.insert(0, receive)
    else:
        iterator._receivers.append(receive)
    return iterator


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """``method`` without a reference cycle, which would keep workers alive until a collection."""
    if not isinstance(method, MethodType):
        return method
    function, owner = method.__func__, weakref.ref(method.__self__)
    return lambda *args: function(owner(), *args)


def _hook_fetcher(fetcher: Any, hook: FetchHook) -> None:
    fetcher.fetch, fetcher.collate_fn = hook(_weakly(fetcher.fetch), fetcher.collate_fn)


class _HookInWorker:
    """A ``worker_init_fn`` that hooks the fetchers this worker goes on to make."""

    def __init__(self, hook: FetchHook, init: Callable[[int], None] | None) -> None:
        self.hook, self.init = hook, init

    def __call__(self, worker: int) -> None:
        if self.init is not None:
            self.init(worker)  # first, because it may be another of these
        create, info = _DatasetKind.create_fetcher, get_worker_info()

        def create_hooked(kind: int, dataset: Any, *args: Any) -> Any:
            fetcher = create(kind, dataset, *args)
            if info is not None and dataset is info.dataset:  # not a loader inside the dataset
                _hook_fetcher(fetcher, self.hook)
            return fetcher

        _DatasetKind.create_fetcher = staticmethod(create_hooked)  # type: ignore[method-assign]
