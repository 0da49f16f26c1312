"""A saved run follows the rules of the Chrome trace format."""

import json
from collections import Counter

import pytest
from torch.utils.data import DataLoader

from loaderlab import trace, watch
from loaderlab.tracing._chrome import events


def tracks(found):
    """The names of the slices on each track, after checking that they nest."""
    names = {e["tid"]: e["args"]["name"] for e in found if e["name"] == "thread_name"}
    slices, open_ends = {name: Counter() for name in names.values()}, {tid: [] for tid in names}
    for event in (each for each in found if each["ph"] == "X"):
        ends, end = open_ends[event["tid"]], event["ts"] + event["dur"]
        while ends and ends[-1] <= event["ts"]:
            ends.pop()
        assert event["dur"] >= 0 and (not ends or end <= ends[-1]), event
        ends.append(end)
        slices[names[event["tid"]]][event["name"]] += 1
    return slices


@pytest.mark.parametrize("workers", [0, 2])
def test_a_track_for_the_loop_and_for_each_worker(tmp_path, workers):
    keys = [("a", 1), ("b", 2), ('"', 3), (object, 4)]
    run = trace(DataLoader(dict.fromkeys(keys, 0), 2, sampler=keys, num_workers=workers), epochs=2)
    run.save(tmp_path / "trace.json")
    found = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    loop = {"epoch 0": 1, "epoch 1": 1, "wait for a batch": 4, "step": 4}
    if workers:
        made = {"fetch": 2, "collate": 2}
        assert tracks(found) == {"loop": loop, "worker 0": made, "worker 1": made}
    else:
        assert tracks(found) == {"loop": loop | {"fetch": 4, "collate": 4}}
    fetch = next(e for e in found if e["name"] == "fetch" and e["args"]["batch"] == 0)
    assert fetch["ts"] == pytest.approx(run.batches[0].fetch_start * 1e6, abs=1)
    assert fetch["args"] == {"batch": 0, "samples": 2, "indices": "('a', 1), ('b', 2)"}


def test_two_iterators_at_once_get_tracks_of_their_own():
    loader = watch(DataLoader(range(4)))
    list(zip(loader, loader, strict=True))
    assert list(tracks(events(loader.run))) == ["loop", "loop (iterator 2)"]


def test_a_subclass_that_reads_ahead():
    class Ahead(DataLoader):
        def __iter__(self):
            return iter(list(super().__iter__()))

    assert tracks(events(trace(Ahead(range(4)))))["loop, reading ahead"]["fetch"] == 4


def test_label_offset_and_pid():
    found = events(trace(DataLoader(range(2))), label="rank 1", offset=2.0, pid=7)
    assert found[0]["args"] == {"name": "rank 1"} and {each["pid"] for each in found} == {7}
    assert min(each["ts"] for each in found if each["ph"] == "X") == 2_000_000


def test_the_name_of_a_picture_is_refused(tmp_path):
    with pytest.raises(ValueError, match="savefig"):
        trace(DataLoader(range(2))).save(tmp_path / "run.png")
    assert not list(tmp_path.iterdir())
