"""The content of ``report.json``, from which the terminal's verdict and the page are made."""

import dataclasses
import shlex
import signal
from typing import Any

from loaderlab._run._judge import judge
from loaderlab._run._merge import Entry, Process
from loaderlab.checks import Report
from loaderlab.checks._inspect.fields import listed
from loaderlab.tracing._workers import suggest

_HOTSPOTS = 8
_LEAST_SHARE = 0.01


def make_result(
    runs: list[dict[str, Any]], processes: list[Process], entries: list[Entry]
) -> dict[str, Any]:
    """``runs`` has the command and the exit status of each machine."""
    checks = all(run["check"] for run in runs)
    reports = judge(entries, checks=checks)
    findings = _together(reports, "findings")
    status = next((run["status"] for run in runs if run["status"]), 0)
    return {
        "ok": not findings,
        "checked": any(report._has_read for report in reports.values()),
        "only_watched": not checks,
        "command": shlex.join(runs[0]["arguments"]),
        "script_status": status,
        "findings": findings,
        "advice": _together(reports, "advice"),
        "notes": _notes(runs, processes, entries, status),
        "loaders": [_loader(entry, report) for entry, report in reports.items()],
    }


def _together(reports: dict[Entry, Report], level: str) -> list[dict[str, Any]]:
    """One entry for each code and loader, with the ranks on which it was seen."""
    found: dict[tuple[str, ...], dict[str, Any]] = {}
    for entry, report in reports.items():
        place, rank = entry.about["made_at"], entry.about["rank"]
        for finding in getattr(report, level):
            new = {**dataclasses.asdict(finding), "made_at": place, "role": entry.role, "ranks": []}
            ranks = found.setdefault((place, entry.role, finding.code), new)["ranks"]
            ranks += [rank] * (rank not in ranks)
    return list(found.values())


def _loader(entry: Entry, report: Report) -> dict[str, Any]:
    run, tally = entry.run(), entry.tally
    summary, (workers, why) = run.summary(), suggest(run)
    seconds = tally.waiting + tally.working
    hotspots = [each for each in run.hotspots[:_HOTSPOTS] if each.share >= _LEAST_SHARE]
    return {
        **{name: entry.about[name] for name in ("made_at", "rank", "ranks", "dataset", "length")},
        "training": entry.role == "training",
        "role": entry.role,
        "settings": entry.about["settings"],
        "epochs": tally.passes,
        "batches": tally.batches,
        "seconds": seconds,
        "waiting_share": tally.waiting / seconds if seconds else None,
        "timed_batches": len(run.batches),
        "costs": summary.costs,
        "hotspots": [{"name": each.name, "share": each.share} for each in hotspots],
        "suggested_workers": workers,
        "suggestion": why,
        "findings": [each.code for each in report.findings],
        "advice": [each.code for each in report.advice],
        "skipped": report.skipped,
        "passed": report.passed,
    }


def _notes(
    runs: list[dict[str, Any]], processes: list[Process], entries: list[Entry], status: int
) -> list[str]:
    notes = []
    has_stopped = any("stopped" in process.events for process in processes)
    if status < 0:
        names = {each.value: each.name for each in signal.Signals}
        notes.append(f"The script was ended by {names.get(-status, f'signal {-status}')}.")
    elif status:
        notes.append(f"The script failed with exit status {status}.")
    if has_stopped:
        notes.append(f"The run was ended after {runs[0]['batches']:,} batches, as --batches asks.")
    elif runs[0]["batches"] and entries and not any(e.role == "training" for e in entries):
        notes.append("--batches had no effect, because the script trained on no loader.")
    for entry in entries:
        name = f"loader at {entry.about['made_at']}"
        if any(each.tally.is_waiting for each in entry.loaders) and status:
            who = f"rank {entry.about['rank']}" if entry.about["ranks"] > 1 else "the loop"
            notes.append(f"At the end, {who} was waiting for a batch from the {name}.")
        if entry.about["intent"]["dispatched"] and entry.about["ranks"] > 1:
            notes.append(f"Rank 0 reads the {name} for all ranks, so they were not compared.")
    if unknown := list(dict.fromkeys(e.about["made_at"] for e in entries if e.role == "unknown")):
        notes.append(
            f"The loop showed neither training nor evaluation for {_loaders_at(unknown)}, so the "
            "rules for training were used."
        )
    notes += [note for process in processes for note in process.notes]
    used = {each.about["made_at"] for process in processes for each in process.loaders.values()}
    made = dict.fromkeys(place for process in processes for place in process.made)
    if unused := [p for p in made if p not in used and not any(f" {p} " in n for n in notes)]:
        notes.append(f"The run did not reach {_loaders_at(unused)}, which stayed unchecked.")
    return list(dict.fromkeys(notes))


def _loaders_at(places: list[str]) -> str:
    return f"the loader{'s' * (len(places) > 1)} at {listed(places, 8)}"
