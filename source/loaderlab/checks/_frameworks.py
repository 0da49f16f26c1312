"""What the check leaves out of another library's loader, and how the report says so.

The check runs the ``DataLoader`` inside a wrapper, and never the wrapper: that may move batches to
a GPU, or wait for the other ranks.
"""

import multiprocessing
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from loaderlab._wrappers import ACCELERATE, is_a, set_type
from loaderlab.checks._report import Report
from loaderlab.checks._settings import Settings

COLLECTIVE = "the check does not take part in the process group"
_NO_GROUP = "Default process group has not been initialized"
# These change no value. They move batches to a device, and call set_epoch or skip some batches.
_ONLY_MOVE = (
    ACCELERATE,
    "lightning._FabricDataLoader",
    "lightning_fabric._FabricDataLoader",
    "torch_geometric.PrefetchLoader",
)
_LAST_BATCHES = "batch-of-one dropped-evaluation"


class Gap(NamedTuple):
    """Codes that cannot count as passed, and why."""

    codes: str
    reason: str
    overrules: bool = False  # whether what the check saw of them is void too


def gaps_of(wrappers: list[Any]) -> Iterator[Gap]:
    """What these wrappers could spoil after the ``DataLoader`` has made its batches."""
    for each in wrappers:
        left_out = f"the check ran the DataLoader inside this {type(each).__name__}, but not"
        if is_a(each, "accelerate.DataLoaderDispatcher") and each.state.num_processes > 1:
            reason = f"{left_out} the dividing of its batches among the ranks."
            yield Gap(f"{_LAST_BATCHES} padded-evaluation", reason)
        elif is_a(each, "timm.PrefetchLoader"):
            yield Gap("non-finite", f"{left_out} the normalizing that follows on the device.")
        elif is_a(each, "webdataset.DataPipeline"):
            if each.pipeline[1:]:
                yield Gap("collate-error missing-samples", f"{left_out} the stages that follow it.")
            if each.repetitions != 1 or hasattr(each, "size"):
                reason = f"{left_out} its own with_epoch(), repeat() or with_length()."
                yield Gap("missing-samples wrong-length", reason)
        elif not is_a(each, *_ONLY_MOVE):
            yield Gap("sample-error missing-samples wrong-length", f"{left_out} its own __iter__.")


def simplify(copy: DataLoader, training: bool) -> list[Gap]:
    """Take from a copy of a loader what the rules would misread."""
    gaps, own = [], vars(copy)
    if is_a(shard := own["dataset"], "accelerate.IterableDatasetShard"):
        # It pads each worker's part of the stream, which would look like repeated samples.
        own["dataset"] = shard.dataset
        reason = "the check read the whole stream, which accelerate divides among the ranks."
        if shard.drop_last != training:
            gaps.append(Gap(_LAST_BATCHES, reason, overrules=training))
    name = "sampler" if copy.batch_sampler is None else "batch_sampler"
    if is_a(own[name], "timm._RepeatSampler") and _is_timms_loop(copy):
        # MultiEpochsDataLoader cuts epochs from an endless sampler, so that its workers persist.
        set_type(copy, DataLoader)
        own.update({name: own[name].sampler}, persistent_workers=copy.num_workers > 0)
        own.pop("_stopped_iterators", None)
    context = copy.multiprocessing_context
    if context and context.get_start_method() not in multiprocessing.get_all_start_methods():
        copy.multiprocessing_context = None
        own.update(num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0)
        reason = "this loader's workers are not processes, so the check ran it without workers."
        gaps.append(Gap("duplicate-samples repeated-randomness aliased-samples", reason))
    return gaps


def _is_timms_loop(loader: DataLoader) -> bool:
    methods = (type(loader).__iter__, type(loader).__len__)
    is_stock = all(each.__module__.startswith("timm.") for each in methods)
    return is_stock and not isinstance(loader.dataset, IterableDataset)


def needs_other_ranks(report: Report, settings: Settings) -> Iterator[Gap]:
    """Errors that come only from running the loader without the other ranks."""
    for finding in report.findings:
        # A process that is not a fork has no group, and neither has a real worker of that kind.
        in_main = not settings.workers or finding.message.startswith("The sampler")
        lacks_group = settings.ranks > 1 and in_main and _NO_GROUP in finding.message
        if COLLECTIVE in finding.message or lacks_group:
            reason = f"the loader needs the other ranks, and the check runs one: {finding.message}"
            yield Gap(finding.code, reason, overrules=True)


def admit(report: Report, gaps: list[Gap]) -> None:
    """Move the codes of each gap to ``skipped``. Each code stays in one list."""
    for gap in gaps:
        codes = gap.codes.split()
        moved = [code for code in report.passed if code in codes]
        report.passed[:] = [code for code in report.passed if code not in codes]
        for entries in (report.findings, report.advice) if gap.overrules else ():
            moved += [each.code for each in entries if each.code in codes]
            entries[:] = [each for each in entries if each.code not in codes]
        if moved:
            report.skipped.append(f"{', '.join(moved)}: {gap.reason}")
            continue
        for position, line in enumerate(report.skipped):
            if set(codes) & set(line.partition(":")[0].split(", ")):
                report.skipped[position] = f"{line} Also, {gap.reason}"
                break
