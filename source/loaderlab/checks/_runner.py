"""Run the rules in order, and account for every code that applies."""

from collections.abc import Iterable
from typing import Any

from loaderlab.checks._codes import CODES
from loaderlab.checks._inspect.fields import listed
from loaderlab.checks._inspect.walk import explain
from loaderlab.checks._report import Finding, Report
from loaderlab.checks._rules import (
    Rule,
    Verdict,
    batches,
    coverage,
    files,
    loop,
    mutation,
    order,
    overlap,
    randomness,
    ranks,
    samples,
    shards,
    skipped,
    stale,
    streams,
    threads,
    values,
    workers,
)  # fmt: skip
from loaderlab.checks._sandbox.host import NotObserved, Sandbox
from loaderlab.checks._settings import Settings

# The rules that judge all samples come last, because they read on with the time that is left.
_SUBJECTS = (workers, coverage, order, overlap, streams, loop, shards, mutation, randomness, files)
RULES: list[Rule] = [
    r for each in (*_SUBJECTS, ranks, threads, stale, samples, batches, values) for r in each.RULES
]
_STATES = ("finding", "advice", "skipped", "passed")
# A dataset that does not get back what it wrote could show these bugs without having them.
_NEED_WRITES = {"sample-error", "collate-error", "stalled", "inconsistent-samples", "non-finite"}
_NEED_WRITES |= {"missing-samples", "duplicate-samples", "constant-samples", "mutated-data"}


def _applies(rule: Rule, settings: Settings) -> bool:
    is_wanted = not settings.only or settings.only in rule.codes.split()
    return is_wanted and bool(rule.applies(settings))


def run_rules(sandbox: Sandbox) -> None:
    """In the host: publish the verdicts of each rule that applies, as soon as they are known."""
    for position, rule in enumerate(RULES):
        if not _applies(rule, sandbox.settings):
            continue
        try:
            verdicts = list(rule.judge(rule.observe(sandbox), sandbox.settings))
        except NotObserved as error:
            verdicts = [skipped(rule.codes, str(error))]
        except Exception as error:  # One rule's bug must not hide what the others find.
            verdicts = [skipped(rule.codes, f"the check failed with {explain(error)}.")]
        sandbox.publish("verdicts", (position, verdicts, sandbox.has_read, sandbox.discarded))


def account(published: Iterable[tuple[str, Any]], settings: Settings) -> Report:
    """The report. A code has passed only if every rule that applies to it says so."""
    results = [value for kind, value in published if kind == "verdicts"]
    has_read, discarded = results[-1][2:] if results else (False, [])
    has_read |= bool(settings.only)  # Rows can be compared by their indices alone.
    heard, by_code = {each[0]: each[1] for each in results}, dict[str, list[Verdict]]()
    for position, rule in enumerate(RULES):
        silence = "its rule gave no verdict." if position in heard else "the check ended early."
        for code in rule.codes.split() if _applies(rule, settings) else ():
            own = [each for each in heard.get(position, ()) if code in each.codes.split()]
            by_code.setdefault(code, []).extend(own or [skipped(code, silence)])
    decided = []
    blocked = f"the loader writes to {listed(discarded, 2)}, and the check blocked that."
    for code in filter(by_code.__contains__, CODES):
        state, _, message, fix = weightiest(by_code[code])
        if discarded and code in _NEED_WRITES and state in ("finding", "advice"):
            state, message = "skipped", f"{blocked} This may be why it saw: {message}"
        elif discarded and code == "mutated-data":
            state, message = "skipped", f"{blocked} In your own loop, fetching changes that data."
        elif state == "passed" and not has_read:
            state, message = "skipped", "no sample could be read."
        decided.append(Verdict(state, code, message, fix))
    return to_report(decided, has_read=has_read)


def weightiest(verdicts: Iterable[Verdict]) -> Verdict:
    """The one that counts, of several verdicts on one code."""
    return min(verdicts, key=lambda each: _STATES.index(each.state))


def to_report(decided: Iterable[Verdict], *, has_read: bool) -> Report:
    """The report for one verdict on each code. Codes skipped for one reason share a line."""
    report, reasons = Report(_has_read=has_read), dict[str, list[str]]()
    for state, code, message, fix in decided:
        if state == "skipped":
            reasons.setdefault(message, []).append(code)
        elif state == "passed":
            report.passed.append(code)
        else:
            entries = report.findings if state == "finding" else report.advice
            entries.append(Finding(code, message, fix, CODES[code].lesson))
    report.skipped.extend(f"{', '.join(codes)}: {reason}" for reason, codes in reasons.items())
    return report
