"""What ``check`` returns, and how it reads in a terminal and in Jupyter."""

import html
import textwrap
from dataclasses import dataclass, field

#: Every code, and the lesson that explains it.
LESSONS = {
    "sample-error": "2_workers/60_timeout",
    "collate-error": "1_batches/20_collate_fn",
    "stalled": "2_workers/60_timeout",
    "duplicate-samples": "2_workers/80_iterable_dataset",
    "missing-samples": "3_order/10_sampler",
    "repeated-randomness": "2_workers/20_worker_init_fn",
    "same-order": "3_order/40_ranks",
    "padded-evaluation": "3_order/40_ranks",
    "ineffective-weights": "3_order/10_sampler",
    "shared-file-handle": "2_workers/20_worker_init_fn",
    "aliased-samples": "1_batches/10_dataset_to_batch",
    "mutated-data": "5_tuning/30_check_your_loader",
    "stale-workers": "2_workers/40_persistent_workers",
    "inconsistent-samples": "1_batches/20_collate_fn",
    "not-spawn-safe": "2_workers/50_multiprocessing_context",
    "memory-growth": "2_workers/90_memory",
    "shared-memory": "2_workers/90_memory",
    "not-pinned": "2_workers/70_pin_memory",
    "float64": "1_batches/20_collate_fn",
    "transposed-list": "1_batches/20_collate_fn",
}


@dataclass(frozen=True)
class Finding:
    """One fault, or one piece of advice.

    Attributes:
        code: The kind of fault, such as ``"duplicate-samples"``.
        message: The evidence: what the check saw.
        fix: Code to adapt, with comments.
        lesson: The lesson that explains it, such as ``"2_workers/80_iterable_dataset"``.
    """

    code: str
    message: str
    fix: str
    lesson: str

    def __str__(self) -> str:
        fix = textwrap.indent(self.fix, "    ")
        return f"{self.code}\n{_wrap(self.message, '  ')}\n  Fix:\n{fix}\n  Lesson: {self.lesson}"


@dataclass(frozen=True, repr=False)
class Report:
    """What :func:`~loaderlab.check` found. Print it to read it. It is true when ``ok`` is.

    Attributes:
        findings: Faults that give wrong data, or a failure, on this machine.
        advice: What works here and now, and is likely to bite.
        skipped: What could not be decided: each is some codes, a colon, and the reason.

    Example:
        >>> Report(skipped=["same-order: only the real loop shows it."])
        No findings, but the check is incomplete.
        <BLANKLINE>
        NOT CHECKED
        - same-order: only the real loop shows it.
    """

    findings: list[Finding] = field(default_factory=list)
    advice: list[Finding] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there is no finding. Advice and skipped checks do not count."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok  # or `assert check(loader)` could never fail

    def __repr__(self) -> str:
        parts = [self._headline()]
        parts += [f"FINDING {finding}" for finding in self.findings]
        parts += [f"ADVICE {advice}" for advice in self.advice]
        if self.skipped:
            lines = (f"-{_wrap(reason, '  ')[1:]}" for reason in self.skipped)
            parts.append("\n".join(["NOT CHECKED", *lines]))
        return _printable("\n\n".join(parts))

    def _repr_html_(self) -> str:
        parts = [f"<p><strong>{self._headline()}</strong></p>"]
        parts += [_box("Finding", "#d55e00", finding) for finding in self.findings]
        parts += [_box("Advice", "#0072b2", advice) for advice in self.advice]
        if self.skipped:
            items = "".join(f"<li>{_escape(reason)}</li>" for reason in self.skipped)
            parts.append(f"<p><strong>Not checked</strong></p><ul>{items}</ul>")
        # The classes keep MathJax from reading two dollar signs in a path as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _headline(self) -> str:
        count = len(self.findings)
        text = f"{count or 'No'} finding{'' if count == 1 else 's'}"
        if self.advice:
            text += f", {len(self.advice)} piece{'s' * (len(self.advice) > 1)} of advice"
        if self.skipped:
            text += f", {'and' if count else 'but'} the check is incomplete"
        return text + "."


def _box(label: str, color: str, finding: Finding) -> str:
    return (
        f'<div style="border-left: 4px solid {color}; margin: 1em 0; padding-left: 1em">'
        f"<p><strong>{label}: <code>{_escape(finding.code)}</code></strong></p>"
        f'<p style="white-space: pre-wrap">{_escape(finding.message)}</p>'
        f"<pre>{_escape(finding.fix)}</pre>"
        f"<p>Lesson: <code>{_escape(finding.lesson)}</code></p></div>"
    )


def _wrap(text: str, indent: str) -> str:
    wrapper = textwrap.TextWrapper(88, indent, indent, break_long_words=False)
    wrapper.break_on_hyphens = False
    return "\n".join(wrapper.fill(line) for line in text.splitlines())


def _printable(text: str) -> str:
    """The text with its control characters spelled out, so that none drives a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _escape(text: str) -> str:
    return html.escape(_printable(text))
