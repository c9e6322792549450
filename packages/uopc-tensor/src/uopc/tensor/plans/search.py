"""Choosing among a program's candidate kernels by the clock.

Candidates are checked, then timed in turns with the defaults, slowest kernels first, until the
budget is spent. The best are timed afresh, since the least of many noisy times flatters, and must
keep their margin. Every choice is remembered, so that a kernel gives the same bits from then on.
"""

from __future__ import annotations

import importlib
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Final

from uopc.ir.abi import Buffer, CompileError, Device, Program
from uopc.ir.abi.storage import digest
from uopc.tensor.context.config import current, say
from uopc.tensor.plans.rehearsal import Rehearsal

_MARGIN: Final = 0.97  # A winner takes at most this share of the default's time,
_CONFIRMING_TURNS, _CONFIRMING_WINS = 12, 10  # in this many turns. Chance gives that under 2%.
_TRYING_TURNS: Final = 3
_TURN_SECONDS: Final = 0.002  # A shorter program runs several times in a turn,
_MAX_RUNS: Final = 25  # up to this many.
# A kernel quicker than this, or than this share of its program, cannot repay the compiler's time.
_LEAST_SECONDS, _LEAST_FRACTION = 5e-6, 0.005
_BATCH: Final = 8  # Kernels that try a candidate in the same runs.
_WHOLE: Final = ""  # Stands for the program, among the symbols of its kernels.
_BAR: Final = "{desc} {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s{postfix}"


@dataclass
class _Contest:
    """One kernel's candidates. `best` is the position of the one that took `ratio` of the time."""

    candidates: Sequence[Program]
    seconds: float
    seen: set[str] = field(default_factory=set)
    tried: int = 0
    best: int = 0
    ratio: float = _MARGIN

    @property
    def promise(self) -> float:
        """Each candidate is less likely to win than the one before it."""
        return self.seconds / (1 + self.tried) if self.tried + 1 < len(self.candidates) else 0

    def advance(self) -> Program | None:
        """The next candidate, unless it is the same code as an earlier one."""
        self.tried += 1
        candidate, default = self.candidates[self.tried], self.candidates[0]
        is_new = _identity(candidate) not in self.seen | {_identity(default)}
        self.seen.add(_identity(candidate))
        given = set(default.kernels[0].arguments)
        return candidate if is_new and given.issuperset(candidate.kernels[0].arguments) else None


def _identity(candidate: Program) -> str:
    (kernel,) = candidate.kernels
    return f"{kernel.symbol}{[argument.index for argument in kernel.arguments]}"


def choose(
    lists: Sequence[Sequence[Program]],
    *,
    device: Device,
    program: Program,
    inputs: Sequence[Buffer],
    numbers: Sequence[Any],
    context: str,
) -> list[int]:
    """The winner's position in each list, for `lower`. `program` is made of the defaults.

    Choices are remembered under `context`, which stands for the compiler and the settings.
    """
    symbols = [candidates[0].kernels[0].symbol for candidates in lists]
    offered = dict(zip(symbols, lists))
    defaults = {symbol: candidates[0] for symbol, candidates in offered.items()}
    rehearsal = Rehearsal(device, program, defaults, inputs, numbers)
    winners: dict[str, int] = {}
    unknown: dict[str, str] = {}
    for symbol, default in defaults.items():
        name = digest(f"{context} {_identity(default)} {sorted(rehearsal.launches[symbol])}")
        if (data := device.recall(name)) is None:
            unknown[symbol] = name
        else:
            winners[symbol] = int(data)
    if unknown:
        known = {symbol: offered[symbol][at] for symbol, at in winners.items() if at}
        found = _Search(rehearsal, known).run({symbol: offered[symbol] for symbol in unknown})
        for symbol, name in unknown.items():
            winners[symbol] = found.get(symbol, 0)
            device.remember(name, str(winners[symbol]).encode())

    def position(symbol: str, candidates: Sequence[Program]) -> int:
        """Unlike kernels can have one default. Only the code that was checked may replace it."""
        at, checked = winners[symbol], offered[symbol]
        same = at < len(candidates) and all(
            _identity(candidates[each]) == _identity(checked[each]) for each in (0, at)
        )
        return at if same else 0

    return list(map(position, symbols, lists))


class _Search:
    """A search in a program that has the `known` winners already."""

    def __init__(self, rehearsal: Rehearsal, known: Mapping[str, Program]) -> None:
        self._started, self._budget = monotonic(), current().search_seconds
        self._rehearsal, self._known = rehearsal, known
        self._base = rehearsal.load(known)
        self._runs = 1

    def run(self, lists: Mapping[str, Sequence[Program]]) -> dict[str, int]:
        """The position of each confirmed winner."""
        timings = [self._rehearsal.seconds(self._base) for _ in range(2)]
        seconds = {symbol: min(each[symbol] for each in timings) for symbol in timings[0]}
        total = sum(seconds.values())
        least = max(_LEAST_SECONDS, _LEAST_FRACTION * total)
        contests = {x: _Contest(lists[x], seconds[x]) for x in lists if seconds[x] >= least}
        if not contests:
            return {}
        self._runs = min(1 + int(_TURN_SECONDS / total), _MAX_RUNS)
        confirming = min(4 * _CONFIRMING_TURNS * self._runs * total, self._budget / 2)
        tqdm = importlib.import_module("tqdm").tqdm  # It is slow to import.
        with tqdm(
            desc="uopc: searching", total=self._budget, bar_format=_BAR, leave=False, disable=None
        ) as bar:
            while monotonic() - self._started < self._budget - confirming:
                if not self._try_more(contests):
                    break
                bar.n = min(monotonic() - self._started, self._budget)
                bar.set_postfix_str(f"{sum(each.tried for each in contests.values())} schedules")
            ratios = self._confirm({x: each for x, each in contests.items() if each.best})
        if current().debug:
            tried = sum(len(each.seen) for each in contests.values())
            gains = [f"{symbol} {1 / ratio:.2f}x" for symbol, ratio in ratios.items()]
            say(
                f"searched {tried} schedules in {monotonic() - self._started:.1f} s; "
                f"faster: {', '.join(gains) or 'none'}"
            )
        return {symbol: contests[symbol].best for symbol in ratios}

    def _try_more(self, contests: Mapping[str, _Contest]) -> bool:
        """Try one more candidate for each of the most promising kernels, if there is any."""
        ranked = sorted(contests, key=lambda symbol: -contests[symbol].promise)[:_BATCH]
        if not (top := contests[ranked[0]].promise):
            return False
        batch = {
            symbol: candidate
            for symbol in ranked
            if contests[symbol].promise >= top / 2 and (candidate := contests[symbol].advance())
        }
        try:
            refused = self._rehearsal.wrong(batch) if batch else set()
        except CompileError:
            refused = set(batch)
        for symbol in sorted(refused):
            del batch[symbol]
            if current().debug:
                say(f"a schedule for {symbol} did not give the default's result")
        turns = self._race(batch, _TRYING_TURNS) if batch else []
        for symbol in batch:
            contest, ratio = contests[symbol], statistics.median(turn[symbol] for turn in turns)
            if ratio < contest.ratio:
                contest.best, contest.ratio = contest.tried, ratio
        return True

    def _confirm(self, contests: Mapping[str, _Contest]) -> dict[str, float]:
        """The share of its default's time that each takes, of those that win as a set."""
        chosen = {symbol: each.candidates[each.best] for symbol, each in contests.items()}
        if not chosen:
            return {}
        turns = self._race(chosen, _CONFIRMING_TURNS)
        wins = {symbol: sum(turn[symbol] <= _MARGIN for turn in turns) for symbol in chosen}
        kept = {x: chosen[x] for x in chosen if wins[x] >= _CONFIRMING_WINS}
        ratios = {symbol: statistics.median(turn[symbol] for turn in turns) for symbol in kept}
        if 0 < len(kept) < len(chosen):
            turns = self._race(kept, _CONFIRMING_TURNS)
        # A kernel can gain at its neighbours' cost, as by leaving its result in one core's cache.
        return ratios if statistics.median(turn[_WHOLE] for turn in turns) < 1 else {}

    def _race(self, chosen: Mapping[str, Program], turns: int) -> list[dict[str, float]]:
        """For each turn, the time of each candidate and of the whole, over the default's."""
        sides = [self._base, self._rehearsal.load({**self._known, **chosen})]
        ratios = []
        for turn in range(turns):
            seconds: list[dict[str, float]] = [{}, {}]
            for side in (turn % 2, 1 - turn % 2):
                runs = [self._rehearsal.seconds(sides[side]) for _ in range(self._runs)]
                seconds[side] = {x: statistics.median(run[x] for run in runs) for x in chosen}
                seconds[side][_WHOLE] = statistics.median(sum(run.values()) for run in runs)
            old, new = seconds
            ratios.append({symbol: new[symbol] / max(old[symbol], 1e-9) for symbol in old})
        return ratios
