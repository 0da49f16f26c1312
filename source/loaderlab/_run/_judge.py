"""Give each loader its verdicts: those of its check, and those that the real loop shows."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from loaderlab._run._merge import Entry, Seen, SeenPass
from loaderlab.checks._codes import CODES
from loaderlab.checks._report import Report
from loaderlab.checks._rules import Verdict, Verdicts, found, order, passed, ranks, skipped
from loaderlab.checks._rules.sampler import Order
from loaderlab.checks._rules.threads import judge_threads
from loaderlab.checks._runner import to_report, weightiest
from loaderlab.checks._settings import Settings

#: A check that comes after the loop may find the files closed or deleted, and see these.
_NEED_THE_DATA = {"sample-error", "stalled", "missing-samples", "wrong-length"}
_START_ANEW = """\
def __iter__(self):  # of the sampler or the stream. A generator can be used only once.
    return iter(self.items)"""
_COMPARED_LOADERS = 3  # of those that one line makes


def judge(entries: list[Entry], *, checks: bool) -> dict[Entry, Report]:
    verdicts = {entry: list(_judge_alone(entry, checks)) for entry in entries}
    side_by_side = defaultdict[tuple[Any, ...], list[Entry]](list)
    for entry in entries:
        if entry.about["ranks"] > 1 and not entry.about["intent"]["dispatched"]:
            side_by_side[entry.role, entry.about["made_at"], entry.about["dataset"]].append(entry)
    for group in side_by_side.values():
        between = list(_judge_ranks(group))
        for entry in group:
            verdicts[entry] = between + verdicts[entry]
    return {entry: _account(entry, own) for entry, own in verdicts.items()}


def _account(entry: Entry, verdicts: list[Verdict]) -> Report:
    checks = [each["report"] for each in _checks_of(entry) if each["against"] is None]
    has_read = entry.tally.batches > 0 and all(each["_has_read"] for each in checks)
    by_code = {code: [each for each in verdicts if code in each.codes.split()] for code in CODES}
    decided = (weightiest(own)._replace(codes=code) for code, own in by_code.items() if own)
    report = to_report(decided, has_read=has_read)
    report.skipped.extend(each.message for each in verdicts if not each.codes)
    return report


def _settings(entry: Entry, **more: Any) -> Settings:
    settings = entry.about["settings"]
    return Settings(
        training=entry.role != "evaluation",
        iterable=entry.about["intent"]["iterable"],
        workers=settings["num_workers"],
        batch_size=settings["batch_size"],
        drop_last=settings["drop_last"],
        in_order=settings["in_order"] is not False,
        **more,
    )


def _checks_of(entry: Entry) -> list[dict[str, Any]]:
    training = entry.role != "evaluation"
    return [
        check for each in entry.loaders for check in each.checks if check["training"] == training
    ]


def _judge_alone(entry: Entry, checks: bool) -> Verdicts:
    own = [
        v for each in _checks_of(entry) if each["against"] is None for v in _of_check(entry, each)
    ]
    if not own:
        why = "the run ended before its check" if checks else "--no-check was given"
        yield skipped("", f"the codes of loaderlab.check: {why}.")
    waits = [each for each in own if each.message == order.TOO_EARLY]
    gathers = any("gathers" in each.events for each in entry.loaders)
    for each in own:
        if gathers and (each.state, each.codes) == ("finding", "padded-evaluation"):
            yield ranks.gathered(each)
        elif each not in waits:
            yield each
    if entry.role != "evaluation":
        # Unless the check has seen a fixed order, the sampler's type says if it should change.
        is_fixed = passed("same-order") in own
        shuffles = bool(waits) or (entry.about["intent"]["shuffles"] and not is_fixed)
        yield from _judge_order(entry, shuffles)
    elif checks:
        yield from _judge_split(entry)
    if entry.about["settings"]["num_workers"]:
        yield from judge_threads(entry.run())
    yield from _judge_failures(entry, own)


def _judge_failures(entry: Entry, checked: list[Verdict]) -> Verdicts:
    """What went wrong in the real loop, unless the check has explained it."""
    is_explained = any(each.state == "finding" and "error" in each.codes for each in checked)
    for each in entry.loaders:
        counts = [one.tally.batches for one in each.passes if one.tally.finished]
        if counts and counts[0] and not counts[-1]:
            message = f"Your loop got {counts[0]:,} batches in one epoch, and none in a later one."
            yield found("missing-samples", message, _START_ANEW)
        if re.search("killed by signal|exited unexpectedly", each.error):  # perhaps by the user
            yield skipped("sample-error", each.error)
        elif each.error and not is_explained:
            code = "stalled" if "DataLoader timed out" in each.error else "sample-error"
            yield found(code, each.error, "# The traceback that the script printed shows the line.")


def _of_check(entry: Entry, check: dict[str, Any]) -> Verdicts:
    report, has_run_well = check["report"], not any(each.error for each in entry.loaders)
    # The loop got batches and the check got none, so the loop has used up a stream or a sampler.
    is_too_late = check["late"] or (entry.tally.batches and not report["_has_read"])
    for state, name in (("finding", "findings"), ("advice", "advice")):
        for each in report[name]:
            if is_too_late and has_run_well and each["code"] in _NEED_THE_DATA:
                reason = "your loop did not meet this, and the data may have been gone by the time"
                yield skipped(each["code"], f"{reason} of the check: {each['message']}")
            else:
                yield Verdict(state, each["code"], each["message"], each["fix"])
    for line in report["skipped"]:
        codes, _, reason = line.partition(": ")
        yield skipped(codes.replace(",", ""), reason)
    yield from map(passed, report["passed"])


def _judge_order(entry: Entry, shuffles: bool) -> Verdicts:
    if any("cycled" in each.events for each in entry.loaders):
        yield order.replayed()._replace(state="finding" if shuffles else "advice")
        return
    if not shuffles:
        return
    passes = [(loader.process, one) for loader in entry.loaders for one in loader.passes]
    passes = [pair for pair in passes if pair[1].tally.updates] or passes
    # A script that trains several models may rightly start each with the same seed.
    last = [(process, one.optimizer) for process, one in passes[-1:]]
    epochs = [one for process, one in passes if (process, one.optimizer) in last]
    sampler = Order(entry.about["length"])
    sampler.shuffles = "by epoch" if entry.about["intent"]["by_epoch"] else "always"
    verdicts = [
        order.judge_loop(sampler, _settings(entry, watched=watched))
        for watched in _orders(entry, epochs)
    ] or [skipped("same-order", "no field of the stream's items tells one item from another.")]
    verdict = weightiest(verdicts)
    if verdict.message == order.TOO_EARLY:
        verdict = skipped("same-order", "the loop did not run two epochs.")
    yield verdict


def _orders(entry: Entry, epochs: list[SeenPass]) -> Iterator[list[list[Any]]]:
    """Each epoch's batches of keys. For a stream, each field that varies can stand for the keys."""
    if not entry.about["intent"]["iterable"] or len(epochs) < 2:
        yield [one.keys for one in epochs]
        return
    first = [item for batch in epochs[0].items for item in batch]
    for path in first[0] if first else ():
        if 2 * len({item.get(path) for item in first}) > len(first):
            yield [[[x.get(path) for x in batch] for batch in one.items] for one in epochs]


def _judge_split(entry: Entry) -> Verdicts:
    for loader in entry.loaders:
        comparisons = [each for each in loader.checks if each["against"] is not None]
        places = [loader.process.loaders[c["against"]].about["made_at"] for c in comparisons]
        for check, place in zip(comparisons, places, strict=True):
            # A score before a fold's training meets the training loader of the fold before.
            may_be_early = check is comparisons[0] and len(comparisons) > 1
            if may_be_early and (place in places[1:] or not check["report"]["findings"]):
                continue
            for verdict in _of_check(entry, check):
                named = verdict.message.replace("training loader", f"training loader ({place})")
                yield verdict._replace(message=named)
    processes = {each.process for each in entry.loaders}
    has_training = any(x.role == "training" for p in processes for x in p.loaders.values())
    if has_training and not any(c["against"] is not None for c in _checks_of(entry)):
        yield skipped(
            "split-overlap", "the run ended before it was compared with the training data."
        )


def _judge_ranks(group: list[Entry]) -> Verdicts:
    by_rank = defaultdict[int, list[Seen]](list)
    for entry in group:
        by_rank[entry.about["rank"]] += entry.loaders
    first, settings = group[0].about, _settings(group[0])
    world, intent = first["ranks"], first["intent"]
    codes = ranks.CODES if settings.training else "rank-overlap"
    if len(by_rank) < world:
        seen = f"this loader was seen on {len(by_rank)} of {world} ranks."
        yield skipped(codes, f"{seen} If the others ran on other machines, use `loaderlab merge`.")
    if len(by_rank) < 2:
        return
    in_order = (sorted(each, key=lambda x: x.about["slot"]) for each in by_rank.values())
    for loaders in list(zip(*in_order, strict=False))[:_COMPARED_LOADERS]:
        epochs = list(zip(*map(_epochs, loaders), strict=False))
        whole = [each for each in epochs if any(one.tally.finished for one in each)]
        for passes in whole[:2] or epochs[:1]:
            sharing = ranks.Sharing(
                list(map(_share, loaders, passes)),
                world,
                gathers=any("gathers" in each.events for each in loaders),
                **{name: intent[name] for name in _SHARING},
            )
            yield from ranks.judge(sharing, settings)


_SHARING = ("divisions", "covers", "repeats", "by_accelerate")


def _epochs(loader: Seen) -> list[SeenPass]:
    """Its passes, without a look at the data that only one rank may have had."""
    return [one for one in loader.passes if one.tally.updates] or loader.passes


def _share(loader: Seen, one: SeenPass) -> ranks.Share:
    share = ranks.Share(
        rank=loader.about["rank"],
        batches=one.tally.batches,
        finished=bool(one.tally.finished),
        all_rows=one.all_rows and one.rows is not None,
        length=loader.about["length"] or 0,
        subset=loader.subset,
        data=loader.about["data"],
        items=[item for batch in one.items for item in batch],
        all_items=one.all_items and len(one.items) == one.tally.batches > 0,
        draws=one.draws,
    )
    share.all_items &= share.finished
    if one.rows is not None:
        share.rows = one.rows
        # The samples are matched with the rows by position, up to the first batch with a gap.
        sizes = zip(one.items, one.keys, strict=False)
        whole = next((n for n, (a, b) in enumerate(sizes) if len(a) != len(b)), len(one.keys))
        share.items = [item for batch in one.items[: whole + 1] for item in batch]
    return share
