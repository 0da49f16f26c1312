"""Draw runs as lanes of processes over time."""

from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend_handler import HandlerTuple
from matplotlib.patches import Patch

from loaderlab.plots._style import INK, PALE, figure, ink_on, need_some, tint, worker_color
from loaderlab.tracing import Batch, Run

_Spans = list[tuple[float, float, int | None]]  # start, end, and the batch's number


def timeline(runs: Mapping[str, Run], *, title: str) -> Figure:
    """Draw runs above each other on one time axis, with one lane a process.

    Bars carry the number of their batch within its epoch, in the order received, where it fits.

    Args:
        runs: From a label to a run.
        title: The question that the figure answers.
    """
    need_some("runs", runs)
    lanes = [
        [None, *sorted({batch.worker for batch in run.batches if batch.worker is not None})]
        for run in runs.values()
    ]
    heights = [len(each) for each in lanes]
    fig, axes = figure(
        title,
        height=1.3 + 0.42 * sum(heights) + 0.35 * len(runs),
        rows=len(runs),
        sharex=True,
        height_ratios=heights,
    )
    end = max((epoch.end for run in runs.values() for epoch in run.epochs), default=0.0) or 1.0
    scale, unit = (1e3, "ms") if end < 2 else (1.0, "s")
    for ax, (label, run), workers in zip(axes, runs.items(), lanes, strict=True):
        ax.set_xlim(0, end * scale * 1.01)
        ax.set_ylim(len(workers) - 0.5, -0.5)
        names = ["main" if worker is None else f"worker {worker}" for worker in workers]
        ax.set_yticks(range(len(workers)), names)
        ax.tick_params(axis="y", length=0)
        ax.set_title(label, loc="left", fontsize=10)
        _draw_run(ax, run, workers, scale)
    axes[-1].set_xlabel(f"time since iter(loader) ({unit})", fontsize=9)

    makers = {batch.worker for run in runs.values() for batch in run.batches} or {None}
    _draw_legend(fig, sorted(makers, key=lambda worker: -1 if worker is None else worker))
    return fig


def _draw_legend(fig: Figure, makers: list[int | None]) -> None:
    """Fetch and collate have the colour of the process that did them, so their keys show each."""
    colors = [worker_color(worker) for worker in makers[:4]]
    keys: dict[str, Any] = {
        "fetch": tuple(Patch(facecolor=color) for color in colors),
        "collate": tuple(Patch(facecolor=tint(color, 0.4)) for color in colors),
        "step": Patch(facecolor=INK),
    }
    if makers != [None]:
        keys["wait"] = Patch(facecolor="white", edgecolor="#AAAAAA", hatch="////")
        keys["start or stop"] = Patch(facecolor=PALE)
    fig.legend(
        keys.values(),
        keys,
        handler_map={tuple: HandlerTuple(ndivide=None, pad=0)},
        loc="outside lower center",
        ncols=5,
        frameon=False,
        fontsize=9,
    )


def _draw_run(ax: Axes, run: Run, workers: list[int | None], scale: float) -> None:
    def draw(lane: int, spans: _Spans, color: object, **style: Any) -> None:
        span = ax.get_xlim()[1]
        bars = [(start * scale, (end - start) * scale) for start, end, _ in spans]
        # White seams part the bars, but would rub out a dense lane.
        seams = [0.6 if width > span / 150 else 0 for _, width in bars]
        style = {"edgecolor": "white", "linewidth": seams or 0, **style}
        ax.broken_barh(bars, (lane - 0.36, 0.72), facecolor=color, **style)
        for (left, width), (_, _, number) in zip(bars, spans, strict=True):
            if number is not None and width > span * 0.013 * len(str(number)):
                where = (left + width / 2, lane, str(number))
                ax.text(*where, ha="center", va="center", fontsize=8, color=ink_on(color))

    if not run.batches:
        ax.text(0.5, 0.5, "no batches", transform=ax.transAxes, ha="center", va="center")
        return
    by_epoch: list[list[Batch]] = [[] for _ in run.epochs]
    for batch in run.batches:
        by_epoch[batch.epoch].append(batch)
    numbered = [pair for batches in by_epoch for pair in enumerate(batches)]

    ends: _Spans = []
    for number, (epoch, batches) in enumerate(zip(run.epochs, by_epoch, strict=True)):
        if batches:
            ends += [(epoch.start, batches[0].wait_start, None)]
            ends += [(batches[-1].step_end, epoch.end, None)]
        if number:
            ax.axvline(epoch.start * scale, color=INK, linewidth=0.8, linestyle=":")
    draw(0, ends, PALE)
    waits: _Spans = [(b.wait_start, b.received, None) for _, b in numbered if b.worker is not None]
    draw(0, waits, "white", hatch="////", edgecolor="#AAAAAA", linewidth=0)
    for lane, worker in enumerate(workers):
        own = [(n, b) for n, b in numbered if b.worker == worker]
        color = worker_color(worker)
        draw(lane, [(b.fetch_start, b.collate_start, n) for n, b in own], color)
        draw(lane, [(b.collate_start, b.collate_end, None) for _, b in own], tint(color, 0.4))
    draw(0, [(b.received, b.step_end, n) for n, b in numbered], INK)
