"""The error, and the words that tell the reader where in a batch it arose."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import get_worker_info


class CollateError(ValueError):
    """Samples that cannot be collated.

    The message names the field, the positions in the batch (counted before any ``None`` is
    dropped), what was found there, and the rule that would fix it. Raised in a worker, it
    reaches the training loop as a ``CollateError`` too.

    Example:
        >>> from loaderlab.collate import Collate
        >>> try:
        ...     Collate()([{"tokens": [1, 2]}, {"tokens": [3]}])
        ... except CollateError as error:
        ...     print(error)
        field 'tokens' has length 2 in sample 0 but 1 in sample 1.
        To pad it, add the rule {'tokens': Pad()}; to keep a list, Keep().
    """

    # No __init__: torch rebuilds a worker's exception by calling its type with one string.


class Field(NamedTuple):
    """Which values are being collated.

    ``path`` leads from a sample to the field, and is empty for the sample itself.
    ``positions[i]`` is where the sample of value ``i`` stood in the batch.
    """

    path: tuple[Hashable, ...]
    positions: Sequence[int]

    def child(self, key: Hashable) -> "Field":
        return Field((*self.path, key), self.positions)

    @property
    def name(self) -> str:
        if len(self.path) > 1:
            return f"field {'.'.join(map(str, self.path))!r}"
        return f"field {self.path[0]!r}" if self.path else "the data"

    def samples(self, *which: int) -> str:
        """``sample 3``, or ``samples 1, 4 and 6``."""
        plural = "s" if len(which) > 1 else ""
        return f"sample{plural} {listing(str(self.positions[i]) for i in which)}"

    def rule(self, text: str) -> str:
        """The ``rules`` argument that gives this field the rule ``text``."""
        for key in reversed(self.path):
            text = f"{{{key!r}: {text}}}"
        return text

    @property
    def keep(self) -> str:
        return f"To keep a list, use the rule {self.rule('Keep()')}."

    def error(self, found: str, fix: str) -> CollateError:
        return CollateError(f"{self.name} {found}.\n{fix}")


def listing(words: Iterable[str], most: int = 8) -> str:
    """``a, b and c``, cut short when there are many."""
    shown = list(words)
    if len(shown) > most:
        shown[most:] = [f"{len(shown) - most} more"]
    return " and ".join([", ".join(shown[:-1]), shown[-1]] if len(shown) > 1 else shown)


def describe(value: Any) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"


def as_batch(samples: Iterable[Any]) -> tuple[list[Any], Field]:
    """The argument of a collate function as a list that is not empty."""
    if type(samples) is not list:
        single = isinstance(samples, (Mapping, str, bytes)) or getattr(samples, "ndim", 1) == 0
        if single or not isinstance(samples, Iterable):
            raise CollateError(
                f"the batch is {describe(samples)}, not a list of samples.\n"
                "Pass a list. A DataLoader with batch_size=None passes single samples."
            )
        samples = list(samples)
    if not samples:
        raise CollateError(
            "the batch is empty.\nCheck that the batch sampler yields no empty list. "
            "To skip samples that failed to load, return None for them and pass drop_none=True."
        )
    return samples, Field((), range(len(samples)))


def check_sendable(result: Tensor, values: Sequence[Any], field: Field) -> None:
    """Refuse, in a worker, a result of autograd: pickling it would fail and hang the loader."""
    if result.requires_grad and get_worker_info() is not None:
        which = [i for i, value in enumerate(values) if getattr(value, "requires_grad", False)]
        where = f" in {field.samples(*which)}" if which else ""
        raise field.error(
            f"requires grad{where}, and gradients cannot leave a worker",
            "Call detach() on it in the dataset, or use num_workers=0.",
        )
