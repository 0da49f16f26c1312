"""Say what the training loop was doing, or waiting for, in each second of a run."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loaderlab.tracing._records import Run


def split_time(run: "Run") -> dict[str, float]:
    """Seconds by cause, as ``Summary.costs`` describes them."""
    costs = dict.fromkeys(["start-up", "fetch", "collate", "transfer", "other", "step"], 0.0)
    has_workers = any(batch.worker is not None for batch in run.batches)
    ends = "start-up" if has_workers else "other"
    clock = [epoch.start for epoch in run.epochs]  # how far each epoch is accounted for
    at_work: set[tuple[int, int]] = set()

    for batch in run.batches:
        costs[ends] += batch.wait_start - clock[batch.epoch]  # iter(loader)
        clock[batch.epoch] = batch.step_end
        costs["step"] += batch.step_end - batch.received

        waited = batch.received - batch.wait_start
        before = min(max(batch.fetch_start - batch.wait_start, 0.0), waited)
        after = min(max(batch.received - batch.collate_end, 0.0), waited)
        # A loop that is a little too fast waits for the tail of each batch, which is collate
        # whatever made the batch late. So the wait is shared out as the work was.
        if work := batch.collate_end - batch.fetch_start:
            during = max(waited - before - after, 0.0)
            costs["fetch"] += during * (batch.collate_start - batch.fetch_start) / work
            costs["collate"] += during * (batch.collate_end - batch.collate_start) / work

        if batch.worker is None:
            costs["other"] += before + after
        else:
            costs["transfer"] += after
            costs["transfer" if (batch.epoch, batch.worker) in at_work else "start-up"] += before
            at_work.add((batch.epoch, batch.worker))

    for epoch, reached in zip(run.epochs, clock, strict=True):
        costs[ends] += epoch.end - reached
    return costs
