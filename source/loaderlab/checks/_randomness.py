"""``repeated-randomness``: workers, or epochs, that draw the same random numbers.

Comparing samples is not enough. One repeated generator hides behind another that is sound, and
a rare coin flip makes sound workers agree. So the probe follows the state of every generator
that it can reach while each worker fetches the same samples again and again.
"""

import contextlib
import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from loaderlab.checks import _stale
from loaderlab.checks._consistency import duplicate
from loaderlab.checks._probing import generators
from loaderlab.checks._probing.generators import Source
from loaderlab.checks._probing.probe import Probe
from loaderlab.checks._probing.samples import Digests, digests, field_name, fields, listed, total
from loaderlab.checks._probing.sessions import OUT_OF_TIME, Sessions
from loaderlab.checks._settings import Settings

CODE = "repeated-randomness"
_NO_CONSTANT = """\
# Remove the constant seed: torch seeds torch, numpy and random anew in each worker and epoch.
# For a run that can be repeated, seed the loader:
DataLoader(..., generator=torch.Generator().manual_seed(0))"""
_RESEED = """\
def seed_worker(worker_id):
    info = torch.utils.data.get_worker_info()
    dataset, seed = info.dataset, info.seed  # differs in each worker and epoch
    {target} = {recipe}

DataLoader(..., worker_init_fn=seed_worker)"""
_USE_GLOBAL = """\
# Draw from a global generator, which torch seeds anew in each worker and epoch:
noise = torch.rand(size)  # or np.random.rand, or random.random"""


@dataclass
class Trail:
    """The states that one generator went through in one process: first, then after each step."""

    states: list[int]
    is_global: bool
    fix: str

    @property
    def visited(self) -> set[int]:
        return set(self.states) - {self.states[0]}


class Tracker:
    """Follows generators step by step."""

    def __init__(self, known: list[Source], earlier: dict[str, int] | None = None) -> None:
        self.known = known
        self.trails = {
            each.name: Trail([(earlier or {}).get(each.name, 0)], each.is_global, _fix_for(each))
            for each in known
        }

    def step(self) -> None:
        for source in self.known:
            self.trails[source.name].states.append(source.state())


def _fix_for(source: Source) -> str:
    if source.is_global:
        return _NO_CONSTANT
    if not source.name.startswith("dataset.") or " " in source.name or "__self__" in source.name:
        return _USE_GLOBAL
    return _RESEED.format(target=source.name, recipe=source.recipe)


@dataclass
class Draws:
    """What one process saw over several rounds of the same keys."""

    trails: dict[str, Trail]
    keys: int
    outputs: list[Digests] = field(default_factory=list)
    totals: dict[str, list[float | None]] = field(default_factory=dict)

    @property
    def varies(self) -> bool:
        """Whether some key gave different samples."""
        return self.outputs[self.keys :] != self.outputs[: -self.keys]

    def streams(self) -> dict[str, Trail]:
        """The generators that run on, unlike one that is seeded from the index each time."""
        n = self.keys
        return {
            name: trail
            for name, trail in self.trails.items()
            if trail.states[1 + n : -n] != trail.states[1 + 2 * n :]
        }


def check_samples(sessions: Sessions, settings: Settings, keys: list[Any]) -> None:
    """Compare the draws of a map-style dataset between workers, and between epochs."""

    def epoch(number: int, workers: int) -> list[Draws] | None:
        outcomes = sessions.run(
            "comparing random draws",
            _draw,
            workers=workers,
            seed=number,
            before=_stale.next_epoch if number else None,
            keys=keys,
        )
        return sessions.results(CODE, outcomes)

    workers = settings.probe_workers
    if (first := epoch(0, workers)) is None:
        return
    if any(len(draws.outputs) < 3 * draws.keys for draws in first):
        sessions.skip(CODE, OUT_OF_TIME)
        return
    _check_constant_seed(sessions, first[0])
    if not workers or not (first[0].streams() or first[0].varies):
        return
    pairs = [
        (f"workers {a} and {b}", first[a], first[b])
        for a, b in itertools.combinations(range(workers), 2)
    ]
    if not settings.persistent and (second := epoch(1, workers)):
        pairs.append(("worker 0 in two epochs", first[0], second[0]))
    repeats: dict[str, list[str]] = {}
    counts: dict[str, int] = {}
    for who, one, other in pairs:
        for name, trail in one.streams().items():
            common = trail.visited & other.trails[name].visited if name in other.trails else ()
            # A step that ends by seeding from the index leaves the same state in all.
            if once := [state for state in common if _entered_once(trail.states, state)]:
                repeats.setdefault(name, []).append(who)
                counts.setdefault(name, len(once))
    if repeats and not any(draws.varies for draws in first):
        steps = len(first[0].outputs)
        reason = f"{listed(repeats)} repeats, but changed no sample in {steps:,} fetches."
        sessions.skip(CODE, reason)
    elif repeats:
        name = next(iter(repeats))
        report(sessions, list(repeats), repeats[name], counts[name], first[0].trails[name])
    else:
        _check_outputs(sessions, pairs)


def _entered_once(states: list[int], state: int) -> bool:
    return [each for each, _ in itertools.groupby(states)].count(state) == 1


def report(
    sessions: Sessions, names: list[str], pairs: list[str], count: int, trail: Trail
) -> None:
    """The finding for generators that ``pairs`` of processes drew the same numbers from."""
    workers = next((pair for pair in pairs if pair.startswith("workers")), None)
    epochs = any("epochs" in pair for pair in pairs)
    times = f"{count:,} fetches" if count > 1 else "a pass"
    if workers:
        message = f"Over {times}, {workers} drew the same random values from {names[0]}"
        message += ", and the next epoch drew them again." if epochs else "."
    else:
        message = f"Over {times}, two epochs drew the same random values from {names[0]}."
    if trail.is_global:
        message += " Something seeds it with a constant, as a worker_init_fn may."
    else:
        message += " Each new worker starts from the same state of that generator."
    if names[1:]:
        message += f" The same goes for {listed(names[1:])}."
    sessions.find(CODE, message, trail.fix)


def _check_constant_seed(sessions: Sessions, draws: Draws) -> None:
    """Catch a fetch that seeds a global generator with a constant and then draws from it."""
    for name, trail in draws.trails.items():
        if (
            trail.is_global
            and draws.keys >= 2
            and len(trail.visited) == 1 == len(set(trail.states[1:]))
        ):
            sessions.find(
                CODE,
                f"Each of {draws.keys} different samples leaves {name} in the same state: a "
                "fetch seeds it with a constant, so every sample gets the same random values.",
                _NO_CONSTANT,
            )


def _check_outputs(sessions: Sessions, pairs: list[tuple[str, Draws, Draws]]) -> None:
    """Catch a generator out of reach, as in a C library, by values that agree and look random."""
    for who, one, other in pairs:
        for path, values in one.totals.items():
            count = min(len(values), len(other.totals.get(path, [])))
            if (
                count
                and values[:count] == other.totals[path][:count]
                and _looks_random(values[:count])
            ):
                sessions.find(
                    CODE,
                    f"Fetching one sample {count} times, {who} got the same run of random "
                    f"values in {field_name(path)}, from a generator that torch does not seed.",
                    _RESEED.format(target="dataset.rng", recipe="make_generator(seed)"),
                )


def _looks_random(values: list[Any]) -> bool:
    """Whether values go up and down, and neither count nor cycle."""
    if len(values) < 32 or None in values:
        return False
    steps = [b - a for a, b in itertools.pairwise(values)]
    if min(sum(step > 0 for step in steps), sum(step < 0 for step in steps)) < len(steps) / 6:
        return False
    sizes = [abs(step) for step in steps]  # flipping a sign in place, and adding, only alternates
    return not any(
        each[8 + period :] == each[8:-period]
        for each in (
            values,
            [step > 0 for step in steps],
            sizes if len(set(values)) > 2 else values,
        )
        for period in range(1, len(values) // 3)
    )


def _draw(probe: Probe, keys: list[Any]) -> Draws:
    def step(position: int) -> Digests:
        """Fetch a pair and collate it, since a collate function may mix or mask at random."""
        samples = [probe.one(keys[position % n])]
        found = digests(samples[0])
        with contextlib.suppress(Exception):  # The sweep has tried real batches.
            samples = [duplicate(samples[0]), duplicate(partner)]
            batch = probe.collate(samples if probe.batched else samples[0])
            found |= {f"batch{path}": value for path, value in digests(batch).items()}
        return found

    n = len(keys)
    earlier = generators.states(generators.sources(probe.roots))
    partner = duplicate(probe.one(keys[-1]))
    first = step(0)
    tracker = Tracker(generators.sources(probe.roots), earlier)  # some are made on first use
    tracker.step()
    draws = Draws(tracker.trails, n, [first])
    for position in range(1, n * max(3, 256 // n)):
        may_stop = position >= 3 * n and position % n == 0
        if probe.late(math.inf) or (may_stop and (probe.late(0.7) or not draws.streams())):
            break
        draws.outputs.append(step(position))
        tracker.step()

    outputs = draws.outputs
    moving = [keys[i % n] for i in range(len(outputs) - n) if outputs[i] != outputs[i + n]]
    for _ in range(64 if moving and probe.worker is not None else 0):
        if probe.late(1.5):
            break
        for path, leaf in fields(probe.one(moving[0])).items():
            draws.totals.setdefault(path, []).append(total(leaf))
    return draws
