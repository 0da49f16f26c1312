import io

import matplotlib.pyplot as plt
import pytest
import torch
from matplotlib.colors import to_rgba
from matplotlib.text import Text
from torch.utils.data import DataLoader

from loaderlab import plots, trace
from loaderlab.plots._style import worker_color
from loaderlab.toy import ToyDataset
from loaderlab.tracing import Batch, Epoch, Run
from tests.tracing.datasets import Stream

RUN = Run(
    [Batch(0, [7, 8], 0, 1, 2, 0, 2, 3, 0, 4, 5), Batch(0, [9], 1, 2, 1, 1, 5, 6, 5, 7, 8)],
    [Epoch(0, 8, True)],
)
ODD = r"cost in $ of \frac{ in $"  # not a valid formula


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def drawn_text(figure):
    figure.savefig(io.BytesIO(), dpi=30)
    return [text.get_text() for text in figure.findobj(Text)]


@pytest.mark.parametrize(
    "draw, shown",
    [
        (lambda: plots.timeline({"a run": RUN}, title=ODD), "worker 1"),
        (lambda: trace(DataLoader([])).plot(title=ODD), "no batches"),
        (lambda: plots.loader_map(RUN, lit="fetch", title=ODD), "dataset[7]\ndataset[8]"),
        (lambda: plots.loader_map(trace(DataLoader(Stream(1))), title=ODD), "next(stream)"),
        (lambda: plots.indices({ODD: RUN}, title=ODD, color_by="worker"), "9"),
        (lambda: plots.grid({ODD: [[1.5], [2, 3]]}, title=ODD), "1.5"),
        (lambda: plots.images([torch.rand(1, 4, 6)], labels=["grey"], title=ODD), "grey"),
        (lambda: plots.bars({ODD: 1234.5}, title=ODD, unit=ODD), "1,234"),
        (lambda: plots.lines({"up": ([0, 1], [1, 2])}, title=ODD, xlabel="", ylabel=""), "up"),
        (lambda: plots.decisions([("Why?", "So.")], otherwise="Else.", title=ODD), "Else."),
    ],
)
def test_each_figure_shows_its_data_and_takes_text_as_text(draw, shown):
    texts = drawn_text(draw())
    assert shown in texts and ODD in texts


def test_a_workers_bars_have_its_colour_lane_and_times():
    (ax,) = RUN.plot().axes
    (fetch,) = (
        each
        for each in ax.collections
        if tuple(each.get_facecolor()[0]) == to_rgba(worker_color(1))
    )
    box = fetch.get_paths()[0].get_extents()
    assert (box.x0, box.x1, round((box.y0 + box.y1) / 2)) == (1, 5, 2)


@pytest.mark.parametrize(
    "draw, words",
    [
        (lambda: plots.timeline({}, title=""), "runs is empty"),
        (lambda: plots.loader_map(RUN, lit="pin"), "the stages are"),
        (lambda: plots.indices({"": [[1]]}, title="", color_by="worker"), "needs a run"),
        (lambda: plots.indices({"": trace(DataLoader(Stream(1)))}, title=""), "no indices"),
        (lambda: plots.grid({"a": [[1]]}, masks={"b": [[True]]}, title=""), "masks names"),
        (lambda: plots.images([ToyDataset()[0]], labels=[], title=""), "1 pictures, but 0"),
    ],
)
def test_bad_input(draw, words):
    with pytest.raises(ValueError, match=words):
        draw()
