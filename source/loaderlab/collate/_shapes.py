"""Checking that samples differ only in the dimensions where a rule lets them."""

from collections.abc import Sequence

from ._column import Column
from ._errors import CollateError, Field


def ragged_dims(column: Column, dims: tuple[int, ...], field: Field, rule: object) -> list[int]:
    """Check the shapes for ``rule``, and return ``dims`` counted from the front."""
    shapes = column.shapes
    ranks = set(map(len, shapes))
    if ranks == {1} and dims in ((0,), (-1,)):
        return [0]
    if (0,) in shapes:
        column.give_rank_to_empty_lists(dims)
        ranks = set(map(len, shapes))
    if len(ranks) > 1:
        raise mismatch(shapes, (), field)
    rank = ranks.pop()
    counted = [dim + rank if dim < 0 else dim for dim in dims]
    found = f"has shape {tuple(shapes[0])} in {field.samples(0)}"
    if not all(0 <= dim < rank for dim in counted):
        fix = f"dim counts in the sample, without the batch dimension: use {-rank} to {rank - 1}."
        if rank == 0:
            fix = "Single numbers need no rule: remove it, and they are stacked."
        raise field.error(f"{found}, which has too few dimensions for {rule!r}", fix)
    if len(set(counted)) < len(counted):
        raise field.error(f"{found}, so {rule!r} names one dimension twice", "Name each once.")
    for dim in range(rank):
        if dim not in counted and len({shape[dim] for shape in shapes}) > 1:
            raise mismatch(shapes, counted, field, rule)
    return counted


def mismatch(
    shapes: Sequence[Sequence[int]], free: Sequence[int], field: Field, rule: object = None
) -> CollateError:
    """The error for shapes that differ in rank, or outside the dimensions ``free``."""
    first = shapes[0]

    def found(other: int) -> str:
        return (
            f"has shape {tuple(first)} in {field.samples(0)} "
            f"but {tuple(shapes[other])} in {field.samples(other)}"
        )

    for i, shape in enumerate(shapes):
        if len(shape) != len(first):
            fix = "Give every sample the same number of dimensions"
            if (0,) in (tuple(first), tuple(shape)) and (rest := max(first, shape, key=len)[1:]):
                fix += f", the empty ones too: reshape(-1, {', '.join(map(str, rest))})"
            return field.error(f"{found(i)}, a different rank", f"{fix}. {field.keep}")

    ragged = [d for d in range(len(first)) if any(shape[d] != first[d] for shape in shapes)]
    fixed = [d for d in ragged if d not in free]
    other = next(i for i, shape in enumerate(shapes) if any(shape[d] != first[d] for d in fixed))
    pad = f"Pad(dim={tuple(ragged) if len(ragged) > 1 else ragged[0]})".replace("dim=0", "")
    fix = f"the rule {field.rule(pad)}; to keep a list, Keep()."
    if rule is None:
        return field.error(found(other), f"To pad it, add {fix}")
    return field.error(f"{found(other)}, which {rule!r} does not allow", f"To pad it, use {fix}")
