"""A workload's figures, and how they stand against its targets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from benchmarks.harness.workload import Target, Workload


@dataclass(frozen=True)
class Verdict:
    """`value` is the contender's median over its best rival's, if it has any."""

    target: Target
    rival: str | None
    value: float
    by_round: list[float]
    must_reached: bool | None
    aim_reached: bool | None


@dataclass(frozen=True)
class Results:
    workload: Workload[Any]
    figures: dict[str, list[float]]
    failures: dict[str, str]
    absent: dict[str, str]
    """The reason for each contender that was left out because its peer is not installed."""

    @property
    def passed(self) -> bool:
        return not self.failures and all(v.must_reached is not False for v in self.verdicts())

    def verdicts(self) -> Iterator[Verdict]:
        """Judges the targets whose contenders all have figures, apart from absent rivals."""
        for target in self.workload.targets:
            rivals = tuple(name for name in target.against if name not in self.absent)
            if self.figures.keys() >= {target.contender, *(rivals or target.against)}:
                yield self._judge(replace(target, against=rivals))

    def _judge(self, target: Target) -> Verdict:
        best = min if self.workload.lower_is_better else max
        rival = best(target.against, key=lambda name: median(self.figures[name]), default=None)
        ours = self.figures[target.contender]
        theirs = self.figures[rival] if rival else [1.0] * len(ours)
        value = median(ours) / median(theirs)

        def reached(bound: float | None) -> bool | None:
            return None if bound is None else best(value, bound) == value

        by_round = [a / b for a, b in zip(ours, theirs, strict=True)]
        return Verdict(target, rival, value, by_round, reached(target.must), reached(target.aim))
