"""What the host is told about a loader, so that it never has to touch one."""

from dataclasses import dataclass
from typing import Any

#: Said of a fault that shows only where ``Settings.keeps_dataset`` holds.
HIDDEN_BY_RESTARTS = (
    "Workers that restart each epoch hide this until you run with none, or persistent ones."
)


@dataclass(frozen=True)
class Settings:
    """The arguments of ``check`` and of the loader, and facts about the caller.

    Attributes:
        method: The start method that the loader's workers would use.
        batch_size: ``None`` with a ``batch_sampler``, or without batching.
        own_iter: Whether the loader's class has an ``__iter__`` of its own.
        own_iterator: Whether it also keeps a running iterator, which a copy must not use.
        threads: Whether the caller runs threads, which a copy would lack.
        sends_definitions: Whether ``loaderlab.setup()`` is in force.
        main: The name and file of a ``__main__`` that can safely be imported again.
        watched: The keys of each batch of each epoch of the user's loop; ``None`` if unwatched.
    """

    training: bool
    seconds: float
    iterable: bool
    workers: int
    persistent: bool
    method: str
    batch_size: int | None
    drop_last: bool
    prefetch_factor: int
    pin_memory: bool
    in_order: bool
    shares_by_descriptor: bool
    timeout: float
    own_iter: bool
    own_iterator: bool
    threads: bool
    sends_definitions: bool
    main: tuple[str | None, str | None] | None
    watched: list[list[Any]] | None

    @property
    def probe_workers(self) -> int:
        """How many workers a probe starts. A stream's shards depend on the true number."""
        return self.workers if self.iterable else min(self.workers, 4)

    @property
    def keeps_dataset(self) -> bool:
        """Whether the copy of the dataset that served one epoch also serves the next."""
        return self.persistent or not self.workers
