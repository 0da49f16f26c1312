"""What the rules know of a loader without running it."""

from dataclasses import dataclass
from typing import Any

from loaderlab.tracing import Run


@dataclass(frozen=True)
class Settings:
    """The arguments of ``check`` and of the loader, and facts about the calling process."""

    training: bool = True
    seconds: float = 10.0
    against: bool = False
    iterable: bool = False
    workers: int = 0
    persistent: bool = False
    method: str = "fork"  # how the loader's own workers start
    batched: bool = True
    batch_size: int | None = None  # None with a batch_sampler, or without batching
    drop_last: bool = False
    prefetch_factor: int = 0
    pin_memory: bool = False
    in_order: bool = True
    timeout: float = 0
    shares_by_descriptor: bool = True  # whether each shared tensor keeps a file open
    own_loop: bool = False  # whether the loader's class defines __iter__ or __len__
    own_iterator: bool = False  # whether it keeps a running iterator, which a copy must not use
    threads: bool = False  # whether the caller runs threads, which a copy lacks
    ranks: int = 1  # the size of the caller's process group
    sends_definitions: bool = False  # whether loaderlab.setup() is in force
    main: tuple[str | None, str | None] | None = None  # a __main__ that is safe to import again
    watched: list[list[Any]] | None = None  # each epoch's batches of keys in the user's loop
    run: Run | None = None  # the whole record of that loop
    in_script: bool = False  # whether `loaderlab run` asks, which itself compares the ranks
    only: str = ""  # a code, if only its rules are to run

    @property
    def probe_workers(self) -> int:
        """How many workers a probe starts. A stream's shards depend on the true number."""
        return self.workers if self.iterable else min(self.workers, 4)

    @property
    def keeps_dataset(self) -> bool:
        """Whether the copy of the dataset that served one epoch also serves the next."""
        return self.persistent or not self.workers
