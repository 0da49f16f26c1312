"""Runs that are made up from known times."""

from loaderlab.tracing import Batch, Epoch, Run


def made_up_run(
    *, cpu, waiting=0.0, step=0.0, queued=0.0, workers=0, cpus=8, pool=0, forks=True, finished=False
):
    """100 equal batches. The times are seconds for one; ``queued=None`` is a system without it."""
    making = cpu + waiting + (queued or 0.0)
    trip = 0.0004 if workers else 0.0
    period = max(making / workers, step + trip) if workers else making + step
    batches = []
    for number in range(100):
        received = making + trip + number * period
        asked = received - period + step if number else 0.0
        made = received - trip
        usage = {
            "seconds": period * max(workers, 1),
            "making": making,
            "making_cpu": cpu,
            "thread_cpu": cpu,
            "process_cpu": cpu * (1 + pool),
            "queued": queued,
            "tensors": 1,
            "bytes": 100,
            "cpus": cpus,
            "workers": workers,
            "forks": forks,
            "pool_threads": pool,
            "opencv_threads": 0,
        }
        if workers:
            usage["loop"] = [received, number * trip, 0.0]
        worker = number % workers if workers else None
        times = made - making, made, made, asked, received, received + step
        batches.append(Batch(0, [number], worker, worker or 0, 1, *times, _usage=usage))
    return Run(batches, [Epoch(0, batches[-1].step_end, finished)])
